"""However an iteration ends, nothing is left behind, nothing hangs, and the state is right."""

import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from builders import make_adata
from loader_cases import epoch_of, leaving_nothing, plain, saved

from shardify import DamageError, ShardifyError, convert, wds_loader

pytestmark = pytest.mark.timeout(120)

ARGUMENTS = {"batch_size": 4, "shuffle_buffer": 16, "threads": 3}
WORKERS = pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return convert(make_adata((200, 60, 20)), folder, shard_size="100KB", quiet=True)


@pytest.fixture(scope="module")
def unbroken(shards):
    # A first worker also starts what multiprocessing keeps for good.
    return epoch_of(wds_loader(shards, num_workers=1, **ARGUMENTS))


def rest_after(loader, shards):
    resumed = wds_loader(shards, **ARGUMENTS)
    resumed.load_state_dict(saved(loader))
    return epoch_of(resumed)


@WORKERS
@pytest.mark.slow
def test_break(shards, unbroken, num_workers):
    loader = wds_loader(shards, num_workers=num_workers, **ARGUMENTS)
    with leaving_nothing():
        for step, _ in enumerate(loader):
            if step == 2:
                break
    assert rest_after(loader, shards) == unbroken[3:]
    assert plain(next(iter(loader))) not in unbroken


@WORKERS
@pytest.mark.slow
def test_an_error_in_the_loop_whose_traceback_is_kept(shards, unbroken, num_workers):
    loader = wds_loader(shards, num_workers=num_workers, **ARGUMENTS)
    with leaving_nothing(), pytest.raises(ZeroDivisionError):
        for step, _ in enumerate(loader):
            1 / (step - 2)
    assert rest_after(loader, shards) == unbroken[3:]


@WORKERS
@pytest.mark.slow
def test_an_error_in_a_transform_comes_at_its_own_batch(shards, unbroken, num_workers):
    def transform(batch):
        if batch["index"].tolist() == unbroken[9]["index"]:
            raise KeyError("the tenth")
        return batch

    loader, seen = wds_loader(shards, transform=transform, num_workers=num_workers, **ARGUMENTS), []
    with leaving_nothing(), pytest.raises(KeyError, match="the tenth"):
        seen.extend(map(plain, loader))
    assert seen == unbroken[:9]
    assert rest_after(loader, shards) == unbroken[9:]


@pytest.mark.slow
def test_a_transform_that_raises_stop_iteration_does_not_end_the_epoch_quietly(shards):
    with leaving_nothing(), pytest.raises(RuntimeError, match="StopIteration"):
        list(wds_loader(shards, transform=lambda batch: next(iter(()))))


def flip(path):
    data = bytearray(path.read_bytes())
    data[600] ^= 1
    path.write_bytes(data)


DAMAGE = {"missing": Path.unlink, "short": lambda path: os.truncate(path, 1024), "altered": flip}


@pytest.mark.parametrize(("damage", "num_workers"), [*((d, 0) for d in DAMAGE), ("altered", 2)])
@pytest.mark.slow
def test_a_damaged_tar_is_named_after_the_sound_batches_before_it(
    shards, unbroken, tmp_path, damage, num_workers
):
    delivered = []
    for number, url in enumerate(shards.urls(cls="type 0")[1 :: 6 if num_workers else 2]):
        copy = shutil.copytree(shards.path, tmp_path / str(number))
        DAMAGE[damage](copy / "train" / Path(url).name)
        loader, seen = wds_loader(copy, num_workers=num_workers, **ARGUMENTS), []
        with leaving_nothing(), pytest.raises(DamageError, match=Path(url).name):
            seen.extend(map(plain, loader))
        assert seen == unbroken[: len(seen)]
        assert rest_after(loader, shards) == unbroken[len(seen) :]
        delivered.append(len(seen))
    assert max(delivered) > 0


def test_a_damaged_tar_stops_no_earlier_than_its_own_window(shards, tmp_path):
    copy = shutil.copytree(shards.path, tmp_path / "copy")
    flip(copy / "train" / Path(shards.urls(cls="type 2")[0]).name)
    seen = []
    with pytest.raises(DamageError):
        seen.extend(wds_loader(copy, shuffle="stored", **ARGUMENTS))
    assert len(seen) == 260 // 16 * 4


@pytest.mark.slow
def test_ctrl_c_while_waiting_for_a_batch(shards, unbroken):
    main, waiting, sent = threading.get_ident(), threading.Event(), threading.Event()

    def transform(batch):
        if batch["index"].tolist() == unbroken[5]["index"]:
            waiting.wait()
            sent.wait(0.05)
            signal.pthread_kill(main, signal.SIGINT)
            sent.wait(0.05)
        return batch

    loader = wds_loader(shards, transform=transform, **ARGUMENTS)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with leaving_nothing(), pytest.raises(KeyboardInterrupt):
            for step, _ in enumerate(loader):
                if step == 4:
                    waiting.set()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert rest_after(loader, shards) == unbroken[5:]


@pytest.mark.parametrize(
    ("num_workers", "in_a_cycle"),
    [(0, False), (0, True), pytest.param(2, False, marks=pytest.mark.slow)],
)
def test_an_abandoned_iterator(shards, unbroken, num_workers, in_a_cycle):
    loader = wds_loader(shards, num_workers=num_workers, **ARGUMENTS)
    with leaving_nothing():
        unused = iter(loader)
        holder = [iter(loader)]
        holder.append(holder if in_a_cycle else None)
        assert plain(next(holder[0])) == unbroken[0]
        del holder
        if in_a_cycle:
            gc.collect()
    del unused


def test_two_iterators_of_one_loader_do_not_disturb_each_other(shards, unbroken):
    loader = wds_loader(shards, **ARGUMENTS)
    first = iter(loader)
    seen = [plain(next(first))]
    for ours, _ in itertools.zip_longest(first, loader):
        seen += [plain(ours)] if ours else []
    assert seen == unbroken


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.slow
def test_a_fork_during_iteration(shards, unbroken):
    # With a transform, batches are made one by one, so the threads cannot finish before the fork.
    loader = wds_loader(shards, transform=lambda batch: batch, **ARGUMENTS)
    assert len(loader) > 33
    batches = iter(loader)
    next(batches)

    def child():
        with pytest.raises(ShardifyError, match="before a fork"):
            list(batches)
        loader.set_epoch(0)
        assert epoch_of(loader) == unbroken

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    assert epoch_of(batches) == unbroken[1:]
    process.join(60)
    assert process.exitcode == 0
