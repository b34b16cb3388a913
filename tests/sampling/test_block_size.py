"""`block_size` lengthens reads, and keeps the plan's guarantees."""

import numpy as np
import pytest
from plan_cases import as_lists, batches_of, joined, plan_of, shareable_cases, steps_of

from shardify import InputError
from shardify._sampling.steps import Progress


def blocked_cases(seed, count):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 5, 16], count).tolist()
    return [
        c.using(block_size=s) for c, s in zip(shareable_cases(seed, count), sizes, strict=False)
    ]


def samples_a_read(windows):
    """A read is a range of consecutive positions in one window."""
    distinct = [np.unique(window.positions) for window in windows]
    return sum(map(len, distinct)) / sum(1 + (np.diff(one) > 1).sum() for one in distinct)


@pytest.mark.slow
def test_ratios_steps_and_coverage_stay_exact():
    for case in blocked_cases(1, 80):
        size, ranks = case.sampling.batch_size, case.world_size
        unblocked = case.using(block_size=None).plan
        small, times = case.counts < size * case.shares, np.zeros(len(case.labels), np.int64)
        for epoch in range(2):
            steps, usual = steps_of(case.plan, epoch, ranks), steps_of(unblocked, epoch, ranks)
            assert [list(map(len, s)) for s in steps] == [list(map(len, s)) for s in usual]
            assert np.array_equal(np.sort(joined(steps)), np.sort(joined(usual)))
            has_closing = any(len(batch) < size for batch in steps[-1])
            for number, step in enumerate(steps):
                most = 3 if has_closing and number >= len(steps) - 2 else 1
                for batch in step:
                    assert (abs(case.tally(batch) - len(batch) * case.shares) < most).all()
                    positions, repeats = np.unique(batch, return_counts=True)
                    assert small[case.labels[positions[repeats > 1]]].all()
            np.add.at(times, joined(steps), 1)
            assert case.spread(times) <= 1


@pytest.mark.slow
def test_an_epoch_resumes_at_any_step_and_on_any_number_of_ranks():
    rng = np.random.default_rng(2)
    for case in blocked_cases(2, 60):
        plan, ranks, others = case.plan, case.world_size, int(rng.integers(1, 5))
        steps = steps_of(plan, 1, ranks)
        for taken in rng.integers(1, len(steps) + 1, 2).tolist():
            progress = Progress(1).advance(ranks, taken)
            assert as_lists(steps_of(plan, progress, ranks)) == as_lists(steps[taken:])
            if not plan.lost(progress, others):
                rest = joined(steps_of(plan, progress, others))
                assert np.array_equal(np.sort(rest), np.sort(joined(steps[taken:])))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("block_size", [2, 5, 7])
def test_every_window_of_a_long_epoch_can_be_made_directly(ranks, block_size):
    counts = np.random.default_rng(3).integers(20, 200, 15)
    plan = plan_of(counts, batch_size=4, shuffle_buffer=64, block_size=block_size)
    whole = [batches_of(plan, 0, rank, ranks) for rank in range(ranks)]
    assert np.array_equal(np.sort(joined(whole)), np.arange(counts.sum()))
    for taken in range(1, len(whole[-1]), 7):
        window = next(plan.windows(Progress().advance(ranks, taken), ranks - 1, ranks))
        assert np.array_equal(window.positions[: window.offsets[1]], whole[-1][taken])


@pytest.mark.parametrize(
    ("classes", "size", "ranks", "options"),
    [
        (50_000, 2_000, 1, {}),
        (50_000, 40, 4, {"ratios": "balanced"}),
        (50_000, 2_000, 512, {}),
        (160, 12_500, 512, {}),
        (50_000, 2_000, 1, {"classes_per_batch": 64}),
    ],
)
def test_reads_are_about_that_long(classes, size, ranks, options):
    def measured(**block_size):
        plan = plan_of([size] * classes, **options, **block_size)
        windows = plan.windows(Progress(), ranks - 1, ranks)
        return samples_a_read(window for window, _ in zip(windows, range(12), strict=False))

    assert measured() < 5
    assert 12 <= measured(block_size=16) <= 26


def test_reads_that_are_long_already_stay_so():
    usual, blocked = (plan_of([2_000] * 100, block_size=size) for size in (None, 16))
    lengths = [samples_a_read(plan.windows(Progress(), 0, 1)) for plan in (usual, blocked)]
    assert 50 < lengths[0] <= lengths[1]


@pytest.mark.parametrize("ranks", [1, 8])
def test_classes_change_from_window_to_window_and_from_epoch_to_epoch(ranks):
    plan = plan_of([100] * 2_000, batch_size=16, shuffle_buffer=1024, block_size=8)

    def first_windows(epoch):
        windows = zip(plan.windows(Progress(epoch), 0, ranks), range(3), strict=False)
        return [set((window.positions // 100).tolist()) for window, _ in windows]

    windows = first_windows(0) + first_windows(1)
    assert all(64 < len(classes) < 140 for classes in windows)
    assert all(len(windows[0] & other) < 30 for other in windows[1:])


def test_p_by_k_batches_keep_their_shape():
    plan = plan_of([50] * 30, batch_size=8, classes_per_batch=4, shuffle_buffer=64, block_size=6)
    for step in steps_of(plan, 0, 2):
        for batch in step:
            assert np.unique(batch // 50, return_counts=True)[1].tolist() == [2] * 4


def test_only_a_plan_with_block_size_records_it():
    assert "block_size" not in plan_of([9]).identity()
    assert plan_of([9], block_size=4).identity()["block_size"] == 4


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "16"])
def test_block_size_is_a_count(value):
    with pytest.raises(InputError, match="block_size must be a whole number"):
        plan_of([9], block_size=value)
