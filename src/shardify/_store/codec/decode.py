"""Scanned samples to columns."""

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

SLACK = LANES
"""Bytes that a buffer must have past its last sample."""

_ROW_MEMBERS = 3
_PACKED, _GENES, _COUNTS = range(_ROW_MEMBERS)
_PREFETCH_BYTES = 2048
_NPY_HEADER = npy.header_size(1)
_DESCRS = np.array(
    [int.from_bytes(np.dtype(name or "u1").str[1:].encode(), "little") for name in row_codec.DTYPES]
)


@inner_kernel
def _vector_code(at: int, size: int) -> int:
    """The type of a one-dimensional `.npy` member, or 0."""
    if size >= _NPY_HEADER and load_u8(at + npy.DESCR_AT) == ord("<"):
        for code in range(1, len(_DESCRS)):
            if load_u16(at + npy.DESCR_AT + 1) == _DESCRS[code]:
                return code
    return 0


@kernel_holding_gil
def _take_rows(found: np.ndarray, picks: np.ndarray, slot: int, out: np.ndarray) -> int:
    """Take the places of a sparse field's members. Return the most columns that they can hold."""
    room = 0
    for i in range(len(picks)):
        for member in range(_ROW_MEMBERS):
            out[i, member, 0] = found[picks[i], slot + member, 0]
            out[i, member, 1] = found[picks[i], slot + member, 1]
        # A packed row takes at least a byte a column, and a plain one two.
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
    """Return the first malformed sample, or -1. `indices` and `values` have `LANES` to spare."""
    base, end = address_of(buffer), 0
    indptr[0] = 0
    for i in range(len(found)):
        # Samples lie anywhere in the buffer. Once a member is begun, the processor reads ahead.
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
            gene_code, code = _vector_code(genes, genes_size), _vector_code(counts, counts_size)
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
def _expected(dtype: str, shape: tuple[int | None, ...]) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    """A field's type, how its headers open, and its extents, with -1 where samples differ."""
    extents = np.array([-1 if extent is None else extent for extent in shape], np.int64)
    return np.dtype(dtype), npy.opening(np.dtype(dtype), len(shape)), extents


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
    opening, itemsize, extents, optional = expected
    for i in range(len(picks)):
        starts[i], sizes[i] = found[picks[i], slot, 0], found[picks[i], slot, 1]
        if starts[i] < 0 and not optional:
            return i
        for line in range(3):
            prefetch(address_of(buffer) + starts[i] + LINE * line)
    bad = npy.parse_headers(buffer, starts, sizes, opening, itemsize, shapes)
    for i in range(len(picks) if bad < 0 else 0):
        for axis in range(len(extents)):
            if starts[i] >= 0 and extents[axis] >= 0 and shapes[i, axis] != extents[axis]:
                return i
    return bad


def _never(sample: int) -> NoReturn:
    raise AssertionError(f"record {sample} was encoded wrongly")


class SampleBuffer:
    """Samples in a buffer, and where their members lie. `picks` choose among them.

    Args:
        buffer: Has `SLACK` bytes to spare.
        blame: Raises the error for a malformed sample, given its number.
    """

    def __init__(
        self, buffer: np.ndarray, samples: int, slots: MemberSlots, blame: Callable[[int], NoReturn]
    ) -> None:
        self.buffer = buffer
        self.slots = slots
        self.found = np.empty((samples, len(slots), 2), np.int64)
        self.blame = blame

    @classmethod
    def of_records(cls, records: Piece, slots: MemberSlots) -> "SampleBuffer":
        """From packed samples that we have just encoded ourselves."""
        scanned = cls(records.buffer, len(records.sizes), slots, _never)
        bad = scan_records(*records, slots.text, slots.edges, scanned.found)
        return scanned if bad < 0 else _never(bad)

    def sparse(
        self,
        field: Field,
        picks: np.ndarray,
        width: int,
        dtype: DTypeLike = np.float32,
        empty: Allocator = np.empty,
    ) -> SparseRows:
        found = np.empty((len(picks), _ROW_MEMBERS, 2), np.int64)
        room = _take_rows(self.found, picks, self.slots.of[field.name].start, found)
        indptr = np.empty(len(picks) + 1, np.int32 if room < 2**31 else np.int64)
        # Spare pages are never touched.
        indices, values = empty((room + LANES,), np.int32), empty((room + LANES,), dtype)
        bad = _decode_sparse(self.buffer, found, width, field.optional, indptr, indices, values)
        if bad >= 0:
            self.blame(int(picks[bad]))
        end = indptr.item(-1)
        return SparseRows(indptr, indices[:end], values[:end], width)

    def arrays(self, field: Field, picks: np.ndarray) -> Arrays:
        dtype, opening, extents = _expected(field.dtype, field.shape)
        starts, sizes = np.empty((2, len(picks)), np.int64)
        shapes = np.zeros((len(picks), len(extents)), np.int64)
        slot = self.slots.of[field.name].start
        expected = opening, dtype.itemsize, extents, field.optional
        bad = _find_arrays(self.buffer, self.found, slot, picks, expected, starts, sizes, shapes)
        if bad >= 0:
            self.blame(int(picks[bad]))
        return Arrays(self.buffer, starts, shapes, dtype)

    def blobs(self, field: Field, picks: np.ndarray) -> Blobs:
        found = self.found.take(picks, axis=0)[:, self.slots.of[field.name]]
        which = found[:, :, 0].argmax(axis=1)
        starts, sizes = found[np.arange(len(picks)), which].T.copy()
        if not field.optional and (starts < 0).any():
            self.blame(int(picks[starts.argmin()]))
        return Blobs(self.buffer, starts, sizes, which)

    def listed(self, field: Field, picks: np.ndarray) -> list[Any]:
        """A copy of each sample's array or bytes, or None."""
        return (self.blobs if field.kind == "bytes" else self.arrays)(field, picks).listed()
