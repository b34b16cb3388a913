import numpy as np
import pytest

from shardify._native.row_filter import STEP, sift

SIZES = [0, 1, STEP - 1, STEP, STEP + 1, 5 * STEP + 7]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("arrays", [1, 2])
def test_it_appends_what_a_mask_would_keep(size, arrays):
    rng = np.random.default_rng(size)
    for low, high in (-9, 9), (-1, 0), (2, 5), (9, 9):
        given = tuple(rng.integers(-8, 9, (arrays, size), dtype=np.int32))
        out = np.full((arrays, 3 + size), 99, np.int32)
        count = sift(given, size, low, high, tuple(out), 3, 3 + size)
        kept = np.array(given)[:, (given[0] > low) & (given[0] <= high)]
        assert np.array_equal(out[:, :count], np.hstack([np.full((arrays, 3), 99), kept]))


@pytest.mark.parametrize("size", SIZES)
def test_in_place_it_leaves_what_follows_alone(size):
    both = np.random.default_rng(size).integers(9, size=(2, size + STEP), dtype=np.int32)
    before = both.copy()
    count = sift(tuple(both), size, 0, 7, tuple(both), 0, size)
    keys = before[0, :size]
    assert np.array_equal(both[:, :count], before[:, :size][:, (keys > 0) & (keys <= 7)])
    assert np.array_equal(both[:, size:], before[:, size:])
