"""Tables that people made, read the same way however they were saved."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import pairwise
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing, note, suggest
from shardify._tables import delimited
from shardify._tables.delimited import Row
from shardify._tables.text import read_bytes, read_lines, read_text, tidy

__all__ = ["find_column", "fold", "read_lines", "read_table", "read_text"]

_DECLARED = re.compile(r'\s*"?sep=([^\n"])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_MOST_COLUMNS = 100_000

SEMICOLONS = "semicolons"
"""The key in a table's `attrs` that marks it as saved where the comma is the decimal mark."""


def read_table(
    path: str | os.PathLike[str], *, expect: Collection[str] = (), header: bool | None = None
) -> pd.DataFrame:
    """Read CSV, TSV or parquet. Text stays text, trimmed, and only a blank cell is missing.

    Args:
        expect: Header names that mark the header row, matched as `find_column` matches them.
        header: Whether there is a header row. By default there is if a name in `expect` is found.

    Returns:
        Columns named as in the file, or 0, 1, ... without a header. A column whose header is
        blank, as pandas and R write row names, is called `column N`, counting from 1.
    """
    if next(read_bytes(path), b"").startswith(b"PAR1\x15"):
        return _read_parquet(path)
    text, separator = tidy(read_text(path)), None
    if text.startswith("```"):
        text = re.sub(r"(?m)^```\w*$", "", text)
    if declared := _DECLARED.match(text):
        text, separator = "\n" * declared[0].count("\n") + text[declared.end() :], declared[1]
    expected = {fold(name) for name in expect} - {""} if header is not False else set()

    def known(row: Row) -> int:
        return len(expected.intersection(map(fold, row.cells))) if expected else 0

    separator, sample = delimited.sniff(text, path, known, separator)
    if not sample or not text.strip(",; \t\n"):
        raise InputError(f"{path} is empty.")
    first = _header_row(sample, known)
    has_header = first is not None or bool(header)
    if first is None:
        first = _first_row(sample, has_header)
    if first:
        note(f"{path}: the table starts at line {sample[first].line}; what is above is left out.")
    body = sample[first + has_header :]
    names = _names(sample[first], body, path) if has_header else None
    width = len(names) if names else delimited.usual_width(body)
    if width > _MOST_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the limit is {_MOST_COLUMNS:,}.")
    offset, line = (body[0].offset, body[0].line) if body else (len(text), 0)
    frame = _frame(delimited.columns(text[offset:], separator, width, path, line), names, path)
    if separator == ";":
        frame.attrs[SEMICOLONS] = True
    return frame


def find_column(
    frame: pd.DataFrame, names: Iterable[str], path: object, *, required: bool = True
) -> Any:
    """The column called the first of `names` that is there, but for case, spaces and punctuation.

    None if there is none and it is not required.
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


def fold(name: Hashable) -> str:
    """A column's name but for case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _header_row(sample: list[Row], known: Callable[[Row], int]) -> int | None:
    """The row with most expected names, unless it is a row of data that happens to hold one."""
    first = max(range(min(len(sample), 50)), key=lambda position: known(sample[position]))
    names = known(sample[first])
    set_apart = first == 1 and sample[1].line > sample[0].line + 1 and sample[0].filled == 1
    if names > 1 or (names and (set_apart or first <= _first_row(sample, True))):
        return first
    return None


def _first_row(sample: list[Row], has_header: bool) -> int:
    """The position of the first row under any comments and titles."""
    width = delimited.usual_width(sample)
    full = max(row.filled for row in sample[len(sample) // 2 :])
    first = 0
    for position, (row, following) in enumerate(pairwise(sample[:50])):
        alone = row.filled == 1 and bool(row.cells[0]) and full > 1
        set_apart = following.line > row.line + 1
        comment = row.cells[0].startswith("#") and (
            alone or width == 1 or len(row.cells) != width or following.cells[0].startswith("# ")
        )
        # Without a header, "a," may be a row whose second cell is blank.
        title = alone and (has_header or set_apart or len(row.cells) == 1)
        if comment or title:
            first = position + 1
        elif not (has_header and row.filled < full and row.cells[0] and set_apart):
            break
        elif following.filled >= full:
            return position + 1
    return first


def _names(header: Row, body: list[Row], path: object) -> list[str]:
    names = header.cells
    longer = all(len(row.cells) == len(names) + 1 and row.cells[0] for row in body)
    if longer and names[0] and any(row.cells[-1] for row in body):
        note(f"{path}: the header is one name short, so the first column is the rows' names.")
        names = ["", *names]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise InputError(
            f"{path}, line {header.line}: the header repeats {listing(repeated)}. Rename one."
        )
    return names


def _frame(columns: list[pa.ChunkedArray], names: list[str] | None, path: object) -> pd.DataFrame:
    used = [k for k, column in enumerate(columns) if column.null_count < len(column)]
    if names is None:
        return pd.DataFrame(dict(enumerate(c.to_pandas() for c in columns[used[0] : used[-1] + 1])))
    kept = sorted({*used, *(k for k, name in enumerate(names) if name)})
    frame = pd.DataFrame({names[k] or f"column {k + 1}": columns[k].to_pandas() for k in kept})
    named = [name for name in names if name]
    again = frame[frame[named[0]] == named[0]]
    again = again[(again[named] == named).all(axis=1)]
    if len(again) and len(named) > 1:
        note(f"{path}: {len(again):,} rows repeat the header, and are left out.")
        return frame.drop(again.index).reset_index(drop=True)
    return frame


def _read_parquet(path: str | os.PathLike[str]) -> pd.DataFrame:
    try:
        frame = pq.read_table(pa.BufferReader(b"".join(read_bytes(path)))).to_pandas()
        if isinstance(frame.index, pd.RangeIndex):
            return frame.reset_index(drop=True)
        if frame.index.name is None or frame.index.name in frame.columns:
            frame.index.name = "column 1"
        return frame.reset_index()
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is a damaged parquet file ({error}). Save it again.") from None
