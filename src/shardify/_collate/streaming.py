"""Writing a batch's rows past the processor's cache."""

import numpy as np

from shardify._schema.intrinsics import LINE, stream_line
from shardify._schema.kernels import i64, inner


@inner
def stream(source: np.ndarray, target: np.ndarray) -> None:
    """Copy a row. Ordinary stores would first read the target's memory, at half the speed."""
    step = LINE // target.itemsize
    start = -i64(target.ctypes.data) % LINE // target.itemsize
    start = start if start < len(target) else len(target)
    end = start + (len(target) - start) // step * step
    for j in range(start):
        target[j] = source[j]
    to, origin = i64(target.ctypes.data), i64(source.ctypes.data)
    for byte in range(start * target.itemsize, end * target.itemsize, LINE):
        stream_line(to + byte, origin + byte)
    for j in range(end, len(target)):
        target[j] = source[j]
