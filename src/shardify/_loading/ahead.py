"""Running jobs on threads, ahead of the consumer, with their results in order."""

import os
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

_READY_BYTES = 64 << 20
_MOST_READY = 32


class Job(NamedTuple):
    """Some work. It may wait for earlier jobs, since those have all been started.

    Attributes:
        run: For a job that `delivers`, gives the result and its size in bytes.
        interrupt: Makes a running job give up soon.
    """

    run: Callable[[], Any]
    delivers: bool
    interrupt: Callable[[], None] | None = None


class _Failure(NamedTuple):
    error: BaseException


_END = object()


class _Crew:
    """Threads take the next job themselves, so that the consumer only picks up results."""

    def __init__(self, jobs: Generator[Job, None, None], threads: int) -> None:
        self.jobs = jobs
        self.results: dict[int, Any] = {}
        self.running: dict[int, Job] = {}
        self.issued = self.consumed = self.resting = 0
        self.least = self.depth = threads + 1
        self.stopped = self.exhausted = False
        self.awaited = -1
        self.taking = threading.Lock()
        lock = threading.Lock()
        self.room, self.arrived = threading.Condition(lock), threading.Condition(lock)

    def work(self, worker: int) -> None:
        while self._work_once(worker):
            pass

    def _work_once(self, worker: int) -> bool:
        if self.issued - self.consumed >= self.depth:
            self._rest()
        with self.taking:
            if self.stopped or self.exhausted:
                return False
            number = self.issued
            try:
                job = self.running[worker] = next(self.jobs)
            except BaseException as error:
                self.exhausted = True
                self._deliver(number, _END if isinstance(error, StopIteration) else _Failure(error))
                return False
            self.issued += job.delivers
        try:
            result = job.run()
            if job.delivers:
                self.depth = max(min(_READY_BYTES // (result[1] + 1), _MOST_READY), self.least)
                self._deliver(number, result[0])
        except BaseException as error:
            if not job.delivers:
                raise
            self._deliver(number, _Failure(error))
        finally:
            del self.running[worker]
        return True

    def _rest(self) -> None:
        with self.room:
            self.resting += 1
            while self.issued - self.consumed >= self.depth and not self.stopped:
                self.room.wait()
            self.resting -= 1

    def _deliver(self, number: int, result: Any) -> None:
        self.results[number] = result
        if self.awaited == number:
            with self.arrived:
                self.arrived.notify()

    def next(self) -> Any:
        number = self.consumed
        if number not in self.results:
            with self.arrived:
                self.awaited = number
                self.room.notify_all()
                while number not in self.results:
                    self.arrived.wait()
        self.consumed += 1
        # Waking a thread costs the consumer more than all else here, so it is done seldom.
        if self.resting and self.issued - self.consumed <= self.depth - max(self.depth // 3, 1):
            with self.room:
                self.room.notify_all()
        return self.results.pop(number)

    def stop(self) -> None:
        with self.room:
            self.stopped = True
            self.room.notify_all()
        for job in list(self.running.values()):
            if job.interrupt:
                job.interrupt()


def run_ahead(jobs: Generator[Job, None, None], threads: int) -> Generator[Any, None, None]:
    """The results of the jobs that deliver. However it ends, no thread is left."""
    crew, pid, started = _Crew(jobs, threads), os.getpid(), []
    try:
        for worker in range(threads):
            thread = threading.Thread(
                target=crew.work, args=(worker,), name="shardify", daemon=True
            )
            thread.start()
            started.append(thread)
        while True:
            result = [crew.next()]
            if result[0] is _END:
                return
            if isinstance(result[0], _Failure):
                raise result.pop().error
            # Nothing here may hold on to a batch, or its memory could not be used again.
            yield result.pop()
    finally:
        if os.getpid() == pid:
            crew.stop()
            others = [thread for thread in started if thread is not threading.current_thread()]
            for thread in others:
                thread.join()
            crew.results.clear()
            if len(others) == len(started):
                jobs.close()
