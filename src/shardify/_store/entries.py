"""The files of fixed-size entries: `index.bin`, `order.bin` and `totals.bin`.

They can be too large to load, so they are read a few entries at a time, and each entry ends with
a checksum of its own. The checksum is seeded with the file's path and the entry's number, so an
entry that was moved, or that comes from another file, fails just as an altered one does.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardify._native.addresses import address_of, copy, load_u32, store_32
from shardify._native.crc import crc32, crc_at
from shardify._native.kernels import kernel
from shardify._store.storage import File, Ranges, Storage

INDEX = np.dtype([("end", "<i8"), ("row", "<i8"), ("crc", "<u4"), ("check", "<u4")])
"""For each position: where the sample ends in its tar, its row, and the tar's CRC up to there."""

ORDER = np.dtype([("position", "<i8"), ("check", "<u4")])
"""The positions of a part's samples, sorted by row, and then once more by split and row."""

TOTALS = np.dtype([("total", "<f8"), ("check", "<u4")])
"""For each position: the cell's total count."""

_BYTES_AT_ONCE = 8 << 20


@kernel
def _write_checksums(raw: np.ndarray, size: int, seed: int) -> None:
    for i in range(len(raw) // size):
        at = address_of(raw) + i * size
        store_32(at + size - 4, crc_at(0, seed + i & 0xFFFFFFFF, at, size - 4))


@kernel
def _plan_ranges(
    which: np.ndarray,
    numbers: np.ndarray,
    file_sizes: np.ndarray,
    size: int,
    gap: int,
    at_once: int,
    ranges: np.ndarray,
) -> int:
    """Cover entries of `size` bytes with ranges, and return how many. Nearby entries share one.

    Each column of `ranges` gets a range's file, offset and size, and the index of its first number.
    No range crosses a multiple of `at_once` entries. If `numbers[i]` is not in its file, return ~i.
    """
    count, end, limit = 0, 0, 0
    for i in range(len(numbers)):
        if not 0 <= numbers[i] < 2**53 or (numbers[i] + 1) * size > file_sizes[which[i]]:
            return ~i
        offset = numbers[i] * size
        if i == 0 or which[i] != which[i - 1] or offset - end > gap or numbers[i] >= limit:
            ranges[0, count], ranges[1, count], ranges[3, count] = which[i], offset, i
            count, limit = count + 1, (numbers[i] // at_once + 1) * at_once
        end = offset + size
        ranges[2, count - 1] = end - ranges[1, count - 1]
    ranges[3, count] = len(numbers)
    return count


@kernel
def _copy_checked(
    raw: np.ndarray,
    ranges: np.ndarray,
    start: int,
    stop: int,
    numbers: np.ndarray,
    seeds: np.ndarray,
    size: int,
    out: np.ndarray,
) -> int:
    """Copy the wanted entries of the ranges `start:stop`, which are in `raw`, to `out`.

    Return the first range that has a bad one, or -1. `seeds` has the seed of each file.
    """
    base = address_of(raw)
    for r in range(start, stop):
        for i in range(ranges[3, r], ranges[3, r + 1]):
            at, seed = base + numbers[i] * size - ranges[1, r], seeds[ranges[0, r]] + numbers[i]
            if load_u32(at + size - 4) != crc_at(0, seed & 0xFFFFFFFF, at, size - 4):
                return r
            copy(address_of(out) + i * size, at, size)
        base += ranges[2, r]
    return -1


def with_checksums(entries: np.ndarray, path: str, first: int) -> np.ndarray:
    """Fill in the checksums of the file's entries from number `first` on. Return their bytes."""
    raw = entries.view(np.uint8)
    _write_checksums(raw, entries.dtype.itemsize, crc32(path.encode()) + first)
    return raw


def read_entries(
    storage: Storage, files: Sequence[File], dtype: np.dtype, which: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    """Read and check entry `numbers[i]` of `files[which[i]]`, for each `i`.

    They are sorted by file and then by number. All files are read by one `fetch`, so many parts
    take no more round trips than one.
    """
    size, out = dtype.itemsize, np.empty(len(numbers), dtype)
    if not len(numbers):
        return out

    ranges = np.empty((4, len(numbers) + 1), np.int64)
    file_sizes = np.array([file.size for file in files], np.int64)
    limits = storage.gap, _BYTES_AT_ONCE // size
    count = _plan_ranges(which, numbers, file_sizes, size, *limits, ranges)
    if count < 0:
        path = files[which[~count]].path
        raise storage.damaged(path, "does not hold the entries that other files point to")
    collect = storage.fetch(Ranges(files, *ranges[:3, :count]))
    seeds = np.array([crc32(file.own_path.encode()) for file in files], np.int64)

    def read(start: int, stop: int, nbytes: int) -> None:
        raw = np.empty(nbytes, np.uint8)
        collect(start, stop, raw)
        bad = _copy_checked(raw, ranges, start, stop, numbers, seeds, size, out.view(np.uint8))
        if bad >= 0:
            path = files[ranges[0, bad]].path
            raise storage.damaged(path, "is altered: an entry fails its checksum")

    ends, start, done = ranges[2, :count].cumsum(), 0, 0
    while start < count:
        stop = int(ends.searchsorted(done + _BYTES_AT_ONCE, "right"))
        storage.retry_on_damage(partial(read, start, stop, ends.item(stop - 1) - done))
        start, done = stop, ends.item(stop - 1)
    return out
