"""Which genes a loader delivers, and whether they suit the cells that it draws."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, listing, warn
from shardify._loading.selection import Selection
from shardify._stats.variable_genes import HighlyVariable, variable_columns
from shardify._store.shard_set import ShardSet, mask_of, stored_obs

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

Genes = Iterable[str] | HighlyVariable | None

_WHOLE_SPLIT = "If you mean the whole training split, TRAINING_CELLS is \"_split == 'train'\"."


def choose_genes(
    genes: Genes, schema: Callable[[], "Schema"], statistics: Callable[..., "pd.DataFrame"]
) -> np.ndarray | None:
    """The stored columns to deliver, or None for all. `statistics` is like `gene_statistics`."""
    if genes is None:
        return None
    if isinstance(genes, set | frozenset):
        raise InputError("genes is a set, whose order differs from run to run. Pass sorted(genes).")
    if not isinstance(genes, Iterable | HighlyVariable):
        raise InputError(f"genes is a list of ids or symbols, or HighlyVariable(n), not {genes!r}.")
    if not isinstance(genes, HighlyVariable):
        # A schema caches the genes' names, and the user may have edited them in var since.
        columns = replace(schema()).gene_columns(genes)
        if not len(columns):
            raise InputError("genes is empty. Name some, or leave it out to load all.")
        return columns
    if schema().values != "counts":
        raise InputError(
            "HighlyVariable ranks genes by their counts, and these values are not counts."
        )
    return variable_columns(genes, statistics(genes.batch, where=genes.where), schema().var)


def genes_digest(genes: Genes, columns: np.ndarray | None) -> str | None:
    """For a loader's state, if the genes were chosen from the data and may change with it."""
    if columns is None or not isinstance(genes, HighlyVariable):
        return None
    return hashlib.sha256(columns.astype("<i8").tobytes()).hexdigest()[:16]


def review_variable(genes: Genes, shards: ShardSet, selection: Selection) -> None:
    """Warn if cells that a loader holds out may have helped to choose its genes."""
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
        if len(others := splits[splits != "train"]):
            warn(
                f"HighlyVariable's where= includes {len(others):,} cells of the held-out split "
                f"{listing(others.unique())}, which then help to choose the genes. Unlike the "
                "loader's where=, it covers all splits: add `_split == 'train'` to it."
            )


def default_medians(shards: ShardSet, is_filtered: bool) -> "pd.DataFrame":
    """The statistics that `Tokens(medians=True)` takes its medians from."""
    if is_filtered:
        warn(
            "The loader has where=, and medians=True takes the medians of the whole training "
            "split, including any held-out fold. Give the fold's training and held-out loaders the "
            "same medians=shards.gene_statistics(where=TRAINING_CELLS)['nonzero_median']. "
            + _WHOLE_SPLIT
        )
    return shards.gene_statistics()


def check_measured(context: ShardSetInfo, drawn_panels: Callable[[], np.ndarray]) -> None:
    """Refuse cells that would all be zeros because they measured none of the loaded genes.

    Args:
        drawn_panels: Gives each chosen cell's row of `context.panels`. It may be slow.
    """
    if not any(field.kind == "sparse" for field in context.fields):
        if context.genes is not None:
            warn("genes= has no effect on these batches: fields= names no matrix of genes.")
        return
    loaded = slice(None) if context.genes is None else context.genes
    measures_any = np.asarray(context.panels[:, loaded].any(axis=1))
    if measures_any.all():
        return
    empty = ~measures_any[drawn_panels()]
    if not empty.any():
        return
    var = context.schema().var
    assert var is not None
    ids = var.index[loaded]
    what = f"measured none of the {len(ids):,} genes being loaded ({listing(ids, 3)})"
    if empty.all():
        raise InputError(
            f"These cells {what}, so every value would be 0. Check the organism and the kind of "
            "gene id, or load other genes."
        )
    warn(
        f"{np.count_nonzero(empty):,} of {len(empty):,} cells come from inputs that {what}, so "
        "all their values are 0. Leave those inputs out with where=, or load other genes."
    )
