"""What the passes do differently for a shard set that is an input.

It is read in its stored order, so a task's range counts positions, and the task's rows are
scattered over all of the shard set's sources. The job names the first of them.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardify._core.errors import DamageError
from shardify._resolve.outcome import GENE
from shardify._schema.fields import MATRIX
from shardify._schema.genes import true_genes
from shardify._sources.base import Block
from shardify._sources.stored.base import StoredInput
from shardify._sources.stored.shards import ShardsInput
from shardify._store.storage import REMEDY
from shardify._write.job import HINTS, Job, edges_of


def position_ranges(source: ShardsInput, goal: int) -> list[tuple[int, int]]:
    """Cut a shard set into tasks of about `goal` bytes. Only its first source has tasks."""
    if source.number:
        return []
    samples = int(source.origin.edges[-1])
    pieces = max(min(round(samples * source.origin.sample_bytes / goal), samples), 1)
    return list(pairwise(samples * piece // pieces for piece in range(pieces + 1)))


def read_positions(
    job: Job, number: int, source: ShardsInput, start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray, Block]]:
    """Yield the blocks of the samples that may be kept, each after its input rows and hints."""
    first = int(edges_of(job.sizes)[number])
    hints, memory = job.map_array(HINTS), job.workspace(number).memory
    blocks = source.origin.read_stored(start, stop, lambda rows: hints[first + rows] >= 0, memory)
    for rows, block in blocks:
        yield first + rows, hints[first + rows], block


def restore_measures(
    job: Job, number: int, source: StoredInput, start: int, info: np.ndarray
) -> None:
    """Give stored cells the totals of their first conversion, which saw all of their genes.

    `info` is that of the source's rows from `start` on.
    """
    first = int(edges_of(job.sizes)[number]) + start
    if (info["size"][job.load_array(HINTS, slice(first, first + len(info))) >= 0] == 0).any():
        raise DamageError(f"The index of {source.origin.name} leaves out a row. {REMEDY}")
    if not _keeps_totals(job, number, source):
        return
    rows, done = slice(source.rows.start + start, source.rows.start + start + len(info)), 0
    for block in source.origin.obs_blocks(rows, ("_total_counts", "_n_genes")):
        # An early release gave 0 to the cells of an input without genes. Those are measured.
        known = np.flatnonzero(block["_n_genes"].to_numpy() > 0)
        info["total"][done + known] = block["_total_counts"].to_numpy()[known]
        info["genes"][done + known] = block["_n_genes"].to_numpy()[known]
        done += len(block)


def _keeps_totals(job: Job, number: int, source: StoredInput) -> bool:
    """False if only features that are no genes are kept, for these then make up the totals."""
    var = source.origin.schema.var
    if var is None or not source.origin.has_totals:
        return False
    _, flags = job.load_array(f"map-{job.maps[number][MATRIX]}")
    is_gene = true_genes(var)
    return not is_gene.any() or bool((flags[is_gene] & GENE).any())
