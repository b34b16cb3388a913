"""The obs of a parquet file of cells: every column that is not nested."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardify._core import blocks
from shardify._sources.cells.containers import text_index
from shardify._tables.arrow import with_plain_types

_CELL_NAMES = ("BARCODE_SUB_LIB_ID", "cell_barcode")


def obs_blocks(file: pq.ParquetFile) -> Iterator[pd.DataFrame]:
    """Yield consecutive rows, indexed by the cells' names. There is at least one block."""
    schema = file.schema_arrow
    columns = [column.name for column in schema if not pa.types.is_nested(column.type)]
    # The levels of a MultiIndex stay columns. pandas saves a RangeIndex as only its bounds.
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    saved = levels[0] if len(levels) == 1 else None
    numbers = range(file.metadata.num_rows)
    if isinstance(saved, dict):
        bounds = range(saved["start"], saved["stop"], saved["step"])
        numbers = bounds if len(bounds) == len(numbers) else numbers
    names = [name for name in (saved, *_CELL_NAMES) if name in columns]
    index = min(names, key=lambda name: pa.types.is_integer(schema.field(name).type), default=None)
    categories, start = None, 0
    for table in _tables(file, columns):
        if categories is None:
            repeating = [name for name in columns if name != index and _repeats(table[name])]
            is_whole = len(table) == file.metadata.num_rows
            categories = _categories([table] if is_whole else _tables(file, repeating), repeating)
        yield _frame(table, numbers[start : start + len(table)], index, categories)
        start += len(table)


def _tables(file: pq.ParquetFile, columns: Sequence[str]) -> Iterator[pa.Table]:
    if file.metadata.num_rows <= blocks.ROWS:
        yield with_plain_types(file.read(columns, use_threads=False))
        return
    for batch in file.iter_batches(blocks.ROWS, columns=columns, use_threads=False):
        yield with_plain_types(pa.table(batch))


def _repeats(column: pa.ChunkedArray) -> bool:
    """Text that repeats in the first block becomes categorical, as in an h5ad file."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return is_text and pc.count_distinct(column).as_py() < len(column)


def _categories(
    tables: Iterator[pa.Table] | list[pa.Table], columns: Sequence[str]
) -> dict[str, tuple[pa.Array, pd.CategoricalDtype]]:
    """Return the sorted values of each column, for Arrow and for pandas."""
    found: dict[str, pa.Array] = {}
    for table in tables if columns else ():
        for name in columns:
            earlier = [found[name]] if name in found else []
            found[name] = pa.chunked_array(
                [*earlier, *table[name].chunks], table[name].type
            ).unique()
    ordered = {name: values.drop_null().sort() for name, values in found.items()}
    return {name: (v, pd.CategoricalDtype(pd.Index(v.to_pandas()))) for name, v in ordered.items()}


def _frame(
    table: pa.Table,
    numbers: range,
    index: str | None,
    categories: Mapping[str, tuple[pa.Array, pd.CategoricalDtype]],
) -> pd.DataFrame:
    def series(name: str) -> pd.Series:
        column = table[name]
        if name in categories:
            values, dtype = categories[name]
            codes = pc.index_in(column, value_set=values).fill_null(-1).to_numpy()
            return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
        if column.null_count and (pa.types.is_integer(column.type) or column.type == pa.bool_()):
            kind = {pa.bool_(): "boolean", pa.uint64(): "UInt64"}.get(column.type, "Int64")
            return pd.Series(column.to_pylist(), dtype=kind)  # Integers with gaps stay exact.
        return column.to_pandas()

    rows = pd.RangeIndex(len(table))
    obs = pd.DataFrame({name: series(name) for name in table.column_names if name != index}, rows)
    if index is None:
        return obs.set_axis(text_index(pd.Index(numbers).astype(str)))
    is_unnamed = index.startswith("__")  # Such as pandas' `__index_level_0__`.
    return obs.set_axis(text_index(table[index].to_pandas(), None if is_unnamed else index))
