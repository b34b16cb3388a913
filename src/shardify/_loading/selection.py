"""Which of a shard set's samples a loader draws from, and in which classes.

`Selection` turns `split`, `where`, `subset` and `balance_by` into the population that the plan
draws from. The plan draws *sample numbers*, and `Selection.positions` says where each is stored:

- Usually a number is the sample's position in stored order.
- With `shuffle=False` it is the sample's place in the inputs' order. That is its row if samples are
  chosen one by one, and otherwise its place among the rows of the split, which takes no memory.
"""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._loading.options import checked_names
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._store.catalog import Catalog
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, stored_obs
from shardify._store.storage import Storage
from shardify._tables.where import checked_where

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Selection:
    """The options that say which samples a loader draws from. `wds_loader` documents them.

    Attributes:
        balance_by: Once checked, a tuple of names.
        seed: Chooses the `subset`.
        in_input_order: Whether `shuffle` is False.
    """

    split: str
    where: Any
    balance_by: Any
    subset: float | None
    seed: int
    in_input_order: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "where", checked_where(self.where))
        object.__setattr__(self, "balance_by", checked_names("balance_by", self.balance_by))

    @property
    def _uses_obs(self) -> bool:
        return self.where is not None or bool(self.balance_by)

    @property
    def _lists_rows(self) -> bool:
        """Whether samples are chosen one by one, which takes memory for each of them."""
        return self._uses_obs or (self.subset is not None and self.in_input_order)

    def positions(self, catalog: Catalog, storage: Storage, numbers: np.ndarray) -> np.ndarray:
        """Return the stored positions of the samples with these numbers."""
        if not self.in_input_order:
            return numbers
        split = "all" if self._lists_rows else self.split
        return catalog.positions_in_order(storage, split, numbers)

    def population(self, shards: ShardSet, parts: int) -> Population:
        """Return the selected samples of the shard set's first `parts` parts, by class."""
        catalog = catalog_of(shards)
        runs, classes = catalog.runs_of(self.split, parts), catalog.manifest.classes
        naming = partial(getattr, shards, "schema")
        counts_from_zero = self.in_input_order and not self._lists_rows
        starts = runs.counts.cumsum() - runs.counts if counts_from_zero else runs.starts
        population = Population.from_runs(classes, runs.labels, starts, runs.counts, naming=naming)
        if not self._lists_rows:
            return self._subset_of(population)

        rows, positions = self._rows_and_positions(shards, parts)
        labels = catalog.labels_at(positions)
        if self.balance_by:
            classes, labels = _joint_classes(stored_obs(shards, self.balance_by).iloc[rows])
            naming = partial(_schema_with_classes, shards, self.balance_by, classes)
        if self._uses_obs:
            population = Population.from_labels(
                classes, labels, positions, run_starts=runs.starts, naming=naming
            )
        # A subset is chosen among positions, so that it is the same in any order of delivery.
        population = self._subset_of(population)
        if not self.in_input_order:
            return population
        if self.subset is not None:
            kept = np.isin(positions, population.ascending(np.arange(len(population))))
            rows, labels = rows[kept], labels[kept]
        return Population.from_labels(classes, labels, rows, naming=naming)

    def rows(self, shards: ShardSet, parts: int | None = None) -> np.ndarray:
        """Return the rows of the split that pass `where`, before any subset is taken."""
        return self._rows_and_positions(shards, parts)[0]

    def _subset_of(self, population: Population) -> Population:
        return population if self.subset is None else population.subset(self.subset, self.seed)

    def _rows_and_positions(
        self, shards: ShardSet, parts: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples of the first `parts` parts that are in the split and pass `where`."""
        catalog, found = catalog_of(shards), []
        size = len(shards) if parts is None else int(catalog.part_edges[parts])
        runs = catalog.runs_of(self.split, parts)
        # The extra 0 is for positions before the first run, whose search below gives index -1.
        ends = np.append(runs.starts + runs.counts, 0)
        everything = np.broadcast_to(True, size)
        mask = everything if self.where is None else mask_of(shards, self.where)[:size]
        with contextlib.closing(catalog.storage.fresh()) as storage:
            for first in range(0, size, _ROWS_AT_ONCE):
                rows = first + np.flatnonzero(mask[first : first + _ROWS_AT_ONCE])
                positions = catalog.positions_in_order(storage, "all", rows)
                in_split = positions < ends[runs.starts.searchsorted(positions, "right") - 1]
                found.append((rows[in_split], positions[in_split]))
        rows, positions = map(np.concatenate, zip(*found, strict=True))
        if not len(rows):
            raise InputError(f"No sample of the {self.split} split satisfies where=. Loosen it.")
        return rows, positions


class SelectedPlan(Plan):
    """The plan over a selection from a shard set's first `parts` parts.

    With `balance_by`, the plan's classes are the values of those columns, while a batch's `label`
    still holds the stored class. Most of this class deals with that difference.
    """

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
        super().__init__(population, sampling)

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        """Add the split and the order, which equal populations would not tell apart."""
        stored = not self.sampling.shuffle and not self._selection.in_input_order
        order = {"shuffle": "stored"} if stored else {}
        return {"split": self._selection.split, **super().identity(epoch), **order}

    def class_weights(self, epoch: int = 0) -> np.ndarray:
        """Return weights for the stored classes, which are what a batch's `label` holds."""
        if not self._selection.balance_by:
            return super().class_weights(epoch)
        shares = self._label_shares(epoch)[1:]
        weights, drawn = np.zeros(len(shares), np.float32), shares > 0
        weights[drawn] = shares.sum() / (shares[drawn] * drawn.sum())
        return weights

    def warnings(self) -> dict[str, str]:
        messages = dict(super().warnings())
        if self._selection.balance_by:
            # To the plan, "unlabelled" means that a value of `balance_by` is unknown.
            messages.pop("unlabelled", None)
            if self.leaves_out_unlabelled:
                messages["never drawn"] = self._never_drawn_message()
            if share := self._label_shares(0)[0]:
                messages["unlabelled"] = (
                    f"Under balance_by=, {share:.1%} of the draws have no label, and come with the "
                    "label -1. Give the loss ignore_index=-1, or leave them out with "
                    "where='_label >= 0'."
                )
        return messages

    def _never_drawn_message(self) -> str:
        """Describe the samples that `balance_by` leaves out because their value is unknown."""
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
        """Return the share of the draws that has no label, and then that of each stored class."""
        population, catalog = self.population, self._catalog
        # For each of the population's runs, the share of one of its samples.
        each = np.repeat(self.shares(epoch) / population.sizes, np.diff(population.first_runs))
        # A population's run lies inside one stored run, and so has one label.
        labels = catalog.labels_at(population.positions(population.run_starts))
        return np.bincount(
            labels + 1, each * population.run_counts, len(catalog.manifest.classes) + 1
        )


def _schema_with_classes(
    shards: ShardSet, label: tuple[str, ...], classes: tuple[ClassName, ...]
) -> "Schema":
    """Return the schema in which `ratios` looks up its names under `balance_by`."""
    return replace(shards.schema, label=label, classes=classes)


def _joint_classes(frame: "pd.DataFrame") -> tuple[tuple[ClassName, ...], np.ndarray]:
    """Return the combinations of values that occur, and each row's code: -1 if any is unknown."""
    from shardify._tables.values import text_of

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
