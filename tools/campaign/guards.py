"""Arrays between inaccessible pages, so that an access out of bounds crashes at once."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np

_PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(shape: Any, dtype: Any = float, *, at_end: bool = True) -> np.ndarray:
    """Return zeros that end right before a guard page, or else start right after one."""
    shape = tuple(map(int, np.atleast_1d(shape)))
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
    for page in (0, _PAGE + room):
        assert _mprotect(memory.ctypes.data + page, _PAGE, 0) == 0
    return np.ndarray(shape, dtype, memory, _PAGE + (room - size) * at_end)
