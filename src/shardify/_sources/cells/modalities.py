"""A further modality of an input, such as its proteins, as a field with a row for each cell.

The modality's own matrix may have other cells, in another order. Its values are then given the
rows of the input's cells, and `transpose.py` sorts them by row in bounded memory.
"""

from collections.abc import Iterator

import numpy as np

from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import Field
from shardify._sources.cells.arrays import BLOCK_BYTES, for_kernel
from shardify._sources.cells.matrices import Csc, Csr, DenseMatrix, Entries, Matrix, ScatteredMatrix

WIDE = 4096
"""A modality with more columns, such as ATAC peaks, is stored without its zeros."""


class Modality:
    """`rows` has each cell's row in the `stored` matrix, or -1 if the cell lacks the modality.

    Attributes:
        matrix: Row `i` belongs to the input's cell `i`. Rows of any other cells follow.
        dtype: The type of the field. For a wide modality, it holds the column numbers too.
    """

    def __init__(self, stored: Matrix, rows: np.ndarray) -> None:
        self.present, self.width = rows >= 0, stored.shape[1]
        is_aligned = np.array_equal(rows, np.arange(stored.shape[0]))
        self.matrix = stored if is_aligned else _RealignedMatrix(stored, rows)
        self.dtype = stored.dtype
        if self.width > WIDE:
            fits_float32 = self.dtype.kind == "f" and self.width <= 2**24
            self.dtype = np.result_type(self.dtype, np.float32 if fits_float32 else np.int32)

    def field(self, name: str, columns: tuple[str, ...]) -> Field:
        wide = self.width > WIDE
        return Field(
            name,
            "ragged" if wide else "array",
            self.dtype.name,
            (None, 2) if wide else (self.width,),
            optional=not self.present.all(),
            on_request=wide,
            columns=columns,
        )

    def nbytes(self) -> int:
        values = 2 * self.matrix.nonzeros() if self.width > WIDE else self.width * len(self.present)
        return values * self.dtype.itemsize

    def arrays(self, blocks: Iterator[SparseRows], start: int, memory: int) -> Iterator[Arrays]:
        """Turn the blocks of `matrix` from cell `start` on into blocks of the field."""
        from scipy.sparse import csr_array

        dense_rows = min(BLOCK_BYTES, memory // 8) // (self.width * self.dtype.itemsize)
        for indptr, indices, values, width in blocks:
            block = csr_array((values, indices, indptr), (len(indptr) - 1, width), copy=True)
            block.check_format()
            step = block.shape[0] if width > WIDE else max(1, dense_rows)
            for first in range(0, block.shape[0], step):
                rows = block[first : first + step]
                count = rows.shape[0]
                if width > WIDE:
                    rows.sum_duplicates()
                    rows.eliminate_zeros()
                    data = np.stack([rows.indices, rows.data], axis=1).astype(self.dtype)
                    starts = 2 * rows.indptr[:-1].astype(np.int64)
                    shapes = np.stack([np.diff(rows.indptr), np.full(count, 2)], axis=1)
                else:
                    data = rows.toarray()
                    starts, shapes = np.arange(count) * width, np.full((count, 1), width)
                present = self.present[start : start + count]
                starts = np.where(present, starts * data.itemsize, -1)
                buffer = data.reshape(-1).view(np.uint8)
                yield Arrays(buffer, starts, shapes * present[:, None], self.dtype)
                start += count


class _RealignedMatrix(ScatteredMatrix):
    """Row `i` is row `rows[i]` of `stored`, or empty for -1. The unused rows come after those."""

    def __init__(self, stored: Matrix, rows: np.ndarray) -> None:
        self._stored, self._targets = stored, np.full(stored.shape[0], -1, np.int32)
        self._targets[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        unused = np.flatnonzero(self._targets < 0)
        self._targets[unused] = len(rows) + np.arange(len(unused))
        super().__init__(stored.name, (len(rows) + len(unused), stored.shape[1]), stored.dtype)

    def nonzeros(self) -> int:
        cells, width = self._stored.shape
        return cells * width if isinstance(self._stored, DenseMatrix) else self._stored.nonzeros()

    def sample(self) -> np.ndarray:
        return self._stored.sample()

    def entries(self, start: int, stop: int, size: int) -> Iterator[Entries]:
        for rows, columns, values in _stored_entries(self._stored, start, stop, size):
            yield Entries(self._targets[rows], columns, values)


def _stored_entries(matrix: Matrix, start: int, stop: int, size: int) -> Iterator[Entries]:
    """`ScatteredMatrix.entries` for a matrix of any layout. A dense one gives its zeros too."""
    if isinstance(matrix, Csc):
        yield from matrix.entries(start, stop, size)
    elif isinstance(matrix, Csr):
        transposed = Csc(
            matrix.name, matrix.shape[::-1], matrix.indptr, matrix.indices, matrix.data
        )
        for columns, rows, values in transposed.entries(start, stop, size):
            yield Entries(rows, columns, values)
    else:
        assert isinstance(matrix, DenseMatrix)
        width = matrix.shape[1]
        for low in range(start, stop, size):
            first, skip = divmod(low, width)
            end = skip + min(size, stop - low)
            block = matrix.array.read(first, first + -(-end // width))
            rows, columns = np.indices(block.shape, np.int32).reshape(2, -1)[:, skip:end]
            yield Entries(rows + first, columns, for_kernel(block.ravel()[skip:end], matrix.dtype))
