"""Bring the inputs' features into one table of genes, and check that the inputs belong together."""

from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._resolve.gene_census import Census, Layout
from shardify._resolve.gene_ids import commonest
from shardify._resolve.gene_table import AMBIGUOUS, GeneTable
from shardify._schema.errors import InputError, listing, note, warn
from shardify._schema.fields import MATRIX

POOR, DOUBTFUL = 0.1, 0.5
"""Shares of the shorter of two gene lists. Mouse and human symbols have about 1% in common."""


def merge_features(base: GeneTable, census: Census) -> tuple[GeneTable, np.ndarray]:
    """`base` followed by every other gene in the order first seen, and each feature's row."""
    features = census.features
    table, rows = base, np.empty(len(features), np.int64)
    by_symbol, ambiguous = 0, []
    # Stable ids go first, so that an input with only symbols finds them.
    for organism, by_ids in sorted(census.families, key=lambda key: (not key[1], not key[0])):
        members = census.families[organism, by_ids].features
        genes = features[members]
        found = table.find(genes, organism)
        old, new = np.flatnonzero(found >= 0), np.flatnonzero(found < 0)
        by_symbol += int(np.count_nonzero(table.ids[found[old]] != genes.ids[old]))
        ambiguous += genes.symbols[found == AMBIGUOUS].tolist()
        keys = genes.ids[new]
        others = np.flatnonzero(~genes.is_gene[new])
        keys[others] = genes.kinds[new[others]] + "\t" + keys[others]
        codes = pd.factorize(keys)[0]
        found[new] = len(table) + codes
        table += genes[new[np.unique(codes, return_index=True)[1]]]
        table = replace(table, symbols=_filled(table.symbols, found, genes.symbols))
        rows[members] = found
    table = replace(table, organisms=_filled(table.organisms, rows, features.organisms))
    table = replace(table, organisms=_adopted(table, rows, census))
    if by_symbol:
        note(f"{by_symbol:,} genes were matched by symbol, for lack of a common id.")
    if ambiguous:
        names = list(dict.fromkeys(ambiguous))
        warn(
            f"{len(names):,} symbols each name several genes, and were matched to none of them: "
            f"{listing(names)}. Give the inputs Ensembl ids to settle it."
        )
    order = np.concatenate([np.arange(len(base)), pd.unique(rows[rows >= len(base)])])
    return table[order], np.argsort(order)[rows]


def _filled(known: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`known`, with the first of the values for each row that had none."""
    use = np.flatnonzero((known == "")[rows] & (values != ""))[::-1]
    filled = known.copy()
    filled[rows[use]] = values[use]
    return filled


def _adopted(table: GeneTable, rows: np.ndarray, census: Census) -> np.ndarray:
    """The organisms, where an input that names none has that of most of its genes."""
    codes, names = pd.factorize(table.organisms)
    unknown = (table.organisms == "") & table.is_gene & ~table.stable
    organisms = table.organisms.copy()
    for layout in (layout for layout in census.layouts if not layout.organism):
        own = rows[layout.features[MATRIX]]
        counts = np.bincount(codes[own], minlength=1)
        if 2 * counts.max() > len(own) and names[counts.argmax()]:
            organisms[own[unknown[own]]] = names[counts.argmax()]
    return organisms


def organisms_of_layouts(census: Census, table: GeneTable, rows: np.ndarray) -> list[str]:
    """Each layout's organism: where nothing tells it, that of most of the genes that it matched."""
    known = [name for name in pd.unique(table.organisms) if name]
    if len(known) < 2:
        return [layout.organism or "".join(known) for layout in census.layouts]
    return [
        layout.organism or commonest(table.organisms[rows[layout.features[MATRIX]]])
        for layout in census.layouts
    ]


def widely_measured(census: Census, table: GeneTable, rows: np.ndarray, share: float) -> np.ndarray:
    """Which genes are in at least this share of the inputs of some one organism."""
    organisms = organisms_of_layouts(census, table, rows)
    kept = np.zeros(len(table), bool)
    for organism in set(organisms):
        counts, inputs = np.zeros(len(table), np.int64), 0
        for layout in (a for a, b in zip(census.layouts, organisms, strict=True) if b == organism):
            counts[rows[layout.features[MATRIX]]] += len(layout.sources)
            inputs += len(layout.sources)
        kept |= counts >= share * inputs * (1 - 1e-12)
    return kept


def check_overlap(
    census: Census, table: GeneTable, rows: np.ndarray, n_base: int, origin: str, closed: bool
) -> None:
    """Stop if an input has few genes in common with the first `n_base` rows or with the others.

    Inputs that state different organisms are not compared, unless the vocabulary is closed.
    """
    if not n_base and len(census.layouts) == 1:
        return
    stated = dict.fromkeys(
        [name for name in pd.unique(table.organisms[:n_base]) if name]
        + [layout.organism for layout in census.layouts if layout.stated]
    )
    is_gene, stable = table.is_gene, census.features.stable
    members = list(zip(census.layouts, organisms_of_layouts(census, table, rows), strict=True))
    references: dict[str, tuple[np.ndarray, str]] = {}
    poor: list[tuple[Layout, str]] = []
    doubtful: list[tuple[Layout, str]] = []
    for layout, organism in sorted(members, key=lambda pair: -len(pair[0].features[MATRIX])):
        group = organism if organism in stated else next(iter(stated), "")
        features = layout.features[MATRIX]
        features = features[_telling(is_gene[rows[features]], stable[features])]
        mine = np.zeros(len(table), bool)
        mine[rows[features]] = True
        if group not in references:
            base = _base_genes(table[np.arange(n_base)], group, closed)
            references[group] = np.pad(base, (0, len(table) - n_base)), origin
            if not base.any():
                references[group] = mine, layout.sources[0]
        theirs, name = references[group]
        shared, sizes = np.count_nonzero(mine & theirs), (mine.sum(), theirs.sum())
        if shared < DOUBTFUL * min(sizes):
            failed = poor if shared < POOR * min(sizes) else doubtful
            failed.append((layout, "" if failed else _contrast(table, layout, mine, theirs, name)))
        if not closed and shared >= POOR * min(sizes):
            theirs |= mine
    if poor:
        remedy = (
            "or leave the input out."
            if closed
            else "convert them separately, or give --genes union to keep all genes side by side."
        )
        raise InputError(
            f"{_summary(poor)} They may be ids and symbols, or of different organisms. "
            f"Name the var column of ids with --gene-ids, {remedy}"
        )
    if doubtful:
        warn(_summary(doubtful))


def _telling(is_gene: np.ndarray, stable: np.ndarray) -> np.ndarray:
    """Which entries of a list to judge it by: its genes, and of those the ones named as most are.

    Nearly half of a recent annotation's "symbols" are Ensembl ids, which would match a list of ids.
    """
    genes = is_gene if is_gene.any() else ~is_gene
    return genes & (stable == (2 * np.count_nonzero(stable & genes) > np.count_nonzero(genes)))


def _base_genes(base: GeneTable, organism: str, closed: bool) -> np.ndarray:
    akin = (base.organisms == organism) | (base.organisms == "")
    if closed and not akin.any():
        akin[:] = True
    akin[akin] = _telling(base.is_gene[akin], base.stable[akin])
    return akin


def _contrast(
    table: GeneTable, layout: Layout, mine: np.ndarray, theirs: np.ndarray, name: str
) -> str:
    source = layout.sources[0]
    return (
        f"{source} has {mine.sum():,} genes, and only {(mine & theirs).sum():,} are among the "
        f"{theirs.sum():,} of {name}. {source} has {listing(table.ids[mine & ~theirs][:4])}; "
        f"{name} has {listing(table.ids[theirs & ~mine][:4])}."
    )


def _summary(failed: list[tuple[Layout, str]]) -> str:
    others = [name for layout, _ in failed for name in layout.sources][1:]
    return failed[0][1] + (f" Likewise {listing(others)}." if others else "")
