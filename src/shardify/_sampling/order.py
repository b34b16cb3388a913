"""An epoch as one sequence of full batches and a remainder, the same on any number of ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardify._sampling import kernels
from shardify._sampling.arithmetic import edges_of, floor_sums
from shardify._sampling.kernels import hashes, key_of, uniform
from shardify._sampling.options import SamplingOptions
from shardify._sampling.population import Population

_MAX_BLOCK = 512
_MIN_BLOCKS_A_WINDOW = 32


class Draws(NamedTuple):
    rows: np.ndarray
    seeds: np.ndarray

    def take(self, which: slice | np.ndarray) -> "Draws":
        return Draws(self.rows[which], self.seeds[which])

    @classmethod
    def join(cls, pieces: "list[Draws]") -> "Draws":
        return cls(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


class StoredOrder:
    """The positions in ascending order, and round again if whole steps need it.

    A sample has the same seed in every epoch.
    """

    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        self._population, self._sampling = population, sampling

    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        size, window = self._sampling.batch_size, self._sampling.window
        for at in range(first, stop, window):
            yield self._slice(at * size, min(at + window, stop) * size)

    def rest(self) -> Draws:
        total = len(self._population)
        return self._slice(total - total % self._sampling.batch_size, total)

    def share(self, pool: Draws, hands: int, chosen: range) -> list[Draws]:
        each, odd = divmod(len(pool.rows), hands)
        edges = [hand * each + min(hand, odd) for hand in range(hands + 1)]
        return [pool.take(slice(edges[hand], edges[hand + 1])) for hand in chosen]

    def positions(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def _slice(self, first: int, stop: int) -> Draws:
        positions = self._population.ascending(np.arange(first, stop) % len(self._population))
        return Draws(positions, hashes(key_of("sample", self._sampling.seed), positions))


class ShuffledOrder:
    """Batches at exact ratios, any window of which can be made without those before it.

    The classes' slots lie end to end, and slot `i` belongs to hand `i % batches`: so each hand has
    the floor or the ceiling of every quota. Hands are played in strides of the golden ratio, which
    spreads every class evenly over the epoch and makes "how many of its slots come before this
    window" a sum of floors. A window reads that far into each class's stream, and deals afresh.
    """

    def __init__(
        self,
        population: Population,
        sampling: SamplingOptions,
        epoch: int,
        draws: tuple[np.ndarray, np.ndarray],
        before: np.ndarray,
    ) -> None:
        self._population, self._sampling, self._epoch = population, sampling, epoch
        full, rest = draws
        order = np.argsort(hashes(self._key("classes"), population.codes + 1), kind="stable")
        order = order[(full + rest)[order] > 0]
        self._full, self._rest = full[order], rest[order]
        self._edges = edges_of(self._full // sampling.unit)
        self._batches = int(full.sum()) // sampling.batch_size
        self._span = sampling.span
        self._stride = round(self._batches * 0.6180339887498949)
        while math.gcd(self._stride, self._batches) != 1:
            self._stride += 1
        self._first_hand = int(self._key("first hand")) % max(self._batches, 1)
        self._streams = self._make_streams(order, before[order])
        self._stack = np.empty((64, 4), np.int64)
        # The window made last, and each stream's place after it.
        self._made, self._window = -1, Draws(np.empty(0, np.int64), np.empty(0, np.uint64))
        self._places = np.zeros(len(order), np.int64)

    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        size, window = self._sampling.batch_size, self._sampling.window
        while first < stop:
            index, skip = divmod(first, self._span)
            count = min(window - skip % window, stop - first)
            if index != self._made:
                self._make_window(index)
            yield self._window.take(slice(skip * size, (skip + count) * size))
            first += count

    def rest(self) -> Draws:
        return self._seeded(self._read(self._full.copy(), self._rest, -1), -1)

    def share(self, pool: Draws, hands: int, chosen: range) -> list[Draws]:
        """Deal by class and row, which parts a sample's repeats and keeps the ratios."""
        order = np.lexsort((pool.rows, self._population.runs_of(pool.rows)))
        dealt = [pool.take(order[hand::hands]) for hand in chosen]
        key = self._key("closing")
        return [d.take(np.argsort(hashes(key, d.seeds), kind="stable")) for d in dealt]

    def positions(self, rows: np.ndarray) -> np.ndarray:
        return self._population.positions(rows)

    def _key(self, purpose: str, *numbers: int) -> np.uint64:
        return key_of(purpose, self._sampling.seed, self._epoch, *numbers)

    def _make_streams(self, order: np.ndarray, before: np.ndarray) -> np.ndarray:
        population, sampling = self._population, self._sampling
        sizes, counters = population.sizes[order], population.codes[order] + 1
        origins = uniform(key_of("origin", sampling.seed), counters, sizes)
        # About one block a window makes reads long. The limit keeps stored neighbours a small part
        # of any window, so that a sample meets others from epoch to epoch.
        span = min(self._span, self._batches)
        longest = min(span * sampling.batch_size // _MIN_BLOCKS_A_WINDOW, _MAX_BLOCK)
        blocks = np.minimum(self._full * (span / max(self._batches, 1)), longest)
        streams = np.empty((len(order), 7), np.int64)
        streams[:, kernels.SIZE] = sizes
        streams[:, kernels.START] = (origins + before) % sizes
        streams[:, kernels.PARTIAL] = (self._full + self._rest) % sizes
        streams[:, kernels.BLOCK] = np.maximum(blocks, 1)
        streams[:, kernels.KEY] = hashes(self._key("streams"), counters).view(np.int64)
        streams[:, kernels.FIRST_RUN] = population.first_runs[order]
        streams[:, kernels.STOP_RUN] = population.first_runs[order + 1]
        return streams

    def _make_window(self, index: int) -> None:
        size, unit, period = self._sampling.batch_size, self._sampling.unit, self._batches
        first = index * self._span
        if index != self._made + 1:
            starts = self._edges + (period - 1 - self._first_hand)
            self._places = np.diff(floor_sums(first, self._stride, starts, period)) * unit
        played = np.arange(first, min(first + self._span, period))
        hands = np.sort((self._first_hand - self._stride * played) % period)
        counts = np.zeros(len(self._streams), np.int64)
        kernels.count_slots(self._edges, hands, period, size // unit, counts)
        counts *= unit
        rows = self._read(self._places, counts, index)
        edges = edges_of(counts.compress(counts > 0))
        classes, batches = np.arange(len(edges) - 1), np.arange(len(hands))
        key, out = self._key("deal", index), np.empty_like(rows)
        kernels.deal(rows, edges, classes, unit, key, batches, batches * size, out)
        self._made, self._window = index, self._seeded(out, index)

    def _read(self, places: np.ndarray, counts: np.ndarray, index: int) -> np.ndarray:
        rows, key = np.empty(counts.sum(), np.int64), self._key("rows", index)
        runs = self._population.runs
        kernels.read_streams(self._streams, runs, places, counts, key, self._stack, rows)
        return rows

    def _seeded(self, rows: np.ndarray, index: int) -> Draws:
        seeds = np.empty(len(rows), np.uint64)
        kernels.fill_hashes(self._key("seeds", index), seeds)
        return Draws(rows, seeds)
