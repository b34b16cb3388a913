"""Keeping an append from storing what the shard set already holds. There are two checks.

Before any sample is read, `leave_out_stored` recognises whole inputs by their files. After the
encode pass, `layout/new_samples.py` recognises samples by their content.

A merge of a shard set with other inputs gets a warning instead, from `warn_of_repeats`.

For all of these, the manifest records a digest of each input, of the form `SAMPLES-FILES`. The hash
of its samples matches even if the input was saved again in another form. The hash of its files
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

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._core.urls import UrlPath, as_path
from shardify._resolve.diagnostics import Problems
from shardify._sources.base import Source
from shardify._sources.cells.source import CellFile
from shardify._sources.discover import Discovery, describe
from shardify._sources.records.files import FilesSource
from shardify._sources.stored.base import StoredInput
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.local import LocalStorage
from shardify._store.manifest import InputRecord, Manifest, Part
from shardify._store.obs.table import StoredObs
from shardify._store.reader import block_samples, read_block
from shardify._write.job import edges_of
from shardify._write.private_paths import hidden

_HASHED_BLOCKS, _HASHED_BLOCK_BYTES = 16, 1 << 16


class _StoredInput(NamedTuple):
    """An input of the shard set. `rows` counts inside its part, which starts at `part_start`."""

    record: InputRecord
    part: Part
    rows: slice
    part_start: int


def stored_inputs(parts: Sequence[Part]) -> Iterator[_StoredInput]:
    part_start = 0
    for part in parts:
        start = 0
        for record in part.sources:
            if record.samples:
                record = replace(record, path=record.path and hidden(record.path))
                yield _StoredInput(record, part, slice(start, start + record.samples), part_start)
            start += record.samples
        part_start += part.samples


def location_and_size(source: Source) -> tuple[str | None, int]:
    """Return a source's file or its files' common folder, hidden, and their size in bytes."""
    if isinstance(source, StoredInput):
        return source.record.path and hidden(source.record.path), source.record.filesize
    files = [as_path(path).resolve() for path in source.files()]
    if not files:
        return None, 0
    location = type(files[0])(os.path.commonpath(files))
    return hidden(str(location)), sum(path.stat().st_size for path in files)


def input_digest(source: Source, samples_hash: str) -> str:
    if isinstance(source, StoredInput):
        return f"{samples_hash[:16]}-{source.record.digest.partition('-')[2]}"
    return f"{samples_hash[:16]}-{_files_hash(source)}"


def _files_hash(source: Source) -> str:
    """Hash the sizes of a source's files, and evenly spaced blocks of their joined content.

    The hash is empty for a file list, a folder of samples, an input of a shard set or a Python
    object, because their `files()` do not determine their samples.
    """
    if isinstance(source, FilesSource | StoredInput) or not describe(source):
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


def already_stored_error(name: str, old: InputRecord, out: object) -> InputError:
    return InputError(
        f"{name} is already in {out}, as {old.name!r}. Leave it out of the inputs."
        + _filtered_remedy([old], out)
    )


def _filtered_remedy(records: Sequence[InputRecord], out: object) -> str:
    """Return sentences about the samples of these stored inputs that a filter dropped, if any."""
    if not (dropped := sum(record.read - record.samples for record in records)):
        return ""
    return (
        f" Filters dropped {counted(dropped, 'sample')} then, and an append reads no input twice. "
        f"To add those, convert them into NEW, and run `shardify {out} NEW {out} --overwrite`."
    )


def warn_of_repeats(sources: Sequence[Source], records: Sequence[InputRecord] = ()) -> None:
    """Warn of the inputs that a shard set among the `sources` was made from.

    They are known by their files at first. Once the samples are encoded, the sources' new `records`
    show the inputs that were saved again or are Python objects.
    """
    stored = [source for source in sources if isinstance(source, StoredInput)]
    by_samples = {s.record.digest.partition("-")[0]: s for s in stored}
    by_files = {s.record.digest.partition("-")[2]: s for s in stored}
    by_path = {location_and_size(s)[0]: s for s in stored if s.record.path}
    by_files.pop("", None)
    repeats = {}
    for number, source in enumerate(sources) if stored else ():
        if isinstance(source, StoredInput):
            continue
        if isinstance(source, FilesSource):
            old = by_path.get(location_and_size(source)[0])
        else:
            old = by_files.get(_files_hash(source))
        if records:
            old = None if old else by_samples.get(records[number].digest.partition("-")[0])
        if old:
            repeats[source.name] = old
    if repeats:
        first = next(iter(repeats.values()))
        warn(
            f"{first.origin.name} was already made from {listing(repeats, 3)}, so the samples that "
            "it has kept will be stored twice. Leave such inputs out, or drop the copies "
            "afterwards with --where on _source."
        )


def leave_out_stored(
    discovery: Discovery,
    given_paths: Sequence[Path],
    out: Path,
    manifest: Manifest,
    parts: Sequence[Part],
    problems: list[str] | None,
) -> Discovery:
    """Remove the sources, and the labelled files, that `parts` of `manifest` already hold.

    A folder that has grown can therefore be appended again. But it is an error if one of the
    `given_paths` has nothing new.
    """
    catalog, stored = Catalog(LocalStorage(out), manifest), list(stored_inputs(parts))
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
        Problems(problems).report(already_stored_error(source.name, record, out))
    if refused:
        return discovery  # Only a dry run gets here. It goes on to check these sources too.
    if duplicates:
        names, records = [s.name for s, _, _ in duplicates], [old for _, old, _ in duplicates]
        warn(f"Left out, being already in {out}: {listing(names)}.{_filtered_remedy(records, out)}")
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
    obs = StoredObs(catalog)
    for old in earlier:
        rows = slice(old.part_start + old.rows.start, old.part_start + old.rows.stop)
        old_names = obs.read([], rows, index=True).index
        shared = np.flatnonzero(old_names.isin(names))
        blocks = read_stored(catalog, rows.start + shared)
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


SampleBlocks = Iterator[tuple[SampleBuffer, np.ndarray]]
"""Buffers of samples, each with the places in it of the samples that were asked for."""


def read_stored(catalog: Catalog, rows: np.ndarray) -> SampleBlocks:
    storage, step = catalog.storage.fresh(), block_samples(catalog)
    try:
        for first in range(0, len(rows), step):
            positions = catalog.positions_in_order(storage, "all", rows[first : first + step])
            yield read_block(catalog, storage, positions)[:2]
    finally:
        storage.close()
