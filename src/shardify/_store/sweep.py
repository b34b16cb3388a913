"""Reading many samples in order, a bounded block at a time."""

from collections.abc import Iterator

import numpy as np

from shardify._store.catalog import Catalog, Runs
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.reader import Reading
from shardify._store.storage import Storage

_BLOCK_BYTES = 64 << 20


def block_samples(catalog: Catalog) -> int:
    return min(max(_BLOCK_BYTES // catalog.sample_bytes, 1), 1 << 15)


def stored_blocks(catalog: Catalog, runs: Runs) -> Iterator[np.ndarray]:
    """The positions of some runs."""
    ends, step = runs.counts.cumsum(), block_samples(catalog)
    for first in range(0, int(runs.counts.sum()), step):
        ranks = np.arange(first, min(first + step, ends[-1]))
        run = ends.searchsorted(ranks, "right")
        yield ranks - (ends - runs.counts)[run] + runs.starts[run]


def read_block(
    catalog: Catalog, storage: Storage, positions: np.ndarray
) -> tuple[SampleBuffer, np.ndarray, np.ndarray]:
    """Samples at positions in any order: the bytes, each sample's pick in them, and its row."""
    distinct, picks = np.unique(positions, return_inverse=True)
    reading = Reading(catalog, storage, distinct)
    return reading.read(MemberSlots(catalog.manifest.fields)), picks, reading.rows[picks]
