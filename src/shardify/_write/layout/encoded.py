"""What the encode pass found out about every input row, collected in one temporary file."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa

from shardify._core.blocks import block_count, block_number, row_blocks
from shardify._core.scratch import Buckets
from shardify._resolve.outcome import Measures
from shardify._sources.base import Source
from shardify._sources.cells.source import CellSource
from shardify._sources.stored.base import StoredInput
from shardify._store.codec import row_codec
from shardify._store.codec.pieces import Piece
from shardify._write.job import Job, edges_of
from shardify._write.layout.scattering import ScatteredArray
from shardify._write.passes import encode, stored_inputs
from shardify._write.passes.records import info_dtype

_MEASURES = np.dtype([("total", "<f8"), ("genes", "<i4"), ("mito", "<f8"), ("content", "<u8")])


class EncodedInfo:
    """The info of each input row (see `records.info_dtype`). A row that was not encoded has zeros.

    Building it lets each source warn if its cells without any gene have values in another matrix.

    Attributes:
        spill_sizes: The size of each encode task's spill file.
        hashes: For each source, a SHA-256 that has been given the digests of its rows.
    """

    def __init__(self, job: Job, sources: Sequence[Source]) -> None:
        self._job, self._dtype, size = job, info_dtype(job.fields), sum(job.sizes)
        self.spill_sizes = [0] * len(job.row_ranges)
        self.hashes = [hashlib.sha256() for _ in sources]
        self._values = ["counts"] * len(sources)
        self._blocks = Buckets(self._dtype, block_count(size), job.scratch)

        # A task that reads a shard set has rows from all over it, so they are sorted first.
        by_row = ScatteredArray(self._dtype, size, job.scratch)
        for task in range(len(job.row_ranges)):
            for info in encode.saved_info(job, task):
                by_row.set(info["row"], info)
                self.spill_sizes[task] += int(info["size"].sum(dtype=np.int64))
        empty_cells: list[np.ndarray] = []
        for rows in row_blocks(size):
            info = by_row.read(rows)
            for number, first, own in self._by_source(info, rows):
                source = sources[number]
                if isinstance(source, StoredInput):
                    stored_inputs.restore_measures(job, number, source, first, own)
                self._summarise(number, own)
                if isinstance(source, CellSource):
                    is_empty = (own["size"] > 0) & (own["genes"] == 0)
                    empty_cells.append((first + np.flatnonzero(is_empty)).astype(np.int32))
                    if first + len(own) == job.sizes[number]:
                        if len(empty := np.concatenate(empty_cells)):
                            source.report_empty_cells(empty)
                        empty_cells = []
            info = info.take(np.flatnonzero(info["size"]))
            is_its_block = np.arange(block_count(size)) == block_number(rows.start)
            self._blocks.add_sorted(info, len(info) * is_its_block)

    def read(self, rows: slice) -> np.ndarray:
        """Return one of `row_blocks`."""
        encoded = self._blocks.read(block_number(rows.start))
        if len(encoded) == rows.stop - rows.start:
            return encoded
        info = np.zeros(rows.stop - rows.start, self._dtype)
        info[encoded["row"] - rows.start] = encoded
        return info

    def measures(self) -> Measures:
        """Return what the resolver needs."""
        read = lru_cache(1)(self._read_measures)  # Several columns are taken from each block.
        return Measures(lambda r: read(r.start, r.stop), tuple(self._values), self._job.scratch)

    def _read_measures(self, start: int, stop: int) -> np.ndarray:
        info = self.read(slice(start, stop))
        measures = np.empty(len(info), _MEASURES)
        for key in ("total", "genes", "mito"):
            measures[key] = info[key]
        # Where the samples are cells, the matrix is the first sparse field.
        has_values = info["nonzeros"][:, 0] > 0 if self._job.width else info["payload"] > 0
        measures["content"] = np.where(has_values, info["digest"], np.uint64(0))
        measures.flags.writeable = False
        return measures

    def _by_source(self, info: np.ndarray, rows: slice) -> Iterator[tuple[int, int, np.ndarray]]:
        """Cut a block into each source's rows. Yield its number, its first row and their info."""
        edges = edges_of(self._job.sizes)
        cuts = edges.clip(rows.start, rows.stop)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            own = info[cuts[number] - rows.start : cuts[number + 1] - rows.start]
            yield number, int(cuts[number] - edges[number]), own

    def _summarise(self, number: int, info: np.ndarray) -> None:
        self.hashes[number].update(info["digest"].tobytes())
        if (info["needs"][:, :1] & (row_codec.NEGATIVE | row_codec.FRACTIONAL)).any():
            self._values[number] = "other"


def name_texts(index: pd.Index) -> pa.Array:
    """Return samples' names as text."""
    texts = pa.array(index if isinstance(index.dtype, pd.StringDtype) else index.map(str))
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    return texts.cast(pa.large_string()).fill_null("")


def as_piece(texts: pa.Array) -> Piece:
    """Return the bytes of an array of large strings, without a copy."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return Piece(np.frombuffer(data or b"", np.uint8), edges[:-1], np.diff(edges))
