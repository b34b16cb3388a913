"""Hold out single samples: an exact number in all, and the same share of every class."""

import numpy as np

from shardify._resolve.random_keys import choose, shuffled


def hold_out_samples(
    rows: np.ndarray, strata: np.ndarray, wanted: int, trained: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Mark `wanted` of the rows, or all if there are fewer.

    A stratum gives up its last sample only if there is no other way to reach the number, or if
    `trained` says that it has training samples elsewhere.
    """
    sizes = np.bincount(strata, minlength=len(trained))
    wanted = min(wanted, len(rows))
    order = shuffled(len(sizes), seed, f"{purpose} ties")
    spare = np.maximum(sizes - ~trained, 0)
    quotas = _apportion(min(wanted, int(spare.sum())), sizes, spare, order)
    rest = sizes - quotas
    quotas += _apportion(wanted - int(quotas.sum()), rest, rest, order)
    return choose(rows, strata, quotas, seed, purpose)


def _apportion(total: int, weights: np.ndarray, room: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Share out `total` by largest remainder, each within its room. `order` breaks ties."""
    quotas = np.zeros_like(room)
    while left := total - int(quotas.sum()):
        unfilled = order[(quotas < room)[order]]
        whole, remainder = np.divmod(left * weights[unfilled], weights[unfilled].sum())
        quotas[unfilled] = np.minimum(quotas[unfilled] + whole, room[unfilled])
        ranked = unfilled[np.argsort(-remainder, kind="stable")]
        quotas[ranked[(quotas < room)[ranked]][: left - int(whole.sum())]] += 1
    return quotas
