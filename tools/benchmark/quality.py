"""How well one epoch is mixed, balanced and covered."""

from typing import Any

import numpy as np

from benchmark.consumer import module_of
from benchmark.loaders import BATCH_SIZE


def measure(loader: str, store: str, balanced: bool, **options: Any) -> dict:
    obs, batches = module_of(loader).order(store, **options)
    labels, donors = (obs[name].factorize()[0] for name in ("cell_type", "donor_id"))
    return score(batches, labels, donors, balanced=balanced)


def score(
    batches: list[np.ndarray], labels: np.ndarray, donors: np.ndarray, *, balanced: bool
) -> dict:
    """Judge batches of row numbers. The true shuffle is one of the very rows that were drawn."""
    drawn = np.concatenate(batches)
    full = np.array([rows for rows in batches if len(rows) == BATCH_SIZE])
    shuffled = np.random.default_rng(0).permutation(full.ravel()).reshape(full.shape)
    sizes = np.bincount(labels)
    shares = np.full(len(sizes), 1 / len(sizes)) if balanced else sizes / len(labels)
    counts = np.array([np.bincount(labels[rows], minlength=len(sizes)) for rows in full])
    return {
        "entropy": _mean_entropy(donors[full]) / _mean_entropy(donors[shuffled]),
        "class_error": float(np.abs(counts - BATCH_SIZE * shares).max()),
        "missed": 1 - len(np.unique(drawn)) / len(labels),
    }


def _mean_entropy(batches: np.ndarray) -> float:
    shares = np.concatenate([np.unique(batch, return_counts=True)[1] for batch in batches])
    shares = shares / batches.shape[1]
    return float(-(shares * np.log(shares)).sum() / len(batches))
