"""Looking samples up in the index: where their bytes are, and what those must check out as.

This runs for every window and every `take`. In NumPy it would take some fifty calls, all under the
GIL, so kernels do it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from shardify._native.kernels import kernel, kernel_holding_gil
from shardify._store.catalog import Catalog
from shardify._store.codec import scan
from shardify._store.codec.tar import BLOCK
from shardify._store.manifest import INDEX
from shardify._store.storage import Ranges, Storage


class Locations(NamedTuple):
    """Where some samples are.

    Attributes:
        samples: A range for each sample.
        nbytes: Their total size.
        expected: What `scan_samples` checks for each sample.
        ranges: The same bytes, with the adjacent samples of a chunk as one range.
        sample_edges: The first sample of each chunk, and then the number of samples.
        range_edges: The same for `ranges`.
    """

    samples: Ranges
    nbytes: int
    expected: np.ndarray
    ranges: Ranges
    sample_edges: list[int]
    range_edges: list[int]


def distinct_positions(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Do what `np.unique(positions, return_inverse=True)` does, in fewer passes."""
    distinct, picks = np.empty((2, len(positions)), np.int64)
    return distinct[: _number_distinct(positions, positions.argsort(), distinct, picks)], picks


@kernel_holding_gil
def _number_distinct(
    positions: np.ndarray, order: np.ndarray, distinct: np.ndarray, picks: np.ndarray
) -> int:
    count, previous = 0, -1
    for i in order:
        count += positions[i] != previous
        distinct[count - 1] = previous = positions[i]
        picks[i] = count - 1
    return count


def locate(
    catalog: Catalog,
    storage: Storage,
    positions: np.ndarray,
    chunk_bytes: int,
    raise_damaged: Callable[[int], NoReturn],
) -> Locations:
    """Look up ascending and distinct positions, and divide their samples into chunks."""
    count, shards = len(positions), catalog.shards_at(positions)
    numbers, own = np.empty(2 * count, np.int64), np.empty(count, np.int64)
    numbers = numbers[: _list_entries(positions, shards, catalog.shard_edges, numbers, own)]
    index = catalog.kept_or_read(INDEX, numbers, partial(catalog.index_at, storage))

    samples, expected = np.empty((2, count), np.int64), np.empty((count, 4), np.int64)
    tars = catalog.shard_edges, catalog.shard_sizes, catalog.shard_is_packed
    ranges, edges = np.empty((3, count), np.int64), np.empty((2, count + 1), np.int64)
    bad, nbytes, n_ranges, n_chunks = _describe(
        positions, shards, own, index, *tars, chunk_bytes, samples, expected, ranges, edges
    )
    if bad >= 0:
        raise_damaged(bad)
    return Locations(
        Ranges(catalog.shard_files, shards, *samples),
        nbytes,
        expected,
        Ranges(catalog.shard_files, *ranges[:, :n_ranges]),
        *edges[:, : n_chunks + 1].tolist(),
    )


@kernel_holding_gil
def _list_entries(
    positions: np.ndarray,
    shards: np.ndarray,
    shard_edges: np.ndarray,
    numbers: np.ndarray,
    own: np.ndarray,
) -> int:
    """Put the index entries to read in `numbers`, and return how many there are.

    The index says only where samples end. So for the first of several adjacent samples, the entry
    before it is read too. `own` gets the place of each sample's own entry in `numbers`.
    """
    count, previous = 0, -1
    for i in range(len(positions)):
        if positions[i] != previous + 1 and positions[i] != shard_edges[shards[i]]:
            numbers[count] = positions[i] - 1
            count += 1
        numbers[count], own[i] = positions[i], count
        count, previous = count + 1, positions[i]
    return count


@kernel
def _describe(
    positions: np.ndarray,
    shards: np.ndarray,
    own: np.ndarray,
    index: np.ndarray,
    shard_edges: np.ndarray,
    shard_sizes: np.ndarray,
    shard_is_packed: np.ndarray,
    chunk_bytes: int,
    samples: np.ndarray,
    expected: np.ndarray,
    ranges: np.ndarray,
    edges: np.ndarray,
) -> tuple[int, int, int, int]:
    """Fill in the arrays of `Locations`, the last four arguments.

    Return the first sample whose entry cannot be right or -1, the total size, and the numbers of
    ranges and chunks.
    """
    n_ranges, n_chunks, start, chunk, previous_end = 0, 0, 0, -1, 0
    for i in range(len(positions)):
        shard, entry, offset, crc = shards[i], index[own[i]], 0, 0
        if positions[i] != shard_edges[shard]:
            offset, crc = index[own[i] - 1]["end"], index[own[i] - 1]["crc"]
        end, is_same_shard = entry["end"], i > 0 and shard == shards[i - 1]
        # Refuse samples that overlap, since each of them could ask for a whole tar of memory.
        least = previous_end if is_same_shard else 0
        if not least <= offset <= end <= shard_sizes[shard] or end - offset < BLOCK:
            return i, 0, 0, 0
        samples[0, i], samples[1, i] = offset, end - offset
        expected[i, scan.ROW], expected[i, scan.IS_PACKED] = entry["row"], shard_is_packed[shard]
        expected[i, scan.CRC_BEFORE], expected[i, scan.CRC_AFTER] = crc, entry["crc"]

        starts_chunk = start // chunk_bytes > chunk
        if starts_chunk:
            edges[0, n_chunks], edges[1, n_chunks] = i, n_ranges
            n_chunks, chunk = n_chunks + 1, start // chunk_bytes
        if starts_chunk or not is_same_shard or positions[i] != positions[i - 1] + 1:
            ranges[0, n_ranges], ranges[1, n_ranges], ranges[2, n_ranges] = shard, offset, 0
            n_ranges += 1
        ranges[2, n_ranges - 1] += end - offset
        start, previous_end = start + end - offset, end
    edges[0, n_chunks], edges[1, n_chunks] = len(positions), n_ranges
    return -1, start, n_ranges, n_chunks
