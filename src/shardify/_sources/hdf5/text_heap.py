"""Fetching the bytes of a column of text from an HDF5 file, to compare it with another file's.

The library takes half a microsecond for each text, which for a small file's var is most of the
conversion. This is ten times as fast. It never decodes a text, and gives up on anything unusual.

A dataset of text holds references into the file's *global heap*, which is made of *collections*.
A collection is a header of two 8-byte words, and then objects in the order of their numbers. Each
object is a word with its number, a word with its length, and its bytes, padded to whole words.
"""

import os
import zlib
from itertools import pairwise

import h5py
import numpy as np

_REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
_SIGNATURE = b"GCOL\x01\0\0\0"
_MAX_TEXTS = 1 << 20
_MAX_COLLECTION_BYTES = 1 << 24


def stored_texts(dataset: h5py.Dataset) -> bytes | None:
    """The lengths and the padded bytes of all texts, or None if the library must read them.

    Every collection that they are in has been checked, so the library can read them safely.
    """
    try:
        return _stored_texts(dataset)
    except (ValueError, IndexError, OverflowError, OSError, RuntimeError, zlib.error):
        return None


def _stored_texts(dataset: h5py.Dataset) -> bytes:
    file = dataset.file
    _require(h5py.check_vlen_dtype(dataset.dtype) in (str, bytes))
    _require(dataset.ndim == 1 and 0 < dataset.size <= _MAX_TEXTS and file.driver == "sec2")
    _require(file.id.get_create_plist().get_sizes() == (8, 8) and not file.userblock_size)
    handle = file.id.get_vfd_handle()
    references = np.frombuffer(_references(dataset, handle), _REFERENCE, dataset.size)
    order = np.argsort((references["collection"] << 16) + references["number"], kind="stable")
    collections, numbers, lengths = (
        references[name][order].astype(np.int64) for name in ("collection", "number", "length")
    )
    # A run is a series of objects with consecutive numbers, which lie one after another.
    is_first = np.append(True, (np.diff(collections) != 0) | (np.diff(numbers) != 1))
    edges = np.append(np.flatnonzero(is_first), len(order)).tolist()
    sizes = 2 + (lengths + 7) // 8
    starts = np.append(0, sizes.cumsum())
    runs: dict[int, list[tuple[int, int, int]]] = {}
    for first, end in pairwise(edges):
        run = int(numbers[first]), end - first, int(starts[end] - starts[first])
        runs.setdefault(int(collections[first]), []).append(run)
    words = np.concatenate([run for at in runs for run in _read_runs(handle, at, runs[at])])
    starts = starts[:-1]
    _require((words[starts] == numbers).all() and (words[starts + 1] == lengths).all())

    # Put the objects into the dataset's order, without their numbers, which differ between files.
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    starts, sizes = starts[places] + 1, sizes[places] - 1
    return words[
        np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
    ].tobytes()


def _references(dataset: h5py.Dataset, handle: int) -> bytes:
    if not dataset.chunks:
        _require(dataset.id.get_offset() is not None)
        return os.pread(handle, dataset.size * _REFERENCE.itemsize, dataset.id.get_offset())
    filters = dataset.id.get_create_plist().get_nfilters()
    _require(filters == (dataset.compression == "gzip"))
    chunks = []
    for start in range(0, dataset.size, dataset.chunks[0]):
        skipped, chunk = dataset.id.read_direct_chunk((start,))
        chunks.append(zlib.decompress(chunk) if filters and not skipped else chunk)
        _require(len(chunks[-1]) == dataset.chunks[0] * _REFERENCE.itemsize)
    return b"".join(chunks)


def _read_runs(handle: int, address: int, runs: list[tuple[int, int, int]]) -> list[np.ndarray]:
    """The words of each run, given its first number, its count of objects and its size in words."""
    header = os.pread(handle, 16, address)
    size = int.from_bytes(header[8:], "little")
    _require(header[:8] == _SIGNATURE and 4096 <= size <= _MAX_COLLECTION_BYTES and size % 8 == 0)
    words = np.frombuffer(os.pread(handle, size, address), np.int64, size // 8)
    found: list[np.ndarray] = []
    at, previous, end, word = 2, 0, len(words), words.data
    for first, count, step in [*runs, (1 << 16, 0, 0)]:
        # Pass over the objects of other datasets.
        while at + 2 <= end and previous < word[at] < first and word[at + 1] >= 0:
            at, previous = at + 2 + (word[at + 1] + 7) // 8, word[at]
        if count:
            _require(previous < first <= (1 << 16) - count and at + step <= end)
            found.append(words[at : at + step])
            at, previous = at + step, first + count - 1
    # The rest is too small for an object, or is object 0, the free space.
    _require(0 <= end - at < 2 or words[at : at + 2].tolist() == [0, 8 * (end - at)])
    return found


def _require(condition: bool | np.bool_) -> None:
    if not condition:
        raise ValueError("not the usual layout")
