"""Reading HDF5 datasets in parallel, by bypassing the library where their layout allows it.

h5py holds one lock for the whole process while it reads and decompresses. So it is only asked
where the chunks are. They are then read and decompressed on the calling thread, without the GIL.
"""

import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5t, h5z
from isal import igzip_lib

from shardify._core.lazy import cached_property
from shardify._core.urls import UrlPath, as_path
from shardify._native.kernels import kernel
from shardify._sources.cells.arrays import Array, Buffer, SlicedArray
from shardify._sources.hdf5.files import load_filters, open_hdf5
from shardify._sources.hdf5.gzip_file import is_gzipped

_DIRECT_FILTERS = ((), (h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE))
_KEPT_TABLES = 32
_tables: dict[tuple[Any, ...], np.ndarray] = {}
_tables_lock = threading.Lock()


def open_with_arrays(path: Path, stack: ExitStack) -> tuple[h5py.File, Callable[[Any], Array]]:
    """Open a file, and return it with a function that makes an `Array` of one of its datasets."""
    root = stack.enter_context(open_hdf5(path))
    if isinstance(path, UrlPath) and is_gzipped(path):
        return root, partial(hdf5_array, handle=None)
    handle = path.open("rb").detach() if isinstance(path, UrlPath) else FileIO(str(path))
    return root, partial(hdf5_array, handle=stack.enter_context(handle))


def hdf5_array(dataset: h5py.Dataset, handle: Any) -> Array:
    """The fastest reader of a dataset. `handle` is the raw file that was opened to reach it."""
    filters, file = load_filters(dataset), dataset.file
    settings = dataset.id.get_create_plist()
    direct = (
        filters in _DIRECT_FILTERS
        and settings.get_layout() in (h5d.CONTIGUOUS, h5d.CHUNKED)
        and not settings.get_external_count()
        and dataset.ndim in (1, 2)
        and dataset.size > 0
        and dataset.dtype.kind in "iuf"
        and dataset.id.get_type() == h5t.py_create(dataset.dtype)
        and hasattr(dataset.id, "chunk_iter")
        and handle is not None
        and (
            (file.filename, file.mode, file.driver) == (handle.name, "r", "sec2")
            or (file.driver == "fileobj" and not isinstance(handle, FileIO))
        )
        # Releases of HDF5 disagree on whether addresses count a user block.
        and not file.userblock_size
    )
    return DirectArray(dataset, filters, handle) if direct else SlicedArray(dataset)


class DirectArray:
    """An `Array` that reads a 1-D or 2-D dataset's chunks straight from the file.

    A dataset that is not chunked is treated as a single chunk.
    """

    def __init__(self, dataset: h5py.Dataset, filters: tuple[int, ...], handle: Any) -> None:
        self.stored = dataset
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self.step: int = dataset.chunks[0] if dataset.chunks else 1
        self._name, self._fill = dataset.name, dataset.fillvalue
        self._filters, self._handle = filters, handle
        self._width = math.prod(self.shape[1:])
        self._chunk: tuple[int, ...] = (*(dataset.chunks or dataset.shape), 1)[:2]
        self._out, self._raw, self._unshuffled = Buffer(self.dtype), Buffer("u1"), Buffer("u1")
        self._last_chunk = (-1, np.empty(0))

    def read(self, start: int, stop: int) -> np.ndarray:
        out = self._out.take((stop - start) * self._width).reshape(stop - start, self._width)
        height, width = self._chunk
        for chunk_row in range(start // height, -(-stop // height) if stop > start else 0):
            first, last = max(start, chunk_row * height), min(stop, (chunk_row + 1) * height)
            skip = first - chunk_row * height
            for column, (address, size, mask) in enumerate(self._chunk_table[chunk_row].tolist()):
                part = out[first - start : last - start, column * width : (column + 1) * width]
                if not address:
                    part[...] = self._fill
                elif not self._filters and width == self._width:
                    self._fetch(address + skip * width * self.dtype.itemsize, part)
                else:
                    chunk = self._decode(address, size, mask)
                    part[...] = chunk[skip : skip + len(part), : part.shape[1]]
        return out.reshape(stop - start, *self.shape[1:])

    def _fetch(self, address: int, into: np.ndarray) -> np.ndarray:
        rest = into.reshape(-1).view(np.uint8).data
        self._handle.seek(address)
        while rest:
            count = self._handle.readinto(rest)
            if not count:
                raise EOFError(f"the file ends inside {self._name}")
            rest = rest[count:]
        return into

    def _decode(self, address: int, size: int, mask: int) -> np.ndarray:
        """One decompressed chunk. The last is cached, since the next block starts inside it."""
        if self._last_chunk[0] != address:
            expected = math.prod(self._chunk) * self.dtype.itemsize
            applied = [code for bit, code in enumerate(self._filters) if not mask >> bit & 1]
            data, is_complete = self._fetch(address, self._raw.take(size)), True
            if h5z.FILTER_DEFLATE in applied:
                inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
                data = np.frombuffer(inflater.decompress(data.data, expected + 1), np.uint8)
                is_complete = inflater.eof
            if not is_complete or len(data) != expected:
                raise ValueError(f"a chunk of {self._name} has the wrong length")
            if h5z.FILTER_SHUFFLE in applied:
                data.flags.writeable = False
                data = unshuffle(data, self.dtype.itemsize, self._unshuffled.take(expected))
            self._last_chunk = address, data.view(self.dtype).reshape(self._chunk)
        return self._last_chunk[1]

    @cached_property
    def _chunk_table(self) -> np.ndarray:
        """For each chunk of the grid: its address (0 if never written), size and skipped filters.

        Listing the chunks of a large file takes seconds, so its tasks share one table.
        """
        if not self.stored.chunks:
            written = self.stored.id.get_storage_size()
            return np.array([[[self.stored.id.get_offset() if written else 0, 0, 0]]])
        path = as_path(self._handle.name)
        stat = path.stat() if isinstance(path, UrlPath) else os.fstat(self._handle.fileno())
        key = (self._handle.name, self._name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with _tables_lock:
            if key not in _tables:
                if len(_tables) == _KEPT_TABLES:
                    del _tables[next(iter(_tables))]
                _tables[key] = self._list_chunks()
            return _tables[key]

    def _list_chunks(self) -> np.ndarray:
        height, width = self._chunk
        table = np.zeros((-(-self.shape[0] // height), -(-self._width // width), 3), np.int64)

        def record(chunk: Any) -> None:
            row, column = (*chunk.chunk_offset, 0)[:2]
            place = row // height, column // width
            if table[place][0] or not chunk.byte_offset:
                raise ValueError(f"the list of chunks of {self._name} is inconsistent")
            table[place] = chunk.byte_offset, chunk.size, chunk.filter_mask

        self.stored.id.chunk_iter(record)
        return table


@kernel
def unshuffle(planes: np.ndarray, itemsize: int, out: np.ndarray) -> np.ndarray:
    """Undo the shuffle filter, which stores every first byte, then every second, and so on."""
    count = len(planes) // itemsize
    if itemsize == 4:  # With a constant stride, the loop is vectorised.
        a, b, c, d = planes, planes[count:], planes[2 * count :], planes[3 * count :]
        for i in range(count):
            out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = a[i], b[i], c[i], d[i]
    else:
        for i in range(count):
            for byte in range(itemsize):
                out[i * itemsize + byte] = planes[byte * count + i]
    return out
