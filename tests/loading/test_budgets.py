"""The pool of buffers, and loaders whose internal budgets are scaled down to small inputs."""

import pickle
import tracemalloc

import numpy as np
import pytest
from loader_cases import drain, gathered, in_two_parts, peak_of

from shardify import convert, wds_loader
from shardify._loading import buffers, build, prefetch
from shardify._loading.buffers import BufferPool
from shardify._tables import parquet

SHAPE = (256, 1024)


def test_a_block_is_reused_only_once_every_view_of_it_is_gone():
    pool = BufferPool(8)
    view = pool.empty(SHAPE, np.float32)[3:].view(np.uint8).T
    address = view.ctypes.data - 3 * 4096
    other = pool.empty(SHAPE, np.float32)
    assert not np.shares_memory(view, other)
    del view
    assert pool.empty(SHAPE, np.float32).ctypes.data == address


def test_blocks_that_are_no_longer_needed_are_given_back():
    pool = BufferPool(16)
    tracemalloc.start()
    try:
        [pool.empty(SHAPE, np.uint8) for _ in range(16)]
        for _ in range(16):
            pool.empty(SHAPE, np.uint8)
        assert tracemalloc.get_traced_memory()[0] < 2 * 256 * 1024
    finally:
        tracemalloc.stop()


def test_a_pickled_pool_leaves_its_blocks_behind():
    pool = BufferPool(8)
    pool.empty(SHAPE, np.float32)
    assert len(pickle.dumps(pool)) < 200


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.slow
def test_large_samples_stay_within_the_bound_on_any_number_of_threads(
    tmp_path, monkeypatch, threads
):
    """Samples of 100 MB, with them and the budgets scaled down 64 times."""
    size = 100_000_000 // 64
    for module, name in [
        (prefetch, "_READY_BYTES"),
        (prefetch, "_BUSY_BYTES"),
        (build, "_LARGE_BUFFER_BYTES"),
        (buffers, "_HUGE_PAGE"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name) // 64)
    samples = ({"video": np.full(size, i, np.uint8)} for i in range(24))
    shards = convert(samples, tmp_path / "out", no_label=True, quiet=True)
    firsts = [batch["video"][0, -1].item() for batch in wds_loader(shards, batch_size=1)]
    assert sorted(firsts) == list(range(24))
    peak = peak_of(lambda: drain(shards, 0.002, batch_size=1, threads=threads))
    # Each batch under way has a buffer. The loop holds two more batches, and there are two spare
    # buffers. A block is a quarter larger than asked for, in pages that are never touched.
    under_way = min(threads + 1, 5)
    assert peak / 1.25 < (2 * (under_way + 2) + 0.5) * size


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return in_two_parts(tmp_path_factory.mktemp("shards"))


@pytest.mark.parametrize("shuffle", [True, False, "stored"])
@pytest.mark.parametrize("as_mask", [False, True])
@pytest.mark.slow
def test_where_keeps_the_splits_rows_that_pandas_does(shards, monkeypatch, as_mask, shuffle):
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 50)
    obs = shards.obs
    mask = (obs["age"] >= 40) & obs["donor_id"].isin(["a", "c"])
    where = mask if as_mask else "age >= 40 and donor_id in ['a', 'c']"
    rows = gathered(wds_loader(shards, where=where, shuffle=shuffle, batch_size=16)).tolist()
    expected = np.flatnonzero(mask & (obs["_split"] == "train")).tolist()
    assert (rows if shuffle is False else sorted(rows)) == expected
