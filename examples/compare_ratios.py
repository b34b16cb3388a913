"""Compare natural, tempered and balanced training by held-out macro-F1 and rare-class recall.

python examples/compare_ratios.py mouse_cellxgene.h5ad

Each seed makes its own folds, weights and order. Every cell is held out once, so that even a class
of five cells has five predictions. All three ways get the same model and number of steps.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from shardify import Dense, Temperature, convert, wds_loader

RATIOS = {"natural": "natural", "tempered": Temperature(0.5), "balanced": "balanced"}
LOGGED = Dense(normalize=1e4, log1p=True)
FOLDS = 5
RARE = 0.02
"""A class is rare if it has less than this share of the cells."""


def stratified_folds(labels: np.ndarray, seed: int) -> np.ndarray:
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    return order.argsort() % FOLDS


def held_out_predictions(shards, ratios, seed: int, epochs: int) -> np.ndarray:
    folds, predicted = stratified_folds(shards.labels, seed), np.empty(len(shards), np.int64)
    for fold in range(FOLDS):
        torch.manual_seed(seed)
        model = nn.Linear(len(shards.var), len(shards.classes))
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
        training = wds_loader(
            shards, where=folds != fold, batch_size=64, ratios=ratios, seed=seed, collate=LOGGED
        )
        for _ in range(epochs):
            for batch in training:
                loss = nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        with torch.no_grad():
            for batch in wds_loader(shards, where=folds == fold, shuffle=False, collate=LOGGED):
                predicted[batch["index"].numpy()] = model(batch["x"]).argmax(1).numpy()
    return predicted


def scores(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    sizes = np.bincount(labels)
    hits = np.bincount(labels, labels == predicted)
    claimed = np.bincount(predicted, minlength=len(sizes))
    return {
        "accuracy": hits.sum() / len(labels),
        "macro-F1": (2 * hits / (sizes + claimed)).mean(),
        "rare-class recall": (hits / sizes)[sizes < RARE * len(labels)].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="cells with raw counts, all with a cell type")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shards = convert(args.h5ad, Path(folder) / "shards", min_class_size=FOLDS)
        labels = shards.labels
        runs = {
            (name, seed): scores(labels, held_out_predictions(shards, ratios, seed, args.epochs))
            for name, ratios in RATIOS.items()
            for seed in range(args.seeds)
        }
    sizes = np.bincount(labels)
    rare = np.count_nonzero(sizes < RARE * len(labels))
    print(f"{len(labels):,} cells in {len(sizes)} classes, of which {rare} are rare")
    table = pd.DataFrame(runs).T.groupby(level=0, sort=False).agg(["mean", "std"])
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
