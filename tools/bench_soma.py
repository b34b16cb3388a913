#!/usr/bin/env python
"""Time the conversion of a TileDB-SOMA experiment, against tiledbsoma only reading its matrix.

The cells come from atlas.py. Each time is the best of several runs in fresh processes, after
their imports.
"""

import argparse
import shutil
import sys
from pathlib import Path

from atlas import write_atlas
from benchmark.child import RunFailed, call
from benchmark.results import describe_machine
from benchmark.workspace import PROJECT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=200_000, help="default: 200000")
    add("--repeats", type=int, default=3, help="default: 3")
    add("--work", type=Path, default=PROJECT / ".bench", help="default: .bench")
    args = parser.parse_args()

    root = args.work.resolve() / f"soma-{args.cells}"
    experiment, out = root / "atlas.soma", root / "out"
    if not (root / "complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        h5ad = write_atlas(root / "atlas.h5ad", args.cells)
        call("soma.write", h5ad=h5ad, experiment=experiment)
        h5ad.unlink()
        (root / "complete").touch()

    reads, conversions = [], []
    for _ in range(args.repeats):
        shutil.rmtree(out, ignore_errors=True)
        reads.append(call("soma.read", experiment=experiment))
        conversions.append(call("soma.convert", experiment=experiment, out=out))

    print(f"| {args.cells:,} cells | Seconds | Against reading | Peak memory |")
    print("| --- | ---: | ---: | ---: |")
    for name, runs in {"tiledbsoma reads": reads, "shardify converts": conversions}.items():
        seconds, memory = min(run["seconds"] for run in runs), max(run["memory"] for run in runs)
        ratio = seconds / min(run["seconds"] for run in reads)
        print(f"| {name} | {seconds:.1f} | {ratio:.2f} | {memory / 1e9:.2f} GB |")
    print(f"\nMachine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
