import numpy as np
import pytest
from plan_cases import batches_of, population_of, random_cases

from shardify import InputError
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress


def members(population):
    return population.ascending(np.arange(len(population)))


@pytest.mark.parametrize("amount", [0.01, 0.5, 0.99, 1, 7, 10**30])
@pytest.mark.slow
def test_a_subset_keeps_that_much_of_each_class_and_the_same_in_every_epoch(amount):
    for case in random_cases(1, 30):
        subset = case.population.subset(amount, seed=1)
        kept = members(subset)
        expected = [
            max(round(n * amount), 1) if amount < 1 else min(n, amount) for n in case.counts
        ]
        assert case.tally(np.unique(kept)).tolist() == expected
        plan = Plan(subset, SamplingOptions(8))
        for epoch in (0, 1):
            assert np.array_equal(np.sort(np.concatenate(batches_of(plan, epoch))), kept)


def test_a_subset_follows_its_seed_and_takes_from_every_run_in_proportion():
    population = Population.from_runs(["a"], [0, 0], [0, 900], [900, 100])
    first, again, other = (members(population.subset(0.1, seed)) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert (first >= 900).sum() == 10


@pytest.mark.parametrize("amount", [0, -1, 2.5, "half", True, float("nan"), float("inf")])
def test_a_subset_is_a_fraction_or_a_count(amount):
    with pytest.raises(InputError, match="a fraction below 1 or a whole count"):
        population_of([5]).subset(amount)


def test_classes_that_cut_across_stored_runs_mix_them_and_still_read_in_order():
    donors = np.random.default_rng(0).integers(2, size=80_000)
    population = Population.from_labels(["d0", "d1"], donors, run_starts=np.arange(4) * 20_000)
    plan = Plan(population, SamplingOptions(ratios="balanced", shuffle_buffer=8192))
    positions = next(plan.windows(Progress(), 0, 1)).positions
    assert abs(np.bincount(positions // 20_000) / 8192 - 0.25).max() < 0.01
    assert (np.diff(np.sort(positions)) > 20).sum() < 200


@pytest.mark.parametrize("classes", [127, 128, 129, 40_000])
def test_labels_keep_their_codes_at_any_number_of_classes(classes):
    population = Population.from_labels(range(classes), np.array([classes - 1, -1, 0]))
    assert population.codes.tolist() == [-1, 0, classes - 1]
    assert population.table.tolist() == [1, 2, 0]
