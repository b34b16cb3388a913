"""The encode pass, which spills records, and reading them back.

A task writes one file, in segments that fit its memory. Each segment is sorted into the order in
which its samples will probably be stored, so that a tar's records are a few long reads. Only
speed depends on that guess.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardify._core.errors import DamageError, InputError, ShardifyError
from shardify._resolve.outcome import MITOCHONDRIAL, ColumnMap
from shardify._schema.fields import column_orders
from shardify._store.codec.decode import SLACK
from shardify._store.codec.pieces import Piece, join
from shardify._store.storage import File, LocalStorage, Ranges
from shardify._write.files import replacing
from shardify._write.job import Job, Task, first_rows
from shardify._write.records import (
    Records,
    as_declared,
    digests,
    encode_block,
    facts_dtype,
    reordered,
)

_MOST_SEGMENT = 512 << 20
_WRITE_BYTES = 2 << 20


def _name(task: int) -> str:
    return f"records-{task}.bin"


def batches(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Consecutive items that add up to at most `most`, or that stand alone."""
    ends, first = sizes.cumsum(dtype=np.int64), 0
    while first < len(sizes):
        last = max(int(ends.searchsorted(ends[first] - sizes[first] + most, "right")), first + 1)
        yield slice(first, last)
        first = last


class _Segments:
    def __init__(self, stream: BinaryIO, capacity: int) -> None:
        self._stream = stream
        self._buffer = np.empty(capacity, np.uint8)
        self._staging = np.empty(_WRITE_BYTES, np.uint8)
        self._used = 0
        self._facts: list[np.ndarray] = []
        self._hints: list[np.ndarray] = []
        self.written: list[np.ndarray] = []

    def add(self, records: Records, hints: np.ndarray) -> None:
        kept = np.flatnonzero(hints >= 0)
        facts, hints = records.facts[kept], hints[kept]
        size = int(facts["size"].sum(dtype=np.int64))
        if self._used + size > len(self._buffer):
            self.flush()
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        joined = join([piece.take(kept) for piece in records.pieces], self._buffer[self._used :])
        facts["digest"], facts["offset"] = digests(joined), joined.starts + self._used
        self._used += size
        self._facts.append(facts)
        self._hints.append(hints)

    def flush(self) -> None:
        if not self._facts:
            return
        facts, order = np.concatenate(self._facts), np.concatenate(self._hints).argsort()
        records = Piece(self._buffer, facts["offset"][order], facts["size"][order].astype(np.int64))
        facts["offset"][order] = self._stream.tell() + records.sizes.cumsum() - records.sizes
        for some in batches(records.sizes, _WRITE_BYTES):
            self._stream.write(join([records.take(some)], self._staging).buffer.data)
        self.written.append(facts)
        self._used, self._facts, self._hints = 0, [], []


def encode(task: Task) -> None:
    """Spill the task's candidates, and record their facts in input order."""
    job = task.job
    with replacing(Path(job.spill) / _name(task.number)) as stream:
        segments = _Segments(stream, min(job.memory // 3, _MOST_SEGMENT))
        for source, start, stop in job.stretches[task.number]:
            offset = int(first_rows(job.sizes)[source])
            hints, done = job.array("hints", slice(offset + start, offset + stop)), 0
            for records in _records(task, source, start, stop):
                own = hints[done : done + len(records.facts)]
                done += len(records.facts)
                if done <= len(hints):
                    segments.add(records, own)
            if done != len(hints):
                raise InputError(
                    f"{task.sources[source].name} gave {done:,} samples for rows {start:,} to "
                    f"{stop:,}. Its data and its obs must have the same length."
                )
        segments.flush()
    facts = np.concatenate([np.empty(0, facts_dtype(job.fields)), *segments.written])
    job.record("encode", task.number, facts=facts)


def _records(task: Task, number: int, start: int, stop: int) -> Iterator[Records]:
    job, source = task.job, task.sources[number]
    maps = {}
    for name, which in job.maps[number].items():
        targets, flags = job.array(f"map-{which}")
        if job.options["max_mito"] is None:
            flags &= ~MITOCHONDRIAL  # Nothing else needs their sum, which costs a pass.
        maps[name] = ColumnMap(targets, flags.astype(np.uint8))
    own = source.fields()
    orders = column_orders(own, job.fields)
    for block in source.read(start, stop, job.workspace(number)):
        task.check()
        ready = reordered(as_declared(block, own, source.name), orders)
        yield encode_block(ready, job.fields, maps, job.width, source.name)


def gather(job: Job, files: list[int], where: np.ndarray, buffer: np.ndarray) -> Piece:
    """Read back the records that `where` points to. `files` has each spill file's size."""
    order = np.lexsort((where["offset"], where["task"]))
    tasks, offsets, sizes = (
        where[key][order].astype(np.int64) for key in ("task", "offset", "size")
    )
    starts = sizes.cumsum() - sizes
    total = int(sizes.sum())
    if total + SLACK > len(buffer):
        buffer = np.empty(total + SLACK, np.uint8)
    follows = (np.diff(tasks) == 0) & (np.diff(offsets) == sizes[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    listed = [File(_name(task), size) for task, size in enumerate(files)]
    ranges = Ranges(listed, tasks[firsts], offsets[firsts], np.diff(starts[firsts], append=total))
    folder = LocalStorage(Path(job.spill), open_files=0)
    try:
        folder.fetch(ranges)(0, len(firsts), buffer)
    except DamageError:
        lost = [task for task in np.unique(tasks) if _size(job, task) != files[task]]
        raise (
            _forget(job, lost) if lost else ShardifyError(f"{job.spill} cannot be read.")
        ) from None
    altered = digests(Piece(buffer, starts, sizes)) != where["digest"][order]
    if altered.any():
        raise _forget(job, np.unique(tasks[altered]).tolist())
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return Piece(buffer, starts[back], sizes[back])


def is_spilled(job: Job, task: int) -> bool:
    """Whether an encode task has finished, and its file is still there."""
    result = job.result("encode", task)
    return result is not None and _size(job, task) == result["facts"]["size"].sum(dtype=np.int64)


def _size(job: Job, task: int) -> int:
    path = Path(job.spill) / _name(task)
    return path.stat().st_size if path.exists() else -1


def _forget(job: Job, tasks: list[int]) -> ShardifyError:
    for task in tasks:
        job.result_path("encode", task).unlink(missing_ok=True)
    return ShardifyError(
        f"{Path(job.spill) / _name(tasks[0])} was lost or altered after it was written. Run the "
        "same command again, or on a cluster the encode pass: only that piece is redone."
    )
