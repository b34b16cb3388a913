"""The plan's guarantees, as properties of random counts, ratios, batch sizes and world sizes."""

import math
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from plan_cases import (
    as_lists,
    batches_of,
    joined,
    plan_of,
    population_of,
    random_cases,
    shareable_cases,
    steps_of,
)

from shardify import InputError, Schedule
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress, Unshareable


@pytest.mark.slow
def test_every_batch_before_the_closing_steps_has_the_floor_or_ceiling_of_each_quota():
    for case in shareable_cases(1, 150):
        size = case.sampling.batch_size
        steps = steps_of(case.plan, 0, case.world_size)
        closing = [step for step in steps if any(len(batch) < size for batch in step)]
        assert len(closing) <= 2
        for step in steps[:-2] if closing else steps:
            for batch in step:
                assert len(batch) == size
                assert (abs(case.tally(batch) - size * case.shares) < 1).all()
        for batch in (batch for step in steps[-2:] for batch in step):
            assert (abs(case.tally(batch) - len(batch) * case.shares) < 3).all()


def test_an_epoch_is_within_two_samples_of_each_share_and_exact_where_shares_are_whole():
    for case in shareable_cases(2, 150):
        exact = case.sampling.epoch_size * case.shares
        error = case.tally(joined(steps_of(case.plan, 3, case.world_size))) - exact
        whole = all(share.denominator == 1 for share in exact)
        assert not error.any() if whole else (abs(error) < 2).all()
        assert not error[case.shares == 0].any()


@pytest.mark.slow
def test_a_share_far_below_one_sample_an_epoch_is_drawn_at_its_rate():
    plan = plan_of([50, 1], ratios={"0": 999, "1": 1}, epoch_size=50, batch_size=16)
    drawn = sum((np.concatenate(batches_of(plan, epoch)) == 50).sum() for epoch in range(2000))
    assert abs(drawn - 100) < 35


@pytest.mark.slow
def test_samples_of_a_class_are_drawn_equally_often_at_every_epochs_end():
    rng = np.random.default_rng(3)
    for case in shareable_cases(3, 70):
        if rng.random() < 0.4:
            shuffled = [rng.permutation(case.weights).tolist() for _ in range(3)]
            case = case.using(ratios=Schedule([dict(enumerate(w)) for w in shuffled]))
        times = np.zeros(len(case.labels), np.int64)
        for epoch in range(5):
            plan = case.plan if epoch % 2 else Plan(case.population, case.sampling)
            np.add.at(times, joined(steps_of(plan, epoch, case.world_size)), 1)
            assert case.spread(times) <= 1
        assert not times[case.labels < 0].any()


def test_a_natural_epoch_is_each_sample_exactly_once():
    for case in random_cases(4, 60):
        plan = case.using(ratios="natural", epoch_size=None).plan
        drawn = np.concatenate(batches_of(plan, 7))
        assert np.array_equal(np.sort(drawn), np.flatnonzero(case.labels >= 0))


@pytest.mark.slow
def test_a_batch_repeats_a_sample_only_when_its_class_is_smaller_than_its_quota():
    for case in shareable_cases(5, 150):
        small = case.counts < case.sampling.batch_size * case.shares
        for step in steps_of(case.plan, 1, case.world_size):
            for batch in step:
                positions, times = np.unique(batch, return_counts=True)
                assert small[case.labels[positions[times > 1]]].all()


@pytest.mark.slow
def test_ranks_take_equal_steps_and_together_draw_the_epoch_without_padding():
    for case in random_cases(6, 150):
        size, batch, ranks = case.sampling.epoch_size, case.sampling.batch_size, case.world_size
        if not case.is_shareable():
            with pytest.raises(Unshareable, match=r"fewer ranks|drop_last=True"):
                case.plan.steps(0, ranks)
            continue
        steps = steps_of(case.plan, 0, ranks)
        assert len(steps) == case.plan.steps(0, ranks) == math.ceil(size / (batch * ranks))
        assert all(0 < len(one) <= batch for step in steps for one in step)
        assert len(joined(steps)) == size
        assert np.array_equal(np.sort(joined(steps)), np.sort(joined(steps_of(case.plan, 0, 1))))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("batch", "ranks"), [(2, 3), (3, 1), (3, 4), (4, 3), (8, 1), (8, 2)])
def test_no_batch_is_a_lone_sample_if_two_closing_steps_can_avoid_it(batch, ranks, shuffle):
    for size in range(ranks, 3 * batch * ranks):
        steps = steps_of(plan_of([size], batch_size=batch, shuffle=shuffle), 0, ranks)
        last = [len(one) for step in steps[-2:] for one in step]
        assert min(last) >= 2 or sum(last) < 2 * len(last)


def test_drop_last_keeps_only_full_steps_and_refuses_an_epoch_without_one():
    for case in random_cases(7, 60):
        plan, batch = case.using(drop_last=True).plan, case.sampling.batch_size
        expected = case.sampling.epoch_size // (batch * case.world_size)
        if not expected:
            with pytest.raises(Unshareable, match="drop_last=False"):
                plan.steps(0, case.world_size)
            continue
        steps = steps_of(plan, 0, case.world_size)
        assert [len(one) for step in steps for one in step] == [batch] * expected * len(steps[0])


def test_the_order_is_pinned_because_saved_states_depend_on_it():
    population = Population.from_runs(["a", "b"], [0, 1, 0], [0, 200, 300], [200, 3, 100])
    sampling = SamplingOptions(batch_size=4, ratios={"a": 3, "b": 1}, shuffle_buffer=128, seed=7)
    plan = Plan(population, sampling)
    window = next(plan.windows(Progress(2), 1, 2))
    expected = [27, 48, 324, 201, 74, 202, 33, 321, 200, 109, 110, 125]
    assert window.positions[:12].tolist() == expected
    assert window.seeds[0] == 7718207733453536870
    assert batches_of(plan, 2, 1, 2)[-1].tolist() == [326, 79, 29]
    assert (
        plan.identity()["samples"] + plan.identity()["ratios"] == "4dc759121c1fd0e3a6535132a7d1f861"
    )


def test_the_order_follows_seed_and_epoch_as_a_pair():
    orders = {
        tuple(batches_of(plan_of([300, 40], batch_size=16, seed=seed), epoch)[0])
        for seed in (-1, 0, 1, 2**80)
        for epoch in range(3)
    }
    assert len(orders) == 12


def test_classes_without_samples_do_not_change_the_order():
    plans = [plan_of(counts, ratios="balanced", batch_size=8) for counts in ([30, 5], [30, 5, 0])]
    assert as_lists(steps_of(plans[0], 1, 2)) == as_lists(steps_of(plans[1], 1, 2))
    assert plans[0].identity() == plans[1].identity()


@pytest.mark.slow
def test_resuming_at_any_step_gives_the_rest_of_the_unbroken_epoch():
    rng = np.random.default_rng(8)
    for case in shareable_cases(8, 70):
        ranks = case.world_size
        steps = as_lists(steps_of(case.plan, 2, ranks))
        seeds = np.concatenate([w.seeds for w in case.plan.windows(Progress(2), 0, ranks)])
        for taken in {int(rng.integers(len(steps))), len(steps) - 1, len(steps)}:
            plan, progress = Plan(case.population, case.sampling), Progress(2).advance(ranks, taken)
            assert as_lists(steps_of(plan, progress, ranks)) == steps[taken:]
            assert plan.remaining(progress, ranks) == len(steps) - taken
            again = [seed for w in plan.windows(progress, 0, ranks) for seed in w.seeds]
            assert again == seeds[len(seeds) - len(again) :].tolist()


@pytest.mark.slow
def test_on_other_world_sizes_the_rest_is_drawn_once_and_any_loss_is_counted():
    rng, outcomes = np.random.default_rng(9), Counter()
    for case in shareable_cases(9, 120):
        plan, progress, drawn, lost = case.plan, Progress(), Counter(), 0
        worlds = [case.world_size, *rng.choice([1, 2, 3, 5], 3).tolist()]
        for segment, ranks in enumerate(worlds, 1):
            steps, lost = steps_of(plan, progress, ranks), plan.lost(progress, ranks)
            assert len(steps) == plan.remaining(progress, ranks)
            assert all(len(one) for step in steps for one in step)
            taken = len(steps) if segment == len(worlds) else int(rng.integers(len(steps) + 1))
            drawn.update(joined(steps[:taken]).tolist())
            progress = progress.advance(ranks, taken)
            if taken == len(steps):
                break
        wanted = Counter(joined(steps_of(plan, 0, 1)).tolist())
        assert not drawn - wanted
        assert (wanted - drawn).total() == lost < max(worlds) * case.sampling.batch_size
        outcomes[bool(lost)] += 1
    assert outcomes[False] > 4 * outcomes[True] > 0


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.slow
def test_a_resize_near_the_end_loses_samples_only_if_there_are_fewer_than_ranks(shuffle):
    rng = np.random.default_rng(11)
    for _ in range(60):
        batch, ranks = int(rng.choice([2, 3, 8, 83])), int(rng.choice([2, 4, 9]))
        size = batch * ranks * int(rng.integers(2, 4)) + int(rng.integers(2 * ranks))
        plan = plan_of([size - 1, 1], batch_size=batch, shuffle=shuffle, shuffle_buffer=2 * batch)
        steps = steps_of(plan, 0, ranks)[:-1]
        drawn, progress = joined(steps).tolist(), Progress().advance(ranks, len(steps))
        while len(drawn) < size:
            ranks, left = int(rng.choice([1, 1, 2, 3, 5])), size - len(drawn)
            steps = steps_of(plan, progress, ranks)
            assert plan.lost(progress, ranks) == (left if left < ranks else 0)
            assert len(steps) == (0 if left < ranks else math.ceil(left / (batch * ranks)))
            assert all(0 < len(one) <= batch for step in steps for one in step)
            assert all(len(w.offsets) <= 3 for w in plan.windows(progress, 0, ranks))
            drawn += joined(steps[:1]).tolist()
            progress = progress.advance(ranks, len(steps[:1]))
            if steps:
                assert as_lists(steps_of(plan, progress, ranks)) == as_lists(steps[1:])
        assert sorted(drawn) == list(range(size))


def test_every_draw_has_a_seed_of_its_own():
    plan = plan_of([500, 2], ratios="balanced", batch_size=16, shuffle_buffer=64)
    windows = [w for e in (0, 1) for r in (0, 1) for w in plan.windows(Progress(e), r, 2)]
    assert len(np.unique(np.concatenate([w.seeds for w in windows]))) == 2 * 502


def test_rows_of_a_batch_are_in_random_order():
    batches = batches_of(plan_of([16_000, 16_000], batch_size=32))
    in_first_class = np.array(batches) < 16_000
    assert abs(in_first_class.mean(axis=0) - 0.5).max() < 0.06
    assert abs((in_first_class[:, 1:] == in_first_class[:, :-1]).mean() - 15 / 31) < 0.02


def test_which_samples_meet_and_which_rank_sees_them_change_with_the_epoch():
    plan = plan_of([100_000, 28_000], batch_size=128, shuffle_buffer=8192)
    batch_of, rank_of = np.zeros((2, 2, 128_000), np.int64)
    for epoch in (0, 1):
        for rank in range(4):
            for step, batch in enumerate(batches_of(plan, epoch, rank, 4)):
                batch_of[epoch, batch], rank_of[epoch, batch] = step * 4 + rank, rank
    together = np.unique(batch_of[0] * 1000 + batch_of[1], return_counts=True)[1]
    assert (together * (together - 1)).sum() / (128_000 * 127) < 0.005
    assert abs((rank_of[0] == rank_of[1]).mean() - 0.25) < 0.1


def test_classes_with_less_than_a_sample_a_batch_keep_changing_partners():
    batches = batches_of(plan_of([64] * 32, batch_size=16))
    assert len({frozenset((batch // 64).tolist()) for batch in batches}) > 0.9 * len(batches)


def test_a_rare_class_is_spread_over_the_whole_epoch():
    plan = plan_of([63_900, 100], batch_size=32, shuffle_buffer=320)
    rare = np.array([(batch >= 63_900).sum() for batch in batches_of(plan)])
    assert abs(rare.reshape(10, -1).sum(axis=1) - 10).max() <= 3


def test_every_window_takes_from_the_runs_of_a_class_in_proportion():
    population = Population.from_runs(["a"], [0] * 3, [0, 60_000, 90_000], [60_000, 30_000, 10_000])
    for window in Plan(population, SamplingOptions(100, shuffle_buffer=5000)).windows(
        Progress(), 0, 1
    ):
        taken = np.histogram(window.positions, [0, 60_000, 90_000, 100_000])[0]
        assert abs(taken - [3000, 1500, 500]).max() < 25


@pytest.mark.parametrize("ratios", ["natural", "balanced"])
def test_a_window_reads_a_few_long_runs_of_each_class(ratios):
    plan = plan_of([50_000 // (code + 1) + 2000 for code in range(160)], ratios=ratios)
    for window in plan.windows(Progress(), 0, 1):
        assert (np.diff(np.unique(window.positions)) > 1).sum() < 3 * 160


def test_memory_does_not_follow_the_number_of_samples():
    batches_of(plan_of([4], batch_size=2))
    tracemalloc.start()
    try:
        plan = plan_of([60 * 10**9, 10**9, 7], ratios="balanced", batch_size=64)
        progress = Progress(1000).advance(512, plan.steps(1000, 512) - 3)
        batches = batches_of(plan, progress, 511, 512)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert len(batches) == 3
    tally = np.histogram(batches[0], [0, 60 * 10**9, 61 * 10**9, 61 * 10**9 + 7])[0]
    assert sorted(tally) == [21, 21, 22]


def test_without_shuffle_ranks_get_ascending_positions_and_each_comes_once():
    for case in random_cases(10, 60):
        case = case.using(shuffle=False, ratios="natural", epoch_size=None, batch_size=7)
        everything = np.flatnonzero(case.labels >= 0)
        assert np.array_equal(np.concatenate(batches_of(case.plan, 3)), everything)
        if len(everything) >= case.world_size:
            steps = steps_of(case.plan, 0, case.world_size)
            assert np.array_equal(np.sort(joined(steps)), everything)
            assert all((np.diff(np.concatenate(own)) > 0).all() for own in zip(*steps, strict=True))


def test_only_natural_ratios_deliver_the_unlabelled_and_warn_of_them():
    population = population_of([6, 2], unlabelled=4)
    natural, balanced = (Plan(population, SamplingOptions(4, r)) for r in ("natural", "balanced"))
    assert sorted(np.concatenate(batches_of(natural))) == list(range(12))
    assert "ignore_index=-1" in natural.warnings()["unlabelled"]
    assert np.concatenate(batches_of(balanced)).max() < 8
    assert not balanced.warnings()


def test_an_empty_population_is_refused():
    with pytest.raises(InputError, match="no samples"):
        plan_of([0, 0])


@pytest.mark.slow
def test_planning_imports_neither_torch_nor_pandas():
    code = (
        "import sys, shardify._sampling.samplers, shardify._sampling.plan;"
        "sys.exit(', '.join({'torch', 'pandas', 'pyarrow'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
