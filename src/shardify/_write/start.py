"""Starting a conversion: afresh, or where the same command left off."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardify._core.errors import note
from shardify._sources.discover import describe
from shardify._store.manifest import Manifest
from shardify._write import append, disk, fingerprints, planning, repeats
from shardify._write.conversion import Conversion
from shardify._write.files import remove_temporaries
from shardify._write.inputs import Inputs
from shardify._write.job import JOB_FILE, Job
from shardify._write.options import Options
from shardify._write.protection import check_reads_survive
from shardify._write.settings import check_is_free, resolver_for, settle
from shardify._write.target import OutputFolder, part_ids


def start(
    target: OutputFolder, inputs: Sequence[Any], given: dict[str, Any], config: Path | None
) -> Conversion:
    """An unfinished job is given up only once the new command is known to be sound."""
    named = Inputs(inputs, Options.of(**given), target)
    manifest = target.check_is_ours()
    options = settle(given, manifest, target)
    old = Job.load(target.root)
    published = old is not None and Conversion(target, old).is_published()
    if not published:
        check_is_free(target, manifest, options)

    discovery = named.discover(options)
    check_reads_survive(target, manifest, options, named, discovery, config)
    base = manifest if options.run.append else None
    if base:
        # If this very command published the last part, only its tidying up is left to do.
        parts = base.parts[:-1] if published else base.parts
        discovery = repeats.leave_out_stored(discovery, named.paths, target.root, parts)
    sources = discovery.sources
    stamped = [fingerprints.of_source(source) for source in sources]
    same = old is not None and old.key == fingerprints.of_job(sources, stamped, options)
    if old and same and (published or _can_go_on(old, target, manifest, options)):
        note("Carrying on from the tasks that an earlier run finished.")
        remove_temporaries(old.work, Path(old.spill))
        return Conversion(target, old, sources)

    check_is_free(target, manifest, options)
    if base and published:
        discovery = repeats.leave_out_stored(discovery, named.paths, target.root, base.parts)
        sources = discovery.sources
        stamped = [fingerprints.of_source(source) for source in sources]
    resolver = resolver_for(sources, options, target.root if base else None)
    if base:
        append.check_fields(resolver.fields, base, str(target.root))
    if old and not published:
        objects = [source.name for source in sources if describe(source) is None]
        cause = (
            f"{objects[0]} is a Python object, which may have changed"
            if objects
            else "An input or an option has changed"
        )
        note(f"{cause} since the unfinished run, so this starts afresh.")
    if old:
        Conversion(target, old).discard()
    target.clear_work(last=JOB_FILE)
    shutil.rmtree(disk.spill_folder(target, options), ignore_errors=True)
    job = planning.plan_job(target, discovery, stamped, resolver, options, part_ids(manifest))
    return Conversion(target, job, sources, resolver)


def _can_go_on(job: Job, target: OutputFolder, manifest: Manifest | None, options: Options) -> bool:
    """Whether a job of the same command also suits the folder, --tmp and --memory as they are."""
    if job.base != part_ids(manifest):
        return False
    moved = options.run.tmp and Path(job.spill).parent != disk.spill_folder(target, options)
    return bool(job.manifest) or (not moved and job.memory <= planning.spare_memory(options))
