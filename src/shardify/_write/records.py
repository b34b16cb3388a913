"""Blocks of samples to records: packed samples, whose class is still blank."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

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
from shardify._write import canonical


def facts_dtype(fields: Sequence[Field]) -> np.dtype:
    """What pass one learns of a sample.

    `nonzeros` (-1 where it lacks the field) and `needs` have a place for each sparse field.
    `payload` is the size of its other fields, and `members` their size in a plain tar.
    """
    sparse = (sum(field.kind == "sparse" for field in fields),)
    return np.dtype(
        [
            *[(name, "<i8") for name in ("offset", "payload", "members")],
            ("digest", "<u8"),
            *[(name, "<f8") for name in ("total", "mito")],
            *[(name, "<i4") for name in ("size", "genes")],
            ("nonzeros", "<i4", sparse),
            ("needs", "u1", sparse),
        ]
    )


class Records(NamedTuple):
    """The pieces of some records, and their facts, less `offset` and `digest`."""

    pieces: list[Piece]
    facts: np.ndarray


def block_length(block: Block) -> int:
    def length(column: Column) -> int:
        if isinstance(column, SparseRows):
            return len(column.indptr) - 1
        return len(column.starts) if isinstance(column, Arrays) else len(column)

    lengths = {length(column) for column in block.values()}
    if len(lengths) != 1:
        raise ValueError(f"a block's fields must have one length, not {sorted(lengths)}")
    return lengths.pop()


def as_declared(block: Block, own: Sequence[Field], source: str) -> Block:
    """Bare bytes get their source's extension, which need not be the first of the stored field."""
    if undeclared := sorted(block.keys() - {field.name for field in own}):
        warn(
            f"{source} reads {listing(undeclared)}, which its fields() lack, so that is not stored."
        )
    columns: dict[str, Any] = dict(block)
    for field in own:
        if field.kind == "bytes" and (column := columns.get(field.name)) is not None:
            first = field.extensions[0]
            columns[field.name] = [
                item if isinstance(item, tuple) else (first, item) for item in column
            ]
    return columns


def reordered(block: Block, orders: Mapping[str, Sequence[int]]) -> Block:
    """The block with its named columns in the stored order, which `column_orders` gives."""
    columns: dict[str, Any] = dict(block)
    for name, order in orders.items():
        column = columns.get(name)
        if isinstance(column, np.ndarray):
            columns[name] = column.take(order, axis=1)
        elif column is not None:
            items = column.listed() if isinstance(column, Arrays) else column
            columns[name] = [None if item is None else np.take(item, order, -1) for item in items]
    return columns


def encode_block(
    block: Block, fields: Sequence[Field], maps: Mapping[str, ColumnMap], width: int, source: str
) -> Records:
    n = block_length(block)
    facts = np.zeros(n, facts_dtype(fields))
    facts["nonzeros"] = -1
    pieces = [Piece.of_rows(np.zeros((n, CLASS_BYTES), np.uint8))]
    sparse = [field.name for field in fields if field.kind == "sparse"]
    for field in fields:
        column: Any = block.get(field.name)
        found = np.zeros(n, bool)
        if column is not None and field.kind == "sparse":
            rows, measured = canonical.encode_rows(column, maps[field.name], width, source)
            pieces += packed.section(sections_of(field)[0], [rows])
            _record(facts, measured, sparse.index(field.name), field.name == MATRIX)
            found[:] = True
        elif column is not None:
            encode = _encode_bytes if field.kind == "bytes" else _encode_arrays
            for name, content, present in encode(column, field, source):
                pieces += packed.section(name, content, present)
                facts["payload"] += content[-1].sizes * present
                facts["members"] += tar.stored_size(total_sizes(content)) * present
                found |= present
        if not field.optional and not found.all():
            raise InputError(
                f"{source} gave a sample without {field.name!r}, which is not optional."
            )
    sizes = total_sizes(pieces)
    if sizes.max(initial=0) > packed.MAX_SAMPLE_BYTES:
        raise InputError(
            f"{source} has a sample of {sizes.max():,} bytes, and the limit is 2 GiB. Cut it up."
        )
    facts["size"] = sizes
    return Records(pieces, facts)


def _record(facts: np.ndarray, measured: np.ndarray, place: int, is_matrix: bool) -> None:
    facts["nonzeros"][:, place] = measured[:, canonical.NONZEROS]
    facts["needs"][:, place] = measured[:, canonical.NEEDS]
    if is_matrix:
        facts["total"] = measured[:, canonical.TOTAL]
        facts["genes"] = measured[:, canonical.GENES]
        facts["mito"] = measured[:, canonical.MITO]


_Sections = list[tuple[str, list[Piece], np.ndarray]]


def _encode_bytes(column: Sequence[Any], field: Field, source: str) -> _Sections:
    named = [item if isinstance(item, tuple) else (field.extensions[0], item) for item in column]
    unknown = {extension for extension, _ in named} - set(field.extensions)
    if unknown:
        raise InputError(f"{source}: field {field.name!r} does not declare {sorted(unknown)}.")
    content = Piece.of_bytes([data or b"" for _, data in named])
    sections = []
    for extension, name in zip(field.extensions, sections_of(field), strict=True):
        present = np.array([own == extension and data is not None for own, data in named], bool)
        if present.any():
            sections.append((name, [content], present))
    return sections


def _encode_arrays(column: Any, field: Field, source: str) -> _Sections:
    dtype = np.dtype(field.dtype)

    def misfit(found: object) -> InputError:
        return InputError(
            f"{source}: field {field.name!r} is declared as {dtype} of shape {field.shape}, "
            f"which does not hold {found}. Has the input changed?"
        )

    def cast(array: np.ndarray, axes: int) -> np.ndarray:
        if array.ndim != len(field.shape) + axes or not np.can_cast(array.dtype, dtype):
            raise misfit(f"{array.dtype} of shape {array.shape[axes:]}")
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
            raise misfit(f"shape {tuple(shapes[wrong.argmax()].tolist())}")
    return [(sections_of(field)[0], [npy.headers(dtype, shapes), content], present)]


@inner_kernel
def _stir(state: int, word: int) -> int:
    state = (state ^ word) * -0x61C8864680B583EB
    return state ^ np.int64(np.uint64(state) >> np.uint64(29))  # type: ignore[return-value]


@kernel
def _digests(buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        at, end = address_of(buffer) + starts[i], address_of(buffer) + starts[i] + sizes[i]
        a, b, c, d = sizes[i], 1, 2, 3
        while at + 32 <= end:
            a, b = _stir(a, load_i64(at)), _stir(b, load_i64(at + 8))
            c, d = _stir(c, load_i64(at + 16)), _stir(d, load_i64(at + 24))
            at += 32
        for byte in range(at, end):
            a = _stir(a, load_u8(byte))
        out[i] = _stir(_stir(_stir(_stir(a, 0), b), c), d)


def digests(records: Piece) -> np.ndarray:
    """A 64-bit hash of each record: it finds repeated samples, and damage to the spill."""
    out = np.empty(len(records.sizes), np.int64)
    _digests(records.buffer, records.starts, records.sizes, out)
    return out.view(np.uint64)
