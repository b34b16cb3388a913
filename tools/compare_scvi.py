#!/usr/bin/env python
"""Train scvi-tools' models from shards and on the AnnData, and compare them on held-out cells.

Both get the same genes, training cells, batch size and epochs. Each model is then saved, loaded on
the AnnData, and scored there by scvi-tools. The script fails if the shards' mean is worse than the
AnnData's by over three standard errors of the difference.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import anndata
import numpy as np
import scvi
from scvi.model import SCANVI, SCVI, TOTALVI

import shardify
from shardify.scvi import ScviDataModule

GENES, LABELLED = 400, 0.2
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


@dataclass(frozen=True)
class Case:
    model: type
    file: str
    label: str | None
    keys: dict
    epochs: int
    pretraining: int = 0
    batch_size: int = 128


LABELS = {"labels_key": "known", "unlabeled_category": "hidden"}
COVARIATES = {
    "batch_key": "batch",
    "categorical_covariate_keys": ["donor_id"],
    "continuous_covariate_keys": ["log_depth"],
}
PROTEINS = {"protein_expression_obsm_key": "protein_expression"}
CASES = {
    "SCVI": Case(SCVI, "h5ad/scp1884.h5ad", "Celltype", COVARIATES, 40),
    "SCANVI": Case(SCANVI, "h5ad/mouse_cellxgene.h5ad", "cell_type", LABELS, 20),
    "SCANVI from SCVI": Case(SCANVI, "h5ad/mouse_cellxgene.h5ad", "cell_type", LABELS, 15, 15),
    # With so few cells, larger batches would give too few steps for batch normalisation to settle.
    "TOTALVI": Case(TOTALVI, "other/pbmc_cite_seq.h5ad", None, PROTEINS, 50, batch_size=20),
}


def read(case, folder):
    """Return the file with its most often detected genes, and the columns that the cases name."""
    adata = anndata.read_h5ad(folder / case.file)
    detected = np.asarray((adata.X > 0).sum(0)).ravel()
    adata = adata[:, np.sort(np.argsort(-detected, kind="stable")[:GENES])].copy()
    adata.var = adata.var[[]].set_axis([f"gene{number}" for number in range(GENES)])
    depth = np.log1p(np.asarray(adata.X.sum(1)).ravel())
    adata.obs["log_depth"] = (depth - depth.mean()) / depth.std()
    if case.model is SCANVI:
        is_labelled = np.random.default_rng(0).random(len(adata)) < LABELLED
        adata.obs["known"] = adata.obs[case.label].astype(str).where(is_labelled, "hidden")
    return adata


def on_anndata(case, adata, splits):
    options = QUIET | {"batch_size": case.batch_size}
    if case.model is TOTALVI:
        # Its default warm-up goes by all the cells, and the data module's by the training cells.
        options |= {"external_indexing": splits, "n_steps_kl_warmup": int(0.75 * len(splits[0]))}
    else:
        options["datasplitter_kwargs"] = {"external_indexing": splits}
    if case.pretraining:
        SCVI.setup_anndata(adata)
        start = SCVI(adata)
        start.train(max_epochs=case.pretraining, **options)
        model = SCANVI.from_scvi_model(start, **case.keys)
    else:
        case.model.setup_anndata(adata, **case.keys)
        model = case.model(adata)
    model.train(max_epochs=case.epochs, **options)
    return model


def from_shards(case, shards, seed):
    data = ScviDataModule(shards, batch_size=case.batch_size, seed=seed, **case.keys)
    start = None
    if case.pretraining:
        start = data.create_model(SCVI)
        data.train_model(start, max_epochs=case.pretraining, **QUIET)
    model = data.create_model(case.model, pretrained=start)
    data.train_model(model, max_epochs=case.epochs, **QUIET)
    return model


def score(case, model, adata, test, folder):
    """Return the accuracy or the ELBO per cell on the test cells. Higher is better."""
    model.save(folder, overwrite=True)
    model = case.model.load(folder, adata.copy(), accelerator="cpu")
    if case.model is SCANVI:
        return 100 * np.mean(model.predict(indices=test) == adata.obs[case.label].iloc[test])
    scvi.settings.seed = 0
    return float(model.get_elbo(indices=test))


def compare(case, data, seeds, scratch):
    """Return the scores of the models trained on the AnnData, and of those from shards."""
    adata = read(case, data)
    options = {"label": case.label} if case.label else {"no_label": True}
    options["obsm"] = case.keys.get("protein_expression_obsm_key", ())
    shards = shardify.convert(adata, scratch / "shards", val=0.1, test=0.2, quiet=True, **options)
    assert list(shards.obs.index) == list(adata.obs_names)
    splits = [np.flatnonzero(shards.obs["_split"] == name) for name in ("train", "val", "test")]
    theirs, ours = [], []
    for seed in range(seeds):
        scvi.settings.seed = seed
        model = on_anndata(case, adata.copy(), splits)
        theirs.append(score(case, model, adata, splits[2], scratch / "model"))
        scvi.settings.seed = seed
        model = from_shards(case, shards, seed)
        ours.append(score(case, model, adata, splits[2], scratch / "model"))
    return np.array(theirs), np.array(ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real files that the tests read")
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="N")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--batch-size", type=int, help="in place of each case's own")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"scvi-tools {scvi.__version__}, mean ± standard deviation of {arguments.seeds} seeds")
    print("| model | score | on the AnnData | from shards |\n| --- | --- | --- | --- |")
    worse = []
    for name in arguments.cases:
        case = replace(CASES[name], batch_size=arguments.batch_size or CASES[name].batch_size)
        with tempfile.TemporaryDirectory() as scratch:
            scores = compare(case, arguments.data, arguments.seeds, Path(scratch))
        measure = "accuracy, %" if case.model is SCANVI else "ELBO"
        cells = " | ".join(f"{one.mean():.1f} ± {one.std(ddof=1):.1f}" for one in scores)
        print(f"| {name} | {measure} | {cells} |", flush=True)
        error = np.sqrt(sum(one.var(ddof=1) for one in scores) / arguments.seeds)
        if not scores[0].mean() - scores[1].mean() <= 3 * error:
            worse.append(name)
    if worse:
        sys.exit(f"Worse from shards: {', '.join(worse)}.")


if __name__ == "__main__":
    main()
