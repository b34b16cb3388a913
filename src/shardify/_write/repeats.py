"""Keeping an append from storing what the shard set already holds.

Before any sample is read, `leave_out_stored` knows whole inputs by their files. Once the samples
are encoded, `check_samples_are_new` knows them by their content.
"""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._resolve.diagnostics import Problems
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Source
from shardify._sources.discover import Discovery, describe
from shardify._sources.records.files import FilesSource
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.manifest import InputRecord, Part
from shardify._store.shard_set import catalog_of, open_shards
from shardify._store.sweep import block_samples, read_block
from shardify._store.tables import read_named_obs
from shardify._write.job import Job, first_rows
from shardify._write.spill import batches, gather

_SPOTS, _SPOT_BYTES = 16, 1 << 16
_BLOCK_BYTES = 16 << 20


class _Stored(NamedTuple):
    """An input of the shard set, with its rows in its part and the first row of that part."""

    input: InputRecord
    part: Part
    rows: slice
    offset: int


def _stored_inputs(parts: Sequence[Part]) -> Iterator[_Stored]:
    for part, offset in zip(parts, first_rows([p.samples for p in parts]).tolist(), strict=False):
        for old, end in zip(part.sources, accumulate(s.samples for s in part.sources), strict=True):
            if old.samples:
                yield _Stored(old, part, slice(end - old.samples, end), offset)


def locate(source: Source) -> tuple[str | None, int]:
    """Where a source's files are, and their size."""
    files = [Path(path).resolve() for path in source.files()]
    if not files:
        return None, 0
    place = files[0] if len(files) == 1 else Path(os.path.commonpath(files))
    return str(place), sum(path.stat().st_size for path in files)


def input_digest(source: Source, samples: str) -> str:
    """`SAMPLES-FILE`. One knows an input that was saved anew, the other one filtered otherwise."""
    return f"{samples[:16]}-{_file_digest(source)}"


def _file_digest(source: Source) -> str:
    """Of the sizes of an input's files, and of some bytes from them, taken end to end.

    Empty for a list, a folder of samples or a Python object, whose `files()` do not define them.
    """
    if isinstance(source, FilesSource) or not describe(source):
        return ""
    files = source.files()
    sizes = [file.stat().st_size for file in files]
    edges = first_rows(sizes).tolist()
    hashed = hashlib.sha256(",".join(map(str, sizes)).encode())
    for spot in range(_SPOTS):
        start = max(edges[-1] - _SPOT_BYTES, 0) * spot // (_SPOTS - 1)
        stop = min(start + _SPOT_BYTES, edges[-1])
        for number in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            with files[number].open("rb") as stream:
                stream.seek(max(start - edges[number], 0))
                hashed.update(stream.read(stop - max(start, edges[number])))
    return hashed.hexdigest()[:16]


def _repeated(name: str, old: InputRecord, out: object) -> InputError:
    return InputError(f"{name} is already in {out}, as {old.name!r}. Leave it out of the inputs.")


def leave_out_stored(
    discovery: Discovery,
    given: Sequence[Path],
    out: Path,
    parts: Sequence[Part],
    problems: list[str] | None = None,
) -> Discovery:
    """Take from a folder or a list only the files that `parts` do not hold.

    It is an error if one of the `given` paths has nothing new.
    """
    catalog, stored = catalog_of(open_shards(out)), list(_stored_inputs(parts))
    by_digest: dict[str, list[InputRecord]] = {}
    for old in stored:
        by_digest.setdefault(old.input.digest.partition("-")[2], []).append(old.input)
    by_digest.pop("", None)
    named, fresh, fresh_paths = set(given), [], set()
    repeats: list[tuple[Source, InputRecord, Path | None]] = []
    for source in discovery.sources:
        place, origin = locate(source)[0], _origin(source, named)
        same = by_digest.get(_file_digest(source), [])
        if not catalog.width:  # Other samples take their class from where their file lies.
            same = [old for old in same if old.path == place]
        if isinstance(source, FilesSource):
            earlier = [old for old in stored if old.input.path == place]
            if (rest := _new_files(source, earlier, catalog)) is None:
                same = [earlier[-1].input]
            else:
                source = rest
        if same:
            repeats.append((source, same[0], origin))
        else:
            fresh.append(source)
            fresh_paths.add(origin)
    refused = [(source, old) for source, old, origin in repeats if origin not in fresh_paths]
    for source, earlier_input in refused:
        Problems(problems).report(_repeated(source.name, earlier_input, out))
    if refused:
        return discovery
    if repeats:
        warn(f"Left out, being already in {out}: {listing(s.name for s, _, _ in repeats)}.")
    return replace(discovery, sources=fresh)


def _origin(source: Source, given: set[Path]) -> Path | None:
    """The path, among those given, that a source was found at or under."""
    for file in map(Path, source.files()[:1] if describe(source) else ()):
        return next((path for path in (file, *file.parents) if path in given), file)
    return None


def _new_files(
    source: FilesSource, earlier: Sequence[_Stored], catalog: Catalog
) -> FilesSource | None:
    """Less the files that are stored under the same name with the same bytes. None if all are."""
    if not earlier:
        return source
    names, sizes = source.obs().index, dict[str, int]()
    fields = [field for field in catalog.manifest.fields if field.name == source.fields()[0].name]
    for old in earlier if fields else ():
        old_names = read_named_obs(catalog, old.part, []).index[old.rows]
        shared = np.flatnonzero(old_names.isin(names))
        blocks = _read_stored(catalog, old.offset + old.rows.start + shared)
        contents = (data for scanned, picks in blocks for data in scanned.listed(fields[0], picks))
        for name, data in zip(old_names[shared], contents, strict=True):
            if name not in sizes and source.content(name) == data:
                sizes[name] = len(data)
        # What a filter dropped then is not stored, but it is not new either.
        if len(names) == old.input.read and old_names.isin(sizes).all():
            return None
    if names.isin(sizes).all():
        return None
    if sizes:
        warn(
            f"{len(sizes):,} of the {len(names):,} files of {source.name} are already in "
            f"{catalog.storage.url()}, and are left out: {listing(sizes, 3)}."
        )
    return source.without(sizes.keys(), sum(sizes.values()))


def check_samples_are_new(
    job: Job,
    inputs: Sequence[InputRecord],
    obs: pd.DataFrame,
    where: np.ndarray,
    spill_sizes: list[int],
) -> None:
    """Refuse an input whose samples are all stored, and warn if some are.

    `obs` and `where` describe the new samples in the inputs' order.
    """
    catalog = catalog_of(open_shards(job.out))
    stored = list(_stored_inputs(catalog.manifest.parts))
    by_samples = {old.input.digest.partition("-")[0]: old.input for old in stored}
    for new in inputs:
        if same := by_samples.get(new.digest.partition("-")[0]):
            raise _repeated(new.name, same, job.out)

    latest = {old.input.path: old for old in stored if old.input.path}
    edges = first_rows([new.samples for new in inputs])
    old_rows, named_alike = _named_alike(catalog, obs)
    compared = named_alike.copy()
    for new, start, stop in zip(inputs, edges, edges[1:], strict=False):
        # In a folder that was converted before, the same files may have new names.
        if not job.width and new.path and (old := latest.get(new.path)):
            old_rows.append(old.offset + np.arange(old.rows.start, old.rows.stop))
            compared[start:stop] = True
    if not compared.any():
        return
    fields = [f for f in catalog.manifest.fields if not job.width or f.name == MATRIX]
    old_blocks = _read_stored(catalog, np.unique(np.concatenate(old_rows)))
    new_blocks = _read_spilled(job, where[compared], spill_sizes)
    repeated = np.zeros(len(obs), bool)
    known = _hashes(old_blocks, fields, job.width)
    repeated[compared] = np.isin(_hashes(new_blocks, fields, job.width), known)
    for new, start, stop in zip(inputs, edges, edges[1:], strict=False):
        old = latest.get(new.path or "")
        if old and new.samples and (repeated & named_alike)[start:stop].all():
            raise _repeated(new.name, old.input, job.out)
    if repeated.any():
        warn(
            f"{repeated.sum():,} of the {len(obs):,} new samples have the same content as one that "
            f"{job.out} already holds, and are stored again: {listing(obs.index[repeated], 3)}. "
            "If they are copies, convert everything again without them, with --overwrite."
        )


def _named_alike(catalog: Catalog, obs: pd.DataFrame) -> tuple[list[np.ndarray], np.ndarray]:
    """The stored rows that have a new sample's name, and which of the new samples those are.

    Barcodes recur from run to run, so cells must have the same total and number of genes too.
    """
    columns = ["_total_counts", "_n_genes"] if catalog.width else []

    def keys(frame: pd.DataFrame) -> np.ndarray:
        numbers = frame[columns].astype(np.float64).assign(name=frame.index.astype(str))
        return pd.util.hash_pandas_object(numbers, index=False).to_numpy()

    new, rows, alike = keys(obs), [], np.zeros(len(obs), bool)
    for part, offset in zip(catalog.manifest.parts, catalog.part_edges, strict=False):
        frame = read_named_obs(catalog, part, columns)
        shared = np.flatnonzero(frame.index.astype(str).isin(obs.index.astype(str)))
        old = keys(frame.iloc[shared])
        rows.append(offset + shared[np.isin(old, new)])
        alike |= np.isin(new, old)
    return rows, alike & (obs["_n_genes"].to_numpy() > 0 if columns else True)


_Blocks = Iterator[tuple[SampleBuffer, np.ndarray]]


def _read_stored(catalog: Catalog, rows: np.ndarray) -> _Blocks:
    storage, step = catalog.storage.fresh(), block_samples(catalog)
    try:
        for first in range(0, len(rows), step):
            positions = catalog.positions_in_order(storage, "all", rows[first : first + step])
            yield read_block(catalog, storage, positions)[:2]
    finally:
        storage.close()


def _read_spilled(job: Job, where: np.ndarray, spill_sizes: list[int]) -> _Blocks:
    for some in batches(where["size"], _BLOCK_BYTES):
        records = gather(job, spill_sizes, where[some], np.empty(0, np.uint8))
        yield (
            SampleBuffer.of_records(records, MemberSlots(job.fields)),
            np.arange(len(records.sizes)),
        )


def _hashes(blocks: _Blocks, fields: Sequence[Field], width: int) -> np.ndarray:
    """Of each sample's values, however they are encoded. They hold only within this process."""
    hashes: list[int] = []
    for scanned, picks in blocks:
        columns = [_values(scanned, field, picks, width) for field in fields]
        hashes += map(hash, zip(*columns, strict=True))
    return np.array(hashes, np.int64)


def _values(
    scanned: SampleBuffer, field: Field, picks: np.ndarray, width: int
) -> list[bytes | None]:
    if field.kind != "sparse":
        values = scanned.listed(field, picks)
        return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]
    rows = scanned.sparse(field, picks, width, np.float64)
    spans = map(slice, rows.indptr, rows.indptr[1:])
    return [rows.indices[span].tobytes() + rows.values[span].tobytes() for span in spans]
