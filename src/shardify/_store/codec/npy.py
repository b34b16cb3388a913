"""Headers of `.npy` members, written and parsed many at a time."""

import numpy as np

from shardify._native.addresses import address_of, copy, load_i64, load_u8, load_u16, store_u8
from shardify._native.kernels import inner_kernel, kernel
from shardify._store.codec.pieces import Piece

DESCR_AT = 21
"""Where the dtype, such as `<u2`, starts in a header."""

_MOST_DIGITS = 10


def header_size(axes: int) -> int:
    return max(128, -(-(66 + (_MOST_DIGITS + 2) * axes) // 64) * 64)


def opening(dtype: np.dtype, axes: int) -> np.ndarray:
    """A header up to its first dimension."""
    length = (header_size(axes) - 10).to_bytes(2, "little")
    text = f"{{'descr': '{dtype.newbyteorder('<').str}', 'fortran_order': False, 'shape': ("
    return np.frombuffer(bytearray(b"\x93NUMPY\x01\x00" + length + text.encode()), np.uint8)


@inner_kernel
def write_decimal(at: int, value: int, digits: int) -> int:
    """Write at least `digits` digits, and return where they end."""
    while value >= 10**digits:
        digits += 1
    for place in range(digits):
        store_u8(at + digits - 1 - place, 48 + value % 10)
        value //= 10
    return at + digits


@kernel
def _fill(out: np.ndarray, start: np.ndarray, shapes: np.ndarray) -> None:
    axes = shapes.shape[1]
    for i in range(len(out)):
        at = address_of(out) + i * out.shape[1]
        copy(at, address_of(start), len(start))
        at += len(start)
        for axis in range(axes):
            at = write_decimal(at + (axis > 0), shapes[i, axis], 1)
            if axis + 1 < axes or axes == 1:
                store_u8(at, ord(","))
                at += 1
        store_u8(at, ord(")"))
        store_u8(at + 1, ord(","))
        store_u8(at + 3, ord("}"))
        out[i, -1] = ord("\n")


def headers(dtype: np.dtype, shapes: np.ndarray) -> Piece:
    """A header for each row of `shapes`."""
    if shapes.max(initial=0) >= 10**_MOST_DIGITS:
        raise ValueError("an axis is too long for a header")
    out = np.full((len(shapes), header_size(shapes.shape[1])), ord(" "), np.uint8)
    _fill(out, opening(dtype, shapes.shape[1]), np.ascontiguousarray(shapes, np.int64))
    return Piece.of_rows(out)


@kernel
def parse_headers(
    buffer: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    start: np.ndarray,
    itemsize: int,
    shapes: np.ndarray,
) -> int:
    """Fill in `shapes`, and move `starts` on to the values. Return the first bad member, or -1."""
    for i in range(len(starts)):
        if starts[i] < 0:
            continue
        at = address_of(buffer) + starts[i]
        length = 10 + load_u16(address_of(start) + 8)
        if sizes[i] < length:
            return i
        for j in range(0, len(start), 8):
            word = min(j, len(start) - 8)
            if load_i64(at + word) != load_i64(address_of(start) + word):
                return i
        j, values = len(start), float(itemsize)
        for axis in range(shapes.shape[1]):
            extent, first = 0, j
            while j < min(length, first + _MOST_DIGITS) and 48 <= load_u8(at + j) <= 57:
                extent = extent * 10 + load_u8(at + j) - 48
                j += 1
            if j == first:
                return i
            shapes[i, axis] = extent
            values *= extent
            j += 2
        if values != sizes[i] - length:
            return i
        starts[i] += length
    return -1
