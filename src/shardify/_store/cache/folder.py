"""The files of a cache, which processes share: their locks, their size limit and eviction.

    CACHE_DIR/shardify/
      lock             held exclusively by whoever changes anything here
      SET/lock         held shared by each reader of the set. Its time is that of the last use.
      SET/NAME.data    a sparse copy of several files of the set, end to end
      SET/NAME.map     a byte for each block of NAME.data, which is 1 once the block is written

Nothing is flushed, and nothing here is trusted: readers check every byte, as they do from a server.
A lock ends with its process, and the size is measured on disk, so a kill leaves nothing to repair.

An epoch reads a set's bytes once each, so evicting some of them for others would lose every hit.
A full cache therefore evicts only sets that nobody is reading, and otherwise takes no more.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from shardify._core.locks import exclusive_lock, try_to_lock
from shardify._store.storage import File

BLOCK = 512
"""Samples in a tar start and end at multiples of this, so no extra byte of a tar is fetched."""

NAME_DIGITS = 24
"""The length of the names SET and NAME, in hex. Nothing with another name is ever deleted."""

_LOCK = "lock"
_LOCK_SECONDS = 10.0
_MOST_SPARE_BYTES = 1 << 30
_EVICTION_STEPS = 64
_PROBE_BYTES = 1 << 20


class Copy(NamedTuple):
    """A pair of sparse files in the cache. `name` is `SET/NAME`."""

    name: str
    blocks: int

    @property
    def data(self) -> File:
        return File(f"{self.name}.data", self.blocks * BLOCK)

    @property
    def map(self) -> File:
        return File(f"{self.name}.map", self.blocks)


class Extent(NamedTuple):
    """Bytes for a copy, from the start of a block to the end of one, or of one of its files."""

    copy: Copy
    block: int
    data: np.ndarray

    @property
    def blocks(self) -> int:
        return -(-len(self.data) // BLOCK)


@dataclass(frozen=True)
class CacheFolder:
    """All methods may raise `OSError`. A `size` of None is half of the space that it could take."""

    root: Path
    size: int | None

    def start_using(self, name: str) -> IO[bytes]:
        """Protect a set from eviction, until the returned file is closed."""
        with self._locked():
            (self.root / name).mkdir(exist_ok=True)
            (path := self.root / name / _LOCK).touch()
            fcntl.flock(lock := path.open("r+b"), fcntl.LOCK_SH)
        return lock

    def create(self, copies: Iterable[Copy]) -> None:
        """Give the copies' files their full sizes, which takes no space."""
        if not (copies := [copy for copy in copies if not self._exists(copy)]):
            return
        with self._locked():
            for copy in copies:
                data, marks = self.root / copy.data.path, self.root / copy.map.path
                data.parent.mkdir(exist_ok=True)
                for path in data.with_name(_LOCK), data, marks:
                    path.touch()
                if not (size := data.stat().st_size) and copy.data.size > _PROBE_BYTES:
                    _check_is_sparse(data)
                os.truncate(marks, min(size // BLOCK, marks.stat().st_size))
                os.truncate(marks, copy.map.size)
                os.truncate(data, copy.data.size)

    def write(self, extents: Sequence[Extent]) -> None:
        """Store the first extents, as many as fit."""
        with self._locked():
            # At each end of the data and of the marks, a whole block of the disk may be taken.
            rounding = 4 * os.statvfs(self.root).f_frsize
            needed = np.cumsum([extent.blocks * (BLOCK + 1) + rounding for extent in extents])
            count = int(needed.searchsorted(self._make_room(int(needed[-1])), "right"))
            for extent in extents[:count]:
                self._write(extent.copy.data, extent.block * BLOCK, extent.data.data)
                self._write(extent.copy.map, extent.block, b"\1" * extent.blocks)

    def forget(self, extents: Iterable[Extent]) -> None:
        """Mark the extents' blocks as absent."""
        for extent in extents:
            self._write(extent.copy.map, extent.block, bytes(extent.blocks))

    def trim(self) -> None:
        """Evict whatever is over the size limit, which may be lower than an earlier run's."""
        with self._locked():
            self._make_room(0)

    def _exists(self, copy: Copy) -> bool:
        with suppress(FileNotFoundError):
            files = copy.data, copy.map
            return all((self.root / path).stat().st_size == size for path, size in files)
        return False

    def _write(self, file: File, offset: int, data: bytes | memoryview) -> None:
        with open(f"{self.root}/{file.path}", "r+b") as stream:  # noqa: PTH123
            stream.seek(offset)
            stream.write(data)

    def _locked(self) -> AbstractContextManager[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        return exclusive_lock(self.root / _LOCK, _LOCK_SECONDS)

    def _make_room(self, needed: int) -> int:
        """Evict until `needed` more bytes fit, if that is possible. Return how many do fit."""
        sets = [lock.parent for lock in self.root.glob(f"{'[0-9a-f]' * NAME_DIGITS}/{_LOCK}")]
        used = sum(_disk_bytes(folder, *folder.iterdir()) for folder in sets)
        disk = shutil.disk_usage(self.root)
        # Leave some of the disk free for others, such as the training run's checkpoints.
        most = used + disk.free - min(disk.total // 20, _MOST_SPARE_BYTES)
        room = (most // 2 if self.size is None else min(self.size, most)) - used
        for folder in sorted(sets, key=lambda folder: (folder / _LOCK).stat().st_mtime_ns):
            if room >= needed:
                break
            with (folder / _LOCK).open("ab") as lock:
                if try_to_lock(lock):
                    room += _evict(folder, needed - room)
        return room


def _disk_bytes(*paths: Path) -> int:
    return 512 * sum(path.stat().st_blocks for path in paths)


def _evict(folder: Path, wanted: int) -> int:
    """Cut the ends off a set's copies until `wanted` bytes are freed. Return how many were."""
    total, freed = _disk_bytes(folder, *folder.iterdir()), 0
    # The largest go first. They hold samples, of which any part is useful by itself.
    for data in sorted(folder.glob("*.data"), key=lambda path: -path.stat().st_size):
        (marks := data.with_suffix(".map")).touch()
        blocks = data.stat().st_size // BLOCK
        for step in reversed(range(_EVICTION_STEPS)):
            kept, before = blocks * step // _EVICTION_STEPS, _disk_bytes(data, marks)
            os.truncate(marks, kept)
            os.truncate(data, kept * BLOCK)
            if (freed := freed + before - _disk_bytes(data, marks)) >= wanted:
                return freed
    shutil.rmtree(folder, ignore_errors=True)  # On NFS, the open lock file stays for a moment.
    return total


def _check_is_sparse(empty: Path) -> None:
    """Raise if this file would take space for bytes that were never written."""
    os.truncate(empty, _PROBE_BYTES)
    taken = 512 * empty.stat().st_blocks
    os.truncate(empty, 0)
    if taken >= _PROBE_BYTES:
        raise OSError(errno.ENOTSUP, "Its file system has no sparse files")
