"""The loader's guarantees, through real shards and against the AnnData that they were made from."""

import random
from typing import NamedTuple

import anndata as ad
import numpy as np
import pytest
import torch
from builders import make_adata
from loader_cases import (
    assert_resumes_from_every_step,
    epoch_of,
    gathered,
    plain,
    ranks,
    saved,
    times_drawn,
)

from shardify import InputError, ShardSet, Tokens, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

COUNTS = [(40, 12, 5, 1), (97,), (9, 9, 9, 9, 9, 9, 9), (120, 3, 30, 2, 1, 17)]


def seeds(count):
    """The quick tests try only the first two."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(count)]


SEEDS = seeds(24)


class Atlas(NamedTuple):
    adata: ad.AnnData
    plain: ShardSet
    packed: ShardSet


@pytest.fixture(scope="module")
def atlases(tmp_path_factory):
    made = []
    for seed, counts in enumerate(COUNTS):
        adata, folder = make_adata(counts, genes=12, seed=seed), tmp_path_factory.mktemp("atlas")
        sets = [
            convert(adata, folder / name, encoding=name, shard_size="64KB", quiet=True)
            for name in ("plain", "packed")
        ]
        made.append(Atlas(adata, *sets))
    return made


class Case(NamedTuple):
    atlas: Atlas
    shards: ShardSet
    world_size: int
    arguments: dict
    labels: np.ndarray
    shares: np.ndarray
    size: int

    def loaders(self, **others):
        return ranks(self.shards, self.world_size, **self.arguments | others)


def case_of(atlases, seed):
    pick = random.Random(seed)
    atlas = atlases[seed % len(atlases)]
    shards, labels = pick.choice(atlas[1:]), atlas.adata.obs["cell_type"].cat.codes.to_numpy()
    sizes = np.bincount(labels)
    given = {name: pick.randint(1, 9) for name in shards.classes}
    ratios, weights = pick.choice(
        [("natural", sizes), ("balanced", sizes > 0), (given, np.array([*given.values()]))]
    )
    size = pick.choice([len(labels), pick.randint(20, 150)])
    arguments = {
        "batch_size": pick.choice([2, 5, 8, 16, 33]),
        "ratios": ratios,
        "epoch_size": size,
        "shuffle_buffer": pick.choice([1, 24, 1000]),
        "seed": seed,
        "collate": pick.choice(["dense", "sparse"]),
        "threads": pick.choice([1, 2, 5]),
    }
    world_size = pick.choice([1, 2, 3, 5])
    return Case(atlas, shards, world_size, arguments, labels, weights / weights.sum(), size)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_batches_hold_the_inputs_cells_at_exact_ratios(atlases, seed):
    case = case_of(atlases, seed)
    matrix, totals = case.atlas.adata.X.toarray(), 0
    for loader in case.loaders():
        for step, batch in enumerate(epoch_of(loader)):
            assert batch["x"] == matrix[batch["index"]].tolist()
            assert batch["label"] == case.labels[batch["index"]].tolist()
            counts = np.bincount(batch["label"], minlength=len(case.shares))
            if step < len(loader) - 2:
                assert (abs(counts - loader.batch_size * case.shares) < 1 - 1e-9).all()
            totals += counts
    assert (abs(totals - case.size * case.shares) < 2).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_ranks_take_equal_steps_and_cover_each_class_evenly(atlases, seed):
    case = case_of(atlases, 100 + seed)
    loaders, times = case.loaders(), 0
    steps = -(-case.size // (case.arguments["batch_size"] * case.world_size))
    for epoch in range(1, 4):
        for loader in loaders:
            batches = epoch_of(loader)
            assert len(batches) == len(loader) == steps
            assert all(batch["index"] for batch in batches)
            times += times_drawn(batches, len(case.labels))
        assert times.sum() == epoch * case.size
        assert all(np.ptp(times[case.labels == code]) <= 1 for code in range(len(case.shares)))


@pytest.mark.parametrize("shuffle", [True, False, "stored"])
@pytest.mark.parametrize("world_size", [1, 3, 7])
@pytest.mark.slow
def test_a_natural_epoch_is_each_sample_once_even_with_more_ranks_than_tars(
    atlases, world_size, shuffle
):
    shards = atlases[1].packed
    loaders = ranks(shards, world_size, batch_size=4, shuffle=shuffle)
    assert sorted(np.concatenate([gathered(loader) for loader in loaders])) == list(range(97))


def test_drop_last_keeps_only_full_steps(atlases):
    for loader in ranks(atlases[0].plain, 3, batch_size=4, drop_last=True):
        assert [len(batch["index"]) for batch in loader] == [4] * len(loader) == [4] * 4


def test_more_ranks_than_samples_are_refused_when_the_loader_is_built(atlases):
    with pytest.raises(InputError, match="ranks"):
        wds_loader(atlases[0].plain, rank=0, world_size=59)


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.slow
def test_batches_do_not_depend_on_how_they_are_made(atlases, seed):
    case = case_of(atlases, 200 + seed)
    arguments = case.arguments | {"rank": case.world_size - 1, "world_size": case.world_size}
    arguments["collate"] = Tokens(k=3, select="random", zeros=2)
    first = wds_loader(case.atlas.plain, **arguments)
    expected = [epoch_of(first), epoch_of(first)]
    assert expected[0] != expected[1]
    ways = [{"threads": 1}, {"threads": 7}, {"in_memory": True}]
    for way in [*ways, {"num_workers": 1 + seed}] if seed < 2 else ways:
        torch.manual_seed(len(way)), np.random.seed(seed), random.seed(seed)
        loader = wds_loader(case.atlas.packed, **arguments | way)
        assert [epoch_of(loader), epoch_of(loader)] == expected, way


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.slow
def test_a_state_from_any_step_goes_on_with_the_very_next_batch(atlases, seed):
    case = case_of(atlases, 300 + seed)
    arguments = case.arguments | {"rank": seed % case.world_size, "world_size": case.world_size}
    arguments |= {"batch_size": 8, "collate": Tokens(k=3, select="random")}
    assert_resumes_from_every_step(lambda: wds_loader(case.shards, **arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        {"shuffle": False},
        {"shuffle": "stored"},
        {"shuffle": False, "where": "age > 30"},
        {"balance_by": "donor_id", "shuffle_buffer": 32},
        {"subset": 0.8, "in_memory": True},
        {"classes_per_batch": 2, "ratios": "balanced"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_way_of_choosing_samples_resumes(atlases, arguments):
    assert_resumes_from_every_step(lambda: wds_loader(atlases[0].plain, batch_size=16, **arguments))


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (4, 1)])
def test_on_another_world_size_the_rest_of_the_epoch_is_drawn_once(atlases, before, after):
    shards, seen, states = atlases[3].packed, [], []
    for loader in ranks(shards, before, batch_size=6, shuffle_buffer=24):
        seen += [plain(batch) for _, batch in zip(range(3), loader, strict=False)]
        states.append(saved(loader))
    assert states == states[:1] * before
    for loader in ranks(shards, after, batch_size=6, shuffle_buffer=24):
        loader.load_state_dict(states[0])
        seen += epoch_of(loader)
    assert (times_drawn(seen, len(shards)) == 1).all()


def test_resuming_reads_only_what_is_left(atlases):
    loader, resumed = (wds_loader(atlases[3].plain, batch_size=4, shuffle_buffer=8) for _ in "ab")
    for _ in zip(range(40), loader, strict=False):
        pass
    resumed.load_state_dict(saved(loader))
    assert len(gathered(resumed)) == 13
    assert resumed.reads.samples <= 13 + 8


@pytest.mark.parametrize(
    "arguments",
    [
        {"ratios": "balanced"},
        {"shuffle": False},
        {"balance_by": "donor_id", "where": "age > 25"},
        {"subset": 0.5, "in_memory": True},
        {"subset": 0.5, "in_memory": True, "shuffle": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_state_and_a_running_loader_survive_an_append(tmp_path, arguments):
    arguments = arguments | {"batch_size": 4, "shuffle_buffer": 8}
    convert(make_adata(), tmp_path, quiet=True)
    unbroken, loader = (
        epoch_of(wds_loader(tmp_path, **arguments)),
        wds_loader(tmp_path, **arguments),
    )
    batches = iter(loader)
    next(batches)
    state = saved(loader)
    convert(make_adata((9, 9, 9, 9, 9), seed=1, prefix="new"), tmp_path, append=True, quiet=True)
    assert epoch_of(batches) == unbroken[1:]

    resumed = wds_loader(tmp_path, **arguments)
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == unbroken[1:]
    assert 4 in gathered(resumed, "label")


@pytest.fixture(scope="module")
def thirds(tmp_path_factory):
    """Its val and test splits have the same count of each class."""
    shards = convert(
        make_adata((20, 20)), tmp_path_factory.mktemp("s"), val=10, test=10, quiet=True
    )
    assert shards.counts("val") == shards.counts("test")
    return shards


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ({"split": "val"}, {"split": "test"}, "split='val'"),
        ({"split": "val", "shuffle": False}, {"split": "test", "shuffle": False}, "split='val'"),
        ({"shuffle": False}, {"shuffle": "stored"}, "shuffle=False"),
        ({"shuffle": "stored"}, {"shuffle": False}, "shuffle='stored'"),
        ({}, {"shuffle": False}, "shuffle=True"),
        ({}, {"seed": 1}, "seed=0"),
        ({}, {"batch_size": 3}, "batch_size=2"),
        ({}, {"shuffle_buffer": 6}, "shuffle_buffer="),
        ({}, {"ratios": {"type 0": 1, "type 1": 2}}, "other ratios"),
        ({}, {"where": "age > 40"}, "other samples"),
        ({}, {"balance_by": "donor_id"}, "other samples"),
        ({"subset": 0.5}, {"subset": 0.6}, "other samples"),
    ],
    ids=str,
)
def test_a_state_from_another_order_is_refused(thirds, theirs, ours, cause):
    other, loader = (wds_loader(thirds, **{"batch_size": 2} | given) for given in (theirs, ours))
    next(iter(other))
    with pytest.raises(InputError, match=cause):
        loader.load_state_dict(saved(other))


def test_a_state_from_other_shards_with_the_same_counts_is_refused(atlases, tmp_path):
    other = wds_loader(convert(make_adata(COUNTS[0], genes=12, seed=9), tmp_path, quiet=True))
    with pytest.raises(InputError, match="other shards"):
        wds_loader(atlases[0].plain).load_state_dict(saved(other))


def test_a_state_does_not_bind_what_leaves_the_order_alone(thirds):
    other = wds_loader(thirds, batch_size=4)
    batches = iter(other)
    next(batches)
    loader = wds_loader(thirds, batch_size=4, collate="sparse", obs="age", threads=3)
    loader.load_state_dict(saved(other))
    assert gathered(loader).tolist() == gathered(batches).tolist()


@pytest.fixture(scope="module")
def by_donor(tmp_path_factory):
    """Four inputs, each sorted by its eight donors."""
    inputs = [make_adata((500, 200, 100), genes=4, donors=8, seed=i) for i in range(4)]
    return convert(inputs, tmp_path_factory.mktemp("donors"), encoding="packed", quiet=True)


def mean_entropy(batches):
    shares = [np.unique(batch, return_counts=True)[1] / len(batch) for batch in batches]
    return np.mean([-(share * np.log2(share)).sum() for share in shares])


@pytest.mark.parametrize("column", ["donor_id", "_source"])
@pytest.mark.parametrize("buffer", [64, 4096])
def test_batches_mix_donors_and_files_as_a_true_shuffle_does(by_donor, column, buffer):
    loader = wds_loader(by_donor, batch_size=64, shuffle_buffer=buffer, obs=column)
    codes = [batch["obs"][column].numpy() for batch in loader]
    shuffled = np.random.default_rng(0).permutation(np.concatenate(codes)).reshape(-1, 64)
    assert mean_entropy(codes) == pytest.approx(mean_entropy(shuffled), abs=0.04)


def test_rows_of_a_batch_are_in_random_order(by_donor):
    labels = gathered(wds_loader(by_donor, batch_size=32, ratios="balanced"), "label")
    assert labels.reshape(-1, 32).mean(axis=0) == pytest.approx(np.ones(32), abs=0.35)
    assert (labels[1:] == labels[:-1]).mean() == pytest.approx(1 / 3, abs=0.06)


def test_who_meets_whom_and_on_which_rank_changes_every_epoch(by_donor):
    loader = wds_loader(by_donor, batch_size=32, rank=0, world_size=4)
    epochs = [[set(batch["index"].tolist()) for batch in loader] for _ in range(4)]
    assert max(len(a & b) for a in epochs[0] for b in epochs[1]) < 12
    assert len(set().union(*(batch for epoch in epochs for batch in epoch))) > len(by_donor) / 2
