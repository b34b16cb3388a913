"""Concatenating the pieces of one column, one from each input, for `frames.merge_frames`.

`pandas.concat` loses information when dtypes differ: it rounds large integers, takes True for 1,
and drops categories. These functions choose a dtype that holds every value exactly.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from shardify._core.blocks import code_type, row_blocks
from shardify._tables.arrow import TEXT

Piece: TypeAlias = pd.Series | int
"""One input's values, or else its number of rows if it lacks the column."""


def compact(column: pd.Series) -> pd.Series:
    """Copy a column without its index. Text moves to Arrow, where it takes a third the memory."""
    dtype = column.dtype
    if isinstance(dtype, pd.StringDtype | np.dtype) and family(column) == "text":
        arrow = "string[pyarrow]" if getattr(dtype, "na_value", None) is pd.NA else TEXT
        with suppress(UnicodeError):
            return pd.Series(column.array.astype(arrow), copy=False)
    # A view would keep alive the whole block of the frame that it came from.
    return pd.Series(column.array, dtype=dtype, copy=True)


def merge_column(pieces: Sequence[Piece]) -> pd.Series:
    """Concatenate. The result is categorical, where possible, if a piece is or if kinds differ."""
    columns = _columns(pieces)
    if len({(str(column.dtype), family(column)) for column in columns}) > 1:
        # The dtype of a piece whose values are all missing is arbitrary, so it is ignored.
        with_values = [p if isinstance(p, int) or p.notna().any() else len(p) for p in pieces]
        pieces = with_values if _columns(with_values) else pieces
        columns = _columns(pieces)
    families = {family(column) for column in columns}
    # True equals 1, so the two cannot both be categories.
    can_be_categories = "other" not in families and not {"bool", "number"} <= families
    categorical = [isinstance(column.dtype, pd.CategoricalDtype) for column in columns]
    if (can_be_categories and (any(categorical) or len(families) > 1)) or (
        all(categorical) and len(families) == 1
    ):
        return _merge_categories(pieces)
    return merge_values(pieces)


def merge_values(pieces: Sequence[Piece]) -> pd.Series:
    """Concatenate in the narrowest dtype that holds every value, which may be `object`."""
    columns = _columns(pieces)
    dtype = _common_dtype(columns, gaps=len(columns) < len(pieces))
    parts = [
        pd.Series(index=pd.RangeIndex(piece), dtype=dtype)
        if isinstance(piece, int)
        else cast(piece, dtype)
        for piece in pieces
    ]
    if len(parts) == 1:
        return parts[0]
    if isinstance(dtype, np.dtype):
        joined = np.concatenate([part.to_numpy() for part in parts])
        return pd.Series(joined, dtype=dtype, copy=False)
    return pd.concat(parts, ignore_index=True)


def _columns(pieces: Sequence[Piece]) -> list[pd.Series]:
    return [piece for piece in pieces if not isinstance(piece, int)]


def family(column: pd.Series) -> str:
    """Return the kind of the values or categories: bool, number, text, bytes or other."""
    values = column.dtype.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if values.dtype.kind in "biuf":
        return "bool" if values.dtype.kind == "b" else "number"
    holds = pd.api.types.infer_dtype(values, skipna=True)
    if values is not column and holds in ("mixed-integer", "integer", "mixed-integer-float"):
        return "number"
    if values is not column and holds == "mixed" and set(map(type, values)) <= {str, float}:
        return "number"  # Like text and integers, these are categories that were merged before.
    return {"string": "text", "bytes": "bytes", "boolean": "bool"}.get(holds, "other")


def _common_dtype(columns: list[pd.Series], *, gaps: bool) -> object:
    """Choose the dtype. `gaps` means that it must also be able to hold missing values."""
    dtypes = list(dict.fromkeys(column.dtype for column in columns))
    if any(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        return np.dtype(object)
    if len(dtypes) == 1 and not (gaps and isinstance(dtypes[0], np.dtype)):
        return dtypes[0]
    if all(isinstance(dtype, pd.StringDtype) for dtype in dtypes):
        return TEXT
    if len(dtypes) == 1 and dtypes[0].kind not in "biuf":
        return dtypes[0]
    if all(family(column) == "bool" for column in columns):
        return pd.BooleanDtype()
    if all(dtype.kind in "iuf" for dtype in dtypes):
        return _common_number(columns, dtypes, gaps=gaps)
    return np.dtype(object)


def _common_number(columns: list[pd.Series], dtypes: list, *, gaps: bool) -> object:
    """Choose as NumPy does, except where its choice is a float that would round integers."""
    wide = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
    nullable = not all(isinstance(dtype, np.dtype) for dtype in dtypes)
    if wide.kind == "f":  # NumPy also chooses a float for int64 with uint64.
        integers = [c for c in columns if c.dtype.kind in "iu" and c.notna().any()]
        low = min((int(column.min()) for column in integers), default=0)
        high = max((int(column.max()) for column in integers), default=0)
        if any(dtype.kind == "f" for dtype in dtypes):
            if max(-low, high) > 2**53:
                return np.dtype(object)
            return pd.Float64Dtype() if nullable else wide
        if high >= 2**63 and low < 0:
            return np.dtype(object)
        wide = np.dtype(np.int64 if high < 2**63 else np.uint64)
    return pd.array(np.empty(0, wide)).dtype if gaps or nullable else wide


def _merge_categories(pieces: Sequence[Piece]) -> pd.Series:
    """Concatenate as one categorical, with the categories in the order of first appearance."""
    categoricals = [as_categorical(column) for column in _columns(pieces)]
    # Files of one atlas mostly repeat the same categories, so a run of equal lists is kept once.
    lists: list[pd.Index] = []
    list_numbers = []
    for column in categoricals:
        new = column.categories
        if not (lists and lists[-1].dtype == new.dtype and lists[-1].equals(new)):
            lists.append(new)
        list_numbers.append(len(lists) - 1)
    filled = [pd.Series(values) for values in lists if len(values)] or [pd.Series(lists[0])]
    if len({values.dtype for values in filled}) > 1:
        filled = list(map(widened, filled))
    new_codes, categories = pd.factorize(merge_values(filled))
    narrow = code_type(len(categories))
    # Each list gets a lookup from its own codes to the merged ones. A last entry maps -1 to -1.
    ends = np.cumsum([len(values) for values in lists])[:-1]
    lookups = [np.append(part, -1).astype(narrow) for part in np.split(new_codes, ends)]
    recoded = (
        lookups[at][column.codes] for at, column in zip(list_numbers, categoricals, strict=True)
    )
    codes = [np.full(p, -1, narrow) if isinstance(p, int) else next(recoded) for p in pieces]
    # The result is ordered only if every piece is, and the merged order agrees with each.
    ordered = all(column.ordered for column in categoricals) and all(
        (np.diff(lookup[:-1].astype(np.int64)) > 0).all() for lookup in lookups
    )
    dtype = pd.CategoricalDtype(categories, ordered=ordered)
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), dtype=dtype), copy=False)


def cast(column: pd.Series, dtype: Any) -> pd.Series:
    """Convert a column to the dtype that was chosen for it and others."""
    if column.dtype == dtype:
        return column
    return (column if _is_float32(dtype) else widened(column)).astype(dtype)


def widened(column: pd.Series) -> pd.Series:
    """Turn each float32 into the float64 with the same text, by which encoders know it.

    `astype` would make 0.10000000149011612 of 0.1. Other dtypes stay as they are.
    """
    if not _is_float32(column.dtype):
        return column
    values = column.to_numpy(np.float64, na_value=np.nan)
    for rows in row_blocks(len(values)):
        block = values[rows]
        has_fraction = block != np.trunc(block)  # The text of a whole number has all its digits.
        texts = pa.array(block[has_fraction].astype(np.float32)).cast(pa.string())
        block[has_fraction] = texts.cast(pa.float64()).to_numpy()
    return pd.Series(values, column.index, name=column.name, copy=False)


def _is_float32(dtype: Any) -> bool:
    return bool(getattr(dtype, "numpy_dtype", dtype) == np.float32)


def as_categorical(column: pd.Series) -> pd.Categorical:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    codes, values = pd.factorize(column.astype("f4") if column.dtype == "f2" else column)
    return pd.Categorical.from_codes(codes, values)
