"""Decoding the rows of a sparse field inside a kernel, from packed or plain samples.

A kernel that turns each row into something else calls `load_row`, and uses the row while it is in
the CPU cache. That is faster than going through a batch's CSR arrays, which `decode_all` fills.
"""

from typing import NamedTuple

import numpy as np

from shardify._native.addresses import address_of, load_u8, load_u16, load_u32, prefetch
from shardify._native.intrinsics import LINE
from shardify._native.kernels import i64, inner_kernel, kernel, kernel_holding_gil
from shardify._native.row_order import SortScratch
from shardify._store.codec import npy, row_codec
from shardify._store.codec.column_maps import RowMapping, map_row

_ROW_MEMBERS = 3
_PACKED, _GENES, _COUNTS = range(_ROW_MEMBERS)
_PREFETCH_BYTES = 2048
_NPY_HEADER = npy.header_size(1)
_LITTLE_ENDIAN = ord("<")
_DESCRS = np.array(
    [int.from_bytes(np.dtype(name or "u1").str[1:].encode(), "little") for name in row_codec.DTYPES]
)
"""For each type code, the two letters that name it in an `.npy` header ("u2"), as a uint16."""


class EncodedRows(NamedTuple):
    """One sparse field of the samples `picks` of a `SampleBuffer`, and room to decode it into.

    Attributes:
        slot: The first of the field's three slots in `found`.
        width: The number of stored columns. In a mix, that of the widest set.
        columns: Receives int32 columns. It and `values` have `LANES` spare entries.
        mapping: In a mix, this and `sums` are the arguments of `map_row`.
        malformed: One int64: a row that could not be decoded, or -1. Such a row reads as empty.
    """

    buffer: np.ndarray
    found: np.ndarray
    picks: np.ndarray
    slot: int
    width: int
    optional: bool
    columns: np.ndarray
    values: np.ndarray
    mapping: RowMapping | None
    sums: SortScratch | None
    malformed: np.ndarray


@kernel_holding_gil
def most_entries(found: np.ndarray, picks: np.ndarray, slot: int) -> int:
    """Return an upper bound on the number of non-zeros in all the rows."""
    room = 0
    for i in range(len(picks)):
        # Each non-zero takes at least 1 byte of a packed row, or 2 bytes of `genes.npy`.
        room += found[picks[i], slot + _PACKED, 1] + (found[picks[i], slot + _GENES, 1] >> 1)
    return room


@kernel_holding_gil
def longest_row(rows: EncodedRows) -> int:
    """Return an upper bound on the number of non-zeros in any one row, before it is mapped."""
    found, slot, longest = rows.found, rows.slot, 0
    for pick in rows.picks:
        packed, genes = found[pick, slot + _PACKED], found[pick, slot + _GENES]
        if packed[1] >= row_codec.HEADER:
            longest = max(longest, load_u32(address_of(rows.buffer) + packed[0]))
        longest = max(longest, (genes[1] - _NPY_HEADER) >> 1)
    return min(longest, rows.width)


@kernel
def decode_all(rows: EncodedRows, indptr: np.ndarray) -> None:
    """Decode the rows end to end, which makes `columns` and `values` CSR arrays."""
    end = indptr[0] = i64(0)
    for i in range(len(rows.picks)):
        end = indptr[i + 1] = _decode(rows, i, end, rows.mapping, rows.sums)


@inner_kernel
def load_row(rows: EncodedRows, i: int) -> tuple[np.ndarray, np.ndarray]:
    """Return row `i`'s uint32 columns and its values. The next call overwrites them."""
    end = _decode(rows, i, 0, rows.mapping, rows.sums)
    return rows.columns[:end].view(np.uint32), rows.values[:end]


@inner_kernel
def _decode(
    rows: EncodedRows, i: int, start: int, mapping: RowMapping | None, sums: SortScratch | None
) -> int:
    """Decode row `i` into the entries from `start` on, and return where it ends."""
    base, found, picks, slot = address_of(rows.buffer), rows.found, rows.picks, rows.slot
    # Later samples may be anywhere, so prefetch where they are, and then the next one's start.
    if i + 3 < len(picks):
        for member in range(_ROW_MEMBERS):
            prefetch(address_of(found[picks[i + 3], slot + member]))
    for member in range(slot, slot + _ROW_MEMBERS if i + 1 < len(picks) else slot):
        for line in range(0, min(found[picks[i + 1], member, 1], _PREFETCH_BYTES), LINE):
            prefetch(base + found[picks[i + 1], member, 0] + line)

    members, width = found[picks[i], slot : slot + _ROW_MEMBERS], rows.width
    if mapping is not None:
        width = mapping.maps.widths[mapping.numbers[i]]
    target, values, count = address_of(rows.columns) + 4 * start, rows.values[start:], 0
    if members[_PACKED, 0] >= 0:
        at, size = base + members[_PACKED, 0], members[_PACKED, 1]
        count = row_codec.decode_row(at, size, target, values, width)
    elif members[_GENES, 0] >= 0 or not rows.optional:
        count = _decode_plain(base, members, target, values, width)
    if count < 0:
        if rows.malformed[0] < 0:
            rows.malformed[0] = i
        return start
    if mapping is not None:
        return map_row(rows.columns, rows.values, i, start, start + count, mapping, sums)
    return start + count


@inner_kernel
def _decode_plain(
    base: int, members: np.ndarray, target: int, values: np.ndarray, width: int
) -> int:
    """Do what `decode_row` does, for a row that is stored as two `.npy` members."""
    genes, genes_size = base + members[_GENES, 0], members[_GENES, 1]
    counts, counts_size = base + members[_COUNTS, 0], members[_COUNTS, 1]
    gene_code, code = _type_code(genes, genes_size), _type_code(counts, counts_size)
    if not code or (gene_code != row_codec.U16 and gene_code != row_codec.U32):
        return -1
    step = row_codec.itemsize(gene_code)
    count = (genes_size - _NPY_HEADER) // step
    if counts_size != _NPY_HEADER + count * row_codec.itemsize(code) or count > len(values):
        return -1
    if not row_codec.read_columns(genes + _NPY_HEADER, count, step, target, width):
        return -1
    row_codec.read_values(counts + _NPY_HEADER, code, values[:count])
    return count


@inner_kernel
def _type_code(at: int, size: int) -> int:
    """Return the `row_codec` type code of a one-dimensional `.npy` member, or 0 if it has none."""
    if size >= _NPY_HEADER and load_u8(at + npy.DESCR_AT) == _LITTLE_ENDIAN:
        for code in range(1, len(_DESCRS)):
            if load_u16(at + npy.DESCR_AT + 1) == _DESCRS[code]:
                return code
    return 0
