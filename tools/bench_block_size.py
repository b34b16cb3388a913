#!/usr/bin/env python
"""Measure what `block_size` does to the length of reads, and to a classifier's macro-F1.

Neither depends on the hardware. The reads are those of a real loader, on cells of only a few genes.
"""

import argparse
import statistics
import tempfile
import warnings
from itertools import islice
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import torch
from atlas import write_atlas
from bench_plan import zipf_population
from benchmark.table import markdown
from scipy import sparse

from shardify import Dense, ShardifyWarning, ShardSet, convert, wds_loader
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.steps import Progress

BLOCK_SIZES = (None, 16, 64)
HEADINGS = [f"`block_size={size}`" for size in BLOCK_SIZES]
RANKS_READ = 4


def tiny_cells(sizes: np.ndarray, out: Path) -> ShardSet:
    labels = np.repeat(np.arange(len(sizes)), sizes)
    names = [f"class {code}" for code in range(len(sizes))]
    obs = pd.DataFrame(
        {"cell_type": pd.Categorical.from_codes(labels, names)},
        index=pd.RangeIndex(len(labels)).astype(str),
    )
    counts = np.random.default_rng(0).integers(1, 1000, (len(labels), 4)).astype(np.float32)
    adata = anndata.AnnData(sparse.csr_matrix(counts), obs)
    return convert(adata, out, label="cell_type", encoding="packed", quiet=True)


def loader_reads(shards: ShardSet, ranks: int, ratios: str, block_size: int | None) -> float:
    """Return the cells a request, over a whole epoch of a few evenly spaced ranks."""
    samples = requests = 0
    for rank in range(0, ranks, -(-ranks // RANKS_READ)):
        options = {"ratios": ratios, "block_size": block_size, "rank": rank, "world_size": ranks}
        loader = wds_loader(shards, **options)
        for _ in loader:
            pass
        samples, requests = samples + loader.reads.samples, requests + loader.reads.requests
    return samples / requests


def plan_reads(cells: int, classes: int, ranks: int, ratios: str, block_size: int | None) -> float:
    """Return the same from the plan alone, over the last rank's first 50 windows."""
    sampling = SamplingOptions(ratios=ratios, block_size=block_size)
    windows = Plan(zipf_population(cells, classes), sampling).windows(Progress(), ranks - 1, ranks)
    distinct = [np.unique(window.positions) for window in islice(windows, 50)]
    return sum(map(len, distinct)) / sum(1 + (np.diff(one) > 1).sum() for one in distinct)


def report_reads(cells: int, work: Path) -> None:
    rows = []
    for classes, shape, sizes, worlds in [
        (50_000, "equal", np.full(50_000, cells // 50_000), [1]),
        (160, "Zipf", zipf_population(cells, 160).sizes, [1, 512]),
    ]:
        shards = tiny_cells(sizes, work / str(classes))
        for ranks in worlds:
            for ratios in ["natural"] if shape == "equal" else ["natural", "balanced"]:
                found = (loader_reads(shards, ranks, ratios, size) for size in BLOCK_SIZES)
                rows.append((f"{cells:,}", f"{classes:,}, {shape}", ranks, ratios, *found))
    for ranks in (1, 512):
        for ratios in ("natural", "balanced"):
            found = (plan_reads(10**8, 50_000, ranks, ratios, size) for size in BLOCK_SIZES)
            rows.append((f"{10**8:,} (plan only)", "50,000, Zipf", ranks, ratios, *found))
    texts = [(*map(str, row[:4]), *(f"{length:.1f}" for length in row[4:])) for row in rows]
    print(markdown(("cells", "classes", "ranks", "ratios", *HEADINGS), texts))


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Average over the classes that `labels` holds."""
    sizes = np.bincount(labels)
    hits = np.bincount(labels, labels == predicted)
    claimed = np.bincount(predicted, minlength=len(sizes))[: len(sizes)]
    return float((2 * hits[sizes > 0] / (sizes + claimed)[sizes > 0]).mean())


def train(
    shards: ShardSet, args: argparse.Namespace, block_size: int | None, seed: int
) -> tuple[float, float, float]:
    """Return the cells a read, and the held-out macro-F1 after the first epoch and the last."""
    is_counts = shards.schema.values == "counts"
    collate = Dense(log1p=is_counts)
    held_out = shards.take(np.flatnonzero(shards.obs["_split"] == "val"), collate=collate)
    loader = wds_loader(
        shards,
        batch_size=args.batch_size,
        shuffle_buffer=64 * args.batch_size if args.buffer is None else args.buffer,
        ratios="balanced",
        block_size=block_size,
        seed=seed,
        collate=collate,
        threads=1,
    )
    torch.manual_seed(seed)
    model = torch.nn.Linear(len(shards.var), len(shards.classes))
    optimiser = torch.optim.Adam(model.parameters(), args.rate, fused=True)
    steps = args.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    mean, scores = held_out["x"].mean(0), []
    for _ in range(args.epochs):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["x"] - mean), batch["label"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            predicted = model(held_out["x"] - mean).argmax(1)
        scores.append(macro_f1(held_out["label"].numpy(), predicted.numpy()))
    return loader.reads.samples / loader.reads.requests, scores[0], scores[-1]


def report_f1(args: argparse.Namespace, work: Path) -> None:
    torch.set_num_threads(1)
    h5ad = args.h5ad or write_atlas(
        work / "atlas.h5ad", 40_000, classes=500, genes=256, depth=3_000
    )
    options = {"label": args.label, "val": 0.2, "min_class_size": 5, "encoding": "packed"}
    shards = convert(h5ad, work / "f1", quiet=True, **options)

    def mean_and_deviation(values: tuple[float, ...]) -> str:
        return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"

    rows = []
    for heading, size in zip(HEADINGS, BLOCK_SIZES, strict=True):
        runs = [train(shards, args, size, seed) for seed in range(args.seeds)]
        reads, *scores = zip(*runs, strict=True)
        rows.append((heading, f"{statistics.mean(reads):.1f}", *map(mean_and_deviation, scores)))
    print(markdown(("", "cells a read", "macro-F1, epoch 1", f"epoch {args.epochs}"), rows))
    print(f"\n{shards!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=["reads", "f1"])
    add("--cells", type=int, default=2_000_000, help="for the reads (default: 2000000)")
    add("--h5ad", type=Path, help="the classifier's cells (default: a synthetic atlas)")
    add("--label", nargs="+", default=["cell_type"])
    add("--batch-size", type=int, default=16, help="default: 16")
    add("--buffer", type=int, help="default: 64 batches, as in the loader's defaults")
    add("--rate", type=float, default=0.003, help="Adam's at the start (default: 0.003)")
    add("--epochs", type=int, default=3, help="default: 3")
    add("--seeds", type=int, default=3, help="default: 3")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ShardifyWarning)
    with tempfile.TemporaryDirectory() as work:
        if args.only != "f1":
            report_reads(args.cells, Path(work))
        if args.only != "reads":
            report_f1(args, Path(work))


if __name__ == "__main__":
    main()
