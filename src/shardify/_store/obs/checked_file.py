"""Reading parts of a large file, such as one column of `obs.parquet`, with every byte checked.

The manifest has one checksum for the whole file. So that a reader need not fetch all of it, the
CRC-32 of each piece of 64 KiB is stored beside it. Where that list is absent, one pass over the
file checks it and makes the list.
"""

import io
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from shardify._native.crc import crc32
from shardify._store.catalog import Catalog
from shardify._store.manifest import StoredFile
from shardify._store.storage import Storage

PIECE_BYTES = 1 << 16
SMALL_FILE_BYTES = 1 << 20
"""A file up to this size is read whole, and has no list of checksums."""


def checksums_key(stored: StoredFile) -> str:
    """Return the key, among its part's files, of the list of checksums for this file."""
    return f"{stored.url.rpartition('/')[2]}.crc"


def piece_checksums(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the CRC-32 of each piece. Every block but the last is a whole number of pieces."""
    return np.array(
        [
            crc32(block[start : start + PIECE_BYTES])
            for block in blocks
            for start in range(0, len(block), PIECE_BYTES)
        ],
        "<u4",
    )


def checksum_list(path: Path) -> bytes:
    """Return the content of a file's list of checksums, which is empty if it needs none."""
    if path.stat().st_size <= SMALL_FILE_BYTES:
        return b""
    with path.open("rb") as file:
        pieces = iter(partial(file.read, PIECE_BYTES), b"")
        return piece_checksums(np.frombuffer(piece, np.uint8) for piece in pieces).tobytes()


def read_checksums(catalog: Catalog, stored: StoredFile, listed: StoredFile | None) -> np.ndarray:
    """Return the checksums of the pieces of `stored`, from the file `listed` if there is one."""
    if listed is None:
        return catalog.storage.retry_on_damage(lambda: piece_checksums(catalog.blocks(stored)))
    if listed.filesize != 4 * -(-stored.filesize // PIECE_BYTES):
        raise catalog.storage.damaged(listed.url, f"does not fit {stored.url}")
    return np.frombuffer(catalog.read(listed), "<u4")


class CheckedFile(io.RawIOBase):
    """A seekable file that raises `DamageError` in place of returning an altered byte."""

    def __init__(self, storage: Storage, stored: StoredFile, checksums: np.ndarray) -> None:
        self._storage, self._stored, self._checksums = storage, stored, checksums
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._stored.filesize)[whence]
        return self._offset

    def read(self, size: int = -1, /) -> bytes:
        start, filesize = self._offset, self._stored.filesize
        stop = filesize if size < 0 else min(start + size, filesize)
        if stop <= start:
            return b""
        first, end = start // PIECE_BYTES, -(-stop // PIECE_BYTES)
        pieces = self._storage.retry_on_damage(lambda: self._read_pieces(first, end))
        self._offset = stop
        return pieces[start - first * PIECE_BYTES :][: stop - start].tobytes()

    def _read_pieces(self, first: int, end: int) -> np.ndarray:
        start, stop = first * PIECE_BYTES, min(end * PIECE_BYTES, self._stored.filesize)
        pieces = self._storage.read_range(self._stored.file, start, stop - start)
        if not np.array_equal(piece_checksums([pieces]), self._checksums[first:end]):
            raise self._storage.damaged(self._stored.url, "is altered: it fails its checksum")
        return pieces
