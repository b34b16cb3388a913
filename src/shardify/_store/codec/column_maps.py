"""Moving decoded sparse rows from their own shard set's columns to those of a mix.

A mix puts the genes that a set adds after all earlier ones. So even if the sets list their genes in
one order, a mapped row is out of order. But the new columns then fall into a few *bands*, about one
for each set, and a row's entries in one band are still sorted. For the map [0, 5, 1, 4, 3], the
bands start at 0, 4 and 5, and a row with all five genes becomes [0, 1, 3], then [4], then [5].

So a row is sorted by filtering out one band after another. The first band, its *head*, has most of
the entries, and the others are filtered from a copy of the rest, its *tail*. If there are many
bands, as when the sets order their genes differently, the tail is sorted instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardify._native.addresses import address_of, load_i64, store_64
from shardify._native.kernels import i64, inner_kernel, u64
from shardify._native.row_filter import STEP, sift
from shardify._native.row_order import SortScratch, sort_distinct, sort_row, sort_scratch

_MOVES, _DROPS, _REORDERS, _SUMS = 1, 2, 4, 8
"""Flags for what a map does to a row. A row pays only for what its own map does."""

_MOST_BANDS = 8
"""Sorting a tail is faster than filtering more bands than this from it."""

_ABOVE = i64(2**31 - 1)
"""Above every column."""


class ColumnMaps(NamedTuple):
    """The maps of several shard sets.

    Attributes:
        targets: int32, maps by stored columns: each column's new number, or -1 to drop it.
        widths: For each map, its own number of stored columns.
        flags: For each map, what it does.
        band_counts: For each map, the number of bands in a row's tail.
        band_edges: For each map, the first new column of each of these, for up to `_MOST_BANDS`.
            The rest of its row is `_ABOVE`.
    """

    targets: np.ndarray
    widths: np.ndarray
    flags: np.ndarray
    band_counts: np.ndarray
    band_edges: np.ndarray

    @classmethod
    def of(cls, maps: Sequence[np.ndarray]) -> "ColumnMaps":
        targets = np.full((len(maps), max(map(len, maps))), -1, np.int32)
        flags, band_counts = np.zeros((2, len(maps)), np.int64)
        band_edges = np.full((len(maps), _MOST_BANDS + 1), _ABOVE, np.int64)
        for number, own in enumerate(maps):
            targets[number, : len(own)], kept = own, own[own >= 0]
            order = np.argsort(kept, kind="stable")
            edges = kept[order[1:]][np.diff(order) < 0]
            band_counts[number] = len(edges)
            band_edges[number, : min(len(edges), _MOST_BANDS)] = edges[:_MOST_BANDS]
            flags[number] = (
                _MOVES * (own != np.arange(len(own))).any()
                | _DROPS * (len(kept) < len(own))
                | _REORDERS * (len(edges) > 0)
                | _SUMS * (np.diff(kept[order]) == 0).any()
            )
        return cls(
            targets, np.array([len(own) for own in maps], np.int64), flags, band_counts, band_edges
        )


class RowMapping(NamedTuple):
    """What `map_row` needs for the rows of one batch.

    Attributes:
        numbers: The number of each row's map.
        words: The batch's values viewed as int32, for the filters.
        tail: Scratch for a tail's columns and words.
        ranks: Scratch for `sort_distinct`.
    """

    maps: ColumnMaps
    numbers: np.ndarray
    words: np.ndarray
    tail: tuple[np.ndarray, np.ndarray]
    ranks: tuple[np.ndarray, np.ndarray]


class SampleMaps(NamedTuple):
    """The maps, and the number of the map for each sample of a buffer."""

    maps: ColumnMaps
    numbers: np.ndarray

    @property
    def stored_width(self) -> int:
        return self.maps.targets.shape[1]

    def for_rows(
        self, picks: np.ndarray, values: np.ndarray, width: int, sort: bool
    ) -> tuple[RowMapping, SortScratch | None]:
        """Return the last two arguments of `map_row`, for decoding these samples into `values`."""
        flags = self.maps.flags
        if values.itemsize == 4:
            words, flags = values.view(np.int32), flags if sort else flags & ~_REORDERS
        else:
            words, flags = np.empty(0, np.int32), flags | _SUMS  # Only summing takes any type.
        sums = sort_scratch(width, values.dtype) if (flags & _SUMS).any() else None
        columns, tail_words = np.empty((2, self.stored_width + STEP), np.int32)
        ranks = np.zeros(width // 64 + 1, np.int64), np.empty(width // 64 + 1, np.int32)
        maps = self.maps._replace(flags=flags)
        return RowMapping(maps, self.numbers[picks], words, (columns, tail_words), ranks), sums


@inner_kernel
def _look_up(columns: np.ndarray, table: np.ndarray) -> None:
    """Do `columns[:] = table[columns]`. Two columns share a load and a store, which is faster."""
    first, half, whole = address_of(columns), u64(32), len(columns) & -4
    for at in range(first, first + 4 * whole, 16):
        one, two = u64(load_i64(at)), u64(load_i64(at + 8))
        store_64(at, u64(table[np.uint32(one)]) | u64(table[one >> half]) << half)
        store_64(at + 8, u64(table[np.uint32(two)]) | u64(table[two >> half]) << half)
    for j in range(whole, len(columns)):
        columns[j] = table[columns[j]]


@inner_kernel
def _keep_mapped(columns: np.ndarray, values: np.ndarray, start: int, stop: int) -> int:
    """Remove the entries `start:stop` whose column is -1. Return where the others end."""
    to = start
    for j in range(u64(start), u64(stop)):
        column = columns[j]
        columns[u64(to)], values[u64(to)] = column, values[j]
        to += column >= 0
    return to


@inner_kernel
def map_row(
    columns: np.ndarray,
    values: np.ndarray,
    i: int,
    start: int,
    stop: int,
    mapping: RowMapping,
    sums: SortScratch | None,
) -> int:
    """Rewrite row `i`, the entries `start:stop`, in place. Return where it then ends.

    Columns that meet are summed. Up to `STEP` entries after the row may be overwritten.
    """
    maps, numbers, words, tail, ranks = mapping
    number, size = numbers[i], stop - start
    does, edges = maps.flags[number], maps.band_edges[number]
    if does & _MOVES:
        _look_up(columns[start:stop], maps.targets[number].view(np.uint32))
    if sums is not None and does & _SUMS:
        end = _keep_mapped(columns, values, start, stop)
        kept = columns[start:end], values[start:end]
        return start + sort_row(kept[0], kept[1], kept[0], kept[1], sums)

    row, out = (columns[start:stop], words[start:stop]), (columns, words)
    if not does & _REORDERS:
        return sift(row, size, i64(-1), _ABOVE, out, start, stop + 1) if does & _DROPS else stop
    count = sift(row, size, edges[0] - 1, _ABOVE, tail, i64(0), size + 1)
    end = sift(row, size, i64(-1), edges[0] - 1, out, start, stop + 1)
    if maps.band_counts[number] > _MOST_BANDS:
        sort_distinct(tail[0][:count], tail[1], edges[0], columns[end:], words[end:], ranks)
        return end + count
    for band in range(maps.band_counts[number]):
        end = sift(tail, count, edges[band] - 1, edges[band + 1] - 1, out, end, stop + 1)
    return end
