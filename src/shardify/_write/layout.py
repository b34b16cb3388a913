"""Between the passes: with every sample measured, decide the part and write its tables."""

import hashlib
import importlib.metadata
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._resolve.outcome import Outcome
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.cells.source import CellSource
from shardify._store import entries
from shardify._store import manifest as names
from shardify._store.codec.pieces import Piece
from shardify._store.manifest import InputRecord, Manifest, Part
from shardify._write import cuts, tars
from shardify._write.facts import collect, dtypes_of, measures_of
from shardify._write.job import Job, first_rows
from shardify._write.options import Options
from shardify._write.repeats import check_samples_are_new, input_digest, locate
from shardify._write.spill import batches
from shardify._write.staging import stage_entries, write_tables
from shardify._write.tars import WHERE, TarLayout

_MOST_TARS_A_TASK = 64


def lay_out(
    job: Job, resolver: Resolver, sources: Sequence[Source], previous: Manifest | None
) -> TarLayout:
    """Decide the new part, stage its tables, and save what the write pass needs."""
    facts, tasks, spill_sizes = collect(job)
    _report_empty_cells(job, sources, facts)
    outcome = resolver.finish(measures_of(job, facts))
    assignment = outcome.assignment
    order = cuts.stored_order(assignment)
    inputs = _inputs(job, resolver, sources, outcome, facts["digest"])

    before = sum(part.samples for part in previous.parts) if previous else 0
    facts = facts[assignment.rows[order]]
    where = np.empty(len(order), WHERE)
    for key in ("offset", "size", "digest"):
        where[key] = facts[key]
    where["task"], where["row"] = tasks[assignment.rows[order]], before + order
    where["label"] = assignment.labels[order]
    if previous:
        check_samples_are_new(job, inputs, outcome.obs, where[order.argsort()], spill_sizes)

    encoding = job.options["encoding"] or "plain"
    dtypes = dtypes_of(job, facts)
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

    tables = write_tables(job, outcome)
    lineage = [part.id for part in previous.parts] if previous else []
    identity = [lineage, encoding, runs, tar_cuts, assignment.classes, tables.digest]
    hashed = hashlib.sha256(json.dumps(identity).encode())
    for key in ("digest", "row"):
        hashed.update(np.ascontiguousarray(where[key]).data)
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
    layout = TarLayout(addition, spill_sizes, _write_tasks(job, where["size"], tar_cuts))
    layout.save(job)
    return layout


def provenance(
    options: dict[str, Any], skipped: dict[str, str], outcome: Outcome
) -> dict[str, Any]:
    return {
        "shardify": importlib.metadata.version("shardify"),
        "options": {name: value for name, value in options.items() if name in Options.declared()},
        "dropped": outcome.assignment.dropped,
        "skipped": skipped,
        "findings": outcome.findings,
    }


def _report_empty_cells(job: Job, sources: Sequence[Source], facts: np.ndarray) -> None:
    edges = first_rows(job.sizes)
    for number, source in enumerate(sources):
        own = facts[edges[number] : edges[number + 1]]
        # A row that was not read has no size.
        empty = np.flatnonzero((own["size"] > 0) & (own["genes"] == 0))
        if isinstance(source, CellSource) and len(empty):
            source.report_empty_cells(empty)


def _inputs(
    job: Job, resolver: Resolver, sources: Sequence[Source], outcome: Outcome, digests: np.ndarray
) -> tuple[InputRecord, ...]:
    edges = first_rows(job.sizes)
    kept = np.diff(outcome.assignment.rows.searchsorted(edges)).tolist()
    cuts_at = np.cumsum([0, *kept])
    inputs = []
    for number, source in enumerate(sources):
        hashed = hashlib.sha256(digests[edges[number] : edges[number + 1]].tobytes())
        some_names = outcome.obs.index[cuts_at[number] : cuts_at[number + 1]][:100]
        hashed.update(json.dumps([str(name) for name in some_names]).encode())
        panel = outcome.source_panels[number] if job.width else 0
        digest, read = input_digest(source, hashed.hexdigest()), job.sizes[number]
        inputs.append(
            InputRecord(
                resolver.names[number], *locate(source), digest, read, kept[number], int(panel)
            )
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


def _write_tasks(
    job: Job, sizes: np.ndarray, tar_cuts: Sequence[cuts.Cut]
) -> list[tuple[int, int]]:
    """Stretches of tars: small enough to share out and to fit in memory, and no smaller."""
    firsts = np.cumsum([0, *(cut.samples for cut in tar_cuts)])[:-1]
    spilled = np.add.reduceat(sizes, firsts, dtype=np.int64)
    most = min(job.memory // 2, max(int(spilled.sum()) // (8 * job.jobs), 1 << 20))
    weights = np.maximum(spilled, most // _MOST_TARS_A_TASK)
    return [(some.start, some.stop) for some in batches(weights, most)]
