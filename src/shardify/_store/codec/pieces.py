"""Building many records at once, without a Python loop over them.

Every record is the same sequence of pieces, such as a header, a content and padding. A `Piece`
holds that piece for all records, and `join` interleaves them:

    headers = Piece.of_bytes([b"A:", b"B:"])
    bodies = Piece.of_bytes([b"one", b"three"])
    join([headers, bodies])    # the two records b"A:one" and b"B:three"
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardify._native.addresses import address_of, copy
from shardify._native.kernels import kernel


class Piece(NamedTuple):
    """One piece of every record. Record `i`'s is `buffer[starts[i] : starts[i] + sizes[i]]`."""

    buffer: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_rows(cls, table: np.ndarray) -> "Piece":
        """Give each record one row of a C-ordered array."""
        size = table[:1].nbytes
        starts = np.arange(len(table), dtype=np.int64) * size
        return cls(table.reshape(-1).view(np.uint8), starts, np.full(len(table), size, np.int64))

    @classmethod
    def of_ends(cls, buffer: np.ndarray, ends: np.ndarray) -> "Piece":
        """Describe records that lie end to end from the buffer's start."""
        sizes = ends.astype(np.int64)
        sizes[1:] -= ends[:-1]  # `np.diff` takes ten times as long to prepend a zero.
        return cls(buffer, ends - sizes, sizes)

    @classmethod
    def of_bytes(cls, items: Sequence[bytes]) -> "Piece":
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        return cls(np.frombuffer(b"".join(items), np.uint8), sizes.cumsum() - sizes, sizes)

    def only(self, present: np.ndarray) -> "Piece":
        """Make the piece empty for the records that are not `present`."""
        return self._replace(sizes=np.where(present, self.sizes, 0))

    def take(self, which: np.ndarray | slice) -> "Piece":
        return Piece(self.buffer, self.starts[which], self.sizes[which])


@kernel
def _join(out: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> None:
    at = address_of(out)
    for record in range(sizes.shape[1]):
        for piece in range(sizes.shape[0]):
            copy(at, addresses[piece, record], sizes[piece, record])
            at += sizes[piece, record]


def total_sizes(pieces: Sequence[Piece]) -> np.ndarray:
    return np.array([piece.sizes for piece in pieces], np.int64).sum(axis=0)


def join(pieces: Sequence[Piece], out: np.ndarray | None = None) -> Piece:
    """Return the whole records, end to end. They are written to `out` if they fit there."""
    for buffer, starts, sizes in pieces:
        if ((sizes < 0) | (sizes > 0) & ((starts < 0) | (starts + sizes > len(buffer)))).any():
            raise ValueError("a piece lies outside its buffer")
    ends = total_sizes(pieces).cumsum()
    size = int(ends[-1]) if len(ends) else 0
    out = out[:size] if out is not None and size <= len(out) else np.empty(size, np.uint8)
    addresses = np.array([piece.starts + piece.buffer.ctypes.data for piece in pieces], np.int64)
    _join(out, addresses, np.array([piece.sizes for piece in pieces], np.int64))
    return Piece.of_ends(out, ends)
