"""Storage in a local or mounted folder.

`fetch` asks the operating system to load the ranges into its page cache, and collecting copies
them from there with `pread`. Kernels make both calls, so that the GIL is released once for many
ranges. On a system without these C functions, Python's own files do the reading.
"""

import contextlib
import errno
import itertools
import json
import os
import stat
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import DamageError, InputError, ShardifyError
from shardify._core.system_errors import permission_message, raise_if_temporary
from shardify._core.units import counted
from shardify._native.addresses import address_of, c_function, call_fadvise, call_pread
from shardify._native.kernels import kernel
from shardify._store.storage import (
    MANIFEST,
    Collect,
    File,
    LostManifestError,
    Ranges,
    Storage,
    Visit,
)

MAX_OPEN_FILES = 192
PREAD = c_function(None, "pread")
_FADVISE = c_function(None, "posix_fadvise")
_FILES_AT_ONCE = 16
_ADVICE_BYTES = 128 * 1024
_GIB = 1 << 30


@kernel
def read_ranges(
    pread: int, fds: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> int:
    """Read ranges end to end into `out`, and return how many were read before any failure.

    Adjacent ranges share one call of `pread`.
    """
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
        # Ask in steps, because Linux cuts each request down to the device's read-ahead size.
        for done in range(0, sizes[i], _ADVICE_BYTES):
            step = min(sizes[i] - done, _ADVICE_BYTES)
            call_fadvise(fadvise, fds[i], offsets[i] + done, step, advice)


def _open_file_budget() -> int:
    """Return how many files may stay open: at most a quarter of the process's limit."""
    try:
        import resource
    except ImportError:
        return MAX_OPEN_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if limit < 0 else min(MAX_OPEN_FILES, limit // 4)


def has_index_files(folder: Path) -> bool:
    return any(folder.glob("meta/*/index.bin"))


class LocalStorage(Storage):
    """The files under `root`. Up to `open_files` of them stay open between reads."""

    def __init__(self, root: Path, open_files: int = MAX_OPEN_FILES) -> None:
        self.root = root
        self._budget = min(open_files, _open_file_budget())
        self._files_at_once = min(max(_open_file_budget() // 8, 1), _FILES_AT_ONCE)
        self._lock = threading.Lock()
        self._fds: dict[str, int] = {}
        self._users: Counter[str] = Counter()  # How many reads are using each descriptor.

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStorage, (self.root,)

    def fresh(self) -> "LocalStorage":
        return LocalStorage(self.root)

    def local_path(self, path: str) -> Path:
        return self.root / path

    def url(self, path: str = "") -> str:
        return str(self.root / path)

    def read_manifest(self) -> bytes:
        path = self.root / MANIFEST
        try:
            self._check_is_file(MANIFEST, path.stat())
            return path.read_bytes()
        except NotADirectoryError:
            raise InputError(
                f"{self.root} is a file, and a shard set is a folder. Give the folder, or to make "
                f"one from this file, run `shardify {self.root} OUT`."
            ) from None
        except FileNotFoundError:
            raise (LostManifestError if has_index_files(self.root) else InputError)(
                f"{self.root} is not a shard set: it has no {MANIFEST}. To make one, or to finish "
                f"a conversion that was stopped, run `shardify INPUT {self.root}`."
            ) from None
        except OSError as error:
            raise_if_temporary(error, path)
            message = permission_message(error, path) or f"{path} cannot be read: {error}."
            raise InputError(message) from error

    def fetch(self, ranges: Ranges) -> Collect:
        _, _, offsets, sizes = ranges

        def read_ahead(group: slice, fds: np.ndarray) -> None:
            _advise(_FADVISE, os.POSIX_FADV_WILLNEED, fds, offsets[group], sizes[group])

        def collect(start: int, stop: int, out: np.ndarray) -> None:
            def read(group: slice, fds: np.ndarray) -> None:
                self._read(ranges, group, fds, out[sizes[start : group.start].sum() :])

            if sizes[start:stop].sum() > len(out):
                raise ValueError("the ranges do not fit the buffer")
            self.visit_descriptors(ranges, start, stop, read)

        if _FADVISE and len(sizes) and not self._is_cached(ranges):
            self.visit_descriptors(ranges, 0, len(sizes), read_ahead)
        return collect

    def visit_descriptors(self, ranges: Ranges, start: int, stop: int, visit: Visit) -> None:
        which = ranges.which[start:stop]
        # The ranges between two edges lie in one file.
        edges = [0, *(np.flatnonzero(which[1:] != which[:-1]) + 1).tolist(), len(which)]
        for first in range(0, len(edges) - 1 if len(which) else 0, self._files_at_once):
            bounds = edges[first : first + self._files_at_once + 1]
            files = [ranges.files[which[edge]] for edge in bounds[:-1]]
            fds: list[int] = []
            try:
                fds.extend(self._acquire(file) for file in files)
                group = slice(start + bounds[0], start + bounds[-1])
                visit(group, np.repeat(np.array(fds, np.int64), np.diff(bounds)))
            finally:
                for file in files[: len(fds)]:
                    self._release(file.path)

    def close(self) -> None:
        with self._lock:
            for path in [path for path in self._fds if not self._users[path]]:
                os.close(self._fds.pop(path))

    def _is_cached(self, ranges: Ranges) -> bool:
        """Guess whether the ranges are in the page cache, by probing up to six of them."""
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

    def _read(self, ranges: Ranges, group: slice, fds: np.ndarray, out: np.ndarray) -> None:
        offsets, sizes = ranges.offsets[group], ranges.sizes[group]
        done = read_ranges(PREAD, fds, offsets, sizes, out) if PREAD else 0
        if done == len(sizes):
            return
        # Python reads the rest, because it retries interrupted calls and reports why one fails.
        targets = sizes.cumsum() - sizes
        for which, numbers in itertools.groupby(range(done, len(sizes)), ranges.which[group].item):
            path = ranges.files[which].path
            try:
                with (self.root / path).open("rb") as stream:
                    for i in numbers:
                        stream.seek(int(offsets[i]))
                        if stream.readinto(out[targets[i] :][: sizes[i]].data) != sizes[i]:
                            raise self.damaged(path, "is cut short")
            except OSError as error:
                raise self._unreadable(path, error) from error

    def _acquire(self, file: File) -> int:
        """Return a descriptor for the file, which stays open at least until `_release`."""
        with self._lock:
            if file.path in self._fds:
                self._users[file.path] += 1
                return self._fds[file.path]
        fd = self._open(file)
        with self._lock:
            if self._fds.setdefault(file.path, fd) != fd:
                os.close(fd)  # Another thread has opened the file meanwhile.
            self._users[file.path] += 1
            return self._fds[file.path]

    def _release(self, path: str) -> None:
        # Over the budget, close the file that was used last. Every window goes through the files
        # in the same order, so closing the oldest would always close the one that is needed next.
        with self._lock:
            self._users[path] -= 1
            if not self._users[path] and len(self._fds) > self._budget:
                os.close(self._fds.pop(path))

    def _open(self, file: File) -> int:
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # Opening a named pipe must not hang.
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
            raise self._unreadable(file.path, error) from error
        try:
            self._check_is_file(file.path, status := os.fstat(fd))
            if status.st_size != file.size:
                cause = f"has {counted(status.st_size, 'byte')}, not {file.size:,}"
                raise self.damaged(file.path, cause)
        except BaseException:
            os.close(fd)
            raise
        if _FADVISE:
            # Turn the system's own read-ahead off: `fetch` asks for exactly what is needed.
            with contextlib.suppress(OSError):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return fd

    def _check_is_file(self, path: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(path, "is not a regular file")

    def _unreadable(self, path: str, error: OSError) -> ShardifyError:
        """Return the error for a failed read: damage, unless a permission or a limit caused it."""
        raise_if_temporary(error, self.url(path))
        if message := permission_message(error, self.url(path)):
            return ShardifyError(message)
        return self.damaged(path, f"cannot be read ({error.strerror})")

    def _missing(self, path: str) -> DamageError:
        """Return the error for a missing file. It says if the whole set was moved or replaced."""
        cause = None
        with contextlib.suppress(OSError):
            if not self.root.exists():
                cause = f"{self.root} has been moved, removed or unmounted"
            elif (manifest := self.root / MANIFEST).is_file() and (
                json.dumps(path).encode() not in manifest.read_bytes()
            ):
                cause = f"another conversion has overwritten {self.root}"
        if cause is None:
            return self.damaged(path, "is missing")
        message = f"{self.url(path)} is missing: {cause} since it was opened. Open it again."
        return DamageError(message, path)
