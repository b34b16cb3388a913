"""Sorting a sparse row by column, without comparisons.

Each value is added into a dense array, and its column's bit is set in a bitmap. Walking the set
bits then gives the columns in order, and skips 64 unused columns at a time. The columns [5, 2, 5]
with the values [1, 4, 2] set the bits 2 and 5, and come out as [2, 5] with [4, 3].
"""

import numpy as np
from numpy.typing import DTypeLike

from shardify._native.intrinsics import count_ones, trailing_zeros
from shardify._native.kernels import inner_kernel, u64

SortScratch = tuple[np.ndarray, np.ndarray]
"""A sum and a bit for each column. Sorting leaves them zeroed."""


def sort_scratch(width: int, dtype: DTypeLike) -> SortScratch:
    return np.zeros(width, dtype), np.zeros(width // 64 + 1, np.int64)


@inner_kernel
def sort_row(
    columns: np.ndarray,
    values: np.ndarray,
    out_columns: np.ndarray,
    out_values: np.ndarray,
    scratch: SortScratch,
) -> int:
    """Sort a row, sum repeated columns and drop zeros. Return its new length.

    The outputs may be the inputs.
    """
    sums, seen = scratch
    for i in range(len(columns)):
        column = np.uint32(columns[i])
        sums[column] += values[i]
        seen[np.uint32(column >> 6)] |= 1 << (column & 63)
    n = 0
    for word in range(len(seen)):
        bits, seen[word] = seen[word], 0
        while bits:
            column = np.uint32(word * 64 + trailing_zeros(bits))
            bits &= bits - 1
            out_columns[np.uint64(n)], out_values[np.uint64(n)] = column, sums[column]
            n += sums[column] != 0
            sums[column] = 0
    return n


@inner_kernel
def sort_distinct(
    columns: np.ndarray,
    values: np.ndarray,
    least: int,
    out_columns: np.ndarray,
    out_values: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray],
) -> None:
    """Sort a row in which no column repeats or is below `least`, into other arrays.

    An entry's place is the number of set bits before its own, so this needs no branch. `scratch`
    has the bitmap, which is zeroed before and after, and a count for each of its words.
    """
    seen, before = scratch
    for i in range(len(columns)):
        seen[np.uint32(columns[i]) >> 6] |= 1 << (columns[i] & 63)
    count, words = 0, range(u64(least >> 6), u64(len(seen)))
    for word in words:
        before[word] = count
        count += count_ones(seen[word])
    for i in range(len(columns)):
        column, own = columns[i], np.uint32(columns[i]) >> 6
        place = u64(before[own] + count_ones(seen[own] & (1 << (column & 63)) - 1))
        out_columns[place], out_values[place] = column, values[i]
    for word in words:
        seen[word] = 0
