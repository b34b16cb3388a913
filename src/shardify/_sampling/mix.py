"""How long an epoch is, and how many of its samples each class gets."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shardify._sampling.arithmetic import MAX_TOTAL, capped, scale, systematic, whole_weights
from shardify._sampling.kernels import key_of, uniform
from shardify._sampling.options import Sampling
from shardify._sampling.policies import MaxRepeats, MaxSamples, Ratios
from shardify._sampling.population import Population
from shardify._sampling.weights import weigh
from shardify._schema.errors import InputError
from shardify._schema.lazy import cached_property

MAX_EPOCH_SIZE = 10**11
MAX_BATCHES = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Mix:
    """Integer weights by class, and the samples that an epoch is asked to hold."""

    sampling: Sampling
    weights: np.ndarray
    asked: int
    held_back: int = 0
    """How many classes would fill more than their one place in a batch of distinct classes."""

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
        if sampling.drop_last:
            return self.asked // step * step
        if sampling.epoch_size == "undersample":
            return max(self.asked // step, 1) * step
        return -(-self.asked // step) * step

    def draws(self, first: int, stop: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each class's samples in a range of epochs: those in full batches, and the remainder.

        The two are rounded with mirrored offsets, so that their errors tend to cancel, and do
        exactly where the shares of the epoch are whole numbers.
        """
        sampling, size, total = self.sampling, self.size(world_size), int(self.weights.sum())
        offsets = uniform(key_of("offset", sampling.seed), np.arange(first, stop), total)
        rest = size % sampling.batch_size
        slots = systematic((size - rest) // sampling.unit, self.weights, offsets)
        return slots * sampling.unit, systematic(rest, self.weights, total - 1 - offsets)


def mix_of(ratios: Ratios, population: Population, sampling: Sampling) -> Mix:
    base = ratios.ratios if isinstance(ratios, MaxRepeats) else ratios
    real = weigh(base, population)
    usual = int(real.sum()) if isinstance(base, MaxSamples) else len(population)
    weights, held_back = _integers(real, population, sampling)
    if isinstance(sampling.epoch_size, str):
        size = _size_by_rule(weights, population.sizes, sampling)
    else:
        size = sampling.epoch_size or max(round(usual * (sampling.epoch_fraction or 1)), 1)
    if isinstance(ratios, MaxRepeats) and sampling.epoch_size != "undersample":
        real, size = _limit_repeats(ratios.repeats, weights, population.sizes, size, sampling)
        weights, _ = _integers(real, population, sampling)
    if size > min(MAX_EPOCH_SIZE, MAX_BATCHES * sampling.batch_size):
        raise InputError(
            f"An epoch of {size:,} samples is past the limit of {MAX_EPOCH_SIZE:,} samples and "
            f"{MAX_BATCHES:,} batches. Give a smaller epoch_size, and run more epochs."
        )
    return Mix(sampling, weights, size, held_back)


def _integers(
    real: np.ndarray, population: Population, sampling: Sampling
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


def _size_by_rule(weights: np.ndarray, sizes: np.ndarray, sampling: Sampling) -> int:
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
        return size_for((-(-sizes // unit) if over else np.maximum(sizes // unit, 1)) * unit)
    size = size_for(sizes)
    if size < batch or size > MAX_EPOCH_SIZE or not scale(weights, size, total)[1].any():
        return size
    # Two roundings can leave a class one sample out. Allow for that, or have only one rounding.
    if over:
        return min(size_for(sizes + 1), -(-size // batch) * batch)
    return max(size_for(sizes - 1), size // batch * batch)


def _limit_repeats(
    repeats: int, weights: np.ndarray, sizes: np.ndarray, size: int, sampling: Sampling
) -> tuple[np.ndarray, int]:
    """Draws by class, and their sum. They are whole, so that no rounding can pass the limit."""
    caps = np.where(weights > 0, sizes * float(repeats), 0)
    if sampling.epoch_size == "oversample":
        draws = np.clip(np.rint(weights / weights.sum() * size), np.minimum(sizes, caps), caps)
        return draws, int(draws.sum())
    if size >= (most := int(caps.sum())):
        if size > most and (sampling.epoch_size or sampling.epoch_fraction):
            raise InputError(
                f"With MaxRepeats({repeats}) an epoch holds at most {most:,} samples, not "
                f"{size:,}. Allow more repeats, or ask for a smaller epoch."
            )
        return caps, most
    full = capped(weights, caps, size)
    draws = np.where(full, caps, weights * ((size - caps[full].sum()) / weights[~full].sum()))
    if draws[weights > 0].min() < 1:
        return draws, size  # Whole draws would leave some class out of every epoch.
    whole = np.minimum(np.floor(draws), caps)
    shortfall = np.where(whole < caps, draws - whole, -1)
    whole[np.argsort(-shortfall, kind="stable")[: size - int(whole.sum())]] += 1
    return whole, size
