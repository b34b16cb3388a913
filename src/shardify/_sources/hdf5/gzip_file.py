"""Random access to a gzipped file, so that HDF5 can read it without an unpacked copy.

The unpacked bytes are divided into pages of 1 MiB. One pass over the file builds an index, which
holds the decompressor's state at the start of some pages. A read starts from the nearest saved
state. Nothing is written to disk, so any process on any machine can do the same.

`probe.py` imports this module, so it imports little.
"""

import io
import os
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from shardify._core.urls import as_path

_PAGE = 1 << 20
_READ_BYTES = 1 << 14
_GZIP = 16 + zlib.MAX_WBITS
_KEPT_PAGES = 8
_STATES_PER_FILE = 512
_KEPT_STATES = 2048
"""The most states in the cached indexes of all files together. A state takes about 50 kB."""


class _PageStart(NamedTuple):
    """Where a page starts: the offset in the gzipped file, and the decompressor at that point."""

    offset: int
    inflater: Any


class _GzipIndex(NamedTuple):
    """The unpacked size of a file, and the saved states by page number."""

    size: int
    states: dict[int, _PageStart]


_indexes: dict[tuple[Any, ...], _GzipIndex] = {}
_indexes_lock = threading.Lock()


def is_gzipped(path: str | os.PathLike[str]) -> bool:
    with as_path(path).open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


class SeekableGzip(io.RawIOBase):
    """The unpacked bytes of a gzipped file. `progress` is called after each unpacked page."""

    def __init__(
        self, path: str | os.PathLike[str], progress: Callable[[], None] = lambda: None
    ) -> None:
        self._path, self._progress, self._position = as_path(path), progress, 0
        self._file = self._path.open("rb")
        self._pages: dict[int, tuple[bytes, _PageStart]] = {}
        try:
            self._index = self._shared_index()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._index.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while done < len(out) and self._position < self._index.size:
            number, skip = divmod(self._position, _PAGE)
            part = memoryview(self._page(number))[skip : skip + len(out) - done]
            if not part:
                raise EOFError("the gzip file changed while it was being read")
            out[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _page(self, number: int) -> bytes:
        """One page. Recent pages are cached with the state that follows, for sequential reads."""
        if (entry := self._pages.pop(number, None)) is None:
            states = self._index.states | {n + 1: after for n, (_, after) in self._pages.items()}
            start = max(n for n in states if n <= number)
            entry = self._inflate(states[start])
            for _ in range(start, number):
                entry = self._inflate(entry[1])
        self._pages[number] = entry
        if len(self._pages) > _KEPT_PAGES:
            del self._pages[next(iter(self._pages))]
        return entry[0]

    def _inflate(self, state: _PageStart) -> tuple[bytes, _PageStart]:
        """The page that starts at `state`, and the next state. Only the last page is short."""
        offset, inflater, page = state.offset, state.inflater.copy(), bytearray()
        while len(page) < _PAGE:
            self._file.seek(offset)
            data = self._file.read(_READ_BYTES)
            if inflater.eof:
                if not data.strip(b"\0"):
                    break
                inflater = zlib.decompressobj(_GZIP)  # bgzip and cat give several members.
            elif not data:
                raise EOFError("the gzip file is cut short")
            page += inflater.decompress(data, _PAGE - len(page))
            offset += len(data) - len(
                inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            )
        self._progress()
        return bytes(page), _PageStart(offset, inflater)

    def _shared_index(self) -> _GzipIndex:
        """The file's index, from a least-recently-used cache that all threads share."""
        stat = self._path.stat()
        key = (str(self._path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with _indexes_lock:
            index = _indexes.pop(key) if key in _indexes else self._build_index()
            _indexes[key] = index
            while sum(len(kept.states) for kept in _indexes.values()) > _KEPT_STATES:
                del _indexes[next(iter(_indexes))]
            return index

    def _build_index(self) -> _GzipIndex:
        """Read the whole file, which also checks its CRC. Too many states are thinned by half."""
        state = _PageStart(0, zlib.decompressobj(_GZIP))
        states: dict[int, _PageStart] = {}
        number, interval = 0, 2
        while True:
            if number % interval == 0:
                states[number] = state
            if len(states) > _STATES_PER_FILE:
                interval *= 2
                states = {n: kept for n, kept in states.items() if n % interval == 0}
            page, state = self._inflate(state)
            if len(page) < _PAGE:
                return _GzipIndex(number * _PAGE + len(page), states)
            number += 1
