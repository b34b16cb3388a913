"""Writing the annotated tables under new names, and the manifest that lists them.

Each part keeps its id, so saved states still resume. The files that are replaced stay listed under
other keys, because a loader that is running may read them again.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from shardify._core.errors import note
from shardify._native.crc import crc32
from shardify._resolve.ontology.hierarchies import place_new_values
from shardify._schema.encoders import Encoder
from shardify._schema.schema import Schema
from shardify._stats.variable_genes import has_ranks
from shardify._store.manifest import ANNOTATIONS, OBS, Manifest, Part, StoredFile
from shardify._store.obs.checked_file import checksum_list, checksums_key
from shardify._store.obs.table import StoredObs
from shardify._store.obs.versions import ANNOTATED, REPLACED
from shardify._tables.parquet import ROW_GROUP, FrameReader, FrameWriter, assemble, without_index
from shardify._write.annotation.columns import NewColumn
from shardify._write.output_folder import create_file, write_bytes


def stage(
    obs: StoredObs, schema: Schema, columns: Sequence[NewColumn], entries: np.ndarray, staged: Path
) -> Manifest:
    """Write the new files into `staged`, and return the manifest that is to be published."""
    manifest, edges = obs.catalog.manifest, obs.catalog.part_edges
    parts = list(manifest.parts)
    for number, part in enumerate(manifest.parts):
        if entries[edges[number] : edges[number + 1]].max() >= 0:  # The table has a row for it.
            _write_obs(obs, number, columns, staged / OBS)
            part = _with_file(part, OBS, staged)
            parts[number] = _with_digests(_with_checksums(part, staged), number, columns)
    if (annotations := _with_encoders(schema, columns).annotations()) != schema.annotations():
        write_bytes(staged / ANNOTATIONS, json.dumps(annotations).encode())
        parts[-1] = _with_file(parts[-1], ANNOTATIONS, staged)
    statistics = manifest.statistics
    for column in columns:
        if column.digests and has_ranks(schema.statistics, column.name):
            note(
                f"The stored gene statistics were ranked within the old {column.name!r}, and are "
                "removed. `shardify stats` stores new ones."
            )
            statistics = None
    return replace(manifest, parts=tuple(parts), statistics=statistics)


def _write_obs(obs: StoredObs, part: int, columns: Sequence[NewColumn], path: Path) -> None:
    """Copy a part's obs with the new columns. A replaced column keeps its place."""
    start, new_names = int(obs.catalog.part_edges[part]), {column.name for column in columns}
    with obs.open(part) as stored:
        names = list(dict.fromkeys([*stored.layouts, *(column.name for column in columns)]))
        layouts = [None if name in new_names else stored.layouts[name] for name in names]
    others = [name for name in names if name not in new_names]
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(create_file(path))
        readers = [stack.enter_context(FrameReader(column.file)) for column in columns]
        writer = stack.enter_context(FrameWriter(stream, [*layouts, stored.index_layout], "_label"))
        for block in obs.part_blocks(part, others, index=True, size=ROW_GROUP):
            rows = slice(start, start + len(block))
            values = {name: without_index(block[name]) for name in others}
            values |= {c.name: c.read(r, rows) for c, r in zip(columns, readers, strict=True)}
            writer.write(assemble({name: values[name] for name in names}, block.index))
            start = rows.stop


def _with_file(part: Part, key: str, staged: Path) -> Part:
    """Name the file `staged / key` by its content, and make it the part's file for that key."""
    digest, size, crc = hashlib.sha256(), 0, 0
    with (staged / key).open("rb") as file:
        while block := file.read(1 << 21):
            digest.update(block)
            size, crc = size + len(block), crc32(block, crc)
    old, name = part.files[key], PurePosixPath(key)
    path = PurePosixPath(old.url).with_name(f"{name.stem}-{digest.hexdigest()[:12]}{name.suffix}")
    (staged / path).parent.mkdir(parents=True, exist_ok=True)
    (staged / key).replace(staged / path)
    # The new file may equal one that was replaced before, and none may be listed twice.
    files = part.files | {REPLACED + PurePosixPath(old.url).name: old}
    files.pop(REPLACED + path.name, None)
    return replace(part, files=files | {key: StoredFile(str(path), size, crc)})


def _with_checksums(part: Part, staged: Path) -> Part:
    stored = part.files[OBS]
    if not (data := checksum_list(staged / stored.url)):
        return part
    key = checksums_key(stored)
    listed = StoredFile(str(PurePosixPath(stored.url).with_name(key)), len(data), crc32(data))
    write_bytes(staged / listed.url, data)
    return replace(part, files=part.files | {key: listed})


def _with_digests(part: Part, number: int, columns: Sequence[NewColumn]) -> Part:
    """Record which columns have changed in the part."""
    recorded = dict(part.provenance.get(ANNOTATED, {}))
    for column in columns:
        if number in column.digests:
            old, new = column.digests[number]
            recorded[column.name] = {"was": old} | recorded.get(column.name, {}) | {"now": new}
    return replace(part, provenance=part.provenance | {ANNOTATED: recorded})


def _with_encoders(schema: Schema, columns: Sequence[NewColumn]) -> Schema:
    """Give categorical columns encoders. Old values keep their codes, as in an append."""
    encoders, hierarchies = dict(schema.encoders), dict(schema.hierarchies)
    for column in columns:
        name, previous = column.name, encoders.get(column.name)
        if isinstance(column.dtype, pd.CategoricalDtype) or (
            previous and column.old_dtype is not None and column.old_dtype.kind == column.dtype.kind
        ):
            with FrameReader(column.file) as reader:
                blocks = reader.blocks(None, 0, len(reader), index=False)
                values = pd.concat([block[name].drop_duplicates() for block in blocks])
            encoders[name] = Encoder.of(values, previous)
            if name in hierarchies and encoders[name] != previous:
                encoders[name], hierarchies[name] = place_new_values(
                    name, encoders[name], hierarchies[name]
                )
        else:
            encoders.pop(name, None)
            hierarchies.pop(name, None)
    return replace(schema, encoders=encoders, hierarchies=hierarchies)
