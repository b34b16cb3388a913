"""Storing a DataFrame as parquet without loss, and reading it by column and by block.

Any parquet reader sees the columns under their own names. What parquet cannot hold, such as unused
categories and their order, is saved in the file's metadata, as a `Layout` for each column.
"""

import base64
import io
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing, suggest
from shardify._core.lazy import cached_property
from shardify._tables.arrow import Layout, from_arrow, layout_of, to_arrow
from shardify._tables.constants import ConstantColumns, is_cheap_to_compare

File = str | os.PathLike[str] | IO[bytes]

ROW_GROUP = 1 << 18
BLOCK_ROWS = 1 << 16
"""The most rows that are read at once, however large a file's row groups are."""

_METADATA_KEY = b"shardify"
_BUFFER_BYTES = 1 << 20

_SUMMARY_KEY = b"shardify.summary"
_MIN_SUMMARISED_ROWS, _MIN_ROWS_PER_KEY = BLOCK_ROWS, 16
"""A file gets a summary only if reading that saves much time."""


def check_names(frame: pd.DataFrame) -> None:
    repeated = [name for name, count in Counter(map(str, frame.columns)).items() if count > 1]
    if repeated:
        raise InputError(f"Several columns share a name: {listing(repeated)}. Rename them.")


def without_index(values: pd.Series | pd.Index) -> pd.Series:
    """Drop the row names, which pandas would hash each time that Arrow looks for an attribute."""
    return pd.Series(values.array, dtype=values.dtype, name=values.name, copy=False)


def index_column(frame: pd.DataFrame) -> pd.Series:
    return without_index(frame.index.to_flat_index())


def all_columns(frame: pd.DataFrame) -> list[pd.Series]:
    """Return a frame's columns, and then its index as one more."""
    return [*(without_index(column) for _, column in frame.items()), index_column(frame)]


def as_index(column: pd.Series, name: Any) -> pd.Index:
    return pd.Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def assemble(columns: Mapping[Any, pd.Series], index: pd.Index) -> pd.DataFrame:
    """Build a frame without copying, and without aligning on the index, whose names may repeat."""
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(index)), copy=False)
    frame.index = index
    if not columns:
        frame.columns = pd.Index([], dtype=str)
    return frame


class FrameWriter:
    """Writes blocks of rows, each as a row group. They must have the same columns and dtypes.

    Args:
        layouts: For each column and then the index, how to store it if its dtype is `object`.
            Without one, such a column is stored as JSON, which holds whatever a later block has.
        summary_by: A column of codes. A large file also stores a *summary*: a row for each code,
            with the categorical and numeric columns that the code determines.
    """

    def __init__(
        self,
        file: File,
        layouts: Sequence[Layout | None] | None = None,
        summary_by: str | None = None,
    ) -> None:
        self._file, self._given, self._summary_by = file, layouts, summary_by
        self._rows = 0
        self._constants: ConstantColumns | None = None
        self._writer: pq.ParquetWriter | None = None

    def write(self, block: pd.DataFrame) -> None:
        columns = all_columns(block)
        if self._writer is None:
            self._writer = self._begin(block, columns)
            if self._summary_by:
                names = [name for name, dtype in block.dtypes.items() if is_cheap_to_compare(dtype)]
                self._constants = ConstantColumns(self._summary_by, names)
        if self._constants:
            self._constants.add(block)
        self._rows += len(block)
        arrays = [convert(c) for convert, c in zip(self._converters, columns, strict=True)]
        self._writer.write_table(pa.table(arrays, self._writer.schema.names))

    def close(self) -> None:
        if self._writer is not None and self._writer.is_open:
            metadata = {_METADATA_KEY: json.dumps(self._described), **self._summary()}
            self._writer.add_key_value_metadata(metadata)
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _summary(self) -> dict[bytes, str]:
        """Return the summary as an item of the file's metadata, if it is worth storing."""
        if not self._constants or self._rows < _MIN_SUMMARISED_ROWS:
            return {}
        table, stream = self._constants.table(), io.BytesIO()
        if self._rows < _MIN_ROWS_PER_KEY * len(table):
            return {}
        with FrameWriter(stream) as writer:
            writer.write(table)
        return {_SUMMARY_KEY: base64.b64encode(stream.getvalue()).decode()}

    def _begin(self, block: pd.DataFrame, columns: list[pd.Series]) -> pq.ParquetWriter:
        check_names(block)
        names = [str(name) for name in block.columns]
        index_name = "__index_level_0__" if block.index.name is None else str(block.index.name)
        while index_name in names:
            index_name = f"_{index_name}"
        names.append(index_name)
        given = self._given or [None] * len(columns)
        layouts, self._converters = zip(*map(_converter, columns, given), strict=True)
        original_names = [*block.columns.tolist(), block.index.name]
        self._described = [
            {**layout, "name": name, "stored": stored}
            for layout, name, stored in zip(layouts, original_names, names, strict=True)
        ]
        empty = [convert(c.iloc[:0]) for convert, c in zip(self._converters, columns, strict=True)]
        metadata = {"pandas": _pandas_metadata(index_name, block)}
        schema = pa.table(empty, names).schema.with_metadata(metadata)
        categorical = [layout["stored"] for layout in self._described if "categories" in layout]
        return pq.ParquetWriter(self._file, schema, compression="zstd", use_dictionary=categorical)


def _converter(
    column: pd.Series, given: Layout | None
) -> tuple[Layout, Callable[[pd.Series], pa.Array]]:
    """Return the column's layout, and a function that converts a block of it to Arrow."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        for_objects = given or {"kind": "json", "dtype": "object"}
        layout = for_objects if column.dtype == object else given or layout_of(column)
        return layout, lambda rows: to_arrow(rows, layout)
    values = pd.Series(column.cat.categories, name=column.name)
    layout = layout_of(values)
    categories = to_arrow(values, layout)
    # Every row group repeats its dictionary, so with very many categories we store plain values.
    dictionary = pa.types.is_large_string(categories.type) and 0 < len(categories) <= ROW_GROUP
    stored = categories.cast(pa.string()) if dictionary else categories

    def convert(rows: pd.Series) -> pa.Array:
        codes = rows.array.codes.astype(np.int32)
        indices = pa.array(codes, mask=codes < 0)
        return (
            pa.DictionaryArray.from_arrays(indices, stored) if dictionary else stored.take(indices)
        )

    return {**layout, "categories": _pack(categories), "ordered": bool(column.cat.ordered)}, convert


def _pack(array: pa.Array) -> str:
    """Serialize categories as text, for the file's JSON metadata."""
    sink, table = pa.BufferOutputStream(), pa.table({"categories": array})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def _pandas_metadata(index_name: str, frame: pd.DataFrame) -> str:
    """Return the least metadata with which `pandas.read_parquet` finds the index."""
    index = {
        "name": None if frame.index.name is None else str(frame.index.name),
        "field_name": index_name,
        "pandas_type": "object",
        "numpy_type": "object",
        "metadata": None,
    }
    return json.dumps({"index_columns": [index_name], "column_indexes": [], "columns": [index]})


class FrameReader:
    """Reads a file of `FrameWriter`. Without `index`, a frame's rows are numbered from 0.

    Attributes:
        layouts: The layout of each column, by name.
    """

    def __init__(self, file: File) -> None:
        # The footer holds the categories, and a column of barcodes has millions.
        self._parquet = pq.ParquetFile(
            file, thrift_string_size_limit=2**31 - 1, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        *layouts, self.index_layout = json.loads(self._parquet.metadata.metadata[_METADATA_KEY])
        self.layouts: dict[Any, Layout] = {layout["name"]: layout for layout in layouts}
        self._categoricals: dict[str, _CategoricalReader] = {}

    def __len__(self) -> int:
        return int(self._parquet.metadata.num_rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._parquet.close()

    def read(
        self, columns: Sequence[Any] | None = None, rows: np.ndarray | None = None, *, index: bool
    ) -> pd.DataFrame:
        """Read all rows, or those with these ascending numbers. A column is read at a time."""

        def read_column(layout: Layout) -> pd.Series:
            name = layout["stored"]
            if rows is None:
                return self._series(self._parquet.read([name], use_threads=False)[name], layout)
            chunks = [
                batch[name].take(_between(rows, at, at + len(batch)) - at)
                for at, batch in self._batches([name], lambda *ends: len(_between(rows, *ends)))
            ]
            return self._series(pa.chunked_array(chunks, self._schema.field(name).type), layout)

        return self._frame(read_column, columns, index, len(self if rows is None else rows))

    def blocks(
        self, columns: Sequence[Any] | None, start: int, stop: int, *, index: bool, size: int = 0
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows from `start` to `stop`, in frames of at most `size` or `BLOCK_ROWS`."""
        names = [layout["stored"] for layout in self._layouts_of(columns)]
        names += [self.index_layout["stored"]] * index
        for at, batch in self._batches(
            names, lambda first, end: first < stop and start < end, size
        ):
            if at >= stop:
                return
            if at + len(batch) > start:
                yield self._block(batch, max(start - at, 0), stop - at, columns, index)

    def summary(self, columns: Sequence[Any]) -> pd.DataFrame | None:
        """Return these columns of the summary, or None unless the file has one with all of them."""
        if (stored := self._parquet.metadata.metadata.get(_SUMMARY_KEY)) is None:
            return None
        with FrameReader(io.BytesIO(base64.b64decode(stored))) as reader:
            return reader.read(columns, index=False) if {*columns} <= {*reader.layouts} else None

    @cached_property
    def _schema(self) -> pa.Schema:
        """pyarrow converts the schema of all columns each time that it is asked for it."""
        return self._parquet.schema_arrow

    def _block(
        self, batch: pa.RecordBatch, start: int, stop: int, columns: Any, index: bool
    ) -> pd.DataFrame:
        def read_column(layout: Layout) -> pd.Series:
            return self._series(pa.chunked_array([batch[layout["stored"]][start:stop]]), layout)

        return self._frame(read_column, columns, index, min(stop, len(batch)) - start)

    def _batches(
        self, names: list[str], is_wanted: Callable[[int, int], Any], size: int = 0
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield `(first row, batch)` from each row group for which `is_wanted(first row, end)`."""
        metadata, end = self._parquet.metadata, 0
        for group in range(metadata.num_row_groups):
            at, end = end, end + metadata.row_group(group).num_rows
            if is_wanted(at, end):
                for batch in self._parquet.iter_batches(size or BLOCK_ROWS, [group], names, False):
                    yield at, batch
                    at += len(batch)

    def _layouts_of(self, columns: Sequence[Any] | None) -> list[Layout]:
        for name in columns or ():
            if name not in self.layouts:
                raise InputError(f"There is no column {name!r}. {suggest(name, self.layouts)}")
        return [self.layouts[name] for name in (self.layouts if columns is None else columns)]

    def _frame(
        self, read_column: Callable[[Layout], pd.Series], columns: Any, index: bool, rows: int
    ) -> pd.DataFrame:
        read = {layout["name"]: read_column(layout) for layout in self._layouts_of(columns)}
        if not index:
            return assemble(read, pd.RangeIndex(rows))
        return assemble(read, as_index(read_column(self.index_layout), self.index_layout["name"]))

    def _series(self, array: pa.ChunkedArray, layout: Layout) -> pd.Series:
        if "categories" not in layout:
            return from_arrow(array, layout)
        if layout["stored"] not in self._categoricals:
            self._categoricals[layout["stored"]] = _CategoricalReader(layout)
        return self._categoricals[layout["stored"]].series(array)


def _between(ascending: np.ndarray, start: int, stop: int) -> np.ndarray:
    return ascending[ascending.searchsorted(start) : ascending.searchsorted(stop)]


class _CategoricalReader:
    """Turns a stored column into a categorical with all the categories in its layout."""

    def __init__(self, layout: Layout) -> None:
        packed = pa.ipc.open_stream(base64.b64decode(layout["categories"])).read_all().column(0)
        self._dtype = pd.CategoricalDtype(
            as_index(from_arrow(packed, layout), None), layout["ordered"]
        )
        self._categories = packed.combine_chunks()
        self._last_dictionary: tuple[pa.Array, pa.Array] | None = None

    def series(self, array: pa.ChunkedArray) -> pd.Series:
        if pa.types.is_dictionary(array.type):
            codes = pa.chunked_array(map(self._dictionary_codes, array.chunks), pa.int32())
        else:
            codes = self._codes(array)
        return pd.Series(
            pd.Categorical.from_codes(codes.fill_null(-1).to_numpy(), dtype=self._dtype)
        )

    def _codes(self, values: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pc.index_in(values.cast(self._categories.type), value_set=self._categories)

    def _dictionary_codes(self, chunk: pa.DictionaryArray) -> pa.Array:
        # Blocks mostly repeat one dictionary, and comparing it is faster than looking it up again.
        if self._last_dictionary is None or not self._last_dictionary[0].equals(chunk.dictionary):
            self._last_dictionary = chunk.dictionary, self._codes(chunk.dictionary)
        return self._last_dictionary[1].take(chunk.indices)
