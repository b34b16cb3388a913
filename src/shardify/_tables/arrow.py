"""Converting one pandas column to an Arrow array and back without loss, for frames.py.

pyarrow's own conversion refuses columns of mixed objects, and forgets which of None, NaN and NA
stood for a missing value.
"""

import datetime
import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardify._core.errors import InputError

Layout = dict[str, Any]
"""How a column is stored, as JSON. It is saved in parquet files. Its `kind` is one of:

- `text`: strings of the dtype `TEXT`.
- `native`: numbers, booleans, times or nullable strings, of the pandas `dtype`.
- `arrow`: a column that pandas already holds in an Arrow dtype.
- `objects`: Python objects of one type (`holds`), with one type of missing value (`missing`).
- `json`: anything else, as one JSON text for each value.
"""

# Strings held by Arrow, with NaN for a missing one. This is the `str` dtype of pandas 3.
try:
    TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
except TypeError:  # pandas 2.2
    TEXT = pd.StringDtype("pyarrow_numpy")

_MISSING = {"NoneType": None, "float": np.nan, "NAType": pd.NA, "NaTType": pd.NaT}
_OBJECTS = {"string": pa.large_string(), "bytes": pa.large_binary(), "boolean": pa.bool_()}
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_CHECK_ROWS = 1 << 18


def with_plain_types(table: pa.Table) -> pa.Table:
    """Turn the columns that pandas would hold as Decimal, time or UUID objects into plain ones."""
    for number, field in enumerate(table.schema):
        column = table.column(number)
        if pa.types.is_decimal(field.type):
            column = column.cast(pa.string()).cast(pa.float64() if field.type.scale else pa.int64())
        elif pa.types.is_time(field.type) or str(field.type) == "extension<arrow.uuid>":
            column = pa.array([v if v is None else str(v) for v in column.to_pylist()], pa.string())
        else:
            continue
        table = table.set_column(number, field.name, column)
    return table


def layout_of(column: pd.Series) -> Layout:
    """Choose how to store a column that is not categorical."""
    dtype = column.dtype
    if isinstance(dtype, pd.StringDtype):
        if dtype.na_value is not pd.NA:
            return {"kind": "text"}
        if dtype.storage == "pyarrow" or _is_utf8(column):
            return {"kind": "native", "dtype": f"string[{dtype.storage}]"}
    elif isinstance(dtype, pd.ArrowDtype):
        return {"kind": "arrow"}
    elif isinstance(column.array, _MASKED) or dtype.kind in "mM":
        return {"kind": "native", "dtype": str(dtype)}
    elif isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8:
        return {"kind": "native", "dtype": dtype.name}
    elif pd.api.types.is_object_dtype(dtype):
        holds = pd.api.types.infer_dtype(column, skipna=True) if len(column) else "string"
        missing = {kind.__name__ for kind in set(map(type, column[column.isna()]))} or {"float"}
        uniform = holds in _OBJECTS and len(missing) == 1 and missing <= _MISSING.keys()
        if uniform and (holds != "string" or _is_utf8(column)):
            return {"kind": "objects", "holds": holds, "missing": missing.pop()}
    return {"kind": "json", "dtype": str(dtype)}


def _is_utf8(text: pd.Series) -> bool:
    """Return whether Arrow can encode the text. It cannot encode non-UTF-8 file names."""
    try:
        for start in range(0, len(text), _CHECK_ROWS):
            piece = text.iloc[start : start + _CHECK_ROWS].to_numpy(object)
            pa.array(piece, pa.large_string(), from_pandas=True)
    except UnicodeError:
        return False
    return True


def to_arrow(column: pd.Series, layout: Layout) -> pa.Array:
    if layout["kind"] == "json":
        try:
            # A column without any value, such as the symbols of an atlas that has none, is common.
            texts = ["null" if value is None else json.dumps(_to_json(value)) for value in column]
        except TypeError as error:
            raise InputError(
                f"Column {column.name!r} holds {error} objects, which cannot be stored. "
                "Turn them into text or numbers."
            ) from None
        return pa.array(texts, pa.large_string())
    if layout["kind"] == "objects":
        return pa.array(column, _OBJECTS[layout["holds"]])
    if isinstance(column.dtype, np.dtype):
        return pa.array(column.to_numpy().astype(layout["dtype"], copy=False))
    array = pa.array(column)
    # Parquet pages end where chunks do, so the file's bytes would depend on the chunking.
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def from_arrow(array: pa.ChunkedArray, layout: Layout) -> pd.Series:
    if layout["kind"] == "json":
        values = (None if t == "null" else _from_json(json.loads(t)) for t in array.to_pylist())
        column = pd.Series(np.fromiter(values, object, len(array)), dtype=object)
        return column.astype(layout["dtype"])
    if layout["kind"] == "objects":
        objects = array.to_numpy().astype(object)
        if array.null_count:
            objects[array.is_null().to_numpy()] = _MISSING[layout["missing"]]
        return pd.Series(objects, dtype=object, copy=False)
    if layout["kind"] == "arrow":
        return pd.Series(pd.arrays.ArrowExtensionArray(array))
    dtype = TEXT if layout["kind"] == "text" else pd.api.types.pandas_dtype(layout["dtype"])
    if isinstance(dtype, np.dtype):
        numbers = array.to_numpy().astype(dtype, copy=False)
        return pd.Series(numbers, copy=not numbers.flags.writeable)
    return pd.Series(dtype.__from_arrow__(array), copy=False).astype(dtype)


def _to_json(value: Any) -> Any:
    """Make a value fit for JSON. A type that JSON lacks becomes `{type: content}`."""
    if value is pd.NA or value is pd.NaT:
        return {"missing": type(value).__name__}
    if isinstance(value, datetime.datetime | np.datetime64):
        return {"time": pd.Timestamp(value).isoformat()}
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return {"duration": pd.Timedelta(value).isoformat()}
    if isinstance(value, datetime.date):
        return {"date": value.isoformat()}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, pd.Interval):
        return {"interval": [_to_json(value.left), _to_json(value.right), value.closed]}
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _to_json(list(value))}
    if isinstance(value, dict):
        return {"dict": [_to_json(list(item)) for item in value.items()]}
    raise TypeError(type(value).__name__)


_CONSTRUCTORS: dict[str, Any] = {
    "missing": _MISSING.__getitem__,
    "time": pd.Timestamp,
    "duration": pd.Timedelta,
    "date": datetime.date.fromisoformat,
    "bytes": bytes.fromhex,
    "complex": lambda parts: complex(*parts),
    "interval": lambda parts: pd.Interval(*parts),
    "tuple": tuple,
    "dict": dict,
}


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    if isinstance(value, dict):
        ((tag, content),) = value.items()
        return _CONSTRUCTORS[tag](_from_json(content))
    return value
