#!/usr/bin/env python
"""Load the same cells from 100 tars, from 4,000 tars and from 40 parts, and print a table.

The cells are shallow and in the page cache, so that the cost of each file shows the most.
"""

import argparse
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import anndata
from atlas import write_atlas

import shardify

CLASSES, TARS, PARTS, APPENDED = 100, 4000, 40, 1000


def make_shard_sets(work: Path, cells: int) -> dict[str, Path]:
    work /= f"many-tars-{cells}"
    names = ["a tar a class", "small tars", f"{PARTS} equal parts", f"{PARTS} small appends"]
    folders = {name: work / name.replace(" ", "-") for name in names}
    if (work / "done").exists():
        return folders
    work.mkdir(parents=True, exist_ok=True)
    source = write_atlas(work / "atlas.h5ad", cells, classes=CLASSES, genes=20_000, depth=500)
    adata = anndata.read_h5ad(source)
    # With classes of one size, every part has a tar for every class.
    adata.obs["group"] = [f"group {row % CLASSES}" for row in range(cells)]

    def convert(out: Path, edges: list[int], **options) -> None:
        options |= {"label": "group", "encoding": "packed", "overwrite": True}
        for start, stop in zip(edges, [*edges[1:], cells], strict=True):
            shardify.convert(adata[start:stop].copy(), out, quiet=True, **options)
            options = {"append": True}

    few, small, equal, appended = folders.values()
    convert(few, [0])
    convert(small, [0], shard_size=sum(tar.stat().st_size for tar in few.rglob("*.tar")) // TARS)
    convert(equal, [cells * part // PARTS for part in range(PARTS)])
    convert(appended, [0, *range(cells - PARTS * APPENDED, cells, APPENDED)])
    (work / "done").touch()
    return folders


def epoch_rate(loader) -> float:
    began = time.perf_counter()
    return sum(len(batch["index"]) for batch in loader) / (time.perf_counter() - began)


def measure(folders: dict[str, Path], limits: list[int], repeats: int) -> None:
    print("| shard set | tars |" + "".join(f" cells/s, `ulimit -n {n}` | ratio |" for n in limits))
    print("| --- |" + " ---: |" * (1 + 2 * len(limits)))
    rows = [f"| {name} | {len(list(out.rglob('*.tar'))):,} |" for name, out in folders.items()]
    for limit in limits:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        loaders = [
            shardify.wds_loader(out, ratios="balanced", collate="sparse")
            for out in folders.values()
        ]
        # In turns, so that a slow spell of the machine falls on all. The first round warms up.
        rounds = [[epoch_rate(loader) for loader in loaders] for _ in range(repeats + 1)][1:]
        rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for number, rate in enumerate(rates):
            rows[number] += f" {rate:,.0f} | {rate / rates[0]:.2f} |"
    print("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = [most if 0 <= most < 20_000 else 20_000, 1024, 32]
    add("--cells", type=int, default=200_000, help="default: 200000")
    add("--limits", type=int, nargs="+", default=limits, help="open files; default: %(default)s")
    add("--repeats", type=int, default=7, help="default: 7")
    add("--work", type=Path, help="keeps the shards for the next run; default: a temporary folder")
    args = parser.parse_args()
    if args.cells < 2 * PARTS * APPENDED or args.repeats < 1:
        parser.error(f"--cells must be {2 * PARTS * APPENDED} or more, and --repeats 1 or more")
    if 0 <= most < max(args.limits):
        parser.error(f"this process may open at most {most} files, so give lower --limits")
    warnings.filterwarnings("ignore", module="shardify|torch")
    with tempfile.TemporaryDirectory() as scratch:
        measure(make_shard_sets(args.work or Path(scratch), args.cells), args.limits, args.repeats)


if __name__ == "__main__":
    main()
