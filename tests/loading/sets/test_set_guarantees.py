"""The guarantees of `Sets`, on random options, against the obs table that was converted."""

import json
from collections import Counter
from itertools import combinations, islice, pairwise

import numpy as np
import pytest
from set_cases import (
    SIZES,
    convert_screen,
    draws_of,
    make_screen,
    screen_sets,
    set_loader,
    valid_rows,
)

from shardify import MaxRepeats, MaxSamples, Schedule, Sets, Temperature
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import choose_order
from shardify._sampling.population import Population

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

RATIOS = [
    "natural",
    "balanced",
    Temperature(0.5),
    MaxSamples(2),
    MaxRepeats(2),
    Schedule({0: "balanced", 2: "natural", 3: Temperature(0.3)}),
]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Labels that determine the groups and the matches, only the groups, or neither, in 2 parts."""
    folder, screen = tmp_path_factory.mktemp("screens"), make_screen()
    convert_screen(screen[:120].copy(), folder / "2", ["moa"])
    return [
        convert_screen(screen, folder / "0", ["line", "drug", "plate"]),
        convert_screen(screen, folder / "1"),
        convert_screen(screen[120:].copy(), folder / "2", ["moa"], append=True),
    ]


def random_case(layouts, seed):
    rng = np.random.default_rng(seed)
    size, short = int(rng.choice([1, 2, 4, 5, 8])), str(rng.choice(["repeat", "pad", "drop"]))
    options = {
        "sets": screen_sets(size, short=short),
        "batch_size": int(rng.integers(2, 9)),
        "shuffle_buffer": int(rng.choice([1, 100, 16384])),
        "ratios": RATIOS[seed % len(RATIOS)],
        "seed": seed,
    }
    if seed % 4 == 3 and not isinstance(options["ratios"], MaxRepeats):
        options["epoch_size"] = int(rng.integers(6, 60))
    return layouts[seed // 2 % 3], options, int(rng.integers(1, 4))


def ranks(shards, world_size, **options):
    return [set_loader(shards, rank=r, world_size=world_size, **options) for r in range(world_size)]


@pytest.mark.parametrize("seed", range(12))
def test_ratios_are_exact_steps_equal_and_coverage_even(layouts, seed):
    shards, options, world_size = random_case(layouts, seed)
    loaders, obs, sets = ranks(shards, world_size, **options), shards.obs, options["sets"]
    groups, batch_size = loaders[0].groups, options["batch_size"]
    members = [
        np.flatnonzero((obs["line"] == line) & (obs["drug"] == drug))
        for line, drug in groups.itertuples(index=False)
    ]
    matches = obs["line"].cat.codes.to_numpy() * 2 + obs["plate"].to_numpy()
    is_control, counts = (obs["drug"] == "DMSO").to_numpy(), np.zeros(len(obs), int)
    for epoch in range(4):
        summary, epochs = loaders[0].summary(epoch), [list(loader) for loader in loaders]
        quotas = summary["share"].to_numpy() * batch_size
        steps = -(-summary["draws"].sum() // (batch_size * world_size))
        assert [len(batches) for batches in epochs] == [steps] * world_size
        drawn = np.zeros(len(groups), int)
        for step, batch in (pair for batches in epochs for pair in enumerate(batches)):
            in_batch = np.bincount(batch["group"], minlength=len(groups))
            drawn += in_batch
            np.add.at(counts, batch["index"][batch["valid"]], 1)
            if step < steps - 2:
                assert (abs(in_batch - quotas) < 1 + 1e-9).all()
            for group in np.flatnonzero(in_batch <= summary["sets"].to_numpy()):
                own = batch["index"][batch["valid"] & (batch["group"] == group)[:, None]]
                assert len(set(own)) == len(own)
            real = batch["index"] >= 0
            rows, controls = batch["index"][real], batch["control"]["index"][real]
            assert is_control[controls].all() and (matches[rows] == matches[controls]).all()
            for group, own in zip(batch["group"], batch["index"], strict=True):
                assert set(own[own >= 0]) <= set(members[group])
                if sets.short == "repeat":
                    assert len(set(own)) == min(sets.size, len(members[group]))
        assert drawn.tolist() == summary["draws"].tolist()
        for own in members:
            # Under short="drop", the samples that are left over may never be drawn.
            spare = len(own) % sets.size if sets.short == "drop" else 0
            assert np.ptp(np.sort(counts[own])[spare:]) <= 1


@pytest.mark.parametrize("short", ["repeat", "pad"])
@pytest.mark.parametrize("shuffle", [True, False, "stored"])
def test_a_natural_epoch_has_each_sample_as_valid_once(layouts, short, shuffle):
    for shards in layouts:
        loaders = ranks(shards, 3, sets=screen_sets(short=short), shuffle=shuffle)
        for _ in range(2):
            rows = valid_rows([batch for loader in loaders for batch in loader])
            assert sorted(rows) == np.flatnonzero(shards.obs["drug"] != "DMSO").tolist()


def test_dropping_leaves_out_other_samples_in_each_natural_epoch(layouts):
    loader, obs = set_loader(layouts[1], screen_sets(short="drop")), layouts[1].obs
    epochs = [valid_rows(loader) for _ in range(3)]
    kept = 2 * sum(size // 4 * 4 for drug, size in SIZES.items() if drug != "DMSO")
    assert [(len(rows), len(set(rows))) for rows in epochs] == [(kept, kept)] * 3
    assert set(np.concatenate(epochs)) == set(np.flatnonzero(obs["drug"].isin(["a", "b", "c"])))


@pytest.mark.parametrize("seed", range(24, 30))
def test_a_state_resumes_exactly_on_any_world_size(layouts, seed):
    shards, options, world_size = random_case(layouts, seed)
    loaders = ranks(shards, world_size, **options)
    for loader in loaders:
        loader.set_epoch(3)
    whole = [list(loader) for loader in loaders]
    following = [draws_of(loader) for loader in loaders]
    taken = max(len(whole[0]) // 2 - 1, 1)
    loaders[0].set_epoch(3)
    list(islice(loaders[0], taken))
    state = json.loads(json.dumps(loaders[0].state_dict()))

    for rank, loader in enumerate(ranks(shards, world_size, **options)):
        loader.load_state_dict(state)
        loader.set_epoch(3)
        assert draws_of(loader) == draws_of(whole[rank][taken:])
        assert draws_of(loader) == following[rank]
    rest = []
    for loader in ranks(shards, world_size % 2 + 1, **options):
        loader.load_state_dict(state)
        loader.set_epoch(3)
        rest += draws_of(loader)
    assert Counter(rest) == Counter(draws_of(b for batches in whole for b in batches[taken:]))


@pytest.mark.parametrize("seed", range(36, 42))
def test_any_epoch_can_be_reached_directly(layouts, seed):
    shards, options, _ = random_case(layouts, seed)
    stepping, jumping = set_loader(shards, **options), set_loader(shards, **options)
    for epoch in range(9):
        stepping.set_epoch(epoch)
        first = next(iter(stepping))
    jumping.set_epoch(8)
    assert draws_of([next(iter(jumping))]) == draws_of([first])


@pytest.mark.parametrize("ratios", ["natural", "balanced"])
def test_sets_and_their_controls_change_every_epoch(layouts, ratios):
    loader = set_loader(layouts[0], where="drug == 'a'", ratios=ratios, seed=1)
    epochs = [draws_of(loader) for _ in range(6)]
    for before, after in pairwise(epochs):
        sets = [{frozenset(rows) for rows, _, _ in epoch} for epoch in (before, after)]
        assert len(sets[0] & sets[1]) <= 2
        met = [
            {p for r, _, c in epoch for p in zip(r, c, strict=True)} for epoch in (before, after)
        ]
        assert len(met[0] & met[1]) < 0.3 * len(met[0])


def test_unshuffled_sets_do_not_depend_on_the_epoch_the_batches_or_the_ranks(layouts):
    loader = set_loader(layouts[2], shuffle=False)
    expected = draws_of(loader)
    assert draws_of(loader) == expected
    others = ranks(layouts[2], 2, shuffle="stored", batch_size=5, shuffle_buffer=50)
    assert Counter(draws_of(batch for other in others for batch in other)) == Counter(expected)


def test_each_control_of_a_match_is_equally_likely_and_windows_share_them(tmp_path):
    shards = convert_screen(make_screen({"DMSO": 300, "a": 320}, "X"), tmp_path)
    sets, counts = screen_sets(8, match="line"), np.zeros(len(shards), int)
    loader = set_loader(shards, sets, batch_size=10, shuffle_buffer=320)
    for _ in range(60):
        for batch in loader:
            assert all(len(set(rows)) == 8 for rows in batch["control"]["index"])
            np.add.at(counts, batch["control"]["index"], 1)
    # Each is expected 64 times, with a standard deviation of about 8.
    counts = counts[shards.obs["drug"] == "DMSO"]
    assert counts.min() > 32 and counts.max() < 96
    assert loader.reads.samples < 1.35 * 60 * 320


def test_a_set_and_its_controls_are_about_one_read_each(tmp_path):
    shards = convert_screen(make_screen({"DMSO": 200, "a": 200, "b": 200}), tmp_path)
    loader = set_loader(shards, screen_sets(16, match="line"), ratios="balanced", shuffle_buffer=1)
    sets = sum(len(batch["group"]) for batch in loader)
    assert loader.reads.requests < 2.3 * sets


@pytest.mark.parametrize("seed", range(3))
def test_balance_by_is_exact_for_the_values_and_even_over_their_groups(layouts, seed):
    # "first" has 4 groups of 23 or 41 cells, and "second" has 8 of 1 to 16.
    options = {"balance_by": "moa", "batch_size": 6, "epoch_size": 96, "shuffle_buffer": 100}
    sets, drawn = Sets(4, by=["line", "drug"], short="pad"), Counter()
    for loader in ranks(layouts[seed % 3], 2, sets=sets, seed=seed, **options):
        for batch in loader:
            drugs = loader.groups["drug"].iloc[batch["group"]]
            assert drugs.isin(["a", "DMSO"]).sum() == 3
            assert all(a != b for a, b in combinations(batch["group"], 2))
            drawn.update(drugs)
    assert drawn == {"DMSO": 24, "a": 24, "b": 12, "c": 12, "d": 12, "e": 12}


@pytest.mark.parametrize("seed", range(40))
def test_the_extra_sets_of_many_epochs_are_those_of_each(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 9, 7)
    options = {"ratios": RATIOS[seed % 5], "batch_size": 2 * int(rng.integers(1, 6)), "seed": seed}
    sampling = SamplingOptions(**options, classes_per_batch=2 if seed % 8 == 7 else None)
    population = Population.from_runs(range(7), np.arange(7), sizes.cumsum() - sizes, sizes)
    allocation = choose_order(population, sampling).allocation(0)
    expected = sum(np.add(*allocation.draws(epoch, 2)) % sizes for epoch in range(3, 20))
    assert np.array_equal(allocation.leftovers(3, 20, 2, sizes), expected)


def test_classes_per_batch_counts_groups(layouts):
    loader = set_loader(layouts[0], batch_size=6, classes_per_batch=3, ratios="balanced")
    assert all(list(Counter(batch["group"]).values()) == [2, 2, 2] for batch in loader)
