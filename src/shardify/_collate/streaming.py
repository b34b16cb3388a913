"""Writing a batch's rows past the processor's cache."""

import numpy as np

from shardify._native.intrinsics import LINE, stream_line, stream_widened
from shardify._native.kernels import i64, inner_kernel


@inner_kernel
def stream(source: np.ndarray, target: np.ndarray) -> None:
    """Fill a row from the start of another, which is of its type, or int32 for an int64.

    Ordinary stores would first read the target's memory, at half the speed.
    """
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
