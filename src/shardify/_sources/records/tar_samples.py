"""Reading other people's tars as webdataset does, but noticing where they are damaged."""

import gzip
import re
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

from shardify._core.errors import InputError

_MEMBER = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_LARGEST = 1 << 31
_DAMAGE: Any = (tarfile.TarError, gzip.BadGzipFile, isal_zlib.error, EOFError, ValueError)


class Sample(NamedTuple):
    """Members by lower-case extension: their bytes if they were wanted, and their sizes."""

    key: str
    data: dict[str, bytes]
    sizes: dict[str, int]


class _Watched:
    """A file that remembers its last read.

    tarfile ends without a word at a damaged or missing header, as it does at the end marker. Only
    the block that it stopped at tells them apart.
    """

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.ended = False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST:
            raise ValueError(f"a member of {size:,} bytes, and the limit is {_LARGEST:,}")
        data = self._file.read(size)
        self.ended = data == bytes(tarfile.BLOCKSIZE)
        return data

    def seekable(self) -> bool:
        return True


def samples(path: str, wanted: Callable[[str], bool], strays: list[str]) -> Iterator[Sample]:
    """Runs of members with one key. Files that belong to no sample are named in `strays`."""
    sample = None
    for name, size, read in _members(path):
        match = _MEMBER.fullmatch(name)
        if not match:
            strays.append(name)
            continue
        key, extension = match[1], match[2].lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield sample
            sample = Sample(key, {}, {})
        if extension in sample.sizes:
            raise InputError(f"{path} holds {name!r} twice. Give each sample its own key.")
        sample.sizes[extension] = size
        if wanted(extension):
            sample.data[extension] = read()
    if sample is not None:
        yield sample


def _members(path: str) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    last = "its start"

    def damaged(cause: object) -> InputError:
        return InputError(
            f"{path} is truncated or damaged after {last} ({cause}). "
            "Copy it again, or pass --skip-bad."
        )

    def read() -> bytes:
        try:
            return tar.extractfile(member).read()
        except _DAMAGE as error:
            raise damaged(error) from None

    try:
        with Path(path).open("rb") as raw:
            file = igzip.IGzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            watched: Any = _Watched(file)
            tar: Any = tarfile.TarFile(fileobj=watched, encoding="utf-8", errors="backslashreplace")
            while (member := tar.next()) is not None:
                tar.members.clear()
                if member.isreg():
                    yield member.name, member.size, read
                elif not member.isdir():
                    raise InputError(
                        f"{path}: {member.name!r} is a link or a device, not a file. "
                        "Make the tar with --dereference --hard-dereference."
                    )
                last = repr(member.name)
            if not watched.ended:
                raise damaged("no end marker, or a bad header")
            while rest := file.read(1 << 20):
                if rest.strip(b"\0"):
                    raise damaged("data follows an end marker")
    except InputError:
        raise
    except _DAMAGE as error:
        raise damaged(error) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
