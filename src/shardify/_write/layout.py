"""Between the passes: with every sample measured, decide the part and write its tables."""

import hashlib
import importlib.metadata
import io
import itertools
import json
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._resolve.outcome import Assignment, Measures, Outcome
from shardify._resolve.resolver import Resolver
from shardify._schema.errors import InputError
from shardify._schema.frames import write_frame
from shardify._sources.base import Source
from shardify._store import entries, row_codec
from shardify._store import manifest as names
from shardify._store.checksum import crc32
from shardify._store.manifest import Input, Manifest, Part, Stored
from shardify._store.pieces import Piece
from shardify._write import cuts, tars
from shardify._write.append import check_contents_are_new, locate
from shardify._write.files import replacing
from shardify._write.job import Job, first_rows
from shardify._write.records import facts_dtype
from shardify._write.spill import batches
from shardify._write.tars import WHERE, Layout

_MOST_TARS_A_TASK = 64


def stored_order(assignment: Assignment) -> np.ndarray:
    """Places in the assignment, by split, class and key."""
    return np.lexsort((assignment.keys, assignment.labels, assignment.splits))


def lay_out(
    job: Job, resolver: Resolver, sources: Sequence[Source], previous: Manifest | None
) -> Layout:
    """Decide the new part, stage its tables, and save what the write pass needs."""
    facts, tasks, spill_sizes = _collect(job)
    outcome = resolver.finish(_measures(job, facts))
    assignment = outcome.assignment
    order = stored_order(assignment)
    inputs = _inputs(job, resolver, sources, outcome, facts["digest"])
    if previous:
        check_contents_are_new(inputs, previous, job.out)

    before = sum(part.samples for part in previous.parts) if previous else 0
    facts = facts[assignment.rows[order]]
    where = np.empty(len(order), WHERE)
    for key in ("offset", "size", "digest"):
        where[key] = facts[key]
    where["task"], where["row"] = tasks[assignment.rows[order]], before + order
    where["label"] = assignment.labels[order]

    encoding = job.options["encoding"] or "plain"
    dtypes = _dtypes(job, facts)
    name_sizes = np.zeros(0, np.int64)
    if encoding == "plain":
        text, _, name_sizes = _json_names(outcome.obs.index, order)
        job.save_array("names", text)
        job.save_array("name-edges", np.concatenate([[0], name_sizes.cumsum()]))
    sizes = tars.sizes_of(
        facts, where["label"], name_sizes, job, encoding, dtypes, assignment.classes
    )
    runs = cuts.runs_of(assignment.splits[order], where["label"])
    tar_cuts = list(cuts.cut(runs, sizes, job.options["shard_size"]))

    tables = _write_tables(job, outcome)
    lineage = [part.id for part in previous.parts] if previous else []
    identity = [lineage, encoding, runs, tar_cuts, assignment.classes, tables.digest]
    hashed = hashlib.sha256(json.dumps(identity).encode())
    for key in ("digest", "row"):
        hashed.update(np.ascontiguousarray(where[key]))
    part_id = hashed.hexdigest()[:12]

    files = tables.stage(job, part_id)
    files[names.ORDER] = stage_entries(job, part_id, names.ORDER, _orders(order, assignment.splits))
    if dtypes:
        totals = np.empty(len(order), entries.TOTALS)
        totals["total"] = facts["total"]
        files[names.TOTALS] = stage_entries(job, part_id, names.TOTALS, [totals])
    decoded = facts["payload"].sum() + 8 * facts["nonzeros"].clip(0).sum(dtype=np.int64)
    part = Part(
        id=part_id,
        encoding=encoding,
        samples=len(order),
        genes=job.width,
        sample_bytes=int(decoded) // len(order) + 1,
        dtypes=dtypes,
        runs=runs,
        files=files,
        sources=inputs,
        provenance=provenance(job.options, job.skipped, outcome),
    )
    shards = tuple(cuts.name_shards(tar_cuts, assignment.classes, part_id))
    schema = outcome.schema
    addition = Manifest(job.fields, schema.label, schema.classes, schema.values, (part,), shards)
    job.save_array("where", where)
    layout = Layout(addition, spill_sizes, _write_tasks(job, where["size"], tar_cuts))
    layout.save(job)
    return layout


def provenance(
    options: dict[str, Any], skipped: dict[str, str], outcome: Outcome
) -> dict[str, Any]:
    return {
        "shardify": importlib.metadata.version("shardify"),
        "options": options,
        "dropped": outcome.assignment.dropped,
        "skipped": skipped,
        "findings": outcome.findings,
    }


def _collect(job: Job) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The facts and the task of every input row, and the size of each spill file."""
    candidates = np.flatnonzero(job.array("hints") >= 0)
    facts = np.zeros(sum(job.sizes), facts_dtype(job.fields))
    tasks, sizes, done = np.zeros(len(facts), np.int32), [], 0
    for task in range(len(job.stretches)):
        own = job.finished("encode", task)["facts"]
        rows = candidates[done : done + len(own)]
        facts[rows], tasks[rows] = own, task
        sizes.append(int(own["size"].sum(dtype=np.int64)))
        done += len(own)
    return facts, tasks, sizes


def _measures(job: Job, facts: np.ndarray) -> Measures:
    edges, odd = first_rows(job.sizes), row_codec.NEGATIVE | row_codec.FRACTIONAL
    values = tuple(
        "other" if (facts["needs"][start:stop, :1] & odd).any() else "counts"
        for start, stop in itertools.pairwise(edges)
    )
    filled = (facts["nonzeros"][:, :1] > 0).any(axis=1) if job.width else facts["payload"] > 0
    digest = np.where(filled, facts["digest"], np.uint64(0))
    return Measures(facts["total"], facts["genes"], facts["mito"], digest, values)


def _dtypes(job: Job, facts: np.ndarray) -> dict[str, str]:
    dtypes = {}
    for place, field in enumerate(field for field in job.fields if field.kind == "sparse"):
        needs = int(np.bitwise_or.reduce(facts["needs"][:, place]))
        code = row_codec.narrowest(needs)
        if code == row_codec.F64 and needs & row_codec.OVER_F64 and field.dtype != "float64":
            raise InputError(
                f"Field {field.name!r} mixes fractions with whole numbers beyond 2**53, and no "
                "type holds both. Convert those inputs separately."
            )
        dtypes[field.name] = row_codec.DTYPES[code]
    return dtypes


def _inputs(
    job: Job, resolver: Resolver, sources: Sequence[Source], outcome: Outcome, digests: np.ndarray
) -> tuple[Input, ...]:
    edges = first_rows(job.sizes)
    kept = np.diff(outcome.assignment.rows.searchsorted(edges)).tolist()
    cuts_at = np.cumsum([0, *kept])
    inputs = []
    for number, source in enumerate(sources):
        hashed = hashlib.sha256(np.ascontiguousarray(digests[edges[number] : edges[number + 1]]))
        some_names = outcome.obs.index[cuts_at[number] : cuts_at[number + 1]][:100]
        hashed.update(json.dumps([str(name) for name in some_names]).encode())
        panel = outcome.source_panels[number] if job.width else 0
        digest, read = hashed.hexdigest()[:16], job.sizes[number]
        inputs.append(
            Input(resolver.names[number], *locate(source), digest, read, kept[number], int(panel))
        )
    return tuple(inputs)


def _json_names(index: pd.Index, order: np.ndarray) -> Piece:
    """The samples' names in stored order, escaped to stand between quotes."""
    texts = pa.array(index if isinstance(index.dtype, pd.StringDtype) else index.map(str))
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    texts = texts.cast(pa.large_string()).fill_null("").take(order)
    odd = pc.match_substring_regex(texts, r'["\\\x00-\x1f]')
    if pc.any(odd).as_py():
        escaped = [json.dumps(text)[1:-1] for text in texts.filter(odd).to_pylist()]
        texts = pc.replace_with_mask(texts, odd, pa.array(escaped, pa.large_string()))
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1)[1:]
    return Piece.of_ends(np.frombuffer(data or b"", np.uint8), ends)


def _orders(order: np.ndarray, splits: np.ndarray) -> list[np.ndarray]:
    by_row = np.empty(len(order), entries.ORDER)
    by_row["position"][order] = np.arange(len(order))
    return [by_row, by_row[splits.argsort(kind="stable")]]


def stage_entries(job: Job, part: str, name: str, blocks: Any) -> Stored:
    """Stage one of a part's files of entries, from consecutive blocks of them."""
    path, count, size, crc = f"meta/{part}/{name}", 0, 0, 0
    with replacing(job.staged / path, durable=True) as stream:
        for block in blocks:
            raw = entries.seal(block, path, count)
            stream.write(raw.data)
            count, size, crc = count + len(block), size + len(raw), crc32(raw, crc)
    return Stored(path, size, crc)


class _Tables:
    """A part's tables, written before the part has its name, which depends on them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Stored] = {}
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def add(self, name: str, content: pd.DataFrame | bytes) -> None:
        with replacing(self._folder / name, durable=True) as stream:
            if isinstance(content, bytes):
                stream.write(content)
            else:
                write_frame(content, stream)
        size = crc = 0
        with (self._folder / name).open("rb") as written:
            while block := written.read(io.DEFAULT_BUFFER_SIZE << 8):
                size, crc = size + len(block), crc32(block, crc)
                self._hash.update(block)
        self._files[name] = Stored(name, size, crc)

    def stage(self, job: Job, part: str) -> dict[str, Stored]:
        (job.staged / "meta" / part).mkdir(parents=True, exist_ok=True)
        for name in self._files:
            (self._folder / name).replace(job.staged / "meta" / part / name)
        return {
            name: replace(file, url=f"meta/{part}/{name}") for name, file in self._files.items()
        }


def _write_tables(job: Job, outcome: Outcome) -> _Tables:
    tables, schema = _Tables(job.work / f"tables-{uuid.uuid4().hex}"), outcome.schema
    tables.add(names.OBS, outcome.obs)
    tables.add(names.ANNOTATIONS, json.dumps(schema.annotations()).encode())
    if schema.var is not None:
        tables.add(names.VAR, schema.var)
        tables.add(names.PANELS, np.packbits(outcome.panels, axis=1).tobytes())
    return tables


def _write_tasks(
    job: Job, sizes: np.ndarray, tar_cuts: Sequence[cuts.Cut]
) -> list[tuple[int, int]]:
    """Stretches of tars: small enough to share out and to fit in memory, and no smaller."""
    firsts = np.cumsum([0, *(cut.samples for cut in tar_cuts)])[:-1]
    spilled = np.add.reduceat(sizes, firsts, dtype=np.int64)
    most = min(job.memory // 2, max(int(spilled.sum()) // (8 * job.jobs), 1 << 20))
    weights = np.maximum(spilled, most // _MOST_TARS_A_TASK)
    return [(some.start, some.stop) for some in batches(weights, most)]
