"""Deciding which of the inputs' features are the same gene.

The table of genes starts with the *base*: the genes of `--like`, of a `--genes` file or of the
shard set that is appended to. Often the base is empty. Features join the table by this rule:

1. Names that are numbers are replaced by their symbols, if the numbers turn out to be row numbers
   and not Entrez ids.
2. Ids from a var column are ignored if they are orthologs: another species' ids for the same names.
   A gene without a stable id takes the id that its name has in other inputs, if there is just one.
3. The features are looked up in the table, group by group. Groups with stable ids go first, so
   that an input with only symbols finds their genes. A feature takes the first match of these:
     a. the row with its stable id;
     b. the row with its name, or else with its symbol, provided that the feature or the row has
        no stable id, since two stable ids are always two genes;
     c. the row of a gene to which some other input gives this symbol as a synonym;
     d. the row that another feature with its stable id has taken.
   Names and symbols never match across organisms, or between a gene and another kind of feature.
   One that fits several rows matches none of them.
4. A feature with no match becomes a new row, which the other features with its id share.

For example, take the inputs [CD4, MARCH1] and [ENSG01 (CD4), ENSG02 (MARCHF1)]. The second goes
first and adds two rows (4). Then CD4 finds ENSG01 by symbol (3b), and MARCH1 becomes a third row.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._core.units import by_number, counted
from shardify._resolve.genes.inputs import InputFeatures
from shardify._resolve.genes.table import (
    AMBIGUOUS,
    MISSING,
    GeneTable,
    are_numbers,
    look_up,
    organisms_of,
)

_MAX_SWAPPED = 0.01
"""The share of genes whose symbol may have passed from one Entrez id to another."""


def match_features(
    base: GeneTable, inputs: InputFeatures
) -> tuple[GeneTable, np.ndarray, np.ndarray]:
    """Return the table of genes, and each feature's row and its stable id or an empty text.

    New genes come in the order first seen.
    """
    features = _without_row_numbers(base, inputs)
    features = _with_borrowed_ids(_without_ortholog_ids(features, base, inputs))
    keys = _gene_keys(features, inputs)
    table, rows = base, np.full(len(features), -1, np.int64)
    by_symbol, ambiguous = 0, []
    for organism, naming in sorted(inputs.groups, key=lambda key: (key[1], not key[0])):
        members = inputs.groups[organism, naming].features
        genes = features[members]
        # Steps 3a to 3c.
        found = _find(genes, table, organism)
        found = rows[members] = _with_synonyms(found, genes, organism, inputs, rows)
        by_symbol += int(np.count_nonzero(table.ids[found[found >= 0]] != genes.ids[found >= 0]))
        # Step 3d.
        placed = np.flatnonzero((rows >= 0) & features.stable)
        unplaced = np.flatnonzero((found < 0) & genes.stable)
        hits = look_up(keys[members[unplaced]], keys[placed], ~pd.Index(keys[placed]).duplicated())
        found[unplaced[hits >= 0]] = rows[placed[hits[hits >= 0]]]
        ambiguous += genes.symbols[(found == AMBIGUOUS) & (genes.symbols != "")].tolist()
        # Step 4.
        new = np.flatnonzero(found < 0)
        codes = pd.factorize(keys[members[new]])[0]
        found[new] = len(table) + codes
        table += genes[new[np.unique(codes, return_index=True)[1]]]
        table = replace(table, symbols=_fill_blanks(table.symbols, found, genes.symbols))
        rows[members] = found

    table = replace(table, organisms=_fill_blanks(table.organisms, rows, features.organisms))
    table = replace(table, organisms=_inferred_organisms(table, rows, inputs))
    if by_symbol:
        note(f"Matched {counted(by_symbol, 'gene')} by symbol, for lack of a common id.")
    if symbols := list(dict.fromkeys(ambiguous)):
        warn(
            f"{counted(len(symbols), 'symbol')} {by_number(len(symbols), 'names', 'each name')} "
            f"several genes, and matched none of them: {listing(symbols)}. "
            "Give the inputs Ensembl ids to settle it."
        )
    shared = pd.unique(table.ids[table.stable & table.is_gene & pd.Index(table.ids).duplicated()])
    if len(shared) and (len(base) or len(inputs.lists) > 1):
        warn(
            f"{counted(len(shared), 'id')} {by_number(len(shared), 'belongs', 'each belong')} to "
            f"several columns, which are kept apart and matched by name: {listing(shared)}. "
            "To sum them, name the column of ids with --gene-ids."
        )
    table = replace(table, names=_distinct_names(table, len(base)))
    order = np.concatenate([np.arange(len(base)), pd.unique(rows[rows >= len(base)])])
    ids = np.where(features.stable & features.is_gene, features.ids, "")
    return table[order], np.argsort(order)[rows], ids


def _without_row_numbers(base: GeneTable, inputs: InputFeatures) -> GeneTable:
    """Step 1. Return the features, named by symbol if their numbers turn out not to be ids."""
    features = inputs.features
    numbered = are_numbers(features.names)
    if not numbered.any() or (not len(base) and inputs.n_inputs == 1):
        return features
    with_symbol = numbered & (features.symbols != features.names)
    lists = [features[own.features[with_symbol[own.features]]] for own in inputs.lists]
    lists.append(base[are_numbers(base.names) & (base.symbols != base.names)])
    unnamed = features.names[numbered & ~with_symbol & ~features.stable]
    subject = f"{counted(len(unnamed), 'gene')} with a number but no id or symbol"
    if _numbers_are_ids(lists):
        if len(unnamed) and all(len(number) <= 5 for number in features.names[numbered]):
            warn(
                f"Matched {subject} by that number: {listing(unnamed)}. These look like row "
                "numbers. If a var column names the genes, give it as --gene-ids."
            )
        elif len(unnamed):
            note(f"Matched {subject} by that number: {listing(unnamed)}.")
        return features
    note(
        "The numbers that name the genes stand for different genes in different inputs, so they "
        "are taken for row numbers, and not matched."
    )
    if len(unnamed):
        warn(f"Still matched {subject} by row number: {listing(unnamed)}. Name the genes in var.")
    names = np.where(with_symbol, features.symbols, features.names)
    return replace(features, names=names, ids=np.where(features.stable, features.ids, names))


def _numbers_are_ids(lists: list[GeneTable]) -> bool:
    """Return whether each number has the same symbol in all lists, but for some renamed genes."""
    frames = [pd.DataFrame({"number": genes.names, "symbol": genes.symbols}) for genes in lists]
    pairs = pd.concat([frame.drop_duplicates("symbol", keep=False) for frame in frames])
    distinct = pairs.drop_duplicates()
    conflicts = max(distinct.duplicated(column).sum() for column in distinct)
    if (pairs["number"] == "0").any():  # Entrez ids start at 1, so allow no renamed gene.
        return not conflicts
    swapped = distinct.duplicated("number", keep=False) & distinct.duplicated("symbol", keep=False)
    agreements = len(pairs) - len(distinct)
    return bool(conflicts <= agreements and swapped.sum() <= _MAX_SWAPPED * len(distinct))


def _without_ortholog_ids(features: GeneTable, base: GeneTable, inputs: InputFeatures) -> GeneTable:
    """Step 2. Drop an input's ids if most of its names have another species' id elsewhere.

    Two species share only a few symbols, so such names are the same genes, and one side's column
    of ids holds their orthologs.
    """
    from_column = features.stable & (features.names != features.ids)
    if not from_column.any() or (not len(base) and len(inputs.lists) == 1):
        return features
    known = base[base.stable] + features[features.stable]
    known_species, species = organisms_of(known.ids), organisms_of(features.ids)
    if len(set(known_species)) == 1:
        return features
    is_ortholog = np.zeros(len(features), bool)
    for feature_list in inputs.lists:
        rows = feature_list.features[from_column[feature_list.features]]
        elsewhere = known.symbols[~np.isin(known_species, pd.unique(species[rows]))]
        if 2 * pd.Index(features.names[rows]).isin(elsewhere).sum() > len(rows):
            is_ortholog[rows] = True
    if is_ortholog.any():
        note("The inputs give the same gene names the ids of different species, so names decide.")
    ids = np.where(is_ortholog, features.names, features.ids)
    return replace(features, ids=ids, stable=features.stable & ~is_ortholog)


def _with_borrowed_ids(features: GeneTable) -> GeneTable:
    """Step 2. Give each gene without a stable id the one id that its name has elsewhere."""
    with_id = np.flatnonzero(features.stable & features.is_gene & (features.names != features.ids))
    without_id = ~features.stable & features.is_gene
    if not len(with_id) or not without_id.any():
        return features
    ids, stable = features.ids.copy(), features.stable.copy()
    for organism in pd.unique(features.organisms[without_id]):
        known = features[with_id[features.may_be_of(organism)[with_id]]]
        distinct = ~pd.Index(known.names + "\t" + known.ids).duplicated()
        rows = np.flatnonzero(without_id & (features.organisms == organism))
        hits = look_up(features.names[rows], known.names, distinct)
        ids[rows[hits >= 0]], stable[rows[hits >= 0]] = known.ids[hits[hits >= 0]], True
    return replace(features, ids=ids, stable=stable)


def _find(genes: GeneTable, table: GeneTable, organism: str) -> np.ndarray:
    """Steps 3a and 3b. Return each gene's row in the table, or `MISSING` or `AMBIGUOUS`."""
    found = np.full(len(genes), MISSING)
    if not len(table):
        return found
    same_organism = table.may_be_of(organism)
    for is_gene in (True, False):
        wanted, candidates = genes.is_gene == is_gene, table.is_gene == is_gene
        rows = np.flatnonzero(wanted & genes.stable)
        found[rows] = _find_by_id(genes[rows], table, candidates & table.stable)
        candidates &= same_organism
        for names, keys in ((genes.names, table.names), (genes.symbols, table.symbols)):
            for has_id, among in ((False, candidates), (True, candidates & ~table.stable)):
                rows = np.flatnonzero(wanted & (genes.stable == has_id) & (found == MISSING))
                free = np.ones(len(table), bool)  # The rows that no better match has taken.
                free[found[found >= 0]] = False
                found[rows] = look_up(names[rows], keys, among & free)
    return found


def _find_by_id(genes: GeneTable, table: GeneTable, among: np.ndarray) -> np.ndarray:
    """Look genes up by id. Where several rows have the id, the name or the symbol decides."""
    found = look_up(genes.ids, table.ids, among)
    for names, keys in ((genes.names, table.names), (genes.symbols, table.symbols)):
        if len(rows := np.flatnonzero(found == AMBIGUOUS)):
            hits = look_up(genes.ids[rows] + "\t" + names[rows], table.ids + "\t" + keys, among)
            found[rows] = np.where(hits >= 0, hits, AMBIGUOUS)
    return found


def _with_synonyms(
    found: np.ndarray, genes: GeneTable, organism: str, inputs: InputFeatures, rows: np.ndarray
) -> np.ndarray:
    """Step 3c. Complete `found` through synonyms. `rows` has each feature's row so far, or -1."""
    missing = np.flatnonzero((found == MISSING) & ~genes.stable & genes.is_gene)
    if not len(missing) or not inputs.synonyms:
        return found
    synonyms, features = map(list, zip(*inputs.synonyms, strict=True))
    targets = rows[features]
    among = inputs.features.may_be_of(organism)[features] & (targets >= 0)
    among &= ~np.isin(targets, found)
    hits = look_up(genes.symbols[missing], np.array(synonyms, object), among)
    found[missing] = np.where(hits >= 0, targets[np.maximum(hits, 0)], hits)
    return found


def _gene_keys(features: GeneTable, inputs: InputFeatures) -> np.ndarray:
    """Return a key for each feature, such that features with equal keys are one gene.

    A gene's key is its id. Where one input gives an id to several names, as to the probes of one
    gene, the name is part of the key too. Other features go by their kind and name.
    """
    id_codes, name_codes = pd.factorize(features.ids)[0], pd.factorize(features.names)[0]
    has_several_names = np.zeros(len(features), bool)  # By the code of an id.
    if (features.ids != features.names).any():
        for feature_list in inputs.lists:
            genes = feature_list.features[features.is_gene[feature_list.features]]
            pairs = pd.unique(id_codes[genes] * len(features) + name_codes[genes])
            has_several_names |= np.bincount(pairs // len(features), minlength=len(features)) > 1
    keys = features.ids.copy()
    rows = np.flatnonzero(has_several_names[id_codes])
    keys[rows] += "\t" + features.names[rows]
    others = np.flatnonzero(~features.is_gene)
    keys[others] = features.kinds[others] + "\t" + features.names[others]
    return keys


def _distinct_names(table: GeneTable, n_base: int) -> np.ndarray:
    """Return the names, with the id instead for each new gene whose organism has its name twice."""
    rows = np.flatnonzero(table.is_gene & pd.Index(table.names).duplicated(keep=False))
    rows = rows[pd.Index(table.names[rows] + "\t" + table.organisms[rows]).duplicated(keep=False)]
    rows = rows[table.stable[rows] & (rows >= n_base)]
    if not len(rows):
        return table.names
    repeated = pd.unique(table.names[rows])
    note(
        f"{counted(len(repeated), 'name')} {by_number(len(repeated), 'stands', 'each stand')} for "
        f"genes with different ids, so var gives those genes by id: {listing(repeated)}."
    )
    names = table.names.copy()
    names[rows] = table.ids[rows]
    return names


def _fill_blanks(column: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `column` with each empty row filled by the first value that `rows` sends there."""
    use = np.flatnonzero((column == "")[rows] & (values != ""))[::-1]
    filled = column.copy()
    filled[rows[use]] = values[use]
    return filled


def _inferred_organisms(table: GeneTable, rows: np.ndarray, inputs: InputFeatures) -> np.ndarray:
    """Return the genes' organisms. An input of unknown organism has that of most of its genes."""
    codes, names = pd.factorize(table.organisms)
    unknown = (table.organisms == "") & table.is_gene & ~table.stable
    organisms = table.organisms.copy()
    for genes in (rows[own.features] for own in inputs.lists if not own.organism):
        counts = np.bincount(codes[genes], minlength=1)
        if 2 * counts.max() > len(genes) and names[counts.argmax()]:
            organisms[genes[unknown[genes]]] = names[counts.argmax()]
    return organisms
