"""A dry run: what a conversion would write, and all that stands in its way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardify._schema.errors import InputError
from shardify._sources.discover import discover
from shardify._store.manifest import Input, Manifest, Part
from shardify._write import append, cuts, planning
from shardify._write.conversion import check_is_free, resolver_for, settle_options
from shardify._write.job import first_rows
from shardify._write.layout import provenance, stored_order
from shardify._write.target import Target


@dataclass(frozen=True)
class Preview:
    """`manifest` describes the new part and names no file. It is None if problems hide it."""

    manifest: Manifest | None
    needs: planning.Needs | None
    problems: list[str]


def dry_run(inputs: Sequence[Any], target: Target | None, given: dict[str, Any]) -> Preview:
    problems: list[str] = []
    manifest = needs = previous = None
    if target and target.root.exists():
        try:
            previous = target.check_is_ours()
            check_is_free(target, previous, settle_options(given, previous, target.root))
        except InputError as error:
            problems.append(str(error))
    options = settle_options(given, previous, target.root if target else "OUT")
    try:
        discovery = discover(inputs, options.read, problems=problems, tmp=options.run.tmp)
        sources = discovery.sources
        if not sources:
            return Preview(None, None, problems)
        out = target.root if target and options.run.append else None
        if previous and out:
            append.check_files_are_new(sources, previous, str(out))
        resolver = resolver_for(sources, options, out, problems)
        outcome = resolver.preview()
        assignment, schema = outcome.assignment, outcome.schema
        order = stored_order(assignment)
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
            sources=tuple(Input(name, None, 0, "", int(read), own, 0) for name, read, own in sizes),
            provenance=provenance(options.flat(run=False), discovery.skipped, outcome),
        )
        manifest = Manifest(schema.fields, schema.label, schema.classes, schema.values, (part,), ())
        needs = planning.disk_needed(sources, resolver, options)
        if target:
            spill = planning.spill_folder(target, options)
            planning.check_disk([(spill, needs.spill), (target.root, needs.shards)])
    except InputError as error:
        problems.append(str(error))
    return Preview(manifest, needs, list(dict.fromkeys(problems)))
