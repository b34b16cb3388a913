"""Serving an AnnData that is in memory, aligned to a schema. It needs both halves."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, listing, suggest, warn
from shardify._loading.batches import BatchMaker, obs_arrays
from shardify._loading.build import Wanted, choose_fields, obs_columns, read_stage
from shardify._loading.epoch_state import EpochState
from shardify._loading.gene_choice import check_measured, choose_genes, genes_digest
from shardify._loading.loader import Loader, RuntimeOptions
from shardify._loading.readers import Feed, Reads, Request, at_hand
from shardify._resolve.options import ResolveOptions
from shardify._resolve.outcome import ColumnMap
from shardify._resolve.resolver import Resolver
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.state import Cursor
from shardify._schema.classes import UNKNOWN
from shardify._schema.encoders import text_of
from shardify._schema.fields import MATRIX, Field, column_orders
from shardify._schema.schema import Schema
from shardify._sources.base import Source, Workspace
from shardify._sources.cells.objects import Live
from shardify._sources.cells.source import CellObject
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions
from shardify._store.codec import row_codec
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece, join
from shardify._store.edits import check_gene_rows
from shardify._store.gene_passes import serves
from shardify._store.shard_set import ShardSet, check_gene_tables, open_shards
from shardify._write.records import encode_block, reordered

_WORKSPACE = Workspace(2**30, Path())
"""Matrices that go by row use no scratch files."""


class _ByRow(Live):
    """Turns a CSC matrix into CSR once, in memory, since every window reads a few of its rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _ByRow, (self.adata,)

    def value(self, key: str) -> Any:
        super().value(key)
        with self._lock:
            value = self._values[key]
            if getattr(value, "format", None) == "csc":
                loaded = value.to_memory() if hasattr(value, "to_memory") else value
                self._values[key] = loaded.tocsr()
            return self._values[key]


@dataclass(frozen=True, eq=False)
class _SourceFeed(Feed):
    """Encodes rows as the converter would, so that they reach collators exactly as shards do."""

    source: Source
    fields: tuple[Field, ...]
    maps: dict[str, ColumnMap]
    width: int
    labels: np.ndarray
    counts: bool
    orders: dict[str, list[int]]

    def panels_of(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows), np.int64)

    def request(self, numbers: np.ndarray) -> Request:
        rows, picks = np.unique(numbers, return_inverse=True)
        name, buffers, facts = self.source.name, [], []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            for block in self.source.read(int(run[0]), int(run[-1]) + 1, _WORKSPACE):
                ordered = reordered(block, self.orders)
                records = encode_block(ordered, self.fields, self.maps, self.width, name)
                buffers.append(join(records.pieces).buffer)
                facts.append(records.facts)
        known = np.concatenate(facts)
        others = known["needs"][:, 0] & (row_codec.NEGATIVE | row_codec.FRACTIONAL)
        if self.counts and others.any():
            raise InputError(
                f"Row {rows[others.argmax()]:,} of the AnnData holds values that are not counts. "
                "Name the counts with layer=."
            )
        buffer = np.concatenate([*buffers, np.zeros(SLACK, np.uint8)])
        scanned = SampleBuffer.of_records(
            Piece.of_ends(buffer, known["size"].cumsum()), MemberSlots(self.fields)
        )
        totals = known["total"][picks]
        return Request(picks, numbers, self.labels[numbers], totals, partial(at_hand, scanned))


def _given(value: Any, _: Any = None) -> Any:
    return value


def _statistics(
    like: Schema | ShardSet, batch: str | None = None, where: Any = None
) -> pd.DataFrame:
    """Those of the model's cells, never of the query's."""
    if isinstance(like, ShardSet):
        return like.gene_statistics(batch, where=where)
    if where is not None:
        raise InputError(
            "HighlyVariable(where=) chooses among the model's cells, and a schema has none. Pass "
            "the shard set as like=, or the training loader's genes: genes=loader.var.index."
        )
    if like.statistics is None or not serves(like.statistics, batch):
        raise InputError(
            "This schema was saved without those gene statistics. Run `shardify stats`, or call "
            "shards.gene_statistics(), before saving it."
        )
    assert like.var is not None
    check_gene_rows("the schema's var or statistics", like.statistics, like.var)
    return like.statistics


def _model(like: Any) -> Schema | ShardSet:
    if like is None:
        raise InputError(
            "An AnnData is served aligned to the genes and classes that a model knows. Pass like=, "
            "a shard set or its saved schema. To train on it, convert it first."
        )
    if isinstance(like, Schema):
        return like
    if isinstance(like, str | os.PathLike) and Path(like).expanduser().is_file():
        return Schema.load(Path(like).expanduser())
    return open_shards(like)


def _source(adata: Any, options: ResolveOptions) -> Source:
    (source,) = discover([adata], options.read).sources
    assert isinstance(source, CellObject)
    return replace(source, live=_ByRow(adata))


def _name_of(cells: pd.Index) -> str:
    """What tells a state of these cells from one of others."""
    return hashlib.sha256("\0".join(cells).encode()).hexdigest()[:16]


def _obs(frame: pd.DataFrame, known: Schema) -> dict[str, np.ndarray]:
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


def adata_loader(
    adata: Any,
    like: Any,
    layer: str | None,
    sampling: SamplingOptions,
    wanted: Wanted,
    running: RuntimeOptions,
) -> Loader:
    model = _model(like)
    if isinstance(model, ShardSet):
        check_gene_tables(model)
    known = model if isinstance(model, Schema) else model.schema
    extras = [field for field in choose_fields(known.fields, wanted.fields) if field.name != MATRIX]
    read = ReadOptions(
        counts=layer,
        layer=tuple(field.name for field in extras if field.kind == "sparse"),
        obsm=tuple(field.name for field in extras if field.kind != "sparse"),
    )
    options = ResolveOptions(read=read)
    source = _source(adata, options)
    resolver = Resolver([source], options, like=known)
    outcome = resolver.preview()
    schema, labels = outcome.schema, outcome.assignment.labels.astype(np.int64)
    assert resolver.vocabulary is not None
    statistics = partial(_statistics, model)
    context = ShardSetInfo(
        fields=choose_fields(resolver.fields, wanted.fields),
        classes=schema.classes,
        values=schema.values,
        n_genes=len(resolver.vocabulary.var),
        genes=choose_genes(wanted.genes, partial(_given, known), statistics),
        panels=outcome.panels,
        schema=partial(_given, known),
        statistics=statistics,
    )
    check_measured(context, lambda: np.zeros(1, np.int64))
    batches = BatchMaker(wanted.recipe, context)
    for column in obs_columns(batches):
        if column not in outcome.obs:
            raise InputError(
                f"The AnnData has no obs column {column!r}. {suggest(column, outcome.obs)}"
            )
    obs = _obs(outcome.obs[obs_columns(batches)], known)
    maps, counts = resolver.vocabulary.maps[0], schema.values == "counts"
    fields = tuple(resolver.fields)
    orders = column_orders(source.fields(), fields)
    feed = _SourceFeed(source, fields, maps, context.n_genes, labels, counts, orders)
    plan = Plan(Population.from_labels(schema.classes, labels), sampling)
    digest = genes_digest(wanted.genes, context.genes)
    course = EpochState(Cursor([_name_of(outcome.obs.index)], partial(_given, plan), digest), 0, 1)
    sample_bytes = source.nbytes() // len(labels)
    return Loader(course, read_stage(feed, batches, obs, sample_bytes), running, Reads())
