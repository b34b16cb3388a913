"""The random steps of `fill_tokens`. Each depends only on the cell and its seed."""

from typing import NamedTuple, Self

import numpy as np

from shardify._collate.tokens.ranking import CellEntries
from shardify._native.kernels import i64, inner_kernel, u64

# Each step takes its random numbers from its own range of the seed's stream.
_KEEPING, _BINNING, _ZEROS = 1 << 40, 2 << 40, 3 << 40
MASKING, REPLACING, VALUE_MASKING = 4 << 40, 5 << 40, 6 << 40


class ZeroCandidates(NamedTuple):
    """The genes from which zero-count genes are drawn.

    Attributes:
        candidates: The uint32 stored columns that may be tokens.
        panels: A bool matrix of panels by stored columns: the candidates that each measured.
        sizes: The int64 sum of each row of `panels`.
    """

    candidates: np.ndarray
    panels: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, panels: np.ndarray, eligible: np.ndarray) -> Self:
        panels = np.ascontiguousarray(panels & eligible)
        candidates = np.flatnonzero(eligible).astype(np.uint32)
        return cls(candidates, panels, panels.sum(1, dtype=np.int64))


@inner_kernel
def below(seed: int, number: int, limit: int) -> int:
    """Return output `number` of the seed's SplitMix64 stream, scaled to `range(limit)`."""
    z = seed + u64(number) * u64(0x9E3779B97F4A7C15)
    z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
    return i64((z >> u64(32)) * u64(limit) >> u64(32))


@inner_kernel
def keep_random(ranked: CellEntries, start: int, stop: int, count: int, seed: int) -> None:
    """Move a uniform sample of `count` of the entries `start:stop` to their front, in order."""
    values, columns, taken = ranked.values[start:stop], ranked.columns[start:stop], i64(0)
    for k in range(len(values)):
        values[u64(taken)], columns[u64(taken)] = values[k], columns[k]
        taken += below(seed, _KEEPING + k, len(values) - k) < count - taken


@inner_kernel
def quantise(values: np.ndarray, bins: int, seed: int) -> None:
    """Replace `values`, which are in falling order, with their quantile bins, from 1.

    There are `bins - 1` edges, at evenly spaced quantiles. A value's bin is the number of edges at
    or under it. A value that equals several edges takes one of their bins at random. Both follow
    from the ranks alone, so they are computed in integers, with no rounding error.
    """
    count, gaps = len(values), bins - 2
    start = 0
    while start < count:
        value, end = values[u64(start)], start + 1
        while end < count and values[u64(end)] == value:
            end += 1
        # `start:end` are equal. Count the edges under that value, and those at or under it.
        under, through = 0, gaps + 1
        if count > 1:
            under = ((count - end) * gaps + count - 2) // (count - 1)
            through = (count - 1 - start) * gaps // (count - 1) + 1
        for k in range(start, end):
            values[u64(k)] = through - below(seed, _BINNING + k, through - under)
        start = end


@inner_kernel
def draw_zeros(
    cell: CellEntries,
    pool: ZeroCandidates,
    panel: int,
    seed: int,
    taken: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill `out` with distinct measured genes whose count is zero, and return how many it drew.

    There may be too few to fill it. `taken` is scratch with a flag for each stored column, which is
    all False before and after.
    """
    columns, values = cell
    candidates, measured, left = pool.candidates, pool.panels[panel], pool.sizes[panel]
    for j in range(len(columns)):
        taken[columns[j]] = values[j] != 0
        left -= measured[columns[j]] & (values[j] != 0)
    wanted = len(out) if len(out) < left else left
    count, number = 0, i64(_ZEROS)
    # Drawing until a free gene comes up is quick while most are free. Otherwise, go through all.
    if 2 * wanted <= left:
        while count < wanted:
            column = candidates[u64(below(seed, number, len(candidates)))]
            out[u64(count)] = column
            free = measured[column] & ~taken[column]
            taken[column] = True if free else taken[column]
            count += free
            number += 1
    else:
        for k in range(len(candidates)):
            column = candidates[k]
            if measured[column] and not taken[column]:
                if below(seed, number + k, left) < wanted - count:
                    out[u64(count)] = column
                    count += 1
                left -= 1
    for j in range(len(columns)):
        taken[columns[j]] = False
    for k in range(count):
        taken[out[k]] = False
    return count
