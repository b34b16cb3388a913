"""The step between the encode and the write pass, which one process takes alone.

Every sample has now been measured, so the filters that need the matrix can be applied. That fixes
the stored order, the size of every tar and the part's id. This step stages the part's tables, and
saves a `TarLayout` for the write pass.
"""

import hashlib
import importlib.metadata
import itertools
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.errors import InputError
from shardify._native.crc import crc32
from shardify._resolve.outcome import Measures, Outcome
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.cells.source import CellSource
from shardify._store import entries
from shardify._store import manifest as manifests
from shardify._store.codec import row_codec
from shardify._store.codec.pieces import Piece
from shardify._store.manifest import InputRecord, Manifest, Part, StoredFile
from shardify._tables.frames import write_frame
from shardify._write.duplicates import check_samples_are_new, input_digest, location_and_size
from shardify._write.job import Job, edges_of, rows_per_source
from shardify._write.options import Options
from shardify._write.output_folder import create_file, part_ids, write_bytes
from shardify._write.passes import neighbours, tar_cuts, write
from shardify._write.passes.encode import LOCATION, collect_results, slices_by_size

_MAX_TARS_PER_TASK = 64


def lay_out(
    job: Job, resolver: Resolver, sources: Sequence[Source], previous: Manifest | None
) -> write.TarLayout:
    """Decide the new part, and save its layout. `previous` is the manifest to append to."""
    # 1. Decide which samples are kept, and their classes and splits.
    info, tasks, spill_sizes = collect_results(job)
    _report_empty_cells(job, sources, info)
    outcome = resolver.finish(_measures(job, info))
    assignment, schema = outcome.assignment, outcome.schema
    inputs = _input_records(job, resolver, sources, outcome, info["digest"])

    # 2. Put them in stored order. From here on, `info` has one item for each position.
    order = tar_cuts.stored_order(assignment)
    info = info[assignment.rows[order]]
    locations = np.empty(len(order), LOCATION)
    for key in ("offset", "size", "digest"):
        locations[key] = info[key]
    first_row = sum(part.samples for part in previous.parts) if previous else 0
    locations["row"], locations["label"] = first_row + order, assignment.labels[order]
    locations["task"] = tasks[assignment.rows[order]]
    if previous:
        check_samples_are_new(job, inputs, outcome.obs, locations[order.argsort()], spill_sizes)

    # 3. Work out the size of each sample in its tar, with its neighbours, and cut the tars.
    graphs_hash = hashlib.sha256()
    for places in neighbours.save_graphs(job, sources, assignment.rows, first_row, order):
        graphs_hash.update(places["digest"].tobytes())
        for key in ("size", "payload", "members"):
            info[key] += places[key]
    encoding, dtypes = job.options.output.encoding or "plain", _stored_dtypes(job, info)
    if encoding == "plain":
        name_sizes = write.save_names(job, _json_names(outcome.obs.index, order))
        labels = locations["label"]
        sizes = write.plain_sizes(info, labels, name_sizes, assignment.classes, dtypes, job.width)
    else:
        sizes = write.packed_sizes(info)
    runs = tar_cuts.runs_of(assignment.splits[order], locations["label"])
    cuts = list(tar_cuts.cut(runs, sizes, job.options.output.shard_size))

    # 4. Name the part by a hash of its content. That includes the tables, so they come first.
    tables_folder = job.work / f"tables-{uuid.uuid4().hex}"
    tables, tables_hash = _write_tables(tables_folder, outcome)
    identity = [part_ids(previous), encoding, runs, cuts, assignment.classes, tables_hash]
    hashed = hashlib.sha256(json.dumps(identity).encode())
    for key in ("digest", "row"):
        hashed.update(np.ascontiguousarray(locations[key]).data)
    if job.options.read.obsp:
        hashed.update(graphs_hash.digest())
    part_id = hashed.hexdigest()[:12]

    # 5. Stage every file of the part except the tars and the index.
    files = {}
    (job.staged / "meta" / part_id).mkdir(parents=True, exist_ok=True)
    for table in tables:
        files[table.url] = StoredFile(f"meta/{part_id}/{table.url}", table.filesize, table.crc32)
        (tables_folder / table.url).replace(job.staged / files[table.url].url)
    order_blocks = _order_blocks(order, assignment.splits)
    files[manifests.ORDER] = stage_entries(job, part_id, manifests.ORDER, order_blocks)
    if dtypes:
        totals = np.empty(len(order), entries.TOTALS)
        totals["total"] = info["total"]
        files[manifests.TOTALS] = stage_entries(job, part_id, manifests.TOTALS, [totals])

    # 6. Save the layout. Its file comes last, since it marks this step as finished.
    decoded_bytes = info["payload"].sum() + 8 * info["nonzeros"].clip(0).sum(dtype=np.int64)
    part = Part(
        id=part_id,
        encoding=encoding,
        samples=len(order),
        genes=job.width,
        sample_bytes=int(decoded_bytes) // len(order) + 1,
        dtypes=dtypes,
        runs=runs,
        files=files,
        sources=inputs,
        provenance=provenance(job.options, job.skipped, outcome),
    )
    shards = tuple(tar_cuts.name_shards(cuts, assignment.classes, part_id))
    addition = Manifest(job.fields, schema.label, schema.classes, schema.values, (part,), shards)
    job.save_array(write.LOCATIONS, locations)
    layout = write.TarLayout(addition, spill_sizes, _write_tasks(job, locations["size"], cuts))
    layout.save(job)
    return layout


def provenance(options: Options, skipped: dict[str, str], outcome: Outcome) -> dict[str, Any]:
    """Return the manifest's record of how a part was made."""
    return {
        "shardify": importlib.metadata.version("shardify"),
        "options": options.recorded(),
        "dropped": outcome.assignment.dropped,
        "skipped": skipped,
        "findings": outcome.findings,
    }


def _report_empty_cells(job: Job, sources: Sequence[Source], info: np.ndarray) -> None:
    """Let each source warn if its cells without any gene have values in another matrix."""
    for source, (start, stop) in zip(sources, itertools.pairwise(edges_of(job.sizes)), strict=True):
        was_read = info["size"][start:stop] > 0
        empty = np.flatnonzero(was_read & (info["genes"][start:stop] == 0))
        if isinstance(source, CellSource) and len(empty):
            source.report_empty_cells(empty)


def _measures(job: Job, info: np.ndarray) -> Measures:
    """Extract what the resolver needs from the info of every input row."""
    # Where the samples are cells, the matrix is the first sparse field.
    not_counts = row_codec.NEGATIVE | row_codec.FRACTIONAL
    values = tuple(
        "other" if (info["needs"][start:stop, :1] & not_counts).any() else "counts"
        for start, stop in itertools.pairwise(edges_of(job.sizes))
    )
    has_values = (info["nonzeros"][:, :1] > 0).any(axis=1) if job.width else info["payload"] > 0
    digests = np.where(has_values, info["digest"], np.uint64(0))
    return Measures(info["total"], info["genes"], info["mito"], digests, values)


def _stored_dtypes(job: Job, info: np.ndarray) -> dict[str, str]:
    """Return, for each sparse field, the narrowest type that holds all its values."""
    dtypes = {}
    for number, field in enumerate(field for field in job.fields if field.kind == "sparse"):
        needs = int(np.bitwise_or.reduce(info["needs"][:, number]))
        code = row_codec.narrowest(needs)
        if code == row_codec.F64 and needs & row_codec.OVER_F64 and field.dtype != "float64":
            raise InputError(
                f"Field {field.name!r} mixes fractions with whole numbers beyond 2**53, and no "
                "type holds both. Convert those inputs separately."
            )
        dtypes[field.name] = row_codec.DTYPES[code]
    return dtypes


def _input_records(
    job: Job, resolver: Resolver, sources: Sequence[Source], outcome: Outcome, digests: np.ndarray
) -> tuple[InputRecord, ...]:
    """Describe each source for the manifest. `digests` has the hash of each input row."""
    kept = rows_per_source(outcome.assignment.rows, job.sizes)
    read_edges, kept_edges = edges_of(job.sizes), edges_of(kept)
    records = []
    for number, source in enumerate(sources):
        hashed = hashlib.sha256(digests[read_edges[number] : read_edges[number + 1]].tobytes())
        first_names = outcome.obs.index[kept_edges[number] : kept_edges[number + 1]][:100]
        hashed.update(json.dumps([str(name) for name in first_names]).encode())
        record = InputRecord(
            resolver.names[number],
            *location_and_size(source),
            digest=input_digest(source, hashed.hexdigest()),
            read=job.sizes[number],
            samples=kept[number],
            panel=int(outcome.source_panels[number]) if job.width else 0,
        )
        records.append(record)
    return tuple(records)


def _json_names(index: pd.Index, order: np.ndarray) -> Piece:
    """Return the samples' names in stored order, escaped to stand between quotes in JSON."""
    texts = pa.array(index if isinstance(index.dtype, pd.StringDtype) else index.map(str))
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    texts = texts.cast(pa.large_string()).fill_null("").take(order)
    to_escape = pc.match_substring_regex(texts, r'["\\\x00-\x1f]')
    if pc.any(to_escape).as_py():
        escaped = [json.dumps(text)[1:-1] for text in texts.filter(to_escape).to_pylist()]
        texts = pc.replace_with_mask(texts, to_escape, pa.array(escaped, pa.large_string()))
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1)[1:]
    return Piece.of_ends(np.frombuffer(data or b"", np.uint8), ends)


def _write_tables(folder: Path, outcome: Outcome) -> tuple[list[StoredFile], str]:
    """Write the part's tables into `folder`. Return them, and one hash of all their bytes."""
    schema, names = outcome.schema, [manifests.OBS, manifests.ANNOTATIONS]
    with create_file(folder / manifests.OBS) as stream:
        write_frame(outcome.obs, stream)
    write_bytes(folder / manifests.ANNOTATIONS, json.dumps(schema.annotations()).encode())
    if schema.var is not None:
        names += [manifests.VAR, manifests.PANELS]
        with create_file(folder / manifests.VAR) as stream:
            write_frame(schema.var, stream)
        write_bytes(folder / manifests.PANELS, np.packbits(outcome.panels, axis=1).tobytes())
    tables, hashed = [], hashlib.sha256()
    for name in names:
        size = crc = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 21):
                size, crc = size + len(block), crc32(block, crc)
                hashed.update(block)
        tables.append(StoredFile(name, size, crc))
    return tables, hashed.hexdigest()


def stage_entries(job: Job, part_id: str, name: str, blocks: Iterable[np.ndarray]) -> StoredFile:
    """Stage a part's index, order or totals file, from consecutive blocks of its entries."""
    path, count, size, crc = f"meta/{part_id}/{name}", 0, 0, 0
    with create_file(job.staged / path) as stream:
        for block in blocks:
            data = entries.with_checksums(block, path, count)
            stream.write(data.data)
            count, size, crc = count + len(block), size + len(data), crc32(data, crc)
    return StoredFile(path, size, crc)


def _order_blocks(order: np.ndarray, splits: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the two halves of the order file: each row's position, and the same split by split."""
    by_row = np.empty(len(order), entries.ORDER)
    by_row["position"][order] = np.arange(len(order))
    yield by_row
    yield by_row[splits.argsort(kind="stable")]


def _write_tasks(
    job: Job, record_sizes: np.ndarray, cuts: Sequence[tar_cuts.Cut]
) -> list[tuple[int, int]]:
    """Group consecutive tars into write tasks, and return the `(start, stop)` of each.

    The aim is eight tasks for each thread, each of which reads at most half its memory's worth.
    """
    firsts = edges_of([cut.samples for cut in cuts])[:-1]
    spilled = np.add.reduceat(record_sizes, firsts, dtype=np.int64)
    limit = min(job.memory // 2, max(int(spilled.sum()) // (8 * job.jobs), 1 << 20))
    # Even a tiny tar costs a flush to disk, so it counts for a minimum size.
    weights = np.maximum(spilled, limit // _MAX_TARS_PER_TASK)
    return [(tars.start, tars.stop) for tars in slices_by_size(weights, limit)]
