"""Keeping exact the quotas of groups of classes, as well as those of the classes themselves.

A *stratum* is such a group, for example all classes of one shard set. `Population.strata` may nest
them. Two steps of the shuffled order change:

2. The classes of one stratum take consecutive slots of the grid, so every column holds the floor or
   the ceiling of the stratum's quota too.
5. The samples of each stratum are distributed over the batches separately.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from shardify._sampling import kernels
from shardify._sampling.arithmetic import edges_of

_GAP = -1


def grouped(classes: np.ndarray, strata: Sequence[np.ndarray], key: np.uint64) -> np.ndarray:
    """Step 2: put the classes of each stratum together, with the strata in a random order."""
    for level in reversed(strata):
        classes = classes[np.argsort(kernels.hashes(key, level[classes]), kind="stable")]
    return classes


def distribute_strata(
    entries: np.ndarray,
    counts: np.ndarray,
    strata: Sequence[np.ndarray],
    batches: int,
    key: np.uint64,
) -> np.ndarray:
    """Step 5: return the batches end to end, with each stratum and class spread evenly over them.

    `entries` holds `counts[c]` of class `c`, class after class, in the order that `grouped` gave.
    """
    drawn = np.flatnonzero(counts)
    keys = iter(kernels.hashes(key, np.arange((len(drawn) + 1) * (len(strata) + 1) + 1)))
    levels = [level[drawn] for level in strata]
    table = _table(entries, edges_of(counts[drawn]), levels, batches, keys)
    out = table[table != _GAP]
    kernels.shuffle_batches(out, batches, next(keys))
    return out


def _table(
    entries: np.ndarray,
    edges: np.ndarray,
    strata: Sequence[np.ndarray],
    batches: int,
    keys: Iterator[np.uint64],
) -> np.ndarray:
    """Return a row for each batch, with the entries between `edges` and gaps among them.

    The rows' numbers of entries differ by at most one, and so do those of each stratum and class.
    """
    rows = np.arange(batches)
    if not strata:
        width = -(-int(edges[-1] - edges[0]) // batches)
        table, classes = np.full((batches, width), _GAP, np.int64), np.arange(len(edges) - 1)
        kernels.distribute(
            entries, edges, classes, 1, next(keys), rows, rows * width, table.ravel()
        )
        return table
    bounds = [0, *(np.flatnonzero(np.diff(strata[0])) + 1).tolist(), len(strata[0])]
    tables = []
    for first, stop in pairwise(bounds):
        inner = [level[first:stop] for level in strata[1:]]
        table = _table(entries, edges[first : stop + 1], inner, batches, keys)
        # This stratum's longer rows start where those of the one before it ended.
        longer_first = np.argsort((table == _GAP).sum(axis=1), kind="stable")
        tables.append(table[longer_first[(rows - (edges[first] - edges[0])) % batches]])
    return np.hstack(tables)[np.argsort(kernels.hashes(next(keys), rows), kind="stable")]
