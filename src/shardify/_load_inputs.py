"""`wds_loader(inputs, like=...)`: batches from an AnnData or files, in a model's genes and codes.

The converter's resolver aligns the inputs, and `_read_inputs.py` turns each window's rows into
records. From there on, everything runs as it does for shards.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, suggest, warn
from shardify._core.urls import remote_access
from shardify._loading.build import assemble_loader, choose_fields, choose_genes
from shardify._loading.checks import check_genes_measured, warn_of_missing_codes
from shardify._loading.epoch_state import EpochState
from shardify._loading.loader import Loader
from shardify._loading.options import BatchOptions, RuntimeOptions
from shardify._loading.selection import Selection
from shardify._loading.sets.batches import coded_columns
from shardify._loading.sets.options import Sets
from shardify._loading.sets.plan import SetsPlan
from shardify._loading.sets.runs import frame_runs
from shardify._open import model_statistics, open_model
from shardify._read_inputs import InputReader
from shardify._resolve.options import ResolveOptions
from shardify._resolve.resolver import Resolver
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.state import Cursor
from shardify._schema.fields import MATRIX, Field, is_modality
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.cells.formats.anndata_object import LiveAnnData
from shardify._sources.cells.source import CellObject, CellSource
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions
from shardify._sources.stored.shards import ShardsInput
from shardify._store.obs.codes import ObsInMemory, batch_values

_EVERY_ROW = Selection("all", None)


def input_loader(
    inputs: Any,
    like: Any,
    layer: str | None,
    storage_options: Mapping[str, Any] | None,
    sampling: SamplingOptions,
    batch: BatchOptions,
    runtime: RuntimeOptions,
    sets: Sets | None,
) -> Loader:
    if like is None:
        raise InputError(
            "An AnnData is served aligned to the genes and classes that a model knows. Pass like=, "
            "a shard set or its saved schema. To train on it, convert it first."
        )
    model = open_model(like, storage_options)
    known = model if isinstance(model, Schema) else model.schema
    wanted = choose_fields(known.fields, batch.fields)
    with remote_access(storage_options):
        sources, read = _open_sources(inputs, layer, wanted)
        resolver = Resolver(sources, ResolveOptions(read=read), like=known)
        outcome = resolver.preview()
        reader = InputReader(sources, resolver, outcome, storage_options)
    obs = outcome.obs.whole()
    schema, labels = outcome.schema, outcome.assignment.labels.astype(np.int64)

    known_schema, statistics = partial(_constant, known), partial(model_statistics, model)
    genes, digest = choose_genes(batch.genes, known_schema, statistics)
    info = ShardSetInfo(
        fields=choose_fields(resolver.fields, tuple(field.name for field in wanted)),
        classes=schema.classes,
        values=schema.values,
        n_genes=0 if schema.var is None else len(schema.var),
        genes=genes,
        panels=outcome.panels,
        schema=known_schema,
        statistics=statistics,
    )
    check_genes_measured(
        info, lambda: np.bincount(outcome.source_panels, resolver.sizes).astype(np.int64)
    )

    # A hash of the cells' names stands in for a part's id, so that a state resumes only on them.
    part_id = hashlib.sha256("\0".join(obs.index).encode()).hexdigest()[:16]
    if sets:
        runs = frame_runs(obs, labels, sets, replace(known, classes=schema.classes))
        plan: Plan = SetsPlan(runs, sets, _EVERY_ROW, sampling, known_schema)
        for message in plan.warnings().values():
            warn(message)
        batch = replace(batch, sets=sets.shaper(coded_columns(obs, known.encoders)))
    else:
        plan = Plan(Population.from_labels(schema.classes, labels), sampling)
    cursor = Cursor([part_id], partial(_constant, plan), digest)
    epochs = EpochState(cursor, runtime.rank, runtime.world_size)
    read_obs = partial(_read_obs, obs, schema, known)
    return assemble_loader(epochs, info, batch, runtime, read_obs, lambda needs_totals: reader)


def _constant(value: Any, *_: Any) -> Any:
    """Return `value`. Unlike a lambda, `partial(_constant, value)` can be pickled for workers."""
    return value


def _open_sources(
    inputs: Any, counts: str | None, wanted: Sequence[Field]
) -> tuple[list[Source], ReadOptions]:
    """Return the inputs' sources, and the options with which they give the `wanted` fields."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    extras = [field for field in wanted if field.name != MATRIX or field.kind != "sparse"]
    layers = tuple(field.name for field in extras if field.kind == "sparse")
    arrays = [field for field in extras if field.kind != "sparse"]
    read = ReadOptions(counts=counts, layer=layers, obsm=tuple(field.name for field in arrays))
    if any(map(is_modality, arrays)) and not any(hasattr(item, "obs_names") for item in items):
        # An h5mu file gives its modalities unasked. Other inputs have them in obsm.
        unasked = replace(read, obsm=tuple(f.name for f in arrays if not is_modality(f)))
        found = discover(items, unasked).sources
        if {f.name for f in arrays} <= {f.name for source in found for f in source.fields()}:
            return found, unasked
    sources = discover(items, read).sources
    for source in sources:
        if isinstance(source, ShardsInput):  # As an input, it would give all its splits at once.
            raise InputError(
                f"{source.path} is a shard set, and wds_loader takes patterns and @lists only of "
                "inputs that are not converted. Pass the shard sets' folders or URLs as a list."
            )
        if not isinstance(source, CellSource) and source.genes() is None:
            raise InputError(
                f"{source.name} does not hold cells, and only cells can be loaded without "
                "converting them. Convert it with --like."
            )
    return [
        replace(s, live=_RowMajorAnnData(s.live.adata)) if isinstance(s, CellObject) else s
        for s in sources
    ], read


def _read_obs(
    frame: pd.DataFrame, schema: Schema, known: Schema, columns: list[str]
) -> dict[str, np.ndarray]:
    """Return obs columns in the model's codes, and warn where the model has no code."""
    for name in columns:
        if name not in frame:
            raise InputError(f"These cells have no obs column {name!r}. {suggest(name, frame)}")
    obs = ObsInMemory(frame)
    warn_of_missing_codes(obs, columns, known)
    return {name: batch_values(obs, name, schema.encoders) for name in columns}


class _RowMajorAnnData(LiveAnnData):
    """Turns a CSC matrix into CSR once, in memory, since every window reads a few of its rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowMajorAnnData, (self.adata,)

    def value(self, key: str) -> Any:
        super().value(key)
        with self._lock:
            value = self._values[key]
            if getattr(value, "format", None) == "csc":
                loaded = value.to_memory() if hasattr(value, "to_memory") else value
                self._values[key] = loaded.tocsr()
            return self._values[key]
