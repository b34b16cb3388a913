"""The training loop's side: how fast batches come, and how long it waits for them."""

import importlib
import time
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from benchmark import disk
from benchmark.child import peak_memory

SLOW_RATE = 10_000
SECONDS = 1
TIMED_SECONDS = 2.5
PAGE = 4_096


def rate(loader: str, store: str, cold: bool = False, **options: Any) -> dict:
    """Samples a second over as many whole epochs as fill `TIMED_SECONDS`.

    If `cold`, the files are evicted before each epoch, which is not timed. A loader slower than
    `SLOW_RATE` is stopped after `SECONDS`, or its module's own, once it has delivered all that it
    had read.
    """
    module = module_of(loader)
    batches = module.load(store, **options)
    touch(next(iter(batches)))
    if not cold:
        disk.read_through(store)

    patience = getattr(module, "SECONDS", SECONDS)
    samples, whole, seconds = 0, True, 0.0
    while whole and seconds < TIMED_SECONDS:
        if cold:
            if hasattr(batches, "unmap"):
                batches.unmap()
            disk.evict(store)
        start = time.perf_counter() - seconds
        for step, batch in enumerate(batches, 1):
            samples += touch(batch)
            if step % module.BURST == 0 and not getattr(batches, "holds_more", False):
                seconds = time.perf_counter() - start
                if seconds > patience and samples < SLOW_RATE * seconds:
                    whole = False
                    break
        else:
            seconds = time.perf_counter() - start

    figures = {"rate": samples / seconds, "samples": samples, "whole": whole}
    if hasattr(module, "BASELINE"):
        figures["memory"] = peak_memory() - module.BASELINE
    if hasattr(batches, "reads"):
        figures |= batches.reads()
    return figures


def waiting(loader: str, store: str, **options: Any) -> dict:
    """The share of an epoch, from its first batch on, that a training loop spends in `next`.

    The step takes twice the loader's own time for a batch. It holds the GIL for half of that, as
    Python launching kernels does, and sleeps through the rest, as if waiting for a GPU.
    """
    batches = module_of(loader).load(store, **options)
    touch(next(iter(batches)))
    disk.read_through(store)
    start = time.perf_counter()
    steps = sum(1 for batch in batches if touch(batch))
    half_step = (time.perf_counter() - start) / steps

    epoch = iter(batches)
    batch = next(epoch)
    waited, start = 0.0, time.perf_counter()
    for _ in range(steps - 1):
        busy_until = time.perf_counter() + half_step
        touch(batch)
        while time.perf_counter() < busy_until:
            pass
        time.sleep(half_step)
        asked = time.perf_counter()
        batch = next(epoch)
        waited += time.perf_counter() - asked
    return {"waiting": waited / (time.perf_counter() - start)}


def module_of(loader: str) -> ModuleType:
    return importlib.import_module(f"benchmark.loaders.{loader}")


def touch(batch: tuple) -> int:
    """Read from every page of a batch, so that no loader can put work off. Returns its size."""
    x, labels = batch
    for part in _parts(x):
        if isinstance(part, bytes):
            part[::PAGE]
        else:
            flat = np.asarray(part).reshape(-1)
            flat[:: PAGE // flat.itemsize].tobytes()
    return len(labels)


def _parts(x: Any) -> Iterable:
    if isinstance(x, list | tuple | Iterator):
        return x
    if hasattr(x, "get_columns"):
        return ()  # A Polars frame is in memory, but in many pieces, which NumPy would copy.
    if hasattr(x, "indptr"):
        return x.data, x.indices
    if getattr(x, "is_sparse_csr", False):
        return x.values(), x.col_indices()
    return (x,)
