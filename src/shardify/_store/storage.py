"""Bytes by name and range, from a folder. `remote` does the same for URLs."""

import contextlib
import errno
import itertools
import json
import os
import re
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardify._core.errors import DamageError, ShardifyError
from shardify._core.system_errors import permission_message, raise_if_temporary
from shardify._native.addresses import address_of, c_function, call_fadvise, call_pread
from shardify._native.kernels import kernel

T = TypeVar("T")

MANIFEST = "manifest.json"

REMEDY = "Restore it from a copy, or convert again."

MAX_OPEN_FILES = 192

PREAD = c_function(None, "pread")
_FADVISE = c_function(None, "posix_fadvise")
_FILES_AT_ONCE = 16
_ADVICE_BYTES = 128 * 1024
_GIB = 1 << 30


class File(NamedTuple):
    """A path inside a shard set, and the size that it should have."""

    path: str
    size: int


class Ranges(NamedTuple):
    """Byte ranges, sorted by file: int64 arrays, with `which` pointing into `files`."""

    files: Sequence[File]
    which: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    @classmethod
    def one(cls, file: File, offset: int, size: int) -> "Ranges":
        return cls([file], *(np.array([number], np.int64) for number in (0, offset, size)))


Fetch = Callable[[int, int, np.ndarray], None]
"""Puts the ranges from a first to a last (exclusive) end to end into a uint8 array."""

Act = Callable[[Ranges, slice, np.ndarray], None]
"""Takes some of the ranges, and an open file descriptor for each of them."""


class Storage(ABC):
    """Where a shard set's files are. It can be pickled, and is opened again after a fork."""

    gap: int
    """So many bytes cost about as much as one more request."""

    @abstractmethod
    def url(self, path: str = "") -> str:
        """The full name of a file, for users and for messages."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """A whole file. Raises FileNotFoundError if it is not there."""

    @abstractmethod
    def fetch(self, ranges: Ranges) -> Fetch:
        """Set the ranges on their way, without waiting. One collected twice is read twice."""

    @abstractmethod
    def fresh(self) -> "Storage":
        """Another handle on the same place, which shares nothing that is open."""

    @abstractmethod
    def close(self) -> None:
        """Give back every file, thread and connection. To read on, take a `fresh` handle."""

    def over_files(self, ranges: Ranges, first: int, last: int, act: Act) -> None:
        """Call `act` on stretches of the ranges in turn, if their files are ones that open."""
        return

    def insist(self, attempt: Callable[[], T]) -> T:
        """Read and check something: again, where the damage may have been done on the way."""
        return attempt()

    def damaged(self, path: str, cause: str) -> DamageError:
        return DamageError(f"{self.url(path)} {cause}. {REMEDY}", path)

    def unreadable(self, path: str, error: OSError) -> ShardifyError:
        """The error for a failed open or read: damage, unless a permission or a limit is why."""
        raise_if_temporary(error, self.url(path))
        if message := permission_message(error, self.url(path)):
            return ShardifyError(message)
        return self.damaged(path, f"cannot be read ({error.strerror})")

    def wrong_size(self, file: File, size: int) -> DamageError:
        return self.damaged(file.path, f"has {size:,} bytes, not {file.size:,}")


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", place))


def open_storage(place: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Storage:
    if is_url(place):
        from shardify._store.remote.storage import RemoteStorage

        return RemoteStorage(str(place), options or {})
    return LocalStorage(Path(place).expanduser().absolute())


@kernel
def read_ranges(
    pread: int, fds: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> int:
    """Put ranges end to end, with one call for neighbours. Return how many are there for sure."""
    target, first, size = address_of(out), 0, 0
    for i in range(len(fds)):
        size += sizes[i]
        if i + 1 < len(fds) and fds[i + 1] == fds[i] and offsets[i + 1] == offsets[i] + sizes[i]:
            continue
        offset = offsets[first]
        while size:
            got = call_pread(pread, fds[i], target, size if size < _GIB else _GIB, offset)
            if got <= 0:
                return first
            target, offset, size = target + got, offset + got, size - got
        first = i + 1
    return first


@kernel
def _advise(
    fadvise: int, advice: int, fds: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> None:
    for i in range(len(fds)):
        # Linux cuts each request down to the device's read-ahead size.
        for done in range(0, sizes[i], _ADVICE_BYTES):
            step = min(sizes[i] - done, _ADVICE_BYTES)
            call_fadvise(fadvise, fds[i], offsets[i] + done, step, advice)


def _open_file_budget() -> int:
    try:
        import resource
    except ImportError:
        return MAX_OPEN_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if limit < 0 else min(MAX_OPEN_FILES, limit // 4)


class LocalStorage(Storage):
    """A local or mounted folder. It keeps files open, up to a budget."""

    gap = 4096

    def __init__(self, root: Path, open_files: int = MAX_OPEN_FILES) -> None:
        self.root = root
        self._lock = threading.Lock()
        self._budget = min(open_files, _open_file_budget())
        self._at_once = min(max(_open_file_budget() // 8, 1), _FILES_AT_ONCE)
        self._fds: dict[str, int] = {}
        self._users: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStorage, (self.root,)

    def fresh(self) -> "LocalStorage":
        return LocalStorage(self.root)

    def url(self, path: str = "") -> str:
        return str(self.root / path)

    def read(self, path: str) -> bytes:
        self._check_is_file(path, (self.root / path).stat())
        return (self.root / path).read_bytes()

    def fetch(self, ranges: Ranges) -> Fetch:
        if _FADVISE and len(ranges.sizes) and not self._is_cached(ranges):
            self.over_files(ranges, 0, len(ranges.sizes), self._announce)

        def collect(first: int, last: int, out: np.ndarray) -> None:
            if ranges.sizes[first:last].sum() > len(out):
                raise ValueError("the ranges do not fit the buffer")

            def read(ranges: Ranges, part: slice, fds: np.ndarray) -> None:
                self._read(ranges, part, fds, out[ranges.sizes[first : part.start].sum() :])

            self.over_files(ranges, first, last, read)

        return collect

    def close(self) -> None:
        with self._lock:
            for path in [path for path in self._fds if not self._users.get(path)]:
                os.close(self._fds.pop(path))

    def _is_cached(self, ranges: Ranges) -> bool:
        """Whether a few of the ranges, spread over all, are in the page cache."""
        for i in range(0, len(ranges.sizes), -(-len(ranges.sizes) // 6)):
            file = ranges.files[ranges.which[i]]
            fd = self._acquire(file)
            try:
                middle = int(ranges.offsets[i] + ranges.sizes[i] // 2)
                os.preadv(fd, [bytearray(1)], middle, os.RWF_NOWAIT)
            except (OSError, AttributeError):
                return False
            finally:
                self._release(file.path)
        return True

    def _announce(self, ranges: Ranges, part: slice, fds: np.ndarray) -> None:
        _advise(_FADVISE, os.POSIX_FADV_WILLNEED, fds, ranges.offsets[part], ranges.sizes[part])

    def _read(self, ranges: Ranges, part: slice, fds: np.ndarray, out: np.ndarray) -> None:
        offsets, sizes = ranges.offsets[part], ranges.sizes[part]
        done = read_ranges(PREAD, fds, offsets, sizes, out) if PREAD else 0
        if done == len(sizes):
            return
        # What the kernel left is read from Python, which retries and knows the cause of a failure.
        targets = sizes.cumsum() - sizes
        for which, some in itertools.groupby(range(done, len(sizes)), ranges.which[part].item):
            path = ranges.files[which].path
            try:
                with (self.root / path).open("rb") as stream:
                    for i in some:
                        stream.seek(int(offsets[i]))
                        if stream.readinto(out[targets[i] :][: sizes[i]].data) != sizes[i]:
                            raise self.damaged(path, "is cut short")
            except OSError as error:
                raise self.unreadable(path, error) from error

    def over_files(self, ranges: Ranges, first: int, last: int, act: Act) -> None:
        which = ranges.which[first:last]
        edges = [0, *(np.flatnonzero(which[1:] != which[:-1]) + 1).tolist(), len(which)]
        for group in range(0, len(edges) - 1 if len(which) else 0, self._at_once):
            bounds = edges[group : group + self._at_once + 1]
            files = [ranges.files[which[edge]] for edge in bounds[:-1]]
            fds: list[int] = []
            try:
                fds.extend(self._acquire(file) for file in files)
                part = slice(first + bounds[0], first + bounds[-1])
                act(ranges, part, np.repeat(np.array(fds, np.int64), np.diff(bounds)))
            finally:
                for file in files[: len(fds)]:
                    self._release(file.path)

    def _acquire(self, file: File) -> int:
        with self._lock:
            if file.path in self._fds:
                self._users[file.path] = self._users.get(file.path, 0) + 1
                return self._fds[file.path]
        fd = self._open(file)
        with self._lock:
            if self._fds.setdefault(file.path, fd) != fd:
                os.close(fd)
            self._users[file.path] = self._users.get(file.path, 0) + 1
            return self._fds[file.path]

    def _release(self, path: str) -> None:
        # Windows sweep the files in order, so closing the newest beats closing the oldest.
        with self._lock:
            self._users[path] -= 1
            if not self._users[path]:
                del self._users[path]
                if len(self._fds) > self._budget:
                    os.close(self._fds.pop(path))

    def _open(self, file: File) -> int:
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # a FIFO in a file's place must not hang
        try:
            fd = os.open(self.root / file.path, flags)
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(file.path) from None
        except OSError as error:
            if error.errno == errno.EMFILE and self._budget:
                # Keeping files open only saves time, so give that up before failing.
                self._budget = 0
                self.close()
                return self._open(file)
            raise self.unreadable(file.path, error) from error
        try:
            self._check_is_file(file.path, status := os.fstat(fd))
            if status.st_size != file.size:
                raise self.wrong_size(file, status.st_size)
        except BaseException:
            os.close(fd)
            raise
        if _FADVISE:
            # We announce what we need. The system's guesses would read what we do not.
            with contextlib.suppress(OSError):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return fd

    def _missing(self, path: str) -> DamageError:
        """The file may have been lost, or the whole shard set removed or replaced meanwhile."""
        cause = None
        with contextlib.suppress(OSError):
            if not self.root.exists():
                cause = f"{self.root} has been moved, removed or unmounted"
            elif json.dumps(path).encode() not in self.read(MANIFEST):
                cause = f"another conversion has overwritten {self.root}"
        if cause is None:
            return self.damaged(path, "is missing")
        message = f"{self.url(path)} is missing: {cause} since it was opened. Open it again."
        return DamageError(message, path)

    def _check_is_file(self, path: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(path, "is not a regular file")
