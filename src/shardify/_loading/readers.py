"""Readers, from which the read stage gets the samples of each window.

A reader is asked for *sample numbers*, which are what the plan draws. For shards, `Selection` says
what they mean. The reader for unconverted inputs is in `_read_inputs.py`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardify._loading.buffers import BufferPool
from shardify._loading.selection import Selection
from shardify._schema.fields import Field
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.locations import distinct_positions
from shardify._store.reader import SampleRead, read_totals

StartedRead = tuple[SampleBuffer, Sequence[Callable[[], None]]]
"""A buffer, and the calls that fill it. They may run on several threads at once."""

_LOOK_UP_BYTES = 256
"""About what a request holds for each sample, beside its fields."""


@dataclass
class Reads:
    """What a loader has read from the tars so far, in this process."""

    requests: int = 0
    bytes: int = 0
    samples: int = 0


@dataclass(frozen=True)
class WindowRequest:
    """A window's samples, looked up but perhaps not yet read. The arrays have an item per draw.

    Attributes:
        picks: The index of the draw's sample in the buffer, which holds each sample only once.
        totals: The cell's total count, if the collator needs it.
        panels_of: Returns the gene panel of each of the given rows.
        start: Allocates the buffer, and returns it with the calls that fill it.
    """

    picks: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    totals: np.ndarray | None
    panels_of: Callable[[np.ndarray], np.ndarray]
    start: Callable[[], StartedRead]


def already_read(buffer: SampleBuffer) -> StartedRead:
    """The `WindowRequest.start` of samples that are already in a buffer."""
    return buffer, ()


class Reader(ABC):
    """Looks up and reads samples of about `sample_bytes` each. It is pickled for workers."""

    def __init__(self, sample_bytes: int) -> None:
        self.sample_bytes, self.reads = sample_bytes, Reads()

    def open(self) -> "Reader":
        """Return a reader for one iteration, with files of its own, to be closed afterwards."""
        return self

    def open_for_rows(self) -> "Reader":
        """Like `open`, for a reader that will be asked for a few scattered rows at a time."""
        return self.open()

    def close(self) -> None:
        """Close files and interrupt reads. Any thread may call this, any number of times."""
        return

    @abstractmethod
    def request(self, numbers: np.ndarray) -> WindowRequest:
        """Look up the samples with these numbers, which may repeat."""


class ShardReader(Reader):
    """Reads the given fields from the tars of a shard set."""

    def __init__(
        self, catalog: Catalog, selection: Selection, fields: Sequence[Field], needs_totals: bool
    ) -> None:
        super().__init__(catalog.sample_bytes)
        self._catalog, self._storage = catalog, catalog.storage
        self._selection, self._slots = selection, MemberSlots(fields)
        self._needs_totals = needs_totals
        # A third buffer is needed now and then. Freeing it in between would fragment the heap.
        self._pool = BufferPool(max_idle=1024, allow_oversize=True)

    def open(self) -> "ShardReader":
        opened = copy.copy(self)
        opened._storage = self._storage.fresh()
        return opened

    def bytes_held(self, samples: int) -> int:
        """Return about the most memory that one request for so many samples takes."""
        catalog, fixed = self._catalog, self._slots.fixed_bytes
        stored = int(catalog.shard_sizes.sum()) * samples // len(catalog)
        # From a URL, whole samples wait in memory until their fields are copied out.
        if fixed and catalog.is_local():
            return min(stored, (fixed + _LOOK_UP_BYTES) * samples)
        return stored

    def open_for_rows(self) -> "ShardReader":
        opened = self.open()
        opened._catalog = self._catalog.keeping_entries()
        return opened

    def close(self) -> None:
        self._storage.close()

    def request(self, numbers: np.ndarray) -> WindowRequest:
        catalog, storage = self._catalog, self._storage
        positions = self._selection.positions(catalog, storage, numbers)
        distinct, picks = distinct_positions(positions)
        reading = SampleRead(catalog, storage, distinct)
        self.reads.requests += reading.requests
        self.reads.bytes += reading.nbytes
        self.reads.samples += len(distinct)
        rows, labels = reading.rows[picks], catalog.labels_at(distinct)[picks]
        totals = read_totals(catalog, storage, distinct)[picks] if self._needs_totals else None
        start = partial(reading.start, self._slots, self._pool.empty)
        return WindowRequest(picks, rows, labels, totals, catalog.panels_of, start)


class InMemoryReader(Reader):
    """For `in_memory=True`: reads the samples with these ascending numbers once, and keeps them."""

    def __init__(self, reader: Reader, numbers: np.ndarray) -> None:
        self.sample_bytes, self.reads = reader.sample_bytes, reader.reads
        self._reader, self._numbers = reader, numbers
        with closing(reader.open()) as opened:
            request = opened.request(numbers)
            buffer, reads = request.start()
            for read in reads:
                read()
        self._kept = replace(request, start=partial(already_read, buffer))

    def open(self) -> "InMemoryReader":
        opened = copy.copy(self)
        opened._reader = self._reader.open()
        return opened

    def close(self) -> None:
        self._reader.close()

    def request(self, numbers: np.ndarray) -> WindowRequest:
        kept, at = self._kept, self._numbers.searchsorted(numbers)
        # An epoch resumed from before an append may draw samples that today's subset leaves out.
        if (self._numbers.take(at, mode="clip") != numbers).any():
            return self._reader.request(numbers)
        totals = None if kept.totals is None else kept.totals[at]
        return WindowRequest(
            kept.picks[at], kept.rows[at], kept.labels[at], totals, kept.panels_of, kept.start
        )
