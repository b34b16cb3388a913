"""Sparse rows as an input holds them, to sorted, distinct, encoded rows over the vocabulary."""

from typing import NamedTuple

import numpy as np

from shardify._resolve.outcome import GENE, MITOCHONDRIAL, ColumnMap
from shardify._schema.columns import SparseRows
from shardify._schema.errors import InputError
from shardify._schema.kernels import kernel
from shardify._store import row_codec
from shardify._store.native import address_of, lowest_bit
from shardify._store.pieces import Piece

TOTAL, GENES, MITO, NONZEROS, NEEDS = range(5)
"""Columns of `EncodedRows.facts`."""


class EncodedRows(NamedTuple):
    rows: Piece
    facts: np.ndarray


@kernel
def _sort(
    columns: np.ndarray, values: np.ndarray, n: int, sums: np.ndarray, seen: np.ndarray
) -> int:
    """Sort a row in place, sum repeats and drop zeros, through scratch that is left zeroed."""
    for i in range(n):
        sums[columns[i]] += values[i]
        seen[columns[i] >> 6] |= 1 << (columns[i] & 63)
    n = 0
    for word in range(len(seen)):
        bits, seen[word] = seen[word], 0
        while bits:
            column = word * 64 + lowest_bit(bits)
            bits &= bits - 1
            columns[n], values[n] = column, sums[column]
            n += sums[column] != 0
            sums[column] = 0
    return n


@kernel
def _is_canonical(columns: np.ndarray, values: np.ndarray, n: int) -> bool:
    faults = False
    for i in range(n - 1):
        faults |= columns[i] >= columns[i + 1]
    for i in range(n):
        faults |= values[i] == 0
    return not faults


@kernel
def _needs(values: np.ndarray, n: int, integers: bool) -> int:
    unusual = False
    for i in range(n):
        value = values[i]
        unusual |= (value < 0) | (value > 32767) | (value != np.floor(value))
    if not unusual:
        return 0
    low = high = 0.0
    whole = single = True
    for i in range(n):
        real = np.float64(values[i])
        low, high = min(low, real), max(high, real)
        whole &= integers or (real == np.floor(real) and abs(real) < 2.0**62)
        single &= abs(real) <= 2.0**24 if integers else np.float32(real) == real or real != real
    return row_codec.needs_of(low, high, whole, single)


@kernel
def _encode(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    integers: bool,
    targets: np.ndarray,
    flags: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    seen: np.ndarray,
    out: np.ndarray,
    ends: np.ndarray,
    facts: np.ndarray,
) -> int:
    """Return the first row that has a column out of range, or -1."""
    at = address_of(out)
    for row in range(len(ends)):
        own_columns = indices[indptr[row] : indptr[row + 1]]
        own_values = data[indptr[row] : indptr[row + 1]]
        n, outside = len(own_columns), False
        for i in range(n):
            outside |= np.uint32(own_columns[i]) >= np.uint32(len(targets))
            columns[i], values[i] = own_columns[i], own_values[i]
        if outside:
            return row
        if not _is_canonical(columns, values, n):
            n = _sort(columns, values, n, sums, seen)

        total = mito = 0.0
        kept = others = 0
        for i in range(n):
            column, value = np.uint32(columns[i]), values[i]
            if flags[column] == GENE:
                total += value
            elif flags[column] == GENE | MITOCHONDRIAL:
                total += value
                mito += value
            else:
                others += 1
            target = targets[column]
            columns[np.uint64(kept)], values[np.uint64(kept)] = target, value
            kept += target >= 0
        facts[row, TOTAL], facts[row, GENES], facts[row, MITO] = total, n - others, mito
        if not _is_canonical(columns, values, kept):
            kept = _sort(columns, values, kept, sums, seen)

        needs = _needs(values, kept, integers)
        at = row_codec.encode_row(at, columns, values, kept, row_codec.narrowest(needs))
        ends[row], facts[row, NONZEROS], facts[row, NEEDS] = at - address_of(out), kept, needs
    return -1


def _as_int32(indices: np.ndarray) -> np.ndarray:
    """Columns that do not fit stay out of range."""
    if indices.dtype.itemsize < 4 or indices.dtype == np.int32:
        return indices.astype(np.int32, copy=False)
    return indices.astype(np.int64, copy=False).clip(-1, 2**31 - 1).astype(np.int32)


def encode_rows(rows: SparseRows, where: ColumnMap, width: int, source: str) -> EncodedRows:
    """Encode rows over `width` columns. Totals are taken before columns are dropped or merged."""
    indptr = np.ascontiguousarray(rows.indptr, np.int64)
    lengths = np.diff(indptr)
    if indptr[0] < 0 or (lengths < 0).any() or indptr[-1] > min(map(len, rows[1:3])):
        raise InputError(f"{source} has row pointers that do not fit its values. Save it again.")
    data, integers = rows.values, rows.values.dtype.kind in "biu"
    if data.dtype == np.uint64 and data.max(initial=0) >= 2**63:
        raise InputError(f"{source} has values of 2**63 or more, which no stored type holds.")
    dtype = np.int64 if integers else np.float32 if data.dtype.itemsize <= 4 else np.float64
    longest, reach = int(lengths.max(initial=0)) + 1, max(width, len(where.targets))
    out = np.empty(row_codec.most_bytes(len(lengths), int(lengths.sum())), np.uint8)
    ends, facts = np.empty(len(lengths), np.int64), np.empty((len(lengths), 5))
    bad = _encode(
        indptr,
        np.require(_as_int32(rows.indices), requirements="CAW"),
        np.require(data, dtype, "CAW"),
        integers,
        where.targets,
        where.flags,
        np.empty(longest, np.int32),
        np.empty(longest, dtype),
        np.zeros(reach, dtype),
        np.zeros(reach // 64 + 1, np.int64),
        out,
        ends,
        facts,
    )
    if bad >= 0:
        raise InputError(
            f"{source} has a column index outside its {len(where.targets):,} genes, so its matrix "
            "is damaged. Save or download it again."
        )
    return EncodedRows(Piece.of_ends(out, ends), facts)
