"""Kernels that read ranges of many files, and release the GIL once for all of them.

A file is given by a *handle*, an int64. That is either an open descriptor or, if negative, a handle
from `ClosedFiles`. A kernel opens such a file, reads it and closes it again. So a thread reads any
number of files with one descriptor, and runs no Python code for any of them.
"""

import itertools
import os
import struct
from collections.abc import Iterable

import numpy as np

from shardify._native.addresses import (
    address_of,
    c_function,
    call_close,
    call_fadvise,
    call_fcntl,
    call_lseek,
    call_open,
    call_pread,
    load_i64,
)
from shardify._native.kernels import i64, inner_kernel, kernel

# Opening a named pipe must not hang.
OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_CLOEXEC", 0)

_FUNCTIONS = [c_function(None, name) for name in ("open", "lseek", "posix_fadvise", "close")]
_FCNTL = c_function(None, "fcntl")
_RANDOM = getattr(os, "POSIX_FADV_RANDOM", 0)
_SEEK_END = os.SEEK_END
_ADVICE_BYTES = 128 * 1024
_GIB = 1 << 30

# A negative handle is minus the address of a record: the addresses of `_FUNCTIONS`, the size that
# the file must have, and its path with a final zero byte. These are the fields' offsets.
_OPEN, _LSEEK, _FADVISE, _CLOSE, _SIZE, _PATH = range(0, 48, 8)
_RECORD_HEAD = struct.Struct("=5q")


class ClosedFiles:
    """Makes handles for files that are not kept open. They are valid while this object lives."""

    def __init__(self) -> None:
        self._records: list[np.ndarray] = []

    def handles(self, files: Iterable[tuple[str, int]]) -> list[int]:
        """Return a handle for each `(path, size)`."""
        records = [
            _RECORD_HEAD.pack(*_FUNCTIONS, size) + os.fsencode(path) + b"\0" for path, size in files
        ]
        self._records.append(joined := np.frombuffer(b"".join(records), np.uint8))
        addresses = itertools.accumulate(map(len, records[:-1]), initial=joined.ctypes.data)
        return [-address for address in addresses]


@inner_kernel
def _open(handle: int) -> int:
    """Return a descriptor, or -1 if the file cannot be opened or has another size."""
    if handle >= 0:
        return handle
    record = -handle
    fd = call_open(load_i64(record + _OPEN), record + _PATH, OPEN_FLAGS)
    if fd < 0:
        return i64(-1)
    if call_lseek(load_i64(record + _LSEEK), fd, 0, _SEEK_END) != load_i64(record + _SIZE):
        _close(handle, fd)
        return i64(-1)
    fadvise = load_i64(record + _FADVISE)
    if fadvise:
        call_fadvise(fadvise, fd, 0, 0, _RANDOM)  # Read no more than is asked for.
    return fd


@inner_kernel
def _close(handle: int, fd: int) -> None:
    if handle < 0:
        call_close(load_i64(-handle + _CLOSE), fd)


def open_handles(handles: list[int], allowed: range) -> list[int]:
    """Open handles of `ClosedFiles`, while an `allowed` descriptor is free. A failure gives -1."""
    import fcntl  # Windows has none, and uses no handles.

    fds = np.array(handles, np.int64)
    _open_all(fds, _FCNTL, fcntl.F_DUPFD_CLOEXEC, allowed.start, allowed.stop)
    return fds.tolist()


@kernel
def _open_all(handles: np.ndarray, fcntl: int, duplicate: int, least_fd: int, stop_fd: int) -> None:
    for i in range(len(handles)):
        handle = handles[i]
        handles[i] = fd = _open(handle)
        if 0 <= fd < least_fd:
            handles[i] = call_fcntl(fcntl, fd, duplicate, least_fd)
            _close(handle, fd)
        if handles[i] >= stop_fd:
            _close(handle, handles[i])
            for rest in range(i, len(handles)):
                handles[rest] = -1
            return


def close_files(fds: list[int]) -> None:
    """Close descriptors, with one call for each run of consecutive numbers."""
    for _, run in itertools.groupby(enumerate(sorted(fds)), lambda pair: pair[1] - pair[0]):
        numbers = [fd for _, fd in run]
        os.closerange(numbers[0], numbers[-1] + 1)


@kernel
def read_ranges(
    pread: int, handles: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> int:
    """Read ranges end to end into `out`, and return how many were read before any failure.

    Adjacent ranges share one call of `pread`.
    """
    target, first, size, fd = address_of(out), 0, 0, i64(-1)
    for i in range(len(handles)):
        size += sizes[i]
        is_last_of_file = i + 1 == len(handles) or handles[i + 1] != handles[i]
        if not is_last_of_file and offsets[i + 1] == offsets[i] + sizes[i]:
            continue
        if fd < 0:
            fd = _open(handles[i])
            if fd < 0:
                return first
        offset = offsets[first]
        while size:
            got = call_pread(pread, fd, target, size if size < _GIB else _GIB, offset)
            if got <= 0:
                _close(handles[i], fd)
                return first
            target, offset, size = target + got, offset + got, size - got
        if is_last_of_file:
            _close(handles[i], fd)
            fd = i64(-1)
        first = i + 1
    return first


@kernel
def advise_ranges(
    fadvise: int, advice: int, handles: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> None:
    """Call `posix_fadvise` on the ranges. A file that cannot be opened is left out."""
    fd = i64(-1)
    for i in range(len(handles)):
        if fd < 0:
            fd = _open(handles[i])
            if fd < 0:
                continue
        # Ask in steps, because Linux cuts each request down to the device's read-ahead size.
        for done in range(0, sizes[i], _ADVICE_BYTES):
            step = min(sizes[i] - done, _ADVICE_BYTES)
            call_fadvise(fadvise, fd, offsets[i] + done, step, advice)
        if i + 1 == len(handles) or handles[i + 1] != handles[i]:
            _close(handles[i], fd)
            fd = i64(-1)
