"""Which of var's columns name the genes."""

import re

import numpy as np
import pandas as pd

from shardify._schema.genes import MISSING_TEXTS, stable_ids, stable_ids_in
from shardify._sources.cells.elements import text_index
from shardify._sources.cells.faults import Unusable

_IDS = ("ensemblid", "ensemblids", "ensemblgeneid", "featureid", "geneids", "geneid", "ensembl")
_SYMBOLS = (
    "featurename",
    "genesymbols",
    "genesymbol",
    "genename",
    "genenames",
    "symbol",
    "symbols",
    "hgncsymbol",
    "features",
    "gene",
    "name",
)
_ENSEMBL = re.compile(r"ENS[A-Z]*\d{6}")


def id_column(var: pd.DataFrame, asked: str | None) -> str | None:
    """The column that holds the ids, or None for the index.

    An input that lacks the `asked` column is read as if none were named: another may have it.
    """
    if asked is not None and asked in var.columns:
        return asked
    if asked is not None and asked == var.index.name:
        return None
    if not _all_digits(var.index):
        return None
    # Digits may be Entrez ids, which are better than symbols. Row numbers are not.
    wanted = _IDS + _SYMBOLS if is_row_numbers(var.index) else _IDS
    return next((name for name in _named(var, wanted) if _texts(var[name]).all()), None)


def gene_ids(var: pd.DataFrame, column: str | None) -> np.ndarray:
    """One id a gene. Where the column is blank, the index stands in."""
    ids = var.index.to_numpy(dtype=object)
    if column is not None:
        ids = np.where((own := _texts(var[column])) != "", own, ids)
    if blank := int((ids == "").sum()):
        raise Unusable(f"has {blank:,} genes with no id. Name a var column with --gene-ids.")
    return ids


def blank_ids(var: pd.DataFrame, column: str | None) -> int:
    return 0 if column is None else int((_texts(var[column]) == "").sum())


def gene_symbols(var: pd.DataFrame, ids: np.ndarray) -> np.ndarray | None:
    """From a column, or else the index if that holds neither numbers nor Ensembl ids."""
    for name in _named(var, _SYMBOLS):
        return np.where((symbols := _texts(var[name])) != "", symbols, ids)
    names = var.index[:: max(1, len(var) // 256)]
    if _all_digits(names) or 2 * sum(bool(_ENSEMBL.match(name)) for name in names) > len(names):
        return None
    return var.index.to_numpy(dtype=object)


def is_row_numbers(index: pd.Index) -> bool:
    """Counted from 0, or from 1 as R does."""
    first = int(len(index) > 0 and index[0] == "1")
    return all(name == str(number) for number, name in enumerate(index, first))


def is_only_numbered(var: pd.DataFrame) -> bool:
    """Whether the index is row numbers, perhaps with gaps, and no column says more."""
    if not (is_row_numbers(var.index) or ("0" in var.index and _all_digits(var.index))):
        return False
    ids = stable_ids_in(var, var.index, np.ones(len(var), bool))
    return not _named(var, _SYMBOLS) and bool((ids == "").all())


def _all_digits(index: pd.Index) -> bool:
    return all(name.isdecimal() for name in index)


def _named(var: pd.DataFrame, wanted: tuple[str, ...]) -> list[str]:
    folded = {re.sub(r"[^a-z]", "", str(name).lower()): name for name in var.columns[::-1]}
    return [folded[name] for name in wanted if name in folded]


def _texts(column: pd.Series) -> np.ndarray:
    """Empty where missing. A lone `nan` among symbols is kept, since that is a gene of the fly."""
    texts = text_index(column, None)
    missing = texts.isin(MISSING_TEXTS)
    if missing.sum() == 1 and (stable_ids(texts) != "").mean() < 0.5:
        missing[:] = False
    return np.where(missing, "", texts.to_numpy(dtype=object))
