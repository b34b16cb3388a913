"""Inputs for the tests of the vocabulary, and what became of their genes."""

import itertools
import json
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

from shardify import Dense, convert, wds_loader

_NUMBERS = itertools.count()


def cells(ids, symbols=None, *, organism=None, **var):
    """An AnnData whose cell `k` expresses only gene `k`, so that `columns_of` can find the gene."""
    ids, number = list(ids), next(_NUMBERS)
    if symbols is not None:
        var["gene_name"] = list(symbols)
    obs = pd.DataFrame(index=[f"cell{number}-{k}" for k in range(len(ids))])
    with warnings.catch_warnings(action="ignore"):  # Of repeated gene names.
        adata = anndata.AnnData(
            sp.identity(len(ids), np.float32, "csr"),
            obs,
            pd.DataFrame(var, pd.Index(ids, dtype=str)),
        )
    if organism:
        adata.uns["organism"] = organism
    return adata


def converted(folder, *inputs, **options):
    """Convert the inputs, without a label, into the shard set `out` in this folder."""
    return convert(list(inputs), folder / "out", no_label=True, quiet=True, jobs=1, **options)


def columns_of(shards):
    """Where each gene of each `cells` input went, in order: a column of `var`, or -1."""
    loader = wds_loader(shards, batch_size=1024, shuffle=False, collate=Dense(measured=False))
    (batch,) = loader
    x = batch["x"].numpy()[batch["index"].numpy().argsort()]
    return np.where(x.any(axis=1), x.argmax(axis=1), -1).tolist()


def measured_in(shards):
    """For each cell, in order, whether its input measured each gene."""
    loader = wds_loader(shards, batch_size=1024, shuffle=False, collate=Dense(measured=True))
    (batch,) = loader
    return batch["measured"].tolist()


def findings_of(shards):
    manifest = json.loads((Path(shards.path) / "manifest.json").read_text())
    return manifest["parts"][-1]["provenance"]["findings"]


def human(numbers):
    return [f"ENSG{number:011}" for number in numbers]


def mouse(numbers):
    return [f"ENSMUSG{number:011}" for number in numbers]
