"""Cutting delimited text into cells, and finding the separator that does it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shardify._core.errors import InputError

SPACES = " "
"""As a separator: any run of blanks."""

_SEPARATORS = ("\t", ",", ";", "|", SPACES)
_SAMPLE = 200


class Row(NamedTuple):
    """Trimmed cells, with the line and the offset in the text at which they start."""

    line: int
    offset: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def rows(text: str, separator: str, path: object, line: int = 1) -> Iterator[Row]:
    """The rows that are not blank. Unlike the csv module, it allows blanks around quotes."""
    if separator == SPACES:
        cell = re.compile(r'[ \t]*(?:"((?:[^"]|"")*+)"|([^ \t\n]*))(?:[ \t]*(\n|\Z)|[ \t]+)')
    else:
        mark = re.escape(separator)
        pad = rf"[^\S\n{mark}]*"
        cell = re.compile(rf'(?:{pad}"((?:[^"]|"")*+)"{pad}|([^{mark}\n]*))(?:(\n|\Z)|{mark})')
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if text.find('"', start, end) < 0:
            cells = text[start:end].split(None if separator == SPACES else separator)
        else:
            cells, end = _quoted(text, start, cell, f"{path}, line {line}")
        cells = [value.strip() for value in cells]
        if any(cells):
            yield Row(line, start, cells)
        line += text.count("\n", start, end)
        start = end


def _quoted(text: str, start: int, cell: re.Pattern[str], where: str) -> tuple[list[str], int]:
    cells = []
    while match := cell.match(text, start):
        quoted, bare, last = match.groups()
        if quoted is None and bare.lstrip().startswith('"') and bare.count('"') % 2:
            break
        cells.append(bare if quoted is None else quoted.replace('""', '"'))
        start = match.end()
        if last is not None:
            return cells, start
    raise InputError(f'{where}: a quote (") is opened and not closed. Close or remove it.')


def usual_width(sample: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in sample)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def sniff(
    text: str, path: object, known: Callable[[Row], int], separator: str | None
) -> tuple[str, list[Row]]:
    """The separator, and the first rows. `known` counts the expected header names in a row."""
    if separator:
        return separator, list(islice(rows(text, separator, path), _SAMPLE))
    scores: dict[str, tuple[int, float, float]] = {}
    samples: dict[str, list[Row]] = {}
    failures = {}
    for mark in _SEPARATORS:
        sample = samples[mark] = []
        try:
            sample.extend(islice(rows(text, mark, path), _SAMPLE))
        except InputError as error:
            failures[mark] = error
        body = [row for row in sample if not row.cells[0].startswith("#")] or sample
        width = usual_width(body)
        fitting = sum(len(row.cells) == width for row in body) / max(len(body), 1)
        split = sum(len(row.cells) > 1 for row in body) / max(len(body), 1)
        named = max((known(row) for row in sample if len(row.cells) > 1), default=0)
        if mark == SPACES:
            # Spaces are common inside values, so they need stronger evidence.
            rest = {len(row.cells) for row in body[1:]}
            even = fitting == 1 or (width > 2 and len(body[0].cells) > 1 and rest == {width})
            plausible = not scores and (named > 1 or (width > 1 and even))
        else:
            plausible = named > 1 or split >= 0.5
        if plausible:
            scores[mark] = (named, split, fitting)
    best = max(scores, key=scores.__getitem__, default="\t")
    if best in failures:
        raise failures[best]
    if best == "," and scores.get(";") == scores[","]:
        raise InputError(
            f"{path}, line {samples[best][0].line}: the separator could be ',' or ';'. "
            "Add a first line that says sep=, or sep=;"
        )
    return best, samples[best]


def columns(
    text: str, separator: str, width: int, path: object, line: int
) -> list[pa.ChunkedArray]:
    """`width` columns of trimmed text, null where blank, without the blank rows."""
    found = _regular(text, separator, width)
    if found is None:
        found = _irregular(text, separator, width, path, line)
    found = [pc.if_else(pc.equal(column, ""), None, column) for column in found]
    keep = np.any([column.is_valid().to_numpy() for column in found], axis=0)
    return found if keep.all() else [column.filter(keep) for column in found]


def _regular(text: str, separator: str, width: int) -> list[pa.ChunkedArray] | None:
    """Arrow's parser, many times faster, for text on which it agrees with `rows`."""
    if separator == SPACES or not separator.isascii():
        return None
    if '"' in text:
        mark = re.escape(separator)
        cell = rf'(?:"(?:[^"]|"")*"|[^"{mark}\n]*)'
        whole = pa.array([text], pa.large_string())
        if not pc.match_substring_regex(whole, rf"\A{cell}(?:[{mark}\n]{cell})*\z")[0].as_py():
            return None
    names = [str(position) for position in range(width)]
    try:
        table = csv.read_csv(
            pa.BufferReader(text.encode()),
            csv.ReadOptions(column_names=names, use_threads=False),
            csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [pc.utf8_trim_whitespace(column) for column in table.columns]


def _irregular(
    text: str, separator: str, width: int, path: object, line: int
) -> list[pa.ChunkedArray]:
    flat: list[str] = []
    for row in rows(text, separator, path, line):
        if any(row.cells[width:]):
            raise InputError(
                f"{path}, line {row.line} has {len(row.cells)} values, but the table has {width} "
                f"columns. Put quotes around a value that holds {separator!r}."
            )
        flat += row.cells[:width] + [""] * (width - len(row.cells))
    return [pa.chunked_array([pa.array(flat[k::width], pa.string())]) for k in range(width)]
