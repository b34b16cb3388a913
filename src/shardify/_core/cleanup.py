"""Cleaning up after an object that a forked worker may hold a copy of."""

import os
import weakref
from collections.abc import Callable


def finalize_here(owner: object, clean_up: Callable[[], object]) -> None:
    """Call `clean_up` once `owner` is gone or at exit, but only in this process.

    A forked child inherits the finalizer, and must leave its parent's files and connections alone.
    """
    weakref.finalize(owner, _call_in, os.getpid(), clean_up)


def _call_in(pid: int, clean_up: Callable[[], object]) -> None:
    if os.getpid() == pid:
        clean_up()
