"""Exact integer arithmetic on shares, over all classes at once."""

import math
from fractions import Fraction

import numpy as np

MAX_TOTAL = 2**52
"""The most that integer weights add up to, which leaves a float's guess at a quotient within 1."""


def whole_weights(weights: np.ndarray, limit: int = MAX_TOTAL) -> np.ndarray:
    """Integers in the proportions of `weights`, with a sum of at most `limit`.

    Whole numbers and simple fractions keep their proportions exactly. Nothing positive becomes 0.
    """
    if weights.max() <= limit and weights.sum() <= limit and (weights == np.rint(weights)).all():
        whole = weights.astype(np.int64)
        return whole // np.gcd.reduce(whole)
    relative = weights / weights.max()
    scale = _common_denominator(relative, limit / relative.sum())
    scale = scale or (limit - 2 * len(weights)) / relative.sum()
    return np.maximum(np.rint(relative * scale).astype(np.int64), weights > 0)


def _common_denominator(values: np.ndarray, limit: float) -> int | None:
    common = 1
    for value in np.unique(values):
        fraction = Fraction(value).limit_denominator(10**6)
        common = math.lcm(common, fraction.denominator)
        if common > min(limit, 2**40) or not math.isclose(fraction, value, rel_tol=1e-15):
            return None
    return common


def edges_of(counts: np.ndarray) -> np.ndarray:
    """Where each count starts when they are laid end to end, and then their sum."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges


def scale(
    values: np.ndarray, part: int | np.ndarray, whole: int | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`divmod(values * part, whole)`, where the product may overflow but the quotient is small."""
    guess = (values * (part / whole)).astype(np.int64)
    correction, left = np.divmod(values * part - guess * whole, whole)
    return guess + correction, left


def systematic(total: int, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Round the shares of `total` up or down, keeping their sum, and add that up over `offsets`.

    Offsets that are uniform below the weights' sum make the rounding unbiased.
    """
    edges = edges_of(weights)
    whole = int(edges[-1])
    floors, left = scale(edges, total, whole)
    rounded_up = len(offsets) - np.searchsorted(np.sort(offsets), whole - left)
    return np.diff(floors * len(offsets) + rounded_up)


def floor_sums(count: int, step: int, starts: np.ndarray, divisor: int) -> np.ndarray:
    """`sum((start + i * step) // divisor for i in range(count))` for each start, by Euclid."""
    counts, sums = np.full_like(starts, count), np.zeros_like(starts)
    while True:
        (steps, step), (wholes, starts) = divmod(step, divisor), np.divmod(starts, divisor)
        sums += counts * (counts - 1) // 2 * steps + counts * wholes
        if not step:
            return sums
        counts, starts = np.divmod(step * counts + starts, divisor)
        step, divisor = divisor, step


def capped(weights: np.ndarray, caps: np.ndarray, total: float) -> np.ndarray:
    """Which classes end at their caps, when `total` is shared by weight and none may pass its own.

    The caps of the classes with weight must add up to `total` or more.
    """
    drawn = np.flatnonzero(weights)
    order = drawn[np.argsort(caps[drawn] / weights[drawn], kind="stable")]
    weight, cap = weights[order].astype(float), caps[order].astype(float)
    left = total - (np.cumsum(cap) - cap)
    over = left * weight > cap * np.cumsum(weight[::-1])[::-1]
    mask = np.zeros(len(weights), bool)
    mask[order] = np.logical_and.accumulate(over)
    return mask
