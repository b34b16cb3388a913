"""How much memory each task of a conversion gets, and how much disk the conversion needs."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardify._core.cgroups import memory_limit
from shardify._core.cores import usable_cores
from shardify._core.errors import InputError, note, warn
from shardify._core.home import expand_home
from shardify._core.units import in_bytes
from shardify._resolve.outcome import Assignment
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._write import fingerprints
from shardify._write.options import Options, RunOptions
from shardify._write.output_folder import OutputFolder

_INTERPRETER_MEMORY = 350_000_000
_MIN_TASK_MEMORY = 100_000_000
_MAX_TASK_MEMORY = 1_000_000_000
_MAX_SHARE_OF_LIMIT = 0.75
"""The rest of the process's memory limit is left for the arrays with an item for each sample."""

_SCRATCH_PER_SAMPLE = 300
"""The bytes of temporary files in which a sample's obs and its info are kept and sorted."""


def _budget(run: RunOptions) -> int:
    """Return `--memory`, lowered to what this process may use unless Dask runs the tasks."""
    if run.scheduler:
        return run.memory
    allowed = max(int(memory_limit() * _MAX_SHARE_OF_LIMIT), _INTERPRETER_MEMORY + _MIN_TASK_MEMORY)
    return min(run.memory, allowed)


def report_lowered_budget(run: RunOptions) -> None:
    budget, limit = _budget(run), memory_limit()
    if budget == run.memory:
        return
    cause = f"This process may use {in_bytes(limit)} (the machine's memory, or a cgroup's limit)"
    if budget > limit:
        warn(f"{cause}, and converting needs {in_bytes(budget)}. If it is killed, allow it more.")
    else:
        note(f"{cause}, so --memory is lowered to {in_bytes(budget)}. The result is the same.")


def memory_for_all_tasks(run: RunOptions) -> int:
    return _budget(run) - _INTERPRETER_MEMORY


def thread_count(run: RunOptions, task_memory: int = _MIN_TASK_MEMORY) -> int:
    """Return how many tasks can run at once, if each needs `task_memory` bytes."""
    return max(min(run.jobs or usable_cores(), memory_for_all_tasks(run) // task_memory), 1)


def memory_per_task(run: RunOptions) -> int:
    return min(memory_for_all_tasks(run) // thread_count(run), _MAX_TASK_MEMORY)


class DiskEstimate(NamedTuple):
    """The bytes that the spill and the new tars will take."""

    spill: int
    shards: int


def estimate_disk(
    sources: Sequence[Source], resolver: Resolver, candidates: Assignment, options: Options
) -> DiskEstimate:
    """Estimate the disk space from the sources' sizes, without reading their samples."""
    samples, vocabulary = candidates.size, resolver.vocabulary
    kept, read_memory = candidates.kept_by_source(resolver.sizes), memory_per_task(options.run) // 2
    packed = plain = scratch = 0.0
    for number, source in enumerate(sources):
        nbytes = source.nbytes()
        kept_bytes = nbytes * kept[number] / max(resolver.sizes[number], 1)
        if not vocabulary:
            packed, plain = packed + kept_bytes, plain + kept_bytes
            continue
        maps = vocabulary.maps[number].values()
        share_of_genes = np.mean([(column_map.targets >= 0).mean() for column_map in maps])
        # A source counts 8 bytes for a non-zero value. Stored, it takes the bytes below.
        nonzeros, counts = kept_bytes / 8 * share_of_genes, vocabulary.values[number] == "counts"
        packed += nonzeros * (1.6 if counts else 5)
        plain += nonzeros * (4 if counts else 6)
        if kept[number] and source.preparations(read_memory):
            scratch += 1.5 * nbytes
    # A member has a header of 512 bytes, and on average half as much padding. A packed sample is
    # one member. A plain one has two for its class and name, and one or two for each field.
    if options.output.encoding == "packed":
        shards = packed + 850 * samples
    else:
        members = len(resolver.fields) * (2 if vocabulary else 1)
        shards = plain + (2100 + 900 * members) * samples
    return DiskEstimate(
        spill=int(packed + scratch) + _SCRATCH_PER_SAMPLE * samples, shards=int(shards)
    )


def check_free_space(needs: Iterable[tuple[Path, int]]) -> None:
    """Raise unless there is room for so many bytes at each path. Paths may share a disk."""
    by_device: dict[int, tuple[Path, int]] = {}
    for path, size in needs:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        device = existing.stat().st_dev
        first_path, total = by_device.get(device, (existing, 0))
        by_device[device] = first_path, total + size
    for path, size in by_device.values():
        free = shutil.disk_usage(path).free
        if size > free:
            raise InputError(
                f"{path} has {in_bytes(free)} free, and about {in_bytes(size)} is needed. Free "
                "some space, use --encoding packed, or put the spill on another disk with --tmp."
            )


def spill_root_name(output: OutputFolder) -> str:
    """The name depends only on the output, so that a run finds what an abandoned one left."""
    return f"shardify-{fingerprints.of_json(str(output.root))}"


def spill_root(output: OutputFolder, run: RunOptions) -> Path:
    """Return the folder in which each job for `output` makes its own spill folder."""
    parent = expand_home(run.tmp).resolve() if run.tmp else output.work
    return parent / spill_root_name(output)
