"""Cells out of a CSC or Matrix Market matrix, in bounded memory and linear time.

It is a radix sort in two passes. The stored values are cut into *pieces* that fit in memory, and
each piece is written to scratch, grouped by *bucket* of consecutive cells. A reader takes the
same few buckets from every piece and sorts them by cell. Both sorts are stable, so a cell's
values keep their stored order, whatever the memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import numpy as np

from shardify._core.atomic import whole_file
from shardify._core.errors import ShardifyError
from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows
from shardify._sources.cells.arrays import Buffer
from shardify._sources.cells.matrices import Entries, Scattered, in_memory, spans_within

_SMALL = 1 << 21
"""A matrix of no more values is sorted anew by each reader, and needs no scratch."""

_MOST_BITS = 8
_TABLE_ENTRIES = 1 << 20


class Transposer:
    """A piece's file holds where each bucket starts, then all rows, all columns and all values."""

    def __init__(self, matrix: Scattered, memory: int, stem: Path) -> None:
        self.matrix, self.memory, self._stem = matrix, memory, stem
        self._stored = matrix.nonzeros()
        # A piece is held twice, before and after sorting, and the input has its buffers too.
        self._size = max(1, memory // (4 * (8 + matrix.dtype.itemsize)))
        small = self._stored <= min(_SMALL, self._size)
        self._pieces = 0 if small else -(-self._stored // self._size)
        # A bucket is 2^bits cells, with room for them to be 8 times as deep as the mean.
        fit = self._size * matrix.shape[0] // (8 * max(1, self._stored))
        self._bits = min(_MOST_BITS, (fit // 2).bit_length())
        self._buckets = -(-matrix.shape[0] >> self._bits)
        self._loaded, self._sorted = (
            [Buffer(dtype) for dtype in (np.int32, np.int32, matrix.dtype)] for _ in range(2)
        )

    @property
    def tasks(self) -> int:
        return min(self._pieces, 1) if self.matrix.sequential else self._pieces

    def pieces(self, task: int) -> Iterator[tuple[Path, list[np.ndarray]]]:
        """The files that a task must write, each with its content."""
        start = task * self._size
        stop = self._stored if self.matrix.sequential else min(self._stored, start + self._size)
        for piece, entries in enumerate(self.matrix.entries(start, stop, self._size), task):
            starts, entries = self._sort(entries, 0, self._buckets, self._bits)
            yield self._path(piece), [starts, *entries]

    def rows(self, start: int, stop: int) -> Iterator[SparseRows]:
        for first, last, entries in self._gather(start, stop) if start < stop else ():
            indptr, entries = self._sort(entries, first, last - first, 0)
            matrix = in_memory(
                self.matrix.name, (last - first, self.matrix.shape[1]), indptr, entries
            )
            yield from matrix.rows(max(start, first) - first, min(stop, last) - first, self.memory)

    def _gather(self, start: int, stop: int) -> Iterator[tuple[int, int, Entries]]:
        """Ranges of cells that cover `start` to `stop`, each with all of its entries."""
        if not self._pieces:
            whole = list(self.matrix.entries(0, self._stored, max(1, self._stored)))
            yield 0, self.matrix.shape[0], whole[0] if whole else _take(self._loaded, 0)
            return
        end, step = -(-stop >> self._bits), max(1, _TABLE_ENTRIES // self._pieces)
        for first in range(start >> self._bits, end, step):
            table = np.empty((self._pieces, min(step, end - first) + 1), np.int64)
            for piece in range(self._pieces):
                with self._open(piece) as file:
                    _fill(file, 8 * first, table[piece])
            for a, b in spans_within(table.sum(axis=0), self._size):
                entries = self._load(table[:, a].tolist(), table[:, b].tolist())
                yield (first + a) << self._bits, (first + b) << self._bits, entries

    def _load(self, starts: list[int], stops: list[int]) -> Entries:
        entries, at = _take(self._loaded, sum(stops) - sum(starts)), 0
        for piece, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            if start == stop:
                continue
            offset = 8 * (self._buckets + 1)
            length = min(self._size, self._stored - piece * self._size)
            with self._open(piece) as file:
                for array in entries:
                    _fill(file, offset + start * array.itemsize, array[at : at + stop - start])
                    offset += length * array.itemsize
            at += stop - start
        return entries

    def _sort(
        self, entries: Entries, first: int, keys: int, shift: int
    ) -> tuple[np.ndarray, Entries]:
        starts, out = np.zeros(keys + 2, np.int64), _take(self._sorted, len(entries.rows))
        if not sort_by_row(*entries, first, shift, starts, *out):
            raise _lost(self._stem.parent, "a cell is out of place")
        return starts[:-1], out

    def _path(self, piece: int) -> Path:
        return self._stem.with_name(f"{self._stem.name}-{self._size}-{piece}")

    @contextmanager
    def _open(self, piece: int) -> Iterator[BufferedReader]:
        try:
            with self._path(piece).open("rb") as file:
                yield file
        except (OSError, EOFError) as error:
            raise _lost(self._path(piece), str(error)) from error


def write_piece(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """Whole or not at all, even if two workers run the same task or the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as file:
        file.writelines(array.data for array in arrays)


def _take(buffers: list[Buffer], size: int) -> Entries:
    return Entries(*(buffer.take(size) for buffer in buffers))


def _fill(file: BufferedReader, offset: int, into: np.ndarray) -> None:
    file.seek(offset)
    if file.readinto(into.view(np.uint8).data) != into.nbytes:
        raise EOFError("it is too short")


def _lost(path: Path, cause: str) -> ShardifyError:
    return ShardifyError(
        f"The scratch data in {path} is missing or damaged ({cause}). Remove the job-* folder "
        "that holds it, and run the same command again."
    )


@kernel
def sort_by_row(
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    first: int,
    shift: int,
    starts: np.ndarray,
    out_rows: np.ndarray,
    out_columns: np.ndarray,
    out_values: np.ndarray,
) -> bool:
    """A stable counting sort on `(row - first) >> shift`. False if a key is out of range.

    `starts` comes as zeros, two more than there are keys, and leaves with each key's start.
    """
    for i in range(len(rows)):
        key = (rows[i] - first) >> shift
        if key < 0 or key >= len(starts) - 2:
            return False
        starts[key + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    for i in range(len(rows)):
        slot = np.uint64(((rows[i] - first) >> shift) + 1)
        at = np.uint64(starts[slot])
        starts[slot] += 1
        out_rows[at], out_columns[at], out_values[at] = rows[i], columns[i], values[i]
    return True
