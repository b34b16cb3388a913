#!/usr/bin/env python
"""Measure the memory that ranks and reviewing commands take for each cell. Print Markdown tables.

It takes two shard sets of `screen.py`, converted with `--label cell_line_id --label sample`, and
leaves them unchanged. Seconds and peaks are those of the larger one.
"""

import argparse
import sys
from pathlib import Path

from benchmark import obs_memory
from benchmark.child import RunFailed
from benchmark.results import describe_machine

SECTIONS = "ranks", *obs_memory.COMMANDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    args = parser.parse_args()
    paths = [args.small.resolve(), args.large.resolve()]
    if "ranks" in args.only:
        print(obs_memory.ranks_report(paths), end="\n\n", flush=True)
    if commands := [name for name in args.only if name != "ranks"]:
        print(obs_memory.commands_report(paths, commands), end="\n\n")
    print(f"Machine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
