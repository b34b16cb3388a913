"""Inputs with a bit of everything, and a shard set's content in a form that can be compared."""

import warnings

import format_reader
import numpy as np
import pandas as pd
import scipy.sparse as sp
from builders import files_of, make_adata

from shardify import ShardifyWarning, convert

STORED = {"obsm": "X_pca", "layer": "spliced", "obsp": "knn"}
HIERARCHY = "child,parent\ntype 0,big\ntype 1,big\ntype 2,small\ntype 3,small\n"


def quietly(inputs, out, **options):
    with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        return convert(inputs, out, quiet=True, jobs=1, **options)


def rich_adata(seed, counts=(14, 8, 4, 2)):
    """Cells with a layer, obsm, obsp and their own 20 of 30 genes. Gene 0 is mitochondrial."""
    adata = make_adata(counts, seed=seed, prefix=f"s{seed}-", donors=3)
    rng, cells = np.random.default_rng(seed), adata.n_obs
    adata.var["feature_name"] = ["MT-ND1", *(f"G{i}" for i in range(1, 30))]
    adata.obs["donor_id"] = adata.obs["donor_id"].cat.rename_categories(lambda d: f"{d}/{seed}")
    adata.obs["tissue"] = pd.Categorical(rng.choice(["lung", "gut", f"own {seed}"], cells))
    adata.layers["spliced"] = adata.X.multiply(adata.X > 2).tocsr()
    adata.obsm["X_pca"] = rng.normal(size=(cells, 3)).astype(np.float32)
    adata.obsp["knn"] = sp.random(cells, cells, 0.15, "csr", np.float32, rng)
    return adata[:, [0, *rng.permutation(np.arange(1, 30))[:19]]].copy()


def write_inputs(folder, seeds):
    for seed in seeds:
        rich_adata(seed).write_h5ad(folder / f"in{seed}.h5ad")
    return [folder / f"in{seed}.h5ad" for seed in seeds]


def by_name(shards, *, splits=True):
    """Each cell, as the plain reader of the format finds it. Genes and neighbours go by name."""
    manifest, samples = format_reader.read_set(shards.path)
    obs, genes, cells = shards.obs, shards.var.index, {}
    sparse = [field["name"] for field in manifest["fields"] if field["kind"] == "sparse"]
    table = obs.drop(columns=["_label"] if splits else ["_label", "_split"]).astype(object)
    records = table.where(table.notna(), None).to_dict("records")
    for name, record, (sample, details) in zip(obs.index, records, samples, strict=True):
        label, _ = sample.pop("label"), sample.pop("index")
        cell = cells[name] = {
            "obs": record,
            "class": manifest["classes"][label] if label >= 0 else None,
            "total": details["total"],
            "measured": set(genes[details["measured"]]),
            "split": details["split"] if splits else None,
        }
        for field, values in sample.items():
            if field in sparse:
                cell[field] = dict(zip(genes[values != 0], values[values != 0], strict=True))
            elif values is not None:
                cell[field] = (obs.index[values] if field.endswith("_rows") else values).tolist()
    return cells


def assert_same_schema(new, old):
    ours, theirs = new.schema, old.schema
    for name in ("fields", "label", "classes", "values", "encoders", "hierarchies"):
        assert getattr(ours, name) == getattr(theirs, name)
    if theirs.var is not None:
        pd.testing.assert_frame_equal(ours.var, theirs.var)


def tars_and_tables(shards):
    """The bytes of every file but the manifest."""
    return {name: data for name, data in files_of(shards.path).items() if name != "manifest.json"}
