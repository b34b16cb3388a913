import json
import pickle
from functools import partial
from itertools import islice

import numpy as np
import pytest
from plan_cases import batches_of, plan_of

from shardify import InputError, Schedule, ShardifyWarning, Temperature
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.state import Cursor

RUNS = np.array([[0, 0, 30], [1, 30, 10], [0, 40, 8], [2, 48, 8]])


def plan_for(arguments, parts):
    population = Population.from_runs(["a", "b", "c"], *RUNS[: 2 * parts].T)
    return Plan(population, SamplingOptions(**{"batch_size": 8, **arguments}))


def cursor_of(parts=("first",), **arguments):
    return Cursor(parts, partial(plan_for, arguments))


def iterate(cursor, world_size=1):
    start = cursor.begin(world_size)
    for steps, batch in enumerate(batches_of(cursor.plan(start), start.progress, 0, world_size), 1):
        cursor.reach(start, world_size, steps)
        yield batch.tolist()


def epoch(number, parts=1):
    return [batch.tolist() for batch in batches_of(plan_for({}, parts), number)]


def state_after(steps, number=0, **arguments):
    cursor = cursor_of(**arguments)
    cursor.set_epoch(number)
    list(islice(iterate(cursor), steps))
    return json.loads(json.dumps(cursor.state_dict()))


def resumed(state, **arguments):
    cursor = cursor_of(**arguments)
    cursor.load_state_dict(state)
    return cursor


def test_each_iteration_is_the_next_epoch_even_after_a_break():
    cursor = cursor_of()
    assert list(iterate(cursor)) == epoch(0)
    assert next(iterate(cursor)) == epoch(1)[0]
    assert list(iterate(cursor)) == epoch(2)
    assert cursor.epoch == 2


def test_an_iteration_that_delivers_nothing_costs_nothing():
    cursor = resumed(state_after(2))
    cursor.begin(1)
    assert list(iterate(cursor)) == epoch(0)[2:]
    cursor.begin(1)
    assert list(iterate(cursor)) == epoch(1)


def test_set_epoch_counts_until_the_first_batch_and_can_repeat_an_epoch():
    cursor = cursor_of()
    for _ in range(2):
        batches = iterate(cursor)
        cursor.set_epoch(4)
        assert list(islice(batches, cursor.length(1))) == epoch(4)


def test_set_epoch_during_an_iteration_applies_to_the_next():
    cursor = cursor_of()
    batches = iterate(cursor)
    next(batches)
    cursor.set_epoch(7)
    assert list(batches) == epoch(0)[1:]
    assert list(iterate(cursor)) == epoch(7)


@pytest.mark.parametrize("steps", range(6))
def test_a_state_resumes_with_the_very_next_batch(steps):
    cursor = resumed(state_after(steps, 3))
    assert cursor.state_dict() == state_after(steps, 3)
    got = [*iterate(cursor), *iterate(cursor)]
    assert got[:6] == [*epoch(3), *epoch(4), *epoch(5)][steps : steps + 6]


@pytest.mark.parametrize("steps", range(6))
def test_a_loop_that_sets_the_saved_epoch_neither_repeats_nor_skips(steps):
    cursor, got = resumed(state_after(steps, 3)), []
    for number in (3, 4):
        cursor.set_epoch(number)
        assert cursor.length(1) == 5
        got += iterate(cursor)
    assert got == epoch(3)[steps:] + epoch(4)


def test_set_epoch_with_another_epoch_leaves_the_loaded_place():
    cursor = resumed(state_after(2, 3))
    cursor.set_epoch(4)
    assert list(iterate(cursor)) == epoch(4)
    cursor.set_epoch(3)
    assert list(iterate(cursor)) == epoch(3)


def test_a_finished_epoch_stays_finished_on_fewer_ranks():
    cursor = cursor_of(drop_last=True)
    assert len(list(iterate(cursor, 3))) == 1
    assert resumed(cursor.state_dict(), drop_last=True).begin(1).progress.epoch == 1


def test_ending_an_epoch_early_after_a_resize_is_warned_of():
    cursor = resumed(state_after(4))
    with pytest.warns(ShardifyWarning, match="last 8 samples cannot be shared out among 9"):
        assert cursor.begin(9).progress.epoch == 1


def test_after_an_append_the_epoch_ends_on_the_old_parts_and_the_next_has_all():
    cursor = resumed(state_after(2), parts=("first", "second"))
    assert cursor.length(1) == 5
    assert next(iterate(cursor)) == epoch(0)[2]
    cursor = resumed(cursor.state_dict(), parts=("first", "second"))
    assert list(iterate(cursor)) == epoch(0)[3:]
    assert cursor.length(1) == 7
    assert list(iterate(cursor)) == epoch(1, parts=2)


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("steps", range(6))
def test_an_append_changes_no_batch_of_the_saved_epoch_at_any_step(steps, sets_epoch):
    cursor, got = resumed(state_after(steps, 3), parts=("first", "second")), []
    assert cursor.state_dict() == state_after(steps, 3)
    for number in (3, 4):
        if sets_epoch:
            cursor.set_epoch(number)
        got += iterate(cursor)
    assert got[: 12 - steps] == epoch(3)[steps:] + epoch(4, parts=2)


def test_a_state_is_refused_if_earlier_stages_of_its_schedule_differ():
    saved = Schedule(["balanced", "natural"])
    state = state_after(2, 1, ratios=saved)
    rest = list(iterate(resumed(state, ratios=saved)))
    longer = Schedule(["balanced", "natural", Temperature(0.5)])
    assert list(iterate(resumed(state, ratios=longer))) == rest
    for other in ("natural", Schedule([Temperature(0.5), "natural"])):
        with pytest.raises(InputError, match="other ratios in earlier epochs"):
            resumed(state, ratios=other)


def test_the_length_follows_a_schedule():
    cursor = cursor_of(ratios=Schedule(["natural", "balanced"]), epoch_size="oversample")
    assert [(cursor.length(1), len(list(iterate(cursor)))) for _ in range(2)] == [(5, 5), (8, 8)]


def test_a_pickled_cursor_carries_on_alone():
    cursor = resumed(state_after(2))
    copy = pickle.loads(pickle.dumps(cursor))
    assert [*iterate(copy), *iterate(copy)] == epoch(0)[2:] + epoch(1)
    assert cursor.state_dict() == state_after(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parts": ["other"]}, "from other shards"),
        ({"batch_size": 4}, "batch_size=8, not batch_size=4"),
        ({"seed": 1}, "seed=0, not seed=1"),
        ({"shuffle": False}, "shuffle=True, not shuffle=False"),
        ({"drop_last": True}, "drop_last=False"),
        ({"shuffle_buffer": 8}, "shuffle_buffer=16384"),
        ({"epoch_size": 80}, "epoch_size=None"),
        ({"epoch_fraction": 2}, "epoch_fraction=None"),
        ({"classes_per_batch": 2}, "classes_per_batch=None"),
        ({"ratios": Temperature(0.99)}, "other ratios"),
    ],
)
def test_a_state_from_another_plan_is_refused_by_what_differs(arguments, message):
    with pytest.raises(InputError, match=message):
        resumed(state_after(2), **arguments)


def test_a_state_over_other_samples_or_more_parts_is_refused():
    with pytest.raises(InputError, match="over other samples"):
        Cursor(["first"], lambda _: plan_of([30, 9], batch_size=8)).load_state_dict(state_after(2))
    with pytest.raises(InputError, match="from other shards"):
        resumed(state_after(2, parts=("first", "second")))


def test_the_same_ratios_in_other_words_are_the_same_plan():
    state = state_after(2, ratios="balanced")
    assert resumed(state, ratios={"*": 0.5}).state_dict() == state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"epoch": -1}, "'epoch' is -1"),
        ({"epoch": "3"}, "'epoch' is '3'"),
        ({"stints": [[0, 1]]}, "'stints'"),
        ({"stints": [1, 2]}, "'stints'"),
        ({"stints": [[1, 6]]}, "more steps than its epoch has"),
        ({"stints": [[1, 5], [2, 1]]}, "more steps than its epoch has"),
        ({"parts": []}, "'parts'"),
        ({"plan": None}, "'plan'"),
    ],
)
def test_a_malformed_state_is_refused_and_changes_nothing(change, message):
    cursor = cursor_of()
    with pytest.raises(InputError, match=message):
        cursor.load_state_dict(state_after(2, 3) | change)
    assert list(iterate(cursor)) == epoch(0)


@pytest.mark.parametrize("state", [None, {}, {"model": 1}, "state.json"])
def test_something_else_is_not_a_state(state):
    with pytest.raises(InputError, match="not a state"):
        resumed(state)


@pytest.mark.parametrize("number", [-1, 1.5, None, 10**9])
def test_an_epoch_is_a_whole_number_in_range(number):
    with pytest.raises(InputError, match="whole number from 0"):
        cursor_of().set_epoch(number)
