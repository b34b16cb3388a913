"""`MaxRepeats` for a run whose state has no "rounding" entry, which must keep its order.

Such a run rounds the same classes up in every epoch. Saved states depend on every detail here.
"""

import numpy as np

from shardify._sampling.arithmetic import capped
from shardify._sampling.repeats import RepeatLimit


def fixed_draws(limit: RepeatLimit, size: int) -> tuple[np.ndarray, int]:
    """Draws by class and their sum, given the epoch's size without the limit."""
    weights, caps = limit.weights, limit.caps
    if limit.sampling.epoch_size == "oversample":
        draws = np.rint(weights / weights.sum() * size)
        draws = np.clip(draws, np.minimum(limit.sizes, caps), caps)
        return draws, int(draws.sum())
    if size >= caps.sum():
        return caps, int(caps.sum())
    full = capped(weights, caps, size)
    draws = np.where(full, caps, weights * ((size - caps[full].sum()) / weights[~full].sum()))
    if draws[weights > 0].min() < 1:
        return draws, size
    whole = np.minimum(np.floor(draws), caps)
    shortfall = np.where(whole < caps, draws - whole, -1)
    whole[np.argsort(-shortfall, kind="stable")[: size - int(whole.sum())]] += 1
    return whole, size
