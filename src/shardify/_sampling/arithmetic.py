"""Exact integer arithmetic on shares, for all classes at once."""

import math
from fractions import Fraction

import numpy as np

MAX_TOTAL = 2**52
"""The largest sum of integer weights. Up to it, the float estimate in `scale` is within 1."""


def whole_weights(weights: np.ndarray, limit: int = MAX_TOTAL) -> np.ndarray:
    """Return integers in the proportions of `weights`, with a sum of at most `limit`.

    Whole numbers and simple fractions keep their proportions exactly. No positive weight becomes 0.
    """
    if weights.max() <= limit and weights.sum() <= limit and (weights == np.rint(weights)).all():
        whole = weights.astype(np.int64)
        return whole // np.gcd.reduce(whole)
    relative = weights / weights.max()
    factor = _common_denominator(relative, limit / relative.sum())
    factor = factor or (limit - 2 * len(weights)) / relative.sum()
    return np.maximum(np.rint(relative * factor).astype(np.int64), weights > 0)


def _common_denominator(values: np.ndarray, limit: float) -> int | None:
    """Return the values' common denominator, or None unless they are simple fractions."""
    common = 1
    for value in np.unique(values):
        fraction = Fraction(value).limit_denominator(10**6)
        common = math.lcm(common, fraction.denominator)
        if common > min(limit, 2**40) or not math.isclose(fraction, value, rel_tol=1e-15):
            return None
    return common


def edges_of(counts: np.ndarray) -> np.ndarray:
    """Return `[0, counts[0], counts[0] + counts[1], ..., counts.sum()]`."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges


def scale(
    values: np.ndarray, part: int | np.ndarray, whole: int | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `divmod(values * part, whole)`, exactly, even if the product overflows int64.

    The quotient is estimated in floats. The estimate's error is small, so the wrapped-around
    integer products give it exactly.
    """
    guess = (values * (part / whole)).astype(np.int64)
    correction, left = np.divmod(values * part - guess * whole, whole)
    return guess + correction, left


def round_shares(total: int, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Divide `total` among the classes by weight, rounding each share up or down.

    This is systematic sampling. A fraction, `offset / weights.sum()`, is added to each cumulative
    share before it is rounded down. The shares still add up to `total`, and a uniform offset
    favours no class. The result is the sum of one such division for each offset.
    """
    edges = edges_of(weights)
    whole = int(edges[-1])
    floors, left = scale(edges, total, whole)
    rounded_up = len(offsets) - np.searchsorted(np.sort(offsets), whole - left)
    return np.diff(floors * len(offsets) + rounded_up)


def rounding_cases(
    weights: np.ndarray, full: int, remainder: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all that `round_shares` can make of `full`, and at the mirrored offset of `remainder`.

    A class's shares change only at the offsets where the cumulative share before or after it flips
    from being rounded down to up, or back. The results have a column for each class: 0 and those
    four offsets, sorted, and the two rounded shares from each offset up to the next.
    """
    edges, total = edges_of(weights), int(weights.sum())
    full_floors, full_left = scale(edges, full, total)
    last_floors, last_left = scale(edges, remainder, total)
    flips = [(total - full_left) % total, last_left]
    ends = [flip[which] for flip in flips for which in (slice(None, -1), slice(1, None))]
    offsets = np.sort([np.zeros_like(weights), *ends], axis=0)
    in_full = np.diff(full_floors) + (offsets >= total - full_left[1:])
    in_full -= offsets >= total - full_left[:-1]
    in_remainder = np.diff(last_floors) + (offsets < last_left[1:]) - (offsets < last_left[:-1])
    return offsets, in_full, in_remainder


def floor_sums(count: int, step: int, starts: np.ndarray, divisor: int) -> np.ndarray:
    """Return `sum((start + i * step) // divisor for i in range(count))` for each start.

    Like Euclid's algorithm, it takes a number of rounds that is logarithmic in `divisor`.
    """
    counts, sums = np.full_like(starts, count), np.zeros_like(starts)
    while True:
        (steps, step), (wholes, starts) = divmod(step, divisor), np.divmod(starts, divisor)
        sums += counts * (counts - 1) // 2 * steps + counts * wholes
        if not step:
            return sums
        counts, starts = np.divmod(step * counts + starts, divisor)
        step, divisor = divisor, step


def at_caps(weights: np.ndarray, caps: np.ndarray, total: float) -> np.ndarray:
    """Return a mask of the classes that reach their caps when `total` is shared by weight.

    What a class cannot take goes to the others. The caps of the classes that have weight must add
    up to `total` or more.
    """
    drawn = np.flatnonzero(weights)
    order = drawn[np.argsort(caps[drawn] / weights[drawn], kind="stable")]
    weight, cap = weights[order].astype(float), caps[order].astype(float)
    # Classes fill up in this order. `left` is what remains once those before are at their caps.
    left = total - (np.cumsum(cap) - cap)
    over = left * weight > cap * np.cumsum(weight[::-1])[::-1]
    mask = np.zeros(len(weights), bool)
    mask[order] = np.logical_and.accumulate(over)
    return mask
