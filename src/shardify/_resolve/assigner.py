"""Filters, classes and splits, applied in their one order."""

import warnings
from dataclasses import dataclass, field

import numpy as np

from shardify._core.errors import ShardifyWarning
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.filters import KeptRows
from shardify._resolve.labels.classes import (
    Labels,
    RollUp,
    in_order,
    report_lookalikes,
    report_unseen,
)
from shardify._resolve.options import FilterOptions
from shardify._resolve.outcome import Assignment, Existing, Measures
from shardify._resolve.random_keys import draw
from shardify._resolve.splits.groups import split_codes
from shardify._resolve.splits.leaks import report_splits
from shardify._resolve.splits.splitter import Splitter, tally
from shardify._schema.classes import SPLITS, ClassName


@dataclass(frozen=True)
class Known:
    """The classes that an appended-to shard set or a `--like` schema already has.

    Attributes:
        frozen: No class may be added.
        counts: The `tally` of the samples already stored.
    """

    classes: tuple[ClassName, ...] = ()
    frozen: bool = False
    counts: np.ndarray = field(default_factory=lambda: np.zeros((1, len(SPLITS)), np.int64))

    @classmethod
    def of(cls, classes: tuple[ClassName, ...], frozen: bool, existing: Existing | None) -> "Known":
        if existing is None:
            return cls(classes, frozen, np.zeros((len(classes) + 1, len(SPLITS)), np.int64))
        strata = existing.obs["_label"].to_numpy(np.int32) + 1
        return cls(classes, frozen, tally(strata, split_codes(existing.obs), len(classes) + 1))

    def sizes(self) -> dict[ClassName, int]:
        return dict(zip(self.classes, self.counts[1:].sum(axis=1).tolist(), strict=True))


@dataclass(frozen=True)
class Assigner:
    """All that obs has decided, from which an assignment follows with or without the matrix.

    Attributes:
        labels: Of every input row, renamed but not yet rolled up.
        where: Whether each input row satisfies `--where`, if that was given.
    """

    label: tuple[str, ...]
    labels: Labels
    known: Known
    roll_up: RollUp | None
    where: np.ndarray | None
    filters: FilterOptions
    splitter: Splitter
    seed: int
    problems: Problems

    def assign(self, measures: Measures | None, remarks: Diagnostics) -> Assignment:
        """Apply every filter, but those on the matrix only if there are `measures`."""
        selection = self._select()
        if measures is not None:
            selection.by_matrix(measures, self.filters)
        labels = self._classify(selection.rows, remarks)
        labels = selection.by_class(labels, self.known.sizes(), self.filters, self.seed, remarks)
        assignment = self._split(selection, labels)
        unlabelled = int((assignment.labels < 0).sum())
        remarks.findings["unlabelled"] = unlabelled
        if unlabelled:
            remarks.notes.append(f"Kept without a label, as -1: {counted(unlabelled, 'sample')}.")
        if len(assignment.rows):
            report_lookalikes(assignment.classes, remarks)
            report_splits(self.splitter, assignment, self._held(assignment.classes), remarks)
        return assignment

    def provisional(self) -> Assignment:
        """Every row that the matrix filters, and the class filters after them, might keep."""
        selection = self._select()
        with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
            labels = self._classify(selection.rows, Diagnostics())
        return self._split(selection, labels)

    def _select(self) -> KeptRows:
        selection = KeptRows(np.arange(len(self.labels.codes), dtype=np.int64))
        if self.where is not None:
            selection.keep(self.where, "where")
        return selection

    def _classify(self, rows: np.ndarray, remarks: Diagnostics) -> Labels:
        labels, known = self.labels.take(rows), self.known
        if self.roll_up is not None and len(rows):
            with self.problems.tolerated():
                labels = self.roll_up.apply(labels, known.sizes(), remarks, frozen=known.frozen)
        if not known.frozen:
            return labels
        report_unseen(labels, known.classes, remarks)
        return labels.recoded(known.classes)

    def _held(self, classes: tuple[ClassName, ...]) -> np.ndarray:
        return np.pad(self.known.counts, ((0, len(classes) - len(self.known.classes)), (0, 0)))

    def _split(self, selection: KeptRows, labels: Labels) -> Assignment:
        rows = selection.rows
        new = list(labels.counts().keys() - set(self.known.classes))
        classes = (*self.known.classes, *in_order(new, self.label))
        codes, held = labels.recoded(classes).codes, self._held(classes)
        splits = np.zeros(len(rows), np.int8)
        with self.problems.tolerated():
            selection.require_some()
            splits = self.splitter.assign(rows, codes + 1, held)
            self.splitter.require_filled(splits, held)
        keys = draw(rows, self.seed, "order")
        return Assignment(rows, codes, splits, keys, classes, selection.dropped)
