"""Gene statistics of stored cells: the training split, or the cells that a mask chooses.

This module reads the cells, once for each pass that `_stats` needs. The arithmetic is there.
`batch` is the obs column within whose values variable genes are ranked, as in scanpy.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, note, warn
from shardify._core.units import by_number, counted
from shardify._schema.encoders import Encoder
from shardify._schema.schema import Schema
from shardify._stats.statistics import CellBlock, gene_statistics
from shardify._stats.variable_genes import has_ranks
from shardify._store.catalog import Catalog
from shardify._store.reader import block_samples, read_block, read_totals, stored_blocks
from shardify._store.tables import read_obs

_ROWS_AT_ONCE = 1 << 20


def statistics_suffice(statistics: pd.DataFrame | None, batch: str | None) -> bool:
    """Whether there are statistics, and they rank the genes within `batch` if one is given."""
    return statistics is not None and (batch is None or has_ranks(statistics, batch))


def with_statistics(catalog: Catalog, schema: Schema, batch: str | None) -> Schema:
    """Return the schema if its statistics suffice, or else a copy with new statistics."""
    if statistics_suffice(schema.statistics, batch):
        return schema
    return replace(schema, statistics=compute_statistics(catalog, schema, batch))


def compute_statistics(
    catalog: Catalog, schema: Schema, batch: str | None, mask: np.ndarray | None = None
) -> pd.DataFrame:
    """Compute the statistics of the rows in `mask`, or by default of the training split."""
    if schema.var is None:
        raise InputError(f"{catalog.storage.url()} does not hold cells, so it has no genes.")
    codes, n_batches = None, 0
    if batch is not None:
        obs = read_obs(catalog, list(dict.fromkeys([batch, "_split"])))
        encoder = schema.encoders.get(batch) or Encoder.of(obs[batch])
        codes, n_batches = encoder.encode(obs[batch]), len(encoder)
        used = codes[(obs["_split"] == "train").to_numpy() if mask is None else mask]
        if unknown := int(np.count_nonzero(used < 0)):
            warn(
                f"{unknown:,} of {counted(len(used), 'cell')} {by_number(unknown, 'has', 'have')} "
                f"no known {batch!r}. Such cells are in no batch, so they are left out when "
                "variable genes are ranked within batches."
            )
    chosen = None if mask is None else _positions(catalog, mask)

    def blocks() -> Iterator[np.ndarray]:
        if chosen is None:
            return stored_blocks(catalog, catalog.runs_of("train"))
        step = block_samples(catalog)
        return (chosen[first : first + step] for first in range(0, len(chosen), step))

    def scan() -> Iterator[CellBlock]:
        with catalog.storage.fresh() as storage:
            for positions in blocks():
                samples, picks, rows = read_block(catalog, storage, positions)
                matrix = samples.sparse(catalog.manifest.fields[0], picks, catalog.width)
                yield CellBlock(
                    matrix._replace(indptr=matrix.indptr.astype(np.int64)),
                    read_totals(catalog, storage, positions),
                    catalog.panels_of(rows),
                    None if codes is None else codes[rows],
                )

    if chosen is None:
        note("Computing gene statistics from the training split. `shardify stats` stores them.")
    else:
        cells = counted(len(chosen), "cell")
        note(f"Computing gene statistics from the {cells} that where= chooses.")
    return gene_statistics(scan, schema.var, catalog.panels, batch=batch, n_batches=n_batches)


def _positions(catalog: Catalog, mask: np.ndarray) -> np.ndarray:
    """Return the positions of the rows in `mask`, ascending."""
    if not mask.any():
        raise InputError("No cell satisfies the where= of the gene statistics. Loosen it.")
    with catalog.storage.fresh() as storage:
        found = [
            catalog.positions_in_order(
                storage, "all", first + np.flatnonzero(mask[first : first + _ROWS_AT_ONCE])
            )
            for first in range(0, len(mask), _ROWS_AT_ONCE)
        ]
    return np.sort(np.concatenate(found))
