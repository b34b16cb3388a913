"""Sorting samples by class in 4 bytes for each, where `numpy.argsort` and its inputs take over 20.

Everything goes a block at a time, because NumPy makes int64 temporaries of whatever it is given.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._sampling.arithmetic import edges_of
from shardify._sampling.kernels import shuffle


def index_type(size: int) -> type[np.integer]:
    """Return the dtype for indices into this many items."""
    return np.int32 if size <= 2**31 else np.int64


def group_by_code(
    codes: np.ndarray, chosen: np.ndarray | None = None, shuffle_key: np.uint64 | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `chosen` items sorted by code, and where each code's indices begin.

    Codes are -1 or more, and code `c` has `table[edges[c + 1] : edges[c + 2]]`. Its indices ascend,
    unless a key shuffles them.
    """
    dtype = index_type(len(codes))

    def ascending() -> Iterator[np.ndarray]:
        for block in row_blocks(len(codes)):
            indices = np.arange(block.start, block.stop, dtype=dtype)
            yield indices if chosen is None else indices[chosen[block]]

    if shuffle_key is None:
        return _counting_sort(codes, ascending)
    shuffled = np.concatenate([np.empty(0, dtype), *ascending()])
    shuffle(shuffled, np.int64(0), len(shuffled), shuffle_key)
    return _counting_sort(codes, lambda: (shuffled[block] for block in row_blocks(len(shuffled))))


def _counting_sort(
    codes: np.ndarray, pieces: Callable[[], Iterable[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the indices that `pieces()` yields by their codes, keeping the order among equals."""
    width = int(codes.max(initial=-1)) + 2

    def count(own: np.ndarray) -> np.ndarray:
        return np.bincount(own.astype(np.int64) + 1, minlength=width)

    edges = edges_of(sum((count(codes[piece]) for piece in pieces()), np.zeros(width, np.int64)))
    table, free = np.empty(edges[-1], index_type(len(codes))), edges[:-1].copy()
    for piece in pieces():
        own = codes[piece]
        counts = count(own)
        # In the sorted piece, each code's indices are adjacent. They go to its next free places.
        places = np.repeat(free - (counts.cumsum() - counts), counts) + np.arange(len(piece))
        table[places] = piece[np.argsort(own, kind="stable")]
        free += counts
    return table, edges
