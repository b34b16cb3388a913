"""Sorting a sparse row by column, without comparisons.

Each value is added into a dense array, and its column's bit is set in a bitmap. Walking the set
bits then gives the columns in order, and skips 64 unused columns at a time. The columns [5, 2, 5]
with the values [1, 4, 2] set the bits 2 and 5, and come out as [2, 5] with [4, 3].
"""

import numpy as np
from numpy.typing import DTypeLike

from shardify._native.intrinsics import trailing_zeros
from shardify._native.kernels import inner_kernel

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
