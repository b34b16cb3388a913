"""Finding the gene ids and the symbols in an input's `var` table."""

import re

import numpy as np
import pandas as pd

from shardify._core.units import counted
from shardify._schema.genes import MISSING_TEXTS, stable_ids, stable_ids_in
from shardify._sources.cells.containers import text_index
from shardify._sources.read_errors import Unusable

# Column names in order of preference, in lower case and with only their letters.
_ID_COLUMNS = (
    *("ensemblid", "ensemblids", "ensemblgeneid", "featureid", "geneids", "geneid", "ensembl"),
)
_SYMBOL_COLUMNS = (
    *("featurename", "genesymbols", "genesymbol", "genename", "genenames", "symbol", "symbols"),
    *("hgncsymbol", "features", "gene", "name"),
)
_ENSEMBL = re.compile(r"ENS[A-Z]*\d{6}")


def id_column(var: pd.DataFrame, asked: str | None) -> str | None:
    """The column that holds the ids, or None for the index.

    `asked` is the value of `--gene-ids`. It is ignored if absent, since another input may have it.
    """
    if asked is not None and asked in var.columns:
        return asked
    if asked is not None and asked == var.index.name:
        return None
    if not _all_digits(var.index):
        return None
    # Digits may be Entrez ids, which are better than symbols. Row numbers are not.
    wanted = _ID_COLUMNS + _SYMBOL_COLUMNS if _is_row_numbers(var.index) else _ID_COLUMNS
    return next((name for name in _columns_named(var, wanted) if _texts(var[name]).all()), None)


def gene_ids(var: pd.DataFrame, column: str | None) -> np.ndarray:
    """Each gene's id: its value in `column`, or its index where that is blank."""
    ids = var.index.to_numpy(dtype=object)
    if column is not None:
        ids = np.where((own := _texts(var[column])) != "", own, ids)
    if blank := int((ids == "").sum()):
        raise Unusable(
            f"has {counted(blank, 'gene')} with no id. Name a var column with --gene-ids."
        )
    return ids


def messages(var: pd.DataFrame, asked: str | None) -> tuple[list[str], list[str]]:
    """The notes and the warnings about an input's gene ids. `{}` stands for the input's name."""
    column, notes, warnings = id_column(var, asked), [], []
    if column is not None and asked is None:
        notes.append(f"The var index of {{}} is only numbers, so gene ids come from {column!r}.")
    if column is not None and (_texts(var[column]) == "").any():
        warnings.append(
            f"In {{}}, var column {column!r} is blank for some genes. They are named by "
            "the var index."
        )
    if column is None and _is_only_numbered(var):
        warnings.append(
            "The genes of {} are only numbered, so they match other files by position. "
            "--gene-ids can name a var column."
        )
    return notes, warnings


def gene_symbols(var: pd.DataFrame, ids: np.ndarray) -> np.ndarray | None:
    """Symbols from a column, or else from an index that is neither numbers nor Ensembl ids."""
    for name in _columns_named(var, _SYMBOL_COLUMNS):
        return np.where((symbols := _texts(var[name])) != "", symbols, ids)
    names = var.index[:: max(1, len(var) // 256)]
    if _all_digits(names) or 2 * sum(bool(_ENSEMBL.match(name)) for name in names) > len(names):
        return None
    return var.index.to_numpy(dtype=object)


def _is_row_numbers(index: pd.Index) -> bool:
    """Whether the index counts the rows from 0, or from 1 as R does."""
    first = int(len(index) > 0 and index[0] == "1")
    return all(name == str(number) for number, name in enumerate(index, first))


def _is_only_numbered(var: pd.DataFrame) -> bool:
    """Whether the index is row numbers, perhaps with gaps, and no column names the genes."""
    if not (_is_row_numbers(var.index) or ("0" in var.index and _all_digits(var.index))):
        return False
    ids = stable_ids_in(var, var.index, np.ones(len(var), bool))
    return not _columns_named(var, _SYMBOL_COLUMNS) and bool((ids == "").all())


def _all_digits(index: pd.Index) -> bool:
    return all(name.isdecimal() for name in index)


def _columns_named(var: pd.DataFrame, wanted: tuple[str, ...]) -> list[str]:
    folded = {re.sub(r"[^a-z]", "", str(name).lower()): name for name in var.columns[::-1]}
    return [folded[name] for name in wanted if name in folded]


def _texts(column: pd.Series) -> np.ndarray:
    """A column as text, empty where missing. One `nan` among symbols is a gene of the fly."""
    texts = text_index(column)
    missing = texts.isin(MISSING_TEXTS)
    if missing.sum() == 1 and (stable_ids(texts) != "").mean() < 0.5:
        missing[:] = False
    return np.where(missing, "", texts.to_numpy(dtype=object))
