"""The loader's three stages: plan, read and collate. Each is a generator."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardify._core.cores import ranks_on_node, usable_cores
from shardify._loading.batches import BatchMaker, Make
from shardify._loading.prefetch import Failure, PrefetchTask, run_ahead
from shardify._loading.readers import Feed, Request
from shardify._loading.samples import Drawn, Surroundings
from shardify._sampling.plan import Window

_MOST_THREADS = 8
"""Past this, threads mostly queue for the GIL."""

_RELEASE_SECONDS = 0.05
"""How long to wait for a straggling batch to free its window's buffer, before taking a third."""


def worker_share() -> tuple[int, int]:
    """Which of a `DataLoader`'s workers this process is, and how many there are."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def every_nth(windows: Iterator[Window], first: int, step: int) -> Iterator[Window]:
    """Only the batches `first`, `first + step` and so on."""
    for window in windows:
        sizes = np.diff(window.offsets)
        own = np.zeros(len(sizes), bool)
        own[first::step] = True
        first = first - len(sizes) if first >= len(sizes) else (first - len(sizes)) % step
        if own.all():
            yield window
        elif own.any():
            draws = np.repeat(own, sizes)
            offsets = np.concatenate([[0], sizes[own].cumsum()])
            yield Window(window.positions[draws], offsets, window.seeds[draws])


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class _Load:
    """A window being read: the jobs that read it, and the jobs that make its batches."""

    def __init__(self, window: Window, request: Request, feed: Feed, at_once: int) -> None:
        self.window, self.request, self._feed = window, request, feed
        offsets = window.offsets.tolist()
        step = max(at_once // offsets[1], 1)
        self.groups = [offsets[at : at + step + 1] for at in range(0, len(offsets) - 1, step)]
        self.pending: list[Future[None]] = []
        self._made = itertools.count(1)
        self.released = threading.Event()

    def reads(self) -> list[PrefetchTask]:
        self._scanned, reads = self.request.start()
        self.pending = [Future() for _ in reads]
        pairs = zip(self.pending, reads, strict=True)
        return [
            PrefetchTask(partial(_settle, future, read), False, self._feed.close)
            for future, read in pairs
        ]

    def batches(self, around: Surroundings, make: Make) -> Iterator[PrefetchTask]:
        for offsets in self.groups:
            yield PrefetchTask(partial(self._batches, offsets, around, make), True)

    def _batches(self, offsets: list[int], around: Surroundings, make: Make) -> Any:
        def together(edges: list[int]) -> tuple[list[Any], int]:
            part = slice(edges[0], edges[-1])
            drawn = Drawn(around, self._scanned, self.request, self.window.seeds, part)
            return make(drawn, [edge - part.start for edge in edges])

        try:
            for future in self.pending:
                future.result()
            self.pending = []
            if len(offsets) > 2:
                with suppress(Exception):
                    return together(offsets)
            # One at a time after a failure too, so that the batches before it come as usual.
            batches, size = together(offsets[:2])
            try:
                for pair in itertools.pairwise(offsets[1:]):
                    batches += together(list(pair))[0]
            except Exception as error:
                batches.append(Failure(error))
            return batches, size
        finally:
            if next(self._made) == len(self.groups):
                del self._scanned
                self.released.set()


@dataclass(frozen=True, eq=False)
class ReadStage:
    """Windows to jobs.

    Among one window's batches come the reads of the next, and the look-up of the one after that.
    So two windows are in memory, and the storage hears of a read a window before it is needed.
    """

    around: Surroundings
    batches: BatchMaker
    sample_bytes: int

    def __call__(self, windows: Iterator[Window]) -> Generator[PrefetchTask, None, None]:
        feed, make = self.around.feed.open(), self.batches.maker()
        at_once = self.batches.at_once(self.sample_bytes)

        def look_up() -> _Load | None:
            window = next(windows, None)
            return _Load(window, feed.request(window.positions), feed, at_once) if window else None

        def looking() -> tuple[Future[_Load | None], PrefetchTask]:
            future: Future[_Load | None] = Future()
            return future, PrefetchTask(partial(_settle, future, look_up), False, feed.close)

        reading: list[Future[None]] = []
        try:
            future, job = looking()
            yield job
            previous: _Load | None = None
            current: _Load | None = None
            while True:
                count = len(current.groups) if current else 0
                batches = current.batches(self.around, make) if current else iter(())
                # A few batches first: by then the last window's buffer is free for the next.
                lead = count // 8
                yield from itertools.islice(batches, lead)
                coming = None if future.exception() else future.result()
                if coming is None:
                    yield from batches
                    # Ending closes the feed, through which other threads may still be reading.
                    wait(reading)
                    future.result()
                    return
                if previous and lead:
                    previous.released.wait(_RELEASE_SECONDS)
                future, job = looking()
                others = coming.reads()
                reading = [read for read in (*reading, *coming.pending) if not read.done()]
                others.insert(0 if current else 1, job)
                yield from _interleave(others, batches, (count - lead) * 3 // 4)
                del others, batches
                previous, current = current, coming
        finally:
            feed.close()


def _interleave(
    others: list[PrefetchTask], batches: Iterator[PrefetchTask], among: int
) -> Iterator[PrefetchTask]:
    """All of both, with `others` spread over the first `among` batches."""
    given = 0
    for number, job in enumerate(others):
        due = number * among // len(others)
        yield from itertools.islice(batches, due - given)
        given = due
        yield job
    yield from batches


@dataclass(frozen=True)
class CollateStage:
    """Jobs to batches, on threads. None stands for this process's part of the usable cores."""

    threads: int | None

    def __call__(self, jobs: Generator[PrefetchTask, None, None]) -> Generator[Any, None, None]:
        sharers = ranks_on_node() * worker_share()[1]
        with closing(run_ahead(jobs, thread_count(self.threads, sharers), sharers)) as groups:
            for group in groups:
                # Nothing here may hold on to a batch, or its memory could not be used again.
                while group:
                    if isinstance(group[0], Failure):
                        raise group.pop(0).error
                    yield group.pop(0)


def thread_count(threads: int | None, sharers: int) -> int:
    """The threads asked for, or else this process's part of the cores that `sharers` share."""
    return threads or min(usable_cores(sharers), _MOST_THREADS)
