"""Where a loader's samples come from: what the plan's numbers mean, and how they are read."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardify._loading.buffers import Pool
from shardify._loading.selection import Selection
from shardify._schema.fields import Field
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.reader import Reading, read_totals


@dataclass
class Reads:
    """What a loader has asked of the tars so far, in this process."""

    requests: int = 0
    bytes: int = 0
    samples: int = 0


@dataclass(frozen=True)
class Request:
    """A window's samples, looked up and on their way. The arrays have a place for each draw.

    Attributes:
        picks: The draw's sample in what `start` gives.
        start: Gives the samples, which are there once all the calls beside them have returned.
    """

    picks: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    totals: np.ndarray | None
    start: Callable[[], tuple[SampleBuffer, Sequence[Callable[[], None]]]]


def at_hand(scanned: SampleBuffer) -> tuple[SampleBuffer, Sequence[Callable[[], None]]]:
    """`Request.start` for samples that need no reading."""
    return scanned, ()


class Feed(ABC):
    """Samples by the plan's numbers. It can be pickled."""

    def open(self) -> "Feed":
        """A feed for one iteration, to be closed after it."""
        return self

    def close(self) -> None:
        """May be called from another thread, and more than once."""
        return

    @abstractmethod
    def request(self, numbers: np.ndarray) -> Request: ...

    @abstractmethod
    def panels_of(self, rows: np.ndarray) -> np.ndarray: ...


class ShardFeed(Feed):
    def __init__(
        self, catalog: Catalog, selection: Selection, fields: Sequence[Field], totals: bool
    ) -> None:
        self.reads = Reads()
        self._catalog = catalog
        self._storage = catalog.storage
        self._selection = selection
        self._slots = MemberSlots(fields)
        self._totals = totals
        # A third buffer is needed now and then. Freeing it in between would fragment the heap.
        self._pool = Pool(most=1024, snug=False)

    def open(self) -> "ShardFeed":
        opened = copy.copy(self)
        opened._storage = self._storage.fresh()
        return opened

    def close(self) -> None:
        self._storage.close()

    def panels_of(self, rows: np.ndarray) -> np.ndarray:
        return self._catalog.panels_of(rows)

    def request(self, numbers: np.ndarray) -> Request:
        catalog, storage = self._catalog, self._storage
        positions = self._selection.positions(catalog, storage, numbers)
        distinct, picks = np.unique(positions, return_inverse=True)
        reading = Reading(catalog, storage, distinct)
        self.reads.requests += reading.requests
        self.reads.bytes += reading.nbytes
        self.reads.samples += len(distinct)
        start = partial(reading.start, self._slots, self._pool.empty)
        totals = read_totals(catalog, storage, distinct)[picks] if self._totals else None
        return Request(
            picks, reading.rows[picks], catalog.labels_at(distinct)[picks], totals, start
        )


class HeldFeed(Feed):
    """Some of another feed's samples, read once and kept. `numbers` ascend."""

    def __init__(self, feed: Feed, numbers: np.ndarray) -> None:
        self._feed, self._numbers = feed, numbers
        opened = feed.open()
        try:
            request = opened.request(numbers)
            scanned, reads = request.start()
            for read in reads:
                read()
        finally:
            opened.close()
        self._all = replace(request, start=partial(at_hand, scanned))

    def open(self) -> "HeldFeed":
        opened = copy.copy(self)
        opened._feed = self._feed.open()
        return opened

    def close(self) -> None:
        self._feed.close()

    def panels_of(self, rows: np.ndarray) -> np.ndarray:
        return self._feed.panels_of(rows)

    def request(self, numbers: np.ndarray) -> Request:
        held, own = self._all, self._numbers.searchsorted(numbers)
        # An epoch from before an append may draw samples that today's subset leaves out.
        if (self._numbers.take(own, mode="clip") != numbers).any():
            return self._feed.request(numbers)
        totals = None if held.totals is None else held.totals[own]
        return Request(held.picks[own], held.rows[own], held.labels[own], totals, held.start)
