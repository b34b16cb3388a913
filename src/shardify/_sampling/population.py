"""The population: the samples that a plan draws from, as runs of each class."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Protocol

import numpy as np

from shardify._core.errors import InputError, note
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sampling.arithmetic import edges_of, scale
from shardify._sampling.kernels import key_of, shuffle, uniform
from shardify._schema.classes import UNKNOWN


class Naming(Protocol):
    """The other names that ratios may use for classes. `Schema` provides them."""

    def aliases(self) -> Mapping[str, tuple[int, ...]]:
        """Return the codes of the classes that each other name, such as an id, stands for."""

    def subtree(self, term: str) -> tuple[int, ...]:
        """Return the codes of the classes at or under a term of the hierarchy."""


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
    """

    classes: Sequence[Hashable]
    codes: np.ndarray
    first_runs: np.ndarray
    run_starts: np.ndarray
    run_counts: np.ndarray
    table: np.ndarray | None = None
    naming: Callable[[], Naming] | None = None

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
        positions: np.ndarray | None = None,
        *,
        run_starts: np.ndarray | None = None,
        naming: Callable[[], Naming] | None = None,
    ) -> "Population":
        """Build a population from a class code for each of `positions` (by default 0, 1, 2...).

        `run_starts` gives the positions at which the stored, shuffled runs begin. With it, the
        stored order is kept, so that reads stay long. Without it, each class is shuffled here.
        """
        # NumPy's stable sort is a radix sort for the narrowest integers.
        labels = np.asarray(labels).astype(np.min_scalar_type(-len(classes) - 1), copy=False)
        if run_starts is None or positions is None:
            order = np.arange(len(labels))
        else:
            order = np.argsort(positions, kind="stable")
        if run_starts is None:
            shuffle(order, np.int64(0), len(order), key_of("labels"))
        order = order[np.argsort(labels[order], kind="stable")]
        labels = labels[order]
        table = order if positions is None else np.asarray(positions, np.int64)[order]
        begins_run = np.ones(len(labels), bool)
        begins_run[1:] = labels[1:] != labels[:-1]
        if run_starts is not None:
            stored_runs = np.searchsorted(np.sort(run_starts), table, side="right")
            begins_run[1:] |= np.diff(stored_runs) != 0
        starts = np.flatnonzero(begins_run)
        counts = np.diff(starts, append=len(labels))
        return replace(
            cls.from_runs(classes, labels[starts], starts, counts, naming=naming), table=table
        )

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
    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in (self.codes, self.first_runs, self.runs, self.table):
            if values is not None:
                digest.update(np.ascontiguousarray(values, "<i8").data)
        return digest.hexdigest()[:16]

    def positions(self, entries: np.ndarray) -> np.ndarray:
        return entries if self.table is None else self.table[entries]

    def runs_of(self, entries: np.ndarray) -> np.ndarray:
        """Return the number of the run that holds each entry. Those numbers ascend by class."""
        order, starts, _ = self._sorted_runs
        return order[np.searchsorted(starts, entries, side="right") - 1]

    def ascending(self, places: np.ndarray) -> np.ndarray:
        """Return `sorted(all positions)[places]`."""
        return self._ascending_entries(places) if self.table is None else self._sorted_table[places]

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
        return np.sort(self.positions(self._ascending_entries(np.arange(len(self)))))

    def _ascending_entries(self, places: np.ndarray) -> np.ndarray:
        _, starts, edges = self._sorted_runs
        runs = np.searchsorted(edges, places, side="right") - 1
        return starts[runs] + places - edges[runs]
