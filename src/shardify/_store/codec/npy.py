"""Writing and parsing the headers of `.npy` members, many at a time.

NumPy's own functions take microseconds for each. Our headers have one fixed spelling, so all of a
field's headers share a prefix, and differ only in the shape that follows it:

    <10 bytes of magic and length>{'descr': '<u2', 'fortran_order': False, 'shape': (12,), }

Spaces and a line feed pad them to a size that depends only on the number of axes.
"""

import numpy as np

from shardify._native.addresses import address_of, copy, load_i64, load_u8, load_u16, store_u8
from shardify._native.kernels import inner_kernel, kernel
from shardify._store.codec.pieces import Piece

DESCR_AT = 21
"""Where the dtype, such as `<u2`, starts in a header."""

_MAX_DIGITS = 10
_COMMA, _BRACKET, _BRACE, _LINE_FEED = b",)}\n"  # `ord` is slow to compile.


def header_size(axes: int) -> int:
    """Return a multiple of 64 that has room for any shape with this many axes."""
    return max(128, -(-(66 + (_MAX_DIGITS + 2) * axes) // 64) * 64)


def header_prefix(dtype: np.dtype, axes: int) -> np.ndarray:
    """Return a header's bytes up to the first number of its shape."""
    length = (header_size(axes) - 10).to_bytes(2, "little")
    text = f"{{'descr': '{dtype.newbyteorder('<').str}', 'fortran_order': False, 'shape': ("
    return np.frombuffer(bytearray(b"\x93NUMPY\x01\x00" + length + text.encode()), np.uint8)


@inner_kernel
def write_decimal(at: int, value: int, digits: int) -> int:
    """Write `value` at an address, with at least `digits` digits. Return where they end."""
    needed, rest = 0, value
    while rest:
        needed, rest = needed + 1, rest // 10
    digits = needed if needed > digits else digits
    for place in range(digits):
        store_u8(at + digits - 1 - place, 48 + value % 10)
        value //= 10
    return at + digits


@kernel
def _fill_headers(out: np.ndarray, prefix: np.ndarray, shapes: np.ndarray) -> None:
    axes = shapes.shape[1]
    for i in range(len(out)):
        at = address_of(out) + i * out.shape[1]
        copy(at, address_of(prefix), len(prefix))
        at += len(prefix)
        for axis in range(axes):
            at = write_decimal(at + (axis > 0), shapes[i, axis], 1)
            if axis + 1 < axes or axes == 1:
                store_u8(at, _COMMA)
                at += 1
        store_u8(at, _BRACKET)
        store_u8(at + 1, _COMMA)
        store_u8(at + 3, _BRACE)
        out[i, -1] = _LINE_FEED


def headers(dtype: np.dtype, shapes: np.ndarray) -> Piece:
    """Return a header for each row of `shapes`."""
    if shapes.max(initial=0) >= 10**_MAX_DIGITS:
        raise ValueError("an axis is too long for a header")
    out = np.full((len(shapes), header_size(shapes.shape[1])), ord(" "), np.uint8)
    _fill_headers(
        out, header_prefix(dtype, shapes.shape[1]), np.ascontiguousarray(shapes, np.int64)
    )
    return Piece.of_rows(out)


@kernel
def parse_headers(
    buffer: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    prefix: np.ndarray,
    itemsize: int,
    shapes: np.ndarray,
) -> int:
    """Parse the members at `starts`. Return the first malformed one, or -1.

    It fills in `shapes`, and moves each start past its header. A negative start, which means that
    the sample has no such member, is skipped.
    """
    for i in range(len(starts)):
        if starts[i] < 0:
            continue
        at = address_of(buffer) + starts[i]
        length = 10 + load_u16(address_of(prefix) + 8)
        if sizes[i] < length:
            return i
        for j in range(0, len(prefix), 8):  # Compare eight bytes at a time.
            word = min(j, len(prefix) - 8)
            if load_i64(at + word) != load_i64(address_of(prefix) + word):
                return i
        j, nbytes = len(prefix), float(itemsize)
        for axis in range(shapes.shape[1]):
            extent, first = 0, j
            while j < min(length, first + _MAX_DIGITS) and 48 <= load_u8(at + j) <= 57:
                extent = extent * 10 + load_u8(at + j) - 48
                j += 1
            if j == first:
                return i
            shapes[i, axis] = extent
            nbytes *= extent
            j += 2  # Skip ", ".
        if nbytes != sizes[i] - length:
            return i
        starts[i] += length
    return -1
