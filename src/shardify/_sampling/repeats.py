"""`MaxRepeats`: shares that keep every class under its cap, and a rounding that keeps it there."""

from dataclasses import dataclass

import numpy as np

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._sampling.arithmetic import MAX_TOTAL, capped, edges_of, scale, systematic
from shardify._sampling.options import SamplingOptions


@dataclass(frozen=True, eq=False)
class RepeatLimit:
    """`MaxRepeats(repeats)` over classes of these sizes, and the integer weights that it holds."""

    repeats: int
    sizes: np.ndarray
    weights: np.ndarray
    sampling: SamplingOptions

    @cached_property
    def caps(self) -> np.ndarray:
        """The most draws an epoch, by class."""
        return np.where(self.weights > 0, self.sizes * float(self.repeats), 0)

    @cached_property
    def largest_epoch(self) -> int:
        places = self.sampling.classes_per_batch
        if not places:
            return int(self.caps.sum())
        # The j largest classes fill at most j places of each batch, and the others the rest.
        others = np.cumsum(np.sort(self.caps))[::-1][:places]
        return int((others * places // np.arange(places, 0, -1)).min())

    def epoch_size(self, unlimited: int) -> int:
        """The epoch's samples, given how many it would have without the limit."""
        sampling, size = self.sampling, unlimited
        if sampling.epoch_size == "oversample":
            size = self._oversampled(unlimited)
        if size > self.largest_epoch and (sampling.epoch_size or sampling.epoch_fraction):
            places = sampling.classes_per_batch
            also = f" and classes_per_batch={places}" if places else ""
            raise InputError(
                f"With MaxRepeats({self.repeats}){also} an epoch holds at most "
                f"{self.largest_epoch:,} samples, not {size:,}. Allow more repeats, or ask for a "
                "smaller epoch."
            )
        return min(size, self.largest_epoch)

    def weights_for(self, size: int) -> np.ndarray:
        """Weights that give no class more than its cap in an epoch of `size` samples."""
        if not capped(self.weights, self.caps, size).any():
            return self.weights
        places = self.sampling.classes_per_batch or 1
        # Counting in tiny parts of a sample lets a class at its cap have exactly that share.
        parts = max(MAX_TOTAL // (size * places), 1) * places
        total = size * parts
        caps = np.minimum(np.minimum(self.caps, size).astype(np.int64) * parts, total // places)
        full = capped(self.weights, caps, total)
        weights, free = caps * full, self.weights * ~full
        if free.any():
            weights += systematic(total - int(weights.sum()), free, np.zeros(1, np.int64))
        return weights

    def survives_two_roundings(self, weights: np.ndarray, full: int, rest: int) -> bool:
        """Whether `Mix`'s usual rounding keeps the caps, and under "oversample" draws everything.

        A class's draws change only at the offsets where one of its two edges changes from being
        rounded down to up, or back. So those offsets are the only ones to try.
        """
        edges, total = edges_of(weights), int(weights.sum())
        full_floors, full_left = scale(edges, full, total)
        rest_floors, rest_left = scale(edges, rest, total)
        least = self.sizes * (weights > 0) * (self.sampling.epoch_size == "oversample")

        def edge(which: slice, offsets: np.ndarray) -> np.ndarray:
            floors = full_floors[which] + rest_floors[which]
            return floors + (offsets >= total - full_left[which]) + (offsets < rest_left[which])

        lower, upper = slice(None, -1), slice(1, None)
        turns = [(total - full_left) % total, rest_left, np.zeros_like(edges)]
        offsets = np.array([turn[which] for turn in turns for which in (lower, upper)])
        draws = edge(upper, offsets) - edge(lower, offsets)
        return bool(((least <= draws) & (draws <= self.caps)).all())

    def _oversampled(self, unlimited: int) -> int:
        """The unlimited epoch less what passes the caps, but enough to draw every sample."""
        weights, caps, unit = self.weights, self.caps, self.sampling.unit
        if not capped(weights, caps, unlimited).any():
            return unlimited
        usual = np.minimum(np.rint(weights / weights.sum() * unlimited), caps).sum()
        needed = np.minimum(-(-self.sizes // unit) * unit, caps)
        last = np.argmax(needed / np.maximum(weights, 1))
        full = weights * (needed[last] / weights[last]) > caps
        free = -(-int(needed[last]) * int(weights[~full].sum()) // int(weights[last]))
        places = self.sampling.classes_per_batch or 1
        return int(max(usual, caps[full].sum() + free, needed.max() * places))


@dataclass(frozen=True, eq=False)
class SingleRounding:
    """Round each class's share of an epoch once, and then divide it between batches and remainder.

    `full` of the epoch's `size` samples are in full batches.
    """

    weights: np.ndarray
    size: int
    full: int

    def totals(self, offsets: np.ndarray) -> np.ndarray:
        """Each class's draws, summed over the epochs that have these offsets."""
        # Classes that may overflow into the remainder are rounded side by side. Their sum is then
        # rounded only once, and so always fits there.
        overflows = self._bounds(self.size)[1] > self._bounds(self.full)[1]
        order = np.argsort(~overflows, kind="stable")
        totals = np.empty_like(self.weights)
        totals[order] = systematic(self.size, self.weights[order], offsets)
        return totals

    def divided(self, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One epoch's draws in full batches, within 1 of each class's share, and the remainder."""
        totals, (full, ceilings) = self.totals(offset), self._bounds(self.full)
        if missing := self.full - int(full.sum()):
            room = np.minimum(totals, ceilings) - full
            full += systematic(missing, room, offset % room.sum())
        return full, totals - full

    def _bounds(self, samples: int) -> tuple[np.ndarray, np.ndarray]:
        floors, left = scale(self.weights, samples, int(self.weights.sum()))
        return floors, floors + (left > 0)
