"""What a conversion by shardify takes: time, memory, open files and disk."""

import filecmp
import os
import resource
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from benchmark import disk
from benchmark.child import peak_memory
from shardify import convert, open_shards

OPEN_FILES = 256
POLL_SECONDS = 0.02
POLLS_A_SPILL_COUNT = 12


def timed(inputs: str | list[str], out: str, **options: Any) -> dict:
    start = time.perf_counter()
    convert(inputs, out, **options)
    return {"seconds": time.perf_counter() - start, "memory": peak_memory()}


def exported(shards: str, path: str) -> dict:
    """Export with the least memory budget."""
    from shardify._review.export.writer import export
    from shardify._write.options import RunOptions

    start = time.perf_counter()
    export(open_shards(shards), Path(path), run=RunOptions(memory=500_000_000), quiet=True)
    figures = {"seconds": time.perf_counter() - start, "memory": peak_memory()}
    Path(path).unlink()
    return figures


def same_tars(first: str, second: str) -> bool:
    ours, theirs = (open_shards(folder).urls("all") for folder in (first, second))
    return len(ours) == len(theirs) and all(map(partial(filecmp.cmp, shallow=False), ours, theirs))


def watched(inputs: list[str], out: str, tmp: str, **options: Any) -> dict:
    """As `timed`, and poll the open files and the spill in `tmp`.

    Polling could miss a short peak, so the system is also told to refuse more than `OPEN_FILES`.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))
    peaks = {"open_files": 0, "spill": 0}
    done = threading.Event()

    def watch() -> None:
        for poll in count():
            if done.wait(POLL_SECONDS):
                return
            peaks["open_files"] = max(peaks["open_files"], len(os.listdir("/dev/fd")))  # noqa: PTH208
            if poll % POLLS_A_SPILL_COUNT == 0:
                with suppress(FileNotFoundError):  # The spill is deleted as it is used.
                    peaks["spill"] = max(peaks["spill"], disk.size_of(tmp))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    figures = timed(inputs, out, tmp=tmp, **options)
    done.set()
    watcher.join()
    return figures | peaks
