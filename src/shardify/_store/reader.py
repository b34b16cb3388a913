"""Positions to checked bytes in memory. The reader knows nothing of classes or batches."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from shardify._native.crc import ISAL_CRC
from shardify._native.intrinsics import LINE
from shardify._store import entries, manifest
from shardify._store.catalog import Catalog
from shardify._store.codec import scan
from shardify._store.codec.decode import SLACK, Allocator, SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.tar import BLOCK
from shardify._store.intake import PIECE_BYTES, take_in
from shardify._store.storage import PREAD, Ranges, Storage

CHUNK_BYTES = 8 << 20
"""What one thread reads in one go."""

_NO_FILES = np.empty(0, np.int64)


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
        self._table = table = np.empty((len(positions), 4), np.int64)
        starts = sizes.cumsum() - sizes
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
        self._storage, self._fetch = storage, storage.fetch(ranges)
        self._each = Ranges(catalog.shard_files, shards, offsets, sizes)
        self._samples = [*np.flatnonzero(opens_chunk).tolist(), len(positions)]
        self._ranges = [*np.flatnonzero(opens_chunk[firsts]).tolist(), len(firsts)]

    def start(
        self, slots: MemberSlots, empty: Allocator = np.empty
    ) -> tuple[SampleBuffer, list[Callable[[], None]]]:
        """The samples, which are there once all the calls beside them have returned.

        Their buffer is filled from its start, and the pages that are left over are never touched.
        """
        room = self.nbytes + LINE * max(len(slots), 1) * len(self.rows)
        buffer = empty((LINE + room + SLACK,), np.uint8)
        scanned = SampleBuffer(buffer, len(self.rows), slots, self._blame)
        large = (self._each.sizes + (LINE - 1) & -LINE) * (self._each.sizes > PIECE_BYTES)
        ends = large.cumsum() + -buffer.ctypes.data % LINE
        read = partial(self._read_chunk, scanned, ends - large, ends[-1:].copy())
        return scanned, [partial(read, chunk) for chunk in range(len(self._samples) - 1)]

    def _read_chunk(
        self, into: SampleBuffer, places: np.ndarray, used: np.ndarray, chunk: int
    ) -> None:
        first, last = self._samples[chunk : chunk + 2]
        done, (_, _, offsets, sizes) = first, self._each

        def take(stop: int, fds: np.ndarray, raw: np.ndarray) -> None:
            nonlocal done
            own, slots = slice(done, stop), into.slots
            source = fds, offsets[own], sizes[own], places[own], raw
            wanted = self._table[own], slots.text, slots.edges, into.found[own]
            kept, bad = take_in((PREAD, ISAL_CRC), *source, *wanted, into.buffer, used)
            done += kept
            if bad >= 0:
                self._blame(own.start + bad)

        def from_files(_: Ranges, part: slice, fds: np.ndarray) -> None:
            if part.start == done:
                take(part.stop, fds, np.empty(PIECE_BYTES + LINE, np.uint8))

        def fetched() -> None:
            raw = np.empty(sizes[first:last].sum() + LINE, np.uint8)
            self._fetch(self._ranges[chunk], self._ranges[chunk + 1], raw)
            take(last, _NO_FILES, raw[sizes[first:done].sum() :])

        if PREAD:
            self._storage.over_files(self._each, first, last, from_files)
        # For a URL, and after a read that failed: fetching tries again, and knows the cause.
        if done < last:
            self._storage.insist(fetched)

    def read(self, slots: MemberSlots) -> SampleBuffer:
        """All of it, on this thread."""
        scanned, reads = self.start(slots)
        for read in reads:
            read()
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
