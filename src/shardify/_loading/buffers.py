"""A pool of memory blocks for batches and shuffle buffers.

Blocks are reused because page faults on fresh memory cost more than decoding into it does.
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

_MIN_POOLED_BYTES = 64 << 10
_MAX_BLOCKS = 256
_HUGE_PAGE = 2 << 20

_Blocks = list[tuple[memoryview, "weakref.ref[np.ndarray]", int]]
"""Each block, the array that last used it, and the number of that request. Oldest use first."""


class OutOfMemoryError(ShardifyError, MemoryError):
    """The system refused an allocation, as it does under `ulimit -v`."""


class BufferPool:
    """Allocates arrays, and reuses a block once its array and every view or tensor of it is gone.

    The pool keeps at most a quarter of the memory that its rank may use. A block that it drops
    stays valid for as long as an array uses it.

    Args:
        max_idle: Drop a block that none of the last `max_idle` requests has used.
        allow_oversize: Also use blocks of more than twice the size asked for. That wastes memory
            if the array goes to the user, who may keep it.
    """

    def __init__(self, max_idle: int, allow_oversize: bool = False) -> None:
        self._max_idle, self._allow_oversize, self._requests = max_idle, allow_oversize, 0
        self._max_bytes = memory_limit() // ranks_on_node() // 4
        # Each process has its own lock and blocks, since a fork may copy a lock that is held.
        self._by_pid: dict[int, tuple[threading.Lock, _Blocks]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._max_idle, self._allow_oversize)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array, as `np.empty` does."""
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        pid = os.getpid()
        lock, blocks = self._by_pid.get(pid) or self._by_pid.setdefault(pid, (threading.Lock(), []))
        with lock:
            block = _pop_free_block(blocks, size, math.inf if self._allow_oversize else 2 * size)
            if block is None:
                block = _allocate(size)
                kept = len(block) + sum(len(other) for other, _, _ in blocks)
                while blocks and kept > self._max_bytes:
                    kept -= len(blocks.pop(0)[0])
            # This array's base is a memoryview, so NumPy makes the array itself the base of all
            # its views. The weak reference therefore lives exactly as long as the last view.
            array = np.frombuffer(block, dtype, count)
            self._requests += 1
            blocks.append((block, weakref.ref(array), self._requests))
            if blocks[0][2] <= self._requests - self._max_idle or len(blocks) > _MAX_BLOCKS:
                del blocks[0]
        return array.reshape(shape)


def _pop_free_block(blocks: _Blocks, size: int, max_size: float) -> memoryview | None:
    """Take the free block that fits and was used last, which is the likeliest to be in cache.

    If none fits, drop one that is a little too small, since the caller is about to replace it.
    """
    too_small = None
    for index in reversed(range(len(blocks))):
        block, array, _ = blocks[index]
        if size // 2 <= len(block) <= max_size and array() is None:
            if len(block) >= size:
                return blocks.pop(index)[0]
            too_small = index
    if too_small is not None:
        del blocks[too_small]
    return None


def _allocate(size: int) -> memoryview:
    """Return an aligned block with a quarter to spare, so that it fits larger requests too."""
    capacity = size + size // 4
    # NumPy asks for huge pages from 4 MiB on, and only aligned memory can have them.
    alignment = _HUGE_PAGE if capacity >= _HUGE_PAGE // 2 else LINE
    try:
        raw = np.empty(capacity + 2 * alignment, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"The loader cannot get {in_bytes(size)} of memory for a batch or a shuffle buffer. "
            "Lower batch_size or shuffle_buffer, or for cells use genes= or collate='sparse'."
        ) from None
    return raw[-raw.ctypes.data % alignment :][:capacity].data
