"""Kernels that turn CSR rows into a dense or a sparse batch, using the rows as scratch.

An argument that may be None switches a step off when the kernel is compiled, so a loader compiles
only the steps that it uses. Columns are uint32.
"""

from typing import Any

import numpy as np
from numba.core.cgutils import false_bit
from numba.extending import intrinsic

from shardify._collate.dtypes import i64, narrow, u64
from shardify._collate.scaling import MEMO, Scaling, rescale
from shardify._schema.kernels import kernel

Subset = tuple[np.ndarray, np.ndarray]
"""For each stored column: uint8, whether it is wanted, and uint32, its column in the batch."""


@kernel
def fill_dense(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    subset: Subset | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    brain: bool | None,
    out: np.ndarray,
) -> bool:
    """Write every element of `out`, as 16-bit floats unless `brain` is None. True on overflow."""
    memo = np.empty(2 * MEMO, np.uint32)
    if subset is not None:
        picks = np.empty(len(subset[0]) + 1, np.uint32)
    if brain is not None:
        halves = np.empty(out.shape[1], np.uint16)
    overflowed = False
    for i in range(len(out)):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            end = _keep(columns, values, start, end, start, subset, picks)
        places, cell = columns[start:end], values[start:end]
        if scaling is not None:
            rescale(cell, depths[i], scaling, memo)
        # Zeroing a row just before it is written leaves it in the cache for the scatter.
        row = out[i]
        for j in range(len(row)):
            row[j] = 0
        if brain is None:
            for j in range(len(cell)):
                row[places[j]] = cell[j]
        if brain is not None:
            overflowed |= narrow(cell, halves, brain)
            for j in range(len(cell)):
                row[places[j]] = halves[j]
    return overflowed


@kernel
def rewrite_sparse(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    subset: Subset | None,
    unsorted_width: int | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    brain: bool | None,
    halves: np.ndarray,
) -> bool:
    """Subset, sort and scale in place. Unless `brain` is None, fill `halves`. True on overflow."""
    memo = np.empty(2 * MEMO, np.uint32)
    if subset is not None:
        picks = np.empty(len(subset[0]) + 1, np.uint32)
    if unsorted_width is not None:
        present = np.zeros(unsorted_width // 64 + 1, np.uint64)
        spread = np.empty(unsorted_width, np.float32)
    read = i64(indptr[0])
    for i in range(len(indptr) - 1):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            read, end = end, _keep(columns, values, read, end, start, subset, picks)
            indptr[i + 1] = end
        if unsorted_width is not None:
            _sort(columns[start:end], values[start:end], present, spread)
        if scaling is not None:
            rescale(values[start:end], depths[i], scaling, memo)
    if brain is not None:
        return narrow(values[: indptr[-1]], halves, brain)
    return False


@kernel
def _keep(
    columns: np.ndarray,
    values: np.ndarray,
    start: int,
    end: int,
    to: int,
    subset: Subset,
    picks: np.ndarray,
) -> int:
    """Move the wanted entries of `start:end` down to `to`, renumbered. Returns where they end."""
    wanted, places = subset
    count = u64(0)
    # Which genes are wanted is unpredictable, so this loop has no branch.
    for j in range(u64(start), u64(end)):
        picks[count] = j
        count += wanted[columns[j]]
    first = u64(to)
    for k in range(count):
        columns[first + k] = places[columns[picks[k]]]
        values[first + k] = values[picks[k]]
    return to + i64(count)


@kernel
def _sort(columns: np.ndarray, values: np.ndarray, present: np.ndarray, spread: np.ndarray) -> None:
    """Sort one row by its distinct columns, through the bitmap `present`, which is left clear."""
    one = u64(1)
    for j in range(len(columns)):
        column = u64(columns[j])
        present[column >> u64(6)] |= one << (column & u64(63))
        spread[column] = values[j]
    k = u64(0)
    for w in range(len(present)):
        word = present[w]
        present[w] = 0
        while word:
            column = u64(64 * w) + _trailing_zeros(word)
            columns[k] = column
            values[k] = spread[column]
            word &= word - one
            k += one


def _define_trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], false_bit)

    return word(word), generate


_trailing_zeros: Any = intrinsic(_define_trailing_zeros)
