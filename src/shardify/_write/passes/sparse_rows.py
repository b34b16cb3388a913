"""Encoding the rows of a sparse matrix, for `records`. One kernel does all of this for each row:

1. Make the row canonical: sort its columns, sum repeated ones, and drop stored zeros.
2. Measure it: its total, its number of genes, and its mitochondrial total.
3. Map its columns to the vocabulary. That may drop or merge some, so step 1 may be repeated.
4. Encode it with `row_codec`, in the narrowest type that holds its values.

Indices are cast to unsigned types so that numba leaves out its handling of negative indices.
"""

import numpy as np

from shardify._core.errors import InputError
from shardify._core.units import counted
from shardify._native.addresses import address_of
from shardify._native.kernels import inner_kernel, kernel
from shardify._native.row_order import SortScratch, sort_row, sort_scratch
from shardify._resolve.outcome import GENE, MITOCHONDRIAL, ColumnMap
from shardify._schema.columns import SparseRows
from shardify._store.codec import row_codec
from shardify._store.codec.pieces import Piece

TOTAL, GENES, MITO, NONZEROS, NEEDS = range(5)
"""The columns of the measurements that `encode_rows` returns. See `records.info_dtype`."""

_MAX_SMALL_COUNT = 32767


@inner_kernel
def _rises_below(columns: np.ndarray, width: int) -> bool:
    """Whether the columns ascend within the width. Without an early exit, the loop vectorises."""
    falls = np.int32(0)
    for i in range(len(columns) - 1):
        falls = np.int32(falls + (columns[i] >= columns[i + 1]))
    return not falls and (not len(columns) or (columns[0] >= 0 and columns[-1] < width))


@inner_kernel
def _total_of_small_counts(values: np.ndarray) -> int:
    """Return the sum of values that are all whole and from 1 to 32,767, as most are, or else -1."""
    total = others = np.uint32(0)
    for i in range(len(values)):
        value = values[i]
        is_small = (value >= np.float32(1)) & (value <= np.float32(_MAX_SMALL_COUNT))
        count = np.int32(value if is_small else np.float32(1))
        total, others = np.uint32(total + count), np.uint32(others + (np.float32(count) != value))
    return -1 if others or len(values) > 2**32 // _MAX_SMALL_COUNT else total  # type: ignore[return-value]


@inner_kernel
def _has_zero(values: np.ndarray) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] == np.float32(0)
    return found


@inner_kernel
def _total(values: np.ndarray) -> float:
    """Add up in four partial sums, for speed. Their order is fixed, so every machine agrees."""
    a = b = c = d = 0.0
    for i in range(len(values) // 4):
        j = np.uint64(4 * i)
        a, b = a + values[j], b + values[j + np.uint64(1)]
        c, d = c + values[j + np.uint64(2)], d + values[j + np.uint64(3)]
    for i in range(len(values) // 4 * 4, len(values)):
        a += values[i]
    return (a + b) + (c + d)


@inner_kernel
def _measure(
    columns: np.ndarray, values: np.ndarray, flags: np.ndarray, known: int, measured: np.ndarray
) -> None:
    """Fill in TOTAL, GENES and MITO. Empty `flags` means all genes, and none mitochondrial.

    `known` is the sum of all values, or -1.
    """
    total = mito = 0.0
    not_genes = 0
    if not len(flags):
        total = _total(values) if known < 0 else known
    for i in range(len(columns) if len(flags) else 0):
        flag = flags[np.uint32(columns[i])]
        if flag & GENE:
            total += values[i]
            if flag & MITOCHONDRIAL:
                mito += values[i]
        else:
            not_genes += 1
    measured[TOTAL], measured[GENES], measured[MITO] = total, len(columns) - not_genes, mito


@inner_kernel
def _needs(values: np.ndarray, integers: bool) -> int:
    """Return `row_codec`'s flags for the type that the values need. Small counts give 0."""
    low = high = 0.0
    whole = fits_float32 = True
    for i in range(len(values)):
        real = np.float64(values[i])
        low, high = real if real < low else low, real if real > high else high
        whole &= integers or (real == np.floor(real) and abs(real) < 2.0**62)  # type: ignore[assignment]
        exact = abs(real) <= 2.0**24 if integers else np.float32(real) == real or real != real
        fits_float32 &= exact  # type: ignore[assignment]
    return row_codec.needs_of(low, high, whole, fits_float32)


@kernel
def _encode(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    integers: bool,
    width: int,
    targets: np.ndarray,
    flags: np.ndarray,
    spare_columns: np.ndarray,
    spare_values: np.ndarray,
    sorting: SortScratch,
    out: np.ndarray,
    ends: np.ndarray,
    measured: np.ndarray,
) -> int:
    """Encode the rows into `out`, and fill in where each ends and its measurements.

    Return the first row that has a column outside the input's `width`, or -1 if none has. Empty
    `targets` means that the input's columns are the vocabulary's already.
    """
    at = address_of(out)
    for row in range(len(ends)):
        columns, values = (
            indices[indptr[row] : indptr[row + 1]],
            data[indptr[row] : indptr[row + 1]],
        )
        total = -1
        for is_mapped in range(2 if len(targets) else 1):
            if is_mapped:
                n = 0
                for i in range(len(columns)):
                    target, value = targets[np.uint32(columns[i])], values[i]
                    spare_columns[np.uint64(n)], spare_values[np.uint64(n)] = target, value
                    n += target >= 0
                columns, values = spare_columns[:n], spare_values[:n]
            total, limit = _total_of_small_counts(values), len(sorting[0]) if is_mapped else width
            if not _rises_below(columns, limit) or (total < 0 and _has_zero(values)):
                outside = False
                for i in range(len(columns)):
                    outside |= np.uint32(columns[i]) >= np.uint32(limit)  # type: ignore[assignment]
                if outside:
                    return row
                n = sort_row(columns, values, spare_columns, spare_values, sorting)
                # Unless repeated columns were added up, the values are the same ones.
                total = total if n == len(columns) else -1
                columns, values = spare_columns[:n], spare_values[:n]
            if not is_mapped:
                _measure(columns, values, flags, total, measured[row])
        needs = _needs(values, integers) if total < 0 else 0
        at = row_codec.encode_row(at, columns, values, row_codec.narrowest(needs))
        ends[row] = at - address_of(out)
        measured[row, NONZEROS], measured[row, NEEDS] = len(columns), needs
    return -1


def _as_int32(indices: np.ndarray) -> np.ndarray:
    """Convert to int32. An index that does not fit stays out of range, instead of wrapping."""
    if indices.dtype.itemsize < 4 or indices.dtype == np.int32:
        return indices.astype(np.int32, copy=False)
    return indices.astype(np.int64, copy=False).clip(-1, 2**31 - 1).astype(np.int32)


def encode_rows(
    rows: SparseRows, column_map: ColumnMap, width: int, source: str
) -> tuple[Piece, np.ndarray]:
    """Return the encoded rows, over a vocabulary of `width` genes, and their measurements.

    Totals are taken before any column is dropped or merged. `source` is the name for errors.
    """
    indptr = np.ascontiguousarray(rows.indptr, np.int64)
    lengths = np.diff(indptr)
    if (
        indptr[0] < 0
        or (lengths < 0).any()
        or indptr[-1] > min(len(rows.indices), len(rows.values))
    ):
        raise InputError(f"{source} has row pointers that do not fit its values. Save it again.")
    data, integers = rows.values, rows.values.dtype.kind in "biu"
    if data.dtype == np.uint64 and data.max(initial=0) >= 2**63:
        raise InputError(f"{source} has values of 2**63 or more, which no stored type holds.")
    dtype = np.int64 if integers else np.float32 if data.dtype.itemsize <= 4 else np.float64
    longest, max_width = int(lengths.max(initial=0)) + 1, max(width, len(column_map.targets))
    out = np.empty(row_codec.most_bytes(len(lengths), int(lengths.sum())), np.uint8)
    ends, measured = np.empty(len(lengths), np.int64), np.empty((len(lengths), 5))
    bad_row = _encode(
        indptr,
        np.require(_as_int32(rows.indices), requirements=["C", "A", "W"]),
        np.require(data, dtype, ["C", "A", "W"]),
        integers,
        len(column_map.targets),
        column_map.targets[: 0 if column_map.keeps_columns else None],
        column_map.flags[: 0 if column_map.all_alike else None],
        np.empty(longest, np.int32),
        np.empty(longest, dtype),
        sort_scratch(max_width, dtype),
        out,
        ends,
        measured,
    )
    if bad_row >= 0:
        raise InputError(
            f"{source} has a column index outside its {counted(len(column_map.targets), 'gene')}, "
            "so its matrix is damaged. Save or download it again."
        )
    return Piece.of_ends(out, ends), measured
