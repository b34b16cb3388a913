"""The interface through which every byte of a shard set is read.

`local.py` implements it for a folder, and `remote/` for a URL. A storage can wrap another one, as
`cache/` does. A wrapper needs only the five abstract methods.

Reading takes two steps, so that the bytes can travel while the caller does other work:

    collect = storage.fetch(ranges)    # starts all the ranges, and returns at once
    collect(0, 10, out)                # waits for the first ten, and copies them into `out`
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from shardify._core.errors import DamageError, InputError

T = TypeVar("T")

MANIFEST = "manifest.json"
REMEDY = "Restore it from a copy, or convert again."
SET_SEPARATOR = ":"
"""In a mix of shard sets, a path starts with its set's number and this character."""


class LostManifestError(InputError):
    """A folder has no manifest, although it holds other files of a shard set."""


class File(NamedTuple):
    """A path inside a shard set, and the size that the file should have."""

    path: str
    size: int

    @property
    def own_path(self) -> str:
        """The path as the file's own manifest has it, even in a mix."""
        return self.path.rpartition(SET_SEPARATOR)[2]


class Ranges(NamedTuple):
    """Byte ranges, sorted by file, as int64 arrays. Range `i` lies in `files[which[i]]`."""

    files: Sequence[File]
    which: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    @classmethod
    def one(cls, file: File, offset: int, size: int) -> "Ranges":
        return cls([file], *(np.array([number], np.int64) for number in (0, offset, size)))

    def sliced(self, part: slice) -> "Ranges":
        return Ranges(self.files, self.which[part], self.offsets[part], self.sizes[part])


Collect = Callable[[int, int, np.ndarray], None]
"""`collect(start, stop, out)` puts the ranges `start:stop` end to end into a uint8 array."""

Visit = Callable[[slice, np.ndarray, np.ndarray], None]
"""`visit(group, handles, offsets)` gets a slice of the ranges, and where `read_ranges` finds it."""


class Storage(ABC):
    """Reads the files of one shard set. It must be safe to share between threads, and to pickle."""

    gap = 4096
    """Ranges at most this many bytes apart are cheaper to read as one."""

    is_cache = False
    """Whether what is read is kept on local disk."""

    @abstractmethod
    def url(self, path: str = "") -> str:
        """Return the full name of a file, or of the shard set, as it may be shown to users."""

    @abstractmethod
    def read_manifest(self) -> bytes:
        """Read the one file whose size is not known. If it is missing, raise an `InputError`."""

    @abstractmethod
    def fetch(self, ranges: Ranges) -> Collect:
        """Start reading the ranges, without waiting. A range that is collected twice is read twice.

        A file that is missing or has the wrong size raises `DamageError`, here or when collected.
        """

    @abstractmethod
    def fresh(self) -> "Storage":
        """Return another storage for the same files, with descriptors or connections of its own."""

    @abstractmethod
    def close(self) -> None:
        """Release every file, thread and connection. To read again, call `fresh`."""

    # The next three methods are optional. Without them, all bytes come through `fetch`.

    def visit_descriptors(self, ranges: Ranges, start: int, stop: int, visit: Visit) -> None:
        """If the files are local, call `visit` on consecutive groups of the ranges `start:stop`.

        A kernel can then read them itself, which saves a copy. `visit` checks what it reads, and a
        cache catches its `DamageError`. The caller collects whatever it has not got this way.
        """
        return

    def local_path(self, path: str) -> Path | None:
        """Return where a library can open the file itself, or None if it must be downloaded."""
        return None

    def retry_on_damage(self, read_and_check: Callable[[], T]) -> T:
        """Return the result of the call. A storage that can damage bytes in transit retries it."""
        return read_and_check()

    # The rest are helpers for callers.

    def read_range(self, file: File, offset: int, size: int) -> np.ndarray:
        out = np.empty(size, np.uint8)
        self.fetch(Ranges.one(file, offset, size))(0, 1, out)
        return out

    def damaged(self, path: str, cause: str) -> DamageError:
        """Return the error for a damaged file. `cause` follows its name: "is missing"."""
        return DamageError(f"{self.url(path)} {cause}. {REMEDY}", path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
