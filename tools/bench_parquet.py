#!/usr/bin/env python
"""Time the conversion of a drug screen in Tahoe's layout, against pyarrow only reading its files.

The screen comes from ../shared/tools/screen.py, with the same cells as h5ad. Both are converted,
and must give the same cells. Each time is the best of several runs in fresh processes, after
their imports.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmark.child import RunFailed, call, check_call
from benchmark.results import describe_machine
from benchmark.workspace import PROJECT, SCREEN_SCRIPT

LABEL = "cell_line_id"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", type=int, default=200_000, help="default: 200000")
    add("--repeats", type=int, default=3, help="default: 3")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 5 GB; default: .bench")
    add("--screen", type=Path, default=SCREEN_SCRIPT, help="default: ../shared/tools/screen.py")
    add("--encoding", choices=["packed", "plain"], default="packed", help="default: packed")
    args = parser.parse_args()

    root = args.work.resolve() / f"screen-{args.cells}"
    if not (root / "complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        check_call([sys.executable, args.screen, root, str(args.cells), "--h5ad"], "screen.py")
        (root / "complete").touch()

    def convert(folder: str) -> dict:
        shutil.rmtree(out := root / f"out-{folder}", ignore_errors=True)
        options = {"label": LABEL, "encoding": args.encoding, "quiet": True}
        return call("conversion.timed", inputs=root / folder, out=out, **options)

    trials = {
        "pyarrow reads the parquet": lambda: call("parquet.read", folder=root / "data"),
        "shardify converts the parquet": lambda: convert("data"),
        "shardify converts the h5ad": lambda: convert("h5ad"),
    }
    runs = [{name: trial() for name, trial in trials.items()} for _ in range(args.repeats)]
    if not call("parquet.same_cells", first=root / "out-data", second=root / "out-h5ad"):
        sys.exit("The parquet and the h5ad gave different cells.")

    seconds = {name: min(run[name]["seconds"] for run in runs) for name in trials}
    print(f"| {args.cells:,} cells | Seconds | Against reading | Peak memory |")
    print("| --- | ---: | ---: | ---: |")
    for name in trials:
        ratio = seconds[name] / seconds["pyarrow reads the parquet"]
        memory = max(run[name]["memory"] for run in runs)
        print(f"| {name} | {seconds[name]:.1f} | {ratio:.2f} | {memory / 1e9:.2f} GB |")
    print(f"\nBoth gave the same cells. Machine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
