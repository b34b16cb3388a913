"""A first look at an HDF5 file, from a process that can be lost.

The library loops for ever on some damaged heaps of text, and crashes on some damaged types.
Neither can be caught, so a forked child reads the text and the attributes first.
"""

import faulthandler
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress

import h5py

from shardify._schema.errors import InputError
from shardify._sources.cells.containers import ORGANISM
from shardify._sources.cells.hdf5 import open_hdf5

SECONDS = 3.0
"""Of processor time for one element, so that slow storage is never taken for a loop."""

_SECONDS_A_TEXT = 2e-5
_DEPTH = 6


def rehearse(path: str, obsm: Sequence[str]) -> None:
    """Refuse a file that hangs or crashes HDF5. It does nothing where forking is not safe."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return
    try:
        with warnings.catch_warnings():
            # Python counts the idle threads of BLAS and Arrow, which the child does not use.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            _rehearse_and_exit(path, obsm)
        ending = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except OSError:
        return
    if ending in (signal.SIGVTALRM, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE):
        raise InputError(
            f"{path} is damaged: the HDF5 library "
            f"{'hangs' if ending == signal.SIGVTALRM else 'crashes'} on it. Copy or write it again."
        )


def _rehearse_and_exit(path: str, obsm: Sequence[str]) -> None:
    try:
        import resource

        gc.disable()  # The parent's garbage is not ours to finalise.
        os.closerange(3, 1 << 16)  # Nor its locks to hold.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        with open_hdf5(path) as root:
            _touch(root, (), obsm)
    finally:
        os._exit(0)


def _touch(parent: h5py.Group, above: tuple[str, ...], obsm: Sequence[str]) -> None:
    """Ordinary errors are left for the parent to meet and report."""
    for name in parent:
        if not _needed((*above, name), obsm):
            continue
        with suppress(Exception):
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            node = parent[name]
            for key in node.attrs:
                with suppress(Exception):
                    node.attrs[key]
            if isinstance(node, h5py.Group):
                _touch(node, (*above, name), obsm)
            elif node.dtype.hasobject:
                signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS + node.size * _SECONDS_A_TEXT)
                node[...]


def _needed(path: tuple[str, ...], obsm: Sequence[str]) -> bool:
    match path:
        case ("obsp" | "varp" | "varm",) | ("raw", "varm"):
            return False
        case ("obsm", key):
            return key in obsm
        case ("uns", key):
            return key in ORGANISM or key.endswith("_categories")
    return len(path) <= _DEPTH
