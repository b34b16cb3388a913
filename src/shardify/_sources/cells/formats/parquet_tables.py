"""The tables beside parquet files of cells: the genes, and scTab's names for integer labels."""

import re
import threading
from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing
from shardify._core.urls import as_path
from shardify._schema.genes import stable_ids
from shardify._sources.base import Genes
from shardify._sources.cells.containers import text_index
from shardify._sources.cells.gene_names import id_column
from shardify._sources.read_errors import Unusable, reading
from shardify._tables.user_tables import find_column, read_table

LOOKUPS = "categorical_lookup"
_GENE_TABLES = ("gene_metadata.parquet", "var.parquet", "genes.parquet")
_NUMBER_COLUMNS = ("token_id", "gene_token_id")
_HEADERS = (
    *("ensembl_id", "ensembl", "ensembl_gene_id", "gene_id", "gene_ids", "feature_id", "id"),
    *("gene", "genes", "gene_name", "gene_names", "gene_symbol", "gene_symbols", "symbol"),
    *("symbols", "feature", "features", "feature_name", "name", "x"),
)
_HEADER_WORD = re.compile(r"|V1|\D*(?i:gene|symbol|name|feature|hgnc|ensembl|index)\D*")
_MAX_GENE_NUMBER = 1 << 27
_ROW_NAMES = "column 1"
"""What `read_table` calls an index that has no name."""

_loading = threading.Lock()


def is_side_table(file: Path, root: Path) -> bool:
    """Whether a file under `root` is one that atlases keep beside their cells."""
    above = file.relative_to(root).parts[:-1]
    return file.name in _GENE_TABLES or "metadata" in above or LOOKUPS in above


def find_gene_table(folder: Path, root: Path) -> Path | None:
    """The nearest gene table, from `folder` up to the folder that holds `root`."""
    places = [folder, *folder.parents][: len(folder.parts) - len(root.parts) + 2]
    names = [*_GENE_TABLES, *(f"metadata/{name}" for name in _GENE_TABLES)]
    return next((p / name for p in places for name in names if (p / name).is_file()), None)


class ParquetGenes:
    """A gene table. One object serves all the files that use the table.

    Attributes:
        columns: The row of `var` for each gene number, or -1. The last entry is always -1.
        numbering: Where the numbers come from, for messages.
        described: A cache of `ParquetCells.genes()`, by `(gene_ids, values, matrix)`.
    """

    def __init__(self, path: str, indices: str | None) -> None:
        self.path = path
        self.described: dict[tuple[object, ...], Genes] = {}
        if path.lower().endswith((".json", ".jsonl")):
            raise Unusable("is JSON. Give --var the genes as parquet, CSV or TSV.")
        table = read_table(as_path(path), expect=(*_HEADERS, *_NUMBER_COLUMNS))
        if 0 in table.columns:
            if _starts_with_header(table):
                table = read_table(as_path(path), header=True)
            else:
                table = table.rename(columns={0: _ROW_NAMES, 1: "gene_symbols"}).rename(columns=str)
        if not len(table):
            raise Unusable("lists no genes. Give the table of genes with --var.")

        numbers, self.numbering = np.arange(len(table)), "its rows are numbered from 0"
        if indices and (named := _number_column(table, indices, path)):
            numbers, self.numbering = _gene_numbers(table.pop(named)), f"numbers from {named!r}"
        elif indices:
            _refuse_other_numbering(table, indices)
        self.columns = np.full(numbers.max() + 2, -1, np.int32)
        self.columns[numbers] = np.arange(len(numbers))
        self.var = _indexed_by_gene(table)


def load_genes(path: str, indices: str | None) -> ParquetGenes:
    """The gene table at `path`, which is read again only if it has changed."""
    with reading(path), _loading:
        stat = as_path(path).stat()
        return _load_genes(path, indices, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=4)
def _load_genes(path: str, indices: str | None, *_version: int) -> ParquetGenes:
    return ParquetGenes(path, indices)


def _starts_with_header(table: pd.DataFrame) -> bool:
    """Whether a first row that has no usual column name is a header all the same.

    A bare list or a features.tsv has none. A wrong answer would shift every gene by one.
    """
    first = text_index(table.iloc[0]).tolist()
    below = [text_index(column) for _, column in table.iloc[1:].items()]
    if first[0] in ("", "0") and all(name.isdecimal() for name in first[1:]):  # As pandas writes.
        return len(first) > 1 or not below[0].str.isdecimal().all()
    if stable_ids(first).any() or any(name.isdecimal() for name in first):
        return False
    if "Gene Expression" in first or first[:1] == first[1:2]:
        return False
    for name, values in zip(first, below, strict=True):
        if len(values) and ((stable_ids(values) != "") | values.str.isdecimal()).all():
            return True
        if _HEADER_WORD.fullmatch(name) and not all(map(_HEADER_WORD.fullmatch, values)):
            return True
    if len(first) > 1:
        raise Unusable(
            f"starts with {listing(first, 3)}, which may be a header or a gene. Give it a header "
            "in which the column of genes is called 'gene'."
        )
    return False


def _refuse_other_numbering(table: pd.DataFrame, indices: str) -> None:
    """Refuse to number the rows from 0 if a column numbers them in another way."""
    rows = np.arange(len(table))
    for name, column in table.items():
        if len(rows) > 2 and (texts := text_index(column)).str.fullmatch("[0-9]{1,9}").all():
            numbers = texts.to_numpy().astype(int)
            if (np.sort(numbers) == rows + numbers.min()).all() and (numbers != rows).any():
                raise Unusable(
                    f"numbers its genes {listing(numbers[:3].tolist())}, ... in {name!r}. If the "
                    f"cells use those numbers, call that column {indices!r}. If they count the "
                    "rows from 0, remove it."
                )


def _number_column(table: pd.DataFrame, indices: str, path: str) -> Hashable | None:
    """The column of gene numbers: the one named like the cells' own column, or else a usual one."""
    named = find_column(table, (indices,), path, required=False)
    if named and text_index(table[named]).str.isdecimal().all():
        return named
    return find_column(table, _NUMBER_COLUMNS, path, required=False)


def _gene_numbers(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if (bad := ~numbers.between(0, _MAX_GENE_NUMBER) | (numbers % 1 != 0)).any():
        raise Unusable(
            f"has {listing(column[bad].tolist(), 3)} in {column.name!r}. Give each gene a whole "
            f"number from 0 to {_MAX_GENE_NUMBER:,}."
        )
    if (repeated := numbers.duplicated()).any():
        raise Unusable(
            f"repeats {listing(column[repeated].tolist(), 3)} in {column.name!r}. Give each gene "
            "a number of its own."
        )
    return numbers.to_numpy(np.int64)


def _indexed_by_gene(table: pd.DataFrame) -> pd.DataFrame:
    """Index the table by its row names, its usual column of ids, or its first column of text."""
    row_numbers = text_index(np.arange(len(table) + 1))
    rows = text_index(table.pop(_ROW_NAMES)) if _ROW_NAMES in table else row_numbers[:-1]
    name = id_column(table := table.set_axis(rows), None)
    if name is None and rows.isin(row_numbers).all():
        name = next((n for n in table if not text_index(table[n]).str.isdecimal().all()), None)
    return table if name is None else table.set_axis(text_index(table.pop(name), name))


def named_labels(codes: pd.Series, path: str) -> pd.Categorical:
    """Replace integers by their names in a table of scTab. As in pandas, -1 means missing."""
    with reading(path), as_path(path).open("rb") as stream:
        table = pq.ParquetFile(stream).read().to_pandas()
        names = table.pop("label" if "label" in table else table.columns[-1])
        known = pd.Index(table.iloc[:, 0]) if table.shape[1] else table.index
        rows = known.get_indexer(codes)
    if len(unknown := codes[(rows < 0) & (codes.fillna(-1) != -1)].unique()):
        raise InputError(
            f"{path} has no name for {listing(unknown.tolist(), 3)}, which cells have in "
            f"{codes.name!r}. Download the table that belongs to these cells."
        )
    return pd.Categorical(names).take(rows, allow_fill=True)
