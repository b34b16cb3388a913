"""Giving the table's columns their types. Text that repeats becomes categorical.

In a text file, a column holds numbers by the rules of `--labels`, and booleans if all its values
are `True` or `False`. Those rules look at the distinct values, of which a column of scores has
millions. Such a column is judged by its first values, and Arrow then checks and parses them all.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.blocks import code_type
from shardify._core.errors import InputError, warn
from shardify._resolve.labels.tables import PLAIN_NUMBER, to_obs_column
from shardify._tables.conforming import concatenate
from shardify._tables.merging import compact, family
from shardify._tables.numbers import MISSING, number_formats, number_pattern, parse_numbers
from shardify._tables.parquet import without_index
from shardify._tables.values import dense
from shardify._write.annotation.table import GivenTable

MANY_VALUES = 1 << 16
"""A column with more distinct values than this is never made categorical."""

Take = Callable[[np.ndarray], pd.Series]
"""Returns a column's values in these rows of the table. The row -1 gives a missing value."""

_BOOLEANS = {"true": True, "false": False}
_WHOLE = "-?(?:0|[1-9][0-9]*)"
# The dtypes and spellings of numbers with more digits than `PLAIN_NUMBER` allows.
_LONG = {"Int64": _WHOLE, "UInt64": _WHOLE, "Float64": rf"{PLAIN_NUMBER}|-?[1-9][0-9]{{15}}\.[0-9]"}


def first_distinct(blocks: Iterable[pd.Series]) -> pd.Series:
    """Return a column's distinct values. Of more than `MANY_VALUES`, return only the first."""
    seen: list[pd.Series] = []
    for block in blocks:
        seen = [concatenate([*seen, without_index(block).dropna()]).drop_duplicates()]
        if len(seen[0]) > MANY_VALUES:
            break
    return seen[0].iloc[: MANY_VALUES + 1].reset_index(drop=True)


class ColumnReader:
    """Loads one typed column of the table at a time.

    Args:
        as_text: The columns that stay text even if they look like numbers.
    """

    def __init__(self, table: GivenTable, columns: Sequence[str], as_text: Collection[str]) -> None:
        self._table, self._as_text = table, as_text
        self._formats: dict[Any, tuple[str, str]] = {}
        if table.is_text:
            self._distinct = {name: first_distinct(self._blocks(name)) for name in columns}
            # The columns are judged together, since one may show that the file has decimal commas.
            texts = pd.DataFrame({n: v.astype(object) for n, v in self._distinct.items()})
            texts.attrs = table.head.attrs
            self._formats = number_formats(
                texts, [c for c in columns if c not in as_text], table.name
            )

    def load(self, name: str) -> Take:
        if not self._table.is_text:
            return _taker(self._typed_column(name))
        values = self._distinct[name].astype(object).rename(name)
        if len(values) <= MANY_VALUES:
            return self._by_lookup(name, values)
        numbers = None if name in self._as_text else self._many_numbers(name)
        return numbers or _taker(compact(self._table.column(name)).array)

    def _blocks(self, name: str) -> Iterable[pd.Series]:
        return (block[name] for block in self._table.blocks([name]))

    def _typed_column(self, name: str) -> Any:
        column = dense(self._table.column(name))
        if column.dtype == object and not all(map(pd.api.types.is_scalar, column)):
            raise InputError(
                f"The column {name!r} of {self._table.name} holds lists. Give each item a column "
                "of its own, or leave it out."
            )
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.array
        if family(column) == "text":
            if (texts := compact(column)).dtype == object:
                raise InputError(
                    f"The column {name!r} of {self._table.name} holds text that is not valid "
                    "Unicode. Decode it again."
                )
            is_few = len(first_distinct(self._blocks(name))) <= MANY_VALUES
            return pd.Categorical(texts) if is_few else texts.array
        return pd.array(column, "boolean") if family(column) == "bool" else column.array

    def _by_lookup(self, name: str, values: pd.Series) -> Take:
        """Type the distinct values, and keep for each row only which of them it has."""
        if name in self._formats:
            typed = parse_numbers(values, *self._formats[name], self._table.name)
        else:
            typed = pd.Categorical(values) if name in self._as_text else _typed(values)
        value_set, dtype = pa.array(values, pa.large_string()), code_type(len(values))
        found = (pc.index_in(_arrow_text(block), value_set) for block in self._blocks(name))
        codes = np.concatenate(
            [*(np.array(f.fill_null(-1), dtype) for f in found), dtype.type([-1])]
        )
        take = _taker(typed)
        return lambda rows: take(codes[rows])

    def _many_numbers(self, name: str) -> Take | None:
        """Parse a column of numbers a block at a time. Return None if it holds other text."""
        marks = self._formats.get(name)
        pattern = f"^(?:{number_pattern(*marks) if marks else PLAIN_NUMBER})$"
        numbers, start, are_whole = np.empty(len(self._table)), 0, True
        for block in self._blocks(name):
            texts = _without_missing(block)
            if len(odd := texts.filter(pc.invert(pc.match_substring_regex(texts, pattern)))):
                long = None if marks else _long_numbers(lambda: self._blocks(name))
                if long is not None:
                    return _taker(long)
                if start:  # `number_formats` has reported on the first values.
                    warn(
                        f"{self._table.name}: column {name!r} stays text, because it has "
                        f"{odd[0].as_py()!r} among its numbers. If it is meant to hold numbers, "
                        "correct such cells or leave them blank."
                    )
                return None
            if marks:
                texts = pc.replace_substring_regex(texts, f"[{marks[1]} ']", "")
                texts = pc.replace_substring(texts, marks[0], ".")
            are_whole = are_whole and not pc.any(pc.match_substring_regex(texts, "[.eEf]")).as_py()
            numbers[start : start + len(texts)] = np.asarray(texts.cast(pa.float64()))
            start += len(texts)
        take = _taker(pd.arrays.NumpyExtensionArray(numbers))
        # The patterns allow 15 digits, which a float holds exactly.
        return (lambda rows: take(rows).astype("Int64")) if are_whole else take


def looks_like_text(values: pd.Series) -> bool:
    """Whether text that is saved and read again is still text."""
    return isinstance(_typed(values.dropna().drop_duplicates().astype(object)), pd.Categorical)


def _typed(texts: pd.Series) -> Any:
    """Return booleans or numbers, among which R's `NA` is missing, or else categories."""
    known = texts[~texts.isin(MISSING)]
    if len(known) and known.str.lower().isin(_BOOLEANS).all():
        typed = known.str.lower().map(_BOOLEANS)
    elif isinstance(typed := to_obs_column(known, as_text=False), pd.Categorical):
        is_long = len(known) and known.str.contains("[0-9]{16}").any()
        long = _long_numbers(lambda: [texts]) if is_long else None
        return pd.Categorical(texts) if long is None else long
    return pd.array(np.asarray(typed)).take(known.index.get_indexer(texts.index), allow_fill=True)


def _long_numbers(blocks: Callable[[], Iterable[pd.Series]]) -> Any:
    """Parse numbers of over 15 digits. Return None unless one dtype holds them all exactly."""
    for name, pattern in _LONG.items():
        dtype, parsed = pd.api.types.pandas_dtype(name), []
        with contextlib.suppress(pa.ArrowInvalid):  # A number is too large for the dtype.
            for texts in map(_without_missing, blocks()):
                if not pc.all(
                    pc.match_substring_regex(texts, f"^(?:{pattern})$"), min_count=0
                ).as_py():
                    break
                parsed.append(texts.cast(pa.from_numpy_dtype(dtype.numpy_dtype)))
            else:
                return dtype.__from_arrow__(pa.concat_arrays(parsed))
    return None


def _without_missing(block: pd.Series) -> pa.Array:
    texts = _arrow_text(block)
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING, texts.type)), None, texts)
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _arrow_text(block: pd.Series) -> pa.Array:
    return pa.array(without_index(block), pa.large_string(), from_pandas=True)


def _taker(values: Any) -> Take:
    if isinstance(values, pd.arrays.NumpyExtensionArray) and values.dtype.kind in "iu":
        values = pd.array(values.to_numpy(), copy=False)  # Nullable, or gaps would give floats.
    return lambda rows: pd.Series(values.take(rows.astype(np.int64), allow_fill=True))
