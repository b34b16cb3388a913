"""CRC-32, as zlib defines it, from Python and from kernels."""

import contextlib

import llvmlite.binding as llvm
import numpy as np
from isal import isal_zlib

from shardify._native.addresses import address_of, c_function, call_crc, load_u8, load_u32
from shardify._native.kernels import i64, inner_kernel, kernel

crc32 = isal_zlib.crc32


def _routine() -> int:
    # ISA-L keeps its 256-bit routine for processors with GFNI. AMD's Zen 3 has all that the
    # routine does use, and runs it twice as fast as the one that ISA-L would choose.
    names = ["crc32_gzip_refl"]
    with contextlib.suppress(RuntimeError):
        has = llvm.get_host_cpu_features().get
        if has("avx2") and has("vpclmulqdq") and not has("gfni"):
            names.insert(0, "crc32_gzip_refl_avx2")
    return next(filter(None, (c_function(isal_zlib.__file__, name) for name in names)), 0)


ISAL_CRC = _routine()
"""ISA-L's SIMD routine, or 0 on a platform whose build of isal does not export it."""

_AFTER_ZEROS = np.array(
    [
        [crc32(bytes([byte]) + bytes(zeros), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)]
        for zeros in range(4)
    ],
    np.uint32,
)
"""What a byte adds to a CRC, by the number of bytes that follow it."""


@inner_kernel
def crc_at(function: int, crc: int, address: int, size: int) -> int:
    """Carry `crc` on over the bytes at `address`, through `function` if there is one."""
    if function and size > 32:
        return call_crc(function, crc, address, size)
    crc ^= 0xFFFFFFFF
    whole = address + (size & -4)
    for at in range(address, whole, 4):
        word, crc = crc ^ load_u32(at), i64(0)
        for byte in range(4):
            crc ^= _AFTER_ZEROS[3 - byte, word >> 8 * byte & 0xFF]
    for at in range(whole, address + size):
        crc = _AFTER_ZEROS[0, (crc ^ load_u8(at)) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


@kernel
def _running(
    function: int, buffer: np.ndarray, ends: np.ndarray, crc: int, out: np.ndarray
) -> None:
    start = 0
    for i in range(len(ends)):
        crc = crc_at(function, crc, address_of(buffer) + start, ends[i] - start)
        out[i], start = crc, ends[i]


def running_crcs(buffer: np.ndarray, ends: np.ndarray, before: int) -> np.ndarray:
    """A file's CRC up to each of `ends`, where `buffer` follows bytes whose CRC is `before`."""
    out = np.empty(len(ends), np.uint32)
    _running(ISAL_CRC, buffer, ends, before, out)
    return out
