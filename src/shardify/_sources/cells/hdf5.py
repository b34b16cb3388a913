"""HDF5 datasets, read without the library where their layout allows it.

h5py holds one lock for the whole process while it reads and inflates. So we ask it only where
the chunks are, and fetch them ourselves, on the calling thread and without the GIL.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5t, h5z
from isal import igzip_lib

from shardify._core.errors import require
from shardify._core.lazy import cached_property
from shardify._native.kernels import kernel
from shardify._sources.cells.arrays import Array, Buffer, Sliced
from shardify._sources.cells.gzip_file import SeekableGzip, is_gzipped

_OURS = ((), (h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE))
_KEPT_TABLES = 32
_tables: dict[tuple[Any, ...], np.ndarray] = {}
_tables_lock = threading.Lock()


@contextmanager
def open_hdf5(path: str | os.PathLike[str]) -> Iterator[h5py.File]:
    """Open without the lock, which NFS, Lustre and read-only mounts refuse."""
    if is_gzipped(path):
        with SeekableGzip(path) as unpacked, h5py.File(unpacked, "r") as file:
            yield file
        return
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        # This process has it open already, and HDF5 wants the same settings each time.
        file = h5py.File(path, "r")
    with file:
        yield file


def load_filters(dataset: h5py.Dataset) -> tuple[int, ...]:
    """The dataset's filters, with the plugins loaded if it needs one."""
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
    if not all(map(h5z.filter_avail, filters)):
        purpose = f"The compression of {dataset.name} in {dataset.file.filename}"
        require("hdf5plugin", "hdf5-plugins", purpose)
    return filters


def hdf5_array(dataset: h5py.Dataset, handle: FileIO) -> Array:
    """The fastest reader of a dataset. `handle` is the file that it was reached through."""
    filters, file = load_filters(dataset), dataset.file
    settings = dataset.id.get_create_plist()
    direct = (
        filters in _OURS
        and settings.get_layout() in (h5d.CONTIGUOUS, h5d.CHUNKED)
        and not settings.get_external_count()
        and dataset.ndim in (1, 2)
        and dataset.size > 0
        and dataset.dtype.kind in "iuf"
        and dataset.id.get_type() == h5t.py_create(dataset.dtype)
        and hasattr(dataset.id, "chunk_iter")
        and (file.filename, file.mode, file.driver) == (handle.name, "r", "sec2")
        # Releases of HDF5 disagree on whether addresses count a user block.
        and not file.userblock_size
    )
    return Direct(dataset, filters, handle) if direct else Sliced(dataset)


class Direct:
    """A dataset of one or two axes, as a grid of chunks. An unchunked one is a single chunk."""

    def __init__(self, dataset: h5py.Dataset, filters: tuple[int, ...], handle: FileIO) -> None:
        self.stored = dataset
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self.step: int = dataset.chunks[0] if dataset.chunks else 1
        self._name, self._fill = dataset.name, dataset.fillvalue
        self._filters, self._handle = filters, handle
        self._width = math.prod(self.shape[1:])
        self._chunk: tuple[int, ...] = (*(dataset.chunks or dataset.shape), 1)[:2]
        self._out, self._raw, self._plain = Buffer(self.dtype), Buffer("u1"), Buffer("u1")
        self._last = (-1, np.empty(0))

    def read(self, start: int, stop: int) -> np.ndarray:
        out = self._out.take((stop - start) * self._width).reshape(stop - start, self._width)
        height, width = self._chunk
        for band in range(start // height, -(-stop // height) if stop > start else 0):
            first, last = max(start, band * height), min(stop, (band + 1) * height)
            skip = first - band * height
            for column, (address, size, mask) in enumerate(self._table[band].tolist()):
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
        """A whole chunk. The last one is kept, since the next block starts inside it."""
        if self._last[0] != address:
            expected = math.prod(self._chunk) * self.dtype.itemsize
            applied = [code for bit, code in enumerate(self._filters) if not mask >> bit & 1]
            data, whole = self._fetch(address, self._raw.take(size)), True
            if h5z.FILTER_DEFLATE in applied:
                inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
                data = np.frombuffer(inflater.decompress(data.data, expected + 1), np.uint8)
                whole = inflater.eof
            if not whole or len(data) != expected:
                raise ValueError(f"a chunk of {self._name} has the wrong length")
            if h5z.FILTER_SHUFFLE in applied:
                data.flags.writeable = False
                data = unshuffle(data, self.dtype.itemsize, self._plain.take(expected))
            self._last = address, data.view(self.dtype).reshape(self._chunk)
        return self._last[1]

    @cached_property
    def _table(self) -> np.ndarray:
        """Each chunk's address (0 if never written), size and skipped filters.

        Listing them takes seconds in a large file, so its tasks share one list.
        """
        if not self.stored.chunks:
            written = self.stored.id.get_storage_size()
            return np.array([[[self.stored.id.get_offset() if written else 0, 0, 0]]])
        stat = os.fstat(self._handle.fileno())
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
