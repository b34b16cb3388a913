"""What the sources of this folder share: gathering samples into blocks, and building `obs`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError
from shardify._core.urls import as_path
from shardify._schema.fields import RESERVED
from shardify._sources.base import Block, Source, Workspace

Record = Mapping[str, np.ndarray | bytes | tuple[str, bytes]]
"""One sample's fields by name. A tuple is `(extension, bytes)`."""

Scalar = str | int | float | bool

MAX_FIELDS = 256
_MAX_COLUMNS = 2_000
_OVERHEAD = 200  # Roughly the bytes that Python needs to hold one value, besides its data.


@dataclass(frozen=True)
class PathSource(Source):
    """A source that reads the absolute `path`, and that messages call `title`."""

    path: str
    title: str

    @property
    def name(self) -> str:
        return self.title

    def files(self) -> list[Path]:
        return [as_path(self.path)]


def field_name(name: str) -> str:
    """Add an underscore to a name that every batch has as a key: `index` gives `index_`."""
    return f"{name}_" if name in RESERVED else name


def block_bytes(workspace: Workspace) -> int:
    """Return a block's size. The caller may still hold one while the next is read and copied."""
    return min(workspace.memory // 4, 32_000_000)


def blocks(records: Iterable[Record], workspace: Workspace) -> Iterator[Block]:
    """Gather records into blocks. Each is yielded once full, before another record is read."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += sum(map(_size, record.values()))
        del record  # Otherwise a huge record would stay alive while the next is read.
        if size >= block_bytes(workspace):
            yield _drain(held)
            size = 0
    if held:
        yield _drain(held)


def _size(value: np.ndarray | bytes | tuple[str, bytes]) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + _OVERHEAD
    return len(value[1] if isinstance(value, tuple) else value) + _OVERHEAD


def _drain(held: list[Record]) -> Block:
    """Move the records into a block, and leave the list empty."""
    names = dict.fromkeys(name for record in held for name in record)
    block: dict[str, Any] = {name: [record.get(name) for record in held] for name in names}
    held.clear()
    return block


def constant(value: object, rows: int) -> pd.Categorical:
    """Return an obs column with `value` in every row. None gives missing values."""
    if value is None:
        return pd.Categorical.from_codes(np.full(rows, -1), pd.Index([], dtype=str))
    return pd.Categorical.from_codes(np.zeros(rows, np.int8), pd.Index([value]))


def numbers_if_exact(column: pd.Series) -> pd.Series:
    """Turn text into numbers if every value would print back the same: `1` or `0.5`, not `01`."""
    if not (pd.api.types.is_object_dtype(column) or isinstance(column.dtype, pd.StringDtype)):
        return column
    codes, values = pd.factorize(column)
    for kind in (int, float):
        try:
            if len(values) and all(repr(kind(v)) == v and v[-1].isdigit() for v in values):
                numbers = [*map(kind, values), None]
                return _column([numbers[code] for code in codes]).set_axis(column.index)
        except (ValueError, TypeError):
            continue
    return column


class ObsBuilder:
    """Builds `obs` a sample at a time. A key that a sample lacks gives a missing value."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.names: list[str] = []
        self.columns: dict[str, list[Scalar | None]] = {}

    def add(self, name: str, row: Mapping[str, Scalar]) -> None:
        for key, value in row.items():
            column = self.columns.setdefault(key, [])
            column.extend([None] * (len(self.names) - len(column)))
            column.append(value)
        self.names.append(name)
        if len(self.columns) > _MAX_COLUMNS:
            raise InputError(
                f"{self.source} has over {_MAX_COLUMNS:,} different keys by sample {name!r}, and "
                "each would be an obs column. Nest those that differ from sample to sample."
            )

    def frame(self) -> pd.DataFrame:
        rows = len(self.names)
        columns = {k: _column(v + [None] * (rows - len(v))) for k, v in self.columns.items()}
        return pd.DataFrame(columns, index=range(rows)).set_axis(pd.Index(self.names, dtype=str))


def _column(values: list[Any]) -> pd.Series:
    """Return a column of booleans, integers or floats if that loses nothing, and else of text."""
    kinds = set(map(type, values))
    gaps = type(None) in kinds
    kinds.discard(type(None))
    largest = max((abs(value) for value in values if type(value) is int), default=0)
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean" if gaps else bool)
    if kinds == {int} and largest < 2**63:
        return pd.Series(values, dtype="Int64" if gaps else np.int64)
    if kinds <= {int, float} and largest <= 2**53:
        return pd.Series(values, dtype=np.float64)
    return pd.Series([v if v is None else _text(v) for v in values])


def _text(value: Scalar) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    # JSON may hold half of a surrogate pair, which parquet cannot.
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()
