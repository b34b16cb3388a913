#!/usr/bin/env python
"""Measure how shardify scales, and print Markdown tables.

growth: converting ten times the cells, from CSR, from CSC and with 50,000 classes.
cuts: loading when `where` and `balance_by` cut across the stored classes.
"""

import argparse
import sys
from pathlib import Path

from benchmark import cuts, growth
from benchmark.child import RunFailed
from benchmark.results import describe_machine
from benchmark.workspace import PROJECT, Workspace, default_generator

SECTIONS = "growth", "cuts"
LEAST_CELLS = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--cells", type=int, default=2_000_000, help="cuts takes a tenth; default: 2000000")
    add("--encoding", choices=("packed", "plain"), default="packed")
    add("--repeats", type=int, default=2, help="warm runs of each cut; default: 2")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 18 GB; default: .bench")
    args = parser.parse_args()
    if args.cells < LEAST_CELLS or args.repeats < 1:
        parser.error(f"--cells must be {LEAST_CELLS} or more, and --repeats 1 or more")

    root = args.work.resolve()
    if "growth" in args.only:
        print(growth.report(root, args.cells, args.encoding), end="\n\n", flush=True)
    if "cuts" in args.only:
        space = Workspace(root, default_generator(), args.cells // 10)
        print(cuts.report(space, args.encoding, args.repeats), end="\n\n")
    print(f"Machine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
