"""Shared by the sources that meet their samples one at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError
from shardify._schema.fields import RESERVED
from shardify._sources.base import Block, Workspace

Record = Mapping[str, np.ndarray | bytes | tuple[str, bytes]]
"""One sample's fields."""

Scalar = str | int | float | bool

MOST_FIELDS = 256
_MOST_COLUMNS = 2_000
_OVERHEAD = 200


def field_name(name: str) -> str:
    """`index_` for `index`, and likewise for the other keys that every batch has."""
    return f"{name}_" if name in RESERVED else name


def block_bytes(workspace: Workspace) -> int:
    """A block's size: the caller may still hold one while the next is read and copied."""
    return min(workspace.memory // 4, 32_000_000)


def blocks(records: Iterable[Record], workspace: Workspace) -> Iterator[Block]:
    """Gather records. A block ends with the one that fills it, so no two huge ones meet."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += sum(map(_size, record.values()))
        del record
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
    names = dict.fromkeys(name for record in held for name in record)
    block: dict[str, Any] = {name: [record.get(name) for record in held] for name in names}
    held.clear()
    return block


def constant(value: object, rows: int) -> pd.Categorical:
    """An obs column with one value, or none."""
    if value is None:
        return pd.Categorical.from_codes(np.full(rows, -1), pd.Index([], dtype=str))
    return pd.Categorical.from_codes(np.zeros(rows, np.int8), pd.Index([value]))


def numbers_if_exact(column: pd.Series) -> pd.Series:
    """Text as numbers where every value is spelled as its number is: `1` and `0.5`, not `01`."""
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
    """Collects rows whose keys may differ."""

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
        if len(self.columns) > _MOST_COLUMNS:
            raise InputError(
                f"{self.source} has over {_MOST_COLUMNS:,} different keys by sample {name!r}, and "
                "each would be an obs column. Nest those that differ from sample to sample."
            )

    def frame(self) -> pd.DataFrame:
        rows = len(self.names)
        columns = {k: _column(v + [None] * (rows - len(v))) for k, v in self.columns.items()}
        return pd.DataFrame(columns, index=range(rows)).set_axis(pd.Index(self.names, dtype=str))


def _column(values: list[Any]) -> pd.Series:
    """The plainest type that holds every value exactly. Text holds anything."""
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
