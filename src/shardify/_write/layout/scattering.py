"""`out[places] = items` for an `out` that is too long for memory.

Each item goes to the bucket on disk of the block that it belongs in. A block is put in order when
it is read. So the disk sees only long reads and writes, in whatever order the places come.
"""

from pathlib import Path

import numpy as np

from shardify._core.blocks import block_count, block_number
from shardify._core.scratch import Buckets
from shardify._store.codec.pieces import Piece, join


class ScatteredArray:
    """An array of `size` items of a structured type. Those that are never set are zero."""

    def __init__(self, dtype: np.dtype, size: int, folder: Path) -> None:
        # NumPy copies plain bytes much faster than structures.
        self._dtype, self._raw = dtype, np.dtype(f"V{dtype.itemsize}")
        self._items = Buckets(self._raw, block_count(size), folder)
        self._places = Buckets(np.int64, block_count(size), folder)

    def set(self, places: np.ndarray, items: np.ndarray) -> None:
        blocks = block_number(places)
        self._items.add(items.view(self._raw), blocks)
        self._places.add(places.astype(np.int64), blocks)

    def read(self, rows: slice) -> np.ndarray:
        """Return one of `row_blocks`."""
        block, out = block_number(rows.start), np.zeros(rows.stop - rows.start, self._raw)
        out[self._places.read(block) - rows.start] = self._items.read(block)
        return out.view(self._dtype)


class ScatteredTexts:
    """`size` strings of bytes, each of which is set exactly once."""

    def __init__(self, size: int, folder: Path) -> None:
        self._blocks = block_count(size)
        self._bytes = Buckets(np.uint8, self._blocks, folder)
        self._sizes = Buckets(np.int64, self._blocks, folder)
        self._places = Buckets(np.int64, self._blocks, folder)

    def set(self, places: np.ndarray, texts: Piece) -> None:
        blocks = block_number(places)
        nbytes = np.bincount(blocks, texts.sizes, self._blocks).astype(np.int64)
        self._bytes.add_sorted(join([texts.take(blocks.argsort(kind="stable"))]).buffer, nbytes)
        self._sizes.add(texts.sizes, blocks)
        self._places.add(places.astype(np.int64), blocks)

    def read(self, rows: slice) -> Piece:
        """Return one of `row_blocks`, with its strings end to end."""
        block = block_number(rows.start)
        texts = Piece.of_ends(self._bytes.read(block), self._sizes.read(block).cumsum())
        return join([texts.take(self._places.read(block).argsort())])
