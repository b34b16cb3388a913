"""The resolver's random choices, as pure functions of the seed and the input row.

They use a hash and not NumPy's generators, which may change between NumPy's releases: the same
command must always write the same bytes.
"""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from shardify._core.blocks import block_count, count_codes, rows_where

_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_MAX_BATCHES = 250


def random_keys(numbers: np.ndarray, seed: int, purpose: str, *, bits: int = 64) -> np.ndarray:
    """Hash each number to a uint64 below `2**bits`. Distinct numbers get distinct keys.

    The hash is two keyed rounds of SplitMix64's finaliser, each step of which is a bijection at
    any width. Another seed or purpose gives independent keys.
    """
    digest = hashlib.blake2b(f"{seed}:{purpose}".encode(), digest_size=16).digest()
    mask, shift = np.uint64(2**bits - 1), np.uint64(bits // 2 - 2)
    values = numbers.astype(np.uint64)
    for round_key in np.frombuffer(digest, "<u8"):
        values += round_key
        values &= mask
        for multiplier in _MULTIPLIERS:
            values ^= values >> shift
            values *= np.uint64(multiplier)
            values &= mask
    values ^= values >> shift
    return values


def shuffled(count: int, seed: int, purpose: str) -> np.ndarray:
    """Return a permutation of `range(count)`."""
    return np.argsort(random_keys(np.arange(count), seed, purpose))


def in_random_order(
    mask: np.ndarray,
    strata_of: Callable[[np.ndarray], np.ndarray],
    sizes: np.ndarray,
    keys_of: Callable[[np.ndarray], np.ndarray],
) -> Iterator[np.ndarray]:
    """Yield the rows of `mask` in batches, sorted by stratum and then by random uint64 key.

    `sizes` counts each stratum's rows. The keys are uniform, so a key tells roughly where its row
    falls within the stratum. That gives each row its batch, and only a batch is sorted at once.
    """
    starts, total = sizes.cumsum() - sizes, int(sizes.sum())
    count = min(block_count(total), _MAX_BATCHES)
    batches = np.full(len(mask), count, np.uint8)
    for rows in rows_where(mask) if total else ():
        strata = strata_of(rows)
        places = starts[strata] + sizes[strata] * (keys_of(rows) / 2.0**64)
        batches[rows] = np.minimum(places * (count / total), count - 1)
    for batch in range(count):
        rows = np.flatnonzero(batches == batch)
        rows = rows[keys_of(rows).argsort()]
        yield rows[strata_of(rows).argsort(kind="stable")]


def choose_rows(
    mask: np.ndarray, labels: np.ndarray, counts: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Return a mask of `counts[label + 1]` random rows of `mask` for each label, or all if fewer.

    The rows with the lowest keys are chosen.
    """
    unused_bits = len(counts).bit_length()  # The width of the keys is part of what a seed means.

    def keys_of(rows: np.ndarray) -> np.ndarray:
        return random_keys(rows, seed, purpose, bits=64 - unused_bits) << np.uint64(unused_bits)

    sizes = count_codes(labels, len(counts) - 1, mask)
    cutoffs, chosen, done = sizes.cumsum() - sizes + counts, np.zeros(len(mask), bool), 0
    for rows in in_random_order(mask, lambda rows: labels[rows] + 1, sizes, keys_of):
        chosen[rows] = np.arange(done, done + len(rows)) < cutoffs[labels[rows] + 1]
        done += len(rows)
    return chosen
