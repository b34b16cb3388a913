"""The order for `classes_per_batch=P`: every batch has P distinct classes, with K samples of each.

It is the shuffled order with K samples to a slot. No class has more than 1 / P of the slots, so no
class comes twice in a column of the grid, or in a batch.
"""

from dataclasses import replace

import numpy as np

from shardify._core.errors import InputError, listing, note
from shardify._core.units import by_number, counted
from shardify._sampling.arithmetic import MAX_TOTAL, whole_weights
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation, size_for_draws
from shardify._sampling.orders.shuffled import ShuffledOrder
from shardify._sampling.population import Population

# Within one span some classes never meet, and a span of a few batches can hardly regroup them. So
# that all pairs of classes meet about equally often, a span has from 32 to 64 batches.
_MIN_SPAN, _MAX_SPAN = 32, 64


class DistinctClassesOrder(ShuffledOrder):
    """Its epochs are a whole number of steps, because a short batch could not be P by K."""

    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        super().__init__(population, replace(sampling, whole_steps=True))
        assert sampling.classes_per_batch
        self.min_classes = sampling.classes_per_batch
        self.slot_size = sampling.batch_size // self.min_classes

    @property
    def window(self) -> int:
        return min(super().window, _MAX_SPAN)

    @property
    def span(self) -> int:
        return self.window * -(-_MIN_SPAN // self.window)

    def review(self, allocation: Allocation) -> dict[str, str]:
        if held := allocation.held_back:
            note(
                f"With classes_per_batch, a class has at most one place in a batch. So "
                f"{counted(held, 'class')} {by_number(held, 'is', 'are')} in every batch, and "
                f"still below {by_number(held, 'its ratio', 'their ratios')}."
            )
        if not allocation.shortened_by:
            return {}
        return {
            "shortened": f"MaxRepeats cuts an epoch from "
            f"{allocation.asked + allocation.shortened_by:,} samples to {allocation.asked:,}, "
            "because the small classes run out and every batch needs "
            f"{counted(self.min_classes, 'class')}. For a longer epoch, allow more repeats or "
            "lower classes_per_batch."
        }

    def _integer_weights(self, weights: np.ndarray) -> tuple[np.ndarray, int]:
        """Hold every class to one slot of each batch, and give what is left over to the others."""
        slots, weights = self.min_classes, weights * self.population.labelled
        if (drawn := np.count_nonzero(weights)) < slots:
            raise InputError(
                f"classes_per_batch={slots} needs that many classes to draw from, and these "
                f"samples and ratios give {drawn}. Lower classes_per_batch."
            )
        weights = whole_weights(weights, MAX_TOTAL // slots)
        held = np.zeros(len(weights), bool)
        while True:
            free_slots, free_weight = slots - np.count_nonzero(held), weights[~held].sum()
            over = ~held & (weights * free_slots > free_weight)
            if not over.any():
                return np.where(held, free_weight, weights * free_slots), int(held.sum())
            held |= over

    def _size_by_rule(self, weights: np.ndarray) -> int:
        population, sizes, k = self.population, self.population.sizes, self.slot_size
        if self.sampling.epoch_size == "oversample":
            return size_for_draws(-(-sizes // k) * k, weights, at_least=True)
        if (small := (weights > 0) & (sizes < k)).any():
            names = listing(population.classes[code] for code in population.codes[small].tolist())
            raise InputError(
                f"epoch_size='undersample' draws no sample twice, but {names} "
                f"{by_number(small.sum(), 'has', 'each have')} fewer than the {k:,} samples that "
                f"a class gives to a batch with classes_per_batch={self.min_classes}. Use "
                f"batch_size={self.min_classes * sizes[small].min()}, give such classes a ratio of "
                "0, or allow repeats with a number as epoch_size."
            )
        return size_for_draws(sizes // k * k, weights, at_least=False)

    def _limit_repeats(self, allocation: Allocation, repeats: int) -> Allocation:
        # The weights keep the limit. Rounding them to whole slots and steps may pass it a little.
        return replace(super()._limit_repeats(allocation, repeats), limit=None)
