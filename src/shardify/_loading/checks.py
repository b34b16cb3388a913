"""Warnings and errors that `build.py` gives before the first batch: about genes, codes and memory.

Prefetching adapts to the memory limit. The batch size and the shuffle buffer are only checked
against it, because they decide which batches are drawn, and that must not depend on the machine.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._collate.dense import Dense
from shardify._collate.padding import Pad
from shardify._collate.sparse import Sparse
from shardify._core.blocks import rows_where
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
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, obs_of

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema
    from shardify._store.obs.codes import Obs

_WHOLE_SPLIT = "If you mean the whole training split, TRAINING_CELLS is \"_split == 'train'\"."

_LARGE_BATCH_BYTES = 250_000_000
_SAFE_FRACTION = 0.8
"""How much of the memory limit a loader may take. The rest is for Python, torch and the model."""

_QUEUED_PER_WORKER = 2
"""torch's `prefetch_factor`: the finished batches that each worker keeps waiting."""


def warn_of_leaky_genes(genes: Genes, shards: ShardSet, selection: Selection) -> None:
    """Warn if held-out cells may have helped `HighlyVariable` to choose the genes."""
    if not isinstance(genes, HighlyVariable) or catalog_of(shards).like:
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
        mask, held_out = mask_of(shards, genes.where), Counter[str]()
        for rows, frame in obs_of(shards).blocks(["_split"]):
            counts = frame["_split"][mask[rows]].value_counts()
            held_out += Counter(counts.drop("train", errors="ignore").to_dict())
        if held_out:
            warn(
                f"HighlyVariable's where= includes {counted(held_out.total(), 'cell')} of the "
                f"held-out split {listing(held_out)}, so held-out data helps to choose "
                "the genes. Unlike the loader's where=, it covers all splits: add "
                "`_split == 'train'` to it."
            )


def statistics_for_medians(shards: ShardSet, selection: Selection) -> "pd.DataFrame":
    """Return the statistics for `Tokens(medians=True)`. Warn if they may cover a held-out fold."""
    if selection.where is not None and not catalog_of(shards).like:
        warn(
            "The loader has where=, and medians=True takes the medians of the whole training "
            "split, including any held-out fold. Give the fold's training and held-out loaders the "
            "same medians=shards.gene_statistics(where=TRAINING_CELLS)['nonzero_median']. "
            + _WHOLE_SPLIT
        )
    return shards.gene_statistics()


def warn_of_missing_codes(obs: "Obs", columns: list[str], like: "Schema") -> None:
    """Warn of the values in these obs columns for which `like=` has no code."""
    from shardify._store.obs.codes import codes

    ((_, first),) = obs.blocks(columns, rows=slice(1))
    texts = [name for name in columns if first[name].dtype.kind not in "biuf"]
    if uncoded := [name for name in texts if name not in like.encoders]:
        warn(
            f"like= has no encoder for {listing(uncoded)}, so the codes in batch['obs'] follow "
            "from these cells alone, and are not those that a model was trained on. To fix them, "
            "make the column categorical before converting."
        )
    # Unseen labels have had their own warning, and `_source` gets new codes.
    for name in columns:
        if name in like.encoders and name not in (*like.label, "_source"):
            encoder = like.encoders[name]
            if unseen := [value for value in codes(obs, name)[0] if encoder.code(value) < 0]:
                warn(
                    f"like= has no code for the {name!r} values {listing(unseen)}, so they are -1 "
                    "in batch['obs']."
                )


def warn_of_mixed_kinds(shards: ShardSet, columns: Sequence[str]) -> None:
    """Warn if the sets of a mix have different kinds of values in these obs columns."""
    if not columns or len(catalog_of(shards).sets()) == 1:
        return
    from shardify._tables.kinds import clash_warning

    remedy = (
        "For each set that is wrong, pass shardify.annotate a DataFrame that has the column in the "
        "right type for all its samples."
    )
    if message := clash_warning(obs_of(shards).kinds(list(dict.fromkeys(columns))), remedy):
        warn(message)


def cells_by_panel(shards: ShardSet, selection: Selection) -> np.ndarray:
    """Count the selected cells that have each panel."""
    catalog, mask = catalog_of(shards), selection.mask(shards)
    counts = np.zeros(len(catalog.panels), np.int64)
    for rows in rows_where(mask):
        np.add.at(counts, catalog.panels_of(rows), 1)
    return counts


def check_genes_measured(info: ShardSetInfo, count_cells: Callable[[], np.ndarray]) -> None:
    """Warn of cells whose input measured none of the loaded genes, or raise if that is every cell.

    Args:
        count_cells: Counts the selected cells for each row of `info.panels`. It may be slow.
    """
    if not any(field.kind == "sparse" for field in info.fields):
        if info.genes is not None:
            warn("genes= has no effect on these batches: fields= names no matrix of genes.")
        return
    loaded = slice(None) if info.genes is None else info.genes
    panel_has_any = np.asarray(info.panels[:, loaded].any(axis=1))
    if panel_has_any.all():
        return
    cells = count_cells()
    if not (empty := int(cells[~panel_has_any].sum())):
        return
    var = info.schema().var
    assert var is not None
    ids = var.index[loaded]
    what = by_number(
        len(ids), "did not measure the one gene", f"measured none of the {len(ids):,} genes"
    )
    what += f" being loaded ({listing(ids, 3)})"
    if empty == cells.sum():
        raise InputError(
            f"These cells {what}, so every value would be 0. Check the organism and the kind of "
            "gene id, or load other genes."
        )
    warn(
        f"{empty:,} of {cells.sum():,} cells {by_number(empty, 'comes', 'come')} from inputs "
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
    draws, per_draw = sampling.batch_size, plan.population.samples_per_draw
    if steps <= 2:
        draws = min(draws, -(-len(plan.population) // world_size))
    rows = draws * per_draw
    matrices = tuple(field for field in maker.info.fields if field.kind == "sparse")
    has_matrices = matrices and isinstance(maker.collator, Dense | Sparse | Pad)
    row_bytes = maker.collation().row_bytes
    if row_bytes is None and has_matrices:
        # With ragged or bytes fields a collation gives no size, so ask about the matrices alone.
        collator = Dense() if isinstance(maker.collator, Pad) else maker.collator
        row_bytes = maker.bind_quietly(collator, matrices).row_bytes
    batch_bytes, contents = rows * (row_bytes or 0), counted(rows, "sample")
    if sets := maker.options.sets:
        # Sets multiply a batch, so that even sparse rows may not fit.
        batch_bytes = max(batch_bytes, rows * read.reader.sample_bytes)
        controls = " with their controls" if sets.has_controls else ""
        contents = f"{counted(draws, 'set')} of {sets.size:,}{controls} ({contents})"

    def in_flight(depth: int) -> int:
        """Count the batches being made or waiting, and the one that the training loop holds."""
        return min(1 + (workers * (depth + _QUEUED_PER_WORKER) if workers else depth), steps)

    processes = ranks * max(workers, 1)
    threads = thread_count(runtime.threads, processes)
    count = in_flight(prefetch_depth(batch_bytes + 1, threads, limit // processes))
    needs = (
        f"A batch of {contents} takes {in_bytes(batch_bytes)}, and with "
        f"{count} in flight the loader needs {in_bytes(count * batch_bytes)}"
    )
    remedy = "Lower batch_size or num_workers" if workers else "Lower batch_size"
    if sets:
        remedy += " or the size of a set"
    if has_matrices:
        remedy += ", choose columns with genes=, or use collate=Sparse(measured=False)"
    if in_flight(MIN_DEPTH) * batch_bytes > limit:
        raise InputError(f"{needs}, but {_describe_limit(limit)}. {remedy}.")

    # One window is collated while the next is read. Workers divide each window between them.
    windows = min(-(-steps // plan.window), 2)
    buffered = windows * min(plan.window * rows, plan.population.sample_count)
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
