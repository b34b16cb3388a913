"""Kernels that turn CSR rows into a dense or a sparse batch, using the rows as scratch.

An argument that may be None switches a step off when the kernel is compiled, so a loader compiles
only the steps that it uses. Columns are uint32.
"""

import numpy as np

from shardify._collate.dtypes import i64, narrow, u64
from shardify._collate.flags import SLACK, collect
from shardify._collate.intrinsics import LINE, fence, stream_line, trailing_zeros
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
        scratch = _scratch(len(subset[0]))
    if brain is not None:
        halves = np.empty(out.shape[1], np.uint16)
    row = np.zeros(out.shape[1], out.dtype)
    overflowed = False
    for i in range(len(out)):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            end = _keep(columns, values, start, end, start, subset, scratch)
        places, cell = columns[start:end], values[start:end]
        if scaling is not None:
            rescale(cell, depths[i], scaling, memo)
        if brain is None:
            for j in range(len(cell)):
                row[places[j]] = cell[j]
        if brain is not None:
            overflowed |= narrow(cell, halves, brain)
            for j in range(len(cell)):
                row[places[j]] = halves[j]
        _stream(row, out[i])
        for j in range(len(cell)):
            row[places[j]] = 0
    fence()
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
        scratch = _scratch(len(subset[0]))
    if unsorted_width is not None:
        present = np.zeros(unsorted_width // 64 + 1, np.uint64)
        spread = np.empty(unsorted_width, np.float32)
    read = i64(indptr[0])
    for i in range(len(indptr) - 1):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            read, end = end, _keep(columns, values, read, end, start, subset, scratch)
            indptr[i + 1] = end
        if unsorted_width is not None:
            _sort(columns[start:end], values[start:end], present, spread)
        if scaling is not None:
            rescale(values[start:end], depths[i], scaling, memo)
    if brain is not None:
        return narrow(values[: indptr[-1]], halves, brain)
    return False


@kernel
def _stream(source: np.ndarray, target: np.ndarray) -> None:
    """Copy a row. Ordinary stores would first read the target's memory, at half the speed."""
    step = LINE // target.itemsize
    start = -i64(target.ctypes.data) % LINE // target.itemsize
    start = start if start < len(target) else len(target)
    end = start + (len(target) - start) // step * step
    for j in range(start):
        target[j] = source[j]
    for j in range(start, end, step):
        stream_line(target, source, j)
    for j in range(end, len(target)):
        target[j] = source[j]


@kernel
def _scratch(width: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(width + SLACK, np.uint8), np.empty(width + SLACK, np.uint64)


@kernel
def _keep(
    columns: np.ndarray,
    values: np.ndarray,
    start: int,
    end: int,
    to: int,
    subset: Subset,
    scratch: tuple[np.ndarray, np.ndarray],
) -> int:
    """Move the wanted entries of `start:end` down to `to`, renumbered. Returns where they end."""
    (wanted, places), (flags, picks) = subset, scratch
    first, target = u64(start), u64(to)
    for j in range(u64(end - start)):
        flags[j] = wanted[columns[first + j]]
    count = collect(flags, end - start, i64(1), picks, i64(0), end - start)
    for k in range(u64(count)):
        columns[target + k] = places[columns[first + picks[k]]]
        values[target + k] = values[first + picks[k]]
    return to + count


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
            column = u64(64 * w) + trailing_zeros(word)
            columns[k] = column
            values[k] = spread[column]
            word &= word - one
            k += one
