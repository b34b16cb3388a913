"""Faults while loading: a worker that is killed, and leaks over many epochs."""

import gc
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from builders import make_adata

from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import ShardifyError, convert, wds_loader

_CELLS = (1200, 500, 200, 100)
_MAX_GROWTH_BYTES = 8 << 20


def _check(batch: dict, counts: np.ndarray) -> None:
    if not np.array_equal(batch["x"], counts[batch["index"].numpy()]):
        raise WrongSamples("a batch does not hold its rows")


def _worker_trial(
    out: Path, counts: np.ndarray, number: int, rng: random.Random
) -> tuple[str, str]:
    loader, process = wds_loader(out, batch_size=32, num_workers=2), psutil.Process()
    kill_step, rows = rng.randrange(len(loader) // 2), []
    try:
        for step, batch in enumerate(loader):
            _check(batch, counts)
            rows += batch["index"].tolist()
            if step == kill_step:
                rng.choice(process.children()).kill()
    except (RuntimeError, ShardifyError) as error:
        assert "worker" in str(error), error
    else:
        raise WrongSamples(f"the epoch ended in silence, after {len(rows)} samples")
    assert not process.children(), "a worker is left"
    return REFUSED, ""


def _usage(threads_before: int) -> np.ndarray:
    """Return this process's memory, and its numbers of threads, open files and children."""
    gc.collect()
    process, deadline = psutil.Process(), time.monotonic() + 1
    # A thread that has been joined takes a moment to go.
    while process.num_threads() > threads_before and time.monotonic() < deadline:
        time.sleep(0.005)
    anonymous = process.memory_info().rss - process.memory_info().shared
    return np.array([anonymous, process.num_threads(), process.num_fds(), len(process.children())])


def _epochs_trial(
    out: Path, counts: np.ndarray, workers: int, epochs: int, number: int, rng: random.Random
) -> tuple[str, str]:
    gc.freeze()
    loader = wds_loader(out, ratios="balanced", shuffle_buffer=512, num_workers=workers)
    usages = []
    for _ in range(epochs):
        last = rng.randrange(2 * len(loader))
        for step, batch in enumerate(loader):
            _check(batch, counts)
            if step == last:
                break
        usages.append(_usage(min((usage[1] for usage in usages), default=0)))
    tenth = max(epochs // 10, 3)
    memory, *others = np.min(usages[-tenth:], axis=0) - np.min(usages[tenth : 2 * tenth], axis=0)
    growth = f"memory {memory / 1e6:+.1f} MB, threads {others[0]:+}, open files {others[1]:+}"
    assert memory < _MAX_GROWTH_BYTES and max(others) <= 0, growth
    return RIGHT, growth


def run(settings: Settings) -> Iterator[Result]:
    adata, out = make_adata(_CELLS, genes=500), settings.folder / "out"
    convert(adata, out, shard_size="200KB", quiet=True)
    counts = adata.X.toarray()
    _check(next(iter(wds_loader(out))), counts)
    trial = partial(_worker_trial, out, counts)
    yield run_trials(settings, "SIGKILL of a loader worker", settings.count(10), trial)
    epochs = settings.count(200, 10)
    for workers, how in (0, "on threads"), (1, "with a worker"):
        trial = partial(_epochs_trial, out, counts, workers, epochs)
        yield run_trials(settings, f"{epochs} epochs {how}, half left early", 1, trial)
