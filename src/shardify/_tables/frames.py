"""Whole `obs` and `var` tables: stacking the inputs', and storing them, both without loss."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from shardify._tables.arrow import TEXT, layout_of
from shardify._tables.merging import compact, merge_column, merge_values
from shardify._tables.parquet import (
    ROW_GROUP,
    File,
    FrameReader,
    FrameWriter,
    all_columns,
    as_index,
    assemble,
    check_names,
    index_column,
    without_index,
)


def merge_frames(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Stack frames whose columns may be missing, or differ in type or categories.

    Columns and categories keep the order in which they are first seen. Text is Arrow-backed. Each
    frame is copied into compact form as it arrives, so a generator need not keep two in memory.
    """
    columns: dict[Any, dict[int, pd.Series]] = {}
    indexes, index_names = [], set()
    for number, frame in enumerate(frames):
        check_names(frame)
        indexes.append(compact(index_column(frame)))
        index_names.add(frame.index.name)
        for name, column in frame.items():
            columns.setdefault(name, {})[number] = compact(column)
    if not indexes:
        return pd.DataFrame()
    merged = {}
    for name in list(columns):
        pieces = columns.pop(name)  # Popped, so that each column's pieces are freed once merged.
        merged[name] = merge_column([pieces.get(k, len(rows)) for k, rows in enumerate(indexes)])
    index = merge_values([rows for rows in indexes if len(rows)] or indexes[:1])
    return assemble(merged, as_index(index, index_names.pop() if len(index_names) == 1 else None))


def with_default_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Give text pandas' default dtype again, for a frame that goes to the user or to anndata."""
    default = pd.Series(["text"]).dtype

    def restore(column: pd.Series) -> pd.Series:
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype == TEXT:
            return column.cat.rename_categories(column.cat.categories.astype(default))
        if isinstance(column.dtype, pd.StringDtype):
            return column.astype("string" if column.dtype.na_value is pd.NA else default)
        return column

    columns = {name: restore(without_index(column)) for name, column in frame.items()}
    if isinstance(frame.index.dtype, pd.StringDtype):
        return assemble(columns, as_index(restore(index_column(frame)), frame.index.name))
    return assemble(columns, frame.index)


def write_frame(frame: pd.DataFrame, file: File) -> None:
    """Write parquet, a row group at a time. Equal frames give equal bytes."""
    layouts = [
        None if isinstance(column.dtype, pd.CategoricalDtype) else layout_of(column)
        for column in all_columns(frame)
    ]
    with FrameWriter(file, layouts) as writer:
        # pyarrow 18 cannot read a file that has no row group.
        for start in range(0, len(frame) or 1, ROW_GROUP):
            writer.write(frame.iloc[start : start + ROW_GROUP])


def read_frame(
    file: File, columns: Sequence[str] | None = None, *, index: bool = True
) -> pd.DataFrame:
    """Read a file of `write_frame`. With `index=False`, the row names are not read."""
    with FrameReader(file) as reader:
        return reader.read(columns, index=index)
