"""Giving blocks of several tables the columns and dtypes that `merge_frames` would give them all.

A table may lack a column, or have it in another dtype. `merging.py` chooses a dtype from the values
themselves, so here it is given only those few values of each table that can affect its choice.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from shardify._tables.merging import (
    Piece,
    as_categorical,
    cast,
    compact,
    family,
    merge_column,
    merge_values,
    widened,
)
from shardify._tables.parquet import as_index, assemble, index_column, without_index
from shardify._tables.values import distinct


class Conformer:
    """Call it on a block of any of the tables. No table is read whole.

    Args:
        empties: Each table with no rows, but with those of `columns` that it has.
        blocks_of: `blocks_of(table, column)` reads a column by blocks, or for None the index. It is
            called only where the tables' dtypes do not settle the result.
        index: Whether to conform the index too.
    """

    def __init__(
        self,
        empties: Sequence[pd.DataFrame],
        blocks_of: Callable[[int, Any], Iterable[pd.Series]],
        columns: Sequence[Any],
        index: bool,
    ) -> None:
        def caster(name: Any) -> _Caster:
            pieces = [without_index(frame[name]) if name in frame else None for frame in empties]
            return _Caster(_merged_dtype(pieces, lambda k: blocks_of(k, name), merge_column))

        self._casters = {name: caster(name) for name in columns}
        self._index_caster = None
        if index:
            indexes = list(map(index_column, empties))
            dtype = _merged_dtype(indexes, lambda k: blocks_of(k, None), merge_values)
            self._index_caster = _Caster(dtype)
        names = {frame.index.name for frame in empties}
        self._index_name = names.pop() if len(names) == 1 else None

    def __call__(self, block: pd.DataFrame) -> pd.DataFrame:
        values = {
            name: caster(without_index(block[name]) if name in block else len(block))
            for name, caster in self._casters.items()
        }
        if self._index_caster is None:
            return assemble(values, block.index)
        return assemble(values, as_index(self._index_caster(index_column(block)), self._index_name))


def _merged_dtype(
    empties: Sequence[pd.Series | None],
    blocks_of: Callable[[int], Iterable[pd.Series]],
    merge: Callable[[Sequence[Piece]], pd.Series],
) -> Any:
    """Return the dtype that `merge` would give the whole columns. None is an absent one."""

    def dtype_from(select: Callable[[pd.Series], pd.Series] | None) -> Any:
        pieces: list[Piece] = []
        for table, empty in enumerate(empties):
            if empty is None:
                pieces.append(1)
            elif select is None:
                pieces.append(compact(empty))
            else:
                pieces.append(compact(_selected(blocks_of(table), select)))
        return merge(pieces).dtype

    present = [empty for empty in empties if empty is not None]
    kinds = {(str(empty.dtype), family(empty)) for empty in present}
    if len(kinds) == 1 and present[0].dtype != object:
        return dtype_from(None)
    dtype = dtype_from(_extremes)
    # Values that were not categorical become categories, in the order of their first appearance.
    return dtype_from(_distinct) if isinstance(dtype, pd.CategoricalDtype) else dtype


def _selected(blocks: Iterable[pd.Series], select: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Return what `select` would keep of the blocks' concatenation."""
    return reduce(lambda kept, new: select(concatenate([kept, new])), map(select, blocks))


def concatenate(columns: Sequence[pd.Series]) -> pd.Series:
    """Concatenate columns of one dtype."""
    filled = [column for column in columns if len(column)] or columns[:1]
    return pd.concat(filled, ignore_index=True)


def _extremes(column: pd.Series) -> pd.Series:
    """Keep the least and the greatest of numbers, each kind of object, and else any one value."""
    present = column.dropna()
    if column.dtype == object:
        return present[~present.map(type).duplicated()]
    if column.dtype.kind in "iu" and len(present):
        return present.iloc[[present.argmin(), present.argmax()]]
    return present.iloc[:1]


def _distinct(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _extremes(column)
    codes, first_rows = np.unique(distinct(column)[0], return_index=True)
    return column.iloc[first_rows[codes >= 0]]


class _Caster:
    """Converts blocks of one column to the dtype that `_merged_dtype` gave."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self._last_lookup: tuple[pd.Index, np.ndarray] | None = None

    def __call__(self, block: Piece) -> pd.Series:
        if isinstance(block, int):
            return pd.Series(index=pd.RangeIndex(block), dtype=self.dtype)
        if self.dtype != object and block.dtype != self.dtype and block.isna().all():
            return self(len(block))
        if not isinstance(self.dtype, pd.CategoricalDtype):
            return cast(block, self.dtype)
        values = as_categorical(block)
        if self._last_lookup is None or self._last_lookup[0] is not values.categories:
            ours, theirs = self.dtype.categories, values.categories
            theirs = theirs if theirs.dtype == ours.dtype else widened(pd.Series(theirs))
            lookup = np.append(ours.get_indexer(theirs), -1)
            self._last_lookup = values.categories, lookup
        codes = self._last_lookup[1][values.codes]
        return pd.Series(pd.Categorical.from_codes(codes, dtype=self.dtype))
