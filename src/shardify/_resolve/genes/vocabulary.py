"""One list of genes for all inputs, and where each input's columns go in it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, warn
from shardify._resolve.genes import positions
from shardify._resolve.genes.census import Census
from shardify._resolve.genes.findings import report_genes
from shardify._resolve.genes.ids import gene_flags
from shardify._resolve.genes.lists import read_gene_list, share_of
from shardify._resolve.genes.merging import check_overlap, merge_features, widely_measured
from shardify._resolve.genes.table import GeneTable
from shardify._resolve.genes.var import build_var, our_columns
from shardify._resolve.options import GeneOptions
from shardify._resolve.outcome import GENE, MITOCHONDRIAL, ColumnMap
from shardify._schema.fields import MATRIX
from shardify._schema.schema import Schema
from shardify._sources.base import Source


@dataclass(frozen=True)
class Vocabulary:
    """The genes of a shard set. Every sequence has an entry for each source.

    Attributes:
        maps: By sparse field. Equal maps are one object.
        panels: bool, the distinct sets of measured genes by the rows of `var`.
        source_panels: A row of `panels`.
        knows_mito: Whether any of its columns is recognised as mitochondrial.
        values, matrices: What its `Genes` said, or None if it has none.
        findings: JSON-able facts for the manifest.
    """

    var: pd.DataFrame
    maps: list[dict[str, ColumnMap]]
    panels: np.ndarray
    source_panels: tuple[int, ...]
    knows_mito: tuple[bool, ...]
    values: tuple[str | None, ...]
    matrices: tuple[str | None, ...]
    findings: dict[str, Any]


@dataclass(frozen=True)
class _Base:
    """The genes that come first, in their order. If it is `closed` there are no others."""

    genes: GeneTable
    origin: str = ""
    closed: bool = False
    embeddings: np.ndarray | None = None


def resolve_genes(
    sources: Sequence[Source],
    organisms: Sequence[str | None],
    options: GeneOptions,
    previous: Schema | None,
    *,
    frozen: bool,
    id_column: str | None = None,
    appending: bool = False,
) -> Vocabulary | None:
    """Decide the genes, or give None if no source has any.

    Args:
        organisms: Each source's one organism, where its obs gives it.
        previous: The schema that is appended to or, if `frozen`, the one of `--like`.
        id_column: The var column that `--gene-ids` names.
        appending: An append inherits `id_column`, so none of its inputs need have that column.
    """
    stored = None if previous is None else previous.var
    if frozen and options.gene_positions:
        raise InputError("--like and --gene-positions conflict: --like brings its own positions.")
    census = Census(id_column)
    for source, organism in zip(sources, organisms, strict=True):
        census.add(source, organism)
    if not census.layouts:
        if options.genes or options.gene_positions:
            warn("No input has genes, so --genes and --gene-positions have no effect.")
        return None

    census.check_id_column(required=not appending)
    base = _base(options, stored, frozen, census)
    table, rows = merge_features(base.genes, census)
    if base.closed or (options.genes or "").lower() != "union":
        check_overlap(census, table, rows, len(base.genes), base.origin, base.closed)
    kept = _select(table, rows, census, base, options)
    columns = np.full(len(table), -1, np.int32)
    columns[kept] = np.arange(len(kept))
    targets = columns[rows]

    # Genes that are not kept are placed and flagged too: they count towards a cell's totals.
    placement = positions.place(table, rows, census.columns, options.gene_positions, stored)
    if placement is not None:
        table = replace(table, symbols=placement.symbols_for(table))
    flags = _flags(table, placement, stored)
    findings: dict[str, Any] = {}
    if frozen and stored is not None:
        var = stored
    else:
        ours = our_columns(table[kept], flags.iloc[kept], base.embeddings)
        if placement is not None:
            findings["positions"] = placement.report(table, kept)
            ours = ours.join(placement.columns(table, kept, options.position_tolerance, ours.index))
        var = build_var(ours, census.columns, targets, stored)

    mito = flags["mito"].to_numpy()[rows]
    marks = np.where(census.features.is_gene, GENE + MITOCHONDRIAL * mito, 0).astype(np.uint8)
    if not table.is_gene[kept].any():
        # Only peaks or antibodies are stored, so a multiome's genes are not what to scale them by.
        marks = np.where(census.features.is_gene, 0, GENE).astype(np.uint8)
    findings |= report_genes(census, var, targets, marks > 0, base.origin if base.closed else None)
    return _by_source(census, var, targets, marks, findings)


def _base(options: GeneOptions, stored: pd.DataFrame | None, frozen: bool, census: Census) -> _Base:
    if stored is not None:
        closed = frozen or (options.genes or "union").lower() != "union"
        origin = (options.like or "the schema") if frozen else "the shard set"
        return _Base(GeneTable.of_var(stored), origin, closed)
    if frozen:
        raise InputError(f"{options.like or 'The schema'} has no genes to align these cells to.")
    if options.genes is None or share_of(options.genes) is not None:
        return _Base(GeneTable.of(np.empty(0, object)))
    listed = read_gene_list(options.genes)
    return _Base(listed.genes.typed_like(census.features), options.genes, True, listed.embeddings)


def _select(
    table: GeneTable, rows: np.ndarray, census: Census, base: _Base, options: GeneOptions
) -> np.ndarray:
    """The rows of the table that are stored."""
    if base.closed:
        return np.arange(len(base.genes))
    share = share_of(options.genes)
    if not share:
        return np.arange(len(table))
    kept = np.flatnonzero(widely_measured(census, table, rows, share))
    if not len(kept):
        raise InputError(
            f"--genes {options.genes} leaves no gene. Give a smaller share, such as --genes 0.5."
        )
    return kept


def _flags(
    table: GeneTable, placement: positions.Placement | None, stored: pd.DataFrame | None
) -> pd.DataFrame:
    flags = gene_flags(table.ids, table.symbols)
    if placement is not None:
        flags["mito"] |= placement.mitochondrial
    if stored is not None:
        flags["mito"][: len(stored)] |= stored["mito"].to_numpy(bool)
    is_gene = table.is_gene
    return pd.DataFrame({"is_gene": is_gene} | {k: flag & is_gene for k, flag in flags.items()})


def _by_source(
    census: Census,
    var: pd.DataFrame,
    targets: np.ndarray,
    marks: np.ndarray,
    findings: dict[str, Any],
) -> Vocabulary:
    # A feature of -1 takes the last entry.
    targets, marks = np.append(targets, np.int32(-1)), np.append(marks, np.uint8(0))
    distinct_maps: dict[bytes, ColumnMap] = {}
    distinct_panels: dict[bytes, int] = {}

    def column_map(features: np.ndarray) -> ColumnMap:
        # A matrix without genes is totalled over all its features.
        flags = marks[features] if marks[features].any() else np.full(len(features), GENE, np.uint8)
        made = ColumnMap(targets[features], flags)
        digest = hashlib.sha1(made.targets.tobytes() + made.flags.tobytes()).digest()
        return distinct_maps.setdefault(digest, made)

    def panel(maps: dict[str, ColumnMap]) -> int:
        measured = np.zeros(len(var) + 1, bool)
        if maps:
            measured[maps[MATRIX].targets] = True
        bits = np.packbits(measured[:-1]).tobytes()
        return distinct_panels.setdefault(bits, len(distinct_panels))

    by_layout = [
        {name: column_map(features) for name, features in layout.features.items()}
        for layout in census.layouts
    ]
    maps = [{} if given is None else by_layout[given.layout] for given in census.inputs]
    source_panels = tuple(map(panel, maps))
    packed = np.array([np.frombuffer(bits, np.uint8) for bits in distinct_panels])
    return Vocabulary(
        var=var,
        maps=maps,
        panels=np.unpackbits(packed, axis=1, count=len(var)).view(bool),
        source_panels=source_panels,
        knows_mito=tuple(bool(m and (m[MATRIX].flags & MITOCHONDRIAL).any()) for m in maps),
        values=tuple(None if given is None else given.values for given in census.inputs),
        matrices=tuple(None if given is None else given.matrix for given in census.inputs),
        findings=findings,
    )
