"""Deciding the new part, once the encode pass has finished.

Every sample has now been measured, so the filters that need the matrix can be applied. That fixes
the stored order, the size of every tar and the part's id. This step stages the part's tables, and
saves a `TarLayout` for the write pass.
"""

import hashlib
import importlib.metadata
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._core.heap import release_freed_memory
from shardify._native.crc import crc32
from shardify._resolve.outcome import Outcome
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.stored.base import StoredInput, origins_of
from shardify._store import entries
from shardify._store import manifest as manifests
from shardify._store.manifest import InputRecord, Manifest, Part, StoredFile
from shardify._store.obs.checked_file import checksum_list, checksums_key
from shardify._tables.frames import write_frame
from shardify._write.duplicates import input_digest, location_and_size, warn_of_repeats
from shardify._write.job import HINTS, Job, edges_of
from shardify._write.kept_options import with_earlier_record
from shardify._write.layout import stored_order, tar_cuts
from shardify._write.layout.encoded import EncodedInfo
from shardify._write.layout.new_samples import check_samples_are_new
from shardify._write.options import Options
from shardify._write.output_folder import create_file, part_ids, write_bytes
from shardify._write.passes import neighbours, write
from shardify._write.passes.encode import slices_by_size

_MAX_TARS_PER_TASK = 64
_HASHED_NAMES = 100
_WRITE_BYTES_PER_SAMPLE = 128
"""The memory that a write task needs for a sample besides its record: its location, and so on."""


def lay_out(
    job: Job, resolver: Resolver, sources: Sequence[Source], previous: Manifest | None
) -> write.TarLayout:
    """Decide the new part, and save its layout. `previous` is the manifest to append to."""
    # 1. Decide which samples are kept, and their classes and splits.
    release_freed_memory(sum(job.sizes))
    encoded = EncodedInfo(job, sources)
    outcome = resolver.finish(encoded.measures())
    assignment, schema = outcome.assignment, outcome.schema
    inputs = _input_records(job, resolver, sources, outcome, encoded)
    if previous:
        check_samples_are_new(job, previous, inputs, outcome, encoded)
    else:
        warn_of_repeats(sources, inputs)

    # 2. Put them in stored order, with each one's size in its tar. Meanwhile, write the tables.
    first_row = sum(part.samples for part in previous.parts) if previous else 0
    release_freed_memory(sum(job.sizes))
    if job.options.filters.matrix_flags:
        positions = stored_order.positions_of(assignment, job.options.output.seed)
    else:
        positions = job.load_array(HINTS)
    tables_folder = job.work / f"tables-{uuid.uuid4().hex}"
    with ThreadPoolExecutor(1) as thread:
        written = thread.submit(_write_tables, tables_folder, outcome)
        if job.jobs == 1:
            written.result()  # The job has neither the core nor the memory for both at once.
        dtypes, decoded_bytes = stored_order.save_in_stored_order(
            job, sources, encoded, outcome, positions, first_row
        )

    # 3. Cut the tars.
    encoding, runs = job.options.output.encoding or "plain", stored_order.runs_of(assignment)
    read_sizes = partial(job.load_array, stored_order.SIZES)
    cuts = list(tar_cuts.cut(runs, read_sizes, job.options.output.shard_size))

    # 4. Name the part by a hash of its content. That includes the tables, so they come first.
    release_freed_memory(sum(job.sizes))
    tables, tables_hash = written.result()
    identity = [part_ids(previous), encoding, runs, cuts, assignment.classes, tables_hash]
    part_id = _part_id(job, identity, assignment.size)

    # 5. Stage every file of the part except the tars and the index.
    files = {}
    (job.staged / "meta" / part_id).mkdir(parents=True, exist_ok=True)
    for table in tables:
        files[table.url] = StoredFile(f"meta/{part_id}/{table.url}", table.filesize, table.crc32)
        (tables_folder / table.url).replace(job.staged / files[table.url].url)
    order_blocks = stored_order.order_entries(positions, assignment.splits)
    files[manifests.ORDER] = stage_entries(job, part_id, manifests.ORDER, order_blocks)
    if dtypes:
        totals = _total_entries(job, assignment.size)
        files[manifests.TOTALS] = stage_entries(job, part_id, manifests.TOTALS, totals)

    # 6. Save the layout. Its file comes last, since it marks this step as finished.
    part = Part(
        id=part_id,
        encoding=encoding,
        samples=assignment.size,
        genes=job.width,
        sample_bytes=decoded_bytes // assignment.size + 1,
        dtypes=dtypes,
        runs=runs,
        files=files,
        sources=inputs,
        provenance=provenance(job.options, job.skipped, outcome, sources),
    )
    shards = tuple(tar_cuts.name_shards(cuts, assignment.classes, part_id))
    addition = Manifest(job.fields, schema.label, schema.classes, schema.values, (part,), shards)
    layout = write.TarLayout(addition, encoded.spill_sizes, _write_tasks(job, cuts))
    layout.save(job)
    return layout


def provenance(
    options: Options, skipped: dict[str, str], outcome: Outcome, sources: Sequence[Source]
) -> dict[str, Any]:
    """Return the manifest's record of how a part was made."""
    record = {
        "shardify": importlib.metadata.version("shardify"),
        "options": options.recorded(),
        "dropped": outcome.assignment.dropped,
        "skipped": skipped,
        "findings": outcome.findings,
    }
    origins = [] if options.run.append else origins_of(sources)
    return with_earlier_record(record, origins[0]) if origins else record


def _part_id(job: Job, identity: list[Any], samples: int) -> str:
    """Hash `identity`, and then the content and the row of the sample at each position."""
    hashed, graphs = hashlib.sha256(json.dumps(identity).encode()), hashlib.sha256()
    for key in ("digest", "row"):
        for rows in row_blocks(samples):
            hashed.update(job.load_array(write.LOCATIONS, rows)[key].tobytes())
    for number in range(len(job.options.read.obsp)):
        for rows in row_blocks(samples):
            graphs.update(job.load_array(neighbours.places_name(number), rows)["digest"].tobytes())
    if job.options.read.obsp:
        hashed.update(graphs.digest())
    return hashed.hexdigest()[:12]


def _input_records(
    job: Job, resolver: Resolver, sources: Sequence[Source], outcome: Outcome, encoded: EncodedInfo
) -> tuple[InputRecord, ...]:
    """Describe each source for the manifest."""
    kept, records = outcome.assignment.kept_by_source(job.sizes), []
    for number, (source, names) in enumerate(zip(sources, _first_names(job, outcome), strict=True)):
        hashed = encoded.hashes[number].copy()
        hashed.update(json.dumps(names).encode())
        record = InputRecord(
            resolver.names[number],
            *location_and_size(source),
            digest=input_digest(source, hashed.hexdigest()),
            read=job.sizes[number],
            samples=kept[number],
            panel=int(outcome.source_panels[number]) if job.width else 0,
        )
        if isinstance(source, StoredInput) and not record.samples:
            record = replace(record, path=None, filesize=0, digest="")  # It leaves no trace.
        records.append(record)
    return tuple(records)


def _first_names(job: Job, outcome: Outcome) -> list[list[str]]:
    """Return the names of the first kept samples of each source."""
    names, edges = [list[str]() for _ in job.sizes], edges_of(job.sizes)
    for rows in row_blocks(int(edges[-1])):
        kept, index = np.flatnonzero(outcome.assignment.kept(rows)), outcome.obs.names(rows)
        cuts = kept.searchsorted(edges - rows.start)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            first = kept[cuts[number] : cuts[number + 1]][: _HASHED_NAMES - len(names[number])]
            # `take` would join the chunks of an Arrow array each time, and a slice does not.
            if len(first):
                names[number] += map(str, index[first[0] : first[-1] + 1][first - first[0]])
    return names


def _write_tables(folder: Path, outcome: Outcome) -> tuple[list[StoredFile], str]:
    """Write the part's tables into `folder`. Return them, and one hash of all their bytes."""
    schema, names = outcome.schema, [manifests.OBS, manifests.ANNOTATIONS]
    with create_file(folder / manifests.OBS) as stream:
        outcome.obs.write(stream, outcome.assignment.kept(), summary_by="_label")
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
    if checksums := checksum_list(folder / manifests.OBS):
        write_bytes(folder / (name := checksums_key(tables[0])), checksums)
        tables.append(StoredFile(name, len(checksums), crc32(checksums)))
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


def _total_entries(job: Job, samples: int) -> Iterator[np.ndarray]:
    for rows in row_blocks(samples):
        totals = np.empty(rows.stop - rows.start, entries.TOTALS)
        totals["total"] = job.load_array(stored_order.TOTALS, rows)
        yield totals


def _write_tasks(job: Job, cuts: Sequence[tar_cuts.Cut]) -> list[tuple[int, int]]:
    """Group consecutive tars into write tasks, and return the `(start, stop)` of each.

    The aim is eight tasks for each thread, each of which reads at most half its memory's worth.
    """

    def memory_of(rows: slice) -> np.ndarray:
        return job.load_array(write.LOCATIONS, rows)["size"] + np.int64(_WRITE_BYTES_PER_SAMPLE)

    spilled = tar_cuts.sums_of(memory_of, [cut.samples for cut in cuts])
    limit = min(job.memory // 2, max(int(spilled.sum()) // (8 * job.jobs), 1 << 20))
    # Even a tiny tar costs a flush to disk, so it counts for a minimum size.
    weights = np.maximum(spilled, limit // _MAX_TARS_PER_TASK)
    return [(tars.start, tars.stop) for tars in slices_by_size(weights, limit)]
