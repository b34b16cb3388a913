"""Ranking one cell's genes: the first step of `fill_tokens`.

Sorting works on *picks*. A pick is a uint64 whose high half is the key to sort by, and whose low
half identifies an entry of the cell.
"""

from typing import NamedTuple, Self

import numpy as np

from shardify._collate.kernels import new_memo
from shardify._native.kernels import i64, inner_kernel, u64
from shardify._native.row_filter import STEP, sift

HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)
_DIGIT_BITS, _FEW_DIGIT_BITS, _FEW = 11, 7, 256
"""The radix sort's bits for each pass, and fewer bits for up to `_FEW` picks."""
_TIERS = (0, 1, 3, 8, 16)
"""In `_rank_counts`, tier `t` holds the entries whose counts are above `_TIERS[t]`."""


class CellEntries(NamedTuple):
    """Some of a cell's uint32 columns, and their float32 values."""

    columns: np.ndarray
    values: np.ndarray


class Scratch(NamedTuple):
    """One thread's working memory, since a kernel cannot allocate.

    Attributes:
        row: The sequence that is being built. `ranked` is a view of it from the first gene on.
        shift: How many bits a stored column's number takes.
        picks: What `sort_picks` sorts. It works in `spare` and `buckets`.
        tiers: The tiers of `_rank_counts`, whose lengths are in `sizes`.
        memo: For `rescale`.
        taken: For `draw_zeros`, which leaves it all False.
        dense: For `sum_genes` and `fill_layer`, which leave it all 0.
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
    dense: np.ndarray

    @classmethod
    def for_genes(cls, count: int, lead: int, longest: int) -> Self:
        """Allocate for `count` genes, after `lead` tokens, in sequences of up to `longest`."""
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

    Return their number. It may stop as soon as it has `enough` of them.
    """
    if medians is None:
        count = _rank_counts(cell, eligible, enough, scratch)
        if count >= 0:
            return count
    (columns, values), picks, count = cell, scratch.picks, i64(0)
    for j in range(len(values)):
        # Positive floats sort as their bits do. Subtracting the bits puts the highest first.
        bits = np.float32(score(cell, medians, u64(j))).view(np.uint32)
        picks[u64(count)] = (_LOW - u64(bits)) << HALF | u64(j)
        count += (values[j] > 0) & (True if eligible is None else eligible[columns[j]] != 0)
    sort_picks(picks[:count], scratch.spare, scratch.buckets)
    if medians is not None:
        _order_close_scores(cell, medians, picks[:count])
    for k in range(count if count < enough else enough):
        place = np.uint32(picks[k])
        scratch.ranked.columns[k], scratch.ranked.values[k] = columns[place], values[place]
    return count


@inner_kernel
def _rank_counts(
    cell: CellEntries, eligible: np.ndarray | None, enough: int, scratch: Scratch
) -> int:
    """The fast path of `rank`, for whole counts. Return -1 if the cell has other values.

    Each entry is packed into one int32, as `count << shift | column`, and a count too large for
    that also gives -1. Only the few counts above 16 are sorted. The entries with 16, then 15, and
    so on down to 1 are appended by filtering, each from the smallest tier that holds them.
    """
    (columns, values), tiers, sizes = cell, scratch.tiers, scratch.sizes
    keys, size, shift = tiers[0], len(values), scratch.shift
    # Pack the entries. Compared as bits, a negative number or NaN is above every count.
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

    # Filter each tier from the one before.
    top = len(_TIERS) - 1
    for tier in range(top):
        # Pad with zeros to a multiple of STEP, because `sift` is slow on a shorter tail.
        for j in range(STEP):
            tiers[tier, u64(size + j)] = 0
        sizes[tier] = size = size + STEP - 1 & -STEP
        floor = (_TIERS[tier + 1] + 1 << shift) - 1
        size = sift((tiers[tier],), size, floor, i64(2**31 - 1), (tiers[tier + 1],), i64(0), size)

    # Sort the top tier, and append the smaller counts to it.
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

    # Unpack the entries.
    (genes, ranked_values), words = scratch.ranked, large.view(np.uint32)
    for k in range(size if size < enough else enough):
        genes[k] = words[k] & unit - 1
        ranked_values[k] = np.int32(words[k] >> np.uint32(shift & 31))
    return size


@inner_kernel
def score(genes: CellEntries, medians: np.ndarray | None, pick: int) -> float:
    """Return what a pick's gene is ranked by: its value, over its median if there are any."""
    place = np.uint32(pick)
    if medians is not None:
        return genes.values[place] / medians[genes.columns[place]]
    return np.float64(genes.values[place])


@inner_kernel
def sort_picks(picks: np.ndarray, spare: np.ndarray, buckets: np.ndarray) -> None:
    """Sort picks by key, with a stable radix sort in as few passes as the keys' range allows."""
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
def _order_close_scores(cell: CellEntries, medians: np.ndarray, picks: np.ndarray) -> None:
    """Sort by float64 score the few picks whose float32 keys are equal, by insertion."""
    for k in range(1, len(picks)):
        pick, to = picks[k], k
        while to > 0 and picks[to - 1] >> HALF == pick >> HALF:
            ahead = picks[to - 1]
            if score(cell, medians, ahead) >= score(cell, medians, pick):
                break
            picks[to - 1], picks[to] = pick, ahead
            to -= 1
