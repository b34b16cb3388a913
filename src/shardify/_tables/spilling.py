"""Stacking any number of frames into a `BlockTable` whose values are in a temporary file.

The frames are merged one block of rows at a time. Each block but the last is then written, column
by column, in Arrow's format. Only the categories of categorical columns stay in memory.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardify._core import blocks
from shardify._core.scratch import ScratchFile
from shardify._tables.arrow import from_arrow, layout_of, to_arrow
from shardify._tables.block_table import BlockTable
from shardify._tables.conforming import Conformer
from shardify._tables.frames import merge_frames
from shardify._tables.parquet import all_columns, as_index, assemble

_Reader = Callable[[], pd.Series]


def spill_frames(frames: Iterable[pd.DataFrame], folder: Path | None) -> BlockTable:
    """Return the table that `merge_frames` would give. Without a `folder`, it stays in memory."""
    scratch = ScratchFile(folder) if folder else None
    parts: list[_Block] = []
    for frame in _merged_blocks(frames):
        if parts and scratch:
            parts[-1].spill(scratch)
        parts.append(_Block(frame, parts[-1] if parts else None))
    empties = [part.empty for part in parts]

    def read_stored(number: int, column: Any) -> list[pd.Series]:
        return [parts[number].index() if column is None else parts[number].columns[column]()]

    def reader(column: Any) -> Callable[[slice], Any]:
        """None stands for the index."""
        wanted = [] if column is None else [column]
        conform = Conformer(empties, read_stored, wanted, not wanted) if parts[1:] else None

        def read(rows: slice) -> Any:
            frame = parts[blocks.block_number(rows.start)].frame(wanted, index=not wanted)
            frame = conform(frame) if conform else frame
            return frame.index if column is None else frame[column]

        return read

    columns = dict.fromkeys(column for part in parts for column in part.columns)
    size = sum(part.size for part in parts)
    return BlockTable(size, {column: reader(column) for column in columns}, reader(None))


def _merged_blocks(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield at least one merged frame. All but the last have exactly a block's rows."""
    frames = iter(frames)
    rest = next(frames, None)

    def fill() -> Iterator[pd.DataFrame]:
        nonlocal rest
        room = blocks.ROWS
        while rest is not None and len(rest) <= room:
            room -= len(rest)
            yield rest
            rest = next(frames, None)
        if rest is not None and room:
            yield rest.iloc[:room]
            rest = rest.iloc[room:]

    yield merge_frames(fill())
    while rest is not None:
        yield merge_frames(fill())


class _Block:
    """One block of rows, in the dtypes that it has by itself.

    Attributes:
        columns, index: The functions that read them.
        empty: A frame of those dtypes without rows.
    """

    empty: pd.DataFrame

    def __init__(self, frame: pd.DataFrame, before: "_Block | None") -> None:
        *values, index = all_columns(frame)
        columns = {
            name: _sharing_categories(column, before.empty.get(name)) if before else column
            for name, column in zip(frame.columns, values, strict=True)
        }
        self.size = len(frame)
        self.columns: dict[Any, _Reader] = {n: partial(_same, c) for n, c in columns.items()}
        self.index: _Reader = partial(_same, index)
        # An empty slice would keep the whole column alive.
        no_rows = {name: column.take([]).reset_index(drop=True) for name, column in columns.items()}
        self.empty = assemble(no_rows, as_index(index.take([]), frame.index.name))

    def frame(self, columns: Iterable[Any], *, index: bool) -> pd.DataFrame:
        names = as_index(self.index(), self.empty.index.name) if index else pd.RangeIndex(self.size)
        return assemble({c: self.columns[c]() for c in columns if c in self.columns}, names)

    def spill(self, scratch: ScratchFile) -> None:
        self.columns = {name: _spilled(read(), scratch) for name, read in self.columns.items()}
        self.index = _spilled(self.index(), scratch)


def _same(column: pd.Series) -> pd.Series:
    return column


def _sharing_categories(column: pd.Series, earlier: pd.Series | None) -> pd.Series:
    """If the block before has the same categories, use its copy of them."""
    if earlier is None or not column.dtype == earlier.dtype == "category":
        return column
    ours, theirs = column.cat.categories, earlier.cat.categories
    if ours.dtype != theirs.dtype or not ours.equals(theirs):
        return column
    return _categorical(column.array.codes, earlier.dtype, column.name)


def _categorical(codes: np.ndarray, dtype: pd.CategoricalDtype, name: Any) -> pd.Series:
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), name=name)


def _spilled(column: pd.Series, scratch: ScratchFile) -> _Reader:
    """Write a column, and return the function that reads it back."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        read_codes = _spilled(pd.Series(column.array.codes), scratch)
        return lambda: _categorical(read_codes().to_numpy(), dtype, None)
    layout, sink = layout_of(column), pa.BufferOutputStream()
    table = pa.table({"values": to_arrow(column, layout)})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    size, offset = sink.tell(), scratch.append(sink.getvalue())

    def read() -> pd.Series:
        scratch.read_into(offset, data := np.empty(size, np.uint8))
        return from_arrow(pa.ipc.open_stream(pa.py_buffer(data)).read_all().column(0), layout)

    return read
