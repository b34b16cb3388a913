"""The samples that a plan draws from, by class."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Protocol

import numpy as np

from shardify._core.errors import InputError, note
from shardify._core.lazy import cached_property
from shardify._sampling.arithmetic import edges_of, scale
from shardify._sampling.kernels import key_of, shuffle, uniform
from shardify._schema.classes import UNKNOWN


class Naming(Protocol):
    """Other ways to name classes. Both give class codes."""

    def aliases(self) -> Mapping[str, tuple[int, ...]]: ...

    def subtree(self, term: str) -> tuple[int, ...]: ...


@dataclass(frozen=True, eq=False)
class Population:
    """Runs of rows, each of one class and in random order, so that any slice is a fair sample.

    A row is a position, or with a `table` the place of one in it. Arrays "by class" here and in
    the plan cover only the classes that have samples, `codes`, with the unlabelled as one more:
    so a class that a later append adds changes nothing.
    """

    classes: Sequence[Hashable]
    codes: np.ndarray
    first_runs: np.ndarray
    """Each class's first run, and then the number of runs."""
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
        """From runs of positions that are stored shuffled. Class -1 is the unlabelled."""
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
        """From a class code for each of `positions`, which default to 0, 1, 2 and so on.

        `run_starts` says where the runs that are stored shuffled begin, and lets reads stay long.
        Without it nothing is assumed of the positions' order, and each class is shuffled here.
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
        begins = np.ones(len(labels), bool)
        begins[1:] = labels[1:] != labels[:-1]
        if run_starts is not None:
            begins[1:] |= np.diff(np.searchsorted(np.sort(run_starts), table, side="right")) != 0
        starts = np.flatnonzero(begins)
        counts = np.diff(starts, append=len(labels))
        return replace(
            cls.from_runs(classes, labels[starts], starts, counts, naming=naming), table=table
        )

    def __len__(self) -> int:
        return int(self.runs[-1, 1])

    @cached_property
    def runs(self) -> np.ndarray:
        """For each run, its first row and the samples before it; and a last line with the total."""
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

    def positions(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.table is None else self.table[rows]

    def runs_of(self, rows: np.ndarray) -> np.ndarray:
        """The run that holds each row. A class's runs have consecutive numbers."""
        order, starts, _ = self._in_row_order
        return order[np.searchsorted(starts, rows, side="right") - 1]

    def ascending(self, places: np.ndarray) -> np.ndarray:
        """The positions at these places among all of them, sorted."""
        return self._ascending_rows(places) if self.table is None else self._sorted_table[places]

    def subset(self, amount: float, seed: int = 0) -> "Population":
        """Keep a fraction (below 1) or a count of each class, and never none of one."""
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
            if short := np.count_nonzero(self.sizes < amount):
                note(f"{short:,} classes have fewer than {int(amount):,} samples, and keep all.")
        owner = np.repeat(np.arange(len(self.codes)), np.diff(self.first_runs))
        before = self.runs[:-1, 1] - self.runs[self.first_runs[owner], 1]
        offsets = uniform(key_of("subset", seed), self.codes + 1, self.sizes)[owner]

        def kept_before(samples: np.ndarray) -> np.ndarray:
            floors, left = scale(samples, kept[owner], self.sizes[owner])
            return floors + (left + offsets >= self.sizes[owner])

        counts = kept_before(before + self.run_counts) - kept_before(before)
        skipped = uniform(key_of("subset start", seed), self.run_starts, self.run_counts)
        unwrapped = np.minimum(counts, self.run_counts - skipped)
        chosen = Population.from_runs(
            self.classes,
            np.tile(self.codes[owner], 2),
            np.concatenate([self.run_starts + skipped, self.run_starts]),
            np.concatenate([unwrapped, counts - unwrapped]),
        )
        return replace(chosen, table=self.table, naming=self.naming)

    @cached_property
    def _in_row_order(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        order = np.argsort(self.run_starts)
        return order, self.run_starts[order], edges_of(self.run_counts[order])

    @cached_property
    def _sorted_table(self) -> np.ndarray:
        return np.sort(self.positions(self._ascending_rows(np.arange(len(self)))))

    def _ascending_rows(self, places: np.ndarray) -> np.ndarray:
        _, starts, edges = self._in_row_order
        runs = np.searchsorted(edges, places, side="right") - 1
        return starts[runs] + places - edges[runs]
