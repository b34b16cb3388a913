"""Decoding samples whose members have been found (see `scan`) into columns for a batch.

A `SampleBuffer` holds the bytes of many samples, such as a whole window. A batch passes `picks`,
the numbers of its samples in the buffer, and gets one field of them. Sparse rows are decoded into
CSR arrays, or one by one in a kernel. Arrays and bytes are not copied: the result says where in the
buffer they are.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from shardify._native.addresses import address_of, prefetch
from shardify._native.intrinsics import LINE
from shardify._native.kernels import kernel
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field
from shardify._store.codec import npy
from shardify._store.codec.column_maps import SampleMaps
from shardify._store.codec.encoded_rows import EncodedRows, decode_all, most_entries
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece
from shardify._store.codec.row_simd import LANES
from shardify._store.codec.scan import scan_records

T = TypeVar("T")

Allocator = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""A function like `np.empty`."""

SLACK = LANES
"""Spare bytes that a buffer needs after its last sample, since the decoder reads whole vectors."""


@lru_cache(maxsize=1024)
def _array_layout(
    dtype: str, shape: tuple[int | None, ...]
) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    """Return a field's dtype, the prefix of its headers, and its shape with -1 for None."""
    extents = np.array([-1 if extent is None else extent for extent in shape], np.int64)
    return np.dtype(dtype), npy.header_prefix(np.dtype(dtype), len(shape)), extents


@kernel
def _find_arrays(
    buffer: np.ndarray,
    found: np.ndarray,
    slot: int,
    picks: np.ndarray,
    expected: tuple[np.ndarray, int, np.ndarray, bool],
    starts: np.ndarray,
    sizes: np.ndarray,
    shapes: np.ndarray,
) -> int:
    """Fill in `starts`, `sizes` and `shapes`. Return the first malformed one of `picks`, or -1."""
    prefix, itemsize, extents, optional = expected
    for i in range(len(picks)):
        starts[i], sizes[i] = found[picks[i], slot, 0], found[picks[i], slot, 1]
        if starts[i] < 0 and not optional:
            return i
        for line in range(3):
            prefetch(address_of(buffer) + starts[i] + LINE * line)
    bad = npy.parse_headers(buffer, starts, sizes, prefix, itemsize, shapes)
    for i in range(len(picks) if bad < 0 else 0):
        for axis in range(len(extents)):
            if starts[i] >= 0 and extents[axis] >= 0 and shapes[i, axis] != extents[axis]:
                return i
    return bad


def _raise_encoding_bug(sample: int) -> NoReturn:
    raise AssertionError(f"record {sample} was encoded wrongly")


class SampleBuffer:
    """The bytes of some samples, and where their members are.

    Attributes:
        buffer: The bytes, with `SLACK` more to spare.
        found: The start and size of each member, by sample and slot. The scan fills it in.
        raise_damaged: Raises the error for a malformed sample, given its number.
        column_maps: In a mix, where each sample's sparse columns go.
        row_offsets: In a mix, for each field that holds rows, what to add to each sample's.
    """

    def __init__(
        self,
        buffer: np.ndarray,
        samples: int,
        slots: MemberSlots,
        raise_damaged: Callable[[int], NoReturn],
        column_maps: SampleMaps | None = None,
        row_offsets: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.buffer = buffer
        self.slots = slots
        self.found = np.empty((samples, len(slots), 2), np.int64)
        self.raise_damaged = raise_damaged
        self.column_maps, self.row_offsets = column_maps, row_offsets

    @classmethod
    def of_records(cls, records: Piece, slots: MemberSlots) -> "SampleBuffer":
        """Scan packed samples that we have just encoded, and that are in no tar yet."""
        samples = cls(records.buffer, len(records.sizes), slots, _raise_encoding_bug)
        bad = scan_records(*records, slots.text, slots.edges, samples.found)
        return samples if bad < 0 else _raise_encoding_bug(bad)

    def sparse(
        self,
        field: Field,
        picks: np.ndarray,
        width: int,
        dtype: DTypeLike = np.float32,
        empty: Allocator = np.empty,
        sort: bool = True,
    ) -> SparseRows:
        """Decode a sparse field of `width` columns, with values of `dtype`.

        Without `sort`, the columns of a row that was mapped may be in any order, which is faster.
        """
        room = most_entries(self.found, picks, self.slots.of[field.name].start)
        indptr = np.empty(len(picks) + 1, np.int32 if room < 2**31 else np.int64)
        # `room` overestimates the non-zeros, but pages that are never touched take no memory.
        indices, values = empty((room + LANES,), np.int32), empty((room + LANES,), dtype)
        rows = self._encoded(field, picks, width, indices, values, sort)
        decode_all(rows, indptr)
        self._check(rows)
        end = indptr.item(-1)
        return SparseRows(indptr, indices[:end], values[:end], width)

    def use_rows(
        self,
        field: Field,
        picks: np.ndarray,
        width: int,
        sort: bool,
        use: Callable[[EncodedRows], T],
    ) -> T:
        """Return `use(rows)`, in which `load_row` gives float32 rows. Raise for a bad one."""
        room = (self.column_maps.stored_width if self.column_maps else width) + LANES
        scratch = np.empty(room, np.int32), np.empty(room, np.float32)
        rows = self._encoded(field, picks, width, *scratch, sort)
        result = use(rows)
        self._check(rows)
        return result

    def _encoded(
        self,
        field: Field,
        picks: np.ndarray,
        width: int,
        columns: np.ndarray,
        values: np.ndarray,
        sort: bool,
    ) -> EncodedRows:
        maps, slot = self.column_maps, self.slots.of[field.name].start
        stored = self.buffer, self.found, picks, slot, maps.stored_width if maps else width
        mapping, sums = maps.for_rows(picks, values, width, sort) if maps else (None, None)
        malformed = np.array([-1], np.int64)
        return EncodedRows(*stored, field.optional, columns, values, mapping, sums, malformed)

    def _check(self, rows: EncodedRows) -> None:
        if (bad := rows.malformed.item()) >= 0:
            self.raise_damaged(int(rows.picks[bad]))

    def arrays(self, field: Field, picks: np.ndarray) -> Arrays:
        """Locate the values of a fixed or ragged array field, and parse their shapes."""
        dtype, prefix, extents = _array_layout(field.dtype, field.shape)
        starts, sizes = np.empty((2, len(picks)), np.int64)
        shapes = np.zeros((len(picks), len(extents)), np.int64)
        slot = self.slots.of[field.name].start
        expected = prefix, dtype.itemsize, extents, field.optional
        bad = _find_arrays(self.buffer, self.found, slot, picks, expected, starts, sizes, shapes)
        if bad >= 0:
            self.raise_damaged(int(picks[bad]))
        arrays = Arrays(self.buffer, starts, shapes, dtype)
        if not self.row_offsets or field.name not in self.row_offsets:
            return arrays
        pairs = zip(arrays.listed(), self.row_offsets[field.name][picks].tolist(), strict=True)
        return Arrays.of([None if rows is None else rows + by for rows, by in pairs], dtype, 1)

    def blobs(self, field: Field, picks: np.ndarray) -> Blobs:
        """Locate each sample's content for a bytes field, and find its file extension."""
        found = self.found.take(picks, axis=0)[:, self.slots.of[field.name]]
        which = found[:, :, 0].argmax(axis=1)
        starts, sizes = found[np.arange(len(picks)), which].T.copy()
        if not field.optional and (starts < 0).any():
            self.raise_damaged(int(picks[starts.argmin()]))
        return Blobs(self.buffer, starts, sizes, which)

    def listed(self, field: Field, picks: np.ndarray) -> list[Any]:
        """Return a copy of each sample's array or bytes, or None where a sample lacks it."""
        return (self.blobs if field.kind == "bytes" else self.arrays)(field, picks).listed()
