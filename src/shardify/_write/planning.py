"""From sources and decisions to a job: its tasks, its memory and its disk."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardify._resolve.resolver import Resolver
from shardify._schema.cores import usable_cores
from shardify._schema.errors import InputError
from shardify._schema.options import Options
from shardify._schema.units import in_bytes
from shardify._sources.base import Source
from shardify._sources.discover import Discovery, describe
from shardify._store import manifest as names
from shardify._store.row_codec import MAX_WIDTH
from shardify._write.job import Job, first_rows
from shardify._write.layout import stored_order
from shardify._write.target import Target

_INTERPRETER = 350_000_000
_LEAST_TASK_MEMORY = 100_000_000
_MOST_TASK_MEMORY = 1_000_000_000
_MOST_CLASSES = 10_000_000
_TASKS_A_JOB = 4


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _stamp(paths: Iterable[Path]) -> str:
    stats = ((str(path), path.stat()) if path.exists() else (str(path), None) for path in paths)
    return _hash([(name, stat and (stat.st_size, stat.st_mtime_ns)) for name, stat in stats])


def stamp(source: Source) -> str:
    """Changes when the source's files do. One that has none is never taken to be the same."""
    return _stamp(source.files()) if source.files() else uuid.uuid4().hex


def job_key(discovery: Discovery, stamps: Sequence[str], options: Options) -> str:
    """The same only for the same command on unchanged files."""
    labels, genes = options.labels, options.genes
    named = [labels.labels, labels.rename_labels, genes.genes, genes.like, *genes.gene_positions]
    named += [item.partition("=")[2] for item in labels.hierarchy]
    paths = [Path(name) for name in named if name and os.path.exists(name)]  # noqa: PTH110
    tables = _stamp(path / names.NAME if path.is_dir() else path for path in paths)
    described = [describe(source) for source in discovery.sources]
    flat = options.flat(run=False) | {"append": options.run.append}
    return _hash([importlib.metadata.version("shardify"), described, stamps, flat, tables])


def threads_and_memory(options: Options, least: int = _LEAST_TASK_MEMORY) -> tuple[int, int]:
    """How many tasks run at once if each needs `least` bytes, and the bytes for each."""
    spare = options.run.memory - _INTERPRETER
    jobs = max(min(options.run.jobs or usable_cores(), spare // least), 1)
    return jobs, min(spare // jobs, _MOST_TASK_MEMORY)


class Needs(NamedTuple):
    """Estimates, in bytes."""

    spill: int
    shards: int


def disk_needed(sources: Sequence[Source], resolver: Resolver, options: Options) -> Needs:
    rows = resolver.candidates().rows
    kept = np.diff(rows.searchsorted(first_rows(resolver.sizes)))
    vocabulary, members = resolver.vocabulary, len(resolver.fields)
    compact = plain = 0.0
    for number, source in enumerate(sources):
        size = source.nbytes() * kept[number] / max(resolver.sizes[number], 1)
        if vocabulary:
            share = np.mean(
                [(where.targets >= 0).mean() for where in vocabulary.maps[number].values()]
            )
            nonzeros, counts = size / 8 * share, vocabulary.values[number] == "counts"
            compact += nonzeros * (1.6 if counts else 5)
            plain += nonzeros * (4 if counts else 6)
        else:
            compact, plain = compact + size, plain + size
    if options.output.encoding == "packed":
        return Needs(int(compact), int(compact) + 850 * len(rows))
    return Needs(
        int(compact), int(plain) + (2100 + 900 * members * (1 + bool(vocabulary))) * len(rows)
    )


def check_disk(wanted: Iterable[tuple[Path, int]]) -> None:
    """Raise unless each file system has room for all that is wanted of it."""
    devices: dict[int, tuple[Path, int]] = {}
    for path, size in wanted:
        there = next(folder for folder in (path, *path.parents) if folder.exists())
        first, before = devices.get(there.stat().st_dev, (there, 0))
        devices[there.stat().st_dev] = first, before + size
    for path, size in devices.values():
        free = shutil.disk_usage(path).free
        if size > free:
            raise InputError(
                f"{path} has {in_bytes(free)} free, and about {in_bytes(size)} is needed. Free "
                "some space, use --encoding packed, or put the spill on another disk with --tmp."
            )


def spill_folder(target: Target, options: Options) -> Path:
    if options.run.tmp is None:
        return target.work / "spill"
    return Path(options.run.tmp).expanduser().absolute() / f"shardify-{_hash(str(target.root))}"


def width_of(resolver: Resolver) -> int:
    """The number of genes, once it and the number of classes are known to be within the limits."""
    width = len(resolver.vocabulary.var) if resolver.vocabulary else 0
    classes = len(resolver.candidates().classes)
    if width > MAX_WIDTH:
        raise InputError(
            f"{width:,} genes is past the limit of {MAX_WIDTH:,}. Choose with --genes."
        )
    if classes > _MOST_CLASSES:
        raise InputError(
            f"{classes:,} classes is past the limit of {_MOST_CLASSES:,}. Check --label."
        )
    return width


def plan_job(
    target: Target,
    discovery: Discovery,
    stamps: list[str],
    resolver: Resolver,
    options: Options,
    base: list[str],
) -> Job:
    """Decide the tasks, and save the job with what they read."""
    sources, candidates = discovery.sources, resolver.candidates()
    jobs, memory = threads_and_memory(options)
    spill, needs = spill_folder(target, options), disk_needed(sources, resolver, options)
    check_disk([(spill, needs.spill), (target.root, needs.shards)])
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
        cwd=str(Path.cwd()),
        key=job_key(discovery, stamps, options),
        base=base,
        options=options.flat(run=False),
        append=options.run.append,
        skipped=discovery.skipped,
        sources=[describe(source) for source in sources],
        stamps=stamps,
        sizes=[int(size) for size in resolver.sizes],
        maps=[{name: numbers[id(where)] for name, where in own.items()} for own in maps],
        fields=tuple(resolver.fields),
        width=width_of(resolver),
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
