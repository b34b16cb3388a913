"""Step 3 of the shuffled order: which column of the grid each batch takes.

A class has consecutive slots of the grid, and slot `i` lies in column `i % columns`. So columns
that are far apart hold different small classes, and columns that are side by side hold the same.
The default order visits distant columns, which mixes best. With `block_size` it visits a *band* of
adjacent columns at a time, which gives a window several samples of each class that it holds.

Saved states depend on every detail.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from shardify._sampling.arithmetic import floor_sums


class Span(NamedTuple):
    """The batches `first` to `stop - 1`, which steps 4 and 5 make together. `number` is unique."""

    number: int
    first: int
    stop: int


class ColumnOrder(ABC):
    """Visits each column once in an epoch."""

    @abstractmethod
    def span_of(self, batch: int) -> Span: ...

    @abstractmethod
    def columns_of(self, batches: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def slots_before(self, batch: int, edges: np.ndarray) -> np.ndarray:
        """Count each class's slots in the columns of all batches before the first of a span.

        Class `c` has the slots from `edges[c]` to `edges[c + 1] - 1`. The time taken must not grow
        in proportion to the number of batches.
        """


def _golden_stride(count: int) -> int:
    """Return a stride of about 0.618 of `count`, the golden ratio, that visits each place once.

    No other stride spreads any range of places more evenly over the visits.
    """
    stride = round(count * 0.6180339887498949)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


class StridedColumns(ColumnOrder):
    """Batch `t` takes the column `(first - t * stride) % columns`."""

    def __init__(self, columns: int, first: int, span: int) -> None:
        self._columns, self._first, self._span = columns, first, span
        self._stride = _golden_stride(columns)

    def span_of(self, batch: int) -> Span:
        number = batch // self._span
        return Span(number, number * self._span, min((number + 1) * self._span, self._columns))

    def columns_of(self, batches: np.ndarray) -> np.ndarray:
        return (self._first - self._stride * batches) % self._columns

    def slots_before(self, batch: int, edges: np.ndarray) -> np.ndarray:
        starts = edges + (self._columns - 1 - self._first)
        return np.diff(floor_sums(batch, self._stride, starts, self._columns))


class BandedColumns(ColumnOrder):
    """Consecutive batches take bands of adjacent columns, and no band or span crosses two ranks.

    Each rank has `steps` batches: some whole bands of `width`, and then a last band that takes up
    the rest. Counted from the column `first`, the grid holds, in this order:

    1. all ranks' whole bands, which are visited with the golden stride;
    2. each rank's last band, and then the batches that go into the closing steps, which are
       visited from left to right.
    """

    def __init__(
        self, columns: int, first: int, window: int, width: int, ranks: int, steps: int
    ) -> None:
        self._columns, self._first, self._ranks, self._steps = columns, first, ranks, steps
        self._width = min(width, window)
        self._span = window if steps <= window else window - window % self._width
        self._bands_a_rank = max(steps // self._width - 1, 0)
        self._bands = ranks * self._bands_a_rank
        self._stride = _golden_stride(self._bands)

    def span_of(self, batch: int) -> Span:
        rank = int(self._rank_of(np.array(batch)))
        start = rank * self._steps
        end = start + self._steps if rank < self._ranks else self._columns
        first = batch - (batch - start) % self._span
        return Span(first, first, min(first + self._span, end))

    def columns_of(self, batches: np.ndarray) -> np.ndarray:
        bands, is_in_band = self._bands_before(batches)
        past = batches - bands * self._width
        steps = batches - self._rank_of(batches) * self._steps
        banded = bands * self._stride % max(self._bands, 1) * self._width + steps % self._width
        places = np.where(is_in_band, banded, self._bands * self._width + past)
        return (self._first + places) % self._columns

    def slots_before(self, batch: int, edges: np.ndarray) -> np.ndarray:
        # Count the visited slots below each edge: `batch` in each whole row of the grid, and in
        # the edge's own row those whose columns lie before its `place`.
        rows, places = np.divmod(edges - self._first, self._columns)
        visited, banded = int(self._bands_before(np.array(batch))[0]), self._bands * self._width
        below = rows * batch + np.clip(places - banded, 0, batch - visited * self._width)
        if visited:
            # An edge cuts its band, if that was visited, after `inside` columns.
            bands, inside = np.divmod(np.minimum(places, banded), self._width)
            without, including = (self._visited_below(bands + i, visited) for i in range(2))
            below += without * self._width + (including - without) * inside
        return np.diff(below)

    def _rank_of(self, batches: np.ndarray) -> np.ndarray:
        """Return each batch's rank, or the number of ranks if it goes into the closing steps."""
        is_full = batches < self._ranks * self._steps
        return np.where(is_full, batches // max(self._steps, 1), self._ranks)

    def _bands_before(self, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many whole bands end before each batch, and whether it is in one itself."""
        ranks = self._rank_of(batches)
        own = np.minimum((batches - ranks * self._steps) // self._width, self._bands_a_rank)
        bands = np.minimum(ranks * self._bands_a_rank + own, self._bands)
        return bands, (own < self._bands_a_rank) & (ranks < self._ranks)

    def _visited_below(self, bands: np.ndarray, visited: int) -> np.ndarray:
        """Return how many of the first `visited` visits are to a band below each of `bands`."""
        starts = np.append(self._bands, self._bands - np.minimum(bands, self._bands))
        sums = floor_sums(visited, self._stride, starts, self._bands)
        return sums[0] - sums[1:]


def band_width(block: int, slots: int, classes: int) -> int:
    """Return the width at which `slots` of so many classes come in reads of about `block` slots.

    A class takes a read for each of its bands. It takes about two more, since it begins inside a
    band and its stream wraps round. So small classes need bands that are wider than `block`.
    """
    if block == 1:
        return 1
    spare = slots - 2 * classes * block
    return block * slots // spare if spare > 0 else max(slots, 1)
