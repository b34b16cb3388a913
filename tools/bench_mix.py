#!/usr/bin/env python
"""Load three shard sets with different genes as a mix, and the same cells as one merged set.

The cells come from atlas.py, and each set has another 90% of its 60,000 genes. They are in the
atlas's order, as after different filters, or each set has an order of its own. The shards are
packed and in the page cache.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from atlas import write_atlas
from benchmark.consumer import touch
from benchmark.results import describe_machine

import shardify

GENES, KEPT, SHARES = 60_000, 54_000, (0.5, 0.3, 0.2)
ORDERS = ("one order", "three orders")
IDS = np.array([f"ENSG{i:011d}" for i in range(GENES)])


def make_shard_sets(work: Path, cells: int) -> None:
    rng = np.random.default_rng(0)
    options = {"encoding": "packed", "overwrite": True, "quiet": True}
    for number in range(len(SHARES)):
        source = write_atlas(work / f"{number}.h5ad", cells // len(SHARES), seed=number)
        kept = rng.permutation(GENES)[:KEPT]
        for order, columns in zip(ORDERS, (np.sort(kept), kept), strict=True):
            (work / "genes.txt").write_text("\n".join(IDS[columns]))
            shardify.convert(
                source, work / order / str(number), genes=work / "genes.txt", **options
            )
        source.unlink()
    for order in ORDERS:
        shardify.convert(members(work / order), work / order / "merged", **options)
    (work / "complete").touch()


def members(folder: Path) -> list[Path]:
    return [folder / str(number) for number in range(len(SHARES))]


def epoch_rate(loader: shardify.Loader) -> float:
    began = time.perf_counter()
    cells = sum(touch((batch["x"], batch["label"])) for batch in loader)
    return cells / (time.perf_counter() - began)


def measure(work: Path, repeats: int) -> None:
    print("| genes in | batches | merged, cells/s | list | mapping |")
    print("| --- | --- | ---: | ---: | ---: |")
    for order in ORDERS:
        sets = members(work / order)
        given = work / order / "merged", sets, dict(zip(sets, SHARES, strict=True))
        opened = list(map(shardify.open_shards, given))
        logged = shardify.Dense(normalize=1e4, log1p=True)
        outputs = {
            "dense": {},
            "2,000 genes, logged": {"collate": logged, "genes": opened[0].var.index[::25][:2000]},
            "sparse": {"collate": "sparse"},
            "sparse, no mask": {"collate": shardify.Sparse(measured=False)},
            "tokens": {"collate": shardify.Tokens(k=2048)},
        }
        for name, options in outputs.items():
            loaders = [shardify.wds_loader(s, ratios="balanced", **options) for s in opened]
            # In turns, so that a slow spell of the machine falls on all. The first round warms up.
            rounds = [list(map(epoch_rate, loaders)) for _ in range(repeats + 1)][1:]
            merged, *mixed = (statistics.median(column) for column in zip(*rounds, strict=True))
            ratios = "".join(f" {rate / merged:.2f} |" for rate in mixed)
            print(f"| {order} | {name} | {merged:,.0f} |{ratios}", flush=True)
    print(f"\nMachine: {describe_machine()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=60_000, help="in all three sets; default: 60000")
    add("--repeats", type=int, default=5, help="default: 5")
    add("--work", type=Path, help="keeps the shards for the next run; default: a temporary folder")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="shardify|torch")
    with tempfile.TemporaryDirectory() as scratch:
        work = (args.work or Path(scratch)) / f"mix-{args.cells}"
        if not (work / "complete").exists():
            make_shard_sets(work, args.cells)
        measure(work, args.repeats)


if __name__ == "__main__":
    main()
