"""Assembling a `Loader` from checked options.

`shard_loader` prepares a shard set, and `_load_inputs.py` prepares unconverted inputs. Both end in
`assemble_loader`.
"""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from shardify._collate.base import ShardSetInfo, check_keys
from shardify._collate.cells import MatrixCollator
from shardify._collate.dense import Dense
from shardify._core.errors import InputError, suggest, warn
from shardify._core.shared import node_shared
from shardify._loading import checks
from shardify._loading.batches import BatchMaker
from shardify._loading.devices import DenseOnDevice
from shardify._loading.epoch_state import EpochState
from shardify._loading.loader import Loader
from shardify._loading.options import BatchOptions, Genes, RuntimeOptions
from shardify._loading.readers import InMemoryReader, Reader, ShardReader
from shardify._loading.selection import SelectedPlan, Selection
from shardify._loading.sets.batches import KEYS, coded_columns
from shardify._loading.sets.options import Sets
from shardify._loading.stages import ReadStage
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.state import Cursor
from shardify._schema.fields import Field
from shardify._stats.variable_genes import HighlyVariable, variable_columns
from shardify._store.mix.catalog import MixedCatalog
from shardify._store.obs.versions import obs_versions
from shardify._store.shard_set import ShardSet, catalog_of, check_edits, obs_of
from shardify._store.totals import check_totals

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

_BUFFER_SAMPLES = 16_384
_BUFFER_BYTES = 512 << 20
_LARGE_SAMPLE = 1 << 20
_LARGE_BUFFER_BYTES = 128 << 20
"""The budget for large samples. Each is a long read by itself, so buffering many gains little."""


def default_shuffle_buffer(shards: ShardSet) -> int:
    """Return the default `shuffle_buffer`. It goes by first parts, so appends keep it."""
    sample_bytes = max(one.manifest.parts[0].sample_bytes for one in catalog_of(shards).sets())
    budget = _BUFFER_BYTES if sample_bytes < _LARGE_SAMPLE else _LARGE_BUFFER_BYTES
    return min(max(budget // sample_bytes, 1), _BUFFER_SAMPLES)


def shard_loader(
    shards: ShardSet,
    selection: Selection,
    sampling: SamplingOptions,
    batch: BatchOptions,
    runtime: RuntimeOptions,
    sets: Sets | None = None,
) -> Loader:
    catalog = catalog_of(shards)
    manifest = catalog.manifest
    check_edits(shards)
    # Reading the schema needs pandas, so it waits until it is used. A lambda would not pickle.
    schema = partial(getattr, shards, "schema")
    genes, digest = choose_genes(batch.genes, schema, shards.gene_statistics)
    checks.warn_of_leaky_genes(batch.genes, shards, selection)

    plan_for: Callable[[int], Plan] = partial(SelectedPlan, shards, selection, sampling)
    if sets:
        from shardify._loading.sets.plan import shard_plan  # It imports pandas.

        plan_for = partial(shard_plan, shards, sets, selection, sampling)
        no_rows = obs_of(shards, batch.obs).read(batch.obs, slice(0))
        batch = replace(batch, sets=sets.shaper(coded_columns(no_rows, shards.schema.encoders)))
    part_ids = [part.id for part in manifest.parts]
    codes = None
    if batch.obs and len(catalog.sets()) > 1:
        from shardify._loading.obs_codes import ObsCodes  # It imports pandas.

        codes = ObsCodes(shards, batch.obs)
    cursor = Cursor(part_ids, plan_for, digest, partial(obs_versions, manifest), codes)
    epochs = EpochState(cursor, runtime.rank, runtime.world_size)
    for message in cursor.plan().warnings().values():
        warn(message)
    checks.warn_of_mixed_kinds(shards, [*batch.obs, *cursor.plan().obs_columns])

    info = ShardSetInfo(
        fields=choose_fields(manifest.fields, batch.fields),
        classes=manifest.classes,
        values=manifest.values,
        n_genes=catalog.width,
        genes=genes,
        panels=catalog.panels,
        schema=schema,
        statistics=partial(checks.statistics_for_medians, shards, selection),
    )
    checks.check_genes_measured(info, lambda: checks.cells_by_panel(shards, selection))

    def read_obs(columns: list[str]) -> dict[str, np.ndarray]:
        from shardify._store.obs.codes import batch_values

        obs, encoders = obs_of(shards, columns), shards.schema.encoders
        if catalog.like:
            checks.warn_of_missing_codes(obs, columns, catalog.like)
        return {name: node_shared(batch_values(obs, name, encoders)) for name in columns}

    def make_reader(needs_totals: bool) -> Reader:
        if needs_totals:
            check_totals(catalog)
        # Transforms and other collators may look at genes that are not loaded.
        is_matrix = (
            isinstance(batch.collate, str | MatrixCollator) and not batch.has_per_sample_steps
        )
        stored = catalog
        if isinstance(catalog, MixedCatalog) and genes is not None and is_matrix:
            stored = catalog.with_only(genes)
        reader = ShardReader(stored, selection, info.fields, needs_totals)
        if not runtime.in_memory:
            return reader
        population = cursor.plan().population
        checks.check_in_memory(reader.bytes_held(population.sample_count))
        return InMemoryReader(reader, population.all_positions())

    loader = assemble_loader(epochs, info, batch, runtime, read_obs, make_reader)
    if "pyarrow" in sys.modules:  # Otherwise no table was read.
        from shardify._core.heap import release_freed_memory

        release_freed_memory(len(shards))
    return loader


def assemble_loader(
    epochs: EpochState,
    info: ShardSetInfo,
    batch: BatchOptions,
    runtime: RuntimeOptions,
    read_obs: Callable[[list[str]], dict[str, np.ndarray]],
    make_reader: Callable[[bool], Reader],
) -> Loader:
    """Bind the collator to the data, fetch what it needs, and check that the batches fit in memory.

    Args:
        read_obs: Returns the named obs columns, as `batch_values` does.
        make_reader: Returns the reader, given whether the collator needs each cell's total.
    """
    if batch.sets:
        check_keys(KEYS, info)
    collate = batch.collate
    is_dense = type(collate) is Dense or (isinstance(collate, str) and collate == "dense")
    if runtime.device and is_dense and not batch.has_per_sample_steps and batch.transform is None:
        collate = DenseOnDevice(collate)
    # `info` has the chosen genes. The user's own object may be a generator, which does not pickle.
    maker = BatchMaker(replace(batch, collate=collate, genes=None), info, read_obs)
    read = ReadStage(make_reader(maker.collation().needs_totals), maker)
    checks.check_memory(epochs, read, runtime)
    return Loader(epochs, read, runtime)


def choose_fields(stored: Sequence[Field], names: tuple[str, ...] | None) -> tuple[Field, ...]:
    """Return the fields that `fields=` names, or by default all but layers and obsm."""
    if names is None:
        return tuple(field for field in stored if not field.on_request)
    known = {field.name: field for field in stored}
    for name in names:
        if name not in known:
            raise InputError(f"There is no field {name!r}. {suggest(name, known)}")
    return tuple(known[name] for name in names)


def choose_genes(
    genes: Genes, schema: Callable[[], "Schema"], statistics: Callable[..., "pd.DataFrame"]
) -> tuple[np.ndarray | None, str | None]:
    """Return the stored columns that `genes=` asks for (None for all), and a digest for the state.

    Only `HighlyVariable` gets a digest, because an append can change which genes it chooses.
    `statistics` takes the arguments of `ShardSet.gene_statistics`.
    """
    if genes is None:
        return None, None
    if not isinstance(genes, HighlyVariable):
        # Use a copy: a schema caches the genes' names, and the user may have edited var since.
        columns = replace(schema()).gene_columns(genes)
        if not len(columns):
            raise InputError("genes is empty. Name some, or leave it out to load all.")
        return columns, None
    if schema().values != "counts":
        raise InputError(
            "HighlyVariable ranks genes by their counts, and these values are not counts."
        )
    columns = variable_columns(genes, statistics(genes.batch, where=genes.where), schema().var)
    return columns, hashlib.sha256(columns.astype("<i8").tobytes()).hexdigest()[:16]
