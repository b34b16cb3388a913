"""The shuffled order: batches at exact ratios, any window of which can be made directly.

The steps are numbered as in docs/plan.md, which follows them through an example:

1. Give each class a whole number of the epoch's draws (`ShuffledOrder`, and allocation.py).
2. Write those draws, class after class, into a grid that has one column for each batch.
3. Visit the columns with a large stride, so that each class is spread evenly over the epoch
   (columns.py).
4. For a window, count each class's slots in its columns, and take that many samples from the
   class's *stream*: its samples in a cycle, which carries on from epoch to epoch.
5. Distribute those samples evenly over the window's batches, and shuffle each batch.

strata.py changes steps 2 and 5 where groups of classes, such as shard sets, have quotas too.

Saved states depend on every detail, including the texts from which the hash keys are made.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardify._core.errors import note
from shardify._core.units import counted
from shardify._sampling import kernels
from shardify._sampling.arithmetic import edges_of, whole_weights
from shardify._sampling.kernels import hashes, key_of, uniform
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation, checked_size, size_by_rule
from shardify._sampling.orders.base import Draws, EpochOrder, Order, Window
from shardify._sampling.orders.columns import (
    BandedColumns,
    ColumnOrder,
    Span,
    StridedColumns,
    band_width,
)
from shardify._sampling.orders.repeats import RepeatLimit
from shardify._sampling.orders.shares import allocate_shares
from shardify._sampling.orders.strata import distribute_strata, grouped
from shardify._sampling.policies import MaxRepeats, MaxSamples, Ratios, Schedule
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress, steps_of
from shardify._sampling.weights import weigh

_MAX_BLOCK = 512
_MIN_BLOCKS_PER_SPAN = 32
_MIN_READS_PER_BLOCK = 32
"""With `block_size`, a stream's blocks are this much longer, so that they seldom cut a read."""
_REMAINDER = -1
"""The remainder's number in hash keys, where a span of batches has its own."""


class ShuffledOrder(Order):
    """Turns the ratios into each epoch's allocation, and tracks where each class's stream is."""

    identity_options = (
        *Order.identity_options,
        *("classes_per_batch", "epoch_size", "epoch_fraction", "shuffle_buffer"),
    )
    slot_size = 1
    """How many samples of one class fill a slot of the grid."""
    min_classes = 1
    """How many distinct classes a batch must have."""

    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        super().__init__(population, sampling)
        ratios = sampling.ratios
        self._schedule = ratios if isinstance(ratios, Schedule) else Schedule([ratios])
        self._last_allocation: tuple[Ratios, Allocation] | None = None
        # The world size, epoch and result of the last call to `_draws_before`.
        self._last_totals = (0, 0, np.zeros(len(population.codes), np.int64))

    @property
    def span(self) -> int:
        """How many batches steps 4 and 5 make at a time. It is a whole number of windows."""
        return self.window

    @property
    def stage_starts(self) -> list[int]:
        return self._schedule.known_starts()

    def allocation(self, epoch: int) -> Allocation:
        ratios, last = self._schedule.at(epoch), self._last_allocation
        if last is None or (last[0] is not ratios and last[0] != ratios):
            last = self._last_allocation = ratios, self._allocate(ratios)
        return last[1]

    def epoch(self, epoch: int, world_size: int) -> EpochOrder:
        starts = self.stream_starts(epoch, world_size)
        full, remainder = self.allocation(epoch).draws(epoch, world_size)
        columns = self._column_order(epoch, world_size, full)
        return ShuffledEpoch(self, epoch, full, remainder, starts, columns)

    def identity(self) -> dict[str, Any]:
        block_size = self.sampling.block_size
        return super().identity() | ({"block_size": block_size} if block_size else {})

    def stream_starts(self, epoch: int, world_size: int) -> np.ndarray:
        """Return the sample of each class at which its stream stands when the epoch begins."""
        population = self.population
        key = key_of("origin", self.sampling.seed)
        origins = uniform(key, population.counters, population.sizes)
        return (origins + self._draws_before(epoch, world_size)) % population.sizes

    def history(self, epoch: int, world_size: int) -> str:
        places = self._draws_before(epoch, world_size) % self.population.sizes
        return hashlib.sha256(places.astype("<i8").tobytes()).hexdigest()[:16]

    def review(self, allocation: Allocation) -> dict[str, str]:
        if allocation.shortened_by:
            size = counted(allocation.asked, self.sampling.unit)
            note(f"MaxRepeats allows an epoch of only {size}.")
        return {}

    def _column_order(self, epoch: int, world_size: int, full: np.ndarray) -> ColumnOrder:
        """Step 3, for an epoch in whose full batches each class has `full` draws."""
        sampling, draws = self.sampling, int(full.sum())
        columns = draws // sampling.batch_size
        first = int(key_of("first hand", sampling.seed, epoch)) % max(columns, 1)
        if not sampling.block_size:
            return StridedColumns(columns, first, self.span)
        block = -(-sampling.block_size // self.slot_size)
        width = band_width(block, draws // self.slot_size, int(np.count_nonzero(full)))
        size = self.allocation(epoch).size(world_size)
        steps = steps_of(size, sampling, Progress(epoch), world_size).full
        return BandedColumns(columns, first, self.window, width, world_size, steps)

    def _allocate(self, ratios: Ratios) -> Allocation:
        """Step 1: turn the ratios into integer weights and an epoch size."""
        sampling = self.sampling
        if self.population.sets:
            return allocate_shares(self.population, ratios, sampling)
        unlimited = ratios.ratios if isinstance(ratios, MaxRepeats) else ratios
        real_weights = weigh(unlimited, self.population)
        weights, held_back = self._integer_weights(real_weights)
        if isinstance(sampling.epoch_size, str):
            size = self._size_by_rule(weights)
        else:
            shrinks = isinstance(unlimited, MaxSamples)
            default = round(real_weights.sum()) if shrinks else len(self.population)
            size = sampling.epoch_size or max(round(default * (sampling.epoch_fraction or 1)), 1)
        allocation = Allocation(sampling, weights, size, self.slot_size, held_back)
        if isinstance(ratios, MaxRepeats) and sampling.epoch_size != "undersample":
            return self._limit_repeats(allocation, ratios.repeats)
        checked_size(size, sampling)
        return allocation

    def _integer_weights(self, weights: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the weights as integers, and how many classes had to get less than their share."""
        return whole_weights(weights), 0

    def _size_by_rule(self, weights: np.ndarray) -> int:
        """Return the epoch size that "oversample" or "undersample" stands for."""
        return size_by_rule(self.population.sizes, weights, self.sampling)

    def _limit_repeats(self, allocation: Allocation, repeats: int) -> Allocation:
        """Change an allocation so that no sample is drawn more than `repeats` times an epoch."""
        sampling, sizes, weights = self.sampling, self.population.sizes, allocation.weights
        limit = RepeatLimit(repeats, sizes, weights, sampling, self.slot_size, self.min_classes)
        if sampling.fixed_rounding:
            draws, size = limit.fixed_draws(allocation.asked)
            return replace(allocation, weights=self._integer_weights(draws)[0], asked=size)
        size = checked_size(limit.epoch_size(allocation.asked), sampling)
        cut = 0 if sampling.epoch_size else allocation.asked - size
        weights = limit.weights_for(size)
        return replace(allocation, weights=weights, asked=size, limit=limit, shortened_by=cut)

    def _draws_before(self, epoch: int, world_size: int) -> np.ndarray:
        """Return each class's draws in all earlier epochs, carrying on from the last call."""
        known_world_size, known_epoch, totals = self._last_totals
        if known_world_size != world_size or known_epoch > epoch:
            known_epoch, totals = 0, np.zeros_like(totals)
        for first, stop in self._schedule.spans(known_epoch, epoch):
            totals = totals + self.allocation(first).totals(first, stop, world_size)
        self._last_totals = world_size, epoch, totals
        return totals


class ShuffledEpoch(EpochOrder):
    """One epoch of a `ShuffledOrder`. Its entries are those of the population.

    It is given each class's draws in the `full` batches and in the `remainder`, the sample at
    which its stream `starts`, and step 3's order of the columns.
    """

    def __init__(
        self,
        order: ShuffledOrder,
        epoch: int,
        full: np.ndarray,
        remainder: np.ndarray,
        starts: np.ndarray,
        column_order: ColumnOrder,
    ) -> None:
        self._population, self._sampling, self._epoch = order.population, order.sampling, epoch
        self._slot_size, self._window, self._span = order.slot_size, order.window, order.span

        # Step 2. The classes, in a random order, take consecutive slots of the grid. Slot i lies
        # in column i % columns, so each column has the floor or the ceiling of every quota.
        classes = np.argsort(hashes(self._key("classes"), order.population.counters), kind="stable")
        classes = grouped(classes, order.population.strata, self._key("strata"))
        classes = classes[(full + remainder)[classes] > 0]
        self._strata = [level[classes] for level in order.population.strata]
        self._full, self._remainder = full[classes], remainder[classes]
        self._slot_edges = edges_of(self._full // self._slot_size)
        self._columns = int(full.sum()) // order.sampling.batch_size
        self._column_order = column_order

        self._streams = self._make_streams(classes, starts[classes])
        self._stack = np.empty((64, 4), np.int64)
        # The span that was made last, its draws, and each stream's place after it.
        self._made = Span(-1, 0, 0)
        self._draws = Draws(np.empty(0, np.int64), np.empty(0, np.uint64))
        self._places = np.zeros(len(classes), np.int64)

    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        size = self._sampling.batch_size
        while first < stop:
            span = self._column_order.span_of(first)
            skip = first - span.first
            count = min(self._window - skip % self._window, min(stop, span.stop) - first)
            if span != self._made:
                self._make_span(span)
            yield self._draws.take(slice(skip * size, (skip + count) * size))
            first += count

    def remainder(self) -> Draws:
        entries = self._read_streams(self._full.copy(), self._remainder, _REMAINDER)
        return self._with_seeds(entries, _REMAINDER)

    def split(self, pool: Draws, count: int, wanted: range) -> list[Draws]:
        # Giving out the draws in turn, sorted by class and entry, keeps the ratios in each batch
        # and puts the repeats of a sample into different batches.
        runs = self._population.runs_of(pool.entries)
        by_class = np.lexsort((pool.entries, runs))
        if self._sampling.block_size:
            by_class = by_class[_consecutive_turns(pool.entries[by_class], runs[by_class], count)]
        batches = [pool.take(by_class[batch::count]) for batch in wanted]
        key = self._key("closing")
        return [one.take(np.argsort(hashes(key, one.seeds), kind="stable")) for one in batches]

    def window(self, draws: Draws, offsets: np.ndarray) -> Window:
        return Window(self._population.positions(draws.entries), offsets, draws.seeds)

    def _key(self, purpose: str, *numbers: int) -> np.uint64:
        """Return this epoch's hash key for a purpose, which is any text that never changes."""
        return key_of(purpose, self._sampling.seed, self._epoch, *numbers)

    def _make_streams(self, classes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the table of these classes' streams. kernels.py describes its columns."""
        population, sampling = self._population, self._sampling
        sizes, counters = population.sizes[classes], population.counters[classes]
        # A block is what the class gives to one span, so that reads are long. It is also limited
        # to a small part of the span, so that a sample meets others than its stored neighbours.
        span = min(self._span, self._columns)
        longest = min(span * sampling.batch_size // _MIN_BLOCKS_PER_SPAN, _MAX_BLOCK)
        blocks = np.minimum(self._full * (span / max(self._columns, 1)), longest)
        blocks = np.maximum(blocks, (sampling.block_size or 0) * _MIN_READS_PER_BLOCK)
        streams = np.empty((len(classes), 7), np.int64)
        streams[:, kernels.SIZE] = sizes
        streams[:, kernels.START] = starts
        streams[:, kernels.PARTIAL] = (self._full + self._remainder) % sizes
        streams[:, kernels.BLOCK] = np.maximum(blocks, 1)
        streams[:, kernels.KEY] = hashes(self._key("streams"), counters).view(np.int64)
        streams[:, kernels.FIRST_RUN] = population.first_runs[classes]
        streams[:, kernels.STOP_RUN] = population.first_runs[classes + 1]
        return streams

    def _make_span(self, span: Span) -> None:
        size, slot_size, columns = self._sampling.batch_size, self._slot_size, self._columns

        # Step 4. After a jump, find each stream's place: the class's slots in the columns of all
        # earlier batches.
        if span.first != self._made.stop:
            self._places = self._column_order.slots_before(span.first, self._slot_edges) * slot_size
        # Count each class's slots in this span's columns, and take that many from its stream.
        visited = np.sort(self._column_order.columns_of(np.arange(span.first, span.stop)))
        counts = np.zeros(len(self._streams), np.int64)
        kernels.count_slots(self._slot_edges, visited, columns, size // slot_size, counts)
        counts *= slot_size
        entries = self._read_streams(self._places, counts, span.number)

        # Step 5. Distribute them anew. Kept in their columns, the same classes would always meet.
        out = self._distribute(entries, counts, len(visited), self._key("deal", span.number))
        self._made, self._draws = span, self._with_seeds(out, span.number)

    def _distribute(
        self, entries: np.ndarray, counts: np.ndarray, batches: int, key: np.uint64
    ) -> np.ndarray:
        """Spread `counts[c]` entries of each class over the batches. Return them end to end."""
        if self._strata:
            return distribute_strata(entries, counts, self._strata, batches, key)
        edges, out = edges_of(counts.compress(counts > 0)), np.empty_like(entries)
        classes, rows = np.arange(len(edges) - 1), np.arange(batches)
        starts = rows * self._sampling.batch_size
        kernels.distribute(entries, edges, classes, self._slot_size, key, rows, starts, out)
        return out

    def _read_streams(self, places: np.ndarray, counts: np.ndarray, span: int) -> np.ndarray:
        """Return `counts[c]` entries of each class, class after class, and advance `places`."""
        entries, key = np.empty(counts.sum(), np.int64), self._key("rows", span)
        runs = self._population.runs
        kernels.read_streams(self._streams, runs, places, counts, key, self._stack, entries)
        return entries

    def _with_seeds(self, entries: np.ndarray, span: int) -> Draws:
        seeds = np.empty(len(entries), np.uint64)
        kernels.fill_hashes(self._key("seeds", span), seeds)
        return Draws(entries, seeds)


def _consecutive_turns(entries: np.ndarray, runs: np.ndarray, count: int) -> np.ndarray:
    """Reorder sorted draws inside each run, so that `count` batches in turn get consecutive ones.

    A run in which a sample repeats keeps its order, which puts the repeats into different batches.
    """
    places = np.arange(len(entries))
    has_repeats = np.isin(runs, runs[1:][entries[1:] == entries[:-1]])
    order = np.empty_like(places)
    order[np.lexsort((np.where(has_repeats, 0, places % count), runs))] = places
    return order
