"""Batches of P distinct classes with K samples each."""

import math
from collections import Counter

import numpy as np
import pytest
from plan_cases import batches_of, joined, plan_of, population_of, random_cases, steps_of

from shardify import InputError
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.steps import Progress


def cases(seed, count):
    rng = np.random.default_rng(seed)
    for case in random_cases(seed, count):
        p, k = int(rng.integers(np.count_nonzero(case.weights))) + 1, int(rng.choice([1, 2, 5]))
        yield case.using(batch_size=p * k, classes_per_batch=p), p, k


def test_every_batch_is_full_with_p_classes_and_repeats_only_in_a_class_smaller_than_k():
    for case, p, k in cases(1, 120):
        steps = steps_of(case.plan, 1, case.world_size)
        assert len(steps) == math.ceil(case.sampling.epoch_size / (p * k * case.world_size))
        for batch in (batch for step in steps for batch in step):
            tally = case.tally(batch)
            assert tally[tally > 0].tolist() == [k] * p
            assert np.array_equal(case.tally(np.unique(batch)), np.minimum(tally, case.counts))


def test_coverage_is_even_at_every_epochs_end():
    for case, _, _ in cases(2, 40):
        times = np.zeros(len(case.labels), np.int64)
        for epoch in range(4):
            np.add.at(times, joined(steps_of(case.plan, epoch, case.world_size)), 1)
            assert case.spread(times) <= 1


def test_resuming_is_exact_and_another_world_size_loses_less_than_a_step():
    for case, p, k in cases(3, 40):
        ranks = case.world_size
        steps = steps_of(case.plan, 1, ranks)
        taken = (len(steps) + 1) // 2
        plan, progress = Plan(case.population, case.sampling), Progress(1).advance(ranks, taken)
        assert np.array_equal(joined(steps_of(plan, progress, ranks)), joined(steps[taken:]))
        resized, wanted = steps_of(plan, progress, 5), Counter(joined(steps[taken:]).tolist())
        assert all(len(batch) == p * k for step in resized for batch in step)
        drawn = Counter(joined(resized).tolist())
        assert not drawn - wanted
        assert (wanted - drawn).total() == plan.lost(progress, 5) < 5 * p * k


@pytest.mark.parametrize(
    ("weights", "p", "picks"),
    [
        ([1, 2, 3, 4], 1, [10, 20, 30, 40]),
        ([1, 2, 3, 4], 2, [20, 40, 60, 80]),
        ([1, 3, 50, 900], 3, [25, 75, 100, 100]),
        ([1, 3, 50, 900], 4, [100, 100, 100, 100]),
    ],
)
def test_ratios_govern_how_often_a_class_is_picked_up_to_once_a_batch(weights, p, picks):
    ratios = dict(enumerate(weights))
    plan = plan_of(
        [10] * 4, batch_size=3 * p, classes_per_batch=p, ratios=ratios, epoch_size=300 * p
    )
    assert (np.bincount(np.concatenate(batches_of(plan)) // 10) // 3).tolist() == picks


@pytest.mark.parametrize("buffer", [1, 16384])
def test_every_pair_of_classes_meets_about_equally_often(buffer):
    plan = plan_of([800] * 12, batch_size=8, classes_per_batch=4, shuffle_buffer=buffer)
    present = np.array([np.bincount(b // 800, minlength=12) > 0 for b in batches_of(plan)], int)
    meetings = (present.T @ present)[np.triu_indices(12, 1)]
    assert meetings.min() > 0.5 * meetings.mean()


def test_windows_stay_within_a_small_buffer():
    plan = plan_of([100] * 6, batch_size=6, classes_per_batch=3, shuffle_buffer=18)
    assert max(len(window.positions) for window in plan.windows(Progress(), 0, 1)) == 18


def test_oversampling_reaches_every_sample_and_undersampling_repeats_none():
    over, under = (
        plan_of([41, 13, 9], batch_size=8, classes_per_batch=2, ratios="balanced", epoch_size=rule)
        for rule in ("oversample", "undersample")
    )
    assert len(np.unique(np.concatenate(batches_of(over)))) == 63
    assert np.bincount(np.concatenate(batches_of(under))).max() == 1


def test_the_unlabelled_are_no_class():
    population = population_of([4, 4], unlabelled=20)
    assert (
        np.concatenate(batches_of(Plan(population, SamplingOptions(4, classes_per_batch=2)))).max()
        < 8
    )
    with pytest.raises(InputError, match=r"classes_per_batch=3 .* give 2"):
        Plan(population, SamplingOptions(6, classes_per_batch=3))


def test_undersampling_repeats_no_sample_or_is_refused():
    outcomes = Counter()
    for case, p, k in cases(4, 150):
        case, drawn = case.using(epoch_size="undersample"), np.array(case.weights) > 0
        if case.counts[drawn].min() < k:
            with pytest.raises(InputError, match=f"undersample.* fewer than the {k} samples"):
                steps_of(case.plan, 0, case.world_size)
            outcomes["small class"] += 1
        elif p * k * case.world_size > case.plan.summary()["draws"].sum():
            with pytest.raises(InputError, match=r"undersample.* one step"):
                steps_of(case.plan, 0, case.world_size)
            outcomes["short epoch"] += 1
        else:
            for epoch in range(3):
                assert np.bincount(joined(steps_of(case.plan, epoch, case.world_size))).max() == 1
            outcomes["drawn"] += 1
    assert len(outcomes) == 3


def test_undersampling_names_a_class_that_cannot_fill_its_place():
    arguments = {"batch_size": 8, "classes_per_batch": 2, "epoch_size": "undersample"}
    with pytest.raises(InputError, match=r"'2' .* batch_size=6"):
        plan_of([40, 40, 3], ratios="balanced", **arguments)
    plan = plan_of([40, 40, 3], ratios={2: 0, "*": 1}, **arguments)
    assert sorted(np.concatenate(batches_of(plan))) == list(range(80))
