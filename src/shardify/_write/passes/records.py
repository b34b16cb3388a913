"""Turning a block of samples, as a source reads them, into records.

A record is a sample in the packed encoding, with blank bytes where its class will go. The encode
pass writes records to the spill, and a loader on an in-memory AnnData decodes them directly.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._native.addresses import address_of, load_i64, load_u8
from shardify._native.kernels import inner_kernel, kernel
from shardify._resolve.outcome import ColumnMap
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Block, Column
from shardify._store.codec import npy, packed, tar
from shardify._store.codec.members import sections_of
from shardify._store.codec.pieces import Piece, total_sizes
from shardify._store.codec.scan import CLASS_BYTES
from shardify._write.passes import sparse_rows


def info_dtype(fields: Sequence[Field]) -> np.dtype:
    """Return the type of a sample's info: what encoding finds out, for the layout to use."""
    per_sparse_field = (sum(field.kind == "sparse" for field in fields),)
    return np.dtype(
        [
            ("row", "<i8"),  # The input row, counted through all sources.
            ("offset", "<i8"),  # Where the record starts in its spill file.
            ("payload", "<i8"),  # The bytes of the values of the fields that are not sparse.
            ("members", "<i8"),  # The bytes that those fields take in a plain tar.
            ("digest", "<u8"),  # The hash of the record.
            ("total", "<f8"),  # A cell's sum over its genes.
            ("mito", "<f8"),  # Its sum over the mitochondrial genes.
            ("size", "<i4"),  # The record's size in bytes.
            ("task", "<i4"),  # The encode task whose spill file holds the record.
            ("genes", "<i4"),  # A cell's number of genes that are not zero.
            ("nonzeros", "<i4", per_sparse_field),  # Stored values, or -1 if the field is absent.
            ("needs", "u1", per_sparse_field),  # `row_codec`'s flags for the type that they need.
        ]
    )


class Records(NamedTuple):
    """Pieces that `join` makes records of, and their info as far as the block tells it."""

    pieces: list[Piece]
    info: np.ndarray


def block_length(block: Block) -> int:
    def length(column: Column) -> int:
        if isinstance(column, SparseRows):
            return len(column.indptr) - 1
        return len(column.starts) if isinstance(column, Arrays) else len(column)

    lengths = {length(column) for column in block.values()}
    if len(lengths) != 1:
        raise ValueError(f"a block's fields must have one length, not {sorted(lengths)}")
    return lengths.pop()


def as_declared(block: Block, declared: Sequence[Field], source: str) -> Block:
    """Apply a source's own `declared` fields to its block, and warn of any field that they lack.

    Bytes without an extension get the source's first extension for their field. The shard set's
    field of that name may list another one first.
    """
    if undeclared := sorted(block.keys() - {field.name for field in declared}):
        warn(
            f"{source} reads {listing(undeclared)}, which its fields() lack, so that is not stored."
        )
    columns: dict[str, Any] = dict(block)
    for field in declared:
        if field.kind == "bytes" and (column := columns.get(field.name)) is not None:
            first = field.extensions[0]
            columns[field.name] = [
                item if isinstance(item, tuple) else (first, item) for item in column
            ]
    return columns


def reordered(block: Block, orders: Mapping[str, Sequence[int]]) -> Block:
    """Rearrange the named columns of array fields to match the shard set. See `column_orders`."""
    columns: dict[str, Any] = dict(block)
    for name, order in orders.items():
        column = columns.get(name)
        if isinstance(column, np.ndarray):
            columns[name] = column.take(order, axis=1)
        elif isinstance(column, Arrays) and column.shapes.shape[1] == 2:
            columns[name] = _renumbered(column, order)
        elif column is not None:
            items = column.listed() if isinstance(column, Arrays) else column
            columns[name] = [None if item is None else np.take(item, order, -1) for item in items]
    return columns


def _renumbered(pairs: Arrays, order: Sequence[int]) -> list[np.ndarray | None]:
    """Give `(column number, value)` pairs the shard set's numbers. Drop those without one."""
    old, items = pd.Index(order), pairs.listed()
    for i, item in enumerate(items):
        if item is not None:
            item[:, 0] = old.get_indexer(item[:, 0].astype(np.int64))
            items[i] = item[item[:, 0].argsort()[np.count_nonzero(item[:, 0] < 0) :]]
    return items


def encode_block(
    block: Block, fields: Sequence[Field], maps: Mapping[str, ColumnMap], width: int, source: str
) -> Records:
    """Encode each sample of a block as a record with the shard set's `fields`.

    `maps` takes each sparse field's columns to the `width` genes of the vocabulary. `source` is
    the name to use in errors.
    """
    n = block_length(block)
    info = np.zeros(n, info_dtype(fields))
    info["nonzeros"] = -1
    pieces = [Piece.of_rows(np.zeros((n, CLASS_BYTES), np.uint8))]
    sparse = [field.name for field in fields if field.kind == "sparse"]
    for field in fields:
        column: Any = block.get(field.name)
        has_field = np.zeros(n, bool)
        if column is not None and field.kind == "sparse":
            rows, measured = sparse_rows.encode_rows(column, maps[field.name], width, source)
            pieces += packed.section(sections_of(field)[0], [rows])
            info["nonzeros"][:, sparse.index(field.name)] = measured[:, sparse_rows.NONZEROS]
            info["needs"][:, sparse.index(field.name)] = measured[:, sparse_rows.NEEDS]
            if field.name == MATRIX:
                info["total"] = measured[:, sparse_rows.TOTAL]
                info["genes"] = measured[:, sparse_rows.GENES]
                info["mito"] = measured[:, sparse_rows.MITO]
            has_field[:] = True
        elif column is not None:
            encode = _encode_bytes if field.kind == "bytes" else _encode_arrays
            for name, content, present in encode(column, field, source):
                pieces += packed.section(name, content, present)
                info["payload"] += content[-1].sizes * present
                info["members"] += tar.stored_size(total_sizes(content)) * present
                has_field |= present
        if not field.optional and not has_field.all():
            raise InputError(
                f"{source} gave a sample without {field.name!r}, which is not optional."
            )
    sizes = total_sizes(pieces)
    if sizes.max(initial=0) > packed.MAX_SAMPLE_BYTES:
        raise InputError(
            f"{source} has a sample of {sizes.max():,} bytes, and the limit is 2 GiB. Cut it up."
        )
    info["size"] = sizes
    return Records(pieces, info)


_Sections = list[tuple[str, list[Piece], np.ndarray]]
"""For each section of a field: its name, its content, and which samples have it."""


def _encode_bytes(column: Sequence[Any], field: Field, source: str) -> _Sections:
    """Return a section for each extension that occurs. `as_declared` has given every item one."""
    unknown = {extension for extension, _ in column} - set(field.extensions)
    if unknown:
        raise InputError(f"{source}: field {field.name!r} does not declare {sorted(unknown)}.")
    content = Piece.of_bytes([data or b"" for _, data in column])
    sections = []
    for extension, name in zip(field.extensions, sections_of(field), strict=True):
        present = np.array([ext == extension and data is not None for ext, data in column], bool)
        if present.any():
            sections.append((name, [content], present))
    return sections


def _encode_arrays(column: Any, field: Field, source: str) -> _Sections:
    """Return one section of .npy files, from a stacked array, an `Arrays` or a list of arrays."""
    dtype = np.dtype(field.dtype)

    def mismatch_error(found: object) -> InputError:
        return InputError(
            f"{source}: field {field.name!r} is declared as {dtype} of shape {field.shape}, "
            f"which does not hold {found}. Has the input changed?"
        )

    def cast(array: np.ndarray, extra_axes: int) -> np.ndarray:
        if array.ndim != len(field.shape) + extra_axes or not np.can_cast(array.dtype, dtype):
            raise mismatch_error(f"{array.dtype} of shape {array.shape[extra_axes:]}")
        return np.asarray(array, dtype, order="C")

    if isinstance(column, np.ndarray):
        stacked = Piece.of_rows(cast(column, 1))
        shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
        column = Arrays(stacked.buffer, stacked.starts, shapes, dtype)
    elif not isinstance(column, Arrays) or column.dtype != dtype:
        items = column.listed() if isinstance(column, Arrays) else column
        arrays = [None if item is None else cast(np.asarray(item), 0) for item in items]
        column = Arrays.of(arrays, dtype, len(field.shape))
    shapes, present = column.shapes, column.starts >= 0
    content = Piece(column.buffer, column.starts, shapes.prod(axis=1) * dtype.itemsize * present)
    for axis, extent in enumerate(field.shape):
        if extent is not None and (wrong := present & (shapes[:, axis] != extent)).any():
            raise mismatch_error(f"shape {tuple(shapes[wrong.argmax()].tolist())}")
    return [(sections_of(field)[0], [npy.headers(dtype, shapes), content], present)]


@inner_kernel
def _mix(state: int, word: int) -> int:
    state = (state ^ word) * -0x61C8864680B583EB
    return state ^ np.int64(np.uint64(state) >> np.uint64(29))  # type: ignore[return-value]


@kernel
def _hash_records(
    buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> None:
    """Four states take turns on the 8-byte words, so that their multiplications overlap."""
    for i in range(len(out)):
        at, end = address_of(buffer) + starts[i], address_of(buffer) + starts[i] + sizes[i]
        a, b, c, d = sizes[i], 1, 2, 3
        while at + 32 <= end:
            a, b = _mix(a, load_i64(at)), _mix(b, load_i64(at + 8))
            c, d = _mix(c, load_i64(at + 16)), _mix(d, load_i64(at + 24))
            at += 32
        for byte in range(at, end):
            a = _mix(a, load_u8(byte))
        out[i] = _mix(_mix(_mix(_mix(a, 0), b), c), d)


def hash_records(records: Piece) -> np.ndarray:
    """Return a 64-bit hash of each record, to find duplicate samples and damage to the spill."""
    out = np.empty(len(records.sizes), np.int64)
    _hash_records(records.buffer, records.starts, records.sizes, out)
    return out.view(np.uint64)
