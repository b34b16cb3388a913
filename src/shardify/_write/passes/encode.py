"""The encode pass, which writes every sample to the spill, and reading the spill back.

A task turns its rows into records (see `records`) and writes them to one file, in segments that
fit its memory. Each segment is sorted by the samples' likely positions (`job.HINTS`), so that the
write pass gets the records of one tar in a few long reads. A wrong hint costs only speed.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardify._core.errors import DamageError, InputError, ShardifyError
from shardify._core.units import counted
from shardify._resolve.outcome import MITOCHONDRIAL, ColumnMap
from shardify._schema.fields import column_orders, graph_field_names
from shardify._sources.base import Block, Source
from shardify._sources.stored.shards import ShardsInput
from shardify._store.codec.decode import SLACK
from shardify._store.codec.pieces import Piece, join
from shardify._store.local import LocalStorage
from shardify._store.storage import File, Ranges
from shardify._write.job import HINTS, Job, Task, UnfinishedTask, edges_of
from shardify._write.output_folder import create_file
from shardify._write.passes import stored_inputs
from shardify._write.passes.records import (
    Records,
    as_declared,
    block_length,
    encode_block,
    hash_records,
    reordered,
)

LOCATION = np.dtype(
    [
        ("row", "<i8"),  # The sample's row in the shard set.
        ("offset", "<i8"),  # Where its record starts in the spill file.
        ("digest", "<u8"),  # The hash of the record.
        ("label", "<i4"),  # The code of its class.
        ("task", "<i4"),  # The encode task whose spill file holds the record.
        ("size", "<i4"),  # The record's size in bytes.
    ]
)
"""Where a sample's record is in the spill, and what its tar needs besides the record."""

_INFO_BYTES = 256
"""The memory that a record's info takes while a segment is sorted, all copies included."""

_MAX_SEGMENT_BYTES = 512 << 20
_WRITE_BYTES = 2 << 20


def slices_by_size(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Cut items into slices whose sizes add up to at most `limit`. A larger item stands alone."""
    ends, start = sizes.cumsum(dtype=np.int64), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def encode(task: Task) -> None:
    """Spill the task's rows that may be kept. Its result is the info of each segment."""
    job = task.job
    with (
        job.result_writer("encode", task.number) as save,
        create_file(_spill_file(job, task.number), durable=False) as stream,
    ):
        writer = _SpillWriter(stream, min(job.memory // 3, _MAX_SEGMENT_BYTES), save)
        for source, start, stop in job.row_ranges[task.number]:
            for rows, hints, records in _read_records(task, source, start, stop):
                records.info["row"], records.info["task"] = rows, task.number
                writer.add(records, hints)
        writer.flush()


def _read_records(
    task: Task, number: int, start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray, Records]]:
    """Read a range of source `number`. Yield each block's input rows, hints and records."""
    job, source = task.job, task.sources[number]
    maps = {}
    for field, map_number in job.maps[number].items():
        targets, flags = job.load_array(f"map-{map_number}")
        if job.options.filters.max_mito is None:
            flags &= ~MITOCHONDRIAL  # Only that filter needs their sum, which costs time.
        maps[field] = ColumnMap(targets, flags.astype(np.uint8))
    declared = source.fields()
    orders = column_orders(declared, job.fields)
    # The fields of `--obsp` are added later, once it is known which cells are kept.
    later = [name for key in job.options.read.obsp for name in graph_field_names(key)]
    fields = [field for field in job.fields if field.name not in later]
    if isinstance(source, ShardsInput):
        blocks = stored_inputs.read_positions(job, number, source, start, stop)
    else:
        blocks = _read_rows(job, number, source, start, stop)
    for rows, hints, block in blocks:
        task.raise_if_stopped()
        ready = reordered(as_declared(block, declared, source.name), orders)
        yield rows, hints, encode_block(ready, fields, maps, job.width, source.name)


def _read_rows(
    job: Job, number: int, source: Source, start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray, Block]]:
    """Yield the blocks of consecutive rows of a source, each after its input rows and hints."""
    first, done = int(edges_of(job.sizes)[number]) + start, 0
    hints = job.load_array(HINTS, slice(first, first + stop - start))
    wanted = hints >= 0
    workspace = replace(job.workspace(number), wanted=None if wanted.all() else wanted)
    for block in source.read(start, stop, workspace):
        rows = first + done + np.arange(block_length(block))
        done += len(rows)
        if done <= len(wanted):
            yield rows, hints[done - len(rows) : done], block
    if done != len(wanted):
        raise InputError(
            f"{source.name} gave {counted(done, 'sample')} for rows {start:,} to {stop:,}. Its "
            "data and its obs must have the same length."
        )


class _SpillWriter:
    """Collects records in a buffer, and writes the buffer as one sorted segment when it is full.

    `save(name, info)` is given the info of each segment.
    """

    def __init__(
        self, stream: BinaryIO, capacity: int, save: Callable[[str, np.ndarray], None]
    ) -> None:
        self._stream, self._save, self._capacity = stream, save, capacity
        self._buffer = np.empty(capacity, np.uint8)
        self._write_buffer = np.empty(_WRITE_BYTES, np.uint8)
        self._used = self._count = 0
        self._info: list[np.ndarray] = []
        self._hints: list[np.ndarray] = []

    def add(self, records: Records, hints: np.ndarray) -> None:
        """Add the records whose hint is not -1."""
        kept = np.flatnonzero(hints >= 0)
        if not len(kept):
            return
        info, hints = records.info.take(kept), hints[kept]
        size = int(info["size"].sum(dtype=np.int64))
        if self._used + size + _INFO_BYTES * (self._count + len(kept)) > self._capacity:
            self.flush()
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        joined = join([piece.take(kept) for piece in records.pieces], self._buffer[self._used :])
        # The offsets count from the start of the buffer, until `flush` moves them to the file.
        info["digest"], info["offset"] = hash_records(joined), joined.starts + self._used
        self._used, self._count = self._used + size, self._count + len(kept)
        self._info.append(info)
        self._hints.append(hints)

    def flush(self) -> None:
        if not self._info:
            return
        info, order = np.concatenate(self._info), np.concatenate(self._hints).argsort()
        records = Piece(self._buffer, info["offset"][order], info["size"][order].astype(np.int64))
        info["offset"][order] = self._stream.tell() + records.sizes.cumsum() - records.sizes
        self._save(f"segment-at-{self._stream.tell()}", info)
        for chunk in slices_by_size(records.sizes, _WRITE_BYTES):
            self._stream.write(join([records.take(chunk)], self._write_buffer).buffer.data)
        self._used, self._count, self._info, self._hints = 0, 0, [], []


def saved_info(job: Job, task: int) -> Iterator[np.ndarray]:
    """Yield the info of the rows that a task has encoded, one segment at a time."""
    return (info for _, info in job.result_arrays("encode", task))


def is_encoded(job: Job, task: int) -> bool:
    """Whether an encode task has finished, and its spill file is still there."""
    try:
        spilled = sum(int(info["size"].sum(dtype=np.int64)) for info in saved_info(job, task))
    except UnfinishedTask:
        return False
    return _size_on_disk(job, task) == spilled


def read_spill(
    job: Job, spill_sizes: list[int], locations: np.ndarray, buffer: np.ndarray
) -> Piece:
    """Read the records at `locations`, into `buffer` if they fit, and check their hashes."""
    # Read in the order of the files, with one read for each series of adjacent records.
    order = np.lexsort((locations["offset"], locations["task"]))
    tasks, offsets, sizes = (
        locations[key][order].astype(np.int64) for key in ("task", "offset", "size")
    )
    starts, total = sizes.cumsum() - sizes, int(sizes.sum())
    if total + SLACK > len(buffer):
        buffer = np.empty(total + SLACK, np.uint8)
    adjacent = (np.diff(tasks) == 0) & (np.diff(offsets) == sizes[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~adjacent]))
    files = [File(_spill_name(task), size) for task, size in enumerate(spill_sizes)]
    ranges = Ranges(files, tasks[firsts], offsets[firsts], np.diff(starts[firsts], append=total))
    try:
        LocalStorage(Path(job.spill), open_files=0).fetch(ranges)(0, len(firsts), buffer)
    except DamageError:
        lost = [task for task in np.unique(tasks) if _size_on_disk(job, task) != spill_sizes[task]]
        if lost:
            _mark_unfinished_and_raise(job, lost)
        raise ShardifyError(f"{job.spill} cannot be read.") from None
    altered = hash_records(Piece(buffer, starts, sizes)) != locations["digest"][order]
    if altered.any():
        _mark_unfinished_and_raise(job, np.unique(tasks[altered]).tolist())
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return Piece(buffer, starts[inverse], sizes[inverse])


def _spill_name(task: int) -> str:
    return f"records-{task}.bin"


def _spill_file(job: Job, task: int) -> Path:
    return Path(job.spill) / _spill_name(task)


def _size_on_disk(job: Job, task: int) -> int:
    path = _spill_file(job, task)
    return path.stat().st_size if path.exists() else -1


def _mark_unfinished_and_raise(job: Job, tasks: list[int]) -> None:
    """The spill files of these encode tasks are damaged, so the next run must repeat the tasks."""
    for task in tasks:
        job.result_path("encode", task).unlink(missing_ok=True)
    raise ShardifyError(
        f"{_spill_file(job, tasks[0])} was lost or altered after it was written. Run the "
        "same command again, or on a cluster the encode pass: only that piece is redone."
    ) from None
