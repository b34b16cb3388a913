"""Grouping by blocks must give the population that a sort of all samples gives."""

import hashlib

import numpy as np
import pytest
from loader_cases import peak_of

from shardify._core import blocks
from shardify._sampling.kernels import key_of, shuffle
from shardify._sampling.population import Population


@pytest.mark.parametrize("seed", range(8))
def test_the_table_is_that_of_a_stable_sort(seed, monkeypatch):
    monkeypatch.setattr(blocks, "ROWS", 17)
    rng = np.random.default_rng(seed)
    labels, chosen = rng.integers(-1, 128, 300).astype(np.int8) | 7, rng.random(300) < 0.8
    run_starts = np.array([0, 34, 35, 200]) if seed % 2 else None
    population = Population.from_labels(range(128), labels, chosen=chosen, run_starts=run_starts)

    table = np.flatnonzero(chosen)
    if run_starts is None:
        shuffle(table, np.int64(0), len(table), key_of("labels"))
    table = table[np.argsort(labels[table], kind="stable")]
    runs = labels[table] * np.int64(10) + np.digitize(table, [0] if seed % 2 == 0 else run_starts)
    assert np.array_equal(population.table, table)
    assert np.array_equal(population.run_starts, np.unique(runs, return_index=True)[1])
    assert np.array_equal(population.ascending(np.arange(len(table))), np.flatnonzero(chosen))
    # Saved states hold this digest, which is of int64 whatever the table's own type.
    arrays = population.codes, population.first_runs, population.runs.ravel(), table
    assert population.digest == hashlib.sha256(np.concatenate(arrays).data).hexdigest()[:16]


@pytest.mark.parametrize(("run_starts", "bytes_each"), [(np.array([0]), 5), (None, 9)])
def test_grouping_takes_few_bytes_a_sample(run_starts, bytes_each, monkeypatch):
    monkeypatch.setattr(blocks, "ROWS", 2048)
    labels = np.random.default_rng(0).integers(0, 100, 300_000, np.int8)
    Population.from_labels(range(100), labels[:10], run_starts=run_starts)  # Compile first.

    def group():
        assert Population.from_labels(range(100), labels, run_starts=run_starts).digest

    assert peak_of(group) < bytes_each * len(labels)
