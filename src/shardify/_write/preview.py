"""A dry run: what a conversion would write, and all that stands in its way."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import InputError
from shardify._resolve.diagnostics import Problems
from shardify._store.manifest import InputRecord, Manifest, Part
from shardify._write import append, cuts, disk, planning, repeats
from shardify._write.inputs import Inputs
from shardify._write.job import first_rows
from shardify._write.layout import provenance
from shardify._write.options import Options
from shardify._write.protection import check_reads_survive
from shardify._write.settings import check_is_free, resolver_for, settle
from shardify._write.target import OutputFolder


@dataclass(frozen=True)
class Preview:
    """`manifest` describes the new part and names no file. It is None if problems hide it."""

    manifest: Manifest | None
    needs: disk.Needs | None
    problems: list[str]


def dry_run(
    inputs: Sequence[Any], target: OutputFolder | None, given: dict[str, Any], config: Path | None
) -> Preview:
    problems: list[str] = []
    manifest = needs = previous = None
    typed = Options.of(**given)
    named = Inputs(inputs, typed, target, problems)
    try:
        if target:
            previous = target.check_is_ours()
            check_is_free(target, previous, typed)
    except InputError as error:
        problems.append(str(error))
        if typed.run.append:
            return Preview(None, None, problems)
    try:
        options = settle(given, previous, target)
        discovery = named.discover(options)
        if target:
            with Problems(problems).tolerated():
                check_reads_survive(target, previous, options, named, discovery, config)
        if not discovery.sources:
            return Preview(None, None, problems)
        out = target.root if target and options.run.append else None
        if previous and out:
            discovery = repeats.leave_out_stored(
                discovery, named.paths, out, previous.parts, problems
            )
        sources = discovery.sources
        resolver = resolver_for(sources, options, out, problems)
        if previous and out:
            append.check_fields(resolver.fields, previous, str(out))
        outcome = resolver.preview()
        assignment, schema = outcome.assignment, outcome.schema
        order = cuts.stored_order(assignment)
        kept = np.diff(assignment.rows.searchsorted(first_rows(resolver.sizes))).tolist()
        sizes = zip(resolver.names, resolver.sizes, kept, strict=True)
        part = Part(
            id="",
            encoding=options.output.encoding or "plain",
            samples=len(order),
            genes=planning.width_of(resolver),
            sample_bytes=0,
            dtypes={},
            runs=cuts.runs_of(assignment.splits[order], assignment.labels[order]),
            files={},
            sources=tuple(
                InputRecord(name, None, 0, "", int(read), own, 0) for name, read, own in sizes
            ),
            provenance=provenance(options.flat(run=False), discovery.skipped, outcome),
        )
        manifest = Manifest(schema.fields, schema.label, schema.classes, schema.values, (part,), ())
        needs = disk.needed(sources, resolver, options, planning.threads_and_memory(options)[1])
        if target:
            spill = disk.spill_folder(target, options)
            disk.check([(spill, needs.spill), (target.root, needs.shards)])
    except InputError as error:
        problems.append(str(error))
    return Preview(manifest, needs, list(dict.fromkeys(problems)))
