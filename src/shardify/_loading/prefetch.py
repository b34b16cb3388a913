"""Running jobs on threads, ahead of the consumer, with their results in order."""

import atexit
import os
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, NamedTuple

from shardify._core.cgroups import memory_limit
from shardify._core.errors import ShardifyError
from shardify._native.forks import JOBS, install_fork_hooks

_READY_BYTES = 40 << 20
_MOST_READY = 32
_MOST_BYTES = 512 << 20
"""Threads are left idle sooner than results of more than this, or two results, are under way."""

_MEMORY_SHARE = 8
"""Nor do results take more than one part in this many of the memory that the process may use."""

LEAST_DEPTH = 2


class PrefetchTask(NamedTuple):
    """Some work. It may wait for earlier jobs, since those have all been started.

    Attributes:
        run: For a job that `delivers`, gives the result and its size in bytes.
        interrupt: Makes a running job give up soon.
    """

    run: Callable[[], Any]
    delivers: bool
    interrupt: Callable[[], None] | None = None


class Failure(NamedTuple):
    """Stands for a result that could not be made, until its turn comes."""

    error: BaseException


_END = object()


def prefetch_depth(size: int, threads: int, memory: int) -> int:
    """How many results of this size may be ready or under way, in a process with `memory` bytes."""
    ready, busy = min(_READY_BYTES // size, _MOST_READY), min(_MOST_BYTES // size, threads + 1)
    return max(min(max(ready, busy), memory // _MEMORY_SHARE // size), LEAST_DEPTH)


def _contents(result: Any) -> list[Any]:
    if isinstance(result, list):
        return [item for part in result for item in _contents(part)]
    return list(result.values()) if isinstance(result, dict) else []


class _Crew:
    """Threads take the next job themselves, so that the consumer only picks up results."""

    def __init__(
        self, jobs: Generator[PrefetchTask, None, None], threads: int, memory: int
    ) -> None:
        self.jobs = jobs
        self.results: dict[int, Any] = {}
        # Freeing a tensor lets go of the GIL, which the consumer would then have to win back. So
        # what is in a small result is held here too, and is freed by a thread of ours.
        self.held: dict[int, list[Any]] = {}
        self.running: dict[int, PrefetchTask] = {}
        self.issued = self.consumed = 0
        self.memory, self.depth = memory, LEAST_DEPTH
        self.stopped = self.exhausted = False
        self.awaited = -1
        self.taking = threading.Lock()
        # Queues serve as bells, which may ring for nothing. Ctrl-C inside a Condition breaks it.
        self.arrived: SimpleQueue[None] = SimpleQueue()
        self.bells: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(threads)]
        self.resting: set[int] = set()
        self.pid = os.getpid()
        self.threads = [
            threading.Thread(target=self.work, args=(worker,), name="shardify", daemon=True)
            for worker in range(threads)
        ]

    def work(self, worker: int) -> None:
        while True:
            if self.issued - self.consumed >= self.depth:
                self._rest(worker)
            with JOBS:
                if not self._work_once(worker):
                    return

    def _work_once(self, worker: int) -> bool:
        with self.taking:
            if self.stopped or self.exhausted:
                return False
            number = self.issued
            if number - self.consumed >= self.depth:
                return True
            try:
                job = self.running[worker] = next(self.jobs)
            except BaseException as error:
                self.exhausted = True
                self._deliver(number, _END if isinstance(error, StopIteration) else Failure(error))
                return False
            self.issued += job.delivers
        try:
            self._free_spent()
            result = job.run()
            # Again while the consumer may be waiting. Once it wakes, the two would trade the GIL.
            self._free_spent()
            if job.delivers:
                self.depth = prefetch_depth(result[1] + 1, len(self.threads), self.memory)
                if result[1] < _READY_BYTES // 2:
                    self.held[number] = _contents(result[0])
                self._deliver(number, result[0])
        except BaseException as error:
            if not job.delivers:
                raise
            self._deliver(number, Failure(error))
        finally:
            del self.running[worker]
        return True

    def _free_spent(self) -> None:
        for spent in [old for old in list(self.held) if old < self.consumed - 1]:
            self.held.pop(spent, None)

    def _rest(self, worker: int) -> None:
        self.resting.add(worker)
        # Looking again after signing up means that no call to wake is missed.
        if self.issued - self.consumed >= self.depth and not self.stopped:
            self.bells[worker].get()

    def _wake(self) -> None:
        for _ in range(len(self.resting)):
            self.bells[self.resting.pop()].put(None)

    def _deliver(self, number: int, result: Any) -> None:
        self.results[number] = result
        if self.awaited == number:
            self.arrived.put(None)

    def next(self) -> Any:
        number = self.consumed
        if number not in self.results:
            if os.getpid() != self.pid:
                raise ShardifyError(
                    "This iteration began before a fork, and its threads stayed in the parent. "
                    "Iterate over the loader afresh in the child."
                )
            self.awaited = number
            self._wake()
            while number not in self.results:
                self.arrived.get()
        self.consumed += 1
        # Waking a thread costs the consumer more than all else here, so it is done seldom.
        if self.resting and self.issued - self.consumed <= self.depth - max(self.depth // 3, 1):
            self._wake()
        return self.results.pop(number)

    def stop(self) -> None:
        """Wait for the threads to end, and close the jobs."""
        if os.getpid() != self.pid:
            return
        self.stopped = True
        for bell in self.bells:
            bell.put(None)
        for thread in self.threads:
            while thread.is_alive():
                # Again each time, since a thread may have been just about to start its job.
                for job in list(self.running.values()):
                    if job.interrupt:
                        job.interrupt()
                thread.join(0.05)
        with self.taking:
            self.jobs.close()
        self.results.clear()
        self.held.clear()
        _crews.discard(self)


_crews: set[_Crew] = set()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside torch when the interpreter ends aborts the process."""
    for crew in list(_crews):
        crew.stop()


def run_ahead(
    jobs: Generator[PrefetchTask, None, None], threads: int, sharers: int = 1
) -> Generator[Any, None, None]:
    """The results of the jobs that deliver. However it ends, no thread is left.

    Args:
        sharers: Processes that draw on the same memory, such as ranks and workers.
    """
    install_fork_hooks()
    crew, consumer = _Crew(jobs, threads, memory_limit() // sharers), threading.get_ident()
    _crews.add(crew)
    stop = crew.stop
    try:
        for thread in crew.threads:
            thread.start()
        while True:
            result = [crew.next()]
            if result[0] is _END:
                return
            if isinstance(result[0], Failure):
                raise result.pop().error
            # Nothing here may hold on to a batch, or its memory could not be used again.
            yield result.pop()
    except GeneratorExit:
        # The garbage collector can get here on any thread, even one that the crew is waiting for.
        if threading.get_ident() != consumer and not crew.stopped:
            stop = threading.Thread(target=crew.stop, name="shardify", daemon=True).start
        raise
    finally:
        stop()
