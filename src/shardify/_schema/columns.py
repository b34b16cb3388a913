"""One field of many samples, in the forms that pass between readers, writers and collators."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SparseRows(NamedTuple):
    """CSR rows: row `i` is `indices[indptr[i]:indptr[i + 1]]` and the same slice of `values`."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    width: int


class Arrays(NamedTuple):
    """C-ordered arrays of one dtype and rank, anywhere in a buffer of bytes.

    Attributes:
        buffer: uint8.
        starts: int64 offset of each sample's first value, or -1 where it lacks the field.
        shapes: int64, samples by axes. Zeros where a sample lacks the field.
    """

    buffer: np.ndarray
    starts: np.ndarray
    shapes: np.ndarray
    dtype: np.dtype

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray | None], dtype: np.dtype, axes: int) -> "Arrays":
        """From C-ordered arrays of that dtype and rank."""
        shapes = np.array([(0,) * axes if a is None else a.shape for a in arrays], np.int64)
        sizes = np.array([0 if array is None else array.nbytes for array in arrays], np.int64)
        starts = np.where([array is None for array in arrays], -1, sizes.cumsum() - sizes)
        flat = [array.reshape(-1).view(np.uint8) for array in arrays if array is not None]
        buffer = flat[0] if len(flat) == 1 else np.concatenate([np.empty(0, np.uint8), *flat])
        return cls(buffer, starts, shapes.reshape(len(arrays), axes), dtype)

    def listed(self) -> list[np.ndarray | None]:
        """A copy of each sample's array."""
        return [
            None if start < 0 else np.ndarray(shape, self.dtype, self.buffer, start).copy()
            for start, shape in zip(self.starts.tolist(), self.shapes.tolist(), strict=True)
        ]


class Blobs(NamedTuple):
    """Byte strings, anywhere in a buffer.

    Attributes:
        buffer: uint8.
        starts: int64 offset of each sample's bytes, or -1 where it lacks the field.
        sizes: int64.
        extensions: int64 position of each sample's extension in the field's `extensions`.
    """

    buffer: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    extensions: np.ndarray

    def listed(self) -> list[bytes | None]:
        view = self.buffer.data
        return [
            None if start < 0 else view[start : start + size].tobytes()
            for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        ]
