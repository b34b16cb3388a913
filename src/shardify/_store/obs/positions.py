"""Reordering an array with a value for each sample between rows and positions.

This needs no pandas, and holds the positions of only one block of rows at a time.
"""

from collections.abc import Iterator

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._store.catalog import Catalog


def by_position(catalog: Catalog, values: np.ndarray) -> np.ndarray:
    """Reorder values from rows to positions. They must cover a whole number of parts."""
    out = np.empty_like(values)
    for rows, positions in _position_blocks(catalog, len(values)):
        out[positions] = values[rows]
    return out


def by_row(catalog: Catalog, values: np.ndarray) -> np.ndarray:
    """Undo `by_position`."""
    out = np.empty_like(values)
    for rows, positions in _position_blocks(catalog, len(values)):
        out[rows] = values[positions]
    return out


def _position_blocks(catalog: Catalog, size: int) -> Iterator[tuple[slice, np.ndarray]]:
    with catalog.storage.fresh() as storage:
        for rows in row_blocks(size):
            yield rows, catalog.positions_in_order(storage, "all", np.arange(rows.start, rows.stop))
