"""Kernels that rank one cell's genes.

A *pick* is a uint64: its low half is a place in the cell's arrays, its high half a key to sort by.
"""

from typing import NamedTuple, Self

import numpy as np

from shardify._collate.scaling import new_memo
from shardify._native.kernels import i64, inner_kernel, u64
from shardify._native.row_filter import STEP, sift

HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)
_DIGIT_BITS, _FEW_DIGIT_BITS, _FEW = 11, 7, 256
_TIERS = (0, 1, 3, 8, 16)
"""Each tier holds the counts above its number. Only the last is sorted."""


class CellEntries(NamedTuple):
    """Some of a cell's uint32 columns, and their float32 values."""

    columns: np.ndarray
    values: np.ndarray


class Scratch(NamedTuple):
    """What one thread works in. `taken` and `spread` are kept clear.

    Attributes:
        row: A sequence under way. `ranked` is the part of it from the first gene on.
        shift: The bits that a column takes.
    """

    row: CellEntries
    ranked: CellEntries
    shift: int
    picks: np.ndarray
    spare: np.ndarray
    tiers: np.ndarray
    sizes: np.ndarray
    buckets: np.ndarray
    memo: np.ndarray
    taken: np.ndarray
    spread: np.ndarray

    @classmethod
    def for_genes(cls, count: int, lead: int, longest: int) -> Self:
        """A sequence has `lead` tokens before its genes. `longest` leaves room for all genes."""
        room = (count // STEP + 2) * STEP
        row = CellEntries(np.empty(longest, np.uint32), np.empty(longest, np.float32))
        return cls(
            row,
            CellEntries(row.columns[lead:], row.values[lead:]),
            count.bit_length(),
            np.empty(count, np.uint64),
            np.empty(count, np.uint64),
            np.empty((len(_TIERS), room), np.int32),
            np.empty(len(_TIERS), np.int64),
            np.empty(1 << _DIGIT_BITS, np.uint32),
            new_memo(),
            np.zeros(count, np.bool_),
            np.zeros(count, np.float32),
        )


@inner_kernel
def rank(
    cell: CellEntries,
    eligible: np.ndarray | None,
    medians: np.ndarray | None,
    enough: int,
    scratch: Scratch,
) -> int:
    """Put the eligible genes above zero in `scratch.ranked`, highest first, ties in stored order.

    Returns their number. It may stop once it has `enough`.
    """
    if medians is None:
        count = _rank_counts(cell, eligible, enough, scratch)
        if count >= 0:
            return count
    (columns, values), picks, count = cell, scratch.picks, i64(0)
    for j in range(len(values)):
        # Positive floats are in the order of their bits.
        bits = np.float32(score(cell, medians, u64(j))).view(np.uint32)
        picks[u64(count)] = (_LOW - u64(bits)) << HALF | u64(j)
        count += (values[j] > 0) & (True if eligible is None else eligible[columns[j]] != 0)
    sort_picks(picks[:count], scratch.spare, scratch.buckets)
    if medians is not None:
        _settle(cell, medians, picks[:count])
    for k in range(count if count < enough else enough):
        place = np.uint32(picks[k])
        scratch.ranked.columns[k], scratch.ranked.values[k] = columns[place], values[place]
    return count


@inner_kernel
def _rank_counts(
    cell: CellEntries, eligible: np.ndarray | None, enough: int, scratch: Scratch
) -> int:
    """`rank` for whole numbers that can share an int32 with their columns, or -1 for others.

    Most counts are small. Each of those is sifted from a tier that holds few others, not sorted.
    """
    (columns, values), tiers, sizes = cell, scratch.tiers, scratch.sizes
    keys, size, shift = tiers[0], len(values), scratch.shift
    # As bits, a negative number or NaN is above every count.
    unit, fractions, most = 1 << shift, np.uint32(0), np.uint32(0)
    for j in range(size):
        value = np.float32(values[j])
        fractions = np.uint32(fractions | np.float32(value - np.floor(value)).view(np.uint32))
        most = max(most, value.view(np.uint32))
        keys[j] = np.int32(value * np.float32(unit)) | columns[j]
    if fractions or most >= np.float32(1 << 31 - shift).view(np.uint32):
        return -1
    if eligible is not None:
        for j in range(size):
            keys[j] *= eligible[columns[j]]

    top = len(_TIERS) - 1
    for tier in range(top):
        # Zeros fill the last step, as a shorter one is slow.
        for j in range(STEP):
            tiers[tier, u64(size + j)] = 0
        sizes[tier] = size = size + STEP - 1 & -STEP
        floor = (_TIERS[tier + 1] + 1 << shift) - 1
        size = sift((tiers[tier],), size, floor, i64(2**31 - 1), (tiers[tier + 1],), i64(0), size)

    large, picks = tiers[top], scratch.picks
    for k in range(size):
        picks[k] = (_LOW - u64(large[k] >> shift)) << HALF | u64(large[k])
    sort_picks(picks[:size], scratch.spare, scratch.buckets)
    for k in range(size):
        large[k] = picks[k]
    for tier in range(top - 1, -1, -1):
        for count in range(_TIERS[tier + 1], _TIERS[tier], -1):
            low = (count << shift) - 1
            size = sift((tiers[tier],), sizes[tier], low, low + unit, (large,), size, enough)

    (genes, levels), words = scratch.ranked, large.view(np.uint32)
    for k in range(size if size < enough else enough):
        genes[k] = words[k] & unit - 1
        levels[k] = np.int32(words[k] >> np.uint32(shift & 31))
    return size


@inner_kernel
def score(genes: CellEntries, medians: np.ndarray | None, pick: int) -> float:
    place = np.uint32(pick)
    if medians is not None:
        return genes.values[place] / medians[genes.columns[place]]
    return np.float64(genes.values[place])


@inner_kernel
def sort_picks(picks: np.ndarray, spare: np.ndarray, buckets: np.ndarray) -> None:
    """A stable radix sort by key, in as few passes as the keys' range allows."""
    least, most = np.uint32(_LOW), np.uint32(0)
    for k in range(len(picks)):
        key = np.uint32(picks[k] >> HALF)
        least = key if key < least else least
        most = key if key > most else most
    if least >= most:
        return
    span, bits = u64(most - least), 1
    while span >> u64(bits):
        bits += 1
    digit_bits = _DIGIT_BITS if len(picks) > _FEW else _FEW_DIGIT_BITS
    passes = (bits + digit_bits - 1) // digit_bits
    width = u64((bits + passes - 1) // passes)
    base, mask, shift = u64(least) << HALF, (u64(1) << width) - u64(1), HALF
    used = span + u64(1) if passes == 1 else mask + u64(1)
    for _ in range(passes):
        for b in range(used):
            buckets[b] = 0
        for k in range(len(picks)):
            spare[k] = picks[k]
            buckets[(picks[k] - base) >> shift & mask] += 1
        start = u64(0)
        for b in range(used):
            buckets[b], start = start, start + buckets[b]
        for k in range(len(picks)):
            digit = (spare[k] - base) >> shift & mask
            place = buckets[digit]
            buckets[digit] = place + 1
            picks[place] = spare[k]
        shift += width


@inner_kernel
def _settle(cell: CellEntries, medians: np.ndarray, picks: np.ndarray) -> None:
    """Order the few picks whose scores differ only beyond their float32 keys."""
    for k in range(1, len(picks)):
        pick, to = picks[k], k
        while to > 0 and picks[to - 1] >> HALF == pick >> HALF:
            ahead = picks[to - 1]
            if score(cell, medians, ahead) >= score(cell, medians, pick):
                break
            picks[to - 1], picks[to] = pick, ahead
            to -= 1
