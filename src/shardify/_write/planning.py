"""From sources and decisions to a job: its tasks and its memory."""

import uuid
from collections.abc import Iterator, Sequence

import numpy as np

from shardify._core.cgroups import memory_limit
from shardify._core.cores import usable_cores
from shardify._core.errors import InputError, note, warn
from shardify._core.units import in_bytes
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.discover import Discovery, describe
from shardify._store.codec.row_codec import MAX_WIDTH
from shardify._write import disk, fingerprints
from shardify._write.cuts import stored_order
from shardify._write.job import Job, first_rows
from shardify._write.options import Options
from shardify._write.target import OutputFolder

_INTERPRETER = 350_000_000
_LEAST_TASK_MEMORY = 100_000_000
_MOST_TASK_MEMORY = 1_000_000_000
_TASKS_A_JOB = 4
_LIMIT_SHARE = 0.75
"""Of the memory limit. The rest is for obs, which comes on top of the budget."""


def _budget(options: Options) -> int:
    """`--memory`, lowered to what this process may use unless the tasks run on a cluster."""
    if options.run.scheduler:
        return options.run.memory
    allowed = max(int(memory_limit() * _LIMIT_SHARE), _INTERPRETER + _LEAST_TASK_MEMORY)
    return min(options.run.memory, allowed)


def spare_memory(options: Options) -> int:
    """What the budget leaves for tasks."""
    return _budget(options) - _INTERPRETER


def _report_lowered_budget(options: Options) -> None:
    budget, limit = _budget(options), memory_limit()
    if budget == options.run.memory:
        return
    cause = f"This process may use {in_bytes(limit)} (the machine's memory, or a cgroup's limit)"
    if budget > limit:
        warn(f"{cause}, and converting needs {in_bytes(budget)}. If it is killed, allow it more.")
    else:
        note(f"{cause}, so --memory is lowered to {in_bytes(budget)}. The result is the same.")


def threads_and_memory(options: Options, least: int = _LEAST_TASK_MEMORY) -> tuple[int, int]:
    """How many tasks run at once if each needs `least` bytes, and the bytes for each."""
    spare = spare_memory(options)
    jobs = max(min(options.run.jobs or usable_cores(), spare // least), 1)
    return jobs, min(spare // jobs, _MOST_TASK_MEMORY)


def width_of(resolver: Resolver) -> int:
    """The number of genes, once it is known to be within the limit."""
    width = len(resolver.vocabulary.var) if resolver.vocabulary else 0
    if width > MAX_WIDTH:
        raise InputError(
            f"{width:,} genes is past the limit of {MAX_WIDTH:,}. Choose with --genes."
        )
    return width


def plan_job(
    target: OutputFolder,
    discovery: Discovery,
    stamped: list[str],
    resolver: Resolver,
    options: Options,
    base: list[str],
) -> Job:
    """Decide the tasks, and save the job with what they read."""
    sources, candidates = discovery.sources, resolver.candidates()
    jobs, memory = threads_and_memory(options)
    _report_lowered_budget(options)
    width, name = width_of(resolver), f"job-{uuid.uuid4().hex[:12]}"
    spill = disk.spill_folder(target, options) / name
    needs = disk.needed(sources, resolver, options, memory)
    disk.check([(spill, needs.spill), (target.root, needs.shards)])
    hints = np.full(sum(resolver.sizes), -1, np.int64)
    hints[candidates.rows[stored_order(candidates)]] = np.arange(len(candidates.rows))
    stretches = list(_stretches(sources, resolver.sizes, hints, jobs, memory))
    needed = sorted({source for task in stretches for source, _, _ in task})
    maps = resolver.vocabulary.maps if resolver.vocabulary else [{} for _ in sources]
    distinct = {id(where): where for own in maps for where in own.values()}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    job = Job(
        out=str(target.root),
        spill=str(spill),
        name=name,
        key=fingerprints.of_job(sources, stamped, options),
        base=base,
        options=options.flat(run=False),
        append=options.run.append,
        skipped=discovery.skipped,
        sources=[describe(source) for source in sources],
        stamps=stamped,
        sizes=[int(size) for size in resolver.sizes],
        maps=[{name: numbers[id(where)] for name, where in own.items()} for own in maps],
        fields=tuple(resolver.fields),
        width=width,
        memory=memory,
        jobs=jobs,
        preparations=[(s, n) for s in needed for n in range(sources[s].preparations(memory // 2))],
        stretches=stretches,
    )
    job.save_array("hints", hints)
    for number, where in enumerate(distinct.values()):
        job.save_array(f"map-{number}", np.array([where.targets, where.flags], np.int32))
    job.save()
    return job


def _stretches(
    sources: Sequence[Source], sizes: Sequence[int], hints: np.ndarray, jobs: int, memory: int
) -> Iterator[list[tuple[int, int, int]]]:
    """Tasks of about equal input: large sources are cut, and small ones are grouped."""
    nbytes, edges = [source.nbytes() + 1 for source in sources], first_rows(sizes)
    goal = min(max(sum(nbytes) // (_TASKS_A_JOB * jobs), 4 << 20), memory * 3 // 2)
    task: list[tuple[int, int, int]] = []
    load = 0.0
    for number, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        pieces = max(min(round(nbytes[number] / goal), size), 1) if source.seekable() else 1
        for piece in range(pieces):
            start, stop = size * piece // pieces, size * (piece + 1) // pieces
            if (hints[edges[number] + start : edges[number] + stop] >= 0).any():
                task.append((number, int(start), int(stop)))
                load += nbytes[number] / pieces
            if load >= 0.6 * goal:
                yield task
                task, load = [], 0.0
    if task:
        yield task
