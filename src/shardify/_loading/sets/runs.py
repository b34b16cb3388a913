"""Describing samples as runs, each of which agrees on every obs column that `Sets` looks at.

If the label determines those columns, the runs are the stored ones, and nothing is kept for each
sample. Otherwise the samples are sorted into runs by a table, of four bytes a sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, suggest
from shardify._core.lazy import cached_property
from shardify._core.shared import node_shared
from shardify._loading.selection import Selection
from shardify._loading.sets.options import Sets
from shardify._sampling.population import Population
from shardify._schema.classes import SPLITS, UNKNOWN, ClassName, name_parts
from shardify._schema.schema import Schema
from shardify._store.obs.codes import codes, combinations
from shardify._store.obs.positions import by_position
from shardify._store.obs.table import StoredObs
from shardify._store.shard_set import (
    ShardSet,
    catalog_of,
    mask_of,
    obs_of,
    warn_if_mask_is_reordered,
)
from shardify._tables.constants import ConstantColumns
from shardify._tables.expressions import Expression
from shardify._tables.values import text_of
from shardify._tables.where import check_mask

_TRAIN = SPLITS.index("train")
_MASK = "the mask of "
"""How the name of a column that holds a user's mask begins."""


@dataclass(frozen=True, eq=False)
class SampleRuns:
    """The samples of the loader's split and of train. The arrays and `values` have a row per run.

    Attributes:
        starts, counts, table: As in a `Population`. The starts ascend.
        labels: The stored class.
        values: The columns of `by`, `match` and `balance_by`.
        passes: Whether the run satisfies `where`.
        is_control: Whether it satisfies `controls`, and is in a split that gives controls.
        label, classes: The shard set's label columns, and the names of its classes.
        obs_columns: All the obs columns on which the runs depend.
        shard_sets: Which set of a mix holds the run.
    """

    starts: np.ndarray
    counts: np.ndarray
    table: np.ndarray | None
    labels: np.ndarray
    values: pd.DataFrame
    in_split: np.ndarray
    in_train: np.ndarray
    passes: np.ndarray
    is_control: np.ndarray
    label: tuple[str, ...]
    classes: Sequence[ClassName]
    obs_columns: tuple[str, ...]
    shard_sets: np.ndarray

    @cached_property
    def class_values(self) -> pd.DataFrame:
        """Each run's class, as its values of the label's columns."""
        label = list(self.label) or ["class"]
        names = map(name_parts, self.classes)
        by_class = pd.DataFrame([*names, (None,) * len(label)], columns=label, dtype=object)
        return by_class.astype("category").iloc[self.labels]

    def population(self, codes: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Population:
        """Return the population of these parts of the runs, in the classes `codes`."""
        population = Population.from_runs(range(len(codes)), codes, starts, counts)
        return replace(population, table=self.table)

    def holding(self, entries: np.ndarray) -> np.ndarray:
        """Return the run that holds each entry."""
        return self.starts.searchsorted(entries, "right") - 1


def shard_runs(shards: ShardSet, sets: Sets, selection: Selection, parts: int) -> SampleRuns:
    """Describe the samples of a shard set's first `parts` parts."""
    catalog = catalog_of(shards)
    stored, size = catalog.runs_of("all", parts), int(catalog.part_edges[parts])
    in_split = np.isin(stored.starts, catalog.runs_of(selection.split, parts).starts)
    may_control = (in_split | (stored.splits == _TRAIN)) & (sets.controls is not None)
    is_wanted = (in_split | may_control) & (stored.counts > 0)
    columns = list(dict.fromkeys([*sets.by_columns, *sets.match_columns, *selection.balance_by]))
    conditions = {"where": selection.where, "controls": sets.controls}
    conditions = {name: given for name, given in conditions.items() if given is not None}
    masks = {name: np.asarray(c) for name, c in conditions.items() if not isinstance(c, str)}
    for name, mask in masks.items():
        check_mask(mask, len(shards), name)
    expressions = {name: Expression(conditions[name]) for name in conditions.keys() - masks.keys()}
    named = (column for name in sorted(expressions) for column in expressions[name].columns)
    needed = list(dict.fromkeys([*columns, *named]))
    obs = obs_of(shards, needed)

    if (values := _values_by_class(obs, needed, masks, parts)) is not None:
        # A stored run is one of our runs.
        inside = np.flatnonzero(is_wanted)
        starts, counts, table = stored.starts[inside], stored.counts[inside], None
        kinds = pd.Index(values["_label"]).get_indexer(stored.labels[inside])
        outcomes = {name: values[_MASK + name].to_numpy() for name in masks}
        for name, expression in expressions.items():
            outcomes[name] = expression.evaluate(values, shards.schema.encoders)
    else:
        # Number the combinations of values, and sort the samples by those numbers.
        masks = {name: mask_of(shards, given)[:size] for name, given in conditions.items()}
        every_row = np.broadcast_to(True, size)
        by_column = (codes(obs, column, every_row)[1] for column in columns)
        rows, numbers = combinations(chain(masks.values(), by_column))
        values, outcomes = obs.read(columns, rows), {n: mask[rows] for n, mask in masks.items()}
        masks.clear()
        numbers = by_position(catalog, numbers)
        chosen = np.repeat(is_wanted, stored.counts)
        runs = Population.from_labels(
            range(len(rows)), numbers, chosen=chosen, run_starts=stored.starts
        )
        assert runs.table is not None
        starts, counts, table = runs.run_starts, runs.run_counts, node_shared(runs.table)
        kinds = np.repeat(runs.codes, np.diff(runs.first_runs))
        inside = stored.starts.searchsorted(runs.positions(starts), "right") - 1

    everywhere = np.ones(len(values), bool)
    return SampleRuns(
        starts=starts,
        counts=counts,
        table=table,
        labels=stored.labels[inside],
        values=values[columns].iloc[kinds],
        in_split=in_split[inside],
        in_train=stored.splits[inside] == _TRAIN,
        passes=outcomes.get("where", everywhere)[kinds],
        is_control=outcomes.get("controls", everywhere)[kinds] & may_control[inside],
        label=catalog.manifest.label,
        classes=catalog.manifest.classes,
        obs_columns=tuple(needed),
        shard_sets=catalog.sets_at(stored.starts[inside]),
    )


def frame_runs(obs: pd.DataFrame, labels: np.ndarray, sets: Sets, schema: Schema) -> SampleRuns:
    """Describe the rows of the obs of unconverted inputs, which are all in one split."""
    columns = list(dict.fromkeys([*sets.by_columns, *sets.match_columns]))
    for name in columns:
        if name not in obs:
            raise InputError(f"These cells have no obs column {name!r}. {suggest(name, obs)}")
    if isinstance(sets.controls, str):
        is_control = Expression(sets.controls).evaluate(obs, schema.encoders)
    else:
        is_control = (
            np.zeros(len(obs), bool) if sets.controls is None else np.asarray(sets.controls)
        )
        check_mask(is_control, len(obs), "controls")
        warn_if_mask_is_reordered(obs, sets.controls, "controls")
    rows, numbers = combinations([labels, is_control, *(text_of(obs[c]).codes for c in columns)])
    # This shuffles the rows of each run, which conversion would have done.
    runs, everywhere = Population.from_labels(range(len(rows)), numbers), np.ones(len(rows), bool)
    return SampleRuns(
        starts=runs.run_starts,
        counts=runs.run_counts,
        table=runs.table,
        labels=labels[rows],
        values=obs[columns].iloc[rows],
        in_split=everywhere,
        in_train=everywhere,
        passes=everywhere,
        is_control=is_control[rows],
        label=schema.label,
        classes=schema.classes,
        obs_columns=(),
        shard_sets=np.zeros(len(rows), np.int64),
    )


def _values_by_class(
    obs: StoredObs, columns: list[str], masks: dict[str, np.ndarray], parts: int
) -> pd.DataFrame | None:
    """Return a row for each class, with `_label`, the columns and the masks. None if any varies."""
    if not columns and not masks:
        return pd.DataFrame({"_label": np.arange(UNKNOWN, len(obs.catalog.manifest.classes))})
    columns, masks = ["_label", *columns], {_MASK + name: mask for name, mask in masks.items()}
    frames: Iterator[pd.DataFrame] = obs.summaries(columns, parts)
    if masks:
        blocks = obs.blocks(columns, rows=slice(0, int(obs.catalog.part_edges[parts])))
        frames = (frame.assign(**{n: m[rows] for n, m in masks.items()}) for rows, frame in blocks)
    constants = ConstantColumns("_label", [*columns, *masks])
    wanted = constants.columns
    for frame in frames:
        constants.add(frame)
        if constants.columns != wanted:
            return None
    return constants.table()
