#!/usr/bin/env python
"""Time `take`, `batch_sampler=` and one small field, against the ordinary loader.

The cells are those of an h5ad file, with a random embedding added. All reads come from the page
cache. The contenders take turns in one process, and each rate is the median of the rounds.
"""

import argparse
import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from benchmark.results import describe_machine
from benchmark.table import markdown
from benchmark.workspace import PROJECT
from torch.utils.data import DataLoader

from shardify import ShardSet, convert, open_shards, wds_loader

BATCH_SIZE, EMBEDDING = 256, 128
ORDINARY = "the ordinary loader"


def prepare(h5ad: Path, labels: list[str], out: Path) -> ShardSet:
    if not (out / "manifest.json").exists():
        import anndata

        shutil.rmtree(out, ignore_errors=True)
        adata = anndata.read_h5ad(h5ad)
        rng = np.random.default_rng(0)
        adata.obsm["X_state"] = rng.standard_normal((len(adata), EMBEDDING), np.float32)
        convert(adata, out, label=labels, obsm="X_state", encoding="packed", quiet=True)
    return open_shards(out)


def contenders(shards: ShardSet, options: dict) -> dict[str, Callable[[], Iterable]]:
    """Return functions that start an epoch. Any rows come as plain lists, in a random order."""
    order = np.random.default_rng(0).permutation(len(shards))

    def lists(size: int) -> list[list[int]]:
        return [order[at : at + size].tolist() for at in range(0, len(order), size)]

    small, take = lists(BATCH_SIZE), partial(shards.take, **options)
    loader = partial(wds_loader, shards, **options)
    found = {
        ORDINARY: loader(batch_size=BATCH_SIZE).__iter__,
        "the same with `threads=1`": loader(batch_size=BATCH_SIZE, threads=1).__iter__,
        "`batch_sampler=`": loader(batch_sampler=small).__iter__,
        f"`take`, {BATCH_SIZE} rows": partial(map, take, small),
        "`take`, 1,024 rows": partial(map, take, lists(1024)),
    }
    if not options:
        found["`DataLoader(shards)`"] = DataLoader(shards, batch_sampler=small).__iter__
    return found


def rate(start: Callable[[], Iterable], seconds: float) -> float:
    """Return the samples a second of one epoch, or of as much of it as fits in `seconds`."""
    began, samples = time.perf_counter(), 0
    for batch in start():
        samples += len(batch["index"])
        if (elapsed := time.perf_counter() - began) > seconds:
            break
    return samples / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("h5ad", type=Path)
    add("--label", nargs="+", default=["cell_line_id", "sample"])
    add("--rounds", type=int, default=3, help="default: 3")
    add("--seconds", type=float, default=0.7, help="the most for each run (default: 0.7)")
    add("--work", type=Path, default=PROJECT / ".bench", help="default: .bench")
    args = parser.parse_args()

    shards = prepare(args.h5ad, args.label, args.work / f"rows-{args.h5ad.stem}")
    genes = np.random.default_rng(0).choice(shards.var.index, min(2000, len(shards.var)), False)
    outputs = {
        f"{len(genes):,} dense genes": {"genes": genes.tolist()},
        "sparse": {"collate": "sparse"},
        "all genes, dense": {},
        "only `X_state`": {"fields": "X_state"},
    }
    rates: dict[str, dict[str, list[float]]] = {}
    for output, options in outputs.items():
        starts = contenders(shards, options)
        for round_ in range(args.rounds + 1):
            for name, start in starts.items():
                found = rate(start, args.seconds if round_ else args.seconds / 3)
                if round_:  # The first round only loads the kernels and fills the buffer pools.
                    rates.setdefault(name, {}).setdefault(output, []).append(found)

    def cell(name: str, output: str) -> str:
        if output not in rates[name]:
            return ""
        own, ordinary = (statistics.median(rates[one][output]) for one in (name, ORDINARY))
        return f"{round(own, -3):,.0f}" + ("" if name == ORDINARY else f" ({own / ordinary:.0%})")

    rows = [(name, *(cell(name, output) for output in outputs)) for name in rates]
    print(markdown(("cells a second", *outputs), rows))
    print(f"\n{shards!r}\nMachine: {describe_machine()}.")


if __name__ == "__main__":
    main()
