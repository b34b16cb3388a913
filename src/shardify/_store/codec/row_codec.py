"""Encoding one sparse row in about one byte for each non-zero, and choosing types for values.

A column is stored as its *gap*: the number of columns skipped since the one before. Gaps and counts
are usually small, so one byte, the *code*, holds both: the count minus 1 in its low `bits` bits,
and the gap in the others. A number that does not fit takes an *extra* byte. The few that outgrow
that too take a *patch*, which is added afterwards, so that the main loop has no branch.

The columns 3, 4 and 2000 with the counts 1, 2 and 999 are stored with `bits` = 2:

    03000000               header: 3 non-zeros,
    0100 0100 0100 0100    one extra and one patch for the gaps, and the same for the counts,
    00 00 0200             type SHARED, layout _CODES, 2 bits
    0c 01 ff               codes: gap 3 count 1, gap 0 count 2, and one whose numbers do not fit
    cb  0200 0100          the gaps' extra and patch: gap[2] = 256 * 3 + 0xcb + 1024 * 1 = 1995
    e7  0200 0300          the counts' extra and patch: count[2] = 0xe7 + 256 * 3 = 999

Values that are not small counts follow the gaps as a plain array. A row with over 65,535 non-zeros
stores its columns as uint32. `docs/format.md` has the full rules. Here `at` is always an address.
"""

from typing import Any

import numpy as np

from shardify._native import addresses
from shardify._native.addresses import address_of, load_u8, load_u16, load_u32, store_32, view
from shardify._native.intrinsics import LINE, count_ones, trailing_zeros
from shardify._native.kernels import i64, inner_kernel, kernel, u64
from shardify._store.codec.row_escapes import GROUP, mask_at_least, store_low_bytes
from shardify._store.codec.row_simd import GAP_ESCAPES, LANES, sum_gaps, unpack_lanes

SHARED, U16, I16, U32, I32, F32, I64, F64 = range(8)
DTYPES = ("", "uint16", "int16", "uint32", "int32", "float32", "int64", "float64")
"""The types of values, by type code. SHARED means counts that share the codes with the gaps."""

# The flags of `needs_of`. OVER_X means that some value does not fit the type X exactly.
NEGATIVE, FRACTIONAL, OVER_F64 = 1, 2, 4
_OVER_U16, _OVER_I16, _OVER_U32, _OVER_I32, _OVER_F32 = 8, 16, 32, 64, 128

HEADER = 16
TYPE_AT = 12
MAX_WIDTH = 1 << 24
"""The bound on columns and on SHARED counts. Below it, both fit a patch and a float32."""

_MAX_CODES = (1 << 16) - 1
_MAX_BITS = 4
_GAP_BITS, _COUNT_BITS = 10, 8
"""The bits of a number that a code and its extra byte hold together. A patch has the rest."""

_PREFETCH_AHEAD = 1024
"""How many bytes ahead `decode_row` prefetches its outputs, so that no store waits for memory."""

_CODES, _WHOLE_COLUMNS = 0, 1  # The two layouts of columns.
_ROOM = 14
"""The most bytes that one non-zero takes: a code, an extra, a patch and an 8-byte value."""


@kernel
def itemsize(code: int) -> int:
    return 2 if code <= I16 else 4 if code <= F32 else 8


@kernel
def needs_of(low: float, high: float, whole: bool, single: bool) -> int:
    """Return flags for what these values need of a type. Flags of several rows combine with `|`.

    The values lie from `low` to `high`. `whole` says that all are integers, and `single` that all
    are exact in float32.
    """
    needs = NEGATIVE * (low < 0) | FRACTIONAL * (not whole) | _OVER_F32 * (not single)
    needs |= _OVER_U16 * (high >= 2.0**16) | _OVER_I16 * (low < -(2.0**15) or high >= 2.0**15)
    needs |= _OVER_U32 * (high >= 2.0**32) | _OVER_I32 * (low < -(2.0**31) or high >= 2.0**31)
    return needs | OVER_F64 * (whole and (high >= 2.0**53 or low <= -(2.0**53)))


@kernel
def narrowest(needs: int) -> int:
    """Return the code of the smallest type that meets these needs."""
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
    """Return enough room for any such rows, and for the scratch space of `encode_row`."""
    return HEADER * rows + (_ROOM + 8) * nonzeros + 10 * GROUP


@inner_kernel
def _thresholds(bits: int) -> tuple[int, int]:
    """Return the smallest gap, and the smallest count, that need an extra byte."""
    return (256 >> bits) - GAP_ESCAPES, 1 << bits


@inner_kernel
def _split(number: int, low_bits: int) -> tuple[Any, Any]:
    """Return a number's low bits, with the next bit set if it needs a patch, and its high bits.

    Both fit 16 bits, so a vector holds twice as many as it would of the whole numbers.
    """
    whole, limit = np.uint32(number), np.uint32(1 << low_bits)
    marked, high = (
        np.uint32(whole & np.uint32(limit - 1) | limit),
        np.uint32(whole >> u64(low_bits)),
    )
    # `high` is never cut. But without that bound, LLVM would use lanes of 64 bits.
    return np.uint16(min(whole, marked)), np.uint16(min(high, np.uint32(0xFFFF)))


@inner_kernel
def _count_at_least(lows: np.ndarray, threshold: int) -> int:
    count = 0
    for first in range(0, len(lows), GROUP):
        count += count_ones(mask_at_least(address_of(lows) + 2 * first, threshold))
    return count


@inner_kernel
def _write_overflow(
    at: int, lows: np.ndarray, highs: np.ndarray, threshold: int, low_bits: int, sizes_at: int
) -> int:
    """Write the extra bytes and then the patches of gaps or of counts. Return where they end.

    How many there are of each goes into the header, at `sizes_at`.
    """
    start = at
    for group in range(address_of(lows), address_of(lows) + 2 * len(lows), 2 * GROUP):
        at = store_low_bytes(at, group, mask_at_least(group, threshold))
    patches = at
    for first in range(0, len(lows), GROUP):
        mask = mask_at_least(address_of(lows) + 2 * first, 1 << low_bits)
        while mask:
            place = first + trailing_zeros(mask)
            store_32(at, place | highs[place] << 16)
            at, mask = at + 4, mask & mask - 1
    store_32(sizes_at, patches - start | (at - patches) // 4 << 16)
    return at


@inner_kernel
def _best_bits(gaps: np.ndarray, counts: np.ndarray, size: int) -> int:
    """Return the `bits` that make the row smallest. 0 stores the counts apart, in `size` bytes."""
    best, least, patches = 0, 0, 4 * _count_at_least(counts, 1 << _COUNT_BITS)
    for bits in range(_MAX_BITS + 1):
        long_gap, large_count = _thresholds(bits)
        cost = _count_at_least(counts, large_count) + patches if bits else size
        cost += _count_at_least(gaps, long_gap)
        if cost < least or not bits:
            best, least = bits, cost
    return best


@kernel
def encode_row(at: int, columns: np.ndarray, values: np.ndarray, code: int) -> int:
    """Write sorted columns and their non-zero values, which fit the type `code`. Return the end."""
    header, at, n, bits = at, at + HEADER, len(columns), 0
    addresses.store_64(header + 4, 0)
    if n > _MAX_CODES:
        addresses.copy(at, address_of(columns), 4 * n)
        at += 4 * n
    elif n:
        # The scratch arrays lie past the longest that the row can become. Zeros fill a last group.
        scratch, size = at + _ROOM * n + 2 * GROUP & -GROUP, n + GROUP - 1 & -GROUP
        gaps, counts = view(scratch, size, np.uint16), view(scratch + 2 * size, size, np.uint16)
        high_gaps = view(scratch + 4 * size, size, np.uint16)
        high_counts = view(scratch + 6 * size, size, np.uint16)
        for i in range(u64(size - GROUP), u64(size)):
            gaps[i] = counts[i] = 0
        gaps[0], high_gaps[0] = _split(columns[0], _GAP_BITS)
        for i in range(n - 1):
            gaps[i + 1], high_gaps[i + 1] = _split(columns[i + 1] - columns[i] - 1, _GAP_BITS)
        # Only unsigned values below MAX_WIDTH can share the codes.
        fit = (code == U16) | (code == U32)
        for i in range(n if code == U32 else 0):
            fit &= values[i] < MAX_WIDTH
        if fit:
            for i in range(n):
                counts[i], high_counts[i] = _split(np.int32(values[i]), _COUNT_BITS)  # type: ignore[arg-type]
            bits = _best_bits(gaps, counts, n * itemsize(code))
        long_gap, large_count = _thresholds(bits)
        codes, least, top = (
            view(at, size, np.uint8),
            np.uint16(long_gap),
            np.uint16(large_count - 1),
        )
        for i in range(size):
            escape = np.uint16(least | gaps[i] >> 8 & GAP_ESCAPES - 1)
            gap, count = escape if gaps[i] >= least else gaps[i], np.uint16(counts[i] - 1)
            codes[i] = np.uint16(gap * np.uint16(large_count)) | (count if count < top else top)
        at = _write_overflow(at + n, gaps, high_gaps, long_gap, _GAP_BITS, header + 4)
        if bits:
            at = _write_overflow(at, counts, high_counts, large_count, _COUNT_BITS, header + 8)
            code = SHARED

    # Values that do not share the codes follow as a plain array.
    for i in range(0 if bits else n):
        if code == F32:
            addresses.store_f32(at, values[i])
        elif code == F64:
            addresses.store_f64(at, values[i])
        elif code == I64:
            addresses.store_64(at, values[i])
        elif code <= I16:
            addresses.store_16(at, np.int64(values[i]))
        else:
            store_32(at, np.int64(values[i]))
        at += itemsize(code)
    store_32(header, n)
    store_32(header + 12, code | (_WHOLE_COLUMNS if n > _MAX_CODES else _CODES) << 8 | bits << 16)
    return at


@inner_kernel
def _is_rising(columns: np.ndarray) -> bool:
    falls = np.uint16(0)
    for i in range(len(columns) - 1):
        falls = np.uint16(falls | (columns[i] >= columns[i + 1]))
    return not falls


@inner_kernel
def read_columns(at: int, n: int, size: int, target: int, width: int) -> bool:
    """Copy `n` columns of `size` bytes to int32. Return False unless they rise below `width`."""
    columns = view(target, n, np.int32)
    if size == 2:
        narrow = view(at, n, np.uint16)
        for i in range(n):
            columns[i] = narrow[i]
        rising = _is_rising(narrow)
    else:
        addresses.copy(target, at, 4 * n)
        rising = _is_rising(columns)
    return rising and (n == 0 or (columns[0] >= 0 and columns[n - 1] < width))


@inner_kernel
def read_values(at: int, code: int, out: np.ndarray) -> None:
    """Convert a plain array of the type `code` to the type of `out`."""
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
                out[i] = addresses.load_i16(at + 2 * i)
            elif code == U32:
                out[i] = load_u32(at + 4 * i)
            elif code == I32:
                out[i] = addresses.load_i32(at + 4 * i)
            elif code == I64:
                out[i] = addresses.load_i64(at + 8 * i)
            else:
                out[i] = addresses.load_f64(at + 8 * i)


@inner_kernel
def _patch_columns(at: int, end: int, columns: np.ndarray) -> int:
    """Apply the gaps' patches at `at:end`. Each moves its own column and all later ones.

    Returns how far the last column has moved, or -1 unless the patches' places rise within the row.
    """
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
    """Decode a row into int32 columns at `target`, and `values`. Return their number.

    A malformed row returns -1. Whole vectors are read and written, so the row needs `LANES`
    readable bytes after it, and both outputs need `LANES` spare entries.
    """
    if size < HEADER:
        return -1
    n, code, layout, bits = load_u32(at), load_u8(at + 12), load_u8(at + 13), load_u16(at + 14)
    # Find where each section starts, and check that together they fill the row exactly.
    codes, end = at + HEADER, at + size
    gap_extras = codes + (n if layout == _CODES else 4 * n)
    gap_patches = gap_extras + load_u16(at + 4)
    count_extras = gap_patches + 4 * load_u16(at + 6)
    count_patches = count_extras + load_u16(at + 8)
    values_at = count_patches + 4 * load_u16(at + 10)
    if values_at + (0 if bits else n * itemsize(code)) != end or n + LANES > len(values):
        return -1
    if code > F64 or bits > _MAX_BITS or (code == SHARED) != (bits > 0):
        return -1
    if layout == _CODES and n <= _MAX_CODES:
        columns, extras, last = view(target, n, np.int32), (gap_extras, count_extras), -1
        whole = n // LANES * LANES
        for i in range(0, whole, LANES):
            for ahead in (4 * i + _PREFETCH_AHEAD, 4 * i + _PREFETCH_AHEAD + LINE):
                addresses.prefetch(target + ahead)
                addresses.prefetch(address_of(values) + ahead)
            extras = unpack_lanes(columns, values, i, LANES, codes, bits, extras)
            if extras[0] > end or extras[1] > end:
                return -1
            if i:
                last = sum_gaps(columns, i - LANES, last)
        extras = unpack_lanes(columns, values, whole, n - whole, codes, bits, extras)
        for i in range(whole - LANES if whole else 0, whole + 1, LANES):
            last = sum_gaps(columns, i, last)
        last -= LANES - (n - whole)  # Each unused lane has advanced the column by one.
        moved = _patch_columns(gap_patches, count_extras, columns)
        if extras[0] != gap_patches or extras[1] != count_patches or not 0 <= moved < width - last:
            return -1
    else:
        is_bare = layout == _WHOLE_COLUMNS and not bits and values_at == gap_extras
        if not is_bare or not read_columns(codes, n, i64(4), target, width):
            return -1
    if not bits:
        read_values(values_at, code, values[:n])
    for patch in range(count_patches, values_at, 4):
        if load_u16(patch) >= n or not bits:
            return -1
        values[load_u16(patch)] += load_u16(patch + 2) << _COUNT_BITS
    return n
