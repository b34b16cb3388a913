"""Finding and reading the lists of cells and of genes that belong to an .mtx file.

Cell Ranger's names are tried first: `barcodes.tsv` and `features.tsv`, after the matrix's prefix.
Otherwise a list belongs to a matrix if their names differ only in words that state a file's role.
That covers GEO's suffixes and the names that bustools, alevin-fry and Parse give.
"""

import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from shardify._sources.cells.containers import text_index
from shardify._sources.read_errors import Unusable
from shardify._sources.records.common import numbers_if_exact
from shardify._tables.text import read_lines
from shardify._tables.user_tables import find_column, fold, read_table

_CELL_WORDS = {"barcodes", "barcode", "cells", "cell"}
_GENE_WORDS = {"features", "feature", "genes", "gene"}
_ROLE_WORDS = {"matrix", "count", "counts", "dge", "all", "metadata", "rows", "cols"}
_ROLE_WORDS |= _CELL_WORDS | _GENE_WORDS
_EXTENSION = re.compile(r"\.(mtx|tsv|txt|csv)(\.gz)?$", re.IGNORECASE)
_KIND_OF_COUNTS = re.compile(
    r"(un)?spliced|ambiguous|UniqueAndMult-[A-Za-z]+"
    r"|(?<=[._-])(mature|nascent|nucleus|total)(?=\.mtx)"
)
_CELL_COLUMNS = ("bc_wells", "barcode", "barcodes", "cell_barcode", "cell_id", "cell", "x")
_GENE_COLUMNS = ("gene_id", "gene_ids", "gene", "genes", "gene_name", "features", "x")


class NameLists(NamedTuple):
    """Every copy of a matrix's list of cells, and of its list of genes. Either may be empty."""

    cells: list[Path]
    genes: list[Path]


def cell_ranger_lists(path: Path) -> NameLists:
    return NameLists(_beside(path, "barcodes"), _beside(path, "features", "genes"))


def find_lists(path: Path) -> NameLists:
    if all(lists := cell_ranger_lists(path)):
        return lists
    index = _index(tuple(sorted(file.name for file in path.parent.iterdir())))
    # STARsolo's and kb's further matrices have the lists of a plain matrix.mtx.
    for name in (path.name, _KIND_OF_COUNTS.sub("matrix", path.name)):
        if (found := _by_words(name, index))[0]:
            break
    cells, genes = ([path.with_name(name) for name in names] for names in found)
    return NameLists(lists.cells or cells, lists.genes or genes)


def required_lists(path: Path) -> NameLists:
    lists = find_lists(path)
    for stem, copies in zip(("barcodes", "features"), lists, strict=True):
        if not copies:
            name = _EXTENSION.sub("", path.name)
            name = name.replace("matrix", stem) if "matrix" in name else f"{name}.{stem}"
            raise Unusable(
                f"needs {name}.tsv or {name}.tsv.gz beside it, with a line for each of its {stem}. "
                "Rename or link the file that lists them, or save the cells as .h5ad."
            )
    return lists


def usual_orientation(lists: NameLists) -> str | None:
    """Whether cells are `rows` or `columns` for the tool that names its lists so, or None."""
    name = lists.cells[0].name.lower()
    if re.search(r"\.barcodes\.txt|quants_mat_rows|cell_metadata", name):
        return "rows"
    return "columns" if re.search(r"barcodes.*\.tsv", name) else None


def read_cells(copies: list[Path]) -> pd.DataFrame:
    table = _read_agreed(copies, _CELL_COLUMNS)
    return table[[name for name in table if isinstance(name, str)]]


def read_genes(copies: list[Path]) -> pd.DataFrame:
    names = {1: "gene_symbols", 2: "feature_types"}  # As scanpy names them.
    return _read_agreed(copies, _GENE_COLUMNS).rename(
        columns=lambda i: i if isinstance(i, str) else names.get(i, f"column_{i + 1}")
    )


def _beside(path: Path, *stems: str) -> list[Path]:
    """The files `PREFIX + stem + .tsv`, gzipped or not, that have the .mtx file's prefix."""
    prefix = re.sub(r"(matrix)?(\.mtx)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)
    for start in dict.fromkeys((prefix, f"{prefix}_", f"{prefix}.")):
        names = (f"{start}{stem}.tsv{end}" for stem in stems for end in (".gz", ""))
        if found := [file for file in map(path.with_name, names) if file.is_file()]:
            return found
    return []


def _words(name: str) -> list[str]:
    return re.findall(r"[^-_. ]+", _EXTENSION.sub("", name).lower())


def _sample_of(name: str) -> tuple[str, ...]:
    """The words of a file's name that do not state its role."""
    return tuple(word for word in _words(name) if word not in _ROLE_WORDS)


@lru_cache(maxsize=4)
def _index(names: tuple[str, ...]) -> dict[tuple[str, ...], list[str]]:
    """The names of a folder's matrices and lists, by sample."""
    index = defaultdict(list)
    for name in names:
        if _EXTENSION.search(name) and not name.startswith("."):
            index[_sample_of(name)].append(name)
    return dict(index)


def _by_words(matrix: str, index: dict[tuple[str, ...], list[str]]) -> tuple[list[str], list[str]]:
    """The names of a matrix's lists of cells and of genes."""
    sample, own = _sample_of(matrix), Counter(_words(matrix))

    def lists_among(names: list[str], role: set[str]) -> list[str]:
        extra = {name: Counter(_words(name)) - own for name in names if not _is_mtx(name)}
        found = [name for name, words in extra.items() if role & words.keys()]
        # With barcodes.tsv there, cell_metadata.csv is some other table.
        return [name for name in found if "metadata" not in extra[name]] or found

    is_alevin = "quants" in sample
    cells = lists_among(index.get(sample, []), {"rows"} if is_alevin else _CELL_WORDS)
    genes = lists_among(index.get(sample, []), {"cols"} if is_alevin else _GENE_WORDS)
    if cells and not genes:
        # A list that several samples share has no matrix of its own, and is named for the whole
        # series or with a part of the sample's name.
        shared = [
            found
            for other, names in index.items()
            if (set(other) <= set(sample) or re.fullmatch(r"gse\d+", other[0]))
            and not any(map(_is_mtx, names))
            and (found := lists_among(names, _GENE_WORDS))
        ]
        genes = [name for names in shared for name in names]
    return cells, genes


def _is_mtx(name: str) -> bool:
    return name.lower().endswith((".mtx", ".mtx.gz"))


def _read_agreed(copies: list[Path], id_columns: tuple[str, ...]) -> pd.DataFrame:
    """The first file, indexed by its names. Other copies of the list must have the same names."""
    table = _read(copies[0], id_columns)
    for other in copies[1:]:
        if not _read(other, id_columns).index.equals(table.index):
            raise Unusable(
                f"has both {copies[0].name} and {other.name} beside it, and their first columns "
                "differ. Move away the one that does not belong to it."
            )
    return table


def _read(path: Path, id_columns: tuple[str, ...]) -> pd.DataFrame:
    """A list, indexed by its names. Without a header, its other columns are numbered."""
    lines = [line for line in read_lines(path) if line.strip()]
    corners = ("", *map(fold, id_columns))
    has_header = bool(lines) and fold(re.split("[\t,;]", lines[0])[0]) in corners
    if has_header or path.name.lower().endswith((".csv", ".csv.gz")):
        table = read_table(path, expect=id_columns, header=has_header or None)
        # R and pandas write the rows' names first, without a header. They may be only numbers.
        if "column 1" in list(table)[:-1] and text_index(table["column 1"]).str.isdecimal().all():
            table = table.drop(columns="column 1")
        column = find_column(table, ("column 1", *id_columns), path, required=False)
        names = table.pop(column or table.columns[0])
        table = pd.DataFrame({name: numbers_if_exact(table[name]) for name in table}, table.index)
    else:
        table = pd.DataFrame([[c.strip().strip('"') for c in line.split("\t")] for line in lines])
        names = table.pop(0) if len(table) else pd.Series()
    return table.set_axis(text_index(names))
