"""Kernels that turn CSR rows into a dense or a sparse batch, using the rows as scratch.

An argument that may be None switches a step off when the kernel is compiled, so a loader compiles
only the steps that it uses. Columns are uint32. A `subset` has, for each stored column, its column
in the batch as int32, or -1.
"""

import numpy as np

from shardify._collate.dtypes import narrow
from shardify._collate.scaling import Scaling, rescale
from shardify._collate.streaming import stream
from shardify._native.intrinsics import fence
from shardify._native.kernels import i64, inner_kernel, kernel, u64
from shardify._native.row_filter import sift
from shardify._native.row_order import SortScratch, sort_row


@kernel
def fill_dense(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    subset: np.ndarray | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    brain: bool | None,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
) -> bool:
    """Write every element of `out`, as 16-bit floats unless `brain` is None. True on overflow.

    `scratch` is a row like those of `out` that is zeroed, another that is not, and a memo.
    """
    row, halves, memo = scratch
    overflowed = False
    for i in range(len(out)):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            end = _keep(columns, values, start, end, start, subset)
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
        stream(row, out[i])
        for j in range(len(cell)):
            row[places[j]] = 0
    fence()
    return overflowed


@kernel
def rewrite_sparse(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    subset: np.ndarray | None,
    sorting: SortScratch | None,
    depths: np.ndarray,
    scaling: Scaling | None,
    brain: bool | None,
    memo: np.ndarray,
    halves: np.ndarray,
) -> bool:
    """Subset, sort and scale in place. Unless `brain` is None, fill `halves`. True on overflow."""
    read = i64(indptr[0])
    for i in range(len(indptr) - 1):
        start, end = i64(indptr[i]), i64(indptr[i + 1])
        if subset is not None:
            read, end = end, _keep(columns, values, read, end, start, subset)
        if sorting is not None:
            row = columns[start:end], values[start:end]
            end = start + sort_row(row[0], row[1], row[0], row[1], sorting)
        indptr[i + 1] = end
        if scaling is not None:
            rescale(values[start:end], depths[i], scaling, memo)
    if brain is not None:
        return narrow(values[: indptr[-1]], halves, brain)
    return False


@inner_kernel
def _keep(
    columns: np.ndarray, values: np.ndarray, start: int, end: int, to: int, subset: np.ndarray
) -> int:
    """Move the wanted entries of `start:end` down to `to`, renumbered. Returns where they end."""
    keys, words = columns.view(np.int32), values.view(np.int32)
    for j in range(u64(start), u64(end)):
        keys[j] = subset[columns[j]]
    row = keys[start:end], words[start:end]
    return sift(row, end - start, i64(-1), len(subset), (keys, words), to, end)
