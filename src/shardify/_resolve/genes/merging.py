"""Bring the inputs' features into one table of genes, and check that the inputs belong together."""

from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._resolve.genes.census import Census, SharedColumns
from shardify._resolve.genes.ids import commonest
from shardify._resolve.genes.numbered import without_row_numbers
from shardify._resolve.genes.table import AMBIGUOUS, MISSING, GeneTable, look_up
from shardify._schema.fields import MATRIX

POOR, DOUBTFUL = 0.1, 0.5
"""Shares of the shorter of two gene lists. Mouse and human symbols have about 1% in common."""


def merge_features(base: GeneTable, census: Census) -> tuple[GeneTable, np.ndarray]:
    """`base` followed by every other gene in the order first seen, and each feature's row."""
    features = without_row_numbers(base, census)
    features = _with_borrowed_ids(features)
    keys = _gene_keys(features, census)
    table, rows = base, np.full(len(features), -1, np.int64)
    by_symbol, ambiguous = 0, []
    # Stable ids go first, so that an input with only symbols finds them.
    for organism, style in sorted(census.families, key=lambda key: (key[1], not key[0])):
        members = census.families[organism, style].features
        genes = features[members]
        found = table.find(genes, organism)
        found = rows[members] = _with_synonyms(found, genes, organism, census, rows)
        by_symbol += int(np.count_nonzero(table.ids[found[found >= 0]] != genes.ids[found >= 0]))
        # A gene that was found under one of its names is found under all of them.
        placed = np.flatnonzero((rows >= 0) & features.stable)
        lost = np.flatnonzero((found < 0) & genes.stable)
        hits = look_up(keys[members[lost]], keys[placed], ~pd.Index(keys[placed]).duplicated())
        found[lost[hits >= 0]] = rows[placed[hits[hits >= 0]]]
        ambiguous += genes.symbols[(found == AMBIGUOUS) & (genes.symbols != "")].tolist()
        new = np.flatnonzero(found < 0)
        codes = pd.factorize(keys[members[new]])[0]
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
    shared = pd.unique(table.ids[table.stable & table.is_gene & pd.Index(table.ids).duplicated()])
    if len(shared) and (len(base) or len(census.layouts) > 1):
        warn(
            f"{len(shared):,} ids each belong to several columns, which are kept apart and matched "
            f"by name: {listing(shared)}. To sum them, name the column of ids with --gene-ids."
        )
    table = replace(table, names=_distinct_names(table, len(base)))
    order = np.concatenate([np.arange(len(base)), pd.unique(rows[rows >= len(base)])])
    return table[order], np.argsort(order)[rows]


def _with_borrowed_ids(features: GeneTable) -> GeneTable:
    """A gene without a stable id takes the one that its name has elsewhere, if just one."""
    lenders = np.flatnonzero(features.stable & features.is_gene & (features.names != features.ids))
    lacking = ~features.stable & features.is_gene
    if not len(lenders) or not lacking.any():
        return features
    ids, stable = features.ids.copy(), features.stable.copy()
    for organism in pd.unique(features.organisms[lacking]):
        akin = features[lenders[features.may_be_of(organism)[lenders]]]
        distinct = ~pd.Index(akin.names + "\t" + akin.ids).duplicated()
        rows = np.flatnonzero(lacking & (features.organisms == organism))
        hits = look_up(features.names[rows], akin.names, distinct)
        ids[rows[hits >= 0]], stable[rows[hits >= 0]] = akin.ids[hits[hits >= 0]], True
    return replace(features, ids=ids, stable=stable)


def _with_synonyms(
    found: np.ndarray, genes: GeneTable, organism: str, census: Census, rows: np.ndarray
) -> np.ndarray:
    """`found`, with the genes whose symbol is not the first that the inputs give to a stable id."""
    lost = np.flatnonzero((found == MISSING) & ~genes.stable & genes.is_gene)
    if not len(lost) or not census.synonyms:
        return found
    symbols, features = zip(*census.synonyms, strict=True)
    targets, akin = rows[list(features)], census.features.may_be_of(organism)[list(features)]
    free = (targets >= 0) & ~np.isin(targets, found)
    hits = look_up(genes.symbols[lost], np.array(symbols, object), akin & free)
    found = found.copy()
    found[lost] = np.where(hits >= 0, targets[np.maximum(hits, 0)], hits)
    return found


def _gene_keys(features: GeneTable, census: Census) -> np.ndarray:
    """Features with equal keys are one gene.

    That is the id, unless an input gives it to several names, as to the probes of one gene.
    """
    id_codes, name_codes = pd.factorize(features.ids)[0], pd.factorize(features.names)[0]
    shared = np.zeros(len(features), bool)
    if (features.ids != features.names).any():
        for layout in census.layouts:
            own = layout.features[MATRIX]
            own = own[features.is_gene[own]]
            pairs = pd.unique(id_codes[own] * len(features) + name_codes[own])
            shared |= np.bincount(pairs // len(features), minlength=len(features)) > 1
    keys = features.ids.copy()
    rows = np.flatnonzero(shared[id_codes])
    keys[rows] += "\t" + features.names[rows]
    others = np.flatnonzero(~features.is_gene)
    keys[others] = features.kinds[others] + "\t" + features.names[others]
    return keys


def _distinct_names(table: GeneTable, n_fixed: int) -> np.ndarray:
    """Genes of one organism that have one name go by their ids, except in the first rows."""
    rows = np.flatnonzero(table.is_gene & pd.Index(table.names).duplicated(keep=False))
    rows = rows[pd.Index(table.names[rows] + "\t" + table.organisms[rows]).duplicated(keep=False)]
    rows = rows[table.stable[rows] & (rows >= n_fixed)]
    if not len(rows):
        return table.names
    repeated = pd.unique(table.names[rows])
    note(
        f"{len(repeated):,} names each stand for genes with different ids, so var gives those "
        f"genes by id: {listing(repeated)}."
    )
    names = table.names.copy()
    names[rows] = table.ids[rows]
    return names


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
    if n_base and not is_gene[:n_base].any():
        # A list of peaks is compared with a multiome's peaks, not with its genes.
        is_gene = ~is_gene
    members = list(zip(census.layouts, organisms_of_layouts(census, table, rows), strict=True))
    references: dict[str, tuple[np.ndarray, str]] = {}
    poor: list[tuple[SharedColumns, str]] = []
    doubtful: list[tuple[SharedColumns, str]] = []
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
    table: GeneTable, layout: SharedColumns, mine: np.ndarray, theirs: np.ndarray, name: str
) -> str:
    source = layout.sources[0]
    return (
        f"{source} has {mine.sum():,} genes, and only {(mine & theirs).sum():,} are among the "
        f"{theirs.sum():,} of {name}. {source} has {listing(table.ids[mine & ~theirs][:4])}; "
        f"{name} has {listing(table.ids[theirs & ~mine][:4])}."
    )


def _summary(failed: list[tuple[SharedColumns, str]]) -> str:
    others = [name for layout, _ in failed for name in layout.sources][1:]
    return failed[0][1] + (f" Likewise {listing(others)}." if others else "")
