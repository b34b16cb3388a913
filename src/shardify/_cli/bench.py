"""`shardify bench`: the speed of the loader and of the disk, on the user's own shard set."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from shardify._core.errors import ShardifyWarning
from shardify._core.units import in_bytes
from shardify._load import wds_loader
from shardify._store.shard_set import ShardSet, catalog_of, is_url

_READ_BYTES = 8 << 20


def rates(shards: ShardSet, seconds: float, batch_size: int) -> Iterator[tuple[str, str]]:
    """Yield the title and the result of each measurement. One lasts `seconds`, or an epoch."""
    cells = catalog_of(shards).manifest.values is not None
    with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        loader: Any = wds_loader(
            shards,
            split="all",
            batch_size=batch_size,
            collate="sparse" if cells else "dense",
            rank=0,
            world_size=1,
        )

    def load(steps: int | None = None) -> tuple[int, str]:
        """Load `steps` batches, or else for `seconds`. Return their number, and the rate as text.

        Every call loads the same batches, so a second call finds them in the page cache.
        """
        loader.set_epoch(0)
        before, start, samples, step = loader.reads.bytes, time.perf_counter(), 0, 0
        with closing(iter(loader)) as batches:
            for step, batch in enumerate(batches, 1):
                samples += len(batch["index"])
                if step == steps or (steps is None and time.perf_counter() - start > seconds):
                    break
        elapsed = time.perf_counter() - start
        read = in_bytes((loader.reads.bytes - before) / elapsed)
        return step, f"{samples / elapsed:,.0f} samples a second, reading {read} a second"

    load(1)  # Compile the kernels before anything is timed.
    local = not is_url(shards.path)
    tars = [Path(url) for url in shards.urls("all")] if local else []
    cold = local and _evict(tars)
    if cold:
        yield "disk, sequential", f"{in_bytes(_sequential_rate(tars, seconds))} a second"
        _evict(tars)
    steps, rate = load()
    yield "loader, cold" if cold else "loader", rate
    if local:
        yield "loader, warm", load(steps)[1]


def _evict(files: list[Path]) -> bool:
    """Drop the files from the page cache. Return False if the system cannot do that."""
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in files:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def _sequential_rate(files: list[Path], seconds: float) -> float:
    """Return the bytes a second at which the files are read, one after the other."""
    buffer, total, start = bytearray(_READ_BYTES), 0, time.perf_counter()
    for path in files:
        with path.open("rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                total += count
                if time.perf_counter() - start > seconds:
                    return total / (time.perf_counter() - start)
    return total / (time.perf_counter() - start)
