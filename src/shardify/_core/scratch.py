"""Temporary storage for data that grows with the number of samples."""

import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.blocks import code_type

_BYTES_IN_MEMORY = 1 << 20


class ScratchFile:
    """Bytes that are appended to a file without a name, which vanishes even if the process dies.

    Up to a megabyte stays in memory. The file is made in `folder`, or in its nearest parent
    that exists. Threads may share it.
    """

    def __init__(self, folder: Path) -> None:
        place = next(path for path in (folder, *folder.parents) if path.exists())
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(place))  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, data: Any) -> int:
        """Write a buffer, and return its offset."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
        return offset

    def read_into(self, offset: int, out: np.ndarray) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(out.view(np.uint8).data)


class Buckets:
    """Items on disk, in `count` buckets. A bucket is read back in the order it was filled."""

    def __init__(self, dtype: Any, count: int, folder: Path) -> None:
        self._dtype, self._count, self._scratch = np.dtype(dtype), count, ScratchFile(folder)
        self._offsets: list[np.ndarray] = []  # For each `add`, where each bucket's bytes start.

    def add(self, items: np.ndarray, buckets: np.ndarray) -> None:
        """Put each item into the bucket with that number."""
        order = buckets.astype(code_type(self._count)).argsort(kind="stable")
        self.add_sorted(items.take(order), np.bincount(buckets, minlength=self._count))

    def add_sorted(self, items: np.ndarray, sizes: np.ndarray) -> None:
        """Put the first `sizes[0]` items into bucket 0, the next `sizes[1]` into bucket 1, ..."""
        start = self._scratch.append(items.view(np.uint8).data)
        self._offsets.append(start + np.append(0, sizes.cumsum()) * self._dtype.itemsize)

    def read(self, bucket: int) -> np.ndarray:
        spans = [offsets[bucket : bucket + 2].tolist() for offsets in self._offsets]
        data, done = np.empty(sum(stop - start for start, stop in spans), np.uint8), 0
        for start, stop in spans:
            if start < stop:
                self._scratch.read_into(start, data[done : done + stop - start])
                done += stop - start
        return data.view(self._dtype)
