"""The steps on one cell that the kernels of `Dense`, `Sparse` and `Tokens` share.

In all those kernels, columns are uint32, and an argument that is None switches a step off. Numba
drops that step when it compiles, so a loader compiles only the steps that it uses.
"""

import math

import numpy as np

from shardify._native.intrinsics import LINE, stream_line, stream_widened
from shardify._native.kernels import i64, inner_kernel, u64
from shardify._native.row_filter import sift

Scaling = tuple[float, float]
"""The total to normalise to, and what to multiply natural logs by. A 0 skips that step."""

_MEMO = 128
"""How many logs `rescale` remembers for a cell: enough for every whole count under 32."""


def new_memo() -> np.ndarray:
    """Return scratch in which `rescale` remembers the logs that it has computed."""
    return np.empty(2 * _MEMO, np.uint32)


@inner_kernel
def rescale(values: np.ndarray, depth: float, scaling: Scaling, memo: np.ndarray) -> None:
    """Normalise and log one cell's float32 values in place.

    A cell of depth 0 is not normalised, as in scanpy.
    """
    total, log_factor = scaling
    scale = total / depth if total > 0 and depth > 0 else 1.0
    if log_factor == 0:
        for j in range(len(values)):
            values[j] *= scale
        return
    # A cell has few distinct values, so each one's log is computed once. The first half of `memo`
    # holds values and the second their logs. Cleared to zeros it is valid, since log1p(0) is 0.
    for j in range(2 * _MEMO):
        memo[j] = 0
    words = values.view(np.uint32)
    for j in range(len(words)):
        bits = words[j]
        slot = u64(bits >> 19 & _MEMO - 1)
        answer = slot + u64(_MEMO)
        if memo[slot] != bits:
            memo[slot] = bits
            memo[answer] = np.float32(math.log1p(values[j] * scale) * log_factor).view(np.uint32)
        words[j] = memo[answer]


@inner_kernel
def keep_genes(
    columns: np.ndarray,
    values: np.ndarray,
    start: int,
    end: int,
    to: int,
    batch_columns: np.ndarray,
) -> int:
    """Move the wanted genes among entries `start:end` down to `to`, and return where they end.

    `batch_columns` has each stored column's column in the batch, or -1. Kept genes are renumbered.
    """
    keys, words = columns.view(np.int32), values.view(np.int32)
    for j in range(u64(start), u64(end)):
        keys[j] = batch_columns[columns[j]]
    row = keys[start:end], words[start:end]
    return sift(row, end - start, i64(-1), len(batch_columns), (keys, words), to, end)


@inner_kernel
def stream_row(source: np.ndarray, target: np.ndarray) -> None:
    """Fill `target` from the start of `source`, with stores that bypass the processor's cache.

    Ordinary stores would first read the target's memory, which halves the speed. Both rows have one
    type, or `source` is int32 and `target` int64. The kernel that calls this must end with
    `fence()`.
    """
    # Only whole, aligned cache lines can be streamed: those from `start` to `end`.
    step = LINE // target.itemsize
    start = -i64(target.ctypes.data) % LINE // target.itemsize
    start = start if start < len(target) else len(target)
    end = start + (len(target) - start) // step * step
    for j in range(start):
        target[j] = source[j]
    to, origin = i64(target.ctypes.data), i64(source.ctypes.data)
    for j in range(start, end, step):
        if source.itemsize == target.itemsize:
            stream_line(to + j * target.itemsize, origin + j * source.itemsize)
        else:
            stream_widened(to + j * target.itemsize, origin + j * source.itemsize)
    for j in range(end, len(target)):
        target[j] = source[j]
