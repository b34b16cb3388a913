"""Planning a conversion: carry on with the job in the output folder, or save a new job."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardify._core.atomic import TEMPORARIES
from shardify._core.errors import note
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.discover import describe
from shardify._sources.stored.shards import ShardsInput
from shardify._write import fingerprints, resources
from shardify._write.conversion import Conversion, tidy_published_job
from shardify._write.job import HINTS, JOB_FILE, Job, edges_of
from shardify._write.layout.stored_order import positions_of
from shardify._write.output_folder import OutputFolder, part_ids
from shardify._write.passes import stored_inputs
from shardify._write.preflight import Preflight, Request, checked_width

_TASKS_PER_THREAD = 4
_MIN_TASK_BYTES = 4 << 20


def plan(request: Request, output: OutputFolder) -> Conversion:
    """Return the conversion that carries out `request`. The caller holds the folder's lock.

    An unfinished job of another command is discarded only after the request has passed its
    checks, so that a typing mistake does not cost the finished tasks.
    """
    old = Job.load(output.root)
    published = old is not None and old.is_published()
    preflight = Preflight(request, output, published=published)
    sources, options = preflight.discovery.sources, preflight.options
    source_fingerprints = [fingerprints.of_source(source) for source in sources]
    is_same_command = old and old.key == fingerprints.of_job(sources, source_fingerprints, options)
    if old and published and old.in_place_key:
        # The input is now the job's result, to which the options must not be applied again.
        is_same_command = old.in_place_key == _in_place_key(output, preflight, source_fingerprints)
    if old and is_same_command and (published or _can_resume(old, output, preflight)):
        note("Carrying on from the tasks that an earlier run finished.")
        # A process that was killed leaves half-written files behind.
        for path in [*old.work.rglob(TEMPORARIES), *Path(old.spill).rglob(TEMPORARIES)]:
            path.unlink(missing_ok=True)
        return Conversion(output, old, sources)

    if published:
        preflight.count_published_job()
        tidy_published_job(output)
        sources = preflight.discovery.sources
        source_fingerprints = [fingerprints.of_source(source) for source in sources]
    resolver = preflight.resolve()
    if old and not published:
        cause = "An input or an option has changed"
        if objects := [source.name for source in sources if describe(source) is None]:
            cause = f"{objects[0]} is a Python object, which may have changed"
        note(f"{cause} since the unfinished run, so this starts afresh.")
        Conversion(output, old).discard()
    output.clear_work(last=JOB_FILE)
    shutil.rmtree(resources.spill_root(output, options.run), ignore_errors=True)
    job = _new_job(output, preflight, resolver, source_fingerprints)
    return Conversion(output, job, sources, resolver)


def _in_place_key(
    output: OutputFolder, preflight: Preflight, source_fingerprints: Sequence[str]
) -> str | None:
    """Hash the command, but not the shard set that it replaces. None if that is not an input."""
    sources, options = preflight.discovery.sources, preflight.options
    others = [n for n, source in enumerate(sources) if not preflight.inputs.is_in_place(source)]
    if len(others) == len(sources):
        return None
    if (like := options.genes.like) and output.is_at(Path(like)):
        options = replace(options, genes=replace(options.genes, like=None))
    files = [source_fingerprints[number] for number in others]
    return fingerprints.of_job([sources[number] for number in others], files, options)


def _can_resume(job: Job, output: OutputFolder, preflight: Preflight) -> bool:
    """Whether a job of the same command still suits the output folder, --tmp and --memory."""
    if job.base != part_ids(preflight.manifest):
        return False
    if job.manifest:
        return True  # Every task has finished, so the spill and the memory no longer matter.
    run = preflight.options.run
    tmp_has_changed = run.tmp and Path(job.spill).parent != resources.spill_root(output, run)
    return not tmp_has_changed and job.memory <= resources.memory_for_all_tasks(run)


def _new_job(
    output: OutputFolder, preflight: Preflight, resolver: Resolver, source_fingerprints: list[str]
) -> Job:
    """Decide the tasks, and save the job and the arrays that its tasks read."""
    sources, options = preflight.discovery.sources, preflight.options
    candidates = resolver.candidates()
    threads, memory = resources.thread_count(options.run), resources.memory_per_task(options.run)
    resources.report_lowered_budget(options.run)
    width = checked_width(resolver)
    preflight.check_disk(resources.estimate_disk(sources, resolver, candidates, options))

    hints = positions_of(candidates, options.output.seed)
    row_ranges = list(_encode_tasks(sources, resolver.sizes, hints, threads, memory))
    used = sorted({source for task in row_ranges for source, _, _ in task})
    # Sources with the same genes share one column map, which is saved only once.
    maps = resolver.vocabulary.maps if resolver.vocabulary else [{} for _ in sources]
    distinct = {id(column_map): column_map for by_field in maps for column_map in by_field.values()}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    name = f"job-{uuid.uuid4().hex[:12]}"
    job = Job(
        out=str(output.root),
        spill=str(resources.spill_root(output, options.run) / name),
        name=name,
        key=fingerprints.of_job(sources, source_fingerprints, options),
        base=part_ids(preflight.manifest),
        options=options,
        skipped=preflight.discovery.skipped,
        sources=[describe(source) for source in sources],
        fingerprints=source_fingerprints,
        sizes=[int(size) for size in resolver.sizes],
        maps=[{field: numbers[id(by_field[field])] for field in by_field} for by_field in maps],
        fields=tuple(resolver.fields),
        width=width,
        memory=memory,
        jobs=threads,
        preparations=[(s, n) for s in used for n in range(sources[s].preparations(memory // 2))],
        row_ranges=row_ranges,
        in_place_key=_in_place_key(output, preflight, source_fingerprints),
    )
    job.save_array(HINTS, hints)
    for number, column_map in enumerate(distinct.values()):
        job.save_array(f"map-{number}", np.array([column_map.targets, column_map.flags], np.int32))
    job.save()
    return job


def _encode_tasks(
    sources: Sequence[Source], sizes: Sequence[int], hints: np.ndarray, threads: int, memory: int
) -> Iterator[list[tuple[int, int, int]]]:
    """Yield the `(source, start, stop)` ranges of each encode task.

    Each task reads about `goal` bytes: large sources are cut, and small ones are grouped. A range
    is left out if none of its rows can be kept.
    """
    nbytes, edges = [source.nbytes() + 1 for source in sources], edges_of(sizes)
    goal = min(max(sum(nbytes) // (_TASKS_PER_THREAD * threads), _MIN_TASK_BYTES), memory * 3 // 2)
    task: list[tuple[int, int, int]] = []
    task_bytes = 0.0
    for number, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        if isinstance(source, ShardsInput):
            yield from ([(number, *span)] for span in stored_inputs.position_ranges(source, goal))
            continue
        pieces = max(min(round(nbytes[number] / goal), size), 1) if source.seekable() else 1
        for piece in range(pieces):
            start, stop = size * piece // pieces, size * (piece + 1) // pieces
            if (hints[edges[number] + start : edges[number] + stop] >= 0).any():
                task.append((number, int(start), int(stop)))
                task_bytes += nbytes[number] / pieces
            # Rounding can make a piece smaller than the goal, and it still gets its own task.
            if task_bytes >= 0.6 * goal:
                yield task
                task, task_bytes = [], 0.0
    if task:
        yield task
