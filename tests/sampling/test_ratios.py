import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from plan_cases import batches_of, plan_of, population_of, random_cases

from shardify import (
    InputError,
    MaxRepeats,
    MaxSamples,
    Nested,
    Saturating,
    Schedule,
    Subtree,
    Temperature,
)
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan

CELLS = {"T": 10, "CD4": 30, "CD8": 60, "NKT": 100, "NK": 100, "B": 50, "Treg": 0}
JOINT = {("B", "d1"): 5, ("T", "d1"): 50, ("T", "d2"): 1, ("T", "d3"): 9, ("T", "d4"): 0}


class Names:
    def aliases(self):
        return {"CL:0000236": (5,), "killer": (3, 4)}

    def subtree(self, term):
        under = {"T": (0, 1, 2, 3, 6), "helper": (1, 6), "NK": (3, 4), "B": (5,), "Treg": (6,)}
        return under[term]


def named_plan(ratios, counts=CELLS, naming=Names):
    population = population_of(list(counts.values()), list(counts), naming=naming)
    return Plan(population, SamplingOptions(ratios=ratios))


def shares(ratios, counts=CELLS):
    share = named_plan(ratios, counts).summary()["share"]
    return pytest.approx(share[share > 0].to_dict())


def draws(counts, epoch=0, **arguments):
    drawn = np.concatenate(batches_of(plan_of(counts, batch_size=16, **arguments), epoch))
    return np.histogram(drawn, np.cumsum([0, *counts]))[0].tolist()


@pytest.mark.parametrize(
    ("ratios", "weights"),
    [
        ("natural", [900, 100, 4]),
        ("balanced", [1, 1, 1]),
        ({"0": 0.1, "1": 0.2, "2": 0.7}, [1, 2, 7]),
        ({"0": 1 / 3, "*": Fraction(5, 3)}, [1, 5, 5]),
        ({0: 1e300, 1: 5e300, 2: 0}, [1, 5, 0]),
        (pd.Series({"2": 3, "*": 1}), [1, 1, 3]),
        (Temperature(0.5), [30, 10, 2]),
        (Temperature(-1), [1, 9, 225]),
        (Saturating(100), [90, 50, Fraction(400, 104)]),
        (lambda counts: counts > 10, [1, 1, 0]),
    ],
)
def test_ratios_give_exactly_their_shares(ratios, weights):
    size = int(13 * sum(weights))
    assert draws([900, 100, 4], ratios=ratios, epoch_size=size) == [13 * w for w in weights]


def test_a_star_gives_each_unnamed_class_its_weight():
    assert shares({"B": 5, "*": 1}) == {
        "B": 0.5,
        **dict.fromkeys(["T", "CD4", "CD8", "NKT", "NK"], 0.1),
    }


def test_an_alias_names_its_class_and_a_plain_name_only_its_own():
    assert shares({"CL:0000236": 3, "T": 1, "Treg": 0, "*": 0}) == {"B": 0.75, "T": 0.25}


def test_joint_classes_are_named_by_tuples_or_as_they_are_printed():
    ratios = {("T", "d2"): 1, "B | d1": 3, "*": 0}
    assert shares(ratios, JOINT) == {("B", "d1"): 0.75, ("T", "d2"): 0.25}


def test_other_names_are_looked_up_only_when_needed():
    assert named_plan({"B": 1, "*": 1}, naming=pytest.fail).steps(0, 1) == 2


def test_a_subtree_shares_its_weight_in_natural_proportion():
    expected = {"T": 0.025, "CD4": 0.075, "CD8": 0.15, "NKT": 0.25, "B": 0.5}
    assert shares({Subtree("T"): 1, Subtree("B"): 1, "*": 0}) == expected


def test_the_most_specific_name_wins():
    ratios = {Subtree("T"): 7, Subtree("helper"): 1, Subtree("NK"): 2, "NKT": 0, "*": 0}
    assert shares(ratios) == {"T": 0.1, "CD8": 0.6, "CD4": 0.1, "NK": 0.2}


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        ({"cd4": 1, "*": 1}, "'cd4', which is not a class. Did you mean 'CD4'"),
        ({"T": 1, "B": 1}, "no weight for 'CD4', 'CD8', 'NKT', 'NK'. Name each"),
        ({"Treg": 1, "*": 1}, "'Treg', which has no samples"),
        ({"B": 1, "CL:0000236": 2, "*": 0}, "one class twice"),
        ({"killer": 1, "*": 0}, "any of the classes 'NKT', 'NK'"),
        ({Subtree("T"): 1, Subtree("NK"): 1, "*": 0}, "'NKT' is under both"),
        ({Subtree("Treg"): 1, "*": 1}, "no samples here are under it"),
        ({**dict.fromkeys(CELLS, 0), "*": 1}, "weight to no class"),
        (lambda counts: 1, r"returned the shape \(\)"),
        (lambda counts: 20 - counts, "It returned -10.0"),
        (lambda counts: {"T": 1}, "It returned {'T': 1}"),
        (Schedule({0: "natural", 50: {"cd8": 1, "*": 0}}), "Did you mean 'CD8'"),
    ],
)
def test_ratios_that_do_not_fit_the_classes_are_refused_when_the_plan_is_built(ratios, message):
    with pytest.raises(InputError, match=message):
        named_plan(ratios)


def test_a_subtree_needs_a_hierarchy():
    with pytest.raises(InputError, match="no hierarchy"):
        named_plan({Subtree("T"): 1, "*": 0}, naming=None)


def test_nested_is_equal_over_the_first_level_and_then_inside_each():
    inner = dict.fromkeys([("T", "d1"), ("T", "d2"), ("T", "d3")], 1 / 6)
    assert shares(Nested(), JOINT) == {("B", "d1"): 0.5, **inner}


def test_max_samples_caps_each_class_and_shrinks_the_epoch():
    assert draws([900, 100, 4], ratios=MaxSamples(50)) == [50, 50, 4]
    assert draws([900, 100, 4], ratios=MaxSamples(50), epoch_fraction=0.5) == [25, 25, 2]


def test_max_repeats_gives_what_a_small_class_cannot_take_to_the_others():
    counts, ratios = [900, 100, 4], MaxRepeats(3)
    assert draws(counts, ratios=ratios) == [692, 300, 12]
    assert draws(counts, ratios=ratios, epoch_size="oversample") == [900, 300, 12]
    assert draws(counts, ratios=MaxRepeats(3, {0: 0, "*": 1})) == [0, 300, 12]
    with pytest.raises(InputError, match="at most 3,012 samples"):
        draws(counts, ratios=ratios, epoch_size=4000)


@pytest.mark.slow
def test_no_rounding_takes_a_sample_past_max_repeats():
    for repeats, case in enumerate(random_cases(1, 120)):
        limit = repeats % 4 + 1
        plan = case.using(ratios=MaxRepeats(limit, case.sampling.ratios), epoch_size=None).plan
        for epoch in range(3):
            assert np.bincount(np.concatenate(batches_of(plan, epoch))).max() <= limit


@pytest.mark.slow
def test_oversampling_draws_every_sample_and_undersampling_none_twice():
    for case in random_cases(2, 90):
        wanted = np.flatnonzero(np.isin(case.labels, np.flatnonzero(case.weights)))
        under = np.concatenate(batches_of(case.using(epoch_size="undersample").plan, 1))
        assert len(np.unique(under)) == len(under)
        if max(case.weights) < 1000:
            over = np.concatenate(batches_of(case.using(epoch_size="oversample").plan, 1))
            assert np.array_equal(np.unique(over), wanted)


def test_balanced_classes_are_brought_up_to_the_largest_or_down_to_the_smallest():
    assert draws([90, 11, 7], ratios="balanced", epoch_size="oversample") == [90] * 3
    assert draws([90, 11, 7], ratios="balanced", epoch_size="undersample") == [7] * 3


@pytest.mark.parametrize(
    "stages",
    [
        ["natural", "natural", "balanced"],
        {2: "balanced", 0: "natural"},
        lambda epoch: Temperature(1 if epoch < 2 else 0),
    ],
)
def test_a_schedule_changes_the_ratios_with_the_epoch(stages):
    got = [draws([90, 10], epoch, ratios=Schedule(stages)) for epoch in (0, 1, 2, 9)]
    assert got == [[90, 10], [90, 10], [50, 50], [50, 50]]


def test_the_summary_gives_what_the_epoch_draws():
    plan = Plan(population_of([90, 0, 10], unlabelled=20), SamplingOptions(16, "balanced"))
    assert plan.summary().to_dict("index") == {
        "0": {"size": 90, "share": 0.5, "draws": 60, "repeats": 60 / 90},
        "1": {"size": 0, "share": 0, "draws": 0, "repeats": 0},
        "2": {"size": 10, "share": 0.5, "draws": 60, "repeats": 6},
        "(unlabelled)": {"size": 20, "share": 0, "draws": 0, "repeats": 0},
    }


def test_a_class_that_repeats_more_than_100_times_is_warned_of():
    assert not plan_of([199, 1], ratios="balanced").warnings()
    (warning,) = plan_of([999, 1], ratios=Schedule(["natural", "balanced"])).warnings().values()
    assert "'1' will repeat more than 100 times an epoch (up to 500)" in warning


def test_class_weights_undo_the_imbalance_that_the_ratios_leave():
    population = population_of([90, 0, 10], unlabelled=20)
    assert Plan(population, SamplingOptions()).class_weights() == pytest.approx(
        [100 / 180, 0, 100 / 20]
    )
    assert Plan(population, SamplingOptions(ratios="balanced")).class_weights().tolist() == [
        1,
        0,
        1,
    ]


def test_an_epoch_past_the_limit_is_refused_at_once():
    with pytest.raises(InputError, match="past the limit"):
        plan_of([10, 10], ratios={0: 1, 1: 1e-14}, epoch_size="oversample")


def test_policies_survive_pickling():
    stages = [Temperature(0.5), Saturating(), MaxRepeats(2, MaxSamples(40)), Nested()]
    plan = named_plan(Schedule([*stages, {Subtree("T"): 1, "*": 1}]))
    copy = Plan(plan.population, pickle.loads(pickle.dumps(plan.sampling)))
    assert [copy.identity(e) for e in range(5)] == [plan.identity(e) for e in range(5)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 2.0}, "batch_size must be a whole number"),
        ({"shuffle_buffer": 10**10}, "shuffle_buffer must be a whole number from 1 to"),
        ({"seed": None}, "seed must be a whole number"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"ratios": "balance"}, "Did you mean 'balanced'"),
        ({"ratios": [1, 5]}, "a mapping of class name to weight"),
        ({"ratios": Nested}, r"not its class: Nested\("),
        ({"ratios": {"a": -1}}, "ratio of 'a' is -1"),
        ({"ratios": {"a": float("nan")}}, "ratio of 'a' is nan"),
        ({"ratios": {"a": 0}}, "some class a weight above 0"),
        ({"epoch_size": "over"}, "neither a number nor a known rule"),
        ({"epoch_size": 0.5}, "epoch_size must be a whole number"),
        ({"epoch_size": 5, "epoch_fraction": 2}, "not both"),
        ({"epoch_fraction": 0}, "epoch_fraction must be a number above 0"),
        ({"classes_per_batch": 3}, "must be a multiple of classes_per_batch=3"),
        ({"shuffle": False, "ratios": "balanced"}, "takes no ratios"),
        ({"shuffle": False, "epoch_size": 5}, "takes no epoch_size"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        SamplingOptions(**arguments)


@pytest.mark.parametrize(
    ("policy", "argument"),
    [
        (Temperature, "hot"),
        (Saturating, 0),
        (MaxSamples, 0.5),
        (MaxRepeats, 0),
        (Subtree, 3),
        (Schedule, {1: "natural"}),
        (Schedule, "balanced"),
        (Schedule, [Schedule(["natural"])]),
    ],
)
def test_bad_policies_are_refused_by_name(policy, argument):
    with pytest.raises(InputError, match=policy.__name__):
        policy(argument)
