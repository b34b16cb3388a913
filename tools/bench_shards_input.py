#!/usr/bin/env python
"""Time the conversion of packed shards, against that of the h5ad file that they came from.

Both get a new label and new splits, and must give the same cells. Each time is the best of several
runs in fresh processes, after their imports. The shards are also exported with the least --memory.
"""

import argparse
import shutil
import sys
from pathlib import Path

from atlas import write_atlas
from benchmark import disk
from benchmark.child import RunFailed, call
from benchmark.results import describe_machine
from benchmark.workspace import PROJECT

OPTIONS = {"label": "donor_id", "val": 0.1, "encoding": "packed", "quiet": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=100_000, help="default: 100000")
    add("--repeats", type=int, default=3, help="default: 3")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 5 GB; default: .bench")
    args = parser.parse_args()

    root = args.work.resolve() / f"shards-input-{args.cells}"
    inputs = {"h5ad": root / "atlas.h5ad", "packed shards": root / "shards"}
    if not (root / "shards/manifest.json").exists():
        root.mkdir(parents=True, exist_ok=True)
        write_atlas(root / "atlas.h5ad", args.cells)
        call("conversion.timed", inputs=inputs["h5ad"], out=root / "shards", encoding="packed")

    def convert(name: str, cold: bool) -> dict:
        shutil.rmtree(out := root / f"from {name}", ignore_errors=True)
        (disk.evict if cold else disk.read_through)(inputs[name])
        return call("conversion.timed", inputs=inputs[name], out=out, **OPTIONS)

    trials = [(name, cold) for cold in (False, True) for name in inputs]
    runs = [{trial: convert(*trial) for trial in trials} for _ in range(args.repeats)]
    first, second = (root / f"from {name}" for name in inputs)
    if not call("conversion.same_tars", first=first, second=second):
        sys.exit("The shards and the h5ad gave different cells.")

    seconds = {trial: min(run[trial]["seconds"] for run in runs) for trial in trials}
    print(f"| {args.cells:,} cells from | Page cache | Seconds | Against h5ad | Peak memory |")
    print("| --- | --- | ---: | ---: | ---: |")
    for name, cold in trials:
        own, memory = seconds[name, cold], max(run[name, cold]["memory"] for run in runs)
        row = f"{own:.1f} | {own / seconds['h5ad', cold]:.2f} | {memory / 1e9:.2f} GB"
        print(f"| {name} | {'cold' if cold else 'warm'} | {row} |")
    export = call("conversion.exported", shards=root / "shards", path=root / "export.h5ad")
    print(f"\nBoth gave the same tars. Export: {export['seconds']:.1f} s", end="")
    print(f" and {export['memory'] / 1e9:.2f} GB. Machine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
