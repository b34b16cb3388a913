"""A small screen, and helpers for the tests of `Sets`."""

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

from shardify import Sets, convert, wds_loader

CONTROLS = "drug == 'DMSO'"
SIZES = {"DMSO": 23, "a": 41, "b": 16, "c": 9, "d": 3, "e": 1}


def make_screen(sizes=SIZES, lines="XY", seed=0, genes=12):
    """Each line has `sizes[drug]` cells of each drug, on two plates, in a random order."""
    rng = np.random.default_rng(seed)
    rows = [(line, d, i % 2) for line in lines for d, size in sizes.items() for i in range(size)]
    obs = pd.DataFrame(rows, columns=["line", "drug", "plate"]).sample(frac=1, random_state=seed)
    obs = obs.astype({"line": "category", "drug": "category"})
    obs["moa"] = pd.Categorical(np.where(obs["drug"].isin(["a", "DMSO"]), "first", "second"))
    obs["score"] = rng.random(len(obs)) + 1
    obs.index = pd.Index([f"cell{seed}-{i}" for i in range(len(obs))], dtype=object)
    counts = rng.geometric(0.3, (len(obs), genes)) * (rng.random((len(obs), genes)) < 0.6)
    var = pd.DataFrame(index=pd.Index([f"ENSG{i:011d}" for i in range(genes)], dtype=object))
    adata = ad.AnnData(sp.csr_matrix(counts.astype(np.float32)), obs=obs, var=var)
    adata.obsm["X_pca"] = rng.random((len(obs), 3), np.float32)
    return adata


def convert_screen(adata, folder, label=("line", "drug"), **options):
    return convert(adata, folder, label=list(label), quiet=True, **{"obsm": "X_pca"} | options)


def screen_sets(size=4, **options):
    usual = {"by": ["line", "drug"], "controls": CONTROLS, "match": ["line", "plate"]}
    return Sets(size, **usual | options)


def set_loader(shards, sets=None, **options):
    usual = {"batch_size": 3, "output": "numpy", "threads": 1}
    return wds_loader(shards, sets=sets or screen_sets(), **usual | options)


def valid_rows(batches):
    return np.concatenate([batch["index"][batch["valid"]] for batch in batches])


def draws_of(batches):
    """Each set as a tuple: its rows, which are valid, and the rows of its controls."""
    return [
        tuple(map(tuple, parts))
        for batch in batches
        for parts in zip(batch["index"], batch["valid"], batch["control"]["index"], strict=True)
    ]
