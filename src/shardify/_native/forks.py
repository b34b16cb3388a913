"""Making a fork wait until no other thread holds a lock that the child may need.

A forked child has only the thread that forked, so a lock that another thread held stays locked
forever. A `DataLoader` forks its workers while the threads of other loaders are running. Those
threads take locks that we cannot list: in numba, in imports, in random generators, in OpenSSL and
in the user's transforms. So before any fork they are paused between two pieces of work.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack

from shardify._core.errors import warn
from shardify._native.numba_internals import compiler_locks, replace_stuck_compiler_locks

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
        """Whether every thread inside the guard is itself about to fork."""
        return self.threads.copy() <= _forking.copy().keys()


JOBS = ForkGuard()
"""Entered by a loader's threads while they read and collate."""

NETWORK = ForkGuard()
"""Entered by the event loops of remote storage. It closes second, since `JOBS` wait for them."""


def _no_thread_is_importing() -> bool:
    """Whether no other thread is inside an import, during which it holds the module's lock."""
    return not any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        for thread, innermost in sys._current_frames().items()
        if thread not in _forking
        for frame, _ in traceback.walk_stack(innermost)
    )


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _before_fork() -> None:
    if threading.get_ident() in _forking:
        return  # The hook is registered several times, and has already run.
    undo = _forking[threading.get_ident()] = ExitStack()
    if _fork_lock.acquire(timeout=COMPILE_SECONDS):
        undo.callback(_fork_lock.release)
    for guard in JOBS, NETWORK:
        undo.callback(setattr, guard, "is_closed", False)
        guard.is_closed = True
        _wait_until(guard.is_idle)
    _wait_until(_no_thread_is_importing)
    compilers_are_idle = True
    for lock in compiler_locks():
        if lock.acquire(timeout=COMPILE_SECONDS):
            undo.callback(lock.release)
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
    replace_stuck_compiler_locks()


_modules_at_install = 0


def install_fork_hooks() -> None:
    """Register our hooks, and again if modules have been imported since.

    The hook that was registered last runs first. Ours must run before that of a library such as
    h5py, which takes a lock that a loader's thread may need in order to finish.
    """
    global _modules_at_install
    if hasattr(os, "register_at_fork") and len(sys.modules) > _modules_at_install:
        _modules_at_install = len(sys.modules)
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
        )
