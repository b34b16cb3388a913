"""Reading the tables that users give: labels, gene lists, positions, hierarchies, file lists.

pyarrow and the csv module parse the text. This module finds what they must be told (the separator,
the header row, the number of columns), so that a table reads the same however it was saved.
"""

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.units import by_number, counted
from shardify._tables.arrow import with_plain_types
from shardify._tables.text import normalize, read_bytes, read_sections

_SPACES = " "
"""As a separator, this stands for any run of spaces and tabs."""

_SEPARATORS = ("\t", ",", ";", "|", _SPACES)
_SEP_LINE = re.compile(r'\s*"?sep=([^\n"])"?[,;\t ]*(?=\n)', re.IGNORECASE)  # As Excel writes it.
_R_VECTOR = re.compile(r'"[^"\n]*"\n"[^"\n]*" "')  # How write.table starts one column of text.
_UNNAMED = re.compile(r"column [0-9]+|Unnamed: [0-9]+")
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 50
_MAX_COLUMNS = 100_000

SEMICOLONS = "semicolons"
"""A key of a table's `attrs`, set if `;` separates its cells, which suggests decimal commas."""


class _Row(NamedTuple):
    """The trimmed cells of one row, and the line on which the row starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(map(bool, self.cells))

    def count_names(self, expected: set[str]) -> int:
        """Count the `expected` column names, which are folded, among the cells."""
        return len(expected.intersection(map(fold, self.cells))) if expected else 0


def read_table(
    path: str | os.PathLike[str], *, expect: Collection[str] = (), header: bool | None = None
) -> pd.DataFrame:
    """Read CSV, TSV or parquet. Text is trimmed and stays text, and only a blank cell is missing.

    Args:
        expect: Column names by which to recognise the header row. They are compared by `fold`.
        header: Whether there is a header row. By default there is if a name in `expect` is found.

    Returns:
        Columns named as in the file, or 0, 1, ... without a header. A column whose header is
        blank, as pandas and R write row names, is called `column N`, counting from 1.
    """
    if is_parquet(path):
        return _read_parquet(path)
    return next(read_text_table(path, expect, header, math.inf))


def read_text_table(
    path: str | os.PathLike[str],
    expect: Collection[str],
    header: bool | None,
    size: float,
    dtype: Any = None,
) -> Iterator[pd.DataFrame]:
    """Read CSV or TSV as `read_table` does, in blocks of rows of about `size` characters.

    Under a header, `dtype` may name one of pandas' string dtypes for the columns.
    """
    sections = map(normalize, read_sections(path, size))
    text = next(sections)
    if text.startswith("```"):  # Pasted from Markdown.
        text = re.sub(r"(?m)^```\w*$", "", text)
    expected = {fold(name) for name in expect} - {""} if header is not False else set()
    if declared := _SEP_LINE.match(text):
        # The newlines stay, so that messages give the right line numbers.
        text, separator = "\n" * declared[0].count("\n") + text[declared.end() :], declared[1]
    else:
        separator = _find_separator(text, expected, path)
    sample = list(islice(_rows(text, separator, path), _SAMPLE_ROWS))
    if not sample or not text.strip(",; \t\n"):
        raise InputError(f"{path} is empty.")

    first = _find_header(sample, expected)
    has_header = first is not None or bool(header)
    if first is None:
        first = _count_title_rows(sample, has_header)
    if first:
        note(f"{path}: the table starts at line {sample[first].line}; what is above is left out.")
    body = sample[first + has_header :]
    names = _column_names(sample[first], body, path) if has_header else None
    width = len(names) if names else _usual_width(body)
    if width > _MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {_MAX_COLUMNS:,}.")

    line = body[0].line if body else 0
    text = text.split("\n", line - 1)[-1] if body else ""
    for part in chain([text], filter(str.strip, sections)):
        columns = _parse_quickly(part, separator, width) or _parse(
            part, separator, width, path, line
        )
        frame = _to_frame(columns, names, path, dtype)
        if separator == ";":
            frame.attrs[SEMICOLONS] = True
        yield frame
        line += part.count("\n")


def as_read(text: str) -> str:
    """Return what `read_table` makes of a cell that was saved as this text."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return normalize(text.replace("\ufeff", "")).strip()


def is_parquet(path: str | os.PathLike[str]) -> bool:
    return next(read_bytes(path), b"").startswith(b"PAR1\x15")


def find_column(
    frame: pd.DataFrame, names: Iterable[str], path: object, *, required: bool = True
) -> Any:
    """Return the column that matches the earliest of `names`, comparing by `fold`.

    If no column matches, raise an error, or return None if the column is not `required`.
    """
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        matches = [column for column in frame.columns if fold(column) == fold(name)]
        if name in matches:
            return name
        if len(matches) > 1:
            raise InputError(
                f"{path}: columns {listing(matches)} could each be {name!r}. Rename one."
            )
        if matches:
            return matches[0]
    if required:
        wanted = " or ".join(map(repr, names[:4]))
        raise InputError(f"{path} has no column {wanted}. {suggest(names[0], frame.columns)}")
    return None


def is_unnamed(column: str) -> bool:
    """Whether a column had no header, as the row numbers that pandas and R write have none."""
    return bool(_UNNAMED.fullmatch(column))


def fold(name: Hashable) -> str:
    """Drop a column name's case, spaces and punctuation: `Gene ID` gives `geneid`."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _find_separator(text: str, expected: set[str], path: object) -> str:
    """Try each separator on the first rows, and return the best. One column gives a tab.

    The best reveals the most expected names. Ties go to the one that splits the most rows, and
    then to the one that gives the most rows the same width.
    """
    if _R_VECTOR.match(text):
        return _SPACES
    scores: dict[str, tuple[int, float, float]] = {}
    for separator in _SEPARATORS:
        sample: list[_Row] = []
        with suppress(InputError):  # If this separator wins, the caller meets the error again.
            sample.extend(islice(_rows(text, separator, path), _SAMPLE_ROWS))
        body = [row for row in sample if not row.cells[0].startswith("#")] or sample
        if not body:
            continue
        widths, usual = [len(row.cells) for row in body], _usual_width(body)
        names = max((row.count_names(expected) for row in sample if row.cells[1:]), default=0)
        split_share = 1 - widths.count(1) / len(body)
        usual_share = widths.count(usual) / len(body)
        if separator == _SPACES:
            # Values often hold spaces, so every other separator must have failed, and all rows
            # must be equally wide. The header may differ, since R leaves out its first name.
            even = usual_share == 1 or (usual > 2 and widths[0] > 1 and {*widths[1:]} == {usual})
            plausible = not scores and (names > 1 or (usual > 1 and even))
        else:
            plausible = names > 1 or split_share >= 0.5
        if plausible:
            scores[separator] = (names, split_share, usual_share)
    best = max(scores, key=scores.__getitem__, default="\t")
    if best == "," and scores.get(";") == scores[","]:
        first, *_ = islice(_rows(text, best, path), _SAMPLE_ROWS)
        raise InputError(
            f"{path}, line {first.line}: the separator could be ',' or ';'. "
            "Add a first line that says sep=, or sep=;"
        )
    return best


def _usual_width(rows: list[_Row]) -> int:
    """Return the most common number of cells in a row. The larger number wins a tie."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_header(sample: list[_Row], expected: set[str]) -> int | None:
    """Return the index of the row with the most expected names, or None if there is no header."""
    counts = [row.count_names(expected) for row in sample[:_MAX_TITLE_ROWS]]
    best = counts.index(max(counts))
    if counts[best] != 1:
        return best if counts[best] else None
    # A row of data may hold one such name by chance, so only titles may be above this row.
    under_title = best == 1 and sample[0].filled == 1 and sample[1].line > sample[0].line + 1
    under_groups = best == 1 and sample[0].filled + 1 < sample[1].filled  # As merged cells leave.
    titles = 1 if under_title or under_groups else _count_title_rows(sample, has_header=True)
    return best if best <= titles else None


def _count_title_rows(sample: list[_Row], has_header: bool) -> int:
    """Count the rows of titles and `#` comments above the table."""
    width = _usual_width(sample)
    full = max(row.filled for row in sample[len(sample) // 2 :])  # Filled cells in a row of data.
    count = 0
    for index, (row, following) in enumerate(pairwise(sample[:_MAX_TITLE_ROWS])):
        first_cell_only = row.filled == 1 and bool(row.cells[0]) and full > 1
        blank_line_follows = following.line > row.line + 1
        # A row as wide as the table may be a header that starts with #, as in `#chrom`.
        is_comment = row.cells[0].startswith("#") and (
            first_cell_only
            or width == 1
            or len(row.cells) != width
            or following.cells[0].startswith("# ")
        )
        # Without a header, "a," may be a row of data whose second cell is blank.
        is_title = first_cell_only and (has_header or blank_line_follows or len(row.cells) == 1)
        # A title of several cells, such as "Exported,2024-05-01", counts if a full row follows.
        may_be_title = has_header and row.filled < full and row.cells[0] and blank_line_follows
        if is_comment or is_title:
            count = index + 1
        elif not may_be_title:
            break
        elif following.filled >= full:
            return index + 1
    return count


def _column_names(header: _Row, body: list[_Row], path: object) -> list[str]:
    """Return a name for each column, which is blank for the row names that R writes."""
    names = header.cells
    one_short = all(len(row.cells) == len(names) + 1 and row.cells[0] for row in body)
    if one_short and names[0] and any(row.cells[-1] for row in body):
        note(f"{path}: the header is one name short, so the first column is the rows' names.")
        names = ["", *names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(
            f"{path}, line {header.line}: the header repeats {listing(repeated)}. Rename one."
        )
    return names


def _rows(text: str, separator: str, path: object, number: int = 1) -> Iterator[_Row]:
    """Yield the rows that are not blank. `number` is the line number at which `text` starts."""
    # The csv module allows no blanks after a closing quote, so those around quotes are removed.
    escaped = re.escape(separator)
    blanks = rf"[^\S\n{escaped}]+"
    padded = re.compile(rf'(?:(?<![^{escaped}]){blanks})?("[^"]*")(?:{blanks}(?={escaped}|$))?')
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    # The csv module takes these if a quoted cell spans lines, so each starts inside quotes.
    continued = (padded.sub(r"\1", f'"{line}')[1:] for line in lines)
    for line in lines:
        cells, line_count = line.split(None if separator == _SPACES else separator), 1
        if '"' in line:
            line = line.replace("\t", " ").rstrip() + "\n" if separator == _SPACES else line
            row_lines = chain([padded.sub(r"\1", line)], continued)
            reader = csv.reader(row_lines, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells, line_count = next(reader), reader.line_num
            except csv.Error:
                # Quotes may be part of a value, as in `"CD4" T cell`, but they must be paired.
                unpaired = any(cell.lstrip()[:1] == '"' and cell.count('"') % 2 for cell in cells)
                if unpaired or reader.line_num > 1:
                    raise InputError(
                        f'{path}, line {number}: a quote (") is opened and not closed. '
                        "Close or remove it."
                    ) from None
                cells = [re.sub(r'^\s*"([^"]*)"\s*$', r"\1", cell) for cell in cells]
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(number, cells)
        number += line_count


def _parse(text: str, separator: str, width: int, path: object, line: int) -> list[pa.ChunkedArray]:
    """Return `width` columns of trimmed text. Short rows are filled up with blank cells."""
    cells: list[str] = []
    for row in _rows(text, separator, path, line):
        if any(row.cells[width:]):
            raise InputError(
                f"{path}, line {row.line} has {len(row.cells)} values, but the table has "
                f"{counted(width, 'column')}. Put quotes around a value that holds {separator!r}."
            )
        cells += row.cells[:width] + [""] * (width - len(row.cells))
    return [pa.chunked_array([pa.array(cells[k::width], pa.string())]) for k in range(width)]


def _parse_quickly(text: str, separator: str, width: int) -> list[pa.ChunkedArray] | None:
    """Parse with pyarrow, which is many times faster than `_parse`. Irregular text gives None."""
    if separator == _SPACES or not separator.isascii():
        return None
    if '"' in text:  # pyarrow would misread a stray quote without an error.
        escaped = re.escape(separator)
        cell = rf'(?:"(?:[^"]|"")*"|[^"{escaped}\n]*)'
        whole = pa.array([text], pa.large_string())
        if not pc.match_substring_regex(whole, rf"\A{cell}(?:[{escaped}\n]{cell})*\z")[0].as_py():
            return None
    names = [str(k) for k in range(width)]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(text.encode()),
            pa.csv.ReadOptions(column_names=names, use_threads=False),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [pc.utf8_trim_whitespace(column) for column in table.columns]


def _to_frame(
    columns: list[pa.ChunkedArray], names: list[str] | None, path: object, dtype: Any
) -> pd.DataFrame:
    """Build the frame, without blank rows, repeated headers and blank columns that have no name."""
    columns = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
    filled_rows = np.any([column.is_valid().to_numpy() for column in columns], axis=0)
    if not filled_rows.all():
        columns = [column.filter(filled_rows) for column in columns]
    used = [k for k, column in enumerate(columns) if column.null_count < len(column)]
    if names is None:
        return pd.DataFrame(dict(enumerate(c.to_pandas() for c in columns[used[0] : used[-1] + 1])))
    kept = sorted({*used, *(k for k, name in enumerate(names) if name)})
    table = pa.table({names[k] or f"column {k + 1}": columns[k] for k in kept})
    frame = table.to_pandas(types_mapper=lambda _: dtype, use_threads=False)
    named = [name for name in names if name]
    headers = frame[frame[named[0]] == named[0]]  # Narrow by one column first, for speed.
    headers = headers[(headers[named] == named).all(axis=1)]
    if (count := len(headers)) and len(named) > 1:
        verb = by_number(count, "repeats", "repeat")
        note(f"{path}: leaving out {counted(count, 'row')} that {verb} the header.")
        return frame.drop(headers.index).reset_index(drop=True)
    return frame


def _read_parquet(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read parquet with its own types. An index that pandas saved becomes the first column."""
    try:
        table = pq.read_table(pa.BufferReader(b"".join(read_bytes(path))))
        frame = with_plain_types(table).to_pandas()
        if isinstance(frame.index, pd.RangeIndex) and frame.index.name in (None, *frame.columns):
            return frame.reset_index(drop=True)
        if frame.index.name is None or frame.index.name in frame.columns:
            frame.index.name = "column 1"
        return frame.reset_index()
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is a damaged parquet file ({error}). Save it again.") from None
