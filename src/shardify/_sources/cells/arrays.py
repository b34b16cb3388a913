"""Reading a stored array one range of rows at a time. Matrices are built from such arrays."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

BLOCK_BYTES = 4 << 20
"""A block of this size is still in the processor's cache when the encoder gets to it."""


class Array(Protocol):
    """A reader of one stored array. It is not thread-safe.

    Attributes:
        stored: The library's own array, for reads that are not a range of rows.
        step: The number of rows in one stored chunk.
    """

    stored: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    step: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`. The next call may overwrite the result."""


class SlicedArray:
    """An `Array` over anything that can be sliced: an array of NumPy, zarr or h5py."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.shape = tuple(map(int, stored.shape))
        self.dtype = np.dtype(stored.dtype)
        chunks = getattr(stored, "chunks", None)
        self.step = chunks[0] if chunks and isinstance(chunks[0], int) else 1
        self._cache_start = 0
        self._cached = np.empty(0, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.step == 1 or len(self.shape) > 1:
            return np.asarray(self.stored[start:stop])
        # Read on to the chunk's end and keep the rest, so that no chunk is decompressed twice.
        skip = start - self._cache_start
        if skip < 0 or stop - self._cache_start > len(self._cached):
            kept = self._cached[skip:] if skip >= 0 else self._cached[:0]
            end = min(self.shape[0], stop + -stop % self.step)
            fresh = np.asarray(self.stored[start + len(kept) : end])
            self._cached = np.concatenate([kept, fresh]) if len(kept) else fresh
            self._cache_start, skip = start, 0
        return self._cached[skip : skip + stop - start]


class Buffer:
    """An array that is reused for each block, since allocating costs more than filling it."""

    def __init__(self, dtype: Any) -> None:
        self._items = np.empty(0, dtype)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._items):
            self._items = np.empty(size + size // 16, self._items.dtype)
        return self._items[:size]


def for_kernel(array: np.ndarray, dtype: Any) -> np.ndarray:
    """The array as contiguous, aligned and writable, copied only if it is not.

    numba would compile a kernel again for each other kind of array, such as a read-only one.
    """
    return np.require(array, dtype, ["C", "A", "W", "E"])


def dense_blocks(array: Array, start: int, stop: int, memory: int) -> Iterator[np.ndarray]:
    """Yield rows in small blocks. If memory allows, each read ends at a boundary between chunks."""
    row_bytes = max(1, int(np.prod(array.shape[1:])) * array.dtype.itemsize)
    block_rows = max(1, min(BLOCK_BYTES, memory // 16) // row_bytes)
    read_rows = min(block_rows + -block_rows % array.step, max(1, memory // 3 // row_bytes))
    while start < stop:
        end = min(stop, start + read_rows - start % read_rows)
        rows = array.read(start, end)
        for first in range(0, len(rows), block_rows):
            yield rows[first : first + block_rows]
        start = end
