"""The share of a loader's CPU time that holds the GIL. Its inverse bounds the cores it can use.

A timer of CPU time interrupts whichever thread is running, and the handler notes whether that
thread holds the GIL. The handler is machine code, since a Python one would run later, with the GIL.
"""

import ctypes
import signal
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from benchmark import disk
from benchmark.loaders.shardify import make_loader
from shardify._native.addresses import atomic_add

CPU_SECONDS = 8
INTERVAL = 0.001
"""The system rounds it up to its own tick, which is 1 to 10 ms."""


def share(store: str, **options: Any) -> dict:
    """Measure whole epochs. The loop only drops each batch, so all time is the loader's."""
    loader = make_loader(store, **options)
    disk.read_through(store)

    def epochs(cpu_seconds: float) -> None:
        until = time.process_time() + cpu_seconds
        while time.process_time() < until:
            for _ in loader:
                pass

    epochs(INTERVAL)
    return {"gil": share_of(lambda: epochs(CPU_SECONDS))}


def share_of(work: Callable[[], object]) -> float:
    """Return the share of the process's CPU time, during `work`, that was spent with the GIL."""
    ticks = np.zeros(2, np.int64)
    address = ticks.ctypes.data
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @numba.cfunc("void(int32)")
    def count(_: int) -> None:
        atomic_add(address + 8 * holds_gil(), 1)

    ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(count.address))
    signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return float(ticks[1] / ticks.sum())
