"""Keeping an append from storing what the shard set already holds. There are two checks.

Before any sample is read, `leave_out_stored` recognises whole inputs by their files. After the
encode pass, `check_samples_are_new` recognises samples by their content.

For both, the manifest records a digest of each input, of the form `SAMPLES-FILES`. The hash of
its samples matches even if the input was saved again in another form. The hash of its files
matches even if the input is now filtered differently.
"""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._core.urls import UrlPath, as_path
from shardify._resolve.diagnostics import Problems
from shardify._schema.fields import MATRIX, Field
from shardify._sources.base import Source
from shardify._sources.cells.source import CellFile
from shardify._sources.discover import Discovery, describe
from shardify._sources.records.files import FilesSource
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.manifest import InputRecord, Part
from shardify._store.reader import block_samples, read_block
from shardify._store.shard_set import catalog_of, open_shards
from shardify._store.tables import read_named_obs
from shardify._write.job import Job, edges_of
from shardify._write.passes.encode import read_spill, slices_by_size

_HASHED_BLOCKS, _HASHED_BLOCK_BYTES = 16, 1 << 16
_SPILL_READ_BYTES = 16 << 20


class _StoredInput(NamedTuple):
    """An input of the shard set. `rows` counts inside its part, which starts at `part_start`."""

    record: InputRecord
    part: Part
    rows: slice
    part_start: int


def _stored_inputs(parts: Sequence[Part]) -> Iterator[_StoredInput]:
    part_start = 0
    for part in parts:
        start = 0
        for record in part.sources:
            if record.samples:
                yield _StoredInput(record, part, slice(start, start + record.samples), part_start)
            start += record.samples
        part_start += part.samples


def location_and_size(source: Source) -> tuple[str | None, int]:
    """Return a source's file, or the common folder of its files, and their size in bytes."""
    files = [as_path(path).resolve() for path in source.files()]
    if not files:
        return None, 0
    return str(type(files[0])(os.path.commonpath(files))), sum(
        path.stat().st_size for path in files
    )


def input_digest(source: Source, samples_hash: str) -> str:
    return f"{samples_hash[:16]}-{_files_hash(source)}"


def _files_hash(source: Source) -> str:
    """Hash the sizes of a source's files, and evenly spaced blocks of their joined content.

    The hash is empty for a file list, a folder of samples or a Python object, because their
    `files()` do not determine their samples.
    """
    if isinstance(source, FilesSource) or not describe(source):
        return ""
    files = source.files()
    sizes = [file.stat().st_size for file in files]
    edges = edges_of(sizes).tolist()
    hashed = hashlib.sha256(",".join(map(str, sizes)).encode())
    if files and isinstance(source, CellFile) and files[0] in as_path(source.path).parents:
        hashed.update(os.fsencode(as_path(source.path).relative_to(files[0])))  # In an archive.

    def read(block: int) -> bytes:
        data = b""
        start = max(edges[-1] - _HASHED_BLOCK_BYTES, 0) * block // (_HASHED_BLOCKS - 1)
        stop = min(start + _HASHED_BLOCK_BYTES, edges[-1])
        for number in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            with files[number].open("rb") as stream:
                stream.seek(max(start - edges[number], 0))
                data += stream.read(stop - max(start, edges[number]))
        return data

    with ThreadPoolExecutor(_HASHED_BLOCKS) as pool:
        is_remote = any(isinstance(file, UrlPath) for file in files)
        hashed.update(b"".join((pool.map if is_remote else map)(read, range(_HASHED_BLOCKS))))
    return hashed.hexdigest()[:16]


def _already_stored_error(name: str, old: InputRecord, out: object) -> InputError:
    return InputError(f"{name} is already in {out}, as {old.name!r}. Leave it out of the inputs.")


def leave_out_stored(
    discovery: Discovery,
    given_paths: Sequence[Path],
    out: Path,
    parts: Sequence[Part],
    problems: list[str] | None,
) -> Discovery:
    """Remove the sources, and the labelled files, that `parts` already hold.

    A folder that has grown can therefore be appended again. But it is an error if one of the
    `given_paths` has nothing new.
    """
    catalog, stored = catalog_of(open_shards(out)), list(_stored_inputs(parts))
    by_files_hash = defaultdict(list)
    for old in stored:
        if files_hash := old.record.digest.partition("-")[2]:
            by_files_hash[files_hash].append(old.record)
    given, new_sources, paths_with_new = set(given_paths), [], set()
    duplicates: list[tuple[Source, InputRecord, Path | None]] = []
    for source in discovery.sources:
        location, given_path = location_and_size(source)[0], _given_path_of(source, given)
        matches = by_files_hash[_files_hash(source)]
        if not catalog.width:
            # Unlike cells, these samples may take their class from where their file lies.
            matches = [record for record in matches if record.path == location]
        if isinstance(source, FilesSource):
            earlier = [old for old in stored if old.record.path == location]
            if (remaining := _without_stored_files(source, earlier, catalog)) is None:
                matches = [earlier[-1].record]
            else:
                source = remaining
        if matches:
            duplicates.append((source, matches[0], given_path))
        else:
            new_sources.append(source)
            paths_with_new.add(given_path)
    refused = [
        (source, record) for source, record, path in duplicates if path not in paths_with_new
    ]
    for source, record in refused:
        Problems(problems).report(_already_stored_error(source.name, record, out))
    if refused:
        return discovery  # Only a dry run gets here. It goes on to check these sources too.
    if duplicates:
        warn(f"Left out, being already in {out}: {listing(s.name for s, _, _ in duplicates)}.")
    return replace(discovery, sources=new_sources)


def _given_path_of(source: Source, given: set[Path]) -> Path | None:
    """Return the one of the `given` paths that a source was found at or under."""
    if not (describe(source) and source.files()):
        return None
    file = as_path(source.files()[0])
    return next((path for path in (file, *file.parents) if path in given), file)


def _without_stored_files(
    source: FilesSource, earlier: Sequence[_StoredInput], catalog: Catalog
) -> FilesSource | None:
    """Remove the files that `earlier` conversions stored under the same name with the same bytes.

    Return None if no file is new.
    """
    if not earlier:
        return source
    names, stored_sizes = source.obs().index, dict[str, int]()
    field = next((f for f in catalog.manifest.fields if f.name == source.fields()[0].name), None)
    if field is None:
        return source
    for old in earlier:
        old_names = read_named_obs(catalog, old.part, []).index[old.rows]
        shared = np.flatnonzero(old_names.isin(names))
        blocks = _read_stored(catalog, old.part_start + old.rows.start + shared)
        contents = (data for samples, picks in blocks for data in samples.listed(field, picks))
        for name, data in zip(old_names[shared], contents, strict=True):
            if name not in stored_sizes and source.content(name) == data:
                stored_sizes[name] = len(data)
        # Files that a filter dropped then are not stored, but they are not new either.
        if len(names) == old.record.read and old_names.isin(stored_sizes).all():
            return None
    if names.isin(stored_sizes).all():
        return None
    if count := len(stored_sizes):
        verb = by_number(count, "is", "are")
        warn(
            f"{count:,} of the {len(names):,} files of {source.name} {verb} already in "
            f"{catalog.storage.url()}, and {verb} left out: {listing(stored_sizes, 3)}."
        )
    return source.without(stored_sizes.keys(), sum(stored_sizes.values()))


def check_samples_are_new(
    job: Job,
    inputs: Sequence[InputRecord],
    obs: pd.DataFrame,
    locations: np.ndarray,
    spill_sizes: list[int],
) -> None:
    """Refuse an input whose samples are all stored already, and warn if some are.

    `obs` and `locations` describe the new samples, in the order of the inputs. Only likely
    duplicates are compared by content, so that the shard set need not be read whole.
    """
    catalog = catalog_of(open_shards(job.out))
    stored = list(_stored_inputs(catalog.manifest.parts))
    by_samples_hash = {old.record.digest.partition("-")[0]: old.record for old in stored}
    for new in inputs:
        if match := by_samples_hash.get(new.digest.partition("-")[0]):
            raise _already_stored_error(new.name, match, job.out)

    last_from = {old.record.path: old for old in stored if old.record.path}
    edges = edges_of([new.samples for new in inputs])
    input_rows = list(zip(inputs, map(slice, edges, edges[1:]), strict=True))
    old_rows, has_stored_name = _match_names(catalog, obs)
    to_compare = has_stored_name.copy()
    for new, rows in input_rows:
        # In a folder that was converted before, the same files may have new names.
        if not job.width and (old := last_from.get(new.path or "")):
            old_rows.append(old.part_start + np.arange(old.rows.start, old.rows.stop))
            to_compare[rows] = True
    if not to_compare.any():
        return

    # Each side is read with its own declaration of the stored fields. The append may have made
    # one optional, or given it a varying shape.
    old_fields = [f for f in catalog.manifest.fields if not job.width or f.name == MATRIX]
    new_fields = [f for old_field in old_fields for f in job.fields if f.name == old_field.name]
    old_blocks = _read_stored(catalog, np.unique(np.concatenate(old_rows)))
    new_blocks = _read_spilled(job, locations[to_compare], spill_sizes)
    old_hashes = _content_hashes(old_blocks, old_fields, job.width)
    new_hashes = _content_hashes(new_blocks, new_fields, job.width)
    is_duplicate = np.zeros(len(obs), bool)
    is_duplicate[to_compare] = np.isin(new_hashes, old_hashes)
    for new, rows in input_rows:
        old = last_from.get(new.path or "")
        if old and new.samples and (is_duplicate & has_stored_name)[rows].all():
            raise _already_stored_error(new.name, old.record, job.out)
    if count := int(is_duplicate.sum()):
        warn(
            f"{count:,} of the {counted(len(obs), 'new sample')} {by_number(count, 'has', 'have')} "
            f"the same content as a sample that {job.out} already holds, and will be stored "
            f"again: {listing(obs.index[is_duplicate], 3)}. To store no copies, convert everything "
            "again without them, with --overwrite."
        )


def _match_names(catalog: Catalog, obs: pd.DataFrame) -> tuple[list[np.ndarray], np.ndarray]:
    """Find the stored and the new samples that share a name.

    Return the stored rows, part by part, and a mask of the new samples. Barcodes recur between
    experiments, so two cells match only if their totals and their numbers of genes do too. Empty
    cells never match.
    """
    columns = ["_total_counts", "_n_genes"] if catalog.width else []

    def keys_of(frame: pd.DataFrame) -> np.ndarray:
        table = frame[columns].astype(np.float64).assign(name=frame.index.astype(str))
        return pd.util.hash_pandas_object(table, index=False).to_numpy()

    new_keys, old_rows, matched = keys_of(obs), [], np.zeros(len(obs), bool)
    for part, part_start in zip(catalog.manifest.parts, catalog.part_edges, strict=False):
        frame = read_named_obs(catalog, part, columns)
        shared = np.flatnonzero(frame.index.astype(str).isin(obs.index.astype(str)))
        old_keys = keys_of(frame.iloc[shared])
        old_rows.append(part_start + shared[np.isin(old_keys, new_keys)])
        matched |= np.isin(new_keys, old_keys)
    if columns:
        matched &= obs["_n_genes"].to_numpy() > 0
    return old_rows, matched


_Blocks = Iterator[tuple[SampleBuffer, np.ndarray]]
"""Buffers of samples, each with the places in it of the samples that were asked for."""


def _read_stored(catalog: Catalog, rows: np.ndarray) -> _Blocks:
    storage, step = catalog.storage.fresh(), block_samples(catalog)
    try:
        for first in range(0, len(rows), step):
            positions = catalog.positions_in_order(storage, "all", rows[first : first + step])
            yield read_block(catalog, storage, positions)[:2]
    finally:
        storage.close()


def _read_spilled(job: Job, locations: np.ndarray, spill_sizes: list[int]) -> _Blocks:
    for block in slices_by_size(locations["size"], _SPILL_READ_BYTES):
        records = read_spill(job, spill_sizes, locations[block], np.empty(0, np.uint8))
        samples = SampleBuffer.of_records(records, MemberSlots(job.fields))
        yield samples, np.arange(len(records.sizes))


def _content_hashes(blocks: _Blocks, fields: Sequence[Field], width: int) -> np.ndarray:
    """Hash each sample's values, whatever their encoding. Other processes get other hashes."""
    hashes: list[int] = []
    for samples, picks in blocks:
        columns = [_values_as_bytes(samples, field, picks, width) for field in fields]
        hashes += map(hash, zip(*columns, strict=True))
    return np.array(hashes, np.int64)


def _values_as_bytes(
    samples: SampleBuffer, field: Field, picks: np.ndarray, width: int
) -> list[bytes | None]:
    if field.kind != "sparse":
        values = samples.listed(field, picks)
        return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]
    rows = samples.sparse(field, picks, width, np.float64)
    spans = map(slice, rows.indptr, rows.indptr[1:])
    return [rows.indices[span].tobytes() + rows.values[span].tobytes() for span in spans]
