"""Gene statistics of stored cells: the training split, or the cells that a mask chooses.

This module reads the cells, once for each pass that `_stats` needs. The arithmetic is there.
`batch` is the obs column within whose values variable genes are ranked, as in scanpy.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.blocks import rows_where
from shardify._core.errors import InputError, note, warn
from shardify._core.units import by_number, counted
from shardify._schema.schema import Schema
from shardify._stats.statistics import CellBlock, gene_statistics
from shardify._stats.variable_genes import has_ranks
from shardify._store.catalog import Catalog
from shardify._store.obs import codes as obs_codes
from shardify._store.obs.positions import by_position
from shardify._store.obs.table import StoredObs
from shardify._store.reader import block_samples, read_block, read_totals, stored_blocks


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
        codes, n_batches = _batch_codes(catalog, schema, batch, mask)
    if mask is not None and not mask.any():
        raise InputError("No cell satisfies the where= of the gene statistics. Loosen it.")
    chosen = None if mask is None else by_position(catalog, mask)

    def blocks() -> Iterator[np.ndarray]:
        if chosen is None:
            return stored_blocks(catalog, catalog.runs_of("train"))
        return _chosen_blocks(chosen, block_samples(catalog))

    def scan() -> Iterator[CellBlock]:
        with catalog.storage.fresh() as storage:
            for positions in blocks():
                samples, picks, rows = read_block(catalog, storage, positions)
                matrix = samples.sparse(catalog.manifest.fields[0], picks, catalog.width)
                yield CellBlock(
                    matrix._replace(indptr=matrix.indptr.astype(np.int64)),
                    read_totals(catalog, storage, positions),
                    catalog.panels_of(rows),
                    None if codes is None else codes[rows].astype(np.int64),
                )

    if chosen is None:
        note("Computing gene statistics from the training split. `shardify stats` stores them.")
    else:
        cells = counted(int(np.count_nonzero(chosen)), "cell")
        note(f"Computing gene statistics from the {cells} that where= chooses.")
    return gene_statistics(scan, schema.var, catalog.panels, batch=batch, n_batches=n_batches)


def _batch_codes(
    catalog: Catalog, schema: Schema, batch: str, mask: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """Return each row's code in the column `batch`, and the number of codes."""
    obs = StoredObs(catalog)
    if batch in schema.encoders:
        codes = obs_codes.batch_values(obs, batch, schema.encoders)
        count = len(schema.encoders[batch])
    else:
        names, codes = obs_codes.codes(obs, batch)
        count = len(names)
    used = obs.mask("_split == 'train'") if mask is None else mask
    if unknown := int(np.count_nonzero(used & (codes < 0))):
        cells = counted(int(np.count_nonzero(used)), "cell")
        warn(
            f"{unknown:,} of {cells} {by_number(unknown, 'has', 'have')} no known {batch!r}. Such "
            "cells are in no batch, so they are left out when variable genes are ranked within "
            "batches."
        )
    return codes, count


def _chosen_blocks(chosen: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield the positions at which `chosen` is true, `size` at a time."""
    waiting = np.empty(0, np.int64)
    for positions in rows_where(chosen):
        waiting = np.append(waiting, positions)
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[size:]
    if len(waiting):
        yield waiting
