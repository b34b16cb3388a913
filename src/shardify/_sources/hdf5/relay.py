"""Letting the probe process read a file at a URL, through the process that converts it.

The probe asks the conversion for each range of bytes. So it needs no credentials, and what it reads
is in the conversion's cache afterwards. A question is `?START SIZE;` on its standard output.
"""

import io
import os
import sys
from functools import lru_cache
from typing import IO, Any

from shardify._core.urls import UrlPath, as_path
from shardify._sources.hdf5.gzip_file import SeekableGzip, is_gzipped
from shardify._sources.read_errors import reading

_END = b";"


def answer_question(output: bytes, url: str, pipe: IO[bytes]) -> None:
    """In the conversion: if the probe's latest output ends with a question, answer it."""
    if output.endswith(_END) and isinstance(path := as_path(url), UrlPath):
        start, size = map(int, output[output.rindex(b"?") + 1 : -1].split())
        with reading(url):
            file = _opened(path, path.server, path.entry)
            length = file.seek(0, os.SEEK_END)
            file.seek(min(start, length))
            data = file.read(min(size, length)) or b""
        pipe.write(b"%d %d\n%b" % (length, len(data), data))


@lru_cache(maxsize=1)
def _opened(path: UrlPath, *cache_key: object) -> Any:
    """The file stays open between questions, since a gzipped one keeps its unpacked pages."""
    return SeekableGzip(path) if is_gzipped(path) else path.open("rb")


class RelayedFile(io.RawIOBase):
    """In the probe: the file that the conversion is asking about, unpacked if it is gzipped."""

    def __init__(self) -> None:
        self._position = self._length = 0
        self.readinto(bytearray())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        os.write(1, b"?%d %d%b" % (self._position, len(out), _END))
        self._length, count = map(int, sys.stdin.buffer.readline().split())
        out[:count] = sys.stdin.buffer.read(count)
        self._position += count
        return count
