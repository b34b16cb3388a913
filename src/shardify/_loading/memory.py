"""Whether a loader's batches and buffers fit in memory.

Prefetching adapts to the memory limit. The batch size and the shuffle buffer never do, since they
decide which batches are drawn, and that must not depend on the machine.
"""

from contextlib import suppress

from shardify._collate.matrices import Dense, Sparse
from shardify._collate.pad import Pad
from shardify._core.cgroups import memory_limit
from shardify._core.cores import ranks_on_node
from shardify._core.errors import InputError, warn
from shardify._core.units import counted, in_bytes
from shardify._loading.batches import BatchMaker
from shardify._loading.epoch_state import EpochState
from shardify._loading.prefetch import LEAST_DEPTH, prefetch_depth
from shardify._loading.readers import ShardFeed
from shardify._loading.stages import ReadStage, thread_count

_LARGE_BATCH = 250_000_000
_SAFE_SHARE = 0.8
"""Of the limit. The rest is for the interpreter, torch and the model."""

_QUEUED_BY_WORKER = 2
"""torch's `prefetch_factor`."""


def _allowance(limit: int, ranks: int = 1) -> str:
    who = "this process" if ranks == 1 else f"the {ranks} ranks on this machine together"
    return f"{who} may use {in_bytes(limit)} (the machine's memory, or a cgroup's limit)"


def check_in_memory(size: int) -> None:
    """Refuse or warn about `in_memory=True` for samples of `size` bytes. Each rank keeps all."""
    limit, ranks = memory_limit(), ranks_on_node()
    held = f"in_memory=True would hold about {in_bytes(size)}"
    remedy = "Leave it out, or take less with subset= or where=."
    if size > limit:
        raise InputError(
            f"{held}, which is more than this machine has for it: {_allowance(limit)}. {remedy}"
        )
    if size * ranks > _SAFE_SHARE * limit:
        warn(f"{held} in each rank, and {_allowance(limit, ranks)}. {remedy}")


def _has_matrices(batches: BatchMaker) -> bool:
    has_cells = any(field.kind == "sparse" for field in batches.context.fields)
    return has_cells and isinstance(batches.collator, Dense | Sparse | Pad)


def _row_bytes(batches: BatchMaker) -> int:
    """What a sample takes in a batch however few values it stores: dense rows and their mask."""
    row_bytes, collator = batches.collation().row_bytes, batches.collator
    if row_bytes is None and _has_matrices(batches):
        # Beside ragged or bytes fields, a collation gives no size. Ask about the matrices alone.
        sparse = tuple(field for field in batches.context.fields if field.kind == "sparse")
        matrices = Dense() if isinstance(collator, Pad) else collator
        row_bytes = batches.bind_quietly(matrices, sparse).row_bytes
    return row_bytes or 0


def check_memory(course: EpochState, read: ReadStage, workers: int, threads: int | None) -> None:
    """Refuse batches that cannot fit. Warn if they are very large or the buffers may not fit."""
    plan, world_size = course.cursor.plan(), 1
    with suppress(InputError):  # The process group may not exist yet. Iterating asks again.
        world_size = course.place()[1]
    sampling, steps = plan.sampling, plan.steps(0, world_size)
    limit, ranks = memory_limit(), ranks_on_node()
    rows = sampling.batch_size
    if steps <= 2:
        rows = min(rows, -(-len(plan.population) // world_size))
    batch = rows * _row_bytes(read.batches)

    def in_flight(depth: int) -> int:
        """Those being made or waiting, and the one that the training loop holds."""
        return min(1 + (workers * (depth + _QUEUED_BY_WORKER) or depth), steps)

    sharers = ranks * max(workers, 1)
    count = in_flight(prefetch_depth(batch + 1, thread_count(threads, sharers), limit // sharers))
    batches = (
        f"A batch of {counted(rows, 'sample')} takes {in_bytes(batch)}, and with "
        f"{count} in flight the loader needs {in_bytes(count * batch)}"
    )
    remedy = "Lower batch_size or num_workers" if workers else "Lower batch_size"
    if _has_matrices(read.batches):
        remedy += ", choose columns with genes=, or use collate=Sparse(measured=False)"
    if in_flight(LEAST_DEPTH) * batch > limit:
        raise InputError(f"{batches}, but {_allowance(limit)}. {remedy}.")

    # One window is being collated while the next is read. Workers divide each between them.
    windows = min(-(-steps // sampling.window), 2)
    samples = windows * min(sampling.window * rows, len(plan.population))
    buffers = samples * read.sample_bytes if isinstance(read.around.feed, ShardFeed) else 0
    is_tight = (count * batch + buffers) * ranks > _SAFE_SHARE * limit
    if batch >= _LARGE_BATCH or (is_tight and count * batch >= buffers):
        allowance = f", while {_allowance(limit, ranks)}" if is_tight else ""
        warn(f"{batches}{allowance}. {remedy}.")
    if is_tight and buffers > count * batch:
        warn(
            f"With shuffle_buffer={sampling.shuffle_buffer:,}, the loader's buffers take up to "
            f"{in_bytes(buffers)} in each rank, and {_allowance(limit, ranks)}. Allow more memory, "
            "or pass a smaller shuffle_buffer. That changes the order of the samples, so use the "
            "same value on all ranks and when you resume."
        )
