"""How long a new process waits for its first batch, once torch and shardify are imported."""

import time
from itertools import islice

from benchmark.consumer import touch
from benchmark.loaders.shardify import load
from shardify import wds_loader  # noqa: F401  (names are lazy, so this is what imports it)

OPTIONS = {"output": "sparse", "ratios": "balanced"}


def late_state(store: str) -> dict:
    loader = load(store, **OPTIONS).loader
    for _ in islice(loader, len(loader) * 9 // 10):
        pass
    return loader.state_dict()


def first_batch(store: str, state: dict | None = None) -> dict:
    start = time.perf_counter()
    batches = load(store, **OPTIONS)
    if state:
        batches.loader.load_state_dict(state)
    epoch = iter(batches)
    touch(next(epoch))
    return {"seconds": time.perf_counter() - start}


def first_run(source: str, store: str, encoding: str) -> dict:
    """Convert a small file and take a batch. With no cached kernel, that is mostly compiling."""
    from shardify import convert

    start = time.perf_counter()
    convert(source, store, encoding=encoding)
    first_batch(store)
    return {"seconds": time.perf_counter() - start}
