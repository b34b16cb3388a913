"""Joining two long sequences of keys exactly, in bounded memory.

Both are divided into temporary files by a hash of the key, and Arrow then joins one pair of files
at a time. This is a partitioned hash join.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.blocks import code_type
from shardify._native.kernels import kernel
from shardify._tables.values import dense, distinct, text

ROWS_PER_FILE = 1 << 18
_MAX_FILES = 200  # They are all open at once, and some systems allow a process only 256.
_KEY = pa.large_binary()
_SCHEMA = pa.schema({"key": _KEY, "row": pa.int64()})

Keys = Iterable[pa.Array]
"""Consecutive blocks of keys, as `as_keys` makes them."""


def as_keys(values: pd.Series | pd.Index) -> pa.Array:
    """Return each value's text as bytes. A missing or empty value gives null."""
    series = dense(pd.Series(values.array, dtype=values.dtype, copy=False))
    keys = None
    if series.dtype.kind in "iu" or pd.api.types.infer_dtype(series) == "string":
        with contextlib.suppress(UnicodeError):
            keys = pa.array(series, from_pandas=True).cast(pa.large_string()).cast(_KEY)
    if keys is None:
        codes, seen = distinct(series)
        spelled = pa.array([text(value).encode(errors="surrogatepass") for value in seen], _KEY)
        keys = spelled.take(pa.array(codes, mask=codes < 0))
    keys = pc.if_else(pc.equal(pc.binary_length(keys), 0), None, keys)
    return keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys


def with_prefix(numbers: np.ndarray, keys: pa.Array) -> pa.Array:
    """Make one key of each number and key together."""
    return pc.binary_join_element_wise(as_keys(pd.Series(numbers)), keys, pa.scalar(b" ", _KEY))


def are_same(left: Keys, right: Keys) -> bool:
    """Whether two sequences of equal length have the same keys in the same order."""
    others, waiting = iter(right), pa.array([], _KEY)
    for block in left:
        while len(waiting) < len(block):
            waiting = pa.concat_arrays([waiting, next(others)])
        if not block.equals(waiting[: len(block)]):
            return False
        waiting = waiting[len(block) :]
    return True


class Joined(NamedTuple):
    """The result of `join`.

    Attributes:
        entries: For each wanted key, the first row of the table that has it, or -1.
        repeats: A pair (row, first row) for each later row of the table with such a key.
    """

    entries: np.ndarray
    repeats: np.ndarray


def join(wanted: Keys, count: int, table: Keys, rows: int, scratch: Path) -> Joined:
    """Find each of `count` wanted keys among the keys of a table's `rows` rows."""
    files = min(max(count, rows) // ROWS_PER_FILE + 1, _MAX_FILES)
    entries = np.full(count, -1, code_type(rows))
    repeats = []
    paths = (
        _partition(wanted, files, scratch / "wanted"),
        _partition(table, files, scratch / "keys"),
    )
    for wanted_path, table_path in zip(*paths, strict=True):
        (keys, places), (table_keys, table_rows) = _take_file(wanted_path), _take_file(table_path)
        found = pc.index_in(keys, table_keys).fill_null(-1).to_numpy()
        entries[places] = np.append(table_rows, -1)[found]
        firsts = pc.index_in(table_keys, table_keys).to_numpy()
        later = np.flatnonzero(firsts != np.arange(len(firsts)))
        later = later[np.isin(firsts[later], found)]
        repeats.append(np.column_stack([table_rows[later], table_rows[firsts[later]]]))
    return Joined(entries, np.concatenate(repeats))


def _partition(keys: Keys, files: int, folder: Path) -> list[Path]:
    """Write each key, with its place in the sequence, to the file that its hash chooses."""
    folder.mkdir()
    paths, start = [folder / str(number) for number in range(files)], 0
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(path.open("wb")) for path in paths]
        writers = [stack.enter_context(pa.ipc.new_stream(stream, _SCHEMA)) for stream in streams]
        for block in keys:
            places = pa.array(np.arange(start, start + len(block)))
            batch = pa.record_batch([block, places], schema=_SCHEMA).drop_null()
            numbers = (_hashes(batch["key"]) % files).astype(np.int16)
            batch, counts = batch.take(numbers.argsort(kind="stable")), np.bincount(numbers)
            for writer, end, count in zip(writers, counts.cumsum(), counts, strict=False):
                writer.write_batch(batch.slice(end - count, count))
            start += len(block)
    return paths


def _hashes(keys: pa.Array) -> np.ndarray:
    _, offsets, data = keys.buffers()
    edges = np.frombuffer(offsets, np.int64)[keys.offset :][: len(keys) + 1]
    hashes = np.empty(len(keys), np.uint32)
    _fnv_hashes(np.frombuffer(data or b"", np.uint8), edges, hashes)
    return hashes


@kernel
def _fnv_hashes(data: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Write the 32-bit FNV-1a hash of each `data[edges[i] : edges[i + 1]]`."""
    for i in range(len(out)):
        value = 0x811C9DC5
        for at in range(edges[i], edges[i + 1]):
            value = (value ^ data[at]) * 0x01000193 & 0xFFFFFFFF
        out[i] = value


def _take_file(path: Path) -> tuple[pa.Array, np.ndarray]:
    """Read a file of `_partition`, and remove it."""
    with pa.OSFile(str(path)) as file:
        table = pa.ipc.open_stream(file).read_all()
    path.unlink()
    return table["key"].combine_chunks(), table["row"].to_numpy()
