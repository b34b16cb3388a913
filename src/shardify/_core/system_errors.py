"""Recognising failures that are not a file's fault: permissions, exhausted limits, lost mounts.

Libraries wrap these in errors of their own. Code that catches such an error asks here first, so
that it does not call an intact file damaged, or skip a good input.
"""

import errno
import math
import os
from collections.abc import Iterator
from pathlib import Path

from shardify._core.cgroups import memory_limit
from shardify._core.errors import InputError, ShardifyError

_OPEN_FILES = (
    "The process has too many open files. Raise its limit with `ulimit -n`, or close some files, "
    "and run again."
)
_MEMORY = "The process is out of memory. Free some, or allow it more, and run again."
_MOUNT = "The file system does not answer. Check that it is still mounted, and run again."
_THREADS = (
    "The process cannot start another thread. Use fewer, or raise the limit on processes "
    "(`ulimit -u`, or the container's), and run again."
)
_TEMPORARY = {
    errno.EMFILE: _OPEN_FILES,
    errno.ENFILE: "The machine has too many open files. Stop other programs, and run again.",
    errno.ENOMEM: _MEMORY,
    errno.ESTALE: _MOUNT,
    errno.ENOTCONN: _MOUNT,
}


class TemporaryError(ShardifyError):
    """The process or the machine has run out of something. The same call may succeed later."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and its chain of causes, including those hidden by `raise ... from None`."""
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)


def _temporary_remedy(error: BaseException) -> str | None:
    """Return what the user should do if this error is temporary, or else None."""
    if isinstance(error, OSError) and error.errno:
        return _TEMPORARY.get(error.errno)
    if isinstance(error, MemoryError):
        # NumPy's error has the shape of the array that was asked for. If that array could never
        # fit in memory, assume that a file's header is damaged, which is not temporary.
        return _MEMORY if math.prod(getattr(error, "shape", ())) < memory_limit() else None
    if isinstance(error, OSError | ImportError | RuntimeError):
        # The dynamic loader, HDF5 and torch give the system's message without its number.
        if os.strerror(errno.EMFILE) in str(error):
            return _OPEN_FILES
        if "can't start new thread" in str(error):
            return _THREADS
    return None


def raise_if_temporary(error: BaseException, name: object = None) -> None:
    """Raise a `TemporaryError` if a limit or a lost mount caused `error`, however it was wrapped.

    Args:
        name: The file or folder in use, in case the system's error names none.
    """
    for cause in _causes(error):
        if isinstance(cause, TemporaryError):
            raise cause
        if remedy := _temporary_remedy(cause):
            place = getattr(cause, "filename", None) or name
            raise TemporaryError(
                f"{place} cannot be used now. {remedy}" if place else remedy
            ) from cause


def _denied_message(path: Path) -> str:
    """Name what is inaccessible: `path`, or a folder above it. `path` need not exist."""
    cause = f"{path} cannot be opened"
    # `os.path.isdir` never raises, and is False for what lies inside a closed folder.
    folder = next(filter(os.path.isdir, path.absolute().parents), None)
    if folder and not os.access(folder, os.X_OK):
        cause = f"The folder {folder} cannot be entered"
    elif folder and not os.path.lexists(path):
        cause = f"{path} cannot be created in {folder}"
    return (
        f"{cause}: permission denied. Give this user access with chmod or chown, or run as a user "
        "who has access."
    )


def permission_message(error: BaseException, name: object = None) -> str | None:
    """Return the user's message if a missing permission caused `error`, or else None."""
    for cause in _causes(error):
        if isinstance(cause, PermissionError) and (place := cause.filename or name):
            return _denied_message(
                Path(os.fsdecode(place) if isinstance(place, bytes) else str(place))
            )
    return None


def with_real_cause(error: InputError, name: object = None) -> InputError:
    """Return `error`, or a clearer `InputError` if a missing permission caused it.

    If the cause is temporary, raise `TemporaryError` instead, so that `--skip-bad` does not leave
    a good input out.
    """
    raise_if_temporary(error, name)
    message = permission_message(error, name)
    if message is None:
        return error
    reworded = InputError(message)
    reworded.__cause__ = error.__cause__ or error.__context__
    return reworded
