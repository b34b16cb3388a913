"""Flat files of fixed-size entries, each with a checksum of its own, read a few at a time.

The checksum is seeded with the entry's number and the file's name, so an entry that was moved, or
that comes from another file, fails as an altered one does.
"""

from functools import partial

import numpy as np

from shardify._native.addresses import address_of, copy, load_u32, store_32
from shardify._native.crc import crc32, crc_at
from shardify._native.kernels import kernel
from shardify._store.storage import File, Ranges, Storage

INDEX = np.dtype([("end", "<i8"), ("row", "<i8"), ("crc", "<u4"), ("check", "<u4")])
"""For each stored sample: where it ends in its tar, its row, and the tar's CRC up to there."""

ORDER = np.dtype([("position", "<i8"), ("check", "<u4")])
"""The positions of a part's samples by row, and then again by split and row."""

TOTALS = np.dtype([("total", "<f8"), ("check", "<u4")])
"""For each stored cell, its total count."""

_MOST_BYTES = 8 << 20


@kernel
def _seal(raw: np.ndarray, size: int, seed: int) -> None:
    for i in range(len(raw) // size):
        at = address_of(raw) + i * size
        store_32(at + size - 4, crc_at(0, seed + i & 0xFFFFFFFF, at, size - 4))


@kernel
def _pick(
    raw: np.ndarray, places: np.ndarray, numbers: np.ndarray, size: int, seed: int, out: np.ndarray
) -> bool:
    for i in range(len(places)):
        at = address_of(raw) + places[i] * size
        if load_u32(at + size - 4) != crc_at(0, seed + numbers[i] & 0xFFFFFFFF, at, size - 4):
            return False
        copy(address_of(out) + i * size, at, size)
    return True


def seal(entries: np.ndarray, path: str, first: int) -> np.ndarray:
    """The bytes of entries that are to stand from number `first` on in the file at `path`."""
    raw = entries.view(np.uint8)
    _seal(raw, entries.dtype.itemsize, crc32(path.encode()) + first)
    return raw


def read_entries(storage: Storage, file: File, dtype: np.dtype, numbers: np.ndarray) -> np.ndarray:
    """The entries of these numbers, which ascend."""
    size, out = dtype.itemsize, np.empty(len(numbers), dtype)
    if not len(numbers):
        return out
    if numbers[0] < 0 or (numbers[-1] + 1) * size > file.size:
        raise storage.damaged(file.path, "does not hold the entries that other files point to")
    stretches = numbers // (_MOST_BYTES // size)
    breaks = (np.diff(numbers) > storage.gap // size + 1) | (stretches[1:] != stretches[:-1])
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(numbers)]])
    firsts = numbers[edges[:-1]]
    counts = numbers[edges[1:] - 1] + 1 - firsts
    before = np.concatenate([[0], counts.cumsum()])
    places = numbers + np.repeat(before[:-1] - firsts, np.diff(edges))
    fetch = storage.fetch(Ranges([file], np.zeros_like(firsts), firsts * size, counts * size))
    seed, first = crc32(file.path.encode()), 0

    def collect(first: int, last: int) -> None:
        raw = np.empty((before[last] - before[first]) * size, np.uint8)
        fetch(first, last, raw)
        part = slice(edges[first], edges[last])
        target = out[part].view(np.uint8)
        if not _pick(raw, places[part] - before[first], numbers[part], size, seed, target):
            raise storage.damaged(file.path, "is altered: an entry fails its checksum")

    while first < len(counts):
        last = int(before.searchsorted(before[first] + _MOST_BYTES // size, "right")) - 1
        storage.insist(partial(collect, first, last))
        first = last
    return out
