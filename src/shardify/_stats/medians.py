"""Each gene's exact median of normalised expression, in memory that does not follow the cells.

A radix selection: floats are mapped to 32-bit keys in the same order, and each pass over the cells
counts one more byte of the keys that share the bytes found so far.
"""

import numpy as np

from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows

PASSES = 4
DEPTH = 1e4

_SIGN, _ALL = 1 << 31, (1 << 32) - 1


@kernel
def _count_bytes(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    totals: np.ndarray,
    shift: int,
    prefixes: np.ndarray,
    counts: np.ndarray,
    above: np.ndarray,
) -> None:
    for cell in range(len(totals)):
        if not 0 < totals[cell] < np.inf:
            continue
        for at in range(indptr[cell], indptr[cell + 1]):
            if not abs(values[at]) > 0:
                continue
            gene = indices[at]
            bits = np.int64(np.float32(values[at] / totals[cell] * DEPTH).view(np.uint32))
            key = bits ^ _ALL if bits & _SIGN else bits | _SIGN
            prefix = key >> (shift + 8)
            if prefix == prefixes[gene]:
                counts[gene, (key >> shift) & 255] += 1
            elif shift == 0 and prefix > prefixes[gene]:
                above[gene] = min(above[gene], key)


class Medians:
    """`add` every block of cells and then `end_pass`, `PASSES` times, and read `values`."""

    def __init__(self, n_genes: int) -> None:
        self.values = np.full(n_genes, np.nan)
        self._shift = 24
        self._prefixes = np.zeros(n_genes, np.int64)
        self._counts = np.zeros((n_genes, 256), np.uint32)
        self._above = np.full(n_genes, _ALL, np.int64)
        self._sizes = np.zeros(n_genes, np.int64)
        # Of the lower of the two middle values, among the keys with the gene's prefix.
        self._ranks = np.zeros(n_genes, np.int64)

    def add(self, rows: SparseRows, totals: np.ndarray) -> None:
        _count_bytes(*rows[:3], totals, self._shift, self._prefixes, self._counts, self._above)

    def end_pass(self) -> None:
        running = np.cumsum(self._counts, axis=1, out=self._counts)
        if self._shift == 24:
            self._sizes = running[:, -1].astype(np.int64)
            self._ranks = (self._sizes - 1) // 2
        byte = (running > self._ranks[:, None]).argmax(axis=1)
        if self._shift == 0:
            following = self._ranks + (self._sizes % 2 == 0)
            upper = self._prefixes << 8 | (running > following[:, None]).argmax(axis=1)
            upper = np.where(following < running[:, -1], upper, self._above)
            known = self._sizes > 0
            lower = self._prefixes << 8 | byte
            self.values[known] = (_floats(lower[known]) + _floats(upper[known])) / 2
        self._ranks -= np.where(byte > 0, running[np.arange(len(byte)), byte - 1], 0)
        self._prefixes = self._prefixes << 8 | byte
        self._shift -= 8
        running[:] = 0


def _floats(keys: np.ndarray) -> np.ndarray:
    bits = np.where(keys & _SIGN, keys ^ _SIGN, keys ^ _ALL)
    return bits.astype(np.uint32).view(np.float32).astype(np.float64)
