"""`block_size` through the loader, and the warning about short reads from a URL."""

import warnings

import numpy as np
import pytest
from builders import make_adata
from loader_cases import gathered, saved
from servers import Proxy, from_folder

from shardify import InputError, Sets, ShardifyWarning, convert, wds_loader

WINDOW = {"batch_size": 32, "shuffle_buffer": 1024}


@pytest.fixture(scope="module")
def adata():
    return make_adata([20] * 1100, genes=6)


@pytest.fixture(scope="module")
def shards(adata, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "out"
    return convert(adata, folder, encoding="packed", quiet=True)


@pytest.fixture(scope="module")
def url(shards, tmp_path_factory):
    with Proxy(from_folder(tmp_path_factory.getbasetemp())) as proxy:
        yield proxy.url + shards.path.removeprefix(str(tmp_path_factory.getbasetemp()))


def test_block_size_gives_the_same_cells_in_far_fewer_requests(shards, adata):
    usual, blocked = (wds_loader(shards, block_size=size, **WINDOW) for size in (None, 8))
    rows = gathered(blocked)
    assert np.array_equal(np.sort(gathered(usual)), np.sort(rows))
    assert usual.reads.samples / usual.reads.requests < 2
    assert blocked.reads.samples / blocked.reads.requests > 7
    blocked.set_epoch(0)
    np.testing.assert_array_equal(gathered(blocked, "x"), adata.X[rows].toarray())


@pytest.mark.parametrize(("before", "after"), [(None, 8), (8, None), (8, 16)])
def test_a_state_resumes_only_with_its_block_size(shards, before, after):
    loader = wds_loader(shards, block_size=before, **WINDOW)
    batches = iter(loader)
    next(batches)
    state, resumed = saved(loader), wds_loader(shards, block_size=before, **WINDOW)
    resumed.load_state_dict(state)
    assert next(iter(resumed))["index"].equal(next(batches)["index"])
    with pytest.raises(InputError, match=f"block_size={before}, not block_size={after}"):
        wds_loader(shards, block_size=after, **WINDOW).load_state_dict(state)


def test_sets_come_in_longer_reads_too(shards):
    options = {"sets": Sets(2), "batch_size": 16, "shuffle_buffer": 1024}
    usual, blocked = (wds_loader(shards, block_size=size, **options) for size in (None, 12))
    assert np.array_equal(np.sort(gathered(usual), None), np.sort(gathered(blocked), None))
    assert usual.reads.requests > 3 * blocked.reads.requests


def test_an_unshuffled_loader_refuses_block_size(shards):
    with pytest.raises(InputError, match="takes no block_size"):
        wds_loader(shards, shuffle="stored", block_size=8)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "block_size=16 lengthens"),
        ({"shuffle": False}, "shuffle='stored'"),
        ({"block_size": 16, "where": "age < 35"}, "Convert again with --where"),
        ({"block_size": 16, "batch_size": 1024}, "larger block_size and shuffle_buffer"),
    ],
)
def test_short_reads_from_a_url_get_one_warning_with_the_remedy(url, options, remedy):
    with pytest.warns(ShardifyWarning, match=rf"about \d\.\d samples.*{remedy}") as caught:
        wds_loader(url, **WINDOW | options)
    assert len(caught) == 1


def test_other_loaders_are_quiet(shards, url, tmp_path):
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        wds_loader(shards, **WINDOW)
        wds_loader(url, block_size=16, **WINDOW)
        wds_loader(url, cache_dir=tmp_path, **WINDOW)
        wds_loader(url, shuffle="stored", **WINDOW)
        (batch,) = wds_loader(url, batch_sampler=[[7, 21_000]])
    assert batch["x"].equal(shards.take([7, 21_000])["x"])
