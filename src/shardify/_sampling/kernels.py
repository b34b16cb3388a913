"""The plan's randomness, and the loops that make one window.

Every random choice is a hash of a key and a counter, so that it can be made in any order and no
release of NumPy can change it. The kernels share one file because numba's cache does not notice a
change in a kernel that is called from another file.
"""

import hashlib
from typing import Any

import numpy as np

from shardify._native.kernels import inner_kernel, kernel

SIZE, START, PARTIAL, BLOCK, KEY, FIRST_RUN, STOP_RUN = range(7)
"""The columns of a table of streams, which has a row for each class."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_A = np.uint64(0xBF58476D1CE4E5B9)
_MIX_B = np.uint64(0x94D049BB133111EB)


def key_of(purpose: str, *numbers: int) -> np.uint64:
    text = ",".join([purpose, *(str(int(number)) for number in numbers)])
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def hashes(key: np.uint64, counters: Any) -> Any:
    """SplitMix64's outputs at an array of counters."""
    z = key + np.uint64(counters) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * _MIX_A
    z = (z ^ (z >> np.uint64(27))) * _MIX_B
    return z ^ (z >> np.uint64(31))


def uniform(key: np.uint64, counters: np.ndarray, bound: int | np.ndarray) -> np.ndarray:
    """A whole number below `bound` for each counter."""
    return ((hashes(key, counters) >> np.uint64(11)) * 2.0**-53 * bound).astype(np.int64)


_hash = kernel(hashes)


@kernel
def fill_hashes(key: np.uint64, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _hash(key, i)


@inner_kernel
def _below(key: np.uint64, counter: Any, bound: Any) -> Any:
    return np.int64(np.int64(_hash(key, counter) >> np.uint64(11)) * 2.0**-53 * bound)


@kernel
def shuffle(values: np.ndarray, first: Any, stop: int, key: np.uint64) -> None:
    """Shuffle `values[first:stop]`. Disjoint ranges can share a key."""
    for i in range(first + 1, stop):
        j = first + _below(key, i, i - first + 1)
        values[i], values[j] = values[j], values[i]


@inner_kernel
def _permuted(index: int, size: int, key: np.uint64) -> Any:
    """Where a random permutation of `range(size)` sends `index`.

    Each step is a bijection of the next power of two, and is repeated until it lands in range.
    """
    bits = 1
    while 1 << bits < size:
        bits += 1
    mask, shift = np.uint64((1 << bits) - 1), np.uint64((bits + 1) >> 1)
    x = np.uint64(index)
    while True:
        for step in range(4):
            salt = _hash(key, step)
            x = (x * (salt | np.uint64(1)) + (salt >> np.uint64(32))) & mask
            x ^= x >> shift
        if np.int64(x) < size:
            return np.int64(x)


@inner_kernel
def _scaled(value: int, part: int, whole: int) -> Any:
    """`value * part // whole` where the product may overflow: a float's guess, then corrected."""
    guess = np.int64(np.float64(value) * part / whole)
    left = np.int64(np.uint64(value) * np.uint64(part) - np.uint64(guess) * np.uint64(whole))
    return guess + (left >= whole) - (left < 0)


@inner_kernel
def _interleave(runs: np.ndarray, todo: np.ndarray, out: np.ndarray, at: Any) -> None:
    """Write the rows of a range of a class's samples, taking from each of its runs in proportion.

    `todo[0]` is (first run, stop run, first sample, stop sample), and the rest is a stack. Halving
    the runs splits the range into one range for each half.
    """
    depth = 0
    while depth >= 0:
        low, high, first, stop = todo[depth, 0], todo[depth, 1], todo[depth, 2], todo[depth, 3]
        if first == stop or high - low == 1:
            for sample in range(first, stop):
                out[at] = runs[low, 0] + sample
                at += 1
            depth -= 1
            continue
        middle = (low + high) >> 1
        part, whole = runs[middle, 1] - runs[low, 1], runs[high, 1] - runs[low, 1]
        left_first, left_stop = _scaled(first, part, whole), _scaled(stop, part, whole)
        todo[depth, 0], todo[depth, 2], todo[depth, 3] = (
            middle,
            first - left_first,
            stop - left_stop,
        )
        depth += 1
        todo[depth, 0], todo[depth, 1] = low, middle
        todo[depth, 2], todo[depth, 3] = left_first, left_stop


@inner_kernel
def _stretch(streams: np.ndarray, c: int, place: int) -> tuple[int, int]:
    """The sample at a place in a class's stream, and for how many places the samples count up.

    A stream is the epoch's partial pass, then the rest of the class; each is rotated, and has its
    whole blocks permuted.
    """
    size, partial, block = streams[c, SIZE], streams[c, PARTIAL], streams[c, BLOCK]
    base, length = (0, partial) if place < partial else (partial, size - partial)
    key = _hash(np.uint64(streams[c, KEY]), base)
    place -= base
    index, blocks = place // block, length // block
    count = length - place
    if index < blocks:
        count = (index + 1) * block - place
        place += (_permuted(index, blocks, key) - index) * block
    place += _below(key, -length, length)
    if place >= length:
        place -= length
    sample = streams[c, START] + base + place
    if sample >= size:
        sample -= size
    return sample, min(count, length - place, size - sample)


@kernel
def count_slots(
    edges: np.ndarray, batches: np.ndarray, period: int, width: int, counts: np.ndarray
) -> None:
    """Count each class's slots in some batches, given in ascending order.

    Class `c` has the slots from `edges[c]`, and slot `i` is in batch `i % period`.
    """
    c = 0
    for turn in range(width):
        for batch in batches:
            while edges[c + 1] <= turn * period + batch:
                c += 1
            counts[c] += 1


@kernel
def read_streams(
    streams: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
    key: np.uint64,
    todo: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the next `counts[c]` rows of each class's stream, shuffled, and move `places` on.

    A class that is drawn more often than it has samples cycles through one shuffle, with the
    samples that get an extra draw first: so neighbours differ, and the tally is the stream's.
    """
    at = np.int64(0)
    for c in range(len(counts)):
        count = counts[c]
        if count == 0:
            continue
        size, begin = streams[c, SIZE], at
        place = places[c] % size
        places[c] += count
        for stop in (begin + count % size, begin + min(count, size)):
            first = at
            while at < stop:
                sample, length = _stretch(streams, c, place)
                length = min(length, stop - at)
                todo[0, 0], todo[0, 1] = streams[c, FIRST_RUN], streams[c, STOP_RUN]
                todo[0, 2], todo[0, 3] = sample, sample + length
                _interleave(runs, todo, out, at)
                at += length
                place = place + length if place + length < size else 0
            shuffle(out, first, stop, key)
        while at < begin + count:
            out[at] = out[at - size]
            at += 1


@kernel
def deal(
    rows: np.ndarray,
    edges: np.ndarray,
    order: np.ndarray,
    unit: int,
    key: np.uint64,
    hands: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Deal each class's `rows[edges[c]:edges[c + 1]]` evenly over the batches, `unit` at a time.

    `hands` lists the batches, and `ends` holds where each starts in `out`. The units that do not
    go round are dealt in turns that visit each batch once, in a fresh order every turn, so that
    the batches fill equally and do not keep getting the same classes together.
    """
    n, zero = len(hands), np.int64(0)
    shuffle(order, zero, len(order), _hash(key, zero))
    turn = zero
    for c in order:
        at = edges[c]
        units = (edges[c + 1] - at) // unit
        each, extra, first = units // n, units % n, turn
        for i in range(n if each else extra):
            slot = first + i if first + i < n else first + i - n
            if i < extra:
                # Past the end of a turn, choose only among batches that the class has not had.
                other = slot + _below(key, at + 1, (n if slot >= first else first) - slot)
                hands[slot], hands[other] = hands[other], hands[slot]
                turn = slot + 1 if slot + 1 < n else zero
            hand = hands[slot]
            for _ in range((each + (i < extra)) * unit):
                out[ends[hand]] = rows[at]
                ends[hand] += 1
                at += 1
    width, key = len(out) // n, _hash(key, -n)
    for hand in range(n):
        shuffle(out, hand * width, (hand + 1) * width, key)
