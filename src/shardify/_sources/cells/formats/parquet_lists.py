"""The matrix of a parquet file: each cell is a list of values, and perhaps one of gene numbers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardify._core.lazy import cached_property
from shardify._native.kernels import kernel, u64
from shardify._schema.columns import SparseRows
from shardify._sources.cells.arrays import BLOCK_BYTES, Buffer, for_kernel
from shardify._sources.cells.formats.parquet_tables import ParquetGenes
from shardify._sources.cells.matrices import RowMatrix, dense_to_csr
from shardify._sources.read_errors import Unusable

MARKER_NUMBER, MARKER_VALUE = 1, -2
"""The entry that starts each cell of Tahoe-100M, and is no gene."""

_SAMPLE_MEMORY = 4 << 20
_BYTES_PER_VALUE = 16
_MAX_BLOCK_CELLS = 512
"""Blocks are sized by the mean number of values per cell. This caps a block of larger cells."""


class Lists(NamedTuple):
    """Consecutive cells, as the file has them. Dense cells have no `numbers`."""

    offsets: np.ndarray
    values: np.ndarray
    numbers: np.ndarray | None


def list_columns(schema: pa.Schema) -> dict[str, np.dtype]:
    """The columns that hold lists of numbers, with the type of those numbers."""
    return {
        column.name: np.dtype(item.to_pandas_dtype())
        for column in schema
        if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        and (pa.types.is_integer(item := column.type.value_type) or pa.types.is_floating(item))
    }


class ListMatrix(RowMatrix):
    """Reads a few cells at a time, so that the size of a row group does not matter.

    Attributes:
        counts, indices: The columns of values and of gene numbers. Dense cells have no `indices`.
        marker: Whether Tahoe's marker entry is dropped from the start of a cell.
    """

    def __init__(
        self,
        name: str,
        file: pq.ParquetFile,
        counts: str,
        indices: str | None,
        genes: ParquetGenes,
        marker: bool,
    ) -> None:
        shape = (file.metadata.num_rows, len(genes.var))
        super().__init__(name, shape, list_columns(file.schema_arrow)[counts])
        self.counts, self.indices, self.marker = counts, indices, marker
        self._file, self._genes = file, genes

    @cached_property
    def row_groups(self) -> list[tuple[int, int]]:
        """Each row group's number of cells and of values."""
        paths = [column.path.rsplit(".", 2)[0] for column in self._file.schema]
        column, metadata = paths.index(self.counts), self._file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return [(group.num_rows, group.column(column).num_values) for group in groups]

    def nonzeros(self) -> int:
        stored = sum(values for _, values in self.row_groups)
        if self.indices or not stored:
            return stored
        return stored * len(self.sample()) // max(len(self._first_cells.values), 1)

    def sample(self) -> np.ndarray:
        return self._sparse(self._first_cells, Buffer(np.int32), Buffer(self.dtype)).values

    def starts_with_marker(self) -> bool:
        """Whether any of the first cells starts with Tahoe's marker entry."""
        offsets, values, numbers = self._first_cells
        starts = offsets[:-1][np.diff(offsets) > 0]
        return numbers is not None and bool(
            ((numbers[starts] == MARKER_NUMBER) & (values[starts] == MARKER_VALUE)).any()
        )

    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        return self.wanted_rows(start, stop, memory, None)

    def wanted_rows(
        self, start: int, stop: int, memory: int, wanted: np.ndarray | None
    ) -> Iterator[SparseRows]:
        indices, values = Buffer(np.int32), Buffer(self.dtype)
        for cells in self._read(start, stop, memory, wanted):
            yield self._sparse(cells, indices, values)

    @cached_property
    def _first_cells(self) -> Lists:
        return next(self._read(0, self.shape[0], _SAMPLE_MEMORY, None), self._empty_cells(0))

    def _empty_cells(self, count: int) -> Lists:
        return Lists(np.zeros(count + 1, np.int64), np.empty(0, self.dtype), np.empty(0, np.int64))

    def _read(
        self, start: int, stop: int, memory: int, wanted: np.ndarray | None
    ) -> Iterator[Lists]:
        """Cells `start` to `stop`. Those of a row group without a wanted cell are left empty."""
        columns = [self.counts, self.indices] if self.indices else [self.counts]
        limit, end = min(BLOCK_BYTES, memory // 8) // _BYTES_PER_VALUE, 0
        for group, (cells, values) in enumerate(self.row_groups):
            row, end = end, end + cells
            low, high = max(start, row), min(stop, end)
            if low >= high:
                continue
            if wanted is not None and not wanted[low - start : high - start].any():
                yield self._empty_cells(high - low)
                continue
            size = min(max(1, limit * cells // max(values, 1)), _MAX_BLOCK_CELLS)
            for batch in self._file.iter_batches(size, [group], columns, use_threads=False):
                first, row = row, row + len(batch)
                if row > low:
                    yield self._lists(batch[max(low - first, 0) : min(high, row) - first])
                if row >= high:
                    break
            else:
                raise Unusable(
                    f"is damaged: row group {group} has fewer than its {cells:,} rows. "
                    "Copy or write it again."
                )

    def _lists(self, batch: pa.RecordBatch) -> Lists:
        lengths, values = _flattened(batch, self.counts)
        offsets = np.append(0, lengths.cumsum(dtype=np.int64))
        if not self.indices:
            if (wrong := lengths != self.shape[1]).any():
                raise Unusable(
                    f"has a list of {lengths[wrong][0]:,} values in {self.counts!r}, but "
                    f"{self._genes.path} has {self.shape[1]:,} genes. Give the right table with "
                    "--var, or the column of gene numbers with --indices."
                )
            return Lists(offsets, values, None)
        number_lengths, numbers = _flattened(batch, self.indices)
        if not np.array_equal(lengths, number_lengths):
            raise Unusable(
                f"has a cell whose lists in {self.counts!r} and {self.indices!r} differ in length. "
                "Check --counts and --indices, or write it again."
            )
        return Lists(offsets, values, numbers)

    def _sparse(self, cells: Lists, indices: Buffer, data: Buffer) -> SparseRows:
        indptr, size = np.zeros(len(cells.offsets), np.int64), len(cells.values)
        out = indices.take(size), data.take(size)
        if cells.numbers is None:
            block = for_kernel(cells.values, self.dtype).reshape(-1, self.shape[1])
            dense_to_csr(block, indptr, *out)
        elif size:
            values, columns = cells.values.astype(self.dtype, copy=False), self._genes.columns
            bad = _to_csr(cells.offsets, cells.numbers, values, columns, self.marker, indptr, *out)
            if bad >= 0:
                raise Unusable(
                    f"has the gene number {cells.numbers[bad]} in {self.indices!r}, which "
                    f"{self._genes.path} lacks ({self._genes.numbering}). Give the table that "
                    "belongs to these cells with --var."
                )
        return SparseRows(indptr, out[0][: indptr[-1]], out[1][: indptr[-1]], self.shape[1])


def _flattened(batch: pa.RecordBatch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The length of each list of a column, and a view of all their items."""
    column = batch.column(name)
    items = column.flatten()
    if column.null_count or items.null_count:
        raise Unusable(
            f"has nulls in {name!r}. Write it again with numbers only, and with empty lists for "
            "a cell that has no genes."
        )
    return pc.list_value_length(column).to_numpy(), items.to_numpy()


@kernel
def _to_csr(
    offsets: np.ndarray,
    numbers: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    marker: bool,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
) -> int:
    """Write the cells as CSR. Return the position of the first unknown gene number, or -1."""
    count, last = u64(0), u64(len(columns) - 1)
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        if marker and start < stop:
            start += numbers[start] == MARKER_NUMBER and values[start] == MARKER_VALUE
        for i in range(start, stop):
            # A negative number becomes a huge one, and so also gets the last entry.
            column = columns[min(u64(numbers[u64(i)]), last)]
            if column < 0:
                return i
            indices[count], data[count] = column, values[u64(i)]
            count += u64(1)
        indptr[row + 1] = count
    return -1
