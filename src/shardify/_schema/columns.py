"""One field of many samples, in the forms that pass between readers, writers and collators."""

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
