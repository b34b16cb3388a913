"""`wds_loader(adata, like=...)`: batches from an AnnData, aligned to a model's genes and classes.

The converter's resolver aligns the AnnData, and the converter's encoder turns each window's rows
into records. From there on, everything runs as it does for shards.
"""

import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, listing, suggest, warn
from shardify._loading.batches import obs_arrays
from shardify._loading.build import assemble_loader, choose_fields, choose_genes
from shardify._loading.checks import check_genes_measured
from shardify._loading.epoch_state import EpochState
from shardify._loading.loader import Loader
from shardify._loading.options import BatchOptions, RuntimeOptions
from shardify._loading.readers import Reader, WindowRequest, already_read
from shardify._resolve.options import ResolveOptions
from shardify._resolve.outcome import ColumnMap
from shardify._resolve.resolver import Resolver
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.state import Cursor
from shardify._schema.classes import UNKNOWN
from shardify._schema.fields import MATRIX, Field, column_orders
from shardify._schema.schema import Schema
from shardify._sources.base import Source, Workspace
from shardify._sources.cells.formats.anndata_object import LiveAnnData
from shardify._sources.cells.source import CellObject
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions
from shardify._store.codec import row_codec
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece, join
from shardify._store.edits import check_gene_rows
from shardify._store.gene_passes import statistics_suffice
from shardify._store.shard_set import ShardSet, check_gene_tables, open_shards
from shardify._tables.values import text_of
from shardify._write.passes.records import encode_block, reordered

_WORKSPACE = Workspace(2**30, Path())
"""Its folder is never used, since a matrix that can be read by row needs no scratch files."""


def anndata_loader(
    adata: Any,
    like: Any,
    layer: str | None,
    sampling: SamplingOptions,
    batch: BatchOptions,
    runtime: RuntimeOptions,
) -> Loader:
    model = _open_model(like)
    known = model if isinstance(model, Schema) else model.schema
    wanted = choose_fields(known.fields, batch.fields)
    extras = [field for field in wanted if field.name != MATRIX or field.kind != "sparse"]
    read = ReadOptions(
        counts=layer,
        layer=tuple(field.name for field in extras if field.kind == "sparse"),
        obsm=tuple(field.name for field in extras if field.kind != "sparse"),
    )
    (source,) = discover([adata], read).sources
    assert isinstance(source, CellObject)
    source = replace(source, live=_RowMajorAnnData(adata))
    resolver = Resolver([source], ResolveOptions(read=read), like=known)
    outcome = resolver.preview()
    schema, labels = outcome.schema, outcome.assignment.labels.astype(np.int64)
    vocabulary = resolver.vocabulary

    known_schema, statistics = partial(_constant, known), partial(_model_statistics, model)
    genes, digest = choose_genes(batch.genes, known_schema, statistics)
    info = ShardSetInfo(
        fields=choose_fields(resolver.fields, tuple(field.name for field in wanted)),
        classes=schema.classes,
        values=schema.values,
        n_genes=len(vocabulary.var) if vocabulary else 0,
        genes=genes,
        panels=outcome.panels,
        schema=known_schema,
        statistics=statistics,
    )
    check_genes_measured(info, lambda: np.zeros(1, np.int64))

    # A hash of the cells' names stands in for a part's id, so that a state resumes only on them.
    part_id = hashlib.sha256("\0".join(outcome.obs.index).encode()).hexdigest()[:16]
    plan = Plan(Population.from_labels(schema.classes, labels), sampling)
    cursor = Cursor([part_id], partial(_constant, plan), digest)
    epochs = EpochState(cursor, runtime.rank, runtime.world_size)
    fields, column_maps = tuple(resolver.fields), vocabulary.maps[0] if vocabulary else {}
    reader = _AnnDataReader(source, fields, column_maps, labels, info)
    read_obs = partial(_read_obs, outcome.obs, known)
    return assemble_loader(epochs, info, batch, runtime, read_obs, lambda needs_totals: reader)


def _constant(value: Any, *_: Any) -> Any:
    """Return `value`. Unlike a lambda, `partial(_constant, value)` can be pickled for workers."""
    return value


def _open_model(like: Any) -> Schema | ShardSet:
    """Return the schema or the shard set that `like=` names."""
    if like is None:
        raise InputError(
            "An AnnData is served aligned to the genes and classes that a model knows. Pass like=, "
            "a shard set or its saved schema. To train on it, convert it first."
        )
    if isinstance(like, Schema):
        return like
    if isinstance(like, str | os.PathLike) and Path(like).expanduser().is_file():
        return Schema.load(Path(like).expanduser())
    shards = open_shards(like)
    check_gene_tables(shards)
    return shards


def _model_statistics(
    like: Schema | ShardSet, batch: str | None = None, where: Any = None
) -> pd.DataFrame:
    """Return the gene statistics of the model's cells, never those of the AnnData."""
    if isinstance(like, ShardSet):
        return like.gene_statistics(batch, where=where)
    if where is not None:
        raise InputError(
            "HighlyVariable(where=) chooses among the model's cells, and a schema has none. Pass "
            "the shard set as like=, or the training loader's genes: genes=loader.var.index."
        )
    if like.statistics is None or not statistics_suffice(like.statistics, batch):
        raise InputError(
            "This schema was saved without those gene statistics. Run `shardify stats`, or call "
            "shards.gene_statistics(), before saving it."
        )
    assert like.var is not None
    check_gene_rows("the schema's var or statistics", like.statistics, like.var)
    return like.statistics


def _read_obs(obs: pd.DataFrame, known: Schema, columns: list[str]) -> dict[str, np.ndarray]:
    """Return obs columns in the model's codes, and warn where the model has no code."""
    for name in columns:
        if name not in obs:
            raise InputError(f"The AnnData has no obs column {name!r}. {suggest(name, obs)}")
    frame = obs[columns]
    texts = [name for name, column in frame.items() if column.dtype.kind not in "biuf"]
    if uncoded := [name for name in texts if name not in known.encoders]:
        warn(
            f"like= has no encoder for {listing(uncoded)}, so the codes in batch['obs'] follow "
            "from this AnnData alone, and are not those that a model was trained on. To fix them, "
            "make the column categorical before converting."
        )
    arrays = obs_arrays(frame, known.encoders)
    # The resolver has already warned of unseen labels.
    for name in [name for name in frame if name in known.encoders and name not in known.label]:
        if len(unseen := text_of(frame[name][arrays[name] == UNKNOWN]).categories):
            warn(
                f"like= has no code for the {name!r} values {listing(unseen)}, so they are -1 in "
                "batch['obs']."
            )
    return arrays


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


class _AnnDataReader(Reader):
    """Encodes rows as the converter would, so that collators get exactly what shards would give."""

    def __init__(
        self,
        source: Source,
        fields: tuple[Field, ...],
        column_maps: dict[str, ColumnMap],
        labels: np.ndarray,
        info: ShardSetInfo,
    ) -> None:
        super().__init__(source.nbytes() // len(labels))
        self._source, self._fields, self._column_maps = source, fields, column_maps
        self._labels, self._info = labels, info
        self._orders = column_orders(source.fields(), fields)

    def request(self, numbers: np.ndarray) -> WindowRequest:
        """Read and encode the rows at once. A sample's number is its row of the AnnData."""
        rows, picks = np.unique(numbers, return_inverse=True)
        source, fields, buffers, measures = self._source, self._fields, [], []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            for block in source.read(int(run[0]), int(run[-1]) + 1, _WORKSPACE):
                ordered = reordered(block, self._orders)
                records = encode_block(
                    ordered, fields, self._column_maps, self._info.n_genes, source.name
                )
                buffers.append(join(records.pieces).buffer)
                measures.append(records.info)
        per_row = np.concatenate(measures)
        not_counts = per_row["needs"][:, :1].sum(axis=1) & (
            row_codec.NEGATIVE | row_codec.FRACTIONAL
        )
        if self._info.values == "counts" and not_counts.any():
            raise InputError(
                f"Row {rows[not_counts.argmax()]:,} of the AnnData holds values that are not "
                "counts. Name the counts with layer=."
            )
        data = np.concatenate([*buffers, np.zeros(SLACK, np.uint8)])
        piece = Piece.of_ends(data, per_row["size"].cumsum())
        start = partial(already_read, SampleBuffer.of_records(piece, MemberSlots(fields)))
        # One input has one gene panel, so every row's panel is 0.
        panels_of = partial(np.zeros_like, dtype=np.int64)
        labels, totals = self._labels[numbers], per_row["total"][picks]
        return WindowRequest(picks, numbers, labels, totals, panels_of, start)
