"""Writing files so that each appears whole or not at all, and locking."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardify._core.atomic import TEMPORARIES, whole_file
from shardify._core.errors import InputError, ShardifyError, warn
from shardify._core.system_errors import permission_message, raise_if_temporary

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]


def replacing(path: Path, *, durable: bool = False) -> contextlib.AbstractContextManager[BinaryIO]:
    """A `whole_file`, in a folder that is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return whole_file(path, durable=durable)


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as stream:
        stream.write(data)


def remove_temporaries(*folders: Path) -> None:
    """Remove what `replacing` left behind in a process that was killed."""
    for path in [path for folder in folders for path in folder.rglob(TEMPORARIES)]:
        path.unlink(missing_ok=True)


def flush_folder(path: Path) -> None:
    """Make the names in a folder durable, where the system can."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        # Some systems cannot open or flush a folder at all. These errors are real failures.
        raise_if_temporary(error, path)
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def locked(path: Path, busy: str | None, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that ends with the process. If it is taken, raise `busy`, or if None, wait."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as stream:
            try:
                if fcntl is None:
                    raise OSError(errno.ENOSYS, "no locks on this system")
                kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(stream, kind | (fcntl.LOCK_NB if busy else 0))
            except BlockingIOError:
                raise ShardifyError(busy) from None
            except OSError as error:
                warn(f"{path} cannot be locked ({error.strerror}). Run one conversion at a time.")
            # The last holder removes the file, and a lock on a removed file guards nothing.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                yield
                return


@contextlib.contextmanager
def explained(place: object) -> Iterator[None]:
    """Turn a failure of the file system into our own error."""
    try:
        yield
    except (InputError, ImportError, RuntimeError) as error:
        raise_if_temporary(error, place)
        raise
    except OSError as error:
        raise_if_temporary(error, place)
        if message := permission_message(error, place):
            raise ShardifyError(message) from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or move the spill with --tmp" if full else "Put that right"
        raise ShardifyError(
            f"{error.filename or place}: {error.strerror or error}. {remedy}, and run the same "
            "command again: it carries on from the finished tasks."
        ) from error
