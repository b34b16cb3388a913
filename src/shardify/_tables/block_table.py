"""`BlockTable`: a table too long for memory, which is read by column and by block of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.blocks import block_number, code_type, row_blocks
from shardify._tables.arrow import Layout, layout_of
from shardify._tables.conforming import concatenate
from shardify._tables.parquet import (
    ROW_GROUP,
    File,
    FrameWriter,
    all_columns,
    as_index,
    assemble,
    without_index,
)
from shardify._tables.values import distinct, text, text_of

BlockColumn = Callable[[slice], pd.Series]
"""Gives a column's values for one of `row_blocks`. Every block has the same dtype."""


def sliced(values: Any) -> BlockColumn:
    """Make a column of an array that is in memory."""
    return lambda rows: pd.Series(values[rows], copy=False)


def looked_up(values: Any, entries: np.ndarray) -> BlockColumn:
    """Make the column `values[entries]` of a pandas array. The entry -1 gives a missing value."""
    # With the missing value as the last one, a block gets the same dtype whether it has one or not.
    places = np.append(np.arange(len(values)), np.full(int(entries.min(initial=0) < 0), -1))
    table = pd.Series(values.take(places, allow_fill=True))
    return lambda rows: table.take(entries[rows])


@dataclass(frozen=True)
class BlockTable:
    """A column is a function, so it may read a file or compute its values from a small table.

    Where a method takes a `mask`, it looks only at the rows for which that holds.

    Attributes:
        names: Gives the index of a block.
    """

    size: int
    readers: Mapping[Any, BlockColumn]
    names: Callable[[slice], pd.Index]

    def __len__(self) -> int:
        return self.size

    @property
    def columns(self) -> list[Any]:
        return list(self.readers)

    def with_columns(self, columns: Mapping[Any, BlockColumn]) -> "BlockTable":
        """Return a table in which these columns are replaced, or added at the end."""
        return replace(self, readers={**self.readers, **columns})

    def without(self, columns: Iterable[Any]) -> "BlockTable":
        gone = set(columns)
        return replace(self, readers={c: read for c, read in self.readers.items() if c not in gone})

    def renamed(self, old: Any, new: Any) -> "BlockTable":
        readers = {new if c == old else c: read for c, read in self.readers.items()}
        return replace(self, readers=readers)

    def row_blocks(self) -> list[slice]:
        """An empty table has one empty block, which still shows the dtypes."""
        return list(row_blocks(self.size)) or [slice(0, 0)]

    def series(self, column: Any, rows: slice) -> pd.Series:
        values = without_index(self.readers[column](rows))
        values.name = column
        return values

    def frame(self, rows: slice, columns: Iterable[Any]) -> pd.DataFrame:
        """Read some columns of one block, without the index."""
        series = {column: self.series(column, rows) for column in columns}
        return assemble(series, pd.RangeIndex(rows.stop - rows.start))

    def column_blocks(self, column: Any, mask: np.ndarray | None = None) -> Iterator[pd.Series]:
        for rows in self.row_blocks():
            yield _masked(self.series(column, rows), mask, rows)

    def dtype(self, column: Any) -> Any:
        return self.series(column, self.row_blocks()[0]).dtype

    def name_of(self, row: int) -> Any:
        rows = self.row_blocks()[block_number(row)]
        return self.names(rows)[row - rows.start]

    def whole_index(self) -> pd.Index:
        first, *others = map(self.names, self.row_blocks())
        return first.append(others) if others else first

    def whole_column(self, column: Any) -> pd.Series:
        return concatenate(list(self.column_blocks(column))).rename(column)

    def whole(self) -> pd.DataFrame:
        return assemble({c: self.whole_column(c) for c in self.columns}, self.whole_index())

    def distinct(self, column: Any) -> tuple[np.ndarray, list[Any]]:
        """Return `(codes, values)` like `values.distinct`, with codes of the narrowest type."""
        codes, values = np.empty(self.size, np.int8), list[Any]()
        numbers: dict[tuple[bool, str], int] = {}
        for rows in self.row_blocks():
            block = self.series(column, rows)
            if isinstance(block.dtype, pd.CategoricalDtype):
                found, values = block.array.codes, values or distinct(block)[1]
            else:
                places, own = distinct(block)
                keys = [(isinstance(value, str), text(value)) for value in own]
                for key, value in zip(keys, own, strict=True):
                    if numbers.setdefault(key, len(values)) == len(values):
                        values.append(value)
                found = np.array([*map(numbers.get, keys), -1])[places]
            codes = codes.astype(code_type(len(values)), copy=False)
            codes[rows] = found
        return codes, values

    def text(self, column: Any) -> pd.Categorical:
        """Return `text_of` the whole column. That takes one to four bytes a row."""
        codes, values = self.distinct(column)
        used = np.zeros(len(values) + 1, bool)  # The extra entry takes the code -1.
        used[codes] = True
        texts = [text(value) if seen else None for value, seen in zip(values, used, strict=False)]
        by_value = text_of(pd.Series([*texts, None], dtype=object, name=column))
        return pd.Categorical.from_codes(
            by_value.codes[codes], dtype=by_value.dtype, validate=False
        )

    def used_categories(self, column: Any, mask: np.ndarray | None = None) -> pd.Index:
        """Return those categories of a categorical column that some row has."""
        used = None
        for block in self.column_blocks(column, mask):
            categories = block.cat.categories
            used = np.zeros(len(categories) + 1, bool) if used is None else used
            used[block.array.codes] = True
        assert used is not None
        return categories[used[:-1]]

    def texts(self, column: Any, mask: np.ndarray | None = None) -> pd.Series:
        """Return the categories that `text_of` would give the rows, as a column of that name."""
        if isinstance(self.dtype(column), pd.CategoricalDtype):
            blocks: Iterable[pd.Series] = [without_index(self.used_categories(column, mask))]
        else:
            blocks = self.column_blocks(column, mask)
        found = {text(value) for block in blocks for value in distinct(block)[1]}
        categories = text_of(pd.Series(list(found), dtype=object, name=column)).categories
        return pd.Series(categories, dtype=object, name=column)

    def write(self, file: File, mask: np.ndarray, summary_by: str | None = None) -> None:
        """Write the bytes that `write_frame` would write of these rows, and any summary."""
        with FrameWriter(file, self._layouts(mask), summary_by) as writer:
            waiting: list[pd.DataFrame] = []
            for frame in self._named_frames(self.columns, mask):
                waiting.append(frame)
                while sum(map(len, waiting)) >= ROW_GROUP:
                    joined = _stacked(waiting)
                    writer.write(joined.iloc[:ROW_GROUP])
                    waiting = [joined.iloc[ROW_GROUP:]] if len(joined) > ROW_GROUP else []
            if waiting:
                writer.write(_stacked(waiting))

    def _named_frames(self, columns: Sequence[Any], mask: np.ndarray) -> Iterator[pd.DataFrame]:
        for rows in self.row_blocks():
            if mask[rows].any():
                series = {column: self.series(column, rows) for column in columns}
                yield _masked(assemble(series, self.names(rows)), mask, rows)

    def _layouts(self, mask: np.ndarray) -> list[Layout | None]:
        """Choose how to store each column of Python objects, and then the index."""
        objects = [column for column in self.columns if _holds_objects(self.dtype(column))]
        if not objects and not _holds_objects(self.names(self.row_blocks()[0]).dtype):
            return [None] * (len(self.columns) + 1)
        chosen: dict[int, Layout] = {}
        places = [*map(self.columns.index, objects), len(self.columns)]
        for frame in self._named_frames(objects, mask):
            for place, block in zip(places, all_columns(frame), strict=True):
                if chosen.setdefault(place, layout := layout_of(block)) != layout:
                    chosen[place] = {"kind": "json", "dtype": str(block.dtype)}
        return [chosen.get(place) for place in range(len(self.columns) + 1)]


def _masked(block: Any, mask: np.ndarray | None, rows: slice) -> Any:
    return block if mask is None or mask[rows].all() else block.take(np.flatnonzero(mask[rows]))


def _holds_objects(dtype: Any) -> bool:
    return pd.api.types.is_object_dtype(dtype) or getattr(dtype, "storage", None) == "python"


def _stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate frames of the same dtypes."""
    if len(frames) == 1:
        return frames[0]
    *columns, index = map(concatenate, zip(*map(all_columns, frames), strict=True))
    named = dict(zip(frames[0].columns, columns, strict=True))
    return assemble(named, as_index(index, frames[0].index.name))
