"""Decoding samples whose members have been found (see `scan`) into columns for a batch.

A `SampleBuffer` holds the bytes of many samples, such as a whole window. A batch passes `picks`,
the numbers of its samples in the buffer, and gets one field of them. Sparse rows are decoded into
CSR arrays. Arrays and bytes are not copied: the result says where in the buffer they are.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from shardify._native.addresses import address_of, load_u8, load_u16, prefetch
from shardify._native.intrinsics import LINE
from shardify._native.kernels import inner_kernel, kernel, kernel_holding_gil
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field
from shardify._store.codec import npy, row_codec
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece
from shardify._store.codec.row_simd import LANES
from shardify._store.codec.scan import scan_records

Allocator = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""A function like `np.empty`."""

SLACK = LANES
"""Spare bytes that a buffer needs after its last sample, since the decoder reads whole vectors."""

_ROW_MEMBERS = 3
_PACKED, _GENES, _COUNTS = range(_ROW_MEMBERS)
_PREFETCH_BYTES = 2048
_NPY_HEADER = npy.header_size(1)
_DESCRS = np.array(
    [int.from_bytes(np.dtype(name or "u1").str[1:].encode(), "little") for name in row_codec.DTYPES]
)
"""For each type code, the two letters that name it in an `.npy` header ("u2"), as a uint16."""


@inner_kernel
def _type_code(at: int, size: int) -> int:
    """Return the `row_codec` type code of a one-dimensional `.npy` member, or 0 if it has none."""
    if size >= _NPY_HEADER and load_u8(at + npy.DESCR_AT) == ord("<"):
        for code in range(1, len(_DESCRS)):
            if load_u16(at + npy.DESCR_AT + 1) == _DESCRS[code]:
                return code
    return 0


@kernel_holding_gil
def _gather_members(found: np.ndarray, picks: np.ndarray, slot: int, out: np.ndarray) -> int:
    """For each picked sample, copy the `(start, size)` of a sparse field's three slots to `out`.

    Return an upper bound on the number of non-zeros in those samples.
    """
    room = 0
    for i in range(len(picks)):
        for member in range(_ROW_MEMBERS):
            out[i, member, 0] = found[picks[i], slot + member, 0]
            out[i, member, 1] = found[picks[i], slot + member, 1]
        # Each non-zero takes at least 1 byte of a packed row, or 2 bytes of `genes.npy`.
        room += out[i, _PACKED, 1] + out[i, _GENES, 1] // 2
    return room


@kernel
def _decode_sparse(
    buffer: np.ndarray,
    found: np.ndarray,
    width: int,
    optional: bool,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> int:
    """Decode packed or plain rows into CSR arrays. Return the first malformed sample, or -1.

    `indices` and `values` need `LANES` spare entries.
    """
    base, end = address_of(buffer), 0
    indptr[0] = 0
    for i in range(len(found)):
        # The next sample may be anywhere, so prefetch its start. The CPU prefetches the rest.
        for member in range(_ROW_MEMBERS if i + 1 < len(found) else 0):
            for line in range(0, min(found[i + 1, member, 1], _PREFETCH_BYTES), LINE):
                prefetch(base + found[i + 1, member, 0] + line)
        target, n = address_of(indices) + 4 * end, 0
        if found[i, _PACKED, 0] >= 0:
            at, size = base + found[i, _PACKED, 0], found[i, _PACKED, 1]
            n = row_codec.decode_row(at, size, target, values[end:], width)
        elif found[i, _GENES, 0] >= 0 or not optional:
            genes, genes_size = base + found[i, _GENES, 0], found[i, _GENES, 1]
            counts, counts_size = base + found[i, _COUNTS, 0], found[i, _COUNTS, 1]
            gene_code, code = _type_code(genes, genes_size), _type_code(counts, counts_size)
            if not code or (gene_code != row_codec.U16 and gene_code != row_codec.U32):
                return i
            step = row_codec.itemsize(gene_code)
            n = (genes_size - _NPY_HEADER) // step
            if counts_size != _NPY_HEADER + n * row_codec.itemsize(code) or end + n > len(values):
                return i
            if not row_codec.read_columns(genes + _NPY_HEADER, n, step, target, width):
                return i
            row_codec.read_values(counts + _NPY_HEADER, code, values[end : end + n])
        if n < 0:
            return i
        end += n
        indptr[i + 1] = end
    return -1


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
    """

    def __init__(
        self,
        buffer: np.ndarray,
        samples: int,
        slots: MemberSlots,
        raise_damaged: Callable[[int], NoReturn],
    ) -> None:
        self.buffer = buffer
        self.slots = slots
        self.found = np.empty((samples, len(slots), 2), np.int64)
        self.raise_damaged = raise_damaged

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
    ) -> SparseRows:
        """Decode a sparse field of `width` columns, with values of `dtype`."""
        found = np.empty((len(picks), _ROW_MEMBERS, 2), np.int64)
        room = _gather_members(self.found, picks, self.slots.of[field.name].start, found)
        indptr = np.empty(len(picks) + 1, np.int32 if room < 2**31 else np.int64)
        # `room` overestimates the non-zeros, but pages that are never touched take no memory.
        indices, values = empty((room + LANES,), np.int32), empty((room + LANES,), dtype)
        bad = _decode_sparse(self.buffer, found, width, field.optional, indptr, indices, values)
        if bad >= 0:
            self.raise_damaged(int(picks[bad]))
        end = indptr.item(-1)
        return SparseRows(indptr, indices[:end], values[:end], width)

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
        return Arrays(self.buffer, starts, shapes, dtype)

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
