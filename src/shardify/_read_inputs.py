"""The reader with which a loader streams cells from inputs that have not been converted.

It encodes rows as the converter would, so that collators get exactly what shards would give.
"""

import copy
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardify._core.cleanup import finalize_here
from shardify._core.errors import InputError
from shardify._core.urls import remote_access, servers
from shardify._loading.readers import Reader, WindowRequest, already_read
from shardify._resolve.outcome import Outcome
from shardify._resolve.resolver import Resolver
from shardify._schema.fields import column_orders
from shardify._sources.base import Source, Workspace
from shardify._store.codec import row_codec
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece, join
from shardify._write.passes.records import as_declared, encode_block, reordered

_MEMORY = 256 << 20
"""What a source may hold while it reads or transposes."""


class _Encoded(NamedTuple):
    """The records of consecutive rows of one source, and what encoding found out about them."""

    rows: range
    records: Piece
    info: np.ndarray


class _Scratch:
    """A temporary folder, which goes with the object that made it. A pickled copy only names it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="shardify-"))
        finalize_here(self, partial(shutil.rmtree, self.path, ignore_errors=True))


class InputReader(Reader):
    """Reads the sources front to back. A sample's number is its row, counted through them all.

    Build it inside the `remote_access` in which the sources were opened.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        resolver: Resolver,
        outcome: Outcome,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._labels = outcome.assignment.labels.astype(np.int64)
        super().__init__(sum(source.nbytes() for source in sources) // len(self._labels))
        genes = resolver.vocabulary
        self._sources, self._fields = sources, tuple(resolver.fields)
        self._edges = np.cumsum([0, *resolver.sizes])
        self._maps, self._width = (
            (genes.maps, len(genes.var)) if genes else ([{}] * len(sources), 0)
        )
        self._panels, self._values = np.array(outcome.source_panels), outcome.schema.values
        self._access = storage_options, servers()
        self._scratch: _Scratch | None = None
        self._prepare()

    def open(self) -> "InputReader":
        if self._scratch and not self._scratch.path.exists():
            with remote_access(*self._access):
                self._prepare()  # This is a pickled copy, which has outlived its original.
        opened = copy.copy(self)
        opened._lock = threading.Lock()
        return opened

    # Only an open reader has these: the blocks still to come from one source, and the last one.
    _lock: threading.Lock
    _stream: Generator[_Encoded, None, None] | None = None
    _block: _Encoded | None = None
    _is_closed = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end_stream()

    def request(self, numbers: np.ndarray) -> WindowRequest:
        """Read and encode the rows at once."""
        rows, picks = np.unique(numbers, return_inverse=True)
        buffers, measures = [], []
        with self._lock, remote_access(*self._access):
            for own in np.split(rows, np.flatnonzero(np.diff(self._source_of(rows))) + 1):
                for block in self._blocks_with(own):
                    bounds = own.searchsorted([block.rows.start, block.rows.stop])
                    wanted = own[slice(*bounds)] - block.rows.start
                    buffers.append(join([block.records.take(wanted)]).buffer)
                    measures.append(block.info[wanted])
            if self._is_closed:  # The iteration has been stopped since this read was queued.
                self._end_stream()
        info = np.concatenate(measures)
        self._check_counts(rows, info)
        data = np.concatenate([*buffers, np.zeros(SLACK, np.uint8)])
        records = Piece.of_ends(data, info["size"].cumsum())
        start = partial(already_read, SampleBuffer.of_records(records, MemberSlots(self._fields)))
        labels, totals = self._labels[numbers], info["total"][picks]
        return WindowRequest(picks, numbers, labels, totals, self._panels_of, start)

    def _prepare(self) -> None:
        """Transpose the matrices that cannot be read by row, into temporary files."""
        tasks = [source.preparations(_MEMORY) for source in self._sources]
        self._scratch = _Scratch() if any(tasks) else None
        for number, source in enumerate(self._sources):
            for task in range(tasks[number]):
                source.prepare(task, self._workspace(number))

    def _workspace(self, number: int) -> Workspace:
        return Workspace(_MEMORY, (self._scratch.path if self._scratch else Path()) / str(number))

    def _source_of(self, rows: Any) -> Any:
        return self._edges.searchsorted(rows, "right") - 1

    def _panels_of(self, rows: np.ndarray) -> np.ndarray:
        return self._panels[self._source_of(rows)]

    def _blocks_with(self, rows: np.ndarray) -> Iterator[_Encoded]:
        """Yield the blocks that hold these ascending rows of one source."""
        number, start, stop = self._source_of(rows[0]), int(rows[0]), int(rows[-1]) + 1
        if len(rows) < stop - start and self._sources[number].seekable():
            wanted = np.zeros(stop - start, bool)
            wanted[rows - start] = True
            yield from self._encoded(number, start, stop, wanted)
            return
        # Go on from the last window if possible, since starting again can cost a whole file.
        if not (self._block and self._edges[number] <= self._block.rows.start <= start):
            self._end_stream()
            self._stream = self._encoded(number, start, int(self._edges[number + 1]))
            self._block = next(self._stream)
        assert self._stream
        yield self._block
        while self._block.rows.stop < stop:
            self._block = next(self._stream)
            yield self._block

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = self._block = None

    def _encoded(
        self, number: int, row: int, stop: int, wanted: np.ndarray | None = None
    ) -> Generator[_Encoded, None, None]:
        """Yield rows of one source in blocks. Those that are not `wanted` may be empty."""
        source, first = self._sources[number], int(self._edges[number])
        declared, maps = source.fields(), self._maps[number]
        orders = column_orders(declared, self._fields)
        workspace = replace(self._workspace(number), wanted=wanted)
        for block in source.read(row - first, stop - first, workspace):
            ready = reordered(as_declared(block, declared, source.name), orders)
            pieces, info = encode_block(ready, self._fields, maps, self._width, source.name)
            yield _Encoded(range(row, row + len(info)), join(pieces), info)
            row += len(info)
        if row < stop:
            raise InputError(
                f"{source.name} has fewer cells than its obs has rows. Write it again."
            )

    def _check_counts(self, rows: np.ndarray, info: np.ndarray) -> None:
        not_counts = info["needs"][:, :1].sum(axis=1) & (row_codec.NEGATIVE | row_codec.FRACTIONAL)
        if self._values == "counts" and not_counts.any():
            row = rows[not_counts.argmax()]
            number = self._source_of(row)
            raise InputError(
                f"Row {row - self._edges[number]:,} of {self._sources[number].name} holds values "
                "that are not counts. Name the counts with layer=."
            )
