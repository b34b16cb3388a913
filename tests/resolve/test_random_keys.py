import numpy as np
from scipy import stats

from shardify._resolve.random_keys import choose_rows, random_keys


def test_keys_are_pinned_so_that_bytes_outlive_numpy_releases():
    assert random_keys(np.arange(3), 0, "order").tolist() == [
        68423446311873052,
        1324572487051417283,
        10617788527847664008,
    ]


def test_distinct_numbers_never_share_a_key():
    values = random_keys(np.arange(2**16), 3, "any", bits=16)
    assert np.array_equal(np.sort(values), np.arange(2**16))


def test_seeds_and_purposes_give_unrelated_keys():
    rows = np.arange(20_000)
    keys = [
        random_keys(rows, seed, purpose) / 2**64 for seed in (0, 1) for purpose in ("val", "test")
    ]
    correlations = np.corrcoef([rows, *keys, np.roll(keys[0], 1)])
    assert np.abs(correlations - np.eye(6)).max() < 0.03
    assert stats.kstest(keys[0], "uniform").pvalue > 0.001


def test_each_stratum_gives_exactly_its_count():
    rng = np.random.default_rng(0)
    strata, counts = rng.integers(0, 300, 2000), rng.integers(0, 12, 310)
    chosen = choose_rows(np.ones(2000, bool), strata - 1, counts, 0, "val")
    expected = np.minimum(counts, np.bincount(strata, minlength=310))
    assert np.array_equal(np.bincount(strata[chosen], minlength=310), expected)


def test_every_subset_of_rows_is_equally_likely():
    mask, labels, bits = np.ones(5, bool), np.full(5, -1), 2 ** np.arange(5)
    subsets = [choose_rows(mask, labels, np.array([2]), seed, "val") @ bits for seed in range(1500)]
    counts = np.unique(subsets, return_counts=True)[1]
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 0.001
