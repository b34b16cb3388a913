"""The prefetcher on its own, under more thread switches than a loader could provoke."""

import gc
import random
import signal
import sys
import threading
import time
from functools import partial

import pytest

from shardify._loading.prefetch import PrefetchTask, prefetch

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def racing():
    """Threads switch as often as they can, and all must have ended by the end."""
    interval, before = sys.getswitchinterval(), set(threading.enumerate())
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before


def numbered(count, rng, closed, fails=None):
    """Tasks of uneven length and size. Each waits for an earlier one that makes no batch."""

    def run(number, ready, size, pause):
        ready.wait()
        if pause:
            time.sleep(1e-4)
        if number == fails:
            raise KeyError(number)
        return [number], size

    try:
        for number in range(count):
            if number % 7 == 0:
                ready = threading.Event()
                yield PrefetchTask(ready.set, False)
            size = rng.choice([0, 1 << 24, 1 << 40])
            yield PrefetchTask(partial(run, number, ready, size, rng.random() < 0.1), True)
    finally:
        closed.append(True)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.slow
def test_results_come_in_order_until_the_end_a_failure_or_a_close(threads):
    before = threading.active_count()
    for seed in range(80):
        rng, closed, seen = random.Random(seed), [], []
        count = rng.randint(1, 60)
        fails, stops = (rng.choice([count, rng.randrange(count)]) for _ in range(2))
        results = prefetch(numbered(count, rng, closed, fails), threads)
        try:
            for result in results:
                seen.append(result)
                if result == stops:
                    results.close()
        except KeyError as error:
            assert error.args == (fails,) == (len(seen),)
        assert seen == list(range(min(fails, stops + 1)))
        assert closed and threading.active_count() <= before


def test_an_error_in_making_tasks_comes_after_the_earlier_results():
    def tasks():
        yield from numbered(20, random.Random(0), [])
        raise OSError("no more")

    seen = []
    with pytest.raises(OSError, match="no more"):
        seen.extend(prefetch(tasks(), 4))
    assert seen == list(range(20))


@pytest.mark.parametrize(("size", "most"), [(1, 32), (60 << 20, 8), (100 << 20, 5), (1 << 30, 2)])
def test_the_larger_the_results_the_fewer_are_made_ahead(size, most):
    started = []

    def run():
        started.append(None)
        return [None], size

    tasks = (PrefetchTask(run, True) for _ in range(60))
    for taken, _ in enumerate(prefetch(tasks, 8), 1):
        time.sleep(1e-3)
        assert len(started) <= taken + most


def test_closing_interrupts_a_task_that_would_wait_for_ever():
    started, freed = threading.Event(), threading.Event()

    def tasks():
        yield PrefetchTask(lambda: (started.set(), freed.wait()), False, freed.set)
        yield PrefetchTask(lambda: ([started.wait()], 0), True)

    results = prefetch(tasks(), 2)
    next(results)
    results.close()
    assert freed.is_set()


@pytest.mark.slow
def test_an_iterator_can_be_collected_on_one_of_its_own_threads():
    dropped, closed = threading.Event(), threading.Event()

    def tasks():
        try:
            yield PrefetchTask(lambda: ([0], 0), True)
            dropped.wait()
            gc.collect()
            yield PrefetchTask(lambda: ([1], 0), True)
        finally:
            closed.set()

    gc.disable()
    try:
        cycle = [prefetch(tasks(), 3)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        dropped.set()
        assert closed.wait(30)
    finally:
        gc.enable()


@pytest.mark.slow
def test_ctrl_c_while_threads_store_results_never_hangs():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.get_ident()

    def tasks(rng):
        yield from numbered(rng.randint(40, 80), rng, [])
        signal.pthread_kill(main, signal.SIGINT)
        yield from numbered(10**9, rng, [])

    try:
        for seed in range(400):
            results = prefetch(tasks(random.Random(seed)), 4)
            with pytest.raises(KeyboardInterrupt):
                for _ in results:
                    pass
            results.close()
    finally:
        signal.signal(signal.SIGINT, handler)
