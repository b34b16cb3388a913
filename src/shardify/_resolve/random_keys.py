"""The resolver's random choices, as pure functions of the seed and the input row.

They use a hash and not NumPy's generators, which may change between NumPy's releases: the same
command must always write the same bytes.
"""

import hashlib

import numpy as np

_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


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


def choose_rows(
    rows: np.ndarray, strata: np.ndarray, counts: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Return a mask of `counts[s]` random rows from each stratum `s`, or all of a smaller one.

    The rows with the lowest keys are chosen. A key's high bits hold the row's stratum, so that
    one sort finds the cut-off of every stratum.
    """
    bits = 64 - len(counts).bit_length()
    keys = random_keys(rows, seed, purpose, bits=bits)
    keys |= strata.astype(np.uint64) << np.uint64(bits)
    sizes = np.bincount(strata, minlength=len(counts))
    cutoffs = np.arange(1, len(counts) + 1, dtype=np.uint64) << np.uint64(bits)
    partial = counts < sizes
    cutoffs[partial] = np.sort(keys)[(np.cumsum(sizes) - sizes + counts)[partial]]
    return keys < cutoffs[strata]
