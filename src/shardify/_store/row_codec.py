"""The compact form of one sparse row, and the types in which values are stored.

A row is a 16-byte header, its columns and its values. Columns are a byte of gap each, and small
counts a nibble each. The high bits of the few that overflow follow in a list of patches, so that
the main loops have no branch. `docs/format.md` gives the layout.
"""

import numpy as np

from shardify._schema.kernels import kernel
from shardify._store import native
from shardify._store.native import LANES, address_of, load_u8, load_u32, store_32, view

NIBBLES, U16, I16, U32, I32, F32, I64, F64 = range(8)
DTYPES = ("", "uint16", "int16", "uint32", "int32", "float32", "int64", "float64")

NEGATIVE, FRACTIONAL, OVER_F64 = 1, 2, 4
_OVER_U16, _OVER_I16, _OVER_U32, _OVER_I32, _OVER_F32 = 8, 16, 32, 64, 128

HEADER = 16
MAX_WIDTH = 1 << 24
"""Columns: a gap and its patch hold 24 bits."""

_MAX_PATCHED = 1 << 16
_MAX_NIBBLED = 1 << 20
_GAPS, _WHOLE_COLUMNS = 0, 1


@kernel
def itemsize(code: int) -> int:
    return 2 if code <= I16 else 4 if code <= F32 else 8


@kernel
def needs_of(low: float, high: float, whole: bool, single: bool) -> int:
    """What values in this range ask of their type. Those of several rows combine with `|`."""
    needs = NEGATIVE * (low < 0) | FRACTIONAL * (not whole) | _OVER_F32 * (not single)
    needs |= _OVER_U16 * (high >= 2.0**16) | _OVER_I16 * (low < -(2.0**15) or high >= 2.0**15)
    needs |= _OVER_U32 * (high >= 2.0**32) | _OVER_I32 * (low < -(2.0**31) or high >= 2.0**31)
    return needs | OVER_F64 * (whole and max(high, -low) >= 2.0**53)


@kernel
def narrowest(needs: int) -> int:
    """The code of the smallest type that meets these needs."""
    if not needs & (FRACTIONAL | NEGATIVE | _OVER_U16):
        return U16
    if not needs & (FRACTIONAL | _OVER_I16):
        return I16
    if not needs & (FRACTIONAL | NEGATIVE | _OVER_U32):
        return U32
    if not needs & (FRACTIONAL | _OVER_I32):
        return I32
    return F32 if not needs & _OVER_F32 else F64 if needs & FRACTIONAL else I64


def most_bytes(rows: int, nonzeros: int) -> int:
    """Room for any such rows, and for the scratch that `encode_row` keeps past the end of one."""
    return HEADER * rows + 13 * nonzeros + 8


@kernel
def _flagged(flags: int, start: int, n: int) -> int:
    """The first of `n` bytes from `start` on that is set, or `n`. Eight zeros must follow them."""
    for i in range(start, n, 8):
        word = native.load_i64(flags + i)
        if word:
            return i + (native.lowest_bit(word) >> 3)
    return n


@kernel
def encode_row(at: int, columns: np.ndarray, values: np.ndarray, n: int, code: int) -> int:
    """Write `n` sorted columns and their non-zero values, which fit `code`. Return the end."""
    header, at, source = at, at + HEADER, address_of(columns)
    # What needs a patch is only flagged at first, so that the long loops can be vectorised.
    flags = at + 12 * n
    marks = view(flags, n, np.uint8)
    native.store_64(flags + n, 0)
    gap_patches, layout = 0, _GAPS if n <= _MAX_PATCHED else _WHOLE_COLUMNS
    if layout == _GAPS and n:
        gaps = view(at, n, np.uint8)
        gaps[0], marks[0] = columns[0], columns[0] > 255
        for i in range(n - 1):
            gap = np.int32(columns[i + 1] - columns[i] - 1)
            gaps[i + 1], marks[i + 1] = gap, gap > 255
        i = _flagged(flags, 0, n)
        while i < n:
            high = columns[i] - (columns[i - 1] + 1 if i else 0) >> 8
            store_32(at + n + 4 * gap_patches, i | high << 16)
            gap_patches += 1
            i = _flagged(flags, i + 1, n)
        at += n + 4 * gap_patches
    else:
        native.copy(at, source, 4 * n)
        at += 4 * n

    large, huge = np.int32(0), False
    if code in (U16, U32):
        for i in range(n):
            marks[i] = values[i] > np.float32(16)
        for i in range(n):
            large = np.int32(large + marks[i])
        for i in range(n if code == U32 else 0):
            huge |= values[i] > _MAX_NIBBLED
    compact = (n + 1) // 2 + 4 * large <= n * itemsize(code)
    if code in (U16, U32) and layout == _GAPS and compact and not huge:
        code = NIBBLES
        # A byte a value first, in the room that the patches will take, and then two to a byte.
        singles = view(at + n, n + 1, np.uint8)
        for i in range(n):
            singles[i] = np.int32(values[i]) - 1 & 15
        singles[n] = 0
        pairs, nibbles = view(at + n, (n + 1) // 2, np.uint16), view(at, (n + 1) // 2, np.uint8)
        for j in range(len(pairs)):
            nibbles[j] = pairs[j] | pairs[j] >> 4
        at += (n + 1) // 2
        i = _flagged(flags, 0, n)
        while i < n:
            store_32(at, i | np.int64(values[i]) - 1 >> 4 << 16)
            at += 4
            i = _flagged(flags, i + 1, n)
    else:
        large = np.int32(0)
        for i in range(n):
            if code == F32:
                native.store_f32(at + 4 * i, values[i])
            elif code == F64:
                native.store_f64(at + 8 * i, values[i])
            elif code == I64:
                native.store_64(at + 8 * i, values[i])
            elif code <= I16:
                native.store_16(at + 2 * i, np.int64(values[i]))
            else:
                store_32(at + 4 * i, np.int64(values[i]))
        at += n * itemsize(code)
    store_32(header, n)
    store_32(header + 4, gap_patches)
    store_32(header + 8, large)
    store_32(header + 12, code | layout << 8)
    return at


@kernel
def read_columns(at: int, n: int, size: int, target: int, width: int) -> bool:
    """Widen `n` columns of `size` bytes each to int32. False unless they rise within `width`."""
    if size == 2:
        narrow, wide = view(at, n, np.uint16), view(target, n, np.int32)
        for i in range(n):
            wide[i] = narrow[i]
    else:
        native.copy(target, at, 4 * n)
    columns, falls = view(target, n, np.int32), np.int32(0)
    for i in range(n - 1):
        falls = np.int32(falls + (columns[i] >= columns[i + 1]))
    return not falls and (n == 0 or (columns[0] >= 0 and columns[n - 1] < width))


@kernel
def read_values(at: int, code: int, out: np.ndarray) -> None:
    if code == U16:
        counts = view(at, len(out), np.uint16)
        for i in range(len(out)):
            out[i] = counts[i]
    elif code == F32:
        reals = view(at, len(out), np.float32)
        for i in range(len(out)):
            out[i] = reals[i]
    else:
        for i in range(len(out)):
            if code == I16:
                out[i] = native.load_i16(at + 2 * i)
            elif code == U32:
                out[i] = load_u32(at + 4 * i)
            elif code == I32:
                out[i] = native.load_i32(at + 4 * i)
            elif code == I64:
                out[i] = native.load_i64(at + 8 * i)
            else:
                out[i] = native.load_f64(at + 8 * i)


@kernel
def _read_gaps(at: int, n: int, patches: int, target: int, width: int) -> bool:
    start, last = 0, -1
    for patch in range(patches + 1):
        word = load_u32(at + n + 4 * patch) if patch < patches else 0
        stop = word & 0xFFFF if patch < patches else n
        if stop < start or stop > n - (patch < patches):
            return False
        if stop > start:
            carry = last
            for i in range(start, stop, LANES):
                carry = native.add_up_gaps(target + 4 * i, at + i, carry)
            last = load_u32(target + 4 * stop - 4)
        start, last = stop, last + (word >> 16 << 8)
        if last >= width:
            return False
    return True


@kernel
def decode_row(at: int, size: int, target: int, values: np.ndarray, width: int) -> int:
    """Write columns as int32 to `target`, and values. Return their number, or -1 if malformed.

    Up to `LANES` bytes past the row are read, and as many columns past its last are overwritten.
    """
    if size < HEADER:
        return -1
    n, gap_patches, value_patches = load_u32(at), load_u32(at + 4), load_u32(at + 8)
    code, layout = load_u8(at + 12), load_u32(at + 12) >> 8
    column_bytes = n + 4 * gap_patches if layout == _GAPS else 4 * n
    value_bytes = (n + 1) // 2 + 4 * value_patches if code == NIBBLES else n * itemsize(code)
    if HEADER + column_bytes + value_bytes != size or code > F64 or n > len(values):
        return -1
    at += HEADER
    if layout == _GAPS and n <= _MAX_PATCHED:
        if not _read_gaps(at, n, gap_patches, target, width):
            return -1
    elif layout != _WHOLE_COLUMNS or not read_columns(at, n, 4, target, width):
        return -1
    at += column_bytes
    if code != NIBBLES:
        read_values(at, code, values[:n])
        return n
    whole = n // LANES * LANES
    for i in range(0, whole, LANES):
        native.spread_nibbles(values, i, at + i // 2)
    for i in range(whole, n):
        values[i] = (load_u8(at + i // 2) >> 4 * (i % 2) & 15) + 1
    for patch in range(value_patches):
        word = load_u32(at + (n + 1) // 2 + 4 * patch)
        if word & 0xFFFF >= n:
            return -1
        values[word & 0xFFFF] += word >> 16 << 4
    return n
