"""The order for `Sets`. Another order draws sets, and this one chooses their samples and controls.

The other order treats a set as it would a sample, which gives the exact ratios and the mixing. To
turn its draws into positions (docs/plan.md has an example):

1. Lay a group's samples in a ring, and cut the ring into sets from the group's *cursor*.
2. An epoch draws every set of the group equally often, and then some *extra* sets once more. Those
   are the sets next to the cursor, which then moves past them. That keeps coverage even.
3. Rotate the samples of the extra sets among themselves, and those of the other sets likewise, by
   amounts that change with the epoch. That moves the cuts, so the sets change.
4. Give each set consecutive controls. The sets of one window take theirs from one part of each
   match's ring, so that a control is read once and used several times.

Saved states depend on every detail, including the texts from which the hash keys are made.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardify._sampling.kernels import find_entries, hashes, key_of, uniform
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation
from shardify._sampling.orders.base import Draws, EpochOrder, Order, SetLayout, Window
from shardify._sampling.orders.shuffled import ShuffledOrder
from shardify._sampling.policies import Schedule
from shardify._sampling.population import Population
from shardify._sampling.set_population import SetPopulation

_USES_OF_A_CONTROL = 4
"""About how many sets of a window share a control, where a match has that many sets in it."""

_WINDOW_BITS = np.uint64(2**32 - 1)
"""The bits of a draw's seed that hold its window's number, which the closing steps still need."""


class SetsOrder(Order):
    """Wraps the order that draws the sets, and tracks each group's cursor from epoch to epoch."""

    population: SetPopulation

    def __init__(self, population: SetPopulation, sampling: SamplingOptions, inner: Order) -> None:
        super().__init__(population, sampling)
        self.inner = inner
        ratios = sampling.ratios
        self._schedule = ratios if isinstance(ratios, Schedule) else Schedule([ratios])
        # The world size, epoch and result of the last call to `_extra_sets_before`.
        self._last_extras = (0, 0, np.zeros(len(population.codes), np.int64))

    @property
    def window(self) -> int:
        return self.inner.window

    @property
    def stage_starts(self) -> list[int]:
        return self.inner.stage_starts

    def allocation(self, epoch: int) -> Allocation:
        return self.inner.allocation(epoch)

    def review(self, allocation: Allocation) -> dict[str, str]:
        return self.inner.review(allocation)

    def identity(self) -> dict[str, Any]:
        options = {name: getattr(self.sampling, name) for name in self.inner.identity()}
        return {"sets": dict(self.population.options), **options}

    def history(self, epoch: int, world_size: int) -> str:
        extras = self._extra_sets_before(epoch, world_size).astype("<i8").tobytes()
        digest = hashlib.sha256(self.inner.history(epoch, world_size).encode() + extras)
        return digest.hexdigest()[:16]

    def epoch(self, epoch: int, world_size: int) -> EpochOrder:
        sets, seed, inner = self.population, self.sampling.seed, self.inner.epoch(epoch, world_size)
        if not isinstance(self.inner, ShuffledOrder):
            return SetsEpoch(self, inner, _Cuts(sets), _ControlChoice(sets))

        allocation, size, samples = self.allocation(epoch), sets.set_size, sets.samples.sizes
        cuts = _Cuts(sets)
        cuts.origins = uniform(key_of("set origin", seed), sets.counters, samples)
        cuts.cursors = self._extra_sets_before(epoch, world_size) * size
        cuts.first_sets = self.inner.stream_starts(epoch, world_size)
        cuts.extra_sets = np.add(*allocation.draws(epoch, world_size)) % sets.sizes
        # The cuts move by the golden section of a set, and so take long to come back. Going round
        # the ring moves them too, by the short set's size, and the two moves must not cancel.
        step = round(size * 0.381966)
        steps = step + ((cuts.rings % size == step) & (step + 1 < size))
        if self._draws_each_set_once():
            # Under short="drop", move the ring over the samples that the last epoch dropped. At
            # other ratios that would make coverage uneven.
            cuts.origins += epoch * cuts.rings
            steps += samples - cuts.rings
        cuts.rotations = np.where(cuts.extra_sets > 0, epoch * steps % size, epoch * steps)

        choice = _ControlChoice(sets)
        if sets.controls is not None:
            batches = -(-allocation.size(world_size) // self.sampling.batch_size)
            needed = min(self.window, batches) * self.sampling.batch_size * size
            choice.share(allocation.shares, needed, epoch * -(-batches // self.window), seed)
        return SetsEpoch(self, inner, cuts, choice)

    def _draws_each_set_once(self) -> bool:
        """Return whether every epoch, whatever its number, draws each set exactly once."""
        if isinstance(self.sampling.ratios, Schedule) or self.allocation(0).sampling.whole_steps:
            return False
        allocation = self.allocation(0)
        return np.allclose(allocation.shares * allocation.asked, self.population.sizes, 1e-14, 0)

    def _extra_sets_before(self, epoch: int, world_size: int) -> np.ndarray:
        """Return each group's extra sets in all earlier epochs, carrying on from the last call."""
        known_world_size, known_epoch, totals = self._last_extras
        if known_world_size != world_size or known_epoch > epoch:
            known_epoch, totals = 0, np.zeros_like(totals)
        for first, stop in self._schedule.spans(known_epoch, epoch):
            allocation = self.allocation(first)
            totals = totals + allocation.leftovers(first, stop, world_size, self.population.sizes)
        self._last_extras = world_size, epoch, totals
        return totals


class _Cuts:
    """Steps 1 to 3, for one epoch. The arrays are by group, and all 0 for the stored order.

    Attributes:
        rings: How many samples are in the ring: all, or under `short="drop"` those of whole sets.
        origins: The sample at which the ring begins.
        cursors: The place in the ring at which this epoch's first set begins.
        first_sets: The entry, counted in its group, that stands for that first set.
        extra_sets: How many sets, from the first on, are drawn once more than the others.
        rotations: By how many samples step 3 rotates.
    """

    def __init__(self, sets: SetPopulation) -> None:
        self._sets, self.rings = sets, np.minimum(sets.samples.sizes, sets.sizes * sets.set_size)
        zeros = np.zeros(len(sets.codes), np.int64)
        self.origins = self.cursors = self.first_sets = self.extra_sets = self.rotations = zeros

    def samples(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each set's group, its samples' numbers in the group, and which are not fillers."""
        sets, size = self._sets, self._sets.set_size
        groups = sets.runs_of(entries)
        own = groups[:, None]
        numbers = (entries[:, None] - sets.run_starts[own] - self.first_sets[own]) % sets.sizes[own]
        rings, places = self.rings[own], numbers * size + np.arange(size)
        valid = places < rings
        # Fillers go on round the ring. Those that will be blanked repeat the set's first sample.
        places = np.where(valid, places, places[:, :1]) if sets.short == "pad" else places % rings
        extra = self.extra_sets[own] * size
        starts = np.where(places < extra, 0, extra)
        lengths = np.where(places < extra, extra, rings - extra)
        places = starts + (places - starts + self.rotations[own]) % lengths
        samples = self.origins[own] + (self.cursors[own] + places) % rings
        return groups, samples % sets.samples.sizes[own], valid


class _ControlChoice:
    """Step 4, for one epoch. Until `share` is called, a set's controls may start anywhere."""

    def __init__(self, sets: SetPopulation) -> None:
        self._sets = sets
        self._sizes = np.zeros(0, np.int64) if sets.controls is None else sets.controls.sizes
        # By match: a set's controls start within `spans` of `origins + window * spans`.
        self._spans, self._origins = self._sizes, np.zeros_like(self._sizes)

    def share(self, shares: np.ndarray, needed: int, windows_before: int, seed: int) -> None:
        """Narrow the choice in each window, which needs about `needed` controls.

        Windows take consecutive spans, from a random origin. So each control is equally likely,
        and in the long run all are used about equally often.
        """
        sets, sizes = self._sets, self._sizes
        uses = np.bincount(sets.run_matches, sets.run_shares(shares), len(sizes)) * needed
        # Only float32, because the last bit of a share may differ between processors.
        spans = np.rint(uses.astype(np.float32) / _USES_OF_A_CONTROL).astype(np.int64)
        self._spans = np.minimum(np.maximum(spans, sets.set_size), sizes)
        origins = uniform(key_of("control origin", seed), np.arange(len(sizes)), sizes)
        self._origins = origins + windows_before % sizes * self._spans

    def controls(self, matches: np.ndarray, keys: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """Return each sample's control, as its number in its match. `keys` are by set."""
        sizes, spans = self._sizes[matches], self._spans[matches]
        starts = self._origins[matches] + windows[:, None] % sizes * spans
        starts += uniform(keys[:, None], matches, spans)
        return (starts + _earlier_equals(matches)) % sizes


class SetsEpoch(EpochOrder):
    """Its entries are those of the `inner` epoch, which stand for sets."""

    def __init__(
        self, order: SetsOrder, inner: EpochOrder, cuts: _Cuts, choice: _ControlChoice
    ) -> None:
        self._sets, self._inner, self._cuts, self._choice = order.population, inner, cuts, choice
        self._batch_size, self._window = order.sampling.batch_size, order.window
        self._is_shuffled = order.sampling.shuffle

    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        for draws in self._inner.batches(first, stop):
            batches = first + np.arange(len(draws.entries)) // self._batch_size
            yield self._in_windows(draws, batches // self._window)
            first += len(draws.entries) // self._batch_size

    def remainder(self) -> Draws:
        return self._in_windows(self._inner.remainder(), np.zeros(1, np.int64))

    def split(self, pool: Draws, count: int, wanted: range) -> list[Draws]:
        return self._inner.split(pool, count, wanted)

    def window(self, draws: Draws, offsets: np.ndarray) -> Window:
        sets, size = self._sets, self._sets.set_size
        keys = hashes(draws.seeds, draws.entries)  # type: ignore[arg-type]
        groups, samples, valid = self._cuts.samples(draws.entries)
        positions, runs = _look_up(sets.samples, groups[:, None], samples)
        seeds = hashes(keys[:, None], -1 - np.arange(sets.samples_per_draw)).reshape(-1, size)
        # `rows` says which row of `size` positions comes where.
        rows = which = np.arange(len(groups))
        if sets.controls is not None:
            matches, windows = sets.run_matches[runs], (draws.seeds & _WINDOW_BITS).view(np.int64)
            controls = self._choice.controls(matches, keys, windows)
            positions = np.hstack([positions, _look_up(sets.controls, matches, controls)[0]])
            # Rows now alternate between a set and its controls. Put each batch's sets first.
            batches = np.repeat(np.arange(len(offsets) - 1), 2 * np.diff(offsets))
            rows = np.lexsort((np.arange(len(batches)) % 2, batches))
            which = rows // 2
        layout = SetLayout(np.repeat(sets.codes[groups[which]], size), valid[which].ravel())
        positions, offsets = positions.reshape(-1, size), offsets * sets.samples_per_draw
        return Window(positions[rows].ravel(), offsets, seeds[rows].ravel(), layout)

    def _in_windows(self, draws: Draws, windows: np.ndarray) -> Draws:
        """Note each draw's window in its seed. Unshuffled sets do not depend on their windows."""
        numbers = windows.astype(np.uint64) * np.uint64(self._is_shuffled)
        return Draws(draws.entries, draws.seeds & ~_WINDOW_BITS | numbers)


def _look_up(
    population: Population, classes: np.ndarray, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and the run of the sample with each number in its class."""
    entries, runs = np.empty(numbers.size, np.int64), np.empty(numbers.size, np.int64)
    classes = np.broadcast_to(classes, numbers.shape).flatten()
    find_entries(population.runs, population.first_runs, classes, numbers.ravel(), entries, runs)
    positions = population.positions(entries).astype(np.int64, copy=False)
    return positions.reshape(numbers.shape), runs.reshape(numbers.shape)


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """Return, for each item of a matrix, how many earlier items of its row are equal to it."""
    places = np.arange(values.shape[1])
    if (values == values[:, :1]).all():
        return places
    order = np.argsort(values, axis=1, kind="stable")
    is_first = np.diff(np.take_along_axis(values, order, 1), axis=1, prepend=-1) != 0
    counts = np.empty_like(values)
    np.put_along_axis(counts, order, places - np.maximum.accumulate(is_first * places, axis=1), 1)
    return counts
