"""CRC-32, as zlib defines it, for Python and for kernels.

Python code calls `crc32`. Kernels cannot, so `crc_at` calls the C routine inside the isal package.
That package does not promise to export it, and without it `crc_at` uses tables instead.
"""

import contextlib

import llvmlite.binding as llvm
import numpy as np
from isal import isal_zlib

from shardify._native.addresses import address_of, c_function, call_crc, load_u8, load_u32
from shardify._native.kernels import i64, inner_kernel, kernel

crc32 = isal_zlib.crc32


def _find_routine() -> int:
    """Return the address of ISA-L's fastest CRC routine for this CPU, or 0 if none is exported."""
    names = ["crc32_gzip_refl"]
    with contextlib.suppress(RuntimeError):
        # That public routine uses 256-bit code only on CPUs with GFNI. But the internal 256-bit
        # routine needs no GFNI, and is about 1.7 times as fast on AMD's Zen 3, which lacks it.
        has = llvm.get_host_cpu_features().get
        if has("avx2") and has("vpclmulqdq") and not has("gfni"):
            names.insert(0, "crc32_gzip_refl_avx2")
    return next(filter(None, (c_function(isal_zlib.__file__, name) for name in names)), 0)


ISAL_CRC = _find_routine()

_TABLES = np.array(
    [
        [crc32(bytes([byte]) + bytes(zeros), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)]
        for zeros in range(4)
    ],
    np.uint32,
)
"""The tables of "slicing by 4": `[n, byte]` is what a byte adds to a CRC if `n` bytes follow it."""


@inner_kernel
def crc_at(function: int, crc: int, address: int, size: int) -> int:
    """Continue `crc` over the bytes at `address`. `function` is `ISAL_CRC`, or 0 for the tables."""
    if function and size > 32:
        return call_crc(function, crc, address, size)
    crc ^= 0xFFFFFFFF
    words_end = address + (size & -4)
    for at in range(address, words_end, 4):
        word, crc = crc ^ load_u32(at), i64(0)
        for byte in range(4):
            crc ^= _TABLES[3 - byte, word >> 8 * byte & 0xFF]
    for at in range(words_end, address + size):
        crc = _TABLES[0, (crc ^ load_u8(at)) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


@kernel
def _fill_running_crcs(
    function: int, buffer: np.ndarray, ends: np.ndarray, crc: int, out: np.ndarray
) -> None:
    start = 0
    for i in range(len(ends)):
        crc = crc_at(function, crc, address_of(buffer) + start, ends[i] - start)
        out[i], start = crc, ends[i]


def running_crcs(buffer: np.ndarray, ends: np.ndarray, before: int) -> np.ndarray:
    """Return a file's CRC up to each of `ends` in `buffer`. `before` is its CRC up to `buffer`."""
    out = np.empty(len(ends), np.uint32)
    _fill_running_crcs(ISAL_CRC, buffer, ends, before, out)
    return out
