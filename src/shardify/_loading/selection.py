"""Which of a shard set's samples a loader draws from, and in which classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._sampling.population import Population
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._schema.errors import InputError
from shardify._store.catalog import Catalog
from shardify._store.shard_set import ShardSet, catalog_of
from shardify._store.storage import Storage

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema


@dataclass(frozen=True, eq=False)
class Selection:
    """The plan's numbers are positions, or with `in_input_order`, ranks in that order."""

    split: str
    where: Any
    balance_by: tuple[str, ...]
    subset: float | None
    seed: int
    in_input_order: bool

    @property
    def _by_row(self) -> bool:
        """Whether samples are chosen one by one, which takes a few numbers for each."""
        chosen = self.subset is not None and self.in_input_order
        return self.where is not None or bool(self.balance_by) or chosen

    def positions(self, catalog: Catalog, storage: Storage, numbers: np.ndarray) -> np.ndarray:
        if not self.in_input_order:
            return numbers
        return catalog.positions_in_order(storage, "all" if self._by_row else self.split, numbers)

    def population(self, shards: ShardSet, parts: int) -> Population:
        """Over the shard set's first `parts` parts."""
        catalog = catalog_of(shards)
        runs, classes = catalog.runs_of(self.split, parts), catalog.manifest.classes
        naming = partial(_naming, shards, (), ())
        if not self._by_row:
            starts = runs.counts.cumsum() - runs.counts if self.in_input_order else runs.starts
            population = Population.from_runs(
                classes, runs.labels, starts, runs.counts, naming=naming
            )
            return self._thinned(population)

        storage = catalog.storage.fresh()
        try:
            every = catalog.positions_in_order(storage, "all", np.arange(catalog.part_edges[parts]))
        finally:
            storage.close()
        run = runs.starts.searchsorted(every, "right") - 1
        keep = (run >= 0) & (every < np.append(runs.starts + runs.counts, 0)[run])
        if self.where is not None:
            keep &= self._mask(shards)[: len(keep)]
        rows = np.flatnonzero(keep)
        if not len(rows):
            raise InputError(f"No sample of the {self.split} split satisfies where=. Loosen it.")
        positions, labels = every[rows], runs.labels[run[rows]]
        if self.balance_by:
            classes, labels = _joint_classes(_obs(shards, self.balance_by).iloc[rows])
            naming = partial(_naming, shards, self.balance_by, classes)
        population = self._thinned(
            Population.from_labels(
                classes, labels, positions, run_starts=runs.starts, naming=naming
            )
        )
        if not self.in_input_order:
            return population
        kept = np.isin(positions, population.ascending(np.arange(len(population))))
        return Population.from_labels(classes, labels[kept], rows[kept], naming=naming)

    def _thinned(self, population: Population) -> Population:
        return population if self.subset is None else population.subset(self.subset, self.seed)

    def _mask(self, shards: ShardSet) -> np.ndarray:
        if isinstance(self.where, str):
            from shardify._schema.expressions import Expression

            expression = Expression(self.where)
            frame = _obs(shards, list(expression.columns))
            return expression.evaluate(frame, shards.schema.encoders)
        mask = np.asarray(self.where)
        if mask.dtype != bool or mask.shape != (len(shards),):
            raise InputError(
                f"where= takes an expression, or a boolean for each of the {len(shards):,} rows of "
                f"obs, not {mask.dtype} of shape {mask.shape}."
            )
        return mask


def _obs(shards: ShardSet, columns: Sequence[str]) -> "pd.DataFrame":
    from shardify._store.tables import read_obs

    return read_obs(catalog_of(shards), columns)[list(columns)]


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
