"""The table that a user gives to `annotate`, which may have a row for each of many samples.

A small one is held whole. A large one is read from parquet, into which text is first copied.
"""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing
from shardify._core.urls import is_url
from shardify._tables.arrow import TEXT
from shardify._tables.merging import family
from shardify._tables.parquet import BLOCK_ROWS
from shardify._tables.user_tables import is_parquet, is_unnamed, read_table, read_text_table

TEXT_BLOCK = 4 << 20
"""The characters of a text file that are parsed at once."""


class GivenTable:
    """Reads a table's columns, by block or whole.

    Attributes:
        name: What messages call it.
        head: Its first rows, or all of them if it `is_whole`.
        is_frame: Whether it was given in memory.
        is_text: Whether it was saved as text, so that its columns have no types yet.
        index: The columns made of an index that has a name or holds text, unlike row numbers.
    """

    def __init__(self, given: Any, expected: Collection[str], scratch: Path) -> None:
        """`expected` are the headers by which to find a text file's header row."""
        self._file: pq.ParquetFile | None = None
        self._stored: dict[str, str] = {}
        self.is_frame, self.is_text = isinstance(given, pd.DataFrame | pd.Series), False
        if self.is_frame:
            self.name, self.head = f"the {type(given).__name__}", _with_index_as_column(given)
        elif not isinstance(given, str | os.PathLike):
            raise InputError(f"The table is a path or a DataFrame, not {type(given).__name__}.")
        elif is_parquet(given):
            self.name = os.fspath(given)
            self._open_parquet()
        else:
            self.name, self.is_text = os.fspath(given), True
            self._open_text(expected, scratch / "table.parquet")
        self.head = self.head.rename(columns=_header)
        if len(repeated := self.head.columns[self.head.columns.duplicated()]):
            raise InputError(
                f"There are several columns called {listing(repeated)} in {self.name}. Rename one."
            )
        levels = self.head.shape[1] - pd.DataFrame(given).shape[1] if self.is_frame else 0
        self.index = [
            name
            for place, (name, column) in enumerate(self.head.items())
            if (
                not self.is_text and family(column) == "text"
                if is_unnamed(name)
                else place < levels
            )
        ]

    def __len__(self) -> int:
        return len(self.head) if self._file is None else int(self._file.metadata.num_rows)

    @property
    def is_whole(self) -> bool:
        return self._file is None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def blocks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        if self._file is None:
            for start in range(0, len(self.head), BLOCK_ROWS):
                yield self.head.iloc[start : start + BLOCK_ROWS][list(columns)]
            return
        stored = [self._stored[name] for name in columns]
        with self._explaining_damage():
            for batch in self._file.iter_batches(BLOCK_ROWS, columns=stored, use_threads=False):
                yield _to_pandas(batch).rename(columns=_header)

    def column(self, name: str) -> pd.Series:
        if self._file is None:
            return self.head[name]
        with self._explaining_damage():
            return _to_pandas(self._file.read([self._stored[name]], use_threads=False)).iloc[:, 0]

    def blank_rows_without(self, key: str) -> None:
        """Keep a row without a key, such as one of units, from making numbers look like text."""
        if self.is_text and self.is_whole:
            self.head.loc[self.head[key].isna()] = None

    def _open_parquet(self) -> None:
        # `read_table` reads what pyarrow cannot open in place, and explains what is damaged.
        with contextlib.suppress(pa.ArrowException, OSError):
            if not is_url(self.name) and pq.read_metadata(self.name).num_rows > BLOCK_ROWS:
                self._use_file(Path(self.name))
                self.head = next(self.blocks(list(self._stored)))
                return
        self.head = read_table(self.name)

    def _open_text(self, expected: Collection[str], copy: Path) -> None:
        blocks = read_text_table(self.name, expected, True, TEXT_BLOCK, TEXT)
        self.head = next(blocks)
        if (second := next(blocks, None)) is None:
            return
        schema = pa.schema(dict.fromkeys(self.head.columns, pa.large_string()))
        with pq.ParquetWriter(copy, schema, compression="lz4", use_dictionary=False) as writer:
            for block in chain([self.head, second], blocks):
                # A block leaves out a column that has no header, if it is blank there.
                full = block.reindex(columns=schema.names).astype(TEXT)
                writer.write_table(pa.Table.from_pandas(full, schema, False, nthreads=1))
        self._use_file(copy)

    def _use_file(self, path: Path) -> None:
        self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self._stored = {_header(name): name for name in self._file.schema_arrow.names}

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.name} is a damaged parquet file ({error}). Save it again."
            ) from None


def _header(name: object) -> str:
    text = "column 1" if name == "__index_level_0__" else str(name)
    return "_source" if text.lower() == "_source" else text


def _with_index_as_column(given: pd.DataFrame | pd.Series) -> pd.DataFrame:
    if isinstance(given, pd.Series) and given.name is None:
        raise InputError("The Series has no name for its column. Give it one with rename().")
    frame, index = pd.DataFrame(given), given.index
    if index.name in frame.columns or (isinstance(index, pd.RangeIndex) and index.name is None):
        return frame.reset_index(drop=True)
    names = [name or f"column {level + 1}" for level, name in enumerate(index.names)]
    return frame.reset_index(names=names, allow_duplicates=True)


def _to_pandas(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Convert so that a column's dtype does not depend on whether these rows lack a value."""

    def dtype_for(kind: pa.DataType) -> Any:
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return TEXT
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return pd.array(pa.array([], kind).to_numpy(zero_copy_only=False)).dtype
        return None

    return table.to_pandas(ignore_metadata=True, types_mapper=dtype_for, use_threads=False)
