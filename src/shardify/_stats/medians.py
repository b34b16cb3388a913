"""Each gene's exact median of normalised expression, in memory that does not grow with the cells.

The method is radix selection. Each float32 value is mapped to a 32-bit key that sorts as it does,
and each of four passes over the cells finds one byte of the median's key, from the highest:

1. Among a gene's keys that start with the bytes found so far, count each value of the next byte.
2. The median's next byte is the one at which the cumulative count passes the median's rank.
"""

import numpy as np

from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows

PASSES = 4
_TARGET_SUM = 1e4

_SIGN_BIT, _ALL_BITS = 1 << 31, (1 << 32) - 1


@kernel
def _count_bytes(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    totals: np.ndarray,
    shift: int,
    prefixes: np.ndarray,
    counts: np.ndarray,
    next_keys: np.ndarray,
) -> None:
    """Add to `counts` the byte at `shift` of each key that starts with its gene's prefix.

    The last pass also keeps, in `next_keys`, each gene's smallest key with a greater prefix. That
    is the upper middle value, if the lower one is the last with the prefix.
    """
    for cell in range(len(totals)):
        if not 0 < totals[cell] < np.inf:
            continue
        for entry in range(indptr[cell], indptr[cell + 1]):
            if not abs(values[entry]) > 0:
                continue
            gene = indices[entry]
            bits = np.int64(np.float32(values[entry] / totals[cell] * _TARGET_SUM).view(np.uint32))
            key = bits ^ _ALL_BITS if bits & _SIGN_BIT else bits | _SIGN_BIT
            prefix = key >> (shift + 8)
            if prefix == prefixes[gene]:
                counts[gene, (key >> shift) & 255] += 1
            elif shift == 0 and prefix > prefixes[gene]:
                next_keys[gene] = min(next_keys[gene], key)


class Medians:
    """The medians of nonzero `value / total * 1e4`, by gene.

    `PASSES` times over, `add` every block of cells and call `end_pass`. Then read `values`.
    """

    def __init__(self, n_genes: int) -> None:
        self.values = np.full(n_genes, np.nan)
        self._shift = 24  # The lowest bit of the byte that this pass counts.
        self._prefixes = np.zeros(n_genes, np.int64)  # The bytes found so far.
        self._counts = np.zeros((n_genes, 256), np.uint32)
        self._next_keys = np.full(n_genes, _ALL_BITS, np.int64)
        self._sizes = np.zeros(n_genes, np.int64)  # Each gene's number of values.
        # The rank of the lower middle value, among the keys that start with the gene's prefix.
        self._ranks = np.zeros(n_genes, np.int64)

    def add(self, rows: SparseRows, totals: np.ndarray) -> None:
        _count_bytes(*rows[:3], totals, self._shift, self._prefixes, self._counts, self._next_keys)

    def end_pass(self) -> None:
        """Find the next byte of each median, and after the last pass the medians themselves."""
        cumulative = np.cumsum(self._counts, axis=1, out=self._counts)
        if self._shift == 24:
            self._sizes = cumulative[:, -1].astype(np.int64)
            self._ranks = (self._sizes - 1) // 2
        byte = (cumulative > self._ranks[:, None]).argmax(axis=1)
        if self._shift == 0:
            # With an even number of values, the median is the mean of the two middle ones.
            upper_rank = self._ranks + (self._sizes % 2 == 0)
            upper = self._prefixes << 8 | (cumulative > upper_rank[:, None]).argmax(axis=1)
            upper = np.where(upper_rank < cumulative[:, -1], upper, self._next_keys)
            known = self._sizes > 0
            lower = self._prefixes << 8 | byte
            self.values[known] = (_keys_to_floats(lower[known]) + _keys_to_floats(upper[known])) / 2
        self._ranks -= np.where(byte > 0, cumulative[np.arange(len(byte)), byte - 1], 0)
        self._prefixes = self._prefixes << 8 | byte
        self._shift -= 8
        cumulative[:] = 0


def _keys_to_floats(keys: np.ndarray) -> np.ndarray:
    bits = np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, keys ^ _ALL_BITS)
    return bits.astype(np.uint32).view(np.float32).astype(np.float64)
