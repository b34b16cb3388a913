"""Kernels that make one cell's random choices, each a pure function of the cell's seed."""

from typing import NamedTuple

import numpy as np

from shardify._collate.tokens.ranking import CellEntries
from shardify._native.kernels import i64, inner_kernel, u64

# Each purpose numbers its draws from a start of its own.
_THINNING, _BINNING, _ZEROS = 1 << 40, 2 << 40, 3 << 40


class Pools(NamedTuple):
    """Where zero-count genes are drawn from.

    Attributes:
        candidates: uint32 stored columns that may be tokens.
        panels: bool, panels by stored columns: measured, and among the candidates.
        sizes: int64 sum of each row of `panels`.
    """

    candidates: np.ndarray
    panels: np.ndarray
    sizes: np.ndarray


@inner_kernel
def _below(seed: int, number: int, limit: int) -> int:
    """Draw `number` of the seed's SplitMix64 stream, scaled to `range(limit)`."""
    z = seed + u64(number) * u64(0x9E3779B97F4A7C15)
    z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
    return i64((z >> u64(32)) * u64(limit) >> u64(32))


@inner_kernel
def thin(ranked: CellEntries, start: int, stop: int, count: int, seed: int) -> None:
    """Move a uniform sample of `count` entries of `start:stop` to its front, in their order."""
    values, columns, taken = ranked.values[start:stop], ranked.columns[start:stop], i64(0)
    for k in range(len(values)):
        values[u64(taken)], columns[u64(taken)] = values[k], columns[k]
        taken += _below(seed, _THINNING + k, len(values) - k) < count - taken


@inner_kernel
def quantise(values: np.ndarray, bins: int, seed: int) -> None:
    """Replace `values`, which are ranked, with their quantile bins, from 1.

    There are `bins - 1` edges, at evenly spaced quantiles. A value's bin is the number of edges
    at or under it, and a value that several edges equal takes one of their bins at random. Both
    follow from ranks alone, so they are found in whole numbers, free of rounding.
    """
    count, gaps = len(values), bins - 2
    start = 0
    while start < count:
        value, end = values[u64(start)], start + 1
        while end < count and values[u64(end)] == value:
            end += 1
        under, through = 0, gaps + 1
        if count > 1:
            under = ((count - end) * gaps + count - 2) // (count - 1)
            through = (count - 1 - start) * gaps // (count - 1) + 1
        for k in range(start, end):
            values[u64(k)] = through - _below(seed, _BINNING + k, through - under)
        start = end


@inner_kernel
def draw_zeros(
    cell: CellEntries,
    pools: Pools,
    panel: int,
    seed: int,
    taken: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill `out` with distinct measured genes whose count is zero, as far as there are any.

    Returns how many it drew. `taken` has a flag for each stored column, and is left clear.
    """
    columns, values = cell
    candidates, measured, left = pools.candidates, pools.panels[panel], pools.sizes[panel]
    for j in range(len(columns)):
        taken[columns[j]] = values[j] != 0
        left -= measured[columns[j]] & (values[j] != 0)
    wanted = len(out) if len(out) < left else left
    count, number = 0, i64(_ZEROS)
    # Guessing is quick while most of the pool is free. Otherwise, walk through it.
    if 2 * wanted <= left:
        while count < wanted:
            column = candidates[u64(_below(seed, number, len(candidates)))]
            out[u64(count)] = column
            free = measured[column] & ~taken[column]
            taken[column] = True if free else taken[column]
            count += free
            number += 1
    else:
        for k in range(len(candidates)):
            column = candidates[k]
            if measured[column] and not taken[column]:
                if _below(seed, number + k, left) < wanted - count:
                    out[u64(count)] = column
                    count += 1
                left -= 1
    for j in range(len(columns)):
        taken[columns[j]] = False
    for k in range(count):
        taken[out[k]] = False
    return count
