"""The plan for `Sets`, with the summary and the warnings that speak of groups."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import by_number, counted
from shardify._loading.selection import Selection
from shardify._loading.sets.groups import make_groups
from shardify._loading.sets.options import Sets
from shardify._loading.sets.runs import SampleRuns, shard_runs
from shardify._sampling.options import MAX_WINDOW, SamplingOptions
from shardify._sampling.orders.base import Window
from shardify._sampling.orders.shares import NamedShares
from shardify._sampling.plan import Plan
from shardify._sampling.set_population import SetPopulation
from shardify._sampling.steps import Progress
from shardify._schema.classes import UNKNOWN
from shardify._schema.schema import Schema
from shardify._store.mix.catalog import SHARD_SET
from shardify._store.shard_set import ShardSet, catalog_of


class SetsPlan(Plan):
    """The plan over the sets that some runs of samples make."""

    population: SetPopulation

    def __init__(
        self,
        runs: SampleRuns,
        sets: Sets,
        selection: Selection,
        sampling: SamplingOptions,
        schema: Callable[[], Schema],
        shares: NamedShares | None = None,
    ) -> None:
        if selection.balance_by and not sampling.shuffle:
            raise InputError(
                "Without shuffling each set comes once, so balance_by= would have no effect. "
                "Leave one of the two out."
            )
        naming = partial(partial, _schema_for_ratios, schema)
        groups = make_groups(runs, sets, selection, naming, shares if sampling.shuffle else None)
        population = groups.population
        if sampling.batch_size * population.samples_per_draw > MAX_WINDOW:
            raise InputError(
                f"A batch may hold {MAX_WINDOW:,} samples, and {sampling.batch_size:,} sets of "
                f"{sets.size:,} are too many for memory. Lower batch_size, or the size of a set."
            )
        if sampling.classes_per_batch:  # A batch then has too few groups for each value's quota.
            population = replace(population, strata=())
        self._groups, self.obs_columns = groups, runs.obs_columns
        self._newer_rows: np.ndarray | None = None
        self._split, self._stored_classes = selection.split, len(runs.classes)
        self._rated_by = selection.balance_by or tuple(groups.table.columns)
        if sampling.ratios != "natural" and (population.rated_codes == UNKNOWN).all():
            raise InputError(
                f"No group has a known value of {listing(self._rated_by)}, so only "
                "ratios='natural' draws any. Name other columns."
            )
        super().__init__(population, replace(sampling, unit="set"))
        self._warnings |= groups.warnings | _control_warnings(runs, selection, sampling)
        self._warnings |= self._unknown_warning()

    @property
    def groups(self) -> pd.DataFrame:
        """A row for each group, with its values of the `by` columns, and any shard set."""
        table = self._groups.table.copy()
        if self.population.sets:
            table[SHARD_SET] = [number for _, number in self._groups.keys]
        return table

    def number_groups_as(self, newer: "SetsPlan") -> None:
        """Make this plan's batches point into the groups of the plan from after an append."""
        rows = {key: row for row, key in enumerate(newer._groups.keys)}
        self._newer_rows = np.array([rows[key] for key in self._groups.keys])

    def windows(self, progress: Progress, rank: int, world_size: int) -> Iterator[Window]:
        for window in super().windows(progress, rank, world_size):
            if self._newer_rows is not None and window.layout:
                window.layout.groups[:] = self._newer_rows[window.layout.groups]
            yield window

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        return {"split": self._split, **super().identity(epoch)}

    def summary(self, epoch: int = 0) -> pd.DataFrame:
        """Return a row for each row of `groups`. `size`, `draws` and `repeats` count sets."""
        sets = self.population
        spare = sets.sizes * sets.set_size - sets.samples.sizes
        columns = {"samples": sets.samples.sizes, "sets": sets.sizes, "fillers": spare.clip(0)}
        if sets.short == "drop":
            columns["dropped"] = -spare
        if sets.controls is not None:
            columns["controls"] = sets.controls_by_group()
        summary = super().summary(epoch).rename_axis(index={"class": "group"})
        order = np.argsort(sets.codes)
        if sets.sets:  # With shares, `Plan.summary` is in the population's order.
            summary = summary.iloc[order]
        for place, (name, values) in enumerate(columns.items()):
            summary.insert(place, name, values[order])
        return summary

    def _class_shares(self, epoch: int) -> np.ndarray:
        """A batch's `label` holds the stored class, and not the group."""
        by_run = self.population.run_shares(self.shares(epoch))
        return np.bincount(self._groups.run_labels + 1, by_run, self._stored_classes + 1)[1:]

    def _unknown_warning(self) -> dict[str, str]:
        """Say what becomes of the groups whose values, or those of `balance_by`, are unknown."""
        sets = self.population
        unknown = sets.rated_codes[sets.codes] == UNKNOWN
        if not unknown.any():
            return {}
        count = int(sets.samples.sizes[unknown].sum())
        them = by_number(count, "it", "them")
        columns = " or ".join(map(repr, self._rated_by))
        fate = f"so these ratios never draw {them}"
        if self.shares(0)[unknown].any():
            fate = f"and these ratios draw {them} as if 'unknown' were a value"
        keep = " and ".join(f"`{column}` is not missing" for column in self._rated_by)
        return {
            "unknown": f"{count:,} of {counted(len(sets.samples), 'sample')} "
            f"{by_number(count, 'has', 'have')} no known {columns}, {fate}. To leave {them} "
            f'out quietly, pass where="{keep}".'
        }


def shard_plan(
    shards: ShardSet, sets: Sets, selection: Selection, sampling: SamplingOptions, parts: int
) -> SetsPlan:
    """Return the plan over a shard set's first `parts` parts."""
    runs, schema = shard_runs(shards, sets, selection, parts), partial(getattr, shards, "schema")
    plan = SetsPlan(runs, sets, selection, sampling, schema, catalog_of(shards).shares)
    if parts < (all_parts := len(catalog_of(shards).manifest.parts)):
        plan.number_groups_as(shard_plan(shards, sets, selection, sampling, all_parts))
    return plan


def _schema_for_ratios(
    schema: Callable[[], Schema], columns: tuple[str, ...], classes: tuple[Any, ...]
) -> Schema:
    """Return the schema in which `ratios` looks up ontology ids and subtrees."""
    return replace(schema(), label=columns, classes=classes)


def _control_warnings(
    runs: SampleRuns, selection: Selection, sampling: SamplingOptions
) -> dict[str, str]:
    warnings, total = {}, int(runs.counts[runs.is_control].sum())
    ruled_out = int(runs.counts[runs.is_control & ~runs.passes].sum())
    if 0 < ruled_out < total:
        warnings["where"] = (
            f"where= rules out {ruled_out:,} of the {counted(total, 'control')}, but it chooses "
            "only the groups' samples, so they are still drawn. To leave them out, add the "
            "condition to controls=."
        )
    held_out = int(runs.counts[runs.is_control & ~runs.in_train].sum())
    if held_out and selection.split == "all" and sampling.shuffle:
        warnings["held out"] = (
            f"With split='all', {held_out:,} of the {counted(total, 'control')} "
            f"{by_number(held_out, 'is', 'are')} held out, and will be drawn. To train without "
            "them, add `_split == 'train'` to controls=."
        )
    return warnings
