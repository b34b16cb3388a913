"""The compact form of one sparse row, and the types in which values are stored.

A row is a 16-byte header and a byte for each column, whose bits are shared between the gap before
the column and its count. A number that does not fit takes an extra byte, and the few that outgrow
that too take a patch, so that the main loop has no branch. `docs/format.md` gives the layout.
"""

import numpy as np

from shardify._native import addresses as native
from shardify._native.addresses import address_of, load_u8, load_u16, load_u32, store_32, view
from shardify._native.kernels import i64, inner_kernel, kernel, u64
from shardify._store.codec.row_simd import GAP_ESCAPES, LANES, unpack_lanes

SHARED, U16, I16, U32, I32, F32, I64, F64 = range(8)
DTYPES = ("", "uint16", "int16", "uint32", "int32", "float32", "int64", "float64")

NEGATIVE, FRACTIONAL, OVER_F64 = 1, 2, 4
_OVER_U16, _OVER_I16, _OVER_U32, _OVER_I32, _OVER_F32 = 8, 16, 32, 64, 128

HEADER = 16
MAX_WIDTH = 1 << 24
"""Columns, and counts that share their bytes: either fits a patch, and float32."""

_MAX_CODES = (1 << 16) - 1
_MOST_BITS = 4
_GAP_BITS, _COUNT_BITS = 10, 8
"""What a code and its extra byte hold between them. A patch has the higher bits."""

_CODES, _WHOLE_COLUMNS = 0, 1
_ROOM = 14
"""The most bytes that a column takes: a code, an extra, a patch and eight of value."""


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
    return HEADER * rows + (_ROOM + 8) * nonzeros + 1


@inner_kernel
def _thresholds(bits: int) -> tuple[int, int]:
    """The least gap, and the least count, that take an extra byte."""
    return (256 >> bits) - GAP_ESCAPES, 1 << bits


@inner_kernel
def _at_least(numbers: np.ndarray, threshold: int) -> int:
    count, least = np.int32(0), np.int32(threshold)
    for i in range(len(numbers)):
        count = np.int32(count + (numbers[i] >= least))
    return int(count)


@inner_kernel
def _write_overflow(at: int, numbers: np.ndarray, threshold: int, held: int, tally: int) -> int:
    """Write extra bytes and then patches, and their numbers at `tally`. Return the end."""
    start = at
    for i in range(len(numbers)):
        native.store_u8(at, numbers[i])
        at += numbers[i] >= threshold
    patches = _at_least(numbers, 1 << held)
    store_32(tally, at - start | patches << 16)
    end, place = at + 4 * patches, 0
    while at < end:
        high = numbers[u64(place)] >> held
        if high > 0:
            store_32(at, place | high << 16)
            at += 4
        place += 1
    return end


@inner_kernel
def _best_bits(gaps: np.ndarray, counts: np.ndarray, size: int) -> int:
    """How many bits of each code to give to counts: none, if they are smaller at `size` each."""
    best, least, patches = 0, 0, 4 * _at_least(counts, 1 << _COUNT_BITS)
    for bits in range(_MOST_BITS + 1):
        long_gap, large_count = _thresholds(bits)
        cost = _at_least(counts, large_count) + patches if bits else size * len(counts)
        cost += _at_least(gaps, long_gap)
        if cost < least or not bits:
            best, least = bits, cost
    return best


@kernel
def encode_row(at: int, columns: np.ndarray, values: np.ndarray, code: int) -> int:
    """Write sorted columns and their non-zero values, which fit `code`. Return the end."""
    header, at, n, bits = at, at + HEADER, len(columns), i64(0)
    native.store_64(header + 4, 0)
    if n > _MAX_CODES:
        native.copy(at, address_of(columns), 4 * n)
        at += 4 * n
    elif n:
        gaps = view(at + _ROOM * n, n, np.int32)
        counts = view(at + (_ROOM + 4) * n, n, np.int32)
        gaps[0] = columns[0]
        for i in range(n - 1):
            gaps[i + 1] = columns[i + 1] - columns[i] - 1
        fit = code in (U16, U32)
        for i in range(n if code == U32 else 0):
            fit &= values[i] < MAX_WIDTH
        if fit:
            for i in range(n):
                counts[i] = values[i]
            bits = _best_bits(gaps, counts, itemsize(code))
        long_gap, large_count = _thresholds(bits)
        codes, top = view(at, n, np.uint8), np.uint32((1 << bits) - 1)
        for i in range(n):
            escape = np.uint32(long_gap | gaps[i] >> 8 & GAP_ESCAPES - 1)
            gap = escape if gaps[i] >= np.int32(long_gap) else np.uint32(gaps[i])
            codes[i] = np.uint32(gap * (top + 1)) | min(np.uint32(counts[i] - 1), top)
        at = _write_overflow(at + n, gaps, long_gap, i64(_GAP_BITS), header + 4)
        if bits:
            at = _write_overflow(at, counts, large_count, i64(_COUNT_BITS), header + 8)
            code = SHARED

    for i in range(0 if bits else n):
        if code == F32:
            native.store_f32(at, values[i])
        elif code == F64:
            native.store_f64(at, values[i])
        elif code == I64:
            native.store_64(at, values[i])
        elif code <= I16:
            native.store_16(at, np.int64(values[i]))
        else:
            store_32(at, np.int64(values[i]))
        at += itemsize(code)
    store_32(header, n)
    store_32(header + 12, code | (_WHOLE_COLUMNS if n > _MAX_CODES else _CODES) << 8 | bits << 16)
    return at


@inner_kernel
def _rising(columns: np.ndarray) -> bool:
    falls = np.uint16(0)
    for i in range(len(columns) - 1):
        falls = np.uint16(falls | (columns[i] >= columns[i + 1]))
    return not falls


@inner_kernel
def read_columns(at: int, n: int, size: int, target: int, width: int) -> bool:
    """Widen `n` columns of `size` bytes each to int32. False unless they rise within `width`."""
    columns = view(target, n, np.int32)
    if size == 2:
        narrow = view(at, n, np.uint16)
        for i in range(n):
            columns[i] = narrow[i]
        rising = _rising(narrow)
    else:
        native.copy(target, at, 4 * n)
        rising = _rising(columns)
    return rising and (n == 0 or (columns[0] >= 0 and columns[n - 1] < width))


@inner_kernel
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


@inner_kernel
def _patch_columns(at: int, end: int, columns: np.ndarray) -> int:
    """Return how far the last column has moved, or -1 unless the patches rise within the row."""
    moved = 0
    for patch in range(at, end, 4):
        place = load_u16(patch)
        stop = load_u16(patch + 4) if patch + 4 < end else len(columns)
        if not place < stop <= len(columns):
            return -1
        moved += load_u16(patch + 2) << _GAP_BITS
        for i in range(u64(place), u64(stop)):
            columns[i] += np.int32(moved)
    return moved


@kernel
def decode_row(at: int, size: int, target: int, values: np.ndarray, width: int) -> int:
    """Write columns as int32 to `target`, and values. Return their number, or -1 if malformed.

    Up to `LANES` bytes past the row are read. As many columns and values past its last are
    overwritten, so `values` must have that many to spare.
    """
    if size < HEADER:
        return -1
    n, code, layout, bits = load_u32(at), load_u8(at + 12), load_u8(at + 13), load_u16(at + 14)
    codes, end = at + HEADER, at + size
    gap_extras = codes + (n if layout == _CODES else 4 * n)
    gap_patches = gap_extras + load_u16(at + 4)
    count_extras = gap_patches + 4 * load_u16(at + 6)
    count_patches = count_extras + load_u16(at + 8)
    typed = count_patches + 4 * load_u16(at + 10)
    if typed + (0 if bits else n * itemsize(code)) != end or n + LANES > len(values):
        return -1
    if code > F64 or bits > _MOST_BITS or (code == SHARED) != (bits > 0):
        return -1
    if layout == _CODES and n <= _MAX_CODES:
        columns, state = view(target, n, np.int32), (-1, gap_extras, count_extras)
        whole = n // LANES * LANES
        for i in range(0, whole, LANES):
            state = unpack_lanes(columns, values, i, LANES, codes, bits, state)
            if state[1] > end or state[2] > end:
                return -1
        state = unpack_lanes(columns, values, whole, n - whole, codes, bits, state)
        last = state[0] - (LANES - (n - whole))
        moved = _patch_columns(gap_patches, count_extras, columns)
        if state[1] != gap_patches or state[2] != count_patches or not 0 <= moved < width - last:
            return -1
    else:
        bare = layout == _WHOLE_COLUMNS and not bits and typed == gap_extras
        if not bare or not read_columns(codes, n, i64(4), target, width):
            return -1
    if not bits:
        read_values(typed, code, values[:n])
    for patch in range(count_patches, typed, 4):
        if load_u16(patch) >= n or not bits:
            return -1
        values[load_u16(patch)] += load_u16(patch + 2) << _COUNT_BITS
    return n
