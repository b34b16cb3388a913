"""Matrices of cells by genes, however they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows
from shardify._sources.cells.arrays import BLOCK_BYTES, Array, Buffer, Sliced, native
from shardify._sources.cells.faults import Unusable

MAX_AXIS = 2**31 - 1
SAMPLE_SPOTS = 16
SPOT_VALUES = 8192
_BLOCK_ROWS = 1 << 16


class Entries(NamedTuple):
    """Values with their int32 row and column, in any order."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Matrix(ABC):
    """Cells by genes.

    Attributes:
        name: What messages call it, such as `raw.X`.
        dtype: Of the values that it gives, which are exactly those stored.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) != 2 or min(shape) < 0 or max(shape) > MAX_AXIS:
            raise Unusable(
                f"has shape {shape} for {name}. A matrix has two axes of at most {MAX_AXIS:,}."
            )
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise Unusable(f"holds {dtype} in {name}. Save it as integers or floats.")
        self.name, self.shape = name, shape
        self.dtype = np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))

    @abstractmethod
    def nonzeros(self) -> int:
        """How many values are stored, or an estimate for a dense matrix."""

    @abstractmethod
    def sample(self) -> np.ndarray:
        """Some values, from all over the matrix where that is cheap."""

    def check(self) -> None:  # noqa: B027
        """Refuse whatever can be seen to be wrong without reading the values."""


class ByRow(Matrix):
    """A matrix that can be read a few cells at a time."""

    @abstractmethod
    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]: ...


class Scattered(Matrix):
    """A matrix whose cells must be gathered from all over it."""

    sequential = False
    """Whether `entries` has to start at the first."""

    @abstractmethod
    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        """Stored values `start` to `stop`, `size` at a time, checked to lie within the shape."""


class _Compressed(Matrix):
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
        spans = _spots(self.nonzeros(), SPOT_VALUES)
        return np.concatenate([self.data.read(s.start, s.stop).copy() for s in spans])

    def check(self) -> None:
        for start in range(0, self.shape[self.axis], 1 << 20):
            self._offsets(start, min(self.shape[self.axis], start + (1 << 20)))

    def _offsets(self, start: int, stop: int) -> np.ndarray:
        """`indptr[start:stop + 1]` as int64, fit to be used without further checks."""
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
                f"is damaged: the indptr of {self.name} does not rise from 0 to its {stored:,} "
                "stored values. Copy or write it again."
            )
        return offsets

    def _integers(self, array: np.ndarray) -> np.ndarray:
        """As int32 or int64. R has no 64-bit integers, and writes doubles in their place."""
        if array.dtype.kind not in "iu" and not ((abs(array) < 2**53) & (array % 1 == 0)).all():
            raise Unusable(f"is damaged: {self.name} has indices that are not whole numbers.")
        return native(array, np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)


class Csr(_Compressed, ByRow):
    axis = 0

    def unstored_rows(self) -> np.ndarray:
        """The rows that store no value, found from `indptr` alone."""
        return np.flatnonzero(np.diff(self._offsets(0, self.shape[0])) == 0)

    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        most = min(BLOCK_BYTES, memory // 4) // (self.indices.dtype.itemsize + self.dtype.itemsize)
        for first in range(start, stop, _BLOCK_ROWS):
            offsets = self._offsets(first, min(stop, first + _BLOCK_ROWS))
            for a, b in spans_within(offsets, most):
                low, high = int(offsets[a]), int(offsets[b])
                yield SparseRows(
                    offsets[a : b + 1] - low,
                    self._integers(self.indices.read(low, high)),
                    native(self.data.read(low, high), self.dtype),
                    self.shape[1],
                )


class Csc(_Compressed, Scattered):
    axis = 1

    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        offsets = self._offsets(0, self.shape[1])
        for low in range(start, stop, size):
            high = min(stop, low + size)
            rows = self._integers(self.indices.read(low, high))
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise Unusable(
                    f"is damaged: {self.name} has row indices outside its {self.shape[0]:,} "
                    "cells. Copy or write it again."
                )
            lengths = np.diff(offsets.clip(low, high))
            yield Entries(
                native(rows, np.int32),
                np.repeat(np.arange(self.shape[1], dtype=np.int32), lengths),
                native(self.data.read(low, high), self.dtype),
            )


class DenseMatrix(ByRow):
    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, array.shape, array.dtype)
        self.array = array

    def nonzeros(self) -> int:
        sample = self.sample()
        return self.shape[0] * self.shape[1] * int(np.count_nonzero(sample)) // max(len(sample), 1)

    def sample(self) -> np.ndarray:
        # Tiles on the diagonal: a whole row can lie in hundreds of chunks.
        rows, columns = _spots(self.shape[0], 16), _spots(self.shape[1], 512)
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
            count = compress(native(block, self.dtype), indptr, *out)
            yield SparseRows(indptr, out[0][:count], out[1][:count], self.shape[1])


def in_memory(name: str, shape: tuple[int, ...], indptr: np.ndarray, entries: Entries) -> Csr:
    """Entries that are sorted by row, as a matrix."""
    return Csr(name, shape, Sliced(indptr), Sliced(entries.columns), Sliced(entries.values))


def dense_blocks(array: Array, start: int, stop: int, memory: int) -> Iterator[np.ndarray]:
    """Small blocks of rows, read a whole band of chunks at a time if memory allows."""
    row_bytes = max(1, int(np.prod(array.shape[1:])) * array.dtype.itemsize)
    block = max(1, min(BLOCK_BYTES, memory // 16) // row_bytes)
    band = min(block + -block % array.step, max(1, memory // 3 // row_bytes))
    while start < stop:
        end = min(stop, start + band - start % band)
        rows = array.read(start, end)
        for first in range(0, len(rows), block):
            yield rows[first : first + block]
        start = end


def spans_within(offsets: np.ndarray, most: int) -> Iterator[tuple[int, int]]:
    """Cut items into consecutive spans that cover at most `most`, or else a single item."""
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(offsets.searchsorted(offsets[start] + most, "right")) - 1)
        yield start, stop
        start = stop


def _spots(length: int, size: int) -> list[slice]:
    """Evenly spaced slices that include both ends, or all of a short axis."""
    if length <= SAMPLE_SPOTS * size:
        return [slice(0, length)]
    starts = (i * (length - size) // (SAMPLE_SPOTS - 1) for i in range(SAMPLE_SPOTS))
    return [slice(start, start + size) for start in starts]


@kernel
def compress(block: np.ndarray, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """Keep all that is not zero, NaN included. Always writing, then advancing, needs no branch."""
    count = np.uint64(0)
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            value = block[row, column]
            indices[count], values[count] = column, value
            count += np.uint64(value != 0)
        indptr[row + 1] = count
    return int(count)
