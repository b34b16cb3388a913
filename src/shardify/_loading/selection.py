"""Which of a shard set's samples a loader draws from, and in which classes.

`Selection` turns `split`, `where`, `subset` and `balance_by` into the population that the plan
draws from. The plan draws *sample numbers*, and `Selection.positions` says where each is stored:

- Usually a number is the sample's position in stored order.
- With `shuffle=False` it is the sample's place in the inputs' order. That is its row if samples are
  chosen one by one, and otherwise its place among the rows of the split, which takes no memory.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.blocks import code_type
from shardify._core.errors import InputError, listing
from shardify._core.shared import node_shared
from shardify._loading.options import checked_names
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.shares import by_shard_set
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._store.catalog import Catalog
from shardify._store.obs.positions import by_position, by_row
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, obs_of
from shardify._store.storage import Storage
from shardify._tables.where import checked_where

if TYPE_CHECKING:
    from shardify._schema.schema import Schema

_LEFT_OUT = UNKNOWN - 1
"""In an array of class codes, this marks a sample that is not selected."""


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
    balance_by: Any = None
    subset: float | None = None
    seed: int = 0
    in_input_order: bool = False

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

        # From here on, `labels` has a code for each position, or `_LEFT_OUT`.
        if self.balance_by:
            classes, labels = self.groups(shards, parts)
            labels = by_position(catalog, labels)
            naming = partial(_schema_with_classes, shards, self.balance_by, classes)
        else:
            stored = catalog.runs_of("all", parts)
            labels = stored.labels.astype(code_type(len(classes))).repeat(stored.counts)
            labels[~by_position(catalog, self.mask(shards, parts))] = _LEFT_OUT

        def of_labels(labels: np.ndarray, run_starts: np.ndarray | None) -> Population:
            return Population.from_labels(
                classes, labels, chosen=labels != _LEFT_OUT, run_starts=run_starts, naming=naming
            )

        if not self.in_input_order:
            return _shared(self._subset_of(of_labels(labels, runs.starts)))
        if self.subset is not None:
            # A subset is chosen among positions, so that it is the same in any order of delivery.
            population = of_labels(labels, runs.starts) if self._uses_obs else population
            labels = _only_of(self._subset_of(population), labels)
            del population
        labels = by_row(catalog, labels)
        return _shared(of_labels(labels, None))

    def mask(self, shards: ShardSet, parts: int | None = None) -> np.ndarray:
        """For each row of the first `parts` parts, say if it is in the split and passes `where`."""
        catalog = catalog_of(shards)
        size = len(shards) if parts is None else int(catalog.part_edges[parts])
        mask = np.ones(size, bool)
        if self.where is not None:
            mask &= mask_of(shards, self.where)[:size]
        if catalog.runs_of(self.split, parts).counts.sum() < size:
            for rows, frame in obs_of(shards).blocks(["_split"], rows=slice(size)):
                mask[rows] &= (frame["_split"] == self.split).to_numpy()
        if not mask.any():
            raise InputError(f"No sample of the {self.split} split satisfies where=. Loosen it.")
        return mask

    def groups(self, shards: ShardSet, parts: int) -> tuple[tuple[ClassName, ...], np.ndarray]:
        """Return the values of `balance_by`, and each row's code, which may be `_LEFT_OUT`."""
        from shardify._core.heap import release_freed_memory
        from shardify._store.obs.codes import groups

        mask = self.mask(shards, parts)
        names, codes = groups(obs_of(shards, self.balance_by), self.balance_by, mask)
        codes[~mask] = _LEFT_OUT
        release_freed_memory(len(codes))
        return names, codes

    @property
    def obs_columns(self) -> tuple[str, ...]:
        """The obs columns that `where` and `balance_by` name."""
        if not isinstance(self.where, str):
            return tuple(self.balance_by)
        from shardify._tables.expressions import Expression

        return (*Expression(self.where).columns, *self.balance_by)

    def _subset_of(self, population: Population) -> Population:
        return population if self.subset is None else population.subset(self.subset, self.seed)


def _shared(population: Population) -> Population:
    """Put the arrays that can grow with the samples where a node's ranks share them."""
    names = "table", "run_starts", "run_counts"
    arrays: dict[str, Any] = {name: node_shared(getattr(population, name)) for name in names}
    return replace(population, **arrays)


def _only_of(population: Population, labels: np.ndarray) -> np.ndarray:
    """Return the labels of a population's positions, and `_LEFT_OUT` at all others."""
    kept = np.full_like(labels, _LEFT_OUT)
    for positions in population.position_blocks():
        kept[positions] = labels[positions]
    return kept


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
        self.obs_columns = selection.obs_columns
        if self._catalog.shares and sampling.shuffle:
            # A population's run lies inside one stored run, and so in one shard set.
            run_sets = self._catalog.sets_at(population.positions(population.run_starts))
            population = by_shard_set(population, run_sets, self._catalog.shares)
        super().__init__(population, sampling)

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        """Add the split and the order, which equal populations would not tell apart."""
        stored = not self.sampling.shuffle and not self._selection.in_input_order
        order = {"shuffle": "stored"} if stored else {}
        # A mix without shares says so, in order to refuse a state that has them by that name.
        shares = {"shares": None} if len(self._catalog.sets()) > 1 else {}
        return {"split": self._selection.split, **shares, **super().identity(epoch), **order}

    def _class_shares(self, epoch: int) -> np.ndarray:
        """A batch's `label` holds the stored class, also under `balance_by`."""
        if not self._selection.balance_by:
            return super()._class_shares(epoch)
        return self._label_shares(epoch)[1:]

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

    def _note_left_out(self, unlabelled: int) -> None:
        if not self._selection.balance_by:  # Its samples may well have labels: see `warnings`.
            super()._note_left_out(unlabelled)

    def _never_drawn_message(self) -> str:
        """Describe the samples that `balance_by` leaves out because their value is unknown."""
        columns = list(self._selection.balance_by)
        codes, start = self._selection.groups(self._shards, self._parts)[1], 0
        is_drawn: dict[str, bool] = {}  # For each input that has selected samples.
        for part in self._catalog.manifest.parts[: self._parts]:
            for source in part.sources:
                best = codes[start : start + source.samples].max(initial=_LEFT_OUT)
                if best > _LEFT_OUT:
                    is_drawn[source.name] = is_drawn.get(source.name, False) or best > UNKNOWN
                start += source.samples
        absent = [name for name, drawn in is_drawn.items() if not drawn]
        unknown, total = np.count_nonzero(codes == UNKNOWN), np.count_nonzero(codes >= UNKNOWN)
        inputs = f" That includes every sample of {listing(absent)}." if absent else ""
        keep = " and ".join(f"`{column}` is not missing" for column in columns)
        return (
            f"balance_by= never draws the {unknown:,} of {total:,} samples "
            f"whose {' or '.join(map(repr, columns))} is unknown.{inputs} To draw them, give them "
            f'a value with `shardify annotate`. To leave them out quietly, pass where="{keep}".'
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
