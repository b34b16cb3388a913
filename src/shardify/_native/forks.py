"""Making a fork wait until no other thread holds a lock that the child may need.

A forked child has only the thread that forked, so a lock that another thread held stays locked
forever. A `DataLoader` forks its workers while the threads of other loaders are running. Those
threads take locks that we cannot list: in numba, in imports, in random generators, in OpenSSL and
in the user's transforms. So before any fork they are paused between two pieces of work.
"""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

from shardify._core.errors import warn

# Every wait is bounded, since the other thread may itself be waiting for the one that forks.
WAIT_SECONDS = 10.0
COMPILE_SECONDS = 30.0
_POLL_SECONDS = 0.001

_fork_lock = threading.RLock()
_forking: dict[int, ExitStack] = {}
"""For each thread that is about to fork, what to undo afterwards."""


class ForkGuard:
    """Marks work that a fork waits for. Threads do not enter it while a fork is pending."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.is_closed = False

    def enter(self) -> None:
        # A thread adds itself and then checks, and a fork closes and then checks, so at least one
        # of them sees the other.
        self.threads.add(thread := threading.get_ident())
        while self.is_closed:
            self.threads.discard(thread)
            fork_is_over = _fork_lock.acquire(timeout=WAIT_SECONDS)
            self.threads.add(thread)
            if not fork_is_over:
                return
            _fork_lock.release()

    def leave(self, *_: object) -> None:
        self.threads.discard(threading.get_ident())

    __enter__, __exit__ = enter, leave

    def is_idle(self) -> bool:
        return self.threads.copy() <= _forking.copy().keys()


JOBS = ForkGuard()
"""A loader's threads while they read and collate."""

NETWORK = ForkGuard()
"""The event loops of remote shard sets. They are paused second, since jobs wait for them."""


def _no_thread_is_importing() -> bool:
    # Python has a lock for each module that is being imported, and no public way to see them.
    references = getattr(importlib._bootstrap, "_module_locks", {}).copy()
    owners = {getattr(reference(), "owner", None) for reference in references.values()}
    return not owners & (sys._current_frames().keys() - _forking.copy().keys())


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _compiler_locks() -> tuple[Any, ...]:
    """Numba's and LLVM's, in the order in which numba takes them. Each wraps an `RLock`."""
    return global_compiler_lock, ffi.lib._lock


def _before_fork() -> None:
    if threading.get_ident() in _forking:
        return
    undo = _forking[threading.get_ident()] = ExitStack()
    if _fork_lock.acquire(timeout=COMPILE_SECONDS):
        undo.callback(_fork_lock.release)
    for guard in JOBS, NETWORK:
        undo.callback(setattr, guard, "is_closed", False)
        guard.is_closed = True
        _wait_until(guard.is_idle)
    _wait_until(_no_thread_is_importing)
    compilers_are_idle = True
    for wrapper in _compiler_locks():
        if wrapper._lock.acquire(timeout=COMPILE_SECONDS):
            undo.callback(wrapper._lock.release)
        else:
            compilers_are_idle = False
    if not (compilers_are_idle and JOBS.is_idle()):
        warn(
            "This process forks while another thread is still in a long read, transform or "
            "compilation. If the child hangs, start workers with "
            "multiprocessing.set_start_method('forkserver')."
        )


def _after_fork() -> None:
    if undo := _forking.pop(threading.get_ident(), None):
        undo.close()


def _after_fork_in_child() -> None:
    global _fork_lock
    _after_fork()
    _forking.clear()
    JOBS.threads.clear()
    NETWORK.threads.clear()
    # If a wait timed out, a thread that the child does not have still holds these.
    _fork_lock = threading.RLock()
    for wrapper in _compiler_locks():
        if wrapper._lock.acquire(blocking=False):
            wrapper._lock.release()
        else:
            wrapper._lock = threading.RLock()


_modules_at_install = 0


def install_fork_hooks() -> None:
    """Register our hooks, and again if modules have been imported since.

    The hook that was registered last runs first. Ours must run before that of a library such as
    h5py, which takes a lock that a job may need in order to finish.
    """
    global _modules_at_install
    if hasattr(os, "register_at_fork") and len(sys.modules) > _modules_at_install:
        _modules_at_install = len(sys.modules)
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
        )
