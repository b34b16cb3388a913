"""Reading AnnData's encodings of tables and text, old and new, from HDF5 or zarr.

anndata can read these too, but importing it takes longer than converting a small atlas.
"""

from collections.abc import Iterator
from contextlib import suppress
from types import EllipsisType
from typing import Any

import h5py
import numpy as np
import pandas as pd

from shardify._core.blocks import row_blocks
from shardify._core.units import counted
from shardify._sources.cells.containers import decoded, text_index
from shardify._sources.hdf5.files import load_filters
from shardify._sources.read_errors import Unusable

Node = Any
"""A group or an array, of h5py or zarr."""

Rows = slice | EllipsisType


def is_group(node: Node) -> bool:
    return not hasattr(node, "dtype")


def child(node: Node | None, *names: str) -> Node | None:
    """The node at this path, or None. Unlike h5py's `get`, it raises if the node is damaged."""
    for name in names:
        if node is None or not is_group(node) or name not in node:
            return None
        node = node[name]
    return None if node is None or attribute(node, "encoding-type") == "null" else node


def attribute_list(node: Node, name: str) -> list[Any]:
    """An attribute as a list. R may write a scalar as a list of one, or the other way round."""
    attributes = node.attrs
    if name not in attributes or isinstance(value := attributes[name], h5py.Empty):
        return []
    return [decoded(item) for item in np.ravel(value).tolist()]


def attribute(node: Node, name: str) -> Any:
    return next(iter(attribute_list(node, name)), None)


def read_values(node: Node, rows: Rows = ...) -> np.ndarray:
    """An array, or some of its rows, with its text as `str` objects."""
    if isinstance(node, h5py.Dataset):
        load_filters(node)
    return _for_pandas(np.atleast_1d(node[rows]))


def read_frame(node: Node, root: Node | None = None) -> pd.DataFrame:
    """A table such as obs. Before anndata 0.7, its categories were in the `uns` of `root`."""
    if is_group(node):
        return _read_rows(node, ..., {})
    records = read_values(node)
    index, *others = records.dtype.names or ()
    columns = {name: _old_column(records[name], name, root) for name in others}
    return _frame(node, columns, index, _for_pandas(records[index]))


def count_rows(node: Node) -> int | None:
    """The length of a table that can be read in blocks. None if it is old or its columns differ."""
    if not is_group(node):
        return None
    shapes: set[tuple[int, ...]] = set()
    for name in [index_name(node), *attribute_list(node, "column-order")]:
        column = node[name]
        arrays = [column, *(child(column, key) for key in ("codes", "values", "mask"))]
        shapes |= {array.shape for array in arrays if array is not None and not is_group(array)}
    shape = shapes.pop() if len(shapes) == 1 else ()
    return shape[0] if len(shape) == 1 else None


def read_blocks(node: Node, rows: int) -> Iterator[pd.DataFrame]:
    """A table of so many `rows`, one block at a time. See `count_rows`."""
    dtypes: dict[str, pd.CategoricalDtype] = {}
    return (_read_rows(node, block, dtypes) for block in row_blocks(rows))


def index_name(node: Node) -> str:
    """The name of the member of a table that holds its index."""
    return attribute(node, "_index") or "_index"


def _read_rows(node: Node, rows: Rows, dtypes: dict[str, pd.CategoricalDtype]) -> pd.DataFrame:
    """`dtypes` keeps the categories of each column from one block to the next."""
    index, order = index_name(node), attribute_list(node, "column-order")
    columns = {name: _column(node, name, rows, dtypes) for name in dict.fromkeys([index, *order])}
    return _frame(node, columns, index, columns[index] if index in order else columns.pop(index))


def _frame(node: Node, columns: dict[str, Any], index: str, labels: Any) -> pd.DataFrame:
    for name, column in columns.items():
        if column.shape != labels.shape:
            raise Unusable(
                f"is damaged: column {name!r} of {node.name.lstrip('/')} has shape "
                f"{column.shape}, but the index has {counted(len(labels), 'row')}. Write it again."
            )
    return pd.DataFrame(columns, index=text_index(labels, None if index == "_index" else index))


def _column(frame: Node, name: str, rows: Rows, dtypes: dict[str, pd.CategoricalDtype]) -> Any:
    """One column of a table: plain, categorical (in either of two encodings) or nullable."""
    node = frame[name]
    if not is_group(node):
        if "categories" not in node.attrs:
            return read_values(node, rows)
        if name not in dtypes:
            categories = frame[attribute(node, "categories")]
            dtypes[name] = _categorical_dtype(read_values(categories), categories)
        return _categorical(read_values(node, rows), dtypes[name])
    if "codes" in node:
        if name not in dtypes:
            dtypes[name] = _categorical_dtype(_column(node, "categories", ..., {}), node)
        return _categorical(read_values(node["codes"], rows), dtypes[name])
    if "mask" not in node:
        raise Unusable(
            f"stores {node.name.lstrip('/')} as {attribute(node, 'encoding-type')!r}, which is "
            "not a kind of column that shardify knows. Drop the column or save it as text."
        )
    values = pd.array(read_values(node["values"], rows))
    if values.dtype.kind == "O":
        values = values.astype("string")
    values[read_values(node["mask"], rows).astype(bool)] = pd.NA
    return values


def _old_column(values: np.ndarray, name: str, root: Node | None) -> Any:
    stored = child(root, "uns", f"{name}_categories")
    if stored is not None and values.dtype.kind in "iu":
        categories = read_values(stored)
        # obs and var shared one entry for columns of the same name, so it may be the other's.
        if (values < len(categories)).all():
            return _categorical(values, _categorical_dtype(categories, stored))
    return _for_pandas(values)


def _categorical_dtype(categories: Any, holder: Node) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(categories), bool(attribute(holder, "ordered")))


def _categorical(codes: np.ndarray, dtype: pd.CategoricalDtype) -> pd.Categorical:
    if codes.dtype.kind == "i":
        codes = np.where(codes == np.iinfo(np.int32).min, -1, codes)  # R's missing integer.
    return pd.Categorical.from_codes(codes, dtype=dtype)


def _for_pandas(array: np.ndarray) -> np.ndarray:
    """The array with text as `str` objects, and numbers in the machine's byte order."""
    if array.dtype.kind in "UT":
        return array.astype(object)
    if array.dtype.kind in "SO":
        return np.array(_all_decoded(array.ravel().tolist()), dtype=object).reshape(array.shape)
    # Naming the dtype also drops the metadata that h5py attaches to it.
    return array if array.dtype.names else array.astype(array.dtype.name, copy=False)


def _all_decoded(items: list[Any]) -> list[Any]:
    """Decode the items that are bytes. Usually all are, and one call for all is much faster."""
    if set(map(type, items)) == {bytes}:
        with suppress(UnicodeDecodeError):
            if len(texts := b"\0".join(items).decode().split("\0")) == len(items):
                return texts
    return [item.decode() if type(item) is bytes else item for item in items]
