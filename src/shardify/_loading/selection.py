"""Which of a shard set's samples a loader draws from, and in which classes."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._sampling.mix import Mix
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._store.catalog import Catalog, Runs
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, stored_obs
from shardify._store.storage import Storage
from shardify._tables.where import checked_where

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Selection:
    """The plan's numbers are positions, or with `in_input_order`, ranks in that order."""

    split: str
    where: Any
    balance_by: tuple[str, ...]
    subset: float | None
    seed: int
    in_input_order: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "where", checked_where(self.where))

    @property
    def _filters(self) -> bool:
        """Whether samples are chosen or classed one by one, which takes a few numbers for each."""
        return self.where is not None or bool(self.balance_by)

    @property
    def _by_row(self) -> bool:
        return self._filters or (self.subset is not None and self.in_input_order)

    def positions(self, catalog: Catalog, storage: Storage, numbers: np.ndarray) -> np.ndarray:
        if not self.in_input_order:
            return numbers
        return catalog.positions_in_order(storage, "all" if self._by_row else self.split, numbers)

    def population(self, shards: ShardSet, parts: int) -> Population:
        """Over the shard set's first `parts` parts."""
        catalog = catalog_of(shards)
        runs, classes = catalog.runs_of(self.split, parts), catalog.manifest.classes
        naming = partial(_naming, shards, (), ())
        ranked = self.in_input_order and not self._by_row
        starts = runs.counts.cumsum() - runs.counts if ranked else runs.starts
        population = Population.from_runs(classes, runs.labels, starts, runs.counts, naming=naming)
        if not self._by_row:
            return self._thinned(population)

        rows, positions = self._kept(shards, runs, int(catalog.part_edges[parts]))
        labels = catalog.labels_at(positions)
        if self.balance_by:
            classes, labels = _joint_classes(stored_obs(shards, self.balance_by).iloc[rows])
            naming = partial(_naming, shards, self.balance_by, classes)
        if self._filters:
            population = Population.from_labels(
                classes, labels, positions, run_starts=runs.starts, naming=naming
            )
        # A subset is chosen among positions, so that it is the same in any order of delivery.
        population = self._thinned(population)
        if not self.in_input_order:
            return population
        if self.subset is not None:
            kept = np.isin(positions, population.ascending(np.arange(len(population))))
            rows, labels = rows[kept], labels[kept]
        return Population.from_labels(classes, labels, rows, naming=naming)

    def rows(self, shards: ShardSet, parts: int | None = None) -> np.ndarray:
        """Those of the split that pass `where`, before any subset."""
        catalog = catalog_of(shards)
        size = len(shards) if parts is None else int(catalog.part_edges[parts])
        return self._kept(shards, catalog.runs_of(self.split, parts), size)[0]

    def _thinned(self, population: Population) -> Population:
        return population if self.subset is None else population.subset(self.subset, self.seed)

    def _kept(self, shards: ShardSet, runs: Runs, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows, of the first `size`, that are in these runs and pass `where`, and positions."""
        catalog, found = catalog_of(shards), []
        mask, ends = self._mask(shards)[:size], np.append(runs.starts + runs.counts, 0)
        with contextlib.closing(catalog.storage.fresh()) as storage:
            for first in range(0, size, _ROWS_AT_ONCE):
                rows = first + np.flatnonzero(mask[first : first + _ROWS_AT_ONCE])
                positions = catalog.positions_in_order(storage, "all", rows)
                inside = positions < ends[runs.starts.searchsorted(positions, "right") - 1]
                found.append((rows[inside], positions[inside]))
        rows, positions = map(np.concatenate, zip(*found, strict=True))
        if not len(rows):
            raise InputError(f"No sample of the {self.split} split satisfies where=. Loosen it.")
        return rows, positions

    def _mask(self, shards: ShardSet) -> np.ndarray:
        if self.where is None:
            return np.broadcast_to(True, len(shards))
        return mask_of(shards, self.where)


class SelectedPlan(Plan):
    """The plan over a selection from a shard set's first `parts` parts."""

    def __init__(
        self, shards: ShardSet, selection: Selection, sampling: SamplingOptions, parts: int
    ) -> None:
        if selection.balance_by and not sampling.shuffle:
            raise InputError(
                "Without shuffling each sample comes once, so balance_by= would have no effect. "
                "Leave one of the two out."
            )
        population = selection.population(shards, parts)
        if selection.balance_by and sampling.ratios != "natural" and not population.labelled.any():
            raise InputError(
                f"None of these samples has a known value of {listing(selection.balance_by)}, so "
                "balance_by= would draw none. Name other columns."
            )
        self._shards, self._parts = shards, parts
        self._catalog, self._selection = catalog_of(shards), selection
        self._leaves_out_unknown = False
        super().__init__(population, sampling)

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        """Two splits, or two orders, can have the same counts and so the same population."""
        stored = not self.sampling.shuffle and not self._selection.in_input_order
        order = {"shuffle": "stored"} if stored else {}
        return {"split": self._selection.split, **super().identity(epoch), **order}

    def class_weights(self, epoch: int = 0) -> np.ndarray:
        """Always for the stored classes, which are what a batch's `label` holds."""
        if not self._selection.balance_by:
            return super().class_weights(epoch)
        shares = self._label_shares(epoch)[1:]
        weights, drawn = np.zeros(len(shares), np.float32), shares > 0
        weights[drawn] = shares.sum() / (shares[drawn] * drawn.sum())
        return weights

    def remarks(self) -> list[str]:
        if not self._selection.balance_by:
            return super().remarks()
        share = self._label_shares(0)[0]
        unlabelled = (
            f"Under balance_by=, {share:.1%} of the draws have no label, and come with the label "
            "-1. Give the loss ignore_index=-1, or leave them out with where='_label >= 0'."
        )
        others = [remark for key, remark in self._remarks.items() if key != "unlabelled"]
        if self._leaves_out_unknown:
            others.append(self._never_drawn())
        return [*others, unlabelled] if share else others

    def _review(self, mix: Mix) -> dict[str, str]:
        unknown = ~self.population.labelled
        self._leaves_out_unknown |= bool(unknown.any() and not mix.weights[unknown].any())
        return super()._review(mix)

    def _never_drawn(self) -> str:
        """Says which samples `balance_by` leaves out because their value is unknown."""
        columns = list(self._selection.balance_by)
        frame = stored_obs(self._shards, list(dict.fromkeys([*columns, "_source"])))
        frame = frame.iloc[self._selection.rows(self._shards, self._parts)]
        known = _joint_classes(frame[columns])[1] != UNKNOWN
        drawn = set(frame["_source"][known].unique())
        absent = [source for source in frame["_source"].unique() if source not in drawn]
        inputs = f" That includes every sample of {listing(absent)}." if absent else ""
        keep = " and ".join(f"`{column}` is not missing" for column in columns)
        return (
            f"balance_by= never draws the {np.count_nonzero(~known):,} of {len(known):,} samples "
            f"whose {' or '.join(map(repr, columns))} is unknown.{inputs} To draw them, give them "
            f'a value with --labels FILE. To leave them out quietly, pass where="{keep}".'
        )

    def _label_shares(self, epoch: int) -> np.ndarray:
        """The share of the draws for no label, and then for each stored class."""
        population, catalog = self.population, self._catalog
        each = np.repeat(self._mix(epoch).shares / population.sizes, np.diff(population.first_runs))
        # A population's run lies inside one stored run, and so has one label.
        labels = catalog.labels_at(population.positions(population.run_starts))
        return np.bincount(
            labels + 1, each * population.run_counts, len(catalog.manifest.classes) + 1
        )


def _naming(shards: ShardSet, label: tuple[str, ...], classes: tuple[ClassName, ...]) -> "Schema":
    return replace(shards.schema, label=label, classes=classes) if label else shards.schema


def _joint_classes(frame: "pd.DataFrame") -> tuple[tuple[ClassName, ...], np.ndarray]:
    """The combinations of values that occur, in order, and each row's. Any unknown gives -1."""
    from shardify._schema.encoders import text_of

    columns = [text_of(column) for _, column in frame.items()]
    known = np.flatnonzero(np.all([column.codes >= 0 for column in columns], axis=0))
    codes = np.zeros(len(known), np.int64)
    for column in columns:
        joint = codes * len(column.categories) + column.codes[known]
        _, firsts, codes = np.unique(joint, return_index=True, return_inverse=True)
    labels = np.full(len(frame), UNKNOWN, np.int64)
    labels[known] = codes
    names = [list(column[known[firsts]]) for column in columns]
    return tuple(names[0] if len(names) == 1 else zip(*names, strict=True)), labels
