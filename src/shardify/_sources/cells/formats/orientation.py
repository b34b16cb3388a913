"""Telling whether the cells of a table are its rows or its columns, from their names."""

import re

import pandas as pd

from shardify._core.errors import listing
from shardify._sources.read_errors import Unusable

GENE_TITLES = {"gene", "genes", "geneid", "genename", "genesymbol", "symbol", "feature", "features"}
CELL_TITLES = {"cell", "cells", "cellid", "cellname", "barcode", "barcodes", "cellbarcode"}
"""What tables call their first column, in lower case and without punctuation."""

FLAGS = "Add --cells-in rows or --cells-in columns."

_CELL_NAME = re.compile(r"[ACGT]{8}|(?i:cell)[-_. ]?\d")
_GENE_ID = re.compile(r"ENS[A-Z]*[GT]\d{6}|FBgn\d|WBGene\d|AT[1-5CM]G\d{5}|(?i:gene)[-_. ]?\d")
_COMMON_SYMBOL = re.compile(
    r"(?i:M?RP[LS]\d+[A-Z]?|MT[-.][A-Z]{2,4}\d?|(CD|IL|CCL|CXCL|KRT|ZNF|ZFP|TMEM)\d+[A-Z]{0,2}"
    r"|(SLC|COL|MS)\d+A\d+|ACTB|GAPDH|MALAT1|B2M|A1BG|XKR4|LYZ|NKG7|GNLY|TP53|PTPRC)|\d{7}\w+Rik"
)


def statement(cells_in: str, reason: str) -> str:
    """The note that gives an input's orientation. `{}` stands for the input's name."""
    genes_in = "columns" if cells_in == "rows" else "rows"
    return f"In {{}}, the cells are the {cells_in} and the genes are the {genes_in}, {reason}."


def from_names(rows: pd.Index, columns: pd.Index, title: str) -> str:
    """`rows` or `columns`. `title` is the name of the first column, which is the last resort."""
    score = likeness_to_genes(rows) - likeness_to_genes(columns)
    if score := score or (title in GENE_TITLES) - (title in CELL_TITLES):
        return "columns" if score > 0 else "rows"
    raise Unusable(
        f"has names that do not show whether its cells are its rows ({listing(rows, 3)}) or its "
        f"columns ({listing(columns, 3)}). {FLAGS}"
    )


def likeness_to_genes(names: pd.Index) -> int:
    """1 for the names of genes, -1 for those of cells, and 0 if they could be either."""
    some = names[:: max(1, len(names) // 2000)]
    if 2 * sum(bool(_CELL_NAME.search(name)) for name in some) > len(some):
        return -1
    ids = sum(bool(_GENE_ID.search(name)) for name in some)
    symbols = {name for name in some if _COMMON_SYMBOL.fullmatch(name)}
    return int(2 * ids > len(some) or len(symbols) >= max(2, len(some) // 200))
