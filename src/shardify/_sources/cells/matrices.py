"""Matrices of cells by genes: CSR, CSC and dense.

A `RowMatrix` can be read a few cells at a time. A `ScatteredMatrix` has each cell's values all over
its storage, so it goes through `transpose.py` first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._core.units import counted
from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows
from shardify._sources.cells.arrays import BLOCK_BYTES, Array, Buffer, dense_blocks, for_kernel
from shardify._sources.read_errors import Unusable

MAX_AXIS = 2**31 - 1
SAMPLE_SLICES = 16
SLICE_VALUES = 8192
_BLOCK_ROWS = 1 << 16
_SCAN_ROWS, _SCAN_VALUES, _SCAN_MEMORY = 1024, 1 << 20, 64 << 20
"""Block sizes, in rows, values and bytes, for the scans in `all_entries` and `any_in_rows`."""

ValueTest = Callable[[np.ndarray], np.ndarray]


class Entries(NamedTuple):
    """Values with their int32 row and column, in any order."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Matrix(ABC):
    """Cells by genes.

    Attributes:
        name: What messages call it, such as `raw.X`.
        dtype: The type of the values that it yields. It holds the stored values exactly.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) != 2 or min(shape) < 0 or max(shape) > MAX_AXIS:
            raise Unusable(
                f"has shape {shape} for {name}. A matrix has two axes of at most {MAX_AXIS:,}."
            )
        self.name, self.shape, self.dtype = name, shape, value_dtype(name, dtype)

    @abstractmethod
    def nonzeros(self) -> int:
        """How many values are stored, or an estimate for a dense matrix."""

    @abstractmethod
    def sample(self) -> np.ndarray:
        """Some values, from all over the matrix where that is cheap."""

    @abstractmethod
    def all_entries(self, size: int = 1 << 18) -> Iterator[Entries]:
        """Every stored value, in blocks of `size` values. A `RowMatrix` ignores `size`."""

    @abstractmethod
    def any_in_rows(self, rows: np.ndarray, test: ValueTest) -> np.ndarray:
        """For each of the sorted `rows`, whether one of its stored values passes the test."""

    def genes_per_cell(self) -> np.ndarray:
        """How many values each cell has stored. Unless the matrix is CSR, this reads all of it."""
        genes = np.zeros(self.shape[0], np.int64)
        for entries in self.all_entries():
            np.add.at(genes, entries.rows, 1)
        return genes

    def check(self) -> None:  # noqa: B027
        """Raise for any damage that can be found without reading the values."""


class RowMatrix(Matrix):
    """A matrix that can be read a few cells at a time."""

    @abstractmethod
    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        """Cells `start` to `stop`, in blocks. Each block may overwrite the one before."""

    def wanted_rows(
        self, start: int, stop: int, memory: int, wanted: np.ndarray | None
    ) -> Iterator[SparseRows]:
        """Like `rows`, but a subclass may leave empty the cells that `Workspace.wanted` omits."""
        return self.rows(start, stop, memory)

    def all_entries(self, size: int = 0) -> Iterator[Entries]:
        first = 0
        for indptr, indices, values, _ in self.rows(0, self.shape[0], _SCAN_MEMORY):
            lengths = np.diff(indptr)
            yield Entries(first + np.arange(len(lengths)).repeat(lengths), indices, values)
            first += len(lengths)

    def any_in_rows(self, rows: np.ndarray, test: ValueTest) -> np.ndarray:
        found = np.zeros(self.shape[0], bool)
        # Rows that are near each other are read as one range.
        for near in np.split(rows, np.flatnonzero(np.diff(rows // _SCAN_ROWS)) + 1):
            start, stop = (int(near[0]), int(near[-1]) + 1) if len(near) else (0, 0)
            for indptr, _, values, _ in self.rows(start, stop, _SCAN_MEMORY):
                stored = np.flatnonzero(np.diff(indptr))
                found[start + stored] = np.logical_or.reduceat(test(values), indptr[stored])
                start += len(indptr) - 1
        return found[rows]


class ScatteredMatrix(Matrix):
    """A matrix that is not stored cell by cell."""

    sequential = False
    """Whether `entries` can start only at the first value."""

    @abstractmethod
    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        """Stored values `start` to `stop`, `size` at a time, checked to lie within the shape."""

    def all_entries(self, size: int = 1 << 18) -> Iterator[Entries]:
        return self.entries(0, self.nonzeros(), size)

    def any_in_rows(self, rows: np.ndarray, test: ValueTest) -> np.ndarray:
        found = np.zeros(self.shape[0], bool)
        for entries in self.all_entries(_SCAN_VALUES):
            found[entries.rows[test(entries.values)]] = True
            if found[rows].all():
                break
        return found[rows]


class _CompressedMatrix(Matrix):
    """What CSR and CSC share. `indptr` runs along `axis`."""

    axis: int

    def __init__(
        self, name: str, shape: tuple[int, ...], indptr: Array, indices: Array, data: Array
    ) -> None:
        super().__init__(name, shape, data.dtype)
        self.indptr, self.indices, self.data = indptr, indices, data
        if indptr.shape != (shape[self.axis] + 1,) or indices.shape != (data.shape[0],):
            raise Unusable(
                f"is damaged: {name} has shape {shape}, but its indptr has shape {indptr.shape}, "
                f"its indices {indices.shape} and its data {data.shape}. Write it again."
            )

    def nonzeros(self) -> int:
        return self.data.shape[0]

    def sample(self) -> np.ndarray:
        spans = _sample_slices(self.nonzeros(), SLICE_VALUES)
        return np.concatenate([self.data.read(s.start, s.stop).copy() for s in spans])

    def check(self) -> None:
        for start in range(0, self.shape[self.axis], 1 << 20):
            self.offsets(start, min(self.shape[self.axis], start + (1 << 20)))

    def offsets(self, start: int, stop: int) -> np.ndarray:
        """`indptr[start:stop + 1]` as int64, checked to rise and to stay within the data."""
        offsets = self._integers(self.indptr.read(start, stop + 1)).astype(np.int64)
        stored, dtype = self.nonzeros(), self.indptr.dtype
        if dtype.kind in "iu" and (
            stored > np.iinfo(dtype).max or (dtype.itemsize == 4 and offsets.min() < 0)
        ):
            raise Unusable(
                f"is damaged: the indptr of {self.name} overflowed {dtype.name} ({stored:,} values "
                "are stored). Write it again from the original, with an int64 indptr."
            )
        if (
            not 0 <= offsets[0] <= offsets[-1] <= stored
            or (offsets[1:] < offsets[:-1]).any()
            or (start == 0 and offsets[0] != 0)
            or (stop == self.shape[self.axis] and offsets[-1] != stored)
        ):
            raise Unusable(
                f"is damaged: the indptr of {self.name} does not rise from 0 to its "
                f"{counted(stored, 'stored value')}. Copy or write it again."
            )
        return offsets

    def _integers(self, array: np.ndarray) -> np.ndarray:
        """Convert indices to int32 or int64. Accept whole floats, which R writes for int64."""
        if array.dtype.kind not in "iu" and not ((abs(array) < 2**53) & (array % 1 == 0)).all():
            raise Unusable(f"is damaged: {self.name} has indices that are not whole numbers.")
        return for_kernel(array, np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)


class Csr(_CompressedMatrix, RowMatrix):
    axis = 0

    def genes_per_cell(self) -> np.ndarray:
        genes = np.empty(self.shape[0], np.int32)
        for rows in row_blocks(len(genes)):
            genes[rows] = np.diff(self.indptr.read(rows.start, rows.stop + 1).astype(np.int64))
        return genes

    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        limit = min(BLOCK_BYTES, memory // 4) // (self.indices.dtype.itemsize + self.dtype.itemsize)
        for first in range(start, stop, _BLOCK_ROWS):
            offsets = self.offsets(first, min(stop, first + _BLOCK_ROWS))
            for a, b in spans_within(offsets, limit):
                low, high = int(offsets[a]), int(offsets[b])
                yield SparseRows(
                    offsets[a : b + 1] - low,
                    self._integers(self.indices.read(low, high)),
                    for_kernel(self.data.read(low, high), self.dtype),
                    self.shape[1],
                )


class Csc(_CompressedMatrix, ScatteredMatrix):
    axis = 1

    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        offsets = self.offsets(0, self.shape[1])
        for low in range(start, stop, size):
            high = min(stop, low + size)
            rows = self._integers(self.indices.read(low, high))
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise Unusable(
                    f"is damaged: {self.name} has row indices outside its "
                    f"{counted(self.shape[0], 'cell')}. Copy or write it again."
                )
            lengths = np.diff(offsets.clip(low, high))
            yield Entries(
                for_kernel(rows, np.int32),
                np.repeat(np.arange(self.shape[1], dtype=np.int32), lengths),
                for_kernel(self.data.read(low, high), self.dtype),
            )


class DenseMatrix(RowMatrix):
    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, array.shape, array.dtype)
        self.array = array

    def nonzeros(self) -> int:
        sample = self.sample()
        return self.shape[0] * self.shape[1] * int(np.count_nonzero(sample)) // max(len(sample), 1)

    def sample(self) -> np.ndarray:
        # Small tiles along the diagonal, since one whole row can span hundreds of chunks.
        rows, columns = _sample_slices(self.shape[0], 16), _sample_slices(self.shape[1], 512)
        tiles = [
            self.array.stored[rows[i % len(rows)], columns[i % len(columns)]]
            for i in range(max(len(rows), len(columns)))
        ]
        return np.concatenate([np.asarray(tile).ravel() for tile in tiles])

    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        indices, values = Buffer(np.int32), Buffer(self.dtype)
        for block in dense_blocks(self.array, start, stop, memory):
            indptr = np.zeros(len(block) + 1, np.int64)
            out = indices.take(block.size), values.take(block.size)
            count = dense_to_csr(for_kernel(block, self.dtype), indptr, *out)
            yield SparseRows(indptr, out[0][:count], out[1][:count], self.shape[1])


SPARSE_CLASSES: dict[str, type[Csr] | type[Csc]] = {"csr": Csr, "csc": Csc}


def value_dtype(name: str, stored: np.dtype) -> np.dtype:
    """The type in which a matrix's values are encoded. bool and float16 are widened."""
    if stored.kind not in "biuf" or stored.itemsize > 8:
        raise Unusable(f"holds {stored} in {name}. Save it as integers or floats.")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(stored.name, stored.name))


def spans_within(offsets: np.ndarray, limit: int) -> Iterator[tuple[int, int]]:
    """Cut items into consecutive ranges of at most `limit` values, or of a single item.

    Item `i` has the values from `offsets[i]` to `offsets[i + 1]`.
    """
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(offsets.searchsorted(offsets[start] + limit, "right")) - 1)
        yield start, stop
        start = stop


def _sample_slices(length: int, size: int) -> list[slice]:
    """Evenly spaced slices that include both ends, or all of a short axis."""
    if length <= SAMPLE_SLICES * size:
        return [slice(0, length)]
    starts = (i * (length - size) // (SAMPLE_SLICES - 1) for i in range(SAMPLE_SLICES))
    return [slice(start, start + size) for start in starts]


@kernel
def dense_to_csr(
    block: np.ndarray, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> int:
    """Write the values that are not zero, NaN included, as CSR, and return their number.

    Every value is written, and a zero is overwritten by the next. That needs no branch.
    """
    count = np.uint64(0)
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            value = block[row, column]
            indices[count], values[count] = column, value
            count += np.uint64(value != 0)
        indptr[row + 1] = count
    return int(count)
