"""Kernels that rank one cell's genes.

A *pick* is a uint64: its low half is a place in the cell's arrays, its high half a key to sort by.
"""

from typing import NamedTuple, Self

import numpy as np

from shardify._collate.dtypes import i64, u64
from shardify._collate.flags import SLACK, collect
from shardify._schema.kernels import kernel

HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)
_DIGIT_BITS = 11
_BUCKETS = 1 << _DIGIT_BITS
_TO_SORT = np.int32(5)


class Scratch(NamedTuple):
    picks: np.ndarray
    spare: np.ndarray
    flags: np.ndarray
    buckets: np.ndarray

    @classmethod
    def for_genes(cls, count: int) -> Self:
        room = count + SLACK
        picks, spare = np.empty((2, room), np.uint64)
        return cls(picks, spare, np.empty(room, np.uint8), np.empty(_BUCKETS, np.uint32))


@kernel
def rank(
    columns: np.ndarray,
    values: np.ndarray,
    eligible: np.ndarray | None,
    medians: np.ndarray | None,
    enough: int,
    scratch: Scratch,
) -> int:
    """Pick the eligible genes above zero, highest first and ties in stored order, and count them.

    It may stop once it has `enough`.
    """
    picks, flags, size = scratch.picks, scratch.flags, len(values)
    whole = medians is None
    for j in range(size):
        whole &= (values[j] == np.floor(values[j])) & (abs(values[j]) < np.float32(2**31))
    # Most counts are small. Those are flagged by value and collected in order, with no sorting.
    if whole:
        for j in range(size):
            value = np.int32(values[j])
            flags[j] = _TO_SORT if value > _TO_SORT else value if value > 0 else np.int32(0)
    else:
        for j in range(size):
            flags[j] = _TO_SORT if values[j] > 0 else np.int32(0)
    if eligible is not None:
        for j in range(size):
            flags[j] *= eligible[columns[j]]

    count = collect(flags, size, i64(_TO_SORT), picks, i64(0), size)
    large = picks[:count]
    if whole:
        for k in range(count):
            large[k] |= (_LOW - u64(np.int32(values[large[k]]))) << HALF
    else:
        # Positive floats are in the order of their bits.
        for k in range(count):
            bits = np.float32(score(columns, values, medians, large[k])).view(np.uint32)
            large[k] |= (_LOW - u64(bits)) << HALF
    sort_picks(large, scratch.spare, scratch.buckets)
    if medians is not None:
        _settle(columns, values, medians, large)
    if whole:
        for flag in range(_TO_SORT - 1, 0, -1):
            count = collect(flags, size, flag, picks, count, enough)
    return count


@kernel
def score(columns: np.ndarray, values: np.ndarray, medians: np.ndarray | None, pick: int) -> float:
    place = np.uint32(pick)
    if medians is not None:
        return values[place] / medians[columns[place]]
    return np.float64(values[place])


@kernel
def sort_picks(picks: np.ndarray, spare: np.ndarray, buckets: np.ndarray) -> None:
    """A stable radix sort by key. Keys within 2,048 of each other take one counting pass."""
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
    passes = (bits + _DIGIT_BITS - 1) // _DIGIT_BITS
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


@kernel
def _settle(
    columns: np.ndarray, values: np.ndarray, medians: np.ndarray, picks: np.ndarray
) -> None:
    """Order the few picks whose scores differ only beyond their float32 keys."""
    for k in range(1, len(picks)):
        pick, to = picks[k], k
        while to > 0 and picks[to - 1] >> HALF == pick >> HALF:
            ahead = picks[to - 1]
            if score(columns, values, medians, ahead) >= score(columns, values, medians, pick):
                break
            picks[to - 1], picks[to] = pick, ahead
            to -= 1
