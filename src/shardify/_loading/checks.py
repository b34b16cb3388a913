"""Warnings and errors that `build.py` gives before the first batch: about genes, and memory.

Prefetching adapts to the memory limit. The batch size and the shuffle buffer are only checked
against it, because they decide which batches are drawn, and that must not depend on the machine.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._collate.dense import Dense
from shardify._collate.padding import Pad
from shardify._collate.sparse import Sparse
from shardify._core.cgroups import memory_limit
from shardify._core.cores import ranks_on_node
from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted, in_bytes
from shardify._loading.epoch_state import EpochState
from shardify._loading.options import Genes, RuntimeOptions
from shardify._loading.prefetch import MIN_DEPTH, prefetch_depth
from shardify._loading.readers import ShardReader
from shardify._loading.selection import Selection
from shardify._loading.stages import ReadStage, thread_count
from shardify._stats.variable_genes import HighlyVariable
from shardify._store.shard_set import ShardSet, mask_of, stored_obs

if TYPE_CHECKING:
    import pandas as pd

_WHOLE_SPLIT = "If you mean the whole training split, TRAINING_CELLS is \"_split == 'train'\"."

_LARGE_BATCH_BYTES = 250_000_000
_SAFE_FRACTION = 0.8
"""How much of the memory limit a loader may take. The rest is for Python, torch and the model."""

_QUEUED_PER_WORKER = 2
"""torch's `prefetch_factor`: the finished batches that each worker keeps waiting."""


def warn_of_leaky_genes(genes: Genes, shards: ShardSet, selection: Selection) -> None:
    """Warn if held-out cells may have helped `HighlyVariable` to choose the genes."""
    if not isinstance(genes, HighlyVariable):
        return
    if genes.where is None:
        if selection.where is not None:
            warn(
                "The loader has where= and HighlyVariable has none, so the genes are chosen on the "
                "whole training split, including any held-out fold. Give the fold's training and "
                f"held-out loaders the same HighlyVariable({genes.n}, where=TRAINING_CELLS). "
                + _WHOLE_SPLIT
            )
    elif selection.split == "train" and shards.splits != ("train",):
        splits = stored_obs(shards, ["_split"])["_split"][mask_of(shards, genes.where)]
        if len(held_out := splits[splits != "train"]):
            warn(
                f"HighlyVariable's where= includes {counted(len(held_out), 'cell')} of the "
                f"held-out split {listing(held_out.unique())}, so held-out data helps to choose "
                "the genes. Unlike the loader's where=, it covers all splits: add "
                "`_split == 'train'` to it."
            )


def statistics_for_medians(shards: ShardSet, selection: Selection) -> "pd.DataFrame":
    """Return the statistics for `Tokens(medians=True)`. Warn if they may cover a held-out fold."""
    if selection.where is not None:
        warn(
            "The loader has where=, and medians=True takes the medians of the whole training "
            "split, including any held-out fold. Give the fold's training and held-out loaders the "
            "same medians=shards.gene_statistics(where=TRAINING_CELLS)['nonzero_median']. "
            + _WHOLE_SPLIT
        )
    return shards.gene_statistics()


def check_genes_measured(info: ShardSetInfo, cell_panels: Callable[[], np.ndarray]) -> None:
    """Warn of cells whose input measured none of the loaded genes, or raise if that is every cell.

    Args:
        cell_panels: Returns each selected cell's row of `info.panels`. It may be slow.
    """
    if not any(field.kind == "sparse" for field in info.fields):
        if info.genes is not None:
            warn("genes= has no effect on these batches: fields= names no matrix of genes.")
        return
    loaded = slice(None) if info.genes is None else info.genes
    panel_has_any = np.asarray(info.panels[:, loaded].any(axis=1))
    if panel_has_any.all():
        return
    is_empty = ~panel_has_any[cell_panels()]
    if not (empty := int(is_empty.sum())):
        return
    var = info.schema().var
    assert var is not None
    ids = var.index[loaded]
    what = by_number(
        len(ids), "did not measure the one gene", f"measured none of the {len(ids):,} genes"
    )
    what += f" being loaded ({listing(ids, 3)})"
    if is_empty.all():
        raise InputError(
            f"These cells {what}, so every value would be 0. Check the organism and the kind of "
            "gene id, or load other genes."
        )
    warn(
        f"{empty:,} of {len(is_empty):,} cells {by_number(empty, 'comes', 'come')} from inputs "
        f"that {what}, so all {by_number(empty, 'its', 'their')} values are 0. Leave those inputs "
        "out with where=, or load other genes."
    )


def _describe_limit(limit: int, ranks: int = 1) -> str:
    who = "this process" if ranks == 1 else f"the {ranks} ranks on this machine together"
    return f"{who} may use {in_bytes(limit)} (the machine's memory, or a cgroup's limit)"


def check_in_memory(size: int) -> None:
    """Refuse or warn about `in_memory=True`, with which every rank would hold `size` bytes."""
    limit, ranks = memory_limit(), ranks_on_node()
    held = f"in_memory=True would hold about {in_bytes(size)}"
    remedy = "Leave it out, or take less with subset= or where=."
    if size > limit:
        raise InputError(
            f"{held}, which is more than this machine has: {_describe_limit(limit)}. {remedy}"
        )
    if size * ranks > _SAFE_FRACTION * limit:
        warn(f"{held} in each rank, and {_describe_limit(limit, ranks)}. {remedy}")


def check_memory(epochs: EpochState, read: ReadStage, runtime: RuntimeOptions) -> None:
    """Refuse batches that cannot fit. Warn if they are very large or the buffers may not fit."""
    plan, maker, workers, world_size = epochs.cursor.plan(), read.maker, runtime.num_workers, 1
    with suppress(InputError):  # The process group may not exist yet.
        world_size = epochs.world_size
    sampling, steps = plan.sampling, plan.steps(0, world_size)
    limit, ranks = memory_limit(), ranks_on_node()

    # The size of a batch, counting only what is known in advance: dense rows and their mask.
    rows = sampling.batch_size
    if steps <= 2:
        rows = min(rows, -(-len(plan.population) // world_size))
    matrices = tuple(field for field in maker.info.fields if field.kind == "sparse")
    has_matrices = matrices and isinstance(maker.collator, Dense | Sparse | Pad)
    row_bytes = maker.collation().row_bytes
    if row_bytes is None and has_matrices:
        # With ragged or bytes fields a collation gives no size, so ask about the matrices alone.
        collator = Dense() if isinstance(maker.collator, Pad) else maker.collator
        row_bytes = maker.bind_quietly(collator, matrices).row_bytes
    batch_bytes = rows * (row_bytes or 0)

    def in_flight(depth: int) -> int:
        """Count the batches being made or waiting, and the one that the training loop holds."""
        return min(1 + (workers * (depth + _QUEUED_PER_WORKER) if workers else depth), steps)

    processes = ranks * max(workers, 1)
    threads = thread_count(runtime.threads, processes)
    count = in_flight(prefetch_depth(batch_bytes + 1, threads, limit // processes))
    needs = (
        f"A batch of {counted(rows, 'sample')} takes {in_bytes(batch_bytes)}, and with "
        f"{count} in flight the loader needs {in_bytes(count * batch_bytes)}"
    )
    remedy = "Lower batch_size or num_workers" if workers else "Lower batch_size"
    if has_matrices:
        remedy += ", choose columns with genes=, or use collate=Sparse(measured=False)"
    if in_flight(MIN_DEPTH) * batch_bytes > limit:
        raise InputError(f"{needs}, but {_describe_limit(limit)}. {remedy}.")

    # One window is collated while the next is read. Workers divide each window between them.
    windows = min(-(-steps // plan.window), 2)
    buffered = windows * min(plan.window * rows, len(plan.population))
    buffers = buffered * read.reader.sample_bytes if isinstance(read.reader, ShardReader) else 0
    is_tight = (count * batch_bytes + buffers) * ranks > _SAFE_FRACTION * limit
    if batch_bytes >= _LARGE_BATCH_BYTES or (is_tight and count * batch_bytes >= buffers):
        allowed = f", while {_describe_limit(limit, ranks)}" if is_tight else ""
        warn(f"{needs}{allowed}. {remedy}.")
    if is_tight and buffers > count * batch_bytes:
        warn(
            f"With shuffle_buffer={sampling.shuffle_buffer:,}, the loader's buffers take up to "
            f"{in_bytes(buffers)} in each rank, and {_describe_limit(limit, ranks)}. Allow more "
            "memory, or pass a smaller shuffle_buffer. That changes the order of the samples, so "
            "use the same value on all ranks and when you resume."
        )
