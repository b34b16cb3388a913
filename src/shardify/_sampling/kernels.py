"""The plan's randomness, and the compiled loops that make one window of the shuffled order.

Every random choice is a hash of a key and a counter. So choices can be made in any order, and no
release of NumPy can change them. The steps named here are those of orders/shuffled.py.
"""

import hashlib
from typing import Any

import numpy as np

from shardify._native.kernels import inner_kernel, kernel

SIZE, START, PARTIAL, BLOCK, KEY, FIRST_RUN, STOP_RUN = range(7)
"""The columns of a table of streams, which has a row for each class.

SIZE is the class's number of samples, and START the one at which this epoch's stream begins.
PARTIAL is the epoch's draws modulo SIZE: that many samples from START get one draw more than the
others. BLOCK is how many consecutive samples stay together, and KEY seeds the order of the blocks.
The class's runs are those from FIRST_RUN up to, but not including, STOP_RUN.
"""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_A = np.uint64(0xBF58476D1CE4E5B9)
_MIX_B = np.uint64(0x94D049BB133111EB)


def key_of(purpose: str, *numbers: int) -> np.uint64:
    """Return a hash key that is independent of those for any other purpose or numbers."""
    text = ",".join([purpose, *(str(int(number)) for number in numbers)])
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def hashes(key: np.uint64, counters: Any) -> Any:
    """Return the outputs of the generator SplitMix64, seeded with `key`, at these counters."""
    z = key + np.uint64(counters) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * _MIX_A
    z = (z ^ (z >> np.uint64(27))) * _MIX_B
    return z ^ (z >> np.uint64(31))


def uniform(key: Any, counters: np.ndarray, bound: int | np.ndarray) -> np.ndarray:
    """Return a random whole number from 0 to `bound - 1` for each counter."""
    return ((hashes(key, counters) >> np.uint64(11)) * 2.0**-53 * bound).astype(np.int64)


_hash = kernel(hashes)


@kernel
def fill_hashes(key: np.uint64, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _hash(key, i)


@inner_kernel
def _below(key: np.uint64, counter: Any, bound: Any) -> Any:
    """Return what `uniform` gives for one counter."""
    return np.int64(np.int64(_hash(key, counter) >> np.uint64(11)) * 2.0**-53 * bound)


@kernel
def shuffle(values: np.ndarray, first: Any, stop: int, key: np.uint64) -> None:
    """Shuffle `values[first:stop]` in place. Ranges that do not overlap can share a key."""
    for i in range(first + 1, stop):
        j = first + _below(key, i, i - first + 1)
        values[i], values[j] = values[j], values[i]


@inner_kernel
def _permuted(index: int, size: int, key: np.uint64) -> Any:
    """Return where a random permutation of `range(size)` sends `index`, without building it.

    Four rounds of mixing permute the numbers below the next power of two. They are repeated until
    the result is below `size` (cycle walking).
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
    """Return `value * part // whole` even if the product overflows, as `arithmetic.scale` does."""
    guess = np.int64(np.float64(value) * part / whole)
    left = np.int64(np.uint64(value) * np.uint64(part) - np.uint64(guess) * np.uint64(whole))
    return guess + (left >= whole) - (left < 0)


@inner_kernel
def _interleave(runs: np.ndarray, stack: np.ndarray, out: np.ndarray, at: Any) -> None:
    """Write the entries of a range of a class's samples to `out[at:]`.

    A class with several runs, as after an append, numbers its samples so that any range takes from
    each run in proportion. To find them, the runs are halved, the range is divided between the
    halves by their sizes, and so on down to single runs.

    A row of `stack` is (first run, stop run, first sample, stop sample). The caller fills row 0.
    """
    depth = 0
    while depth >= 0:
        low, high, first, stop = stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3]
        if first == stop or high - low == 1:
            for sample in range(first, stop):
                out[at] = runs[low, 0] + sample
                at += 1
            depth -= 1
            continue
        middle = (low + high) >> 1
        part, whole = runs[middle, 1] - runs[low, 1], runs[high, 1] - runs[low, 1]
        left_first, left_stop = _scaled(first, part, whole), _scaled(stop, part, whole)
        stack[depth, 0] = middle
        stack[depth, 2], stack[depth, 3] = first - left_first, stop - left_stop
        depth += 1
        stack[depth, 0], stack[depth, 1] = low, middle
        stack[depth, 2], stack[depth, 3] = left_first, left_stop


@kernel
def find_entries(
    runs: np.ndarray,
    first_runs: np.ndarray,
    classes: np.ndarray,
    samples: np.ndarray,
    entries: np.ndarray,
    found_in: np.ndarray,
) -> None:
    """Write the entry and the run of single samples, which are numbered as in `_interleave`."""
    for i in range(len(samples)):
        low, high, sample = first_runs[classes[i]], first_runs[classes[i] + 1], samples[i]
        while high - low > 1:
            middle = (low + high) >> 1
            part, whole = runs[middle, 1] - runs[low, 1], runs[high, 1] - runs[low, 1]
            on_left = _scaled(sample, part, whole)
            if _scaled(sample + 1, part, whole) > on_left:
                high, sample = middle, on_left
            else:
                low, sample = middle, sample - on_left
        entries[i], found_in[i] = runs[low, 0] + sample, low


@inner_kernel
def _sample_at(streams: np.ndarray, c: int, place: int) -> tuple[int, int]:
    """Return the sample at a place in class `c`'s stream, and how long a range starts there.

    A stream has two sections: the PARTIAL samples that get an extra draw, and then the others. Each
    section is rotated by a random amount and cut into blocks, and its whole blocks are permuted.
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
    edges: np.ndarray, visited: np.ndarray, columns: int, rows: int, counts: np.ndarray
) -> None:
    """Step 4: add to `counts` each class's slots in the `visited` columns, which are sorted.

    Class `c` has the slots from `edges[c]` to `edges[c + 1] - 1`.
    Slot `i` is in column `i % columns`.
    """
    c = 0
    for row in range(rows):
        for column in visited:
            while edges[c + 1] <= row * columns + column:
                c += 1
            counts[c] += 1


@kernel
def read_streams(
    streams: np.ndarray,
    runs: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
    key: np.uint64,
    stack: np.ndarray,
    out: np.ndarray,
) -> None:
    """Step 4: write the next `counts[c]` entries of each class's stream, and advance `places`.

    Each class's entries are shuffled. If a class has fewer samples than `counts[c]`, one shuffle of
    it is repeated, with the samples that get an extra draw first. So the repeats of a sample lie
    far apart, and each sample comes as often as it does in the stream.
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
                sample, length = _sample_at(streams, c, place)
                length = min(length, stop - at)
                stack[0, 0], stack[0, 1] = streams[c, FIRST_RUN], streams[c, STOP_RUN]
                stack[0, 2], stack[0, 3] = sample, sample + length
                _interleave(runs, stack, out, at)
                at += length
                place = place + length if place + length < size else 0
            shuffle(out, first, stop, key)
        while at < begin + count:
            out[at] = out[at - size]
            at += 1


@kernel
def distribute(
    entries: np.ndarray,
    edges: np.ndarray,
    classes: np.ndarray,
    slot_size: int,
    key: np.uint64,
    batches: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Step 5: spread each class's entries evenly over the batches, and shuffle each batch.

    Class `c` has `entries[edges[c]:edges[c + 1]]`, in slots of `slot_size`. Every batch gets
    equally many of those slots. The extra ones are given out in rounds, each of which visits every
    batch once, in a new random order. So the batches fill equally, and the classes that meet keep
    changing.

    `classes` and `batches` start as 0, 1, 2 and so on, and `ends` as where each batch starts in
    `out`. All three are overwritten.
    """
    n, zero = len(batches), np.int64(0)
    shuffle(classes, zero, len(classes), _hash(key, zero))
    next_place = zero
    for c in classes:
        at = edges[c]
        slots = (edges[c + 1] - at) // slot_size
        each, extra, first = slots // n, slots % n, next_place
        for i in range(n if each else extra):
            place = first + i if first + i < n else first + i - n
            if i < extra:
                # Once a new round begins, choose only among batches that the class has not had.
                other = place + _below(key, at + 1, (n if place >= first else first) - place)
                batches[place], batches[other] = batches[other], batches[place]
                next_place = place + 1 if place + 1 < n else zero
            batch = batches[place]
            for _ in range((each + (i < extra)) * slot_size):
                out[ends[batch]] = entries[at]
                ends[batch] += 1
                at += 1
    shuffle_batches(out, n, _hash(key, -n))


@kernel
def shuffle_batches(entries: np.ndarray, batches: int, key: np.uint64) -> None:
    """Shuffle each of some equally large batches, which lie end to end."""
    width = len(entries) // batches
    for batch in range(batches):
        shuffle(entries, batch * width, (batch + 1) * width, key)
