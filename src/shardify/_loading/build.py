"""Putting a loader together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, suggest, warn
from shardify._loading.batches import BatchMaker, Recipe, obs_arrays
from shardify._loading.buffers import Pool
from shardify._loading.epoch_state import EpochState
from shardify._loading.gene_choice import (
    check_measured,
    choose_genes,
    default_medians,
    genes_digest,
    review_variable,
)
from shardify._loading.loader import Loader, RuntimeOptions
from shardify._loading.memory import check_in_memory
from shardify._loading.readers import Feed, HeldFeed, ShardFeed
from shardify._loading.samples import Surroundings
from shardify._loading.selection import SelectedPlan, Selection
from shardify._loading.stages import ReadStage
from shardify._sampling.options import SamplingOptions
from shardify._sampling.population import Population
from shardify._sampling.state import Cursor
from shardify._schema.fields import Field
from shardify._stats.variable_genes import HighlyVariable
from shardify._store.catalog import Catalog
from shardify._store.shard_set import ShardSet, catalog_of, review_edits, stored_obs
from shardify._store.totals import check_totals

if TYPE_CHECKING:
    from shardify._schema.schema import Schema

_BUFFER_SAMPLES = 16_384
_BUFFER_BYTES = 512 << 20
_LARGE_SAMPLE = 1 << 20
_LARGE_BUFFER_BYTES = 128 << 20
"""A large sample is a long read by itself, so a buffer of many gains little."""

_POOLED_LOANS = 4096
"""Blocks for a burst must outlast the lull after it, or the heap fragments as they come and go."""


@dataclass(frozen=True, eq=False)
class Wanted:
    """What a batch is to hold, as the user named it."""

    fields: tuple[str, ...] | None
    genes: Iterable[str] | HighlyVariable | None
    recipe: Recipe


def default_buffer(sample_bytes: int) -> int:
    budget = _BUFFER_BYTES if sample_bytes < _LARGE_SAMPLE else _LARGE_BUFFER_BYTES
    return min(max(budget // sample_bytes, 1), _BUFFER_SAMPLES)


def choose_fields(stored: Sequence[Field], names: tuple[str, ...] | None) -> tuple[Field, ...]:
    if names is None:
        return tuple(field for field in stored if not field.on_request)
    known = {field.name: field for field in stored}
    if not names:
        raise InputError("fields is empty. Name some, or leave it out.")
    for name in names:
        if name not in known:
            raise InputError(f"There is no field {name!r}. {suggest(name, known)}")
    return tuple(known[name] for name in names)


def obs_columns(batches: BatchMaker) -> list[str]:
    return list(dict.fromkeys([*batches.recipe.obs, *batches.collation().needs_obs]))


def read_stage(
    feed: Feed, batches: BatchMaker, obs: dict[str, np.ndarray], sample_bytes: int
) -> ReadStage:
    context = batches.context
    fields = {field.name: field for field in context.fields}
    around = Surroundings(feed, fields, context.n_genes, obs, Pool(_POOLED_LOANS))
    return ReadStage(around, batches, sample_bytes)


def _held(feed: Feed, catalog: Catalog, population: Population) -> HeldFeed:
    check_in_memory(int(catalog.shard_sizes.sum()) * len(population) // len(catalog))
    return HeldFeed(feed, population.ascending(np.arange(len(population))))


def _schema(shards: ShardSet) -> "Schema":
    return shards.schema


def shard_loader(
    shards: ShardSet,
    selection: Selection,
    sampling: SamplingOptions,
    wanted: Wanted,
    running: RuntimeOptions,
    place: tuple[Any, Any],
    in_memory: bool,
) -> Loader:
    catalog = catalog_of(shards)
    manifest = catalog.manifest
    schema = partial(_schema, shards)
    review_edits(shards)
    genes = choose_genes(wanted.genes, schema, shards.gene_statistics)
    review_variable(wanted.genes, shards, selection)
    plan_for = partial(SelectedPlan, shards, selection, sampling)
    cursor = Cursor(
        [part.id for part in manifest.parts], plan_for, genes_digest(wanted.genes, genes)
    )
    course = EpochState(cursor, *place)
    for remark in cursor.plan().remarks():
        warn(remark)

    context = ShardSetInfo(
        fields=choose_fields(manifest.fields, wanted.fields),
        classes=manifest.classes,
        values=manifest.values,
        n_genes=catalog.width,
        genes=genes,
        panels=catalog.panels,
        schema=schema,
        statistics=partial(default_medians, shards, selection.where is not None),
    )
    check_measured(context, lambda: catalog.panels_of(selection.rows(shards)))
    batches, obs = BatchMaker(wanted.recipe, context), {}
    if columns := obs_columns(batches):
        obs = obs_arrays(stored_obs(shards, columns), shards.schema.encoders)

    if batches.collation().needs_totals:
        check_totals(catalog)
    source = ShardFeed(catalog, selection, context.fields, batches.collation().needs_totals)
    feed = _held(source, catalog, cursor.plan().population) if in_memory else source
    read = read_stage(feed, batches, obs, catalog.sample_bytes)
    return Loader(course, read, running, source.reads)
