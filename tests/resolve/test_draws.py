import numpy as np
from scipy import stats

from shardify._resolve.random_keys import choose, draw


def test_draws_are_pinned_so_that_bytes_outlive_numpy_releases():
    assert draw(np.arange(3), 0, "order").tolist() == [
        68423446311873052,
        1324572487051417283,
        10617788527847664008,
    ]


def test_distinct_counters_never_share_a_draw():
    values = draw(np.arange(2**16), 3, "any", bits=16)
    assert np.array_equal(np.sort(values), np.arange(2**16))


def test_seeds_and_purposes_give_unrelated_draws():
    rows = np.arange(20_000)
    draws = [draw(rows, seed, purpose) / 2**64 for seed in (0, 1) for purpose in ("val", "test")]
    correlations = np.corrcoef([rows, *draws, np.roll(draws[0], 1)])
    assert np.abs(correlations - np.eye(6)).max() < 0.03
    assert stats.kstest(draws[0], "uniform").pvalue > 0.001


def test_choose_meets_each_quota_exactly():
    rng = np.random.default_rng(0)
    strata, quotas = rng.integers(0, 300, 2000), rng.integers(0, 12, 310)
    chosen = choose(np.arange(2000), strata, quotas, 0, "val")
    expected = np.minimum(quotas, np.bincount(strata, minlength=310))
    assert np.array_equal(np.bincount(strata[chosen], minlength=310), expected)


def test_choose_makes_every_subset_equally_likely():
    rows, strata = np.arange(5), np.zeros(5, int)
    subsets = [choose(rows, strata, np.array([2]), seed, "val") @ 2**rows for seed in range(1500)]
    counts = np.unique(subsets, return_counts=True)[1]
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 0.001
