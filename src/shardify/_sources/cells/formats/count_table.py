"""A matrix as delimited text: a header of names, then a line for each gene or each cell.

One scan of the file finds the names of its rows, its type and its number of values, and checks
every line. The values are read again when they are needed, a few lines at a time.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, warn
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sources.cells.containers import FileContainer, X, text_index
from shardify._sources.cells.formats import orientation
from shardify._sources.cells.formats.chained_matrix import ChainedMatrix
from shardify._sources.cells.matrices import SAMPLE_SLICES, SLICE_VALUES, Entries, Matrix
from shardify._sources.read_errors import Unusable
from shardify._sources.records.file_lists import AUDIO, IMAGES
from shardify._tables.text import normalize, read_lines
from shardify._tables.user_tables import fold

_TABLE_NAME = re.compile(r"\.(csv|tsv|txt|tab)(\.gz)?$", re.IGNORECASE)
_METADATA_NAME = re.compile(r"meta|annot|cluster|umap|tsne|pca|coord|position|summary|metrics")
_COUNTS_NAME = re.compile(r"(?<![a-z])(count|matrix|expr|umi|dge)")
_SEPARATORS = ("\t", ";", ",", "|", " ")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d+)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2}(\.\d{3})+(?!\d)")
_NO_VALUE = {"", "NA", "NaN", "nan"}
_ANNOTATION = re.compile(
    r"chr|chrom|chromosome|start|end|strand|width|(gene|transcript|eff(ective)?)?length"
    r"|(seurat)?clusters?|labels?|batch|n(umi|genes?|counts?|(count|feature)rna)"
    r"|(entrez|ncbi|ensembl|hgnc|mgi)(gene)?(id)?|idref|rownames?|unnamed\d"
    r"|(gene|cell|sample|feature|transcript|tracking|probe)(id|index)"
)
"""Folded names of numbers that describe a gene or a cell, and are not its counts."""
_SUMMARY = re.compile(
    r"n?(nofeature|ambiguous)|toolowaqual|notaligned|alignmentnotunique|n(unmapped|multimapping)"
)
"""Folded names under which HTSeq and STAR count the reads that belong to no gene."""
_TOTALS = {"total", "totals", "sum", "grandtotal"}
_ID_NAMES = {"", "id", "index", "name", "x", *orientation.GENE_TITLES, *orientation.CELL_TITLES}
_LIST_COLUMN = re.compile(r"(file|image|img|audio|wav)?(path)?|f(ile)?name|label|class")
_FIRST_LINES, _FIRST_COLUMNS = 24, 100
_MANY = 10
"""From this many numbers on, a pattern among them is not taken for chance."""
_BLOCK_CHARACTERS = 1 << 19

_Line = tuple[int, str]
"""A line's number in the file, and its text."""


class _TableLayout(NamedTuple):
    """What the first lines of a table show.

    Attributes:
        header: A name for every column, or None if the first row holds values already.
        header_line: The number of the line above the values.
        text_columns: How many columns, at the left, hold names and annotations.
        first_rows: The cells of the first rows under the header.
    """

    separator: str
    header: list[str] | None
    header_line: int
    text_columns: int
    first_rows: list[list[str]]


class _TableScan(NamedTuple):
    """What the whole of a table shows. `texts` has a row for each line, and its text columns.

    A last row of totals is left out of `texts` and `nonzeros`, and so is never read.
    """

    layout: _TableLayout
    header: list[str]
    texts: pd.DataFrame
    nonzeros: int
    dtype: np.dtype
    sample: np.ndarray
    has_totals: bool


class CountTable(FileContainer):
    """A CSV or TSV file of cells by genes, or of genes by cells."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        stat = path.stat()
        self._path = path
        self._scan = _scan(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    @staticmethod
    def recognises(file: Path) -> bool:
        """Whether a text file's rows are mostly numbers, and do not name files."""
        with suppress(csv.Error):
            layout = _layout(file) if _TABLE_NAME.search(file.name) else None
            return layout is not None and not _names_files(file, layout)
        return False

    @staticmethod
    def is_stray(path: Path) -> bool:
        """A name only raises the question: `metastasis` and `PCa1` are names of samples."""
        name = path.name.lower()
        if _METADATA_NAME.search(name) and not _COUNTS_NAME.search(name):
            with suppress(InputError):  # A damaged table is reported when it is opened.
                if not _looks_like_counts(path):
                    return True
                warn(
                    f"{path.name} is named like metadata, but seems to hold counts, and is "
                    "converted. If it holds no cells, leave it out of the inputs."
                )
        return False

    def notes(self) -> list[str]:
        cells_in, reason = self._orientation
        notes = [orientation.statement(cells_in, reason)]
        if names := self._scan.header[1 : self._scan.layout.text_columns]:
            kept_in = "obs" if cells_in == "rows" else "var"
            notes.append(f"In {{}}, these columns are not counts, and go to {kept_in}: {names}.")
        if self._scan.has_totals:
            notes.append("The last row of {} holds totals, and is left out.")
        return notes

    def matrix(self, key: str) -> Matrix:
        return _TableMatrix(self._path, self._scan, self._orientation[0] == "rows")

    def obs(self, key: str) -> pd.DataFrame:
        return self._rows() if self._orientation[0] == "rows" else self._columns()

    def var(self, key: str) -> pd.DataFrame:
        return self._columns() if self._orientation[0] == "rows" else self._rows()

    @cached_property
    def _orientation(self) -> tuple[str, str]:
        if self.cells_in:
            return self.cells_in, "as --cells-in says"
        title = self._scan.header[0] if self._scan.layout.text_columns else ""
        found = orientation.from_names(self._rows().index, self._columns().index, fold(title))
        return found, "judging by the names"

    def _rows(self) -> pd.DataFrame:
        texts = self._scan.texts
        if not self._scan.layout.text_columns:
            return pd.DataFrame(index=text_index(range(len(texts))))
        return texts.iloc[:, 1:].set_axis(text_index(texts.iloc[:, 0]))

    def _columns(self) -> pd.DataFrame:
        return pd.DataFrame(index=text_index(self._scan.header[self._scan.layout.text_columns :]))


class _TableMatrix(ChainedMatrix):
    """The values of a table that are not zero, in the order of the text."""

    def __init__(self, path: Path, scan: _TableScan, cells_in_rows: bool) -> None:
        self._path, self._scan, self._cells_in_rows = path, scan, cells_in_rows
        shape = len(scan.texts), len(scan.header) - scan.layout.text_columns
        super().__init__(X, shape if cells_in_rows else shape[::-1], scan.dtype)

    def nonzeros(self) -> int:
        return self._scan.nonzeros

    def sample(self) -> np.ndarray:
        return self._scan.sample

    def _blocks(self) -> Iterator[Entries]:
        first = 0
        for _, values in _parsed_blocks(self._path, self._scan.layout, self._scan.header):
            rows, columns = np.nonzero(values)
            axes = (rows + first, columns) if self._cells_in_rows else (columns, rows + first)
            yield Entries(*axes, values[rows, columns])
            first += len(values)
        raise Unusable("changed while it was being read. Start the conversion again.")


@lru_cache(maxsize=256)
def _scan(path: Path, version: tuple[int, ...]) -> _TableScan:
    """`version` is part of the cache's key, so that a changed file is scanned again."""
    if not (layout := _layout(path)):
        raise Unusable("is not a table of counts, with a header and rows of two or more numbers.")
    if not layout.header:
        raise Unusable(
            "has no header. Add a first line that names its columns. If it has one, of numbers, "
            "call the first column gene or cell."
        )
    if odd_name := _first_without_counts(layout.header[layout.text_columns :]):
        remedy = "Remove it" if fold(odd_name) in _TOTALS else "Move it to the left, or remove it"
        raise Unusable(f"has a column {odd_name!r}, which is no cell and no gene. {remedy}.")
    texts: list[list[str]] = []
    edges = []
    nonzeros, dtype, sample = 0, np.dtype(np.int64), np.empty(0)
    for rows, values in _parsed_blocks(path, layout, layout.header):
        texts += rows
        edges.append(values[:, [0, -1]])
        stored = values[values != 0]
        nonzeros, dtype = nonzeros + len(stored), np.promote_types(dtype, values.dtype)
        if len(sample) < SAMPLE_SLICES * SLICE_VALUES // 16:
            sample = np.append(sample, stored[:SLICE_VALUES])
        # Put a negative or fractional value into the sample, so that the table is not taken
        # for counts.
        if len(odd := stored[(stored < 0) | (stored != stored.round())]):
            sample[-1] = odd[0]
    row_names, column_names = [row[0] for row in texts if row], layout.header[layout.text_columns :]
    for axis, names in (("rows", row_names), ("columns", column_names)):
        if summary := next((name for name in names if _SUMMARY.fullmatch(fold(name))), None):
            raise Unusable(
                f"has summary {axis} such as {summary!r}, which are no genes. Remove them."
            )
    if orientation.likeness_to_genes(pd.Index(row_names)) >= 0:  # Barcodes need no other id.
        _refuse_ids_as_counts(column_names[0], *np.concatenate(edges).T)
    if has_totals := any(fold(name) in _TOTALS for name in texts[-1][:1]):
        texts, nonzeros = texts[:-1], nonzeros - int(np.count_nonzero(values[-1]))
    if odd_name := _first_without_counts(row[0] for row in texts if row):
        raise Unusable(f"has a row {odd_name!r}, which is no cell and no gene. Remove it.")
    table = pd.DataFrame(texts, columns=layout.header[: layout.text_columns], dtype=object)
    return _TableScan(layout, layout.header, table, nonzeros, dtype, sample, has_totals)


def _first_without_counts(names: Iterable[str]) -> str | None:
    """The first name of totals or of an annotation, whose numbers would pass for counts."""
    return next((n for n in names if (f := fold(n)) in _TOTALS or _ANNOTATION.fullmatch(f)), None)


def _refuse_ids_as_counts(name: str, first: np.ndarray, last: np.ndarray) -> None:
    """Counts repeat, and ids hardly do. `first` and `last` are the outer columns of numbers."""
    if (
        len(np.unique(first)) >= max(_MANY, 0.9 * len(first), 2 * len(np.unique(last)))
        and (first == first.round()).all()
        and not orientation.likeness_to_genes(pd.Index([name]))
    ):
        raise Unusable(
            f"has a column {name!r} whose numbers hardly repeat, so they look like ids. If they "
            "are, call it gene_id or cell_id. If they are counts, move it to the right."
        )


def _lines(path: Path) -> Iterator[_Line]:
    """The lines that hold something, without the empty columns at their end."""
    for number, line in enumerate(read_lines(path), 1):
        if line := line.rstrip("\t;,| "):
            yield number, line


def _cells(line: str, separator: str) -> list[str]:
    line = line.lstrip() if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [normalize(cell).strip() for cell in cells]


def _layout(path: Path) -> _TableLayout | None:
    """None unless the file starts as a table that has two or more columns of numbers."""
    uncommented = (line for line in _lines(path) if not line[1].startswith(("# ", "##", "```")))
    lines = list(islice(uncommented, _FIRST_LINES))
    # Judge the separator and the width by the last two of these lines: one may be cut short.
    last = [text for _, text in lines[1:][-2:]]
    if not last:
        return None
    separator = max(
        _SEPARATORS, key=lambda s: sum(_is_number(cell) for text in last for cell in text.split(s))
    )
    rows = [_cells(text, separator) for _, text in lines]
    width = max(map(len, rows[1:][-2:]))
    # Titles above the header are shorter. R leaves out the name of the first column.
    at = next(i for i, row in enumerate(rows) if len(row) >= max(width - 1, min(width, 2)))
    header, body = rows[at], [row for row in rows[at + 1 :] if len(row) == width]
    header = ["", *header] if len(header) == width - 1 else header
    is_text = [_is_text(column) for column in islice(zip(*body, strict=True), _FIRST_COLUMNS)]
    # R calls a column without a name V1. Before V2, it is one of many.
    has_corner = fold(header[0]) in _ID_NAMES or (header[0] == "V1" and "V2" not in header)
    texts = int(has_corner)
    while texts < len(is_text) and (is_text[texts] or _ANNOTATION.fullmatch(fold(header[texts]))):
        texts += 1
    if is_text[texts:].count(False) < max(2, sum(is_text[texts:]) + 1):
        return None
    has_names = has_corner or _ANNOTATION.fullmatch(fold(header[0])) or _are_names(header[texts:])
    return _TableLayout(separator, header if has_names else None, lines[at][0], texts, body)


def _are_names(cells: list[str]) -> bool:
    """Whether a first row names the columns, if only by numbering them."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,18}", cell)]
    is_rising = len(cells) == len(numbers) >= _MANY and numbers == sorted(set(numbers))
    return is_rising or not all(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip('" ')))


def _is_text(column: tuple[str, ...]) -> bool:
    filled = [cell for cell in column if cell not in _NO_VALUE]
    return 2 * sum(map(_is_number, filled)) < len(filled)


def _names_files(path: Path, layout: _TableLayout) -> bool:
    """Whether a table of mostly numbers is a list of files, with labels."""
    titles, rows = (layout.header or [])[:8], layout.first_rows
    texts = [text for row in rows for text in row[:_FIRST_COLUMNS]]
    names = [text for text in texts if re.search(r"[/\\]|\S\.[A-Za-z]\w{0,7}$", text)]
    # A count table may also have a label column, or cells named like files, but it is wide.
    is_narrow = len(rows[0]) < _FIRST_COLUMNS
    return (
        any(name.rpartition(".")[2].lower() in IMAGES | AUDIO for name in names)
        or (is_narrow and len(names) * 2 > len(rows))
        or (
            is_narrow
            and any(title and _LIST_COLUMN.fullmatch(title) for title in map(fold, titles))
        )
        or all(len(row[0]) < 64 and (path.parent / row[0]).is_file() for row in rows)
    )


def _looks_like_counts(path: Path) -> bool:
    """Whether a table shows two of three signs. Metadata, embeddings and markers show one."""
    if not (layout := _layout(path)):
        return False
    columns = pd.Index((layout.header or layout.first_rows[0])[layout.text_columns :])
    values = [cell for row in layout.first_rows for cell in row[layout.text_columns :]]
    if len(columns) < _MANY or any(value.startswith("-") for value in values):
        return False
    whole = sum(bool(re.fullmatch(r"\d+([.,]0*)?", value)) for value in values)
    likeness = orientation.likeness_to_genes(columns)
    has_usual_columns = likeness != 0 or len(columns) >= _FIRST_COLUMNS
    has_counts = len(layout.first_rows) >= _MANY and 2 * whole > len(values)
    if has_usual_columns == has_counts:
        return has_counts
    # The third sign is that it names genes.
    rows = (_unquoted(line.partition(layout.separator)[0]) for _, line in _lines(path))
    return likeness > 0 or orientation.likeness_to_genes(pd.Index(rows)) > 0


def _parsed_blocks(
    path: Path, layout: _TableLayout, header: list[str]
) -> Iterator[tuple[list[list[str]], np.ndarray]]:
    """The rows under the header, in blocks: their text columns, and their values."""
    separator = layout.separator
    between = " +" if separator == " " else re.escape(separator)
    cell = rf' *("(?:[^"]|"")*"|[^{re.escape(separator)}]*) *?{between}'
    start = re.compile(cell * layout.text_columns)
    body = (line for line in _lines(path) if line[0] > layout.header_line and line[1] != "```")
    for block in _in_blocks(body):
        matches = [match for _, line in block if (match := start.match(line))]
        try:
            values = _numbers([match.string[match.end() :] for match in matches], separator)
        except (ValueError, OverflowError):
            values = np.empty(0)
        if values.shape != (len(block), len(header) - layout.text_columns):
            raise _line_error(block, layout, header)
        yield [[_unquoted(text) for text in match.groups()] for match in matches], values


def _in_blocks(lines: Iterable[_Line]) -> Iterator[list[_Line]]:
    rest = iter(lines)
    for first in rest:
        yield list(chain([first], islice(rest, _BLOCK_CHARACTERS // (len(first[1]) + 64))))


def _unquoted(text: str) -> str:
    text = normalize(text).strip()
    return text[1:-1].replace('""', '"').strip() if text[:1] == text[-1:] == '"' else text


def _numbers(rows: list[str], separator: str) -> np.ndarray:
    if separator == ";":  # Such a table has decimal commas.
        dotted = [row for row in rows if "." in row]
        if dotted and not any("." in _THOUSANDS.sub("", row) for row in dotted):
            raise Unusable(
                "has semicolons and numbers such as 1.200, whose point may mark thousands or "
                "decimals. Save it with commas between its columns, and no marks for thousands."
            )
        rows = [row.replace(",", ".") for row in rows]
    # Integers are parsed several times faster.
    dtype = float if any(mark in row for row in rows for mark in ".eEnN") else np.int64
    delimiter = None if separator == " " else separator
    return np.loadtxt(rows or [""], dtype, None, delimiter, ndmin=2, quotechar='"')


def _line_error(block: list[_Line], layout: _TableLayout, header: list[str]) -> Unusable:
    """The error for the first line of a block that cannot be parsed."""
    for number, line in block:
        cells = _cells(line, layout.separator)
        if len(cells) != len(header):
            return Unusable(
                f"has {counted(len(cells), 'column')} on line {number:,}, but its header has "
                f"{len(header):,}. If the file is cut short, copy it again. Else correct the line."
            )
        for name, cell in islice(zip(header, cells, strict=True), layout.text_columns, None):
            if not (_NUMBER.fullmatch(cell) and ("," not in cell or layout.separator == ";")):
                return Unusable(
                    f"has {cell!r} on line {number:,}, in column {name!r}. Every value must be a "
                    "plain number, such as 0, 1200 or 0.5. Columns of text belong at the left."
                )
    return Unusable(f"has a number that is too large, on line {block[0][0]:,} or after it.")
