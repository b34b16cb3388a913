"""How long an epoch is, and how many of its samples each class gets."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._core.lazy import cached_property
from shardify._sampling.arithmetic import MAX_TOTAL, scale, systematic, whole_weights
from shardify._sampling.fixed_rounding import fixed_draws
from shardify._sampling.kernels import key_of, uniform
from shardify._sampling.options import SamplingOptions
from shardify._sampling.policies import MaxRepeats, MaxSamples, Ratios
from shardify._sampling.population import Population
from shardify._sampling.repeats import RepeatLimit, SingleRounding
from shardify._sampling.weights import weigh

MAX_EPOCH_SIZE = 10**11
MAX_BATCHES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Mix:
    """Integer weights by class, and the samples that an epoch is asked to hold."""

    sampling: SamplingOptions
    weights: np.ndarray
    asked: int
    held_back: int = 0
    """How many classes would fill more than their one place in a batch of distinct classes."""
    limit: RepeatLimit | None = None
    """A limit on repeats that no rounding may pass."""
    shortened_by: int = 0
    """How many samples `MaxRepeats` takes off the default epoch."""

    @cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @cached_property
    def digest(self) -> str:
        # Coarse, because the last bit of a power or a logarithm differs between processors.
        shares = self.shares.astype("<f4").tobytes()
        return hashlib.sha256(shares + str(self.asked).encode()).hexdigest()[:16]

    def size(self, world_size: int) -> int:
        """The epoch's samples. Where batches must be full, that is a whole number of steps."""
        sampling = self.sampling
        if not sampling.whole_steps:
            return self.asked
        step = sampling.batch_size * world_size
        down, up = self.asked // step * step, -(-self.asked // step) * step
        passes_limit = self.limit and up > self.limit.largest_epoch
        return (
            down
            if sampling.drop_last or sampling.epoch_size == "undersample" or passes_limit
            else up
        )

    def draws(self, epoch: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each class's samples in an epoch: those in full batches, and the remainder."""
        if single := self._single_rounding:
            return single.divided(self._offsets(epoch, epoch + 1, self.weights))
        return self._rounded_twice(epoch, epoch + 1, world_size)

    def totals(self, first: int, stop: int, world_size: int) -> np.ndarray:
        """Each class's samples in a range of epochs."""
        if single := self._single_rounding:
            return single.totals(self._offsets(first, stop, self.weights))
        return np.add(*self._rounded_twice(first, stop, world_size))

    def _rounded_twice(
        self, first: int, stop: int, world_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Round the full batches and the remainder with mirrored offsets.

        Their errors then tend to cancel, and do exactly where the epoch's shares are whole numbers.
        """
        sampling, size, weights = self.sampling, self.size(world_size), self.weights
        if self.limit and size > self.asked:
            weights = self.limit.weights_for(size)
        offsets, rest = self._offsets(first, stop, weights), size % sampling.batch_size
        slots = systematic((size - rest) // sampling.unit, weights, offsets)
        return slots * sampling.unit, systematic(rest, weights, weights.sum() - 1 - offsets)

    def _offsets(self, first: int, stop: int, weights: np.ndarray) -> np.ndarray:
        key = key_of("offset", self.sampling.seed)
        return uniform(key, np.arange(first, stop), int(weights.sum()))

    @cached_property
    def _single_rounding(self) -> SingleRounding | None:
        """The rounding to use where two roundings could add up to pass the limit."""
        rest = self.asked % self.sampling.batch_size
        full = self.asked - rest
        if not (self.limit and full and rest) or self.sampling.drop_last:
            return None
        if self.limit.survives_two_roundings(self.weights, full, rest):
            return None
        return SingleRounding(self.weights, self.asked, full)


def mix_of(
    ratios: Ratios, population: Population, sampling: SamplingOptions, fixed_rounding: bool
) -> Mix:
    base = ratios.ratios if isinstance(ratios, MaxRepeats) else ratios
    real = weigh(base, population)
    usual = int(real.sum()) if isinstance(base, MaxSamples) else len(population)
    weights, held_back = _integers(real, population, sampling)
    if sampling.epoch_size == "undersample":
        _check_classes_fill_their_places(weights, population, sampling)
    if isinstance(sampling.epoch_size, str):
        size = _size_by_rule(weights, population.sizes, sampling)
    else:
        size = sampling.epoch_size or max(round(usual * (sampling.epoch_fraction or 1)), 1)
    if not isinstance(ratios, MaxRepeats) or sampling.epoch_size == "undersample":
        return Mix(sampling, weights, _checked_size(size, sampling), held_back)
    limit = RepeatLimit(ratios.repeats, population.sizes, weights, sampling)
    if fixed_rounding:
        real, size = fixed_draws(limit, size)
        return Mix(sampling, _integers(real, population, sampling)[0], size, held_back)
    limited = _checked_size(limit.epoch_size(size), sampling)
    shortened_by = 0 if sampling.epoch_size else size - limited
    # Batches of distinct classes keep the limit only as nearly as whole picks allow.
    strict = None if sampling.classes_per_batch else limit
    return Mix(sampling, limit.weights_for(limited), limited, held_back, strict, shortened_by)


def _checked_size(size: int, sampling: SamplingOptions) -> int:
    if size > min(MAX_EPOCH_SIZE, MAX_BATCHES * sampling.batch_size):
        raise InputError(
            f"An epoch of {size:,} samples is past the limit of {MAX_EPOCH_SIZE:,} samples and "
            f"{MAX_BATCHES:,} batches. Give a smaller epoch_size, and run more epochs."
        )
    return size


def _check_classes_fill_their_places(
    weights: np.ndarray, population: Population, sampling: SamplingOptions
) -> None:
    small = (weights > 0) & (population.sizes < sampling.unit)
    if small.any():
        names = listing(population.classes[code] for code in population.codes[small].tolist())
        places = sampling.batch_size // sampling.unit
        raise InputError(
            f"epoch_size='undersample' draws no sample twice, but {names} "
            f"{'has' if small.sum() == 1 else 'each have'} fewer than the {sampling.unit:,} "
            f"samples that a class gives to a batch with classes_per_batch={places}. Use "
            f"batch_size={places * population.sizes[small].min()}, give such classes a ratio of 0, "
            "or allow repeats with a number as epoch_size."
        )


def _integers(
    real: np.ndarray, population: Population, sampling: SamplingOptions
) -> tuple[np.ndarray, int]:
    """Integer weights, of which none is more than one place in a batch of distinct classes."""
    places = sampling.classes_per_batch
    if not places:
        return whole_weights(real), 0
    real = real * population.labelled
    if (drawn := np.count_nonzero(real)) < places:
        raise InputError(
            f"classes_per_batch={places} needs that many classes to draw from, and these samples "
            f"and ratios give {drawn}. Lower classes_per_batch."
        )
    weights = whole_weights(real, MAX_TOTAL // places)
    full = np.zeros(len(weights), bool)
    while True:
        free, rest = places - np.count_nonzero(full), weights[~full].sum()
        over = ~full & (weights * free > rest)
        if not over.any():
            return np.where(full, rest, weights * free), places - int(free)
        full |= over


def _size_by_rule(weights: np.ndarray, sizes: np.ndarray, sampling: SamplingOptions) -> int:
    """The size at which the last class is drawn whole, or at which the first one is."""
    over, unit, batch = sampling.epoch_size == "oversample", sampling.unit, sampling.batch_size
    total, sizes, weights = int(weights.sum()), sizes[weights > 0], weights[weights > 0]

    def size_for(draws: np.ndarray) -> int:
        # Floats find the few classes that can decide it, and Python's integers are exact.
        rough = draws / weights
        near = np.isclose(rough, rough.max() if over else rough.min(), rtol=1e-12, atol=0)
        exact, parts = draws[near].astype(object) * total, weights[near].astype(object)
        return int((-(-exact // parts)).max() if over else (exact // parts).min())

    if sampling.classes_per_batch:
        return size_for((-(-sizes // unit) if over else sizes // unit) * unit)
    size = size_for(sizes)
    if size < batch or size > MAX_EPOCH_SIZE or not scale(weights, size, total)[1].any():
        return size
    # Two roundings can leave a class one sample out. Allow for that, or have only one rounding.
    if over:
        return min(size_for(sizes + 1), -(-size // batch) * batch)
    return max(size_for(sizes - 1), size // batch * batch)
