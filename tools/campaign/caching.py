"""Faults in a cache for remote shards: kills, a full disk and damaged bytes.

The shards are at a `file://` URL. To show that the cache has recovered, an epoch is then loaded
while the tars are moved away.
"""

import os
import random
import shutil
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cache_cases import checked_rows, disk_bytes, loader_of, write_shards

from campaign.trials import RIGHT, Result, Settings, WrongSamples, fork, run_trials, wait
from campaign.writing import fill_disk, mount_small_disk

_SMALL_CACHE = 1_500_000


@dataclass(frozen=True)
class _Case:
    out: Path
    counts: np.ndarray
    cache: Path

    def epoch(self, **options: Any) -> None:
        loader = loader_of(f"file://{self.out}", cache_dir=self.cache, **options)
        try:
            rows = checked_rows(loader, self.counts)
        except AssertionError:
            raise WrongSamples("a batch does not hold its rows") from None
        if sorted(rows) != list(range(len(self.counts))):
            raise WrongSamples("the epoch does not have each sample once")

    def check_recovers(self) -> None:
        self.epoch()
        away = (self.out / "train").rename(self.out / "away")
        try:
            self.epoch(seed=1)
        finally:
            away.rename(self.out / "train")

    def clear(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)


def _kill_trial(case: _Case, number: int, rng: random.Random) -> tuple[str, str]:
    """Kill one of two processes as they fill the cache, which is too small in every other trial."""
    case.clear()
    size = _SMALL_CACHE if number % 2 else None
    other = fork(partial(case.epoch, seed=1, cache_size=size))
    victim = fork(partial(case.epoch, seed=2, cache_size=size, epoch_size=10**9))
    filled, deadline = rng.randrange(_SMALL_CACHE // 2), time.monotonic() + 60
    while disk_bytes(case.cache) <= filled and time.monotonic() < deadline:
        time.sleep(0.0005)
    os.kill(victim, signal.SIGKILL)
    assert (wait(victim), wait(other)) == (-signal.SIGKILL, 0)
    assert not size or disk_bytes(case.cache) <= size, "the cache is over its size"
    case.check_recovers()
    return RIGHT, ""


def _disk_trial(case: _Case, number: int, rng: random.Random) -> tuple[str, str]:
    filler, step = case.cache.with_name("filler"), rng.randrange(4)

    def victim() -> None:
        loader = loader_of(f"file://{case.out}", cache_dir=case.cache, cache_size="1GB")
        batches = iter(loader)
        rows = checked_rows((next(batches) for _ in range(step)), case.counts)
        fill_disk(filler, rng.choice([0, 4096, 1_000_000]))
        assert len({*rows, *checked_rows(batches, case.counts)}) == len(case.counts)
        case.epoch(cache_size="1GB")

    case.clear()
    assert wait(fork(victim)) == 0, "the loader has failed on a full disk"
    filler.unlink(missing_ok=True)
    case.check_recovers()
    return RIGHT, "on a full tmpfs" if filler.parent.is_mount() else "under RLIMIT_FSIZE"


def _damage_trial(case: _Case, number: int, rng: random.Random) -> tuple[str, str]:
    """Damage a file of a cache that is warm, or in every other trial only partly filled."""
    case.clear()
    case.epoch(cache_size=_SMALL_CACHE if number % 2 else None)
    path = rng.choice(sorted(case.cache.glob("*/*/*.*")))
    at, kind = rng.randrange(path.stat().st_size), rng.randrange(5)
    with path.open("r+b") as stream:
        stream.seek(at)
        if kind < 3:
            count = rng.choice([1, 4096])
            stream.write([rng.randbytes(count), bytes(count), b"\1" * count][kind])
        elif kind == 3:
            stream.truncate()
        else:
            path.unlink()
    case.check_recovers()
    return RIGHT, ""


def run(settings: Settings) -> Iterator[Result]:
    out, disk = settings.folder / "out", settings.folder / "disk"
    disk.mkdir()
    case = _Case(out, write_shards(out), disk / "cache")
    case.check_recovers()  # This loads the kernels once, for all trials.
    kill, full, damage = (partial(t, case) for t in (_kill_trial, _disk_trial, _damage_trial))
    yield run_trials(settings, "SIGKILL while a cache is filled", settings.count(40, 2), kill)
    setup = partial(mount_small_disk, disk)
    yield run_trials(settings, "Full disk under a cache", settings.count(12), full, setup)
    yield run_trials(settings, "A cache's file is damaged", settings.count(100), damage)
