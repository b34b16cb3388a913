"""One field of many samples, in the three forms that sources, readers and collators exchange."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SparseRows(NamedTuple):
    """CSR rows: row `i` is `indices[indptr[i]:indptr[i + 1]]` and the same slice of `values`."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    width: int

    def cut(self, rows: slice) -> "SparseRows":
        """Return some consecutive rows, whose indices and values are views of these."""
        indptr = self.indptr[rows.start : rows.stop + 1]
        stored = slice(indptr.item(0), indptr.item(-1))
        return SparseRows(
            indptr - stored.start, self.indices[stored], self.values[stored], self.width
        )


class Arrays(NamedTuple):
    """An array for each sample, all C-ordered and of one dtype, at any offsets in one buffer.

    Attributes:
        buffer: uint8.
        starts: The int64 byte offset of each sample's array, or -1 if it lacks the field.
        shapes: int64, samples by axes. A sample that lacks the field has zeros.
    """

    buffer: np.ndarray
    starts: np.ndarray
    shapes: np.ndarray
    dtype: np.dtype

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray | None], dtype: np.dtype, axes: int) -> "Arrays":
        """Pack C-ordered arrays that have this dtype and number of axes into one buffer."""
        shapes = np.array([(0,) * axes if a is None else a.shape for a in arrays], np.int64)
        sizes = np.array([0 if array is None else array.nbytes for array in arrays], np.int64)
        starts = np.where([array is None for array in arrays], -1, sizes.cumsum() - sizes)
        flat = [array.reshape(-1).view(np.uint8) for array in arrays if array is not None]
        buffer = flat[0] if len(flat) == 1 else np.concatenate([np.empty(0, np.uint8), *flat])
        return cls(buffer, starts, shapes.reshape(len(arrays), axes), dtype)

    def listed(self) -> list[np.ndarray | None]:
        """Return a copy of each sample's array, or None where it lacks the field."""
        return [
            None if start < 0 else np.ndarray(shape, self.dtype, self.buffer, start).copy()
            for start, shape in zip(self.starts.tolist(), self.shapes.tolist(), strict=True)
        ]


def fill_matrix(out: np.ndarray, arrays: Arrays) -> None:
    """Write a row for each sample: its vector, its `(column, value)` pairs, or else zeros."""
    out[...] = 0
    for row, item in zip(out, arrays.listed(), strict=True):
        if item is not None and item.ndim == 2:
            row[item[:, 0].astype(np.intp)] = item[:, 1]
        elif item is not None:
            row[...] = item


class Blobs(NamedTuple):
    """A byte string for each sample, at any offsets in one buffer.

    Attributes:
        buffer: uint8.
        starts: The int64 offset of each sample's bytes, or -1 if it lacks the field.
        sizes: The int64 number of each sample's bytes.
        extensions: The int64 index of each sample's extension in `Field.extensions`.
    """

    buffer: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    extensions: np.ndarray

    def listed(self) -> list[bytes | None]:
        """Return a copy of each sample's bytes, or None where it lacks the field."""
        view = self.buffer.data
        return [
            None if start < 0 else view[start : start + size].tobytes()
            for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        ]
