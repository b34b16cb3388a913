"""The sampling guarantees when shard sets have shares, on random plans."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pytest
from plan_cases import batches_of, joined, population_of, steps_of

from shardify import InputError, MaxRepeats, MaxSamples, Schedule, Temperature
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.shares import by_shard_set
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress


@dataclass
class Mix:
    """Shard sets with `counts[set, class]` samples, stored set after set."""

    counts: np.ndarray
    shares: tuple

    def plan(self, **arguments):
        sizes, (sets, classes) = self.counts.ravel(), self.counts.shape
        starts = sizes.cumsum() - sizes
        names = [str(code) for code in range(classes)]
        whole = Population.from_runs(names, np.tile(range(classes), sets), starts, sizes)
        run_sets = self.groups[whole.run_starts] // classes
        shared = by_shard_set(whole, run_sets, list(zip("abcde"[:sets], self.shares, strict=True)))
        return Plan(shared, SamplingOptions(**arguments))

    @property
    def groups(self):
        return np.repeat(np.arange(self.counts.size), self.counts.ravel())

    def tally(self, positions):
        found = np.bincount(self.groups[positions], minlength=self.counts.size)
        return found.reshape(self.counts.shape)

    def exact_shares(self, weights):
        """Each class's share in each set, as fractions, given the weights inside the sets."""
        shares = [Fraction(str(share)) for share in self.shares]
        rows = zip(shares, (weights * (self.counts > 0)).tolist(), strict=True)
        return np.array([[s / sum(shares) * Fraction(w, sum(row)) for w in row] for s, row in rows])


def random_mixes(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        counts = rng.choice([0, 0, 1, 2, 5, 20, 90], (rng.integers(1, 6), rng.choice([1, 3, 8])))
        counts[:, 0] += 1
        shares = [0.3, *rng.choice([0, 0.01, 0.1, 0.25, 0.7, 1, 3], len(counts) - 1).tolist()]
        options = {
            "batch_size": int(rng.choice([2, 3, 7, 10, 16, 64])),
            "shuffle_buffer": int(rng.choice([1, 30, 100, 16384])),
            "seed": int(rng.integers(2**31)),
            "block_size": [None, None, 4][rng.integers(3)],
        }
        yield Mix(counts, tuple(shares)), options, rng


def assert_floor_or_ceiling(found, quotas):
    for count, quota in zip(np.ravel(found), np.ravel(quotas), strict=True):
        assert math.floor(quota) <= count <= math.ceil(quota)


def test_every_batch_has_its_share_of_each_set_and_class_and_coverage_is_even():
    for mix, options, rng in random_mixes(0, 40):
        given = rng.integers(1, 6, mix.counts.shape[1])
        named = {str(code): int(given[code]) for code in np.flatnonzero(mix.counts.any(axis=0))}
        kinds = ("natural", mix.counts), ("balanced", 1), (named, given)
        ratios, weights = kinds[rng.integers(3)]
        shares, ranks = mix.exact_shares(weights), int(rng.choice([1, 2, 3]))
        size = int(rng.integers(10, 400)) if rng.random() < 0.5 else None
        if mix.counts.sum() < ranks:
            continue
        plan = mix.plan(ratios=ratios, epoch_size=size, **options)
        size, times = size or mix.counts.sum(), np.zeros(mix.counts.sum(), int)
        for epoch in range(2):
            steps = steps_of(plan, epoch, ranks)
            for batch in (batch for step in steps[:-2] for batch in step):
                found, quotas = mix.tally(batch), shares * options["batch_size"]
                assert_floor_or_ceiling(found, quotas)
                assert_floor_or_ceiling(found.sum(axis=1), quotas.sum(axis=1))
                repeated = mix.tally(batch) > mix.tally(np.unique(batch))
                assert (quotas[repeated] > mix.counts[repeated]).all()
            drawn = joined(steps)
            assert len(drawn) == size
            errors = mix.tally(drawn) - shares * size
            assert abs(errors).max() < 2 and abs(errors.sum(axis=1)).max() < 2
            np.add.at(times, drawn, 1)
            assert max(np.ptp(times[mix.groups == group]) for group in set(mix.groups)) <= 1


def test_any_step_resumes_with_the_next_batch():
    for mix, options, rng in random_mixes(1, 25):
        ratios = Schedule(["natural", Temperature(0.5)])
        whole = batches_of(mix.plan(ratios=ratios, **options), 1)
        taken = int(rng.integers(len(whole)))
        rest = batches_of(mix.plan(ratios=ratios, **options), Progress(1).advance(1, taken))
        assert [batch.tolist() for batch in rest] == [batch.tolist() for batch in whole[taken:]]


def test_the_sets_come_in_random_order_within_a_batch():
    mix = Mix(np.array([[500], [500]]), (1, 1))
    batches = np.array(batches_of(mix.plan(batch_size=4, epoch_size=4000)))
    assert abs(mix.groups[batches].mean(axis=0) - 0.5).max() < 0.06


@pytest.mark.parametrize("epoch_size", [None, "oversample"])
def test_max_repeats_keeps_both_its_limit_and_the_shares(epoch_size):
    planned = 0
    for mix, options, rng in random_mixes(2, 50):
        repeats = int(rng.choice([1, 2, 20]))
        try:
            plan = mix.plan(ratios=MaxRepeats(repeats), epoch_size=epoch_size, **options)
        except InputError as error:
            assert epoch_size and "an epoch holds at most" in str(error)
            continue
        planned += 1
        shares = mix.exact_shares(1).sum(axis=1)
        for epoch in range(2):
            batches = batches_of(plan, epoch)
            times = np.bincount(np.concatenate(batches), minlength=mix.counts.sum())
            assert times.max() <= repeats
            if epoch_size:
                assert times[shares[mix.groups // mix.counts.shape[1]] > 0].min() >= 1
            for batch in batches[:-2]:
                assert_floor_or_ceiling(mix.tally(batch).sum(axis=1), shares * len(batch))
    assert planned > 10


def test_the_rules_for_an_epochs_size_hold_in_every_set():
    for mix, options, _ in random_mixes(3, 12):
        has_share = np.array(mix.shares)[mix.groups // mix.counts.shape[1]] > 0

        def times(mix=mix, options=options, **arguments):
            drawn = np.concatenate(batches_of(mix.plan(**options, **arguments)))
            return np.bincount(drawn, minlength=mix.counts.sum())

        assert times(epoch_size="oversample")[has_share].min() >= 1
        assert times(epoch_size="undersample").max() == 1
        # Rounding the full batches and the remainder apart may add one, as for a single set.
        assert np.bincount(mix.groups, times(ratios=MaxSamples(4))).max() <= 4 + 1


def test_the_summary_and_the_class_weights_count_every_set():
    plan = Mix(np.array([[30, 10], [0, 20]]), (3, 1)).plan(ratios="balanced", epoch_size=80)
    assert plan.summary()["draws"].to_dict() == {(0, "0"): 30, (0, "1"): 30, (1, "1"): 20}
    assert plan.class_weights() == pytest.approx([80 / 60, 80 / 100])


def test_ratios_that_cannot_apply_name_the_set():
    mix = Mix(np.array([[30, 10, 0], [0, 20, 0]]), (3, 1))
    with pytest.raises(InputError, match=r"fail in b\. These ratios give weight to no class"):
        mix.plan(ratios={"0": 1, "*": 0})
    with pytest.raises(InputError, match="the class '2', which has no samples"):
        mix.plan(ratios={"2": 1, "*": 1})
    with pytest.raises(InputError, match="classes_per_batch"):
        mix.plan(classes_per_batch=2)
    with pytest.raises(InputError, match="b has a share of every batch, but no samples"):
        Mix(np.array([[3], [0]]), (1, 1)).plan()


def test_nested_strata_each_get_the_floor_or_the_ceiling_of_their_quota():
    rng = np.random.default_rng(4)
    for seed in range(15):
        sizes, inner = rng.integers(1, 40, 12), np.sort(rng.integers(0, 7, 12))
        population = replace(population_of(sizes), strata=(inner // 3, inner))
        options = SamplingOptions(batch_size=int(rng.choice([3, 16])), shuffle_buffer=99, seed=seed)
        batches = batches_of(Plan(population, options))
        assert sorted(np.concatenate(batches)) == list(range(sizes.sum()))
        for level in (*population.strata, np.arange(12)):
            group = np.repeat(level, sizes)
            quotas = np.bincount(group) * options.batch_size / sizes.sum()
            for batch in batches[:-2]:
                assert_floor_or_ceiling(np.bincount(group[batch], minlength=len(quotas)), quotas)
