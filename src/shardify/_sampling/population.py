"""The population: the samples that a plan draws from, as runs of each class."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Protocol

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._core.errors import InputError, note
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sampling.arithmetic import edges_of, scale
from shardify._sampling.grouping import group_by_code
from shardify._sampling.kernels import key_of, uniform
from shardify._schema.classes import UNKNOWN


class Naming(Protocol):
    """The other names that ratios may use for classes. `Schema` provides them."""

    def aliases(self) -> Mapping[str, tuple[int, ...]]:
        """Return the codes of the classes that each other name, such as an id, stands for."""

    def subtree(self, term: str) -> tuple[int, ...]:
        """Return the codes of the classes at or under a term of the hierarchy."""


@dataclass(frozen=True, eq=False)
class SetShares:
    """The shard sets of a mix that gives each an exact share of every batch.

    Attributes:
        names: Each set's folder or URL, for messages.
        weights: Integers, by set, in the proportions of the shares.
        of_class: The set of each of the population's classes, ascending.
    """

    names: tuple[str, ...]
    weights: np.ndarray
    of_class: np.ndarray

    def classes_of(self, number: int) -> slice:
        return slice(*self.of_class.searchsorted([number, number + 1]).tolist())


@dataclass(frozen=True, eq=False)
class Population:
    """Runs of entries. A run is of one class and shuffled, so any slice is a random sample.

    An *entry* is a position or, if there is a `table`, an index into that table of positions.

    Arrays "by class", here and in the plan, follow `codes`. They cover only the classes that have
    samples, so a class that a later append adds changes nothing.

    Attributes:
        classes: The name of every class code.
        codes: The sorted codes of the classes that have samples. The unlabelled are class -1.
        first_runs: Each class's first run, and then the number of runs.
        run_starts: Each run's first entry. The runs are sorted by class.
        run_counts: Each run's number of entries.
        naming: Called only if the ratios use other names for classes, as it may read a file.
        sets: With shares, each shard set has classes of its own. `codes` then lists those of one
            set after those of another, so a code may repeat.
        strata: Groups of classes whose quotas are exact too, outermost first. Each array has the
            group of each class, and the classes of a group must follow each other.
    """

    classes: Sequence[Hashable]
    codes: np.ndarray
    first_runs: np.ndarray
    run_starts: np.ndarray
    run_counts: np.ndarray
    table: np.ndarray | None = None
    naming: Callable[[], Naming] | None = None
    sets: SetShares | None = None
    strata: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_runs(
        cls,
        classes: Sequence[Hashable],
        run_classes: np.ndarray,
        run_starts: np.ndarray,
        run_counts: np.ndarray,
        *,
        naming: Callable[[], Naming] | None = None,
    ) -> "Population":
        """Build a population from runs of positions that are stored shuffled."""
        codes, starts, counts = (
            np.asarray(values, np.int64) for values in (run_classes, run_starts, run_counts)
        )
        order = np.lexsort((starts, codes))
        order = order[counts[order] > 0]
        present, firsts = np.unique(codes[order], return_index=True)
        first_runs = np.append(firsts, len(order))
        return cls(classes, present, first_runs, starts[order], counts[order], None, naming)

    @classmethod
    def from_labels(
        cls,
        classes: Sequence[Hashable],
        labels: np.ndarray,
        *,
        chosen: np.ndarray | None = None,
        run_starts: np.ndarray | None = None,
        naming: Callable[[], Naming] | None = None,
    ) -> "Population":
        """Build a population from a class code for each position, of which some are `chosen`.

        `run_starts` gives the positions at which the stored, shuffled runs begin. With it, the
        stored order is kept, so that reads stay long. Without it, each class is shuffled here.
        """
        key = key_of("labels") if run_starts is None else None
        table, class_edges = group_by_code(labels, chosen, key)
        begins = [class_edges]
        if run_starts is not None:
            stored_starts = np.sort(run_starts)
            for block in row_blocks(len(table)):
                stored_runs = stored_starts.searchsorted(
                    table[block.start : block.stop + 1], "right"
                )
                begins.append(block.start + 1 + np.flatnonzero(np.diff(stored_runs)))
        edges = np.unique(np.concatenate(begins))
        codes = np.flatnonzero(np.diff(class_edges)) + UNKNOWN
        first_runs = edges.searchsorted(np.unique(class_edges))
        return cls(classes, codes, first_runs, edges[:-1], np.diff(edges), table, naming)

    def __len__(self) -> int:
        return int(self.runs[-1, 1])

    @cached_property
    def runs(self) -> np.ndarray:
        """A row (first entry, samples in earlier runs) for each run, and then (0, all samples)."""
        return np.column_stack([np.append(self.run_starts, 0), edges_of(self.run_counts)])

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.runs[self.first_runs, 1])

    @cached_property
    def labelled(self) -> np.ndarray:
        return self.codes != UNKNOWN

    @cached_property
    def counters(self) -> np.ndarray:
        """A number for each class, from which its random choices are hashed."""
        return self.codes + 1 + (self.sets.of_class << 32 if self.sets else 0)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in (self.codes, self.first_runs, self.runs, self.table):
            if values is not None:
                for block in row_blocks(len(values)):
                    digest.update(np.ascontiguousarray(values[block], "<i8").data)
        return digest.hexdigest()[:16]

    def positions(self, entries: np.ndarray) -> np.ndarray:
        return entries if self.table is None else self.table[entries].astype(np.int64)

    def runs_of(self, entries: np.ndarray) -> np.ndarray:
        """Return the number of the run that holds each entry. Those numbers ascend by class."""
        order, starts, _ = self._sorted_runs
        return order[np.searchsorted(starts, entries, side="right") - 1]

    def ascending(self, places: np.ndarray) -> np.ndarray:
        """Return `sorted(all positions)[places]`."""
        if self.table is None:
            return self._ascending_entries(places)
        return self._sorted_table[places].astype(np.int64)

    def position_blocks(self) -> Iterator[np.ndarray]:
        """Yield every position once, a block at a time."""
        for block in row_blocks(len(self)):
            yield self.positions(self._ascending_entries(np.arange(block.start, block.stop)))

    def all_positions(self) -> np.ndarray:
        """Return every position that a plan may ask for, in ascending order."""
        return self.ascending(np.arange(len(self)))

    @property
    def sample_count(self) -> int:
        """At most how many positions that is."""
        return len(self)

    @property
    def samples_per_draw(self) -> int:
        """How many samples one draw puts into a batch."""
        return 1

    def subset(self, amount: float, seed: int = 0) -> "Population":
        """Return a random fraction (below 1) or count of each class, with at least one sample."""
        valid = isinstance(amount, Real) and not isinstance(amount, bool) and amount > 0
        if not valid or (amount >= 1 and not float(amount).is_integer()):
            raise InputError(
                f"A subset of each class is a fraction below 1 or a whole count, not {amount!r}."
            )
        if amount == 1 and not isinstance(amount, Integral):
            raise InputError(
                "A subset of 1.0 could mean all of each class, or one sample of it. For all, pass "
                "subset=None. For one, pass subset=1."
            )
        if amount < 1:
            kept = np.maximum(np.rint(self.sizes * float(amount)).astype(np.int64), 1)
        else:
            kept = np.minimum(self.sizes, min(int(amount), len(self)))
            if short := int(np.count_nonzero(self.sizes < amount)):
                note(
                    f"The subset keeps all of the {counted(short, 'class')} with fewer than "
                    f"{int(amount):,} samples."
                )
        # Divide what a class keeps among its runs, in proportion to their sizes.
        run_class = np.repeat(np.arange(len(self.codes)), np.diff(self.first_runs))
        before = self.runs[:-1, 1] - self.runs[self.first_runs[run_class], 1]
        offsets = uniform(key_of("subset", seed), self.codes + 1, self.sizes)[run_class]

        def kept_before(samples: np.ndarray) -> np.ndarray:
            floors, left = scale(samples, kept[run_class], self.sizes[run_class])
            return floors + (left + offsets >= self.sizes[run_class])

        counts = kept_before(before + self.run_counts) - kept_before(before)
        # Of each run, keep one range from a random start. If it wraps around, it makes two runs.
        skipped = uniform(key_of("subset start", seed), self.run_starts, self.run_counts)
        to_end = np.minimum(counts, self.run_counts - skipped)
        chosen = Population.from_runs(
            self.classes,
            np.tile(self.codes[run_class], 2),
            np.concatenate([self.run_starts + skipped, self.run_starts]),
            np.concatenate([to_end, counts - to_end]),
        )
        return replace(chosen, table=self.table, naming=self.naming)

    @cached_property
    def _sorted_runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The runs' numbers sorted by first entry, those entries, and the samples before each."""
        order = np.argsort(self.run_starts)
        return order, self.run_starts[order], edges_of(self.run_counts[order])

    @cached_property
    def _sorted_table(self) -> np.ndarray:
        assert self.table is not None
        table = np.empty(len(self), self.table.dtype)
        for block, positions in zip(row_blocks(len(self)), self.position_blocks(), strict=True):
            table[block] = positions
        table.sort()
        return table

    def _ascending_entries(self, places: np.ndarray) -> np.ndarray:
        _, starts, edges = self._sorted_runs
        runs = np.searchsorted(edges, places, side="right") - 1
        return starts[runs] + places - edges[runs]
