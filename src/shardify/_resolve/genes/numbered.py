"""Genes that are named by numbers, which may be Entrez ids or what is left of row numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._resolve.genes.census import Census
from shardify._resolve.genes.ids import are_numbers
from shardify._resolve.genes.table import GeneTable
from shardify._schema.fields import MATRIX

_MOST_SWAPPED = 0.01
"""The share of genes whose symbol may have passed from one Entrez id to another."""


def without_row_numbers(base: GeneTable, census: Census) -> GeneTable:
    """The inputs' features, named by symbol where their numbers turn out not to be ids."""
    features = census.features
    numbered = are_numbers(features.names)
    if not numbered.any() or (not len(base) and census.n_inputs == 1):
        return features
    with_symbol = numbered & (features.symbols != features.names)
    owns = [layout.features[MATRIX] for layout in census.layouts]
    lists = [features[own[with_symbol[own]]] for own in owns]
    lists.append(base[are_numbers(base.names) & (base.symbols != base.names)])
    bare = features.names[numbered & ~with_symbol & ~features.stable]
    if _are_ids(lists):
        if len(bare):
            note(f"{len(bare):,} genes have only a number, and are matched by it: {listing(bare)}.")
        return features
    note(
        "The numbers that name the genes stand for different genes in different inputs, so they "
        "are taken for row numbers, and not matched."
    )
    if len(bare):
        warn(
            f"{len(bare):,} genes have no id and no symbol, and are still matched by row number: "
            f"{listing(bare)}. Name them in var."
        )
    names = np.where(with_symbol, features.symbols, features.names)
    return replace(features, names=names, ids=np.where(features.stable, features.ids, names))


def _are_ids(lists: list[GeneTable]) -> bool:
    """Whether a number goes with the same symbol in all lists, but for some renamed genes."""
    frames = [pd.DataFrame({"number": genes.names, "symbol": genes.symbols}) for genes in lists]
    pairs = pd.concat([frame.drop_duplicates("symbol", keep=False) for frame in frames])
    distinct = pairs.drop_duplicates()
    conflicts = max(distinct.duplicated(column).sum() for column in distinct)
    if (pairs["number"] == "0").any():  # Entrez ids start at 1.
        return not conflicts
    swapped = distinct.duplicated("number", keep=False) & distinct.duplicated("symbol", keep=False)
    agreements = len(pairs) - len(distinct)
    return bool(conflicts <= agreements and swapped.sum() <= _MOST_SWAPPED * len(distinct))
