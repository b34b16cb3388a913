"""Work on arrays that have an item for each sample, without temporary copies of their full length.

NumPy makes an int64 copy for `bincount`, `flatnonzero` or `argsort`. That is 800 MB for 100 million
samples, so such steps go through the samples one block at a time.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

ROWS = 1 << 18
"""The rows in a block."""


def row_blocks(count: int) -> Iterator[slice]:
    """Cut `count` rows into blocks."""
    return (slice(start, min(start + ROWS, count)) for start in range(0, count, ROWS))


def block_count(count: int) -> int:
    return -(-count // ROWS)


def block_number(rows: Any) -> Any:
    """Return the number of the block that holds a row, or each of an array of rows."""
    return rows // ROWS


def rows_where(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the numbers of the rows where `mask` holds, for each block."""
    return (block.start + np.flatnonzero(mask[block]) for block in row_blocks(len(mask)))


def code_type(count: int) -> np.dtype:
    """Return the narrowest integer type that holds every number from -1 to `count`."""
    return np.min_scalar_type(-count - 1)


def row_type(count: int) -> np.dtype:
    """Return the type for the numbers of so many rows: int32, if that holds them."""
    return np.promote_types(code_type(count), np.int32)


def count_codes(codes: np.ndarray, size: int, mask: np.ndarray | None = None) -> np.ndarray:
    """Count the rows, or those of `mask`, with each code below `size`. Entry 0 is for code -1."""
    counts = np.zeros(size + 1, np.int64)
    for block in row_blocks(len(codes)):
        some = codes[block] if mask is None else codes[block][mask[block]]
        counts += np.bincount(some.astype(np.int64) + 1, minlength=size + 1)
    return counts
