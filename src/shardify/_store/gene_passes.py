"""Gene statistics from passes over the training split."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardify._schema.encoders import Encoder
from shardify._schema.errors import InputError, note
from shardify._schema.schema import Schema
from shardify._schema.statistics import Cells, gene_statistics
from shardify._schema.variable_genes import has_ranks
from shardify._store.catalog import Catalog
from shardify._store.reader import read_totals
from shardify._store.sweep import read_block, stored_blocks
from shardify._store.tables import read_obs


def with_statistics(catalog: Catalog, schema: Schema, batch: str | None) -> Schema:
    """The schema itself if its statistics serve for `batch`, or else one with new statistics."""
    if schema.statistics is not None and (batch is None or has_ranks(schema.statistics, batch)):
        return schema
    if schema.var is None:
        raise InputError(f"{catalog.storage.url()} does not hold cells, so it has no genes.")
    codes, n_batches = None, 0
    if batch is not None:
        column = read_obs(catalog, [batch])[batch]
        encoder = schema.encoders.get(batch) or Encoder.of(column)
        codes, n_batches = encoder.encode(column), len(encoder)

    def scan() -> Iterator[Cells]:
        storage = catalog.storage.fresh()
        try:
            for positions in stored_blocks(catalog, catalog.runs_of("train")):
                scanned, picks, rows = read_block(catalog, storage, positions)
                matrix = scanned.sparse(catalog.manifest.fields[0], picks, catalog.width)
                yield Cells(
                    matrix._replace(indptr=matrix.indptr.astype(np.int64)),
                    read_totals(catalog, storage, positions),
                    catalog.panels_of(rows),
                    None if codes is None else codes[rows],
                )
        finally:
            storage.close()

    note("Computing gene statistics from the training split. `shardify stats` stores them.")
    statistics = gene_statistics(scan, schema.var, catalog.panels, batch=batch, n_batches=n_batches)
    return replace(schema, statistics=statistics)
