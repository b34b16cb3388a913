"""The numbers in docs/plan.md are those that the plan gives."""

import numpy as np
import pytest
from builders import ROOT
from plan_cases import batches_of, population_of

from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan, choose_order
from shardify._sampling.steps import Progress

POPULATION = population_of([20, 8, 2], list("abc"))
OPTIONS = SamplingOptions(batch_size=4, ratios={"a": 3, "b": 2, "c": 1}, shuffle_buffer=12)
CLASS_OF = np.repeat(list("abc"), [20, 8, 2])


def table_of(step):
    """The rows of the table under a step's heading, as lists of cells."""
    section = (ROOT / "docs" / "plan.md").read_text().split(f"\n## {step}. ")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def numbers(cell):
    return [int(number) for number in cell.split(",") if number]


@pytest.fixture
def order():
    return choose_order(POPULATION, OPTIONS)


def test_step_1_gives_each_class_its_draws(order):
    full, remainder = order.allocation(0).draws(0, 2)
    expected = [[int(cell) for cell in row[2:]] for row in table_of(1)]
    assert np.column_stack([full, remainder, full + remainder]).tolist() == expected


def test_steps_2_and_3_lay_out_the_grid_and_order_its_columns(order):
    epoch = order.epoch(0, 2)
    assert np.diff(epoch._slot_edges).tolist() == [5, 9, 14]
    assert epoch._column_order.columns_of(np.arange(7)).tolist() == [6, 2, 5, 1, 4, 0, 3]


def test_step_4_takes_each_windows_samples_from_the_streams(order):
    epoch = order.epoch(0, 2)
    windows = [sorted(draws.entries) for draws in (*epoch.batches(0, 7), epoch.remainder())]
    assert windows == [sorted(numbers(",".join(row[2:]))) for row in table_of(4)]
    next_epoch = np.concatenate(batches_of(Plan(POPULATION, OPTIONS), 1))
    assert sorted(next_epoch[next_epoch < 20]) == [0, 1, 2, *range(8, 20)]


def test_steps_5_to_7_and_resuming_give_the_batches():
    plan, batches = Plan(POPULATION, OPTIONS), [numbers(row[1]) for row in table_of(5)]
    assert [" ".join(CLASS_OF[batch]) for batch in batches] == [row[2] for row in table_of(5)]
    ranks = [[batch.tolist() for batch in batches_of(plan, 0, rank, 2)] for rank in (0, 1)]
    assert ranks == [[*batches[:3], [21, 15, 6]], [*batches[3:6], [20, 7, 29]]]
    *resumed, remainder = (b.tolist() for b in batches_of(plan, Progress().advance(2, steps=2)))
    assert resumed == [batches[2], batches[5], batches[6]]
    assert sorted(remainder) == [7, 21]
