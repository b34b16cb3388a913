"""Reading a CSC or Matrix Market matrix cell by cell, in bounded memory and linear time.

This is a radix sort in two passes:

1. The prepare pass cuts the stored values into *pieces* that fit in memory. It sorts each piece by
   *bucket*, a range of consecutive cells, and writes it to a scratch file.
2. A reader takes the same few buckets from every piece, and sorts their values by cell.

Both sorts are stable, so a cell's values keep their stored order, whatever the memory limit.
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
from shardify._sources.cells.arrays import Buffer, SlicedArray
from shardify._sources.cells.matrices import Csr, Entries, ScatteredMatrix, spans_within

_SORT_IN_MEMORY = 1 << 21
"""A matrix of up to this many values is sorted by each reader itself, with no scratch files."""

_MAX_BUCKET_BITS = 8
_TABLE_ENTRIES = 1 << 20
"""The most bucket offsets, of all pieces together, that a reader holds at once."""


class Transposer:
    """Both passes for one matrix. The names of its scratch files start with `stem`.

    A piece's file holds each bucket's offset, then all rows, all columns and all values.
    """

    def __init__(self, matrix: ScatteredMatrix, memory: int, stem: Path) -> None:
        self.matrix, self.memory, self._stem = matrix, memory, stem
        self._stored = matrix.nonzeros()
        # A piece is held twice, before and after sorting, and the input has its buffers too.
        self._piece_size = max(1, memory // (4 * (8 + matrix.dtype.itemsize)))
        small = self._stored <= min(_SORT_IN_MEMORY, self._piece_size)
        self._pieces = 0 if small else -(-self._stored // self._piece_size)
        # A bucket is 2^bits cells, with room for them to be 8 times as deep as the mean.
        fit = self._piece_size * matrix.shape[0] // (8 * max(1, self._stored))
        self._bucket_bits = min(_MAX_BUCKET_BITS, (fit // 2).bit_length())
        self._buckets = -(-matrix.shape[0] >> self._bucket_bits)
        self._loaded, self._sorted = (
            [Buffer(dtype) for dtype in (np.int32, np.int32, matrix.dtype)] for _ in range(2)
        )

    @property
    def tasks(self) -> int:
        """The number of prepare tasks: one for each piece, or one in all for a text file."""
        return min(self._pieces, 1) if self.matrix.sequential else self._pieces

    def pieces(self, task: int) -> Iterator[tuple[Path, list[np.ndarray]]]:
        """The files that a task must write, each with its content."""
        start = task * self._piece_size
        stop = (
            self._stored if self.matrix.sequential else min(self._stored, start + self._piece_size)
        )
        for piece, entries in enumerate(self.matrix.entries(start, stop, self._piece_size), task):
            starts, entries = self._sort(entries, 0, self._buckets, self._bucket_bits)
            yield self._path(piece), [starts, *entries]

    def rows(self, start: int, stop: int) -> Iterator[SparseRows]:
        for first, last, entries in self._gather(start, stop) if start < stop else ():
            indptr, entries = self._sort(entries, first, last - first, 0)
            parts = map(SlicedArray, (indptr, entries.columns, entries.values))
            matrix = Csr(self.matrix.name, (last - first, self.matrix.shape[1]), *parts)
            yield from matrix.rows(max(start, first) - first, min(stop, last) - first, self.memory)

    def _gather(self, start: int, stop: int) -> Iterator[tuple[int, int, Entries]]:
        """Ranges of cells that cover `start` to `stop`, each with all of its entries."""
        if not self._pieces:
            whole = list(self.matrix.all_entries(max(1, self._stored)))
            yield 0, self.matrix.shape[0], whole[0] if whole else _entries_in(self._loaded, 0)
            return
        end, step = -(-stop >> self._bucket_bits), max(1, _TABLE_ENTRIES // self._pieces)
        for first in range(start >> self._bucket_bits, end, step):
            # table[piece, i] is where bucket `first + i` starts in that piece.
            table = np.empty((self._pieces, min(step, end - first) + 1), np.int64)
            for piece in range(self._pieces):
                with self._open(piece) as file:
                    _read_into(file, 8 * first, table[piece])
            for a, b in spans_within(table.sum(axis=0), self._piece_size):
                entries = self._load(table[:, a].tolist(), table[:, b].tolist())
                yield (first + a) << self._bucket_bits, (first + b) << self._bucket_bits, entries

    def _load(self, starts: list[int], stops: list[int]) -> Entries:
        """Read entries `starts[piece]` to `stops[piece]` of every piece."""
        entries, at = _entries_in(self._loaded, sum(stops) - sum(starts)), 0
        for piece, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            if start == stop:
                continue
            offset = 8 * (self._buckets + 1)
            length = min(self._piece_size, self._stored - piece * self._piece_size)
            with self._open(piece) as file:
                for array in entries:
                    _read_into(file, offset + start * array.itemsize, array[at : at + stop - start])
                    offset += length * array.itemsize
            at += stop - start
        return entries

    def _sort(
        self, entries: Entries, first: int, keys: int, shift: int
    ) -> tuple[np.ndarray, Entries]:
        """Sort by `(row - first) >> shift`. Return each key's offset, and the sorted entries."""
        starts, out = np.zeros(keys + 2, np.int64), _entries_in(self._sorted, len(entries.rows))
        if not sort_by_row(*entries, first, shift, starts, *out):
            raise _scratch_error(self._stem.parent, "a cell is out of place")
        return starts[:-1], out

    def _path(self, piece: int) -> Path:
        return self._stem.with_name(f"{self._stem.name}-{self._piece_size}-{piece}")

    @contextmanager
    def _open(self, piece: int) -> Iterator[BufferedReader]:
        try:
            with self._path(piece).open("rb") as file:
                yield file
        except (OSError, EOFError) as error:
            raise _scratch_error(self._path(piece), str(error)) from error


def write_piece(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """Write a piece atomically, even if two workers run the same task or the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as file:
        file.writelines(array.data for array in arrays)


def _entries_in(buffers: list[Buffer], size: int) -> Entries:
    return Entries(*(buffer.take(size) for buffer in buffers))


def _read_into(file: BufferedReader, offset: int, into: np.ndarray) -> None:
    file.seek(offset)
    if file.readinto(into.view(np.uint8).data) != into.nbytes:
        raise EOFError("it is too short")


def _scratch_error(path: Path, cause: str) -> ShardifyError:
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

    `starts` must be zeros, two more than there are keys. It is filled with each key's offset.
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
