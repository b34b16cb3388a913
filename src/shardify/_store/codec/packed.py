"""The packed encoding, in which a sample is one tar member instead of several.

The member holds the class code as an int32, and then one *section* for each field:

    02 00 00 00 | 05 "x/row" 13 00 00 00 <19 bytes> | ...
    class 2     | the name's length, the name, the content's size, the content

A sparse field's content is a row as `row_codec` writes it. Any other is that of the plain member.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardify._core.errors import DamageError
from shardify._core.public import public
from shardify._store.codec import row_codec
from shardify._store.codec.members import PACKED, ROW, plain_pair
from shardify._store.codec.pieces import Piece, total_sizes
from shardify._store.codec.row_simd import LANES
from shardify._store.codec.scan import CLASS_BYTES

MAX_SAMPLE_BYTES = 2**31 - 1


def section(name: str, content: Sequence[Piece], present: np.ndarray | None = None) -> list[Piece]:
    """Return the pieces of one section for each sample: its header and its content."""
    sizes = total_sizes(content)
    prefix = bytes([len(name.encode())]) + name.encode()
    headers = np.empty((len(sizes), len(prefix) + 4), np.uint8)
    headers[:, :-4] = np.frombuffer(prefix, np.uint8)
    headers[:, -4:] = sizes.astype("<u4").view(np.uint8).reshape(-1, 4)
    pieces = [Piece.of_rows(headers), *content]
    return pieces if present is None else [piece.only(present) for piece in pieces]


@public
def unpack(sample: dict[str, Any]) -> dict[str, Any]:
    """Turn a packed webdataset sample into the members of a plain one, except for its JSON.

    Use it as `wds.WebDataset(urls).map(shardify.unpack).decode()`. Plain samples pass through.
    """
    if PACKED not in sample or "cls" in sample:
        return sample
    members = {key: value for key, value in sample.items() if key != PACKED}
    data = bytes(sample[PACKED])
    at = CLASS_BYTES
    while at < len(data):
        start = at + 1 + data[at] + 4
        name = data[at + 1 : start - 4].decode(errors="replace").lower()
        at = start + int.from_bytes(data[start - 4 : start], "little")
        if name.endswith(ROW):
            pair = _unpack_row(data[start:at], sample)
            members.update(zip(plain_pair(name.removesuffix(ROW)), pair, strict=True))
        else:
            members[name] = data[start:at]
    if at != len(data):
        raise _malformed(sample)
    label = int.from_bytes(data[:CLASS_BYTES], "little", signed=True)
    name = "cls"
    while name in members:
        name = f"shardify.{name}"
    members[name] = str(label).encode()
    return members


def _unpack_row(row: bytes, sample: dict[str, Any]) -> list[bytes]:
    """Return a packed row's columns and values as two `.npy` files."""
    buffer = np.frombuffer(row + bytes(max(LANES, row_codec.HEADER)), np.uint8)
    dtype = row_codec.DTYPES[buffer[row_codec.TYPE_AT] % len(row_codec.DTYPES)]
    values = np.empty(len(row) + LANES, np.float64 if dtype.startswith("float") else np.int64)
    columns = np.empty(len(row) + LANES, np.int32)
    n = row_codec.decode_row(
        buffer.ctypes.data, len(row), columns.ctypes.data, values, row_codec.MAX_WIDTH
    )
    if n < 0:
        raise _malformed(sample)
    return [_npy_bytes(columns[:n]), _npy_bytes(values[:n])]


def _npy_bytes(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def _malformed(sample: dict[str, Any]) -> DamageError:
    return DamageError(
        f"{sample.get('__url__', 'A shard')}: sample {sample.get('__key__')} is malformed. "
        "Run `shardify verify` on its shard set."
    )
