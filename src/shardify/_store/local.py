"""Storage in a local or mounted folder.

`fetch` asks the operating system to load the ranges into its page cache, and collecting copies
them from there with `pread`. Kernels make both calls, so that the GIL is released once for many
ranges. On a system without these C functions, Python's own files do the reading.

The first files to be read stay open, up to a budget. The kernels open the others for each read.
Every window goes through the files in the same order, so replacing the oldest would gain nothing.
"""

import contextlib
import errno
import itertools
import json
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import DamageError, InputError, ShardifyError
from shardify._core.system_errors import permission_message, raise_if_temporary
from shardify._core.units import counted
from shardify._native.addresses import c_function
from shardify._native.files import (
    OPEN_FLAGS,
    ClosedFiles,
    advise_ranges,
    close_files,
    open_handles,
    read_ranges,
)
from shardify._store.storage import (
    MANIFEST,
    Collect,
    File,
    LostManifestError,
    Ranges,
    Storage,
    Visit,
)

MAX_OPEN_FILES = 8192
_SELECT_FDS = 1024
"""`select` takes only descriptors below this. If the limit allows, those are left to other code."""
PREAD = c_function(None, "pread")
_FADVISE = c_function(None, "posix_fadvise")
_PATH = attrgetter("path")
_RELEASE_SECONDS = 5.0
_KEPT_FDS: set[int] = set()
"""The descriptors that all storages of this process keep open. The budget is for them together."""


def _open_file_limit() -> int:
    """Return how many files the process may have open."""
    try:
        import resource
    except ImportError:
        return 0
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if 0 <= limit < 2**31 else 2**31 - 1


def has_index_files(folder: Path) -> bool:
    return any(folder.glob("meta/*/index.bin"))


class LocalStorage(Storage):
    """The files under `root`. They stay open until the process keeps `open_files` in all."""

    def __init__(self, root: Path, open_files: int = MAX_OPEN_FILES) -> None:
        self.root, limit = root, _open_file_limit()
        # The system hands out the lowest free number, so this leaves the last quarter to others.
        self._allowed = range(_SELECT_FDS if limit >= 2 * _SELECT_FDS else 0, limit - limit // 4)
        # If others have reached that quarter, the free numbers below it may be the only ones left.
        # Given a number, `exists` tells whether that descriptor is open.
        is_crowded = os.path.exists(self._allowed.stop)  # noqa: PTH110
        self._budget = 0 if is_crowded else min(open_files, limit // 4)
        self._closed_files, self._closed_handles = ClosedFiles(), dict[str, int]()
        self._fds: dict[str, int] = {}
        self._table: tuple[Sequence[File], object, np.ndarray] = (), None, np.empty(0, np.int64)
        self._lock = threading.Condition()
        self._opening = 0  # The files that threads are opening, to keep them.
        self._users = 0  # The reads that may be using a descriptor.
        self._unwanted_fds: list[int] = []  # To be closed when there is no such read.

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStorage, (self.root,)

    def fresh(self) -> "LocalStorage":
        other = LocalStorage(self.root)
        other._closed_files, other._closed_handles = self._closed_files, self._closed_handles
        return other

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
        if _FADVISE and len(sizes) and not self._is_cached(ranges):
            with self._handles(ranges, 0, len(sizes)) as handles:
                advise_ranges(_FADVISE, os.POSIX_FADV_WILLNEED, handles, offsets, sizes)
        return partial(self.read, ranges)

    def read(self, ranges: Ranges, start: int, stop: int, out: np.ndarray) -> None:
        """Collect the ranges `start:stop`, whether or not they were fetched."""
        offsets, sizes, done = ranges.offsets[start:stop], ranges.sizes[start:stop], 0
        if sizes.sum() > len(out):
            raise ValueError("the ranges do not fit the buffer")
        if PREAD:
            with self._handles(ranges, start, stop) as handles:
                done = read_ranges(PREAD, handles, offsets, sizes, out)
        if done < len(sizes):
            self._read_in_python(ranges, start + done, stop, out[sizes[:done].sum() :])

    def visit_descriptors(self, ranges: Ranges, start: int, stop: int, visit: Visit) -> None:
        with self._handles(ranges, start, stop) as handles:
            visit(slice(start, stop), handles, ranges.offsets[start:stop])

    def close(self) -> None:
        with self._lock:
            self._unwanted_fds += self._fds.values()
            self._fds = {}
            self._close_unwanted()

    def _close_unwanted(self) -> None:
        if self._unwanted_fds and not self._users:
            fds, self._unwanted_fds = self._unwanted_fds, []
            _KEPT_FDS.difference_update(fds)
            close_files(fds)
            self._lock.notify_all()

    @contextlib.contextmanager
    def _handles(self, ranges: Ranges, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield a handle for each of the ranges `start:stop`, valid inside the block."""
        while True:
            fds = self._fds
            handles = self._look_up(ranges.files, ranges.which[start:stop], fds)
            with self._lock:
                if fds is self._fds:  # Otherwise `close` has closed these descriptors meanwhile.
                    self._users += 1
                    break
        try:
            yield handles
        finally:
            with self._lock:
                self._users -= 1
                self._close_unwanted()

    def _look_up(self, files: Sequence[File], which: np.ndarray, fds: dict[str, int]) -> np.ndarray:
        """Return the handle of each of `files[which]`, after opening those that may stay open.

        Every read of samples passes the same list, that of all tars. So the handles of the longest
        list are kept in an array, with 0 for the files that have not been looked up yet.
        """
        known_files, known_fds, table = self._table
        if files is not known_files or fds is not known_fds:
            table = np.zeros(len(files), np.int64)
            if len(files) >= len(known_files):
                self._table = files, fds, table
        handles = table[which]
        missing = which[handles <= 0 if len(_KEPT_FDS) < self._budget else handles == 0]
        if not len(missing):
            return handles
        numbers = list(dict.fromkeys(missing.tolist()))
        new = [files[number] for number in numbers]
        paths, when_closed = list(map(_PATH, new)), self._handles_when_closed(new)
        if len(_KEPT_FDS) < self._budget:
            self._keep_open(dict(zip(paths, when_closed, strict=True)))
        table[numbers] = list(map(fds.get, paths, when_closed))
        return table[which]

    def _handles_when_closed(self, files: Sequence[File]) -> list[int]:
        """Return each file's handle from `ClosedFiles`. It is made once, for all fresh copies."""
        known = self._closed_handles
        with contextlib.suppress(KeyError):
            # `map` runs no Python code for each file, and a window may have thousands.
            return list(map(known.__getitem__, map(_PATH, files)))
        if new := [file for file in files if file.path not in known]:
            root = str(self.root)
            handles = self._closed_files.handles((f"{root}/{path}", size) for path, size in new)
            known.update(zip(map(_PATH, new), handles, strict=True))
        return [known[file.path] for file in files]

    def _keep_open(self, handles: dict[str, int]) -> None:
        """Open as many of the files as the budget allows. A bad one is reported when it is read."""
        with self._lock:
            room = max(self._budget - len(_KEPT_FDS) - self._opening, 0)
            paths = [path for path in handles if path not in self._fds][:room]
            self._opening += len(paths)
        fds = open_handles([handles[path] for path in paths], self._allowed)
        with self._lock:  # Other threads may have opened these files or others meanwhile.
            self._opening -= len(paths)
            for path, fd in zip(paths, fds, strict=True):
                if fd >= 0 and len(_KEPT_FDS) < self._budget and path not in self._fds:
                    self._fds[path] = fd
                    _KEPT_FDS.add(fd)
                elif fd >= 0:
                    os.close(fd)

    def _is_cached(self, ranges: Ranges) -> bool:
        """Guess whether the ranges are in the page cache, by probing up to six of them."""
        probed = ranges.sliced(slice(0, None, -(-len(ranges.sizes) // 6)))
        middles = (probed.offsets + probed.sizes // 2).tolist()
        with self._handles(probed, 0, len(middles)) as handles:
            for number, handle, middle in zip(probed.which, handles.tolist(), middles, strict=True):
                fd = handle
                try:
                    if handle < 0:
                        fd = os.open(f"{self.root}/{ranges.files[number].path}", OPEN_FLAGS)
                    os.preadv(fd, [bytearray(1)], middle, os.RWF_NOWAIT)
                except (OSError, AttributeError):
                    return False
                finally:
                    if fd != handle:
                        os.close(fd)
        return True

    def _read_in_python(self, ranges: Ranges, start: int, stop: int, out: np.ndarray) -> None:
        """Unlike the kernel, Python retries interrupted calls, and reports why one fails."""
        at = 0
        for which, numbers in itertools.groupby(range(start, stop), ranges.which.item):
            file = ranges.files[which]
            try:
                with os.fdopen(self._open(file), "rb") as stream:
                    for i in numbers:
                        stream.seek(int(ranges.offsets[i]))
                        if stream.readinto(out[at : at + ranges.sizes[i]].data) != ranges.sizes[i]:
                            raise self.damaged(file.path, "is cut short")
                        at += ranges.sizes[i]
            except OSError as error:
                raise self._unreadable(file.path, error) from error

    def _open(self, file: File) -> int:
        """Open and check a file. Not to be called inside `_handles`, whose end it may wait for."""
        keeps_files = bool(self._budget or self._unwanted_fds)
        try:
            fd = os.open(self.root / file.path, OPEN_FLAGS | getattr(os, "O_BINARY", 0))
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(file.path) from None
        except OSError as error:
            if error.errno == errno.EMFILE and keeps_files:
                # Keeping files open only saves time, so give that up before failing.
                with self._lock:
                    self._budget = 0
                    self.close()
                    is_freed = self._lock.wait_for(lambda: not self._unwanted_fds, _RELEASE_SECONDS)
                if is_freed:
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
