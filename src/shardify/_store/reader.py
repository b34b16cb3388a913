"""Positions to checked bytes in memory. The reader knows nothing of classes or batches."""

from functools import partial
from typing import NoReturn

import numpy as np

from shardify._store import entries, manifest, scan
from shardify._store.catalog import Catalog
from shardify._store.checksum import ISAL_CRC
from shardify._store.decode import SLACK, Scanned
from shardify._store.members import Slots
from shardify._store.storage import Ranges, Storage
from shardify._store.tar import BLOCK

CHUNK_BYTES = 4 << 20
"""Read and checked in one go, while it is still in the processor's cache."""


class Reading:
    """The reading of some samples: looked up when built, then read in independent chunks.

    Args:
        positions: int64, ascending and distinct.
    """

    def __init__(self, catalog: Catalog, storage: Storage, positions: np.ndarray) -> None:
        shards = catalog.shards_at(positions)
        opens_shard = positions == catalog.shard_edges[shards]
        opens_run = opens_shard.copy()
        opens_run[0] = True
        opens_run[1:] |= np.diff(positions) != 1

        # A sample starts where the one before it ends, so a run needs one entry more.
        extra = opens_run & ~opens_shard
        own = np.arange(len(positions)) + extra.cumsum()
        numbers = np.empty(own[-1] + 1, np.int64)
        numbers[own[extra] - 1] = positions[extra] - 1
        numbers[own] = positions
        index = _read_index(catalog, storage, numbers)
        ends, crcs = index["end"][own], index["crc"]
        offsets = np.where(opens_shard, 0, index["end"][own - 1])
        sizes = ends - offsets
        self._blame = partial(_blame, catalog, positions)
        bad = (offsets < 0) | (ends > catalog.shard_sizes[shards]) | (ends < 0) | (sizes < BLOCK)
        # Samples that overlap could ask for a tar's worth of memory each.
        bad[1:] |= (offsets[1:] < ends[:-1]) & (shards[1:] == shards[:-1])
        if bad.any():
            self._blame(int(bad.argmax()))

        self.rows = index["row"][own]
        self._table = table = np.empty((len(positions), 6), np.int64)
        table[:, scan.START] = starts = sizes.cumsum() - sizes
        table[:, scan.SIZE] = sizes
        table[:, scan.ROW] = self.rows
        table[:, scan.CRC_BEFORE] = np.where(opens_shard, 0, crcs[own - 1])
        table[:, scan.CRC_AFTER] = crcs[own]
        table[:, scan.IS_PACKED] = catalog.shard_is_packed[shards]
        self.nbytes = int(starts[-1] + sizes[-1])

        opens_chunk = np.diff(starts // CHUNK_BYTES, prepend=-1) > 0
        firsts = np.flatnonzero(opens_run | opens_chunk)
        self.requests = len(firsts)
        lengths = np.diff(starts[firsts], append=self.nbytes)
        ranges = Ranges(catalog.shard_files, shards[firsts], offsets[firsts], lengths)
        self._fetch, self._insist = storage.fetch(ranges), storage.insist
        self._samples = [*np.flatnonzero(opens_chunk).tolist(), len(positions)]
        self._ranges = [*np.flatnonzero(opens_chunk[firsts]).tolist(), len(firsts)]
        self.chunks = len(self._samples) - 1

    def target(self, slots: Slots, buffer: np.ndarray | None = None) -> Scanned:
        """Somewhere for `read_chunk` to put the samples. A buffer has `nbytes + SLACK` bytes."""
        buffer = np.empty(self.nbytes + SLACK, np.uint8) if buffer is None else buffer
        return Scanned(buffer, len(self.rows), slots, self._blame)

    def read_chunk(self, chunk: int, into: Scanned) -> None:
        self._insist(partial(self._read_chunk, chunk, into))

    def _read_chunk(self, chunk: int, into: Scanned) -> None:
        first, last = self._samples[chunk : chunk + 2]
        table, slots = self._table[first:last], into.slots
        start, stop = self._ranges[chunk : chunk + 2]
        self._fetch(start, stop, into.buffer[table[0, scan.START] :])
        bad = scan.scan_samples(
            ISAL_CRC, into.buffer, table, slots.text, slots.edges, into.found[first:last]
        )
        if bad >= 0:
            self._blame(first + bad)

    def read(self, slots: Slots) -> Scanned:
        """All of it, on this thread."""
        scanned = self.target(slots)
        for chunk in range(self.chunks):
            self.read_chunk(chunk, scanned)
        return scanned


def read_totals(catalog: Catalog, storage: Storage, positions: np.ndarray) -> np.ndarray:
    parts = catalog.entries_at(storage, manifest.TOTALS, entries.TOTALS, positions)
    return np.concatenate([found["total"] for _, found in parts])


def _read_index(catalog: Catalog, storage: Storage, numbers: np.ndarray) -> np.ndarray:
    parts = []
    for part, found in catalog.entries_at(storage, manifest.INDEX, entries.INDEX, numbers):
        first, last = catalog.part_edges[part : part + 2]
        if found["row"].min() < first or found["row"].max() >= last:
            path = catalog.manifest.parts[part].files[manifest.INDEX].url
            raise storage.damaged(path, "names a row outside its part")
        parts.append(found)
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _blame(catalog: Catalog, positions: np.ndarray, sample: int) -> NoReturn:
    shard = int(catalog.shards_at(positions[sample : sample + 1])[0])
    number = positions[sample] - catalog.shard_edges[shard]
    raise catalog.storage.damaged(
        catalog.shard_files[shard].path,
        f"is altered: its sample number {number:,} is not what the index describes",
    )
