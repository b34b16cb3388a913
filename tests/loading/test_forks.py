"""A worker must not inherit a lock that another thread held at the fork.

In each test a thread takes a lock, and lets go of it only once the fork has happened or has begun
to wait. A fork that does not wait therefore always copies the lock as held.
"""

import contextlib
import importlib
import os
import sys
import threading
import time

import pytest
import torch
from builders import make_adata
from llvmlite.binding import ffi
from loader_cases import epoch_of, plain
from numba.core.compiler_lock import global_compiler_lock

from shardify import ShardifyWarning, convert, wds_loader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux"),
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    out = tmp_path_factory.mktemp("forks") / "out"
    return convert(make_adata(donors=1), out, val=0.3, quiet=True)


class Holder:
    """`hold` keeps the calling thread where it is until the main thread forks."""

    def __init__(self):
        self.pid, self.is_holding, self.has_forked = os.getpid(), threading.Event(), False

    def hold(self):
        if os.getpid() != self.pid or self.is_holding.is_set():
            return
        self.is_holding.set()
        while not self.has_forked and not _main_thread_is_in("_before_fork"):
            time.sleep(0.001)
        # Long enough for a fork that does not wait for this thread to go ahead.
        time.sleep(0.1)


def _main_thread_is_in(function):
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


@pytest.fixture
def holder(monkeypatch):
    holder, fork = Holder(), os.fork

    def fork_and_tell():
        pid = fork()
        holder.has_forked = True
        return pid

    monkeypatch.setattr(os, "fork", fork_and_tell)
    yield holder
    holder.has_forked = True


@contextlib.contextmanager
def on_another_thread(work, holder):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    holder.is_holding.wait()
    yield
    thread.join()


def assert_a_worker_delivers(shards, transform=None, own_data_loader=True):
    if own_data_loader:
        dataset = wds_loader(shards, batch_size=16, transform=transform).dataset
        batches = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1, timeout=20)
    else:
        batches = wds_loader(shards, batch_size=16, transform=transform, num_workers=1)
    assert [plain(batch) for batch in batches] == epoch_of(wds_loader(shards, batch_size=16))


def taking(lock):
    def transform(batch):
        with lock:
            return batch

    return transform


@pytest.mark.timeout(120)
@pytest.mark.parametrize("own_data_loader", [False, True])
def test_a_lock_that_another_loaders_transform_holds(shards, holder, own_data_loader):
    """As those of NumPy's and torch's random generators are, by an augmentation."""
    lock = threading.Lock()

    def augment(batch):
        with lock:
            if batch["index"][0] == last:
                holder.hold()
        return batch

    last = epoch_of(wds_loader(shards, batch_size=16))[-1]["index"][0]
    training = iter(wds_loader(shards, batch_size=16, transform=augment, threads=1))
    next(training)
    holder.is_holding.wait()
    assert_a_worker_delivers(shards, taking(lock), own_data_loader)
    assert len(list(training)) == 2


@pytest.mark.parametrize("lock", [global_compiler_lock, ffi.lib._lock], ids=["numba", "llvm"])
def test_a_compilers_lock(shards, holder, lock):
    def compile_something():
        with lock:
            holder.hold()

    epoch_of(wds_loader(shards, batch_size=16))
    with on_another_thread(compile_something, holder):
        assert_a_worker_delivers(shards, taking(lock))


def test_the_lock_of_a_module_that_is_being_imported(shards, holder, tmp_path, monkeypatch):
    name = "slow_to_import"
    (tmp_path / f"{name}.py").write_text("import sys\nsys.holder.hold()\nis_whole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "holder", holder, raising=False)

    def transform(batch):
        assert importlib.import_module(name).is_whole
        return batch

    with on_another_thread(lambda: importlib.import_module(name), holder):
        assert_a_worker_delivers(shards, transform)
    del sys.modules[name]


def test_a_compiler_that_never_ends_delays_a_fork_with_a_warning(shards, holder, monkeypatch):
    monkeypatch.setattr("shardify._native.forks.COMPILE_SECONDS", 0.01)
    epoch_of(wds_loader(shards, batch_size=16))
    done = threading.Event()

    def compile_forever():
        with global_compiler_lock:
            holder.is_holding.set()
            done.wait()

    with on_another_thread(compile_forever, holder):
        try:
            with pytest.warns(ShardifyWarning, match="forkserver"):
                assert_a_worker_delivers(shards, taking(global_compiler_lock))
        finally:
            done.set()


@pytest.mark.timeout(120)
@pytest.mark.filterwarnings("error::shardify.ShardifyWarning")
def test_validating_with_a_worker_at_every_step_of_an_epoch(shards):
    def augment(batch):
        torch.rand(100_000)
        return batch

    expected = epoch_of(wds_loader(shards, split="val", shuffle=False))
    training = wds_loader(shards, batch_size=2, shuffle_buffer=4, transform=augment)
    seen = []
    for batch in training:
        seen.append(plain(batch))
        assert epoch_of(wds_loader(shards, split="val", shuffle=False, num_workers=1)) == expected
    assert seen == epoch_of(wds_loader(shards, batch_size=2, shuffle_buffer=4))
