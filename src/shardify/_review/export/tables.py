"""Writing `obs` and `var` to an h5ad file a block at a time, in the types that it can hold.

Text with missing values, mixed types and dates all become categories of text. What has changed is
recorded, so that converting the file gives the columns their types again.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._sources.stored.export_record import packed_values
from shardify._tables.values import text

Blocks = Callable[[list[str] | None], Iterator[tuple[pd.DataFrame, np.ndarray]]]
"""Yields a table's blocks with some or all columns, each with a mask of the rows to write."""

_MAX_TEXT_CATEGORIES = 1 << 16
"""Text with missing values and more distinct ones becomes nullable text, to bound the memory."""


class _Written(NamedTuple):
    """How a column is written. `change` is what `export_record.restored` needs to undo that."""

    convert: Callable[[pd.Series], pd.Series]
    change: dict[str, str]


def write_table(
    file: h5py.File, what: str, blocks: Blocks, rows: int, check: Callable[[], None]
) -> dict[str, dict[str, str]]:
    """Write `obs` or `var` with so many `rows`, and return the changes to its columns."""
    first = next(blocks(None))[0].iloc[:0]
    plans = {name: _plan(name, column.dtype, blocks) for name, column in first.items()}
    names = dict(zip(plans, hdf5_names(plans, what), strict=True))
    if as_text := [name for name, plan in plans.items() if "values" in plan.change]:
        note(f"h5ad cannot hold the types of {what}'s {listing(as_text)}, so they become text.")
    index_name = None if first.index.name in first.columns else first.index.name

    def converted(block: pd.DataFrame) -> pd.DataFrame:
        columns = {names[name]: plan.convert(block[name]).array for name, plan in plans.items()}
        return pd.DataFrame(columns, pd.Index(block.index.map(text), object, name=index_name))

    # anndata lays out a table without rows. Its arrays are then made as long as the table.
    with anndata.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Forward slashes")
        anndata.io.write_elem(file, what, converted(first))
    group, start = file[what], 0
    for path in dict(_arrays(converted(first), group)):
        empty = group[path]
        attributes, dtype = dict(empty.attrs), empty.dtype
        del group[path]
        group.create_dataset(path, (rows,), dtype).attrs.update(attributes)
    for block, kept in blocks(None):
        for path, values in _arrays(converted(block[kept]), group) if kept.any() else ():
            check()
            group[path][start : start + len(values)] = values
        start += int(kept.sum())
    return {
        names[name]: {"name": name, **plan.change}
        for name, plan in plans.items()
        if plan.change or names[name] != str(name)
    }


def hdf5_names(names: Iterable[object], what: str) -> list[str]:
    """Return column names that HDF5 can hold, with a warning for each that had to change.

    HDF5 reads a name as a path, so `CD3/CD28` cannot be stored beside `CD3`.
    """
    given = [str(name) for name in names]
    taken, usable = set(given), []
    for name in given:
        parts = name.split("/")
        folders = ("/".join(parts[:end]) for end in range(1, len(parts)))
        if name == "_index" or {"", "."} & set(parts) or not taken.isdisjoint(folders):
            new = name.replace("/", "_")
            while new in taken:
                new += "_"
            warn(f"h5ad cannot hold a column named {name!r} in {what}, so it becomes {new!r}.")
            taken.add(name := new)
        usable.append(name)
    return usable


def _arrays(frame: pd.DataFrame, group: h5py.Group) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array that has an item for each row, with its path in anndata's layout."""
    yield group.attrs["_index"], frame.index.to_numpy(object)
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            yield f"{name}/codes", column.array.codes
        elif isinstance(column.dtype, np.dtype):
            yield name, column.to_numpy()
        else:
            dtype = column.dtype.numpy_dtype if column.dtype.kind in "biu" else np.dtype(object)
            yield f"{name}/values", column.to_numpy(dtype, na_value="" if dtype.kind == "O" else 0)
            yield f"{name}/mask", column.isna().to_numpy()


def _plan(name: str, dtype: Any, blocks: Blocks) -> _Written:
    """Decide how to write a column. Only one of categories or objects is read for that."""
    if isinstance(dtype, pd.CategoricalDtype):
        return _plan_categories(dtype, ((b[name], kept) for b, kept in blocks([name])))
    is_numpy, is_arrow = isinstance(dtype, np.dtype), isinstance(dtype, pd.ArrowDtype)
    if dtype.kind == "f" and not is_numpy:
        return _Written(lambda c: c.astype("Float64").astype(np.float64), {"dtype": str(dtype)})
    is_nullable_text = isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA
    if (dtype.kind in "biuf" and not is_arrow) or is_nullable_text:
        return _Written(lambda column: column, {})

    def kept_values() -> Iterator[pd.Series]:
        return (block[name][kept] for block, kept in blocks([name]))

    facts = [(_is_text(values.dropna()), values.hasnans) for values in kept_values()]
    is_text, has_gaps = all(fact[0] for fact in facts), any(fact[1] for fact in facts)
    if is_text and not has_gaps:
        return _Written(lambda column: column.astype(object), {})
    by_text: dict[str, Any] = {}
    for values in map(pd.Series.dropna, kept_values()):
        by_text.update(zip(map(text, values), values, strict=True))
        if is_text and len(by_text) > _MAX_TEXT_CATEGORIES:
            return _Written(lambda column: column.astype("string"), {"dtype": "object"})
    categories = pd.CategoricalDtype(pd.Index(sorted(by_text), dtype=object))
    if is_text:
        uses_none = any(value is None for v in kept_values() for value in v[v.isna()][:1])
        change = {"dtype": "object", "missing": "None"} if uses_none else {"dtype": "object"}
        return _Written(lambda column: column.astype(object).astype(categories), change)
    originals = pd.Series(list(by_text.values()), list(by_text), dtype)
    return _Written(lambda c: _as_text(c).astype(categories), {"values": packed_values(originals)})


def _plan_categories(
    dtype: pd.CategoricalDtype, blocks: Iterator[tuple[pd.Series, np.ndarray]]
) -> _Written:
    """Leave out the categories that only rows that are not written have."""
    # The extra entry takes the code -1.
    in_all, in_kept = np.zeros((2, len(dtype.categories) + 1), bool)
    for column, kept in blocks:
        in_all[column.array.codes] = in_kept[column.array.codes[kept]] = True
    values = dtype.categories[(in_kept | ~in_all)[:-1]]
    if values.dtype.kind in "biuf" or _is_text(values):
        values = values if values.dtype.kind in "biuf" else values.astype(object)
        return _Written(lambda column: column.cat.set_categories(values), {})
    originals = pd.Series(pd.Categorical(values, values, dtype.ordered), list(map(text, values)))
    originals = originals[~originals.index.duplicated()]
    texts = pd.CategoricalDtype(originals.index.astype(object), dtype.ordered)
    return _Written(lambda c: _as_text(c).astype(texts), {"values": packed_values(originals)})


def _is_text(values: pd.Series | pd.Index) -> bool:
    return pd.api.types.infer_dtype(values, skipna=True) in ("string", "empty")


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).map(text, na_action="ignore").astype(object)
