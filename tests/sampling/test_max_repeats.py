"""MaxRepeats keeps its cap, and otherwise every guarantee of the ratios that it holds."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from plan_cases import batches_of, joined, plan_of, random_cases, steps_of

from shardify import (
    BalancedBatchSampler,
    DistributedBalancedSampler,
    MaxRepeats,
    MaxSamples,
    Nested,
    Saturating,
    Schedule,
    ShardifyWarning,
    Temperature,
)


def exact_draws(weights, caps, size):
    """Each class's draws in an epoch: by weight, with draws above a cap given to the others."""
    full = set()
    while True:
        left = size - sum(caps[c] for c in full)
        free = sum(weight for c, weight in enumerate(weights) if c not in full)
        draws = [caps[c] if c in full else Fraction(left * w, free) for c, w in enumerate(weights)]
        if not (over := {c for c, cap in enumerate(caps) if draws[c] > cap}):
            return np.array(draws)
        full |= over


def capped_cases(seed, count):
    rng = np.random.default_rng(seed)
    for case in random_cases(seed, count):
        limit = int(rng.choice([1, 1, 2, 3, 100]))
        caps = (case.counts * limit * (np.array(case.weights) > 0)).tolist()
        size = int(rng.integers(min(sum(caps), 60))) + 1
        case = case.using(ratios=MaxRepeats(limit, case.sampling.ratios), epoch_size=size)
        yield case, limit, exact_draws(case.weights, caps, size)


@pytest.mark.slow
def test_every_epoch_keeps_the_cap_the_quotas_and_even_coverage():
    for case, limit, draws in capped_cases(1, 150):
        batch, times = case.sampling.batch_size, np.zeros(len(case.labels), np.int64)
        for epoch in range(6):
            batches = batches_of(case.plan, epoch)
            drawn = np.concatenate(batches)
            assert np.bincount(drawn).max() <= limit
            assert (abs(case.tally(drawn) - draws) < 2).all()
            for full in batches[:-2]:
                assert (abs(case.tally(full) - batch * draws / draws.sum()) < 1).all()
            np.add.at(times, drawn, 1)
            assert case.spread(times) <= 1


@pytest.mark.slow
def test_rounding_favours_no_class_whether_or_not_the_cap_binds():
    for case, _, draws in capped_cases(2, 15):
        drawn = np.concatenate([b for epoch in range(150) for b in batches_of(case.plan, epoch)])
        assert abs(case.tally(drawn) / 150 - draws).max() < 0.2


@pytest.mark.parametrize(
    "ratios",
    [
        MaxRepeats(100),
        MaxSamples(5),
        Temperature(0.5),
        Saturating(),
        Nested(),
        Schedule(lambda epoch: MaxRepeats(100 + epoch % 2)),
    ],
    ids=lambda ratios: type(ratios).__name__,
)
@pytest.mark.slow
def test_equal_classes_are_drawn_equally_often_in_short_epochs(ratios):
    labels = np.arange(140) % 7
    sampler = BalancedBatchSampler(labels, batch_size=8, epoch_size=10, ratios=ratios)
    drawn = [index for _ in range(700) for batch in sampler for index in batch]
    assert abs(np.bincount(labels[drawn]) - 1000).max() < 70


@pytest.mark.parametrize("epoch_size", [None, 37, "oversample", "undersample"])
def test_a_cap_that_is_far_off_changes_nothing(epoch_size):
    for case in random_cases(3, 25):
        if max(case.weights) < 1000:
            free = case.using(epoch_size=epoch_size)
            capped = free.using(ratios=MaxRepeats(10**6, case.sampling.ratios))
            assert np.array_equal(*(joined(steps_of(c.plan, 2, 1)) for c in (free, capped)))


@pytest.mark.slow
def test_oversampling_draws_every_sample_and_none_past_the_cap():
    for case, limit, _ in capped_cases(4, 50):
        plan = case.using(epoch_size="oversample").plan
        wanted = np.flatnonzero(np.isin(case.labels, np.flatnonzero(case.weights)))
        for epoch in range(3):
            drawn, times = np.unique(np.concatenate(batches_of(plan, epoch)), return_counts=True)
            assert np.array_equal(drawn, wanted)
            assert times.max() <= limit


def test_a_class_held_to_one_place_a_batch_does_not_push_others_past_the_cap():
    plan = plan_of([900, 100, 4], batch_size=8, classes_per_batch=2, ratios=MaxRepeats(3))
    drawn = np.concatenate(batches_of(plan))
    assert np.histogram(drawn, [0, 900, 1000, 1004])[0].tolist() == [312, 300, 12]
    assert "cuts an epoch from 1,004 samples to 624" in plan.warnings()["shortened"]


def test_ranks_round_an_epoch_down_where_rounding_up_would_pass_the_cap():
    labels = np.repeat([0, 1], [9, 2])
    ranks = [
        DistributedBalancedSampler(labels, ratios=MaxRepeats(1), rank=rank, world_size=3)
        for rank in range(3)
    ]
    for _ in range(5):
        times = Counter(index for sampler in ranks for index in sampler)
        assert list(times.values()) == [1] * 9


@pytest.mark.parametrize(
    ("ratios", "digest", "expected"),
    [
        (MaxRepeats(100), "700d32ccb7eea3e8", [[56, 9, 11, 64], [59, 77], [138, 8, 72, 46]]),
        (
            Schedule([MaxRepeats(100), "balanced"]),
            "3e33f42a9893bed0",
            [[112, 9, 90, 109], [46, 127], [56, 16, 31, 32]],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:This state comes from")
def test_a_released_state_keeps_its_order_however_often_it_is_saved(ratios, digest, expected):
    state = released_state(digest)
    for batch in expected:
        sampler = short_epochs(ratios)
        sampler.load_state_dict(state)
        assert next(iter(sampler)) == batch
        state = sampler.state_dict()


def test_a_released_state_with_unfair_shares_is_warned_of_and_a_new_one_is_not(recwarn):
    sampler, resumed = short_epochs(MaxRepeats(100)), short_epochs(MaxRepeats(100))
    batches = iter(sampler)
    next(batches)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == list(batches)
    assert not recwarn
    with pytest.warns(ShardifyWarning, match=r"40% off its share.*set_epoch\(3\)"):
        resumed.load_state_dict(released_state("700d32ccb7eea3e8"))


def short_epochs(ratios):
    return BalancedBatchSampler(np.arange(140) % 7, batch_size=4, epoch_size=10, ratios=ratios)


def released_state(digest):
    """What the first release saved for `short_epochs`, one step into epoch 2."""
    plan = {
        "shuffle": True,
        "batch_size": 4,
        "seed": 0,
        "drop_last": False,
        "classes_per_batch": None,
        "epoch_size": 10,
        "epoch_fraction": None,
        "shuffle_buffer": 16384,
        "samples": "6a31e0b4aade6eed",
        "ratios": digest,
    }
    return {"version": 1, "epoch": 2, "stints": [[1, 1]], "parts": ["labels"], "plan": plan}
