"""Stacking the inputs' `obs` and `var` tables, and storing them as parquet, both without loss.

Any parquet reader sees the columns under their own names. What parquet cannot hold, such as unused
categories and their order, is saved in the file's metadata, as a `Layout` for each column.
"""

import base64
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing, suggest
from shardify._tables.arrow import TEXT, Layout, from_arrow, layout_of, to_arrow
from shardify._tables.merging import compact, merge_column, merge_values

File = str | os.PathLike[str] | IO[bytes]

_ROW_GROUP = 1 << 18
_METADATA_KEY = b"shardify"


def merge_frames(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Stack frames whose columns may be missing, or differ in type or categories.

    Columns and categories keep the order in which they are first seen. Text is Arrow-backed. Each
    frame is copied into compact form as it arrives, so a generator need not keep two in memory.
    """
    columns: dict[Any, dict[int, pd.Series]] = {}
    indexes, index_names = [], set()
    for number, frame in enumerate(frames):
        _check_names(frame)
        indexes.append(compact(_index_column(frame)))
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
    return _assemble(merged, _as_index(index, index_names.pop() if len(index_names) == 1 else None))


def with_default_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Give text pandas' default dtype again, for a frame that goes to the user or to anndata."""
    default = pd.Series(["text"]).dtype

    def restore(column: pd.Series) -> pd.Series:
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype == TEXT:
            return column.cat.rename_categories(column.cat.categories.astype(default))
        if isinstance(column.dtype, pd.StringDtype):
            return column.astype("string" if column.dtype.na_value is pd.NA else default)
        return column

    columns = {name: restore(_without_index(column)) for name, column in frame.items()}
    if isinstance(frame.index.dtype, pd.StringDtype):
        return _assemble(columns, _as_index(restore(_index_column(frame)), frame.index.name))
    return _assemble(columns, frame.index)


def write_frame(frame: pd.DataFrame, file: File) -> None:
    """Write parquet, a row group at a time. Equal frames give equal bytes."""
    _check_names(frame)
    names = [str(name) for name in frame.columns]
    index_name = "__index_level_0__" if frame.index.name is None else str(frame.index.name)
    while index_name in names:
        index_name = f"_{index_name}"
    names.append(index_name)
    columns = [*(_without_index(column) for _, column in frame.items()), _index_column(frame)]
    layouts, converters = zip(*map(_converter, columns), strict=True)

    def rows(start: int, stop: int) -> pa.Table:
        pairs = zip(converters, columns, strict=True)
        return pa.table([convert(column.iloc[start:stop]) for convert, column in pairs], names)

    original_names = [*frame.columns.tolist(), frame.index.name]
    described = [
        {**layout, "name": name, "stored": stored}
        for layout, name, stored in zip(layouts, original_names, names, strict=True)
    ]
    schema = rows(0, 0).schema.with_metadata({"pandas": _pandas_metadata(index_name, frame)})
    categorical = [layout["stored"] for layout in described if "categories" in layout]
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=categorical) as writer:
        # pyarrow 18 cannot read a file that has no row group.
        for start in range(0, len(frame) or 1, _ROW_GROUP):
            writer.write_table(rows(start, start + _ROW_GROUP))
        writer.add_key_value_metadata({_METADATA_KEY: json.dumps(described)})


def read_frame(
    file: File, columns: Sequence[str] | None = None, *, index: bool = True
) -> pd.DataFrame:
    """Read a file of `write_frame`. With `index=False`, the row names are not read."""
    with _open(file) as parquet:
        *layouts, index_layout = _layouts(parquet)
        known = {layout["name"]: layout for layout in layouts}
        read = {}
        for name in known if columns is None else columns:
            if name not in known:
                raise InputError(f"There is no column {name!r}. {suggest(name, known)}")
            read[name] = _read_column(parquet, known[name])
        if not index:
            return _assemble(read, pd.RangeIndex(parquet.metadata.num_rows))
        return _assemble(read, _as_index(_read_column(parquet, index_layout), index_layout["name"]))


def frame_columns(file: File) -> list[str]:
    """Return the column names in a file of `write_frame`, reading only its metadata."""
    with _open(file) as parquet:
        return [layout["name"] for layout in _layouts(parquet)[:-1]]


def _check_names(frame: pd.DataFrame) -> None:
    repeated = [name for name, count in Counter(map(str, frame.columns)).items() if count > 1]
    if repeated:
        raise InputError(f"Several columns share a name: {listing(repeated)}. Rename them.")


def _index_column(frame: pd.DataFrame) -> pd.Series:
    return _without_index(frame.index.to_flat_index())


def _without_index(values: pd.Series | pd.Index) -> pd.Series:
    """Drop the row names, which pandas would hash each time that Arrow looks for an attribute."""
    return pd.Series(values.array, dtype=values.dtype, name=values.name, copy=False)


def _as_index(column: pd.Series, name: Any) -> pd.Index:
    return pd.Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def _assemble(columns: dict[Any, pd.Series], index: pd.Index) -> pd.DataFrame:
    """Build a frame without copying, and without aligning on the index, whose names may repeat."""
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(index)), copy=False)
    frame.index = index
    if not columns:
        frame.columns = pd.Index([], dtype=str)
    return frame


def _converter(column: pd.Series) -> tuple[Layout, Callable[[pd.Series], pa.Array]]:
    """Return the column's layout, and a function that converts a slice of it to Arrow."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        layout = layout_of(column)
        return layout, lambda rows: to_arrow(rows, layout)
    values = pd.Series(column.cat.categories, name=column.name)
    layout = layout_of(values)
    categories = to_arrow(values, layout)
    # Every row group repeats its dictionary, so with very many categories we store plain values.
    dictionary = pa.types.is_large_string(categories.type) and 0 < len(categories) <= _ROW_GROUP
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


def _open(file: File) -> pq.ParquetFile:
    # The footer holds the categories, and a column of barcodes has millions.
    return pq.ParquetFile(file, thrift_string_size_limit=2**31 - 1)


def _layouts(parquet: pq.ParquetFile) -> list[Layout]:
    """Return the layout of each column, followed by that of the index."""
    return json.loads(parquet.metadata.metadata[_METADATA_KEY])


def _read_column(parquet: pq.ParquetFile, layout: Layout) -> pd.Series:
    array = parquet.read([layout["stored"]]).column(layout["stored"])
    if "categories" not in layout:
        return from_arrow(array, layout)
    categories = pa.ipc.open_stream(base64.b64decode(layout["categories"])).read_all().column(0)
    dtype = pd.CategoricalDtype(_as_index(from_arrow(categories, layout), None), layout["ordered"])

    def codes_of(values: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pc.index_in(values.cast(categories.type), value_set=categories.combine_chunks())

    if pa.types.is_dictionary(array.type):
        chunks = [codes_of(chunk.dictionary).take(chunk.indices) for chunk in array.chunks]
        codes = pa.chunked_array(chunks, pa.int32())
    else:
        codes = codes_of(array)
    return pd.Series(pd.Categorical.from_codes(codes.fill_null(-1).to_numpy(), dtype=dtype))
