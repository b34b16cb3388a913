"""The files of fixed-size entries: `index.bin`, `order.bin` and `totals.bin`.

They can be too large to load, so they are read a few entries at a time, and each entry ends with
a checksum of its own. The checksum is seeded with the file's path and the entry's number, so an
entry that was moved, or that comes from another file, fails just as an altered one does.
"""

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
def _copy_checked(
    raw: np.ndarray, places: np.ndarray, numbers: np.ndarray, size: int, seed: int, out: np.ndarray
) -> bool:
    """Copy the entries at `places` of `raw` to `out`. Return False if one fails its checksum."""
    for i in range(len(places)):
        at = address_of(raw) + places[i] * size
        if load_u32(at + size - 4) != crc_at(0, seed + numbers[i] & 0xFFFFFFFF, at, size - 4):
            return False
        copy(address_of(out) + i * size, at, size)
    return True


def with_checksums(entries: np.ndarray, path: str, first: int) -> np.ndarray:
    """Fill in the checksums of the file's entries from number `first` on. Return their bytes."""
    raw = entries.view(np.uint8)
    _write_checksums(raw, entries.dtype.itemsize, crc32(path.encode()) + first)
    return raw


def read_entries(storage: Storage, file: File, dtype: np.dtype, numbers: np.ndarray) -> np.ndarray:
    """Read and check the entries with these ascending numbers."""
    size, out = dtype.itemsize, np.empty(len(numbers), dtype)
    if not len(numbers):
        return out
    if numbers[0] < 0 or (numbers[-1] + 1) * size > file.size:
        raise storage.damaged(file.path, "does not hold the entries that other files point to")

    # Nearby entries share a range. Range r has `counts[r]` entries from number `firsts[r]` on,
    # of which `numbers[edges[r] : edges[r + 1]]` are wanted.
    at_once = _BYTES_AT_ONCE // size
    blocks = numbers // at_once
    breaks = (np.diff(numbers) > storage.gap // size + 1) | (blocks[1:] != blocks[:-1])
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(numbers)]])
    firsts = numbers[edges[:-1]]
    counts = numbers[edges[1:] - 1] + 1 - firsts
    collect = storage.fetch(Ranges([file], np.zeros_like(firsts), firsts * size, counts * size))

    # With the ranges laid end to end, each starts at `before`, and the wanted entries at `places`.
    before = np.concatenate([[0], counts.cumsum()])
    places = numbers + np.repeat(before[:-1] - firsts, np.diff(edges))
    seed = crc32(file.path.encode())

    def read(start: int, stop: int) -> None:
        raw = np.empty((before[stop] - before[start]) * size, np.uint8)
        collect(start, stop, raw)
        wanted = slice(edges[start], edges[stop])
        in_raw, target = places[wanted] - before[start], out[wanted].view(np.uint8)
        if not _copy_checked(raw, in_raw, numbers[wanted], size, seed, target):
            raise storage.damaged(file.path, "is altered: an entry fails its checksum")

    start = 0
    while start < len(counts):
        stop = int(before.searchsorted(before[start] + at_once, "right")) - 1
        storage.retry_on_damage(partial(read, start, stop))
        start = stop
    return out
