"""Gene statistics from passes over the training split, or over chosen cells."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, note, warn
from shardify._schema.encoders import Encoder
from shardify._schema.schema import Schema
from shardify._stats.statistics import CellBlock, gene_statistics
from shardify._stats.variable_genes import has_ranks
from shardify._store.catalog import Catalog
from shardify._store.reader import read_totals
from shardify._store.sweep import block_samples, read_block, stored_blocks
from shardify._store.tables import read_obs

_ROWS_AT_ONCE = 1 << 20


def serves(statistics: pd.DataFrame | None, batch: str | None) -> bool:
    """Whether these statistics need not be computed again for `batch`."""
    return statistics is not None and (batch is None or has_ranks(statistics, batch))


def with_statistics(catalog: Catalog, schema: Schema, batch: str | None) -> Schema:
    """The schema itself if its statistics serve for `batch`, or else one with new statistics."""
    if serves(schema.statistics, batch):
        return schema
    return replace(schema, statistics=compute_statistics(catalog, schema, batch))


def compute_statistics(
    catalog: Catalog, schema: Schema, batch: str | None, mask: np.ndarray | None = None
) -> pd.DataFrame:
    """Over the rows in `mask`, or by default over the training split."""
    if schema.var is None:
        raise InputError(f"{catalog.storage.url()} does not hold cells, so it has no genes.")
    codes, n_batches = None, 0
    if batch is not None:
        obs = read_obs(catalog, list(dict.fromkeys([batch, "_split"])))
        encoder = schema.encoders.get(batch) or Encoder.of(obs[batch])
        codes, n_batches = encoder.encode(obs[batch]), len(encoder)
        used = codes[(obs["_split"] == "train").to_numpy() if mask is None else mask]
        if unknown := np.count_nonzero(used < 0):
            warn(
                f"{unknown:,} of {len(used):,} cells have no known {batch!r}, so they are in no "
                "batch and have no say in which genes are variable within batches."
            )
    chosen = None if mask is None else _positions(catalog, mask)

    def blocks() -> Iterator[np.ndarray]:
        if chosen is None:
            return stored_blocks(catalog, catalog.runs_of("train"))
        step = block_samples(catalog)
        return (chosen[first : first + step] for first in range(0, len(chosen), step))

    def scan() -> Iterator[CellBlock]:
        with closing(catalog.storage.fresh()) as storage:
            for positions in blocks():
                scanned, picks, rows = read_block(catalog, storage, positions)
                matrix = scanned.sparse(catalog.manifest.fields[0], picks, catalog.width)
                yield CellBlock(
                    matrix._replace(indptr=matrix.indptr.astype(np.int64)),
                    read_totals(catalog, storage, positions),
                    catalog.panels_of(rows),
                    None if codes is None else codes[rows],
                )

    if chosen is None:
        note("Computing gene statistics from the training split. `shardify stats` stores them.")
    else:
        note(f"Computing gene statistics from the {len(chosen):,} cells that where= chooses.")
    return gene_statistics(scan, schema.var, catalog.panels, batch=batch, n_batches=n_batches)


def _positions(catalog: Catalog, mask: np.ndarray) -> np.ndarray:
    """Where the rows in `mask` are stored, ascending."""
    if not mask.any():
        raise InputError("No cell satisfies the where= of the gene statistics. Loosen it.")
    with closing(catalog.storage.fresh()) as storage:
        found = [
            catalog.positions_in_order(
                storage, "all", first + np.flatnonzero(mask[first : first + _ROWS_AT_ONCE])
            )
            for first in range(0, len(mask), _ROWS_AT_ONCE)
        ]
    return np.sort(np.concatenate(found))
