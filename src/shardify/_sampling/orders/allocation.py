"""How long an epoch is, and how many of its draws each class gets: step 1 of docs/plan.md."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._sampling.arithmetic import round_shares, rounding_cases, scale
from shardify._sampling.kernels import key_of, uniform
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.repeats import RepeatLimit, SingleRounding

MAX_EPOCH_SIZE = 10**11
MAX_BATCHES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Allocation:
    """An epoch's size and each class's share of it, which it rounds to whole draws for any epoch.

    Attributes:
        weights: Integers, by class, in the proportions of the shares.
        asked: The epoch's size before any rounding to whole steps.
        slot_size: A class's draws in full batches are a multiple of this.
        held_back: How many classes the order gives less than their ratios.
        limit: A limit on repeats that no rounding may pass.
        shortened_by: How many draws `MaxRepeats` took off the default epoch.
    """

    sampling: SamplingOptions
    weights: np.ndarray
    asked: int
    slot_size: int = 1
    held_back: int = 0
    limit: RepeatLimit | None = None
    shortened_by: int = 0

    @cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @cached_property
    def digest(self) -> str:
        # Only float32, because the last bit of a power or a logarithm differs between processors.
        shares = self.shares.astype("<f4").tobytes()
        return hashlib.sha256(shares + str(self.asked).encode()).hexdigest()[:16]

    def size(self, world_size: int) -> int:
        """Return the epoch's number of draws, rounded to whole steps if batches must be full."""
        sampling = self.sampling
        if not sampling.whole_steps:
            return self.asked
        step = sampling.batch_size * world_size
        down, up = self.asked // step * step, -(-self.asked // step) * step
        passes_limit = self.limit and up > self.limit.largest_epoch
        if sampling.drop_last or sampling.epoch_size == "undersample" or passes_limit:
            return down
        return up

    def draws(self, epoch: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's draws in an epoch's full batches, and those in its remainder."""
        if single := self._single_rounding:
            return single.draws(self._offsets(epoch, epoch + 1, self.weights))
        return self._round_twice(epoch, epoch + 1, world_size)

    def totals(self, first: int, stop: int, world_size: int) -> np.ndarray:
        """Return each class's draws in all the epochs from `first` to `stop - 1`."""
        if single := self._single_rounding:
            return single.totals(self._offsets(first, stop, self.weights))
        return np.add(*self._round_twice(first, stop, world_size))

    def leftovers(self, first: int, stop: int, world_size: int, sizes: np.ndarray) -> np.ndarray:
        """Return each class's `draws % size`, summed over the epochs from `first` to `stop - 1`."""
        size, weights = self._size_and_weights(world_size)
        if self._single_rounding:
            floors, epochs = scale(weights, size, int(weights.sum()))[0], stop - first
            rounded_up = self.totals(first, stop, world_size) - floors * epochs
            return floors % sizes * (epochs - rounded_up) + (floors + 1) % sizes * rounded_up
        offsets, remainder = self._offsets(first, stop, weights), size % self.sampling.batch_size
        slots = (size - remainder) // self.slot_size
        starts, in_full, in_remainder = rounding_cases(weights, slots, remainder)
        cases = np.diff(np.sort(offsets).searchsorted(starts), axis=0, append=len(offsets))
        return ((in_full * self.slot_size + in_remainder) % sizes * cases).sum(axis=0)

    def _size_and_weights(self, world_size: int) -> tuple[int, np.ndarray]:
        size = self.size(world_size)
        if self.limit and size > self.asked:
            return size, self.limit.weights_for(size)
        return size, self.weights

    def _round_twice(self, first: int, stop: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Round the shares of the full batches and those of the remainder, over a range of epochs.

        The second rounding mirrors the offsets of the first, so that their errors tend to cancel.
        They cancel exactly if all shares of the epoch are whole numbers.
        """
        size, weights = self._size_and_weights(world_size)
        offsets, remainder = self._offsets(first, stop, weights), size % self.sampling.batch_size
        slots = round_shares((size - remainder) // self.slot_size, weights, offsets)
        return slots * self.slot_size, round_shares(remainder, weights, weights.sum() - 1 - offsets)

    def _offsets(self, first: int, stop: int, weights: np.ndarray) -> np.ndarray:
        """Return each epoch's random offset for `round_shares`."""
        key = key_of("offset", self.sampling.seed)
        return uniform(key, np.arange(first, stop), int(weights.sum()))

    @cached_property
    def _single_rounding(self) -> SingleRounding | None:
        """The rounding to use if `_round_twice` could take a class past the limit, else None."""
        remainder = self.asked % self.sampling.batch_size
        full = self.asked - remainder
        if not (self.limit and full and remainder) or self.sampling.drop_last:
            return None
        if self.limit.survives_two_roundings(self.weights, full, remainder):
            return None
        return SingleRounding(self.weights, self.asked, full)


def checked_size(size: int, sampling: SamplingOptions) -> int:
    if size > min(MAX_EPOCH_SIZE, MAX_BATCHES * sampling.batch_size):
        raise InputError(
            f"An epoch of {size:,} samples is past the limit of {MAX_EPOCH_SIZE:,} samples and "
            f"{MAX_BATCHES:,} batches. Give a smaller epoch_size, and run more epochs."
        )
    return size


def size_by_rule(sizes: np.ndarray, weights: np.ndarray, sampling: SamplingOptions) -> int:
    """Return the epoch size that draws every sample ("oversample"), or none of them twice."""
    over, batch = sampling.epoch_size == "oversample", sampling.batch_size
    size = size_for_draws(sizes, weights, at_least=over)
    if size < batch or size > MAX_EPOCH_SIZE or not scale(weights, size, weights.sum())[1].any():
        return size
    # The shares are not whole numbers, so rounding twice can leave a class one draw off. Either
    # allow for one draw more, or take whole batches, which are rounded only once.
    if over:
        return min(size_for_draws(sizes + 1, weights, at_least=True), -(-size // batch) * batch)
    return max(size_for_draws(sizes - 1, weights, at_least=False), size // batch * batch)


def size_for_draws(draws: np.ndarray, weights: np.ndarray, *, at_least: bool) -> int:
    """Return the epoch size at which each class with weight gets at least, or at most, `draws`."""
    total, draws, weights = int(weights.sum()), draws[weights > 0], weights[weights > 0]
    # Floats find the few classes that can decide the size, and Python's integers make it exact.
    rough = draws / weights
    near = np.isclose(rough, rough.max() if at_least else rough.min(), rtol=1e-12, atol=0)
    scaled, divisors = draws[near].astype(object) * total, weights[near].astype(object)
    return int((-(-scaled // divisors)).max() if at_least else (scaled // divisors).min())
