"""Running the read stage's tasks on threads, ahead of the training loop (the *consumer*).

1. Each thread takes the next task from one shared generator, so tasks start in order.
2. Tasks that make batches are numbered 0, 1, 2, ... and store their result under that number.
3. The consumer takes the results in that order, and sleeps while the next one is missing.
4. Threads sleep while `depth` results are ready or being made. The consumer wakes them once it has
   taken a third of those.

Each thread, the consumer included, sleeps on a `SimpleQueue` of its own, and must recheck its
condition when woken. A `threading.Condition` would not do: Ctrl-C can leave it broken.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, NamedTuple

from shardify._core.cgroups import memory_limit
from shardify._core.errors import ShardifyError
from shardify._native.forks import JOBS, install_fork_hooks

MIN_DEPTH = 2
_MAX_READY = 32
_READY_BYTES = 40 << 20
_BUSY_BYTES = 512 << 20


class PrefetchTask(NamedTuple):
    """Work for a thread. It may wait for earlier tasks, since those have all been started.

    Attributes:
        run: If the task `makes_batches`, returns a list of them, and their size in bytes.
        interrupt: Makes the running task give up soon.
    """

    run: Callable[[], Any]
    makes_batches: bool
    interrupt: Callable[[], None] | None = None


Tasks = Generator[PrefetchTask, None, None]


class Failure(NamedTuple):
    """Takes the place of a batch that could not be made. The error is raised at its turn."""

    error: BaseException


def drained(batches: list[Any]) -> Generator[Any, None, None]:
    """Yield a task's batches, and raise the error of a `Failure` at its turn."""
    # Pop each batch: a reference left in the list would keep its memory from being reused.
    while batches:
        if isinstance(batches[0], Failure):
            raise batches.pop(0).error
        yield batches.pop(0)


def prefetch_depth(size: int, threads: int, memory: int) -> int:
    """Return how many results of `size` bytes may be ready or being made at once.

    That is up to 32 within 40 MiB or, if more, enough to keep every thread busy within 512 MiB.
    They take at most an eighth of the process's `memory`, but two are always allowed.
    """
    ready, busy = min(_READY_BYTES // size, _MAX_READY), min(_BUSY_BYTES // size, threads + 1)
    return max(min(max(ready, busy), memory // 8 // size), MIN_DEPTH)


def _values_in(batches: Any) -> list[Any]:
    if isinstance(batches, list):
        return [value for batch in batches for value in _values_in(batch)]
    return list(batches.values()) if isinstance(batches, dict) else []


class _Prefetcher:
    """The threads of one iteration, and what they share with the consumer."""

    def __init__(self, tasks: Tasks, threads: int, memory: int, max_depth: int) -> None:
        self.tasks, self.tasks_lock = tasks, threading.Lock()
        self.running: dict[int, PrefetchTask] = {}  # By thread.
        self.results: dict[int, list[Any] | None] = {}  # By number. None marks the end.
        # Freeing a tensor releases the GIL, which the consumer would then have to wait for. So a
        # small result's tensors get a second reference here, which one of our threads drops later.
        self.to_free: dict[int, list[Any]] = {}
        self.started = self.consumed = 0  # Counts of tasks that make batches.
        self.memory, self.depth, self.max_depth = memory, MIN_DEPTH, max_depth
        self.stopped = self.exhausted = self.closed = False
        self.awaited = -1  # The number of the result that the consumer last slept for.
        self.consumer_wakeup: SimpleQueue[None] = SimpleQueue()
        self.wakeups: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(threads)]
        self.sleeping: set[int] = set()
        self.pid = os.getpid()
        self.threads = [
            threading.Thread(target=self._work, args=(thread,), name="shardify", daemon=True)
            for thread in range(threads)
        ]

    def _work(self, thread: int) -> None:
        while True:
            if self.started - self.consumed >= self.depth:
                self.sleeping.add(thread)
                # Check again, or a wake-up that came just before the line above would be missed.
                if self.started - self.consumed >= self.depth and not self.stopped:
                    self.wakeups[thread].get()
            with JOBS:  # A fork waits until every thread has left this block.
                if not self._run_next_task(thread):
                    return

    def _run_next_task(self, thread: int) -> bool:
        """Run one task if `depth` allows it. Return False once the thread should end."""
        with self.tasks_lock:
            if self.stopped or self.exhausted:
                return False
            number = self.started
            if number - self.consumed >= self.depth:
                return True
            try:
                task = self.running[thread] = next(self.tasks)
            except BaseException as error:
                self.exhausted = True
                self._store(number, None if isinstance(error, StopIteration) else [Failure(error)])
                return False
            self.started += task.makes_batches
        try:
            self._free_consumed()
            result = task.run()
            # Free again before `_store` wakes the consumer, which would compete for the GIL.
            self._free_consumed()
            if task.makes_batches:
                batches, size = result
                depth = prefetch_depth(size + 1, len(self.threads), self.memory)
                self.depth = min(depth, self.max_depth)
                if size < _READY_BYTES:
                    self.to_free[number] = _values_in(batches)
                self._store(number, batches)
        except BaseException as error:
            if not task.makes_batches:
                raise
            self._store(number, [Failure(error)])
        finally:
            del self.running[thread]
        return True

    def _free_consumed(self) -> None:
        """Drop our references to the results before the one that the consumer is using."""
        for number in [old for old in list(self.to_free) if old < self.consumed - 1]:
            self.to_free.pop(number, None)

    def _store(self, number: int, result: list[Any] | None) -> None:
        self.results[number] = result
        if self.awaited == number:
            self.consumer_wakeup.put(None)

    def _wake_threads(self) -> None:
        for _ in range(len(self.sleeping)):
            self.wakeups[self.sleeping.pop()].put(None)

    def next_result(self) -> list[Any] | None:
        """In the consumer: wait for the next task's batches. Return None after the last task."""
        number = self.consumed
        if number not in self.results:
            if os.getpid() != self.pid:
                raise ShardifyError(
                    "This iteration began before a fork, and its threads stayed in the parent. "
                    "Iterate over the loader afresh in the child."
                )
            self.awaited = number
            self._wake_threads()
            while number not in self.results:
                self.consumer_wakeup.get()
        self.consumed += 1
        # Waking a thread is the costliest step here, so wait until a third of `depth` is free.
        if self.sleeping and self.started - self.consumed <= self.depth - max(self.depth // 3, 1):
            self._wake_threads()
        return self.results.pop(number)

    def stop(self) -> None:
        """Wait for the threads to end, and close the generator of tasks."""
        # A generator may be finalised after `_stop_all`, when Python has cleared this module.
        if self.closed or os.getpid() != self.pid:
            return
        self.stopped = True
        for wakeup in self.wakeups:
            wakeup.put(None)
        for thread in self.threads:
            while thread.is_alive():
                # Keep interrupting, since a thread may have been just about to start its task.
                for task in list(self.running.values()):
                    if task.interrupt:
                        task.interrupt()
                thread.join(0.05)
        with self.tasks_lock:
            self.tasks.close()
        self.results.clear()
        self.to_free.clear()
        _active.discard(self)
        self.closed = True


_active: set[_Prefetcher] = set()


@atexit.register
def _stop_all() -> None:
    """Stop every thread, since one that is inside torch when Python exits aborts the process."""
    for prefetcher in list(_active):
        prefetcher.stop()


def prefetch(
    tasks: Tasks, threads: int, processes: int = 1, max_depth: int = sys.maxsize
) -> Generator[Any, None, None]:
    """Run the tasks on threads, and yield their batches in order. No thread outlives the generator.

    Args:
        processes: How many ranks and workers share this machine's memory.
        max_depth: A limit on `depth`, of at least `MIN_DEPTH`.
    """
    install_fork_hooks()
    prefetcher = _Prefetcher(tasks, threads, memory_limit() // processes, max_depth)
    consumer, stop = threading.get_ident(), prefetcher.stop
    _active.add(prefetcher)
    try:
        for thread in prefetcher.threads:
            thread.start()
        while (batches := prefetcher.next_result()) is not None:
            yield from drained(batches)
    except GeneratorExit:
        # The garbage collector may close the generator on any thread, even one that `stop` would
        # wait for. So unless this is the consumer, stop from a new thread.
        if not prefetcher.stopped and threading.get_ident() != consumer:
            stop = threading.Thread(target=prefetcher.stop, name="shardify", daemon=True).start
        raise
    finally:
        stop()
