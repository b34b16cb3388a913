"""`MaxRepeats`: weights that keep every class within its cap, and a rounding that does too.

A class's *cap* is the most draws that it may have in an epoch: its size times the repeats allowed.
"""

from dataclasses import dataclass

import numpy as np

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sampling.arithmetic import MAX_TOTAL, at_caps, round_shares, rounding_cases, scale
from shardify._sampling.options import SamplingOptions


@dataclass(frozen=True, eq=False)
class RepeatLimit:
    """`MaxRepeats(repeats)` for classes of these sizes, whose ratios give these integer weights.

    `slot_size` and `min_classes` are those of the `ShuffledOrder`.
    """

    repeats: int
    sizes: np.ndarray
    weights: np.ndarray
    sampling: SamplingOptions
    slot_size: int
    min_classes: int

    @cached_property
    def caps(self) -> np.ndarray:
        return np.where(self.weights > 0, self.sizes * float(self.repeats), 0)

    @cached_property
    def largest_epoch(self) -> int:
        # The j largest classes fill at most j of every `min_classes` draws. The caps of the others
        # must cover the rest, for every j.
        others = np.cumsum(np.sort(self.caps))[::-1][: self.min_classes]
        return int((others * self.min_classes // np.arange(self.min_classes, 0, -1)).min())

    def epoch_size(self, unlimited: int) -> int:
        """Return the epoch's size, given what it would be without the limit."""
        sampling, size = self.sampling, unlimited
        if sampling.epoch_size == "oversample":
            size = self._oversampled(unlimited)
        if size > self.largest_epoch and (sampling.epoch_size or sampling.epoch_fraction):
            also = f" and classes_per_batch={self.min_classes}" if self.min_classes > 1 else ""
            raise InputError(
                f"With MaxRepeats({self.repeats}){also} an epoch holds at most "
                f"{counted(self.largest_epoch, sampling.unit)}, not {size:,}. Allow more repeats, "
                "or ask for a smaller epoch."
            )
        return min(size, self.largest_epoch)

    def weights_for(self, size: int) -> np.ndarray:
        """Return weights that give no class more than its cap in an epoch of `size` draws."""
        if not at_caps(self.weights, self.caps, size).any():
            return self.weights
        # Counting in tiny parts of a draw lets a class at its cap have exactly that share.
        parts = max(MAX_TOTAL // (size * self.min_classes), 1) * self.min_classes
        total = size * parts
        caps = np.minimum(self.caps, size).astype(np.int64) * parts
        caps = np.minimum(caps, total // self.min_classes)
        capped = at_caps(self.weights, caps, total)
        weights, free = caps * capped, self.weights * ~capped
        if free.any():
            weights += round_shares(total - int(weights.sum()), free, np.zeros(1, np.int64))
        return weights

    def survives_two_roundings(self, weights: np.ndarray, full: int, remainder: int) -> bool:
        """Return whether the caps hold when full batches and remainder are rounded apart.

        Under "oversample", every sample must also still be drawn.
        """
        least = self.sizes * (weights > 0) * (self.sampling.epoch_size == "oversample")
        draws = np.add(*rounding_cases(weights, full, remainder)[1:])
        return bool(((least <= draws) & (draws <= self.caps)).all())

    def fixed_draws(self, size: int) -> tuple[np.ndarray, int]:
        """Return the draws by class and their sum, given the epoch's size without the limit.

        This is only for `SamplingOptions.fixed_rounding`, and rounds the same classes up in every
        epoch. Saved states depend on every detail of it.
        """
        weights, caps = self.weights, self.caps
        if self.sampling.epoch_size == "oversample":
            draws = np.rint(weights / weights.sum() * size)
            draws = np.clip(draws, np.minimum(self.sizes, caps), caps)
            return draws, int(draws.sum())
        if size >= caps.sum():
            return caps, int(caps.sum())
        capped = at_caps(weights, caps, size)
        per_weight = (size - caps[capped].sum()) / weights[~capped].sum()
        draws = np.where(capped, caps, weights * per_weight)
        if draws[weights > 0].min() < 1:
            return draws, size
        whole = np.minimum(np.floor(draws), caps)
        shortfall = np.where(whole < caps, draws - whole, -1)
        whole[np.argsort(-shortfall, kind="stable")[: size - int(whole.sum())]] += 1
        return whole, size

    def _oversampled(self, unlimited: int) -> int:
        """Return the unlimited size less the draws above the caps, but enough for every sample."""
        weights, caps, slot = self.weights, self.caps, self.slot_size
        if not at_caps(weights, caps, unlimited).any():
            return unlimited
        usual = np.minimum(np.rint(weights / weights.sum() * unlimited), caps).sum()
        needed = np.minimum(-(-self.sizes // slot) * slot, caps)
        # `last` is the class that needs the longest epoch to have all its samples drawn.
        last = np.argmax(needed / np.maximum(weights, 1))
        capped = weights * (needed[last] / weights[last]) > caps
        free = -(-int(needed[last]) * int(weights[~capped].sum()) // int(weights[last]))
        return int(max(usual, caps[capped].sum() + free, needed.max() * self.min_classes))


@dataclass(frozen=True, eq=False)
class SingleRounding:
    """Rounds each class's share of the whole epoch once, so that it cannot pass a cap.

    The result is then divided between the full batches, which hold `full` of the epoch's `size`
    draws, and the remainder.
    """

    weights: np.ndarray
    size: int
    full: int

    def totals(self, offsets: np.ndarray) -> np.ndarray:
        """Return each class's draws, summed over the epochs that have these offsets."""
        # Classes that may overflow into the remainder are put next to each other. Their sum is
        # then rounded only once, and so always fits into the remainder.
        overflows = self._bounds(self.size)[1] > self._bounds(self.full)[1]
        order = np.argsort(~overflows, kind="stable")
        totals = np.empty_like(self.weights)
        totals[order] = round_shares(self.size, self.weights[order], offsets)
        return totals

    def draws(self, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's draws in one epoch's full batches, and those in its remainder."""
        totals, (full, ceilings) = self.totals(offset), self._bounds(self.full)
        if missing := self.full - int(full.sum()):
            room = np.minimum(totals, ceilings) - full
            full += round_shares(missing, room, offset % room.sum())
        return full, totals - full

    def _bounds(self, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the floor and the ceiling of each class's share of `samples`."""
        floors, left = scale(self.weights, samples, int(self.weights.sum()))
        return floors, floors + (left > 0)
