"""File locks for work that can also be done without them, so that no wait is endless.

A lock's holder may have been stopped, by Ctrl-Z or by a scheduler, and then keeps it for hours.
"""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

with suppress(ImportError):  # Windows has no such locks, and does not come here.
    import fcntl

_POLL_SECONDS = 0.002
_TIMED_OUT: set[Path] = set()
"""The locks for which this process has waited in vain, and that it has not held since."""


def try_to_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def exclusive_lock(path: Path, seconds: float) -> Iterator[None]:
    """Hold the lock, or raise `TimeoutError` after `seconds`.

    Building a loader may need one lock hundreds of times. So after a timeout, later calls do not
    wait, until one of them finds the lock free.
    """
    deadline = time.monotonic() + seconds
    with path.open("ab") as file:
        while not try_to_lock(file):
            if path in _TIMED_OUT or time.monotonic() > deadline:
                _TIMED_OUT.add(path)
                raise TimeoutError(errno.ETIMEDOUT, "Another process keeps it locked", str(path))
            time.sleep(_POLL_SECONDS)
        _TIMED_OUT.discard(path)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.
