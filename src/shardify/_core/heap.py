"""Returning freed memory to the system, which neither Arrow nor glibc does by itself in time."""

import contextlib
import ctypes

import pyarrow as pa

from shardify._core.blocks import block_count


def release_freed_memory(rows: int) -> None:
    """Call it between two steps that work on so many `rows`, and allocate in different ways.

    It lowers a conversion's peak by about 100 MB. With one block of rows it is not worth the time.
    """
    if block_count(rows) > 1:
        pa.default_memory_pool().release_unused()
        with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has this.
            ctypes.CDLL(None).malloc_trim(0)
