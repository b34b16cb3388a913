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

from shardify._core.cgroups import memory_limit
from shardify._core.cores import ranks_on_node
from shardify._core.errors import ShardifyError
from shardify._core.units import in_bytes
from shardify._native.intrinsics import LINE

_SMALL = 64 << 10
_MOST_BLOCKS = 256
_HUGE_PAGE = 2 << 20
_MEMORY_SHARE = 4
"""A pool keeps at most one part in this many of the memory that its rank may use."""

_Blocks = list[tuple[memoryview, "weakref.ref[np.ndarray]", int]]
"""Each block, its latest lease and the number of that loan, oldest first."""


class OutOfMemoryError(ShardifyError, MemoryError):
    """The system refused an allocation, as it does under `ulimit -v`."""


class Pool:
    """Lends arrays. A block is free when the array, and every view or tensor of it, is gone.

    Args:
        most: A block that has not been lent in this many loans is left to its holder, if any.
        snug: Lend no block of more than twice the size asked for, as the holder may keep it.
    """

    def __init__(self, most: int, snug: bool = True) -> None:
        self._most, self._snug, self._loans = most, snug, 0
        self._most_bytes = memory_limit() // ranks_on_node() // _MEMORY_SHARE
        # By process, since a fork may come while another thread holds the lock.
        self._states: dict[int, tuple[threading.Lock, _Blocks]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._most, self._snug)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        pid = os.getpid()
        lock, blocks = self._states.get(pid) or self._states.setdefault(pid, (threading.Lock(), []))
        with lock:
            block = _take(blocks, size, 2 * size if self._snug else math.inf)
            if block is None:
                block = _allocate(size)
                kept = len(block) + sum(len(other) for other, _, _ in blocks)
                while blocks and kept > self._most_bytes:
                    kept -= len(blocks.pop(0)[0])
            # NumPy makes this array the base of all its views, since its own base is no array.
            lease = np.frombuffer(block, dtype, count)
            self._loans += 1
            blocks.append((block, weakref.ref(lease), self._loans))
            if blocks[0][2] <= self._loans - self._most or len(blocks) > _MOST_BLOCKS:
                del blocks[0]
        return lease.reshape(shape)


def _take(blocks: _Blocks, size: int, most: float) -> memoryview | None:
    """The free block that fits and was lent last, as it is the likeliest to be in cache."""
    outgrown = None
    for place in reversed(range(len(blocks))):
        block, lease, _ = blocks[place]
        if size // 2 <= len(block) <= most and lease() is None:
            if len(block) >= size:
                return blocks.pop(place)[0]
            outgrown = place
    if outgrown is not None:
        del blocks[outgrown]
    return None


def _allocate(size: int) -> memoryview:
    room = size + size // 4
    # NumPy asks for huge pages from 4 MiB on, and only aligned stretches can have them.
    alignment = _HUGE_PAGE if room >= _HUGE_PAGE // 2 else LINE
    try:
        raw = np.empty(room + 2 * alignment, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"The loader cannot get {in_bytes(size)} of memory for a batch or a shuffle buffer. "
            "Lower batch_size or shuffle_buffer, or for cells use genes= or collate='sparse'."
        ) from None
    return raw[-raw.ctypes.data % alignment :][:room].data
