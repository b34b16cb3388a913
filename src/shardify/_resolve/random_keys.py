"""Random choices as pure functions of the seed and the input row.

They are hashes, because NumPy's generators may change between releases and our bytes may not.
"""

import hashlib

import numpy as np

_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def draw(counters: np.ndarray, seed: int, purpose: str, *, bits: int = 64) -> np.ndarray:
    """A uint64 below `2**bits` for each counter. Distinct counters never share one.

    Two keyed rounds of SplitMix64's finaliser, each step of which is a bijection at any width.
    Different seeds and purposes give independent draws.
    """
    digest = hashlib.blake2b(f"{seed}:{purpose}".encode(), digest_size=16).digest()
    mask, shift = np.uint64(2**bits - 1), np.uint64(bits // 2 - 2)
    values = counters.astype(np.uint64)
    for key in np.frombuffer(digest, "<u8"):
        values += key
        values &= mask
        for multiplier in _MULTIPLIERS:
            values ^= values >> shift
            values *= np.uint64(multiplier)
            values &= mask
    values ^= values >> shift
    return values


def shuffled(count: int, seed: int, purpose: str) -> np.ndarray:
    """A permutation of `range(count)`."""
    return np.argsort(draw(np.arange(count), seed, purpose))


def choose(
    rows: np.ndarray, strata: np.ndarray, quotas: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Mark a uniform choice of exactly `quotas[s]` of the rows in each stratum `s`.

    With the stratum in the high bits of a row's draw, one plain sort finds every cut-off.
    """
    bits = 64 - len(quotas).bit_length()
    tickets = draw(rows, seed, purpose, bits=bits)
    tickets |= strata.astype(np.uint64) << np.uint64(bits)
    sizes = np.bincount(strata, minlength=len(quotas))
    cuts = np.arange(1, len(quotas) + 1, dtype=np.uint64) << np.uint64(bits)
    partial = quotas < sizes
    cuts[partial] = np.sort(tickets)[(np.cumsum(sizes) - sizes + quotas)[partial]]
    return tickets < cuts[strata]
