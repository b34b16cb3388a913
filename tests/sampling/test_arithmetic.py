from itertools import accumulate, pairwise

import numpy as np

from shardify._sampling import kernels
from shardify._sampling.arithmetic import MAX_TOTAL, floor_sums, round_shares, whole_weights


def test_rounding_is_exactly_unbiased_over_all_offsets():
    weights = np.array([1, 7, 1000, 3, 0, 12])
    for total in (5, 64, 1000):
        assert np.array_equal(round_shares(total, weights, np.arange(1023)), total * weights)


def test_rounding_agrees_with_python_integers_where_int64_would_overflow():
    rng = np.random.default_rng(0)
    for _ in range(50):
        weights, total = rng.integers(MAX_TOTAL // 20, size=20), int(rng.integers(10**11))
        edges = list(accumulate(weights.tolist(), initial=0))
        offset = int(rng.integers(edges[-1]))
        floors = [(total * edge + offset) // edges[-1] for edge in edges]
        expected = [high - low for low, high in pairwise(floors)]
        assert round_shares(total, weights, np.array([offset])).tolist() == expected


def test_floor_sums_equal_the_plain_sums():
    rng = np.random.default_rng(1)
    for divisor in (1, 2, 97, 1000, 2 * 10**9):
        count, step, starts = 500, int(rng.integers(2 * divisor)), rng.integers(9 * divisor, size=9)
        plain = ((starts[:, None] + step * np.arange(count)) // divisor).sum(axis=1)
        assert np.array_equal(floor_sums(count, step, starts, divisor), plain)


def test_simple_fractions_become_the_smallest_integers():
    assert whole_weights(np.array([0.1, 0.2, 0.7, 0])).tolist() == [1, 2, 7, 0]
    assert whole_weights(np.array([1 / 6, 5 / 6])).tolist() == [1, 5]
    assert whole_weights(np.array([200.0, 1000.0])).tolist() == [1, 5]


def test_any_weights_stay_bounded_and_tiny_ones_stay_positive():
    real = np.append(np.random.default_rng(2).random(50_000) * 1e300, [1e-300, 0])
    whole = whole_weights(real)
    assert whole.sum() <= MAX_TOTAL
    assert whole[-2:].tolist() == [1, 0]
    assert np.allclose(whole / whole.sum(), real / real.sum(), rtol=0, atol=1e-15)


def test_compiled_hashes_are_splitmix64():
    compiled = np.empty(3, np.uint64)
    kernels.fill_hashes(np.uint64(0), compiled)
    assert compiled.tolist() == [0, 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert np.array_equal(compiled, kernels.hashes(np.uint64(0), np.arange(3)))


def test_a_shuffle_gives_every_order_equally_often():
    values = np.tile(np.arange(4), 24_000)
    for first in range(0, len(values), 4):
        kernels.shuffle(values, first, first + 4, np.uint64(5))
    times = np.unique(values.reshape(-1, 4), axis=0, return_counts=True)[1]
    assert len(times) == 24
    assert abs(times - 1000).max() < 130
