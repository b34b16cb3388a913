"""Memory that is used again once its holder has let go of it.

Page faults on fresh memory cost more than decoding into it does.
"""

import math
import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_SMALL = 64 << 10
_ALIGNMENT = 64


class Pool:
    """Lends arrays. A block is free when the array, and every view or tensor of it, is gone.

    Args:
        most: How many blocks to keep track of. Older ones are left to their holders.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._start()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._most,)

    def _start(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._blocks: list[tuple[memoryview, weakref.ref[np.ndarray]]] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        if self._pid != os.getpid():
            self._start()
        with self._lock:
            block = self._take(size)
            # NumPy makes this array the base of all its views, since its own base is no array.
            lease = np.frombuffer(block, dtype, count)
            self._blocks.append((block, weakref.ref(lease)))
            del self._blocks[: -self._most]
        return lease.reshape(shape)

    def _take(self, size: int) -> memoryview:
        """The free block that fits and was lent last, as it is the likeliest to be in cache."""
        outgrown = None
        for place in reversed(range(len(self._blocks))):
            block, lease = self._blocks[place]
            if size // 2 <= len(block) <= 2 * size and lease() is None:
                if len(block) >= size:
                    return self._blocks.pop(place)[0]
                outgrown = place
        if outgrown is not None:
            del self._blocks[outgrown]
        room = size + size // 4
        raw = np.empty(room + _ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % _ALIGNMENT :][:room].data
