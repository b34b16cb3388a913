"""Building and training TOTALVI, which takes neither a registry nor a data module."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, note, suggest
from shardify._frameworks.scvi_anndata import model_anndata
from shardify._frameworks.scvi_registry import CATEGORICAL, ModelInputs, covariate_mappings
from shardify._load import wds_loader
from shardify._store.shard_set import ShardSet

_CELLS_PER_BATCH = 100
"""As many as TOTALVI draws from each batch, to estimate the proteins' background."""


def check_proteins(shards: ShardSet, name: str) -> None:
    tables = [f.name for f in shards.fields if f.columns or (f.kind, len(f.shape)) == ("array", 1)]
    if name not in tables:
        remedy = suggest(name, tables) if tables else "Convert with --obsm to store one."
        raise InputError(f"{shards.path} has no field of proteins named {name!r}. {remedy}")


def create(
    model_class: Any,
    shards: ShardSet,
    inputs: ModelInputs,
    genes: np.ndarray,
    arguments: Mapping[str, Any],
) -> Any:
    """Build the model on an AnnData of a few of the cells."""
    if (key := inputs.proteins) is None:
        raise InputError(
            "TOTALVI needs proteins. Give the data module protein_expression_obsm_key=."
        )
    everything: dict[str, Any] = {"split": "all", "shuffle": "stored", "rank": 0, "world_size": 1}
    batches = wds_loader(shards, fields=key, output="numpy", batch_size=4096, **everything)
    rows = _representative_rows(inputs, batches)
    fields = [inputs.counts, key]
    cells = shards.take(rows, fields=fields, genes=list(genes), collate="sparse", output="numpy")
    obs = shards.read_obs(inputs.covariate_columns, rows).set_axis(rows.astype(str))
    sample = model_anndata(inputs, cells[inputs.counts], obs, genes)
    names = next(field.columns for field in shards.fields if field.name == key)
    sample.obsm[key] = pd.DataFrame(cells[key], obs.index, names) if names else cells[key]
    model_class.setup_anndata(sample, key, **inputs.setup_args())
    model = model_class(sample, **arguments)
    if inputs.categorical:
        state = model.registry_["field_registries"][CATEGORICAL]["state_registry"]
        state["mappings"] = covariate_mappings(inputs)
    # Forget the sample, or a method that is given no data would silently use it.
    model._adata = model._adata_manager = None
    return model


def train(model: Any, data: Any, validates: bool, options: dict[str, Any]) -> None:
    if options.get("n_steps_kl_warmup") is None:
        options["n_steps_kl_warmup"] = int(0.75 * data.n_obs)  # TOTALVI's default.
    if not validates:
        note("Without validation, TOTALVI neither stops early nor lowers its learning rate.")
        options = {"early_stopping": False, "reduce_lr_on_plateau": False} | options
    # `train` makes its data module by calling this attribute, which subclasses may replace.
    model._data_splitter_cls = lambda *_, **__: data
    try:
        model.train(**options)
    finally:
        del model._data_splitter_cls


def _representative_rows(inputs: ModelInputs, batches: Iterable[Mapping[str, Any]]) -> np.ndarray:
    """Return the rows of a few cells, from which TOTALVI's constructor concludes as from all.

    It takes a protein that is zero throughout a batch as unmeasured there. So beside random cells
    of each batch, the rows include one for each batch and protein that has a count at all.

    Args:
        batches: The proteins of every cell, as NumPy batches.
    """
    assert inputs.proteins
    codes, names = inputs.batch.codes, inputs.batch.names
    row_with_count: Any = None  # By batch and protein.
    lacks_proteins = np.zeros(len(names), bool)
    for batch in batches:
        rows, proteins = batch["index"], batch[inputs.proteins]
        if row_with_count is None:
            row_with_count = np.full((len(names), proteins.shape[1]), -1)
        cells, columns = proteins.nonzero()
        row_with_count[codes[rows[cells]], columns] = rows[cells]
        if (present := batch.get(f"has_{inputs.proteins}")) is not None:
            lacks_proteins[codes[rows[~present]]] = True
    if (is_mixed := lacks_proteins & (row_with_count >= 0).any(axis=1)).any():
        raise InputError(
            f"In the batch {names[is_mixed].tolist()[0]!r}, only some cells have "
            f"{inputs.proteins!r}, and TOTALVI would take the others' zeros as counts. Add a "
            "column to batch_key that tells them apart, such as '_source'."
        )
    order = np.random.default_rng(0).permutation(len(codes))
    is_drawn = pd.Series(order).groupby(codes[order]).cumcount() < _CELLS_PER_BATCH
    return np.union1d(order[is_drawn], row_with_count[row_with_count >= 0])
