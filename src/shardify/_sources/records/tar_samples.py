"""Reading the samples of an input tar, for tars.py.

Members are grouped as webdataset groups them. Unlike webdataset, this reports a damaged tar.
"""

import gzip
import re
import tarfile
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

from shardify._core.errors import InputError
from shardify._core.urls import as_path

# KEY.EXTENSION, cut at the first dot of the base name. Names such as `__meta__/...` do not match.
_MEMBER = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_MAX_MEMBER_BYTES = 1 << 31
_DAMAGE_ERRORS: Any = (tarfile.TarError, gzip.BadGzipFile, isal_zlib.error, EOFError, ValueError)


class Sample(NamedTuple):
    """One key's members by lower-case extension. `data` has only those that were asked for."""

    key: str
    data: dict[str, bytes]
    sizes: dict[str, int]


class _EndWatcher:
    """Wraps a file, and notes whether the last read gave a tar's end marker: a block of zeros.

    tarfile stops silently at a damaged or missing header, just as it does at the end marker. Only
    the last block that it read tells the two apart.
    """

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.at_end_marker = False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_MEMBER_BYTES:
            raise ValueError(f"a member of {size:,} bytes, and the limit is {_MAX_MEMBER_BYTES:,}")
        data = self._file.read(size)
        self.at_end_marker = data == bytes(tarfile.BLOCKSIZE)
        return data

    def seekable(self) -> bool:
        return True


def read_samples(
    path: str, extensions: Collection[str] | None = None, strays: list[str] | None = None
) -> Iterator[Sample]:
    """Yield each group of adjacent members that share a key.

    Args:
        extensions: The members whose bytes to read. By default, all.
        strays: If given, it receives the names of the files that belong to no sample.
    """
    sample = None
    for name, size, read in _members(path):
        match = _MEMBER.fullmatch(name)
        if not match:
            if strays is not None:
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
        if extensions is None or extension in extensions:
            sample.data[extension] = read()
    if sample is not None:
        yield sample


def _members(path: str) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Yield each file's name and size, and a function that reads it before the next is taken."""
    last = "its start"

    def damaged(cause: object) -> InputError:
        return InputError(
            f"{path} is truncated or damaged after {last} ({cause}). "
            "Copy it again, or pass --skip-bad."
        )

    def read() -> bytes:
        try:
            return tar.extractfile(member).read()
        except _DAMAGE_ERRORS as error:
            raise damaged(error) from None

    try:
        with as_path(path).open("rb") as raw:
            file = igzip.IGzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            watcher: Any = _EndWatcher(file)
            tar: Any = tarfile.TarFile(fileobj=watcher, encoding="utf-8", errors="backslashreplace")
            while (member := tar.next()) is not None:
                tar.members.clear()  # tarfile would keep every header in memory.
                if member.isreg():
                    yield member.name, member.size, read
                elif not member.isdir():
                    raise InputError(
                        f"{path}: {member.name!r} is a link or a device, not a file. "
                        "Make the tar with --dereference --hard-dereference."
                    )
                last = repr(member.name)
            if not watcher.at_end_marker:
                raise damaged("no end marker, or a bad header")
            while rest := file.read(1 << 20):
                if rest.strip(b"\0"):
                    raise damaged("data follows an end marker")
    except InputError:
        raise
    except _DAMAGE_ERRORS as error:
        raise damaged(error) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
