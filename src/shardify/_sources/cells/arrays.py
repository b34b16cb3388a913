"""Arrays that are read a range of rows at a time."""

from typing import Any, Protocol

import numpy as np

BLOCK_BYTES = 4 << 20
"""A block of this size is still in the processor's cache when the encoder gets to it."""


class Array(Protocol):
    """For one thread at a time.

    Attributes:
        stored: The library's own array, for the odd read that is not a range of rows.
        step: Rows in one stored chunk.
    """

    stored: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    step: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """These rows, valid until the next call."""


class Sliced:
    """Anything that takes a slice: an array of NumPy, zarr or h5py."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.shape = tuple(map(int, stored.shape))
        self.dtype = np.dtype(stored.dtype)
        chunks = getattr(stored, "chunks", None)
        self.step = chunks[0] if chunks and isinstance(chunks[0], int) else 1
        self._first = 0
        self._held = np.empty(0, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.step == 1 or len(self.shape) > 1:
            return np.asarray(self.stored[start:stop])
        # Read on to the chunk's end and keep the rest, so that no chunk is decompressed twice.
        if not self._first <= start <= stop <= self._first + len(self._held):
            kept = self._held[start - self._first if start >= self._first else len(self._held) :]
            end = min(self.shape[0], stop + -stop % self.step)
            fresh = np.asarray(self.stored[start + len(kept) : end])
            self._first, self._held = start, np.concatenate([kept, fresh]) if len(kept) else fresh
        return self._held[start - self._first : stop - self._first]


class Buffer:
    """Memory that is used again and again, since fresh pages cost more than filling them."""

    def __init__(self, dtype: Any) -> None:
        self._items = np.empty(0, dtype)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._items):
            self._items = np.empty(size + size // 16, self._items.dtype)
        return self._items[:size]


def native(array: np.ndarray, dtype: Any) -> np.ndarray:
    """As kernels want it, copied only if need be. A read-only array would be compiled for anew."""
    return np.require(array, dtype, ["C", "A", "W", "E"])
