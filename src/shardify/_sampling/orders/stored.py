"""The order for `shuffle=False`: each sample once, by ascending position."""

from collections.abc import Iterator

import numpy as np

from shardify._core.lazy import cached_property
from shardify._sampling.arithmetic import whole_weights
from shardify._sampling.kernels import hashes, key_of
from shardify._sampling.orders.allocation import Allocation, checked_size
from shardify._sampling.orders.base import Draws, EpochOrder, Order


class StoredOrder(Order):
    """Every epoch is the same, down to each sample's seed."""

    def allocation(self, epoch: int) -> Allocation:
        return self._natural

    def epoch(self, epoch: int, world_size: int) -> EpochOrder:
        return StoredEpoch(self)

    @cached_property
    def _natural(self) -> Allocation:
        size = checked_size(len(self.population), self.sampling)
        return Allocation(self.sampling, whole_weights(self.population.sizes), size)


class StoredEpoch(EpochOrder):
    """Its entries are positions. An epoch that was rounded up ends with the first ones again."""

    def __init__(self, order: StoredOrder) -> None:
        self._population, self._sampling = order.population, order.sampling
        self._window = order.window

    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        size = self._sampling.batch_size
        for start in range(first, stop, self._window):
            yield self._draws(start * size, min(start + self._window, stop) * size)

    def remainder(self) -> Draws:
        total = len(self._population)
        return self._draws(total - total % self._sampling.batch_size, total)

    def split(self, pool: Draws, count: int, wanted: range) -> list[Draws]:
        each, extra = divmod(len(pool.entries), count)
        edges = [batch * each + min(batch, extra) for batch in range(count + 1)]
        return [pool.take(slice(edges[batch], edges[batch + 1])) for batch in wanted]

    def _draws(self, first: int, stop: int) -> Draws:
        positions = self._population.ascending(np.arange(first, stop) % len(self._population))
        return Draws(positions, hashes(key_of("sample", self._sampling.seed), positions))
