"""The three stages of an iteration. Each is a generator that consumes the one before it.

`PlanStage` yields windows, `ReadStage` turns them into tasks, and `collate_stage` runs the tasks on
threads and yields batches.
"""

import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardify._core.cores import ranks_on_node, usable_cores
from shardify._loading.batches import BatchMaker, BatchSamples, MakeBatches
from shardify._loading.prefetch import Failure, PrefetchTask, Tasks, prefetch
from shardify._loading.readers import Reader
from shardify._sampling.orders.base import Window
from shardify._sampling.plan import Plan
from shardify._sampling.state import Checkpoint

_MAX_THREADS = 16
"""Upwards of a sixteenth of the CPU time holds the GIL, so more threads would only wait for it."""

_RELEASE_SECONDS = 0.05
"""How long to wait for a window's last batch to free its buffer, before allocating a third."""


def worker_and_count() -> tuple[int, int]:
    """Return which of a `DataLoader`'s workers this process is, and how many there are."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


@dataclass(frozen=True, eq=False)
class PlanStage:
    """Yields the windows of one iteration. Worker k of n keeps only the steps k, k + n, ..."""

    plan: Plan
    start: Checkpoint
    rank: int
    world_size: int

    def __call__(self) -> Iterator[Window]:
        first, workers = worker_and_count()
        for window in self.plan.windows(self.start.progress, self.rank, self.world_size):
            is_ours = np.zeros(len(window.offsets) - 1, bool)
            is_ours[first::workers] = True
            first = (first - len(is_ours)) % workers
            if is_ours.all():
                yield window
            elif is_ours.any():
                yield window.only(is_ours)

    @property
    def steps(self) -> int:
        """The number of steps in the iteration, over all workers."""
        return self.plan.remaining(self.start.progress, self.world_size)

    def skip(self, steps: int) -> "PlanStage":
        """Return this stage without its first `steps` steps."""
        progress = self.start.progress.advance(self.world_size, min(steps, self.steps))
        return replace(self, start=replace(self.start, progress=progress))


def _task_with_future(work: Callable[[], Any], reader: Reader) -> tuple[PrefetchTask, Future[Any]]:
    """Return a task that does some reading, and a future for its result or its error."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    return PrefetchTask(run, makes_batches=False, interrupt=reader.close), future


class WindowTasks:
    """Looks up a window's samples, and gives the tasks that read them and that make its batches.

    Attributes:
        groups: For each batch task, the offsets in the window at which its batches start and end.
        reads: The futures of the read tasks, until a batch task has seen them all finish.
        released: Set once every batch is made, when the window's buffer can be reused.
    """

    def __init__(
        self, window: Window, reader: Reader, maker: BatchMaker, make: MakeBatches, group_size: int
    ) -> None:
        self._seeds, self._reader, self._maker, self._make = window.seeds, reader, maker, make
        self._request, self._layout = reader.request(window.positions), window.layout
        offsets = window.offsets.tolist()
        step = max(group_size // offsets[1], 1)
        self.groups = [offsets[at : at + step + 1] for at in range(0, len(offsets) - 1, step)]
        self.reads: list[Future[None]] = []
        self._groups_done = itertools.count(1)
        self.released = threading.Event()

    def read_tasks(self) -> list[PrefetchTask]:
        """Allocate the window's buffer, and return the tasks that fill it."""
        self._buffer, reads = self._request.start()
        pairs = [_task_with_future(read, self._reader) for read in reads]
        self.reads = [future for _, future in pairs]
        return [task for task, _ in pairs]

    def read_now(self) -> None:
        """Allocate the window's buffer and fill it on this thread, in place of `read_tasks`."""
        self._buffer, reads = self._request.start()
        for read in reads:
            read()

    def batch_tasks(self) -> Iterator[PrefetchTask]:
        for offsets in self.groups:
            yield PrefetchTask(partial(self._make_group, offsets), True)

    def _make_group(self, offsets: list[int]) -> tuple[list[Any], int]:
        try:
            for future in self.reads:
                future.result()
            self.reads = []
            if len(offsets) > 2:
                with suppress(Exception):
                    return self._collate(offsets)
            # There is one batch, or the group failed. Going batch by batch finds the one at
            # fault, so that the batches before it are delivered as usual.
            batches, size = self._collate(offsets[:2])
            try:
                for pair in itertools.pairwise(offsets[1:]):
                    batches += self._collate(list(pair))[0]
            except Exception as error:
                batches.append(Failure(error))
            return batches, size
        finally:
            if next(self._groups_done) == len(self.groups):
                del self._buffer
                self.released.set()

    def _collate(self, offsets: list[int]) -> tuple[list[Any], int]:
        draws = slice(offsets[0], offsets[-1])
        samples = BatchSamples(
            self._maker, self._buffer, self._request, self._seeds, draws, self._layout
        )
        return self._make(samples, [offset - draws.start for offset in offsets])


@dataclass(frozen=True, eq=False)
class ReadStage:
    """Turns windows into tasks.

    A window is looked up in the index, then read, and then made into batches. These steps
    overlap: among the batch tasks of window n come the read tasks of n + 1 and the look-up of
    n + 2. So two windows are in memory, and remote storage can start on a window in advance.
    """

    reader: Reader
    maker: BatchMaker

    def __call__(self, windows: Iterator[Window]) -> Tasks:
        maker = self.maker
        make, group_size = maker.make_function(), maker.group_size(self.reader.sample_bytes)
        with closing(self.reader.open()) as reader:

            def look_up_next() -> WindowTasks | None:
                window = next(windows, None)
                return WindowTasks(window, reader, maker, make, group_size) if window else None

            look_up, looked_up = _task_with_future(look_up_next, reader)
            yield look_up
            unfinished_reads: list[Future[None]] = []
            previous: WindowTasks | None = None
            current: WindowTasks | None = None
            while True:
                count = len(current.groups) if current else 0
                batches = current.batch_tasks() if current else iter(())
                # 1. Start an eighth of the batches. Meanwhile the previous window's last batches
                # finish, which frees its buffer for the following window.
                head = count // 8
                yield from itertools.islice(batches, head)

                # 2. If there is no following window, or its look-up failed, finish this one.
                following = None if looked_up.exception() else looked_up.result()
                if following is None:
                    yield from batches
                    wait(unfinished_reads)  # Closing the reader would interrupt them.
                    looked_up.result()  # Raises the look-up's error, if there was one.
                    return

                # 3. Spread the reads over the next three quarters of the remaining batches.
                if previous and head:
                    previous.released.wait(_RELEASE_SECONDS)
                look_up, looked_up = _task_with_future(look_up_next, reader)
                reads = following.read_tasks()
                unfinished_reads = [f for f in unfinished_reads + following.reads if not f.done()]
                # At the start of an iteration, the very first read is more urgent than a look-up.
                reads.insert(0 if current else 1, look_up)
                yield from _interleave(reads, batches, (count - head) * 3 // 4)
                del reads, batches  # They refer to buffers.
                previous, current = current, following


def _interleave(
    reads: list[PrefetchTask], batches: Iterator[PrefetchTask], span: int
) -> Iterator[PrefetchTask]:
    """Yield all of both, with `reads` spread evenly over the first `span` of `batches`."""
    given = 0
    for number, read in enumerate(reads):
        due = number * span // len(reads)
        yield from itertools.islice(batches, due - given)
        given = due
        yield read
    yield from batches


def collate_stage(tasks: Tasks, threads: int | None) -> Generator[Any, None, None]:
    """Run the tasks on threads, and yield their batches in order."""
    processes = ranks_on_node() * worker_and_count()[1]
    return prefetch(tasks, thread_count(threads, processes), processes)


def thread_count(threads: int | None, processes: int) -> int:
    """Return the threads asked for, or else one process's part of the usable cores."""
    return threads or min(usable_cores(processes), _MAX_THREADS)
