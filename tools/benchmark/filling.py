"""The rate that no loader can pass: that of only writing its output."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np

from benchmark.child import usable_cores
from benchmark.loaders import BATCH_SIZE

SECONDS = 0.5
BUFFERS_A_THREAD = 2


def rate(bytes_a_cell: float) -> dict:
    """Cells a second, with every core zeroing batches in memory that it reuses."""
    size = int(bytes_a_cell * BATCH_SIZE)

    def fill(buffers: np.ndarray) -> float:
        addresses = cycle([buffer.ctypes.data for buffer in buffers])
        cells, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < SECONDS:
            ctypes.memset(next(addresses), 0, size)
            cells += BATCH_SIZE
        return cells / seconds

    buffers = np.ones((usable_cores(), BUFFERS_A_THREAD, size), np.uint8)
    with ThreadPoolExecutor(len(buffers)) as pool:
        return {"rate": sum(pool.map(fill, buffers))}
