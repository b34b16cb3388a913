"""Deciding the vocabulary: one list of genes for all inputs, and where their columns go in it."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._resolve.genes.gene_map import GeneMap, adopt_organisms
from shardify._resolve.genes.inputs import InputFeatures, InputMatrix
from shardify._resolve.genes.lists import read_gene_list, required_share, with_input_kinds
from shardify._resolve.genes.matching import match_features
from shardify._resolve.genes.overlap import check_overlap, widely_measured
from shardify._resolve.genes.positions import GenePositions, find_positions
from shardify._resolve.genes.stored import with_stored_columns
from shardify._resolve.genes.table import GeneTable, gene_flags
from shardify._resolve.genes.var import build_var, our_columns, with_matched_ids
from shardify._resolve.options import GeneOptions
from shardify._resolve.outcome import GENE, MITOCHONDRIAL, ColumnMap
from shardify._schema.fields import MATRIX
from shardify._schema.genes import WITHOUT_GENES
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.stored.base import StoredInput

_MAX_EXAMPLES = 100


@dataclass(frozen=True)
class Vocabulary:
    """The genes of a shard set. Each list or tuple has an entry for each source.

    Attributes:
        maps: The `ColumnMap` of each of the source's sparse fields. Equal maps are one object.
        panels: bool, panels by genes: each distinct set of genes that a source measured.
        source_panels: The source's row of `panels`.
        knows_mito: Whether any of the source's columns is recognised as mitochondrial.
        values, matrices: `Genes.values` and `Genes.matrix`, or None for a source without genes.
        findings: What the manifest records about the genes.
    """

    var: pd.DataFrame
    maps: list[dict[str, ColumnMap]]
    panels: np.ndarray
    source_panels: tuple[int, ...]
    knows_mito: tuple[bool, ...]
    values: tuple[str | None, ...]
    matrices: tuple[str | None, ...]
    findings: dict[str, Any]


def resolve_genes(
    sources: Sequence[Source],
    organisms: Sequence[str | None],
    options: GeneOptions,
    previous: Schema | None,
    *,
    frozen: bool,
    id_column: str | None = None,
    appending: bool = False,
    gene_maps: Sequence[GeneMap] = (),
) -> Vocabulary | None:
    """Decide the vocabulary. Return None if no source has genes.

    Args:
        organisms: Each source's organism, where its obs gives exactly one.
        previous: The schema of `--like` if `frozen`, or else the one that is appended to.
        id_column: The var column that `--gene-ids` names.
        appending: An append inherits `id_column`, so none of its inputs need have that column.
        gene_maps: They apply one after another.
    """
    stored = None if previous is None else previous.var
    if frozen and options.gene_positions:
        raise InputError("--like and --gene-positions conflict: --like brings its own positions.")
    inputs = InputFeatures(id_column)
    for source, organism in zip(sources, organisms, strict=True):
        inputs.add(source, organism)
    if not inputs.lists:
        if options.genes or options.gene_positions:
            warn("No input has genes, so --genes and --gene-positions have no effect.")
        if gene_maps:
            warn("No input has genes, so --gene-map has no effect.")
        return None
    inputs.check_id_column(required=not appending)

    # The base is the genes that come first, in their order. If it is `fixed`, there are no others.
    base, origin, fixed, embeddings = GeneTable.of(np.empty(0, object)), "", False, None
    if stored is not None:
        base = GeneTable.of_var(stored)
        origin = (options.like or "the schema") if frozen else "the shard set"
        fixed = frozen or (options.genes or "union").lower() != "union"
    elif frozen:
        raise InputError(f"{options.like or 'The schema'} has no genes to align these cells to.")
    elif options.genes is not None and required_share(options.genes) is None:
        listed, embeddings = read_gene_list(options.genes)
        base, origin, fixed = with_input_kinds(listed, inputs.features), options.genes, True

    findings: dict[str, Any] = {}
    # A gene map may replace the very name that shows a gene to be mitochondrial.
    marked = gene_flags(inputs.features.ids, inputs.features.symbols) if gene_maps else {}
    for gene_map in gene_maps:
        findings["gene_map"] = gene_map.apply(inputs, base)
    table, rows, feature_ids = match_features(base, inputs)
    if gene_maps:
        adopt_organisms(inputs, table, rows)
    if fixed or (options.genes or "").lower() != "union":
        check_overlap(inputs, table, rows, len(base), origin, fixed)
    kept = np.arange(len(base)) if fixed else _selected(inputs, table, rows, options.genes)
    columns = np.full(len(table), -1, np.int32)
    columns[kept] = np.arange(len(kept))
    targets = columns[rows]  # Each feature's column in the vocabulary, or -1.

    # Genes that are not kept get positions and flags too, since they count in a cell's totals.
    positions = find_positions(table, rows, inputs.var_columns, options.gene_positions, stored)
    if positions is not None:
        symbols = np.where(table.symbols != "", table.symbols, positions.symbols)
        table = replace(table, symbols=symbols)
    flags = _flag_columns(table, positions, stored, {k: rows[v] for k, v in marked.items()})
    if frozen and stored is not None:
        var = stored
    else:
        ours = our_columns(table[kept], flags.iloc[kept], embeddings)
        if positions is not None:
            findings["positions"] = positions.report(table, kept)
            ours = ours.join(positions.columns(table, kept, options.position_tolerance, ours.index))
        # A gene that is mapped to a symbol must not get its old id back from an input's var.
        described = targets.copy()
        described[inputs.mapped[~inputs.features.stable[inputs.mapped]]] = -1
        var = build_var(ours, inputs.var_columns, described, stored)
        first, matrix = sources[0], inputs.matrices[0]
        if isinstance(first, StoredInput) and matrix and stored is None and not gene_maps:
            own, old = targets[inputs.lists[matrix.list_index].features], first.origin.schema.var
            var = with_stored_columns(var, old, own, new_positions=bool(options.gene_positions))
        var = with_matched_ids(var, feature_ids, targets)

    is_gene = inputs.features.is_gene
    if table.is_gene[kept].any():
        feature_flags = np.where(is_gene, GENE + MITOCHONDRIAL * flags["mito"].to_numpy()[rows], 0)
    else:
        # Only peaks or antibodies are stored, so they make up a cell's total, and genes do not.
        feature_flags = np.where(is_gene, 0, GENE)
    totals_genes = bool(feature_flags[is_gene].any())
    findings |= _report_genes(inputs, var, targets, origin if fixed else None, totals_genes)
    return _map_columns(inputs, var, targets, feature_flags.astype(np.uint8), findings)


def _selected(
    inputs: InputFeatures, table: GeneTable, rows: np.ndarray, which: str | None
) -> np.ndarray:
    """Return the rows of the table that `--genes WHICH` keeps, where that is not a file."""
    share = 0 if which is None else required_share(which)
    if not share:
        return np.arange(len(table))
    kept = np.flatnonzero(widely_measured(inputs, table, rows, share))
    if not len(kept):
        raise InputError(
            f"--genes {which} leaves no gene. Give a smaller share, such as --genes 0.5."
        )
    return kept


def _flag_columns(
    table: GeneTable,
    positions: GenePositions | None,
    stored: pd.DataFrame | None,
    marked: Mapping[str, np.ndarray],
) -> pd.DataFrame:
    """Return the columns `is_gene`, `mito`, `ribo` and `hb`, for every row of the table.

    `marked` has the rows that get a flag whatever their names are now.
    """
    flags = gene_flags(table.ids, table.symbols)
    for name, rows in marked.items():
        flags[name][rows] = True
    if positions is not None:
        flags["mito"] |= positions.mitochondrial
    if stored is not None:
        flags["mito"][: len(stored)] |= stored["mito"].to_numpy(bool)
    is_gene = table.is_gene
    return pd.DataFrame({"is_gene": is_gene} | {k: flag & is_gene for k, flag in flags.items()})


def _map_columns(
    inputs: InputFeatures,
    var: pd.DataFrame,
    targets: np.ndarray,
    flags: np.ndarray,
    findings: dict[str, Any],
) -> Vocabulary:
    """Turn each feature's column and `ColumnMap` flags into each source's maps and panel."""
    # Feature -1, which a layer has and the main matrix lacks, reads these last entries.
    targets, flags = np.append(targets, np.int32(-1)), np.append(flags, np.uint8(0))
    distinct_maps: dict[bytes, ColumnMap] = {}
    distinct_panels: dict[bytes, int] = {}

    def column_map(features: np.ndarray) -> ColumnMap:
        # A matrix without genes is totalled over all its features.
        own = flags[features] if flags[features].any() else np.full(len(features), GENE, np.uint8)
        digest = hashlib.sha1(targets[features].tobytes() + own.tobytes()).digest()
        return distinct_maps.setdefault(digest, ColumnMap(targets[features], own))

    def panel_number(matrix: InputMatrix | None) -> int:
        measured = np.zeros(len(var) + 1, bool)
        if matrix:
            measured[targets[inputs.lists[matrix.list_index].measured]] = True
        bits = np.packbits(measured[:-1]).tobytes()
        return distinct_panels.setdefault(bits, len(distinct_panels))

    by_list = [{k: column_map(v) for k, v in own.by_field.items()} for own in inputs.lists]
    maps = [by_list[matrix.list_index] if matrix else {} for matrix in inputs.matrices]
    source_panels = tuple(map(panel_number, inputs.matrices))
    packed = np.array([np.frombuffer(bits, np.uint8) for bits in distinct_panels])
    return Vocabulary(
        var=var,
        maps=maps,
        panels=np.unpackbits(packed, axis=1, count=len(var)).view(bool),
        source_panels=source_panels,
        knows_mito=tuple(bool(m and (m[MATRIX].flags & MITOCHONDRIAL).any()) for m in maps),
        values=tuple(matrix.values if matrix else None for matrix in inputs.matrices),
        matrices=tuple(matrix.matrix if matrix else None for matrix in inputs.matrices),
        findings=findings,
    )


def _report_genes(
    inputs: InputFeatures,
    var: pd.DataFrame,
    targets: np.ndarray,
    fixed_by: str | None,
    totals_genes: bool,
) -> dict[str, Any]:
    """Tell the user what became of the inputs' genes, and return the same as findings.

    Args:
        fixed_by: What messages call the file or schema that fixed the vocabulary, if one did.
        totals_genes: Whether a cell's total is over genes, and not over other features.
    """
    measured_in, summed = np.zeros(len(var), np.int64), np.zeros(len(var), bool)
    summed_in, cut_layers = [], set()
    for own in inputs.lists:
        n_columns = np.bincount(targets[own.measured] + 1, minlength=len(var) + 1)[1:]
        measured_in += len(own.sources) * (n_columns > 0)
        summed |= n_columns > 1
        summed_in += own.sources if (n_columns > 1).any() else []
        cut_layers |= {name for name, features in own.by_field.items() if (features < 0).any()}
    summed_genes, missing = var.index[summed], var.index[measured_in == 0]
    common = int(np.count_nonzero(measured_in == inputs.n_inputs))
    left_out = len(pd.unique(inputs.features.ids[targets < 0]))
    organisms = var["organism"].value_counts(sort=False) if "organism" in var else {}
    organisms = {str(name): int(count) for name, count in organisms.items() if count}

    if n := len(summed_genes):
        warn(
            f"{counted(n, 'gene')} {by_number(n, 'has', 'have')} several columns in "
            f"{listing(summed_in, 3)}, which are summed: {listing(summed_genes)}."
        )
    if fixed_by and (n := len(missing)):
        warn(
            f"{n:,} of the {counted(len(var), 'gene')} of {fixed_by} {by_number(n, 'is', 'are')} "
            f"in no input, and marked as not measured: {listing(missing)}."
        )
    if cut_layers:
        warn(f"Genes that the main matrix lacks are left out of {listing(sorted(cut_layers))}.")
    if left_out:
        note(
            f"{left_out:,} of the inputs' genes {by_number(left_out, 'is', 'are')} left out, "
            "but still counted in a cell's total."
        )
    if len(organisms) > 1:
        note(f"The genes are of several organisms: {_with_counts(organisms)}.")
    elif inputs.n_inputs > 1 and common < len(var):
        verb = by_number(common, "is", "are")
        note(f"{common:,} of the {counted(len(var), 'gene')} {verb} measured in every input.")
    return {
        "genes": len(var),
        "genes_in_every_input": common,
        "genes_left_out": left_out,
        "genes_summed": _examples(summed_genes),
        "genes_in_no_input": _examples(missing),
        **_report_other_features(inputs, totals_genes),
        "organisms": organisms,
    }


def _report_other_features(inputs: InputFeatures, totals_genes: bool) -> dict[str, Any]:
    """Tell the user about features that are not genes, and return the findings about them."""
    is_gene = inputs.features.is_gene
    kinds = dict(Counter(inputs.features.kinds[~is_gene].tolist()))
    if not kinds:
        return {"other_features": kinds}
    without_genes = [
        name for own in inputs.lists if not is_gene[own.features].any() for name in own.sources
    ]
    counts = _with_counts(kinds)
    if not totals_genes:
        note(
            "No stored feature is a gene, so totals, filters, tokens and statistics count these "
            f"instead: {counts}."
        )
    else:
        note(f"These features are not genes, and count in no total of genes: {counts}.")
        if without_genes:
            warn(
                f"No feature of {listing(without_genes, 3)} is a gene. The cells there are "
                "totalled over all their features, and give no tokens."
            )
    return {"other_features": kinds, WITHOUT_GENES: len(without_genes)}


def _with_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _examples(genes: pd.Index) -> dict[str, Any]:
    return {"count": len(genes), "examples": genes[:_MAX_EXAMPLES].tolist()}
