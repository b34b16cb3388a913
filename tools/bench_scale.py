#!/usr/bin/env python
"""Measure how shardify scales, and print Markdown tables.

These take a drug screen of --cells shallow cells, and one of a tenth as many:
convert, dry-run, dask: converting it from many parquet files. one-file: from one parquet file, and
from one h5ad file. append: adding 1,000 cells to it. train: an epoch with a kill and a resume.
ranks, commands: the memory of a loader, and of the reviewing commands.

These take an atlas of a tenth and of a hundredth of --cells:
growth: converting from CSR, from CSC and with 50,000 classes.
cuts: loading when `where` and `balance_by` cut across the stored classes.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmark import cuts, growth, obs_memory
from benchmark.child import RunFailed
from benchmark.results import describe_machine
from benchmark.screen import reports
from benchmark.screen.inputs import Screens
from benchmark.workspace import PROJECT, SCREEN_SCRIPT, Workspace, default_generator

CONVERSIONS = "dry-run", "one-file", "dask", "convert"
ON_THE_SCREEN = *CONVERSIONS, "append", "train", "ranks", "commands"
SECTIONS = *ON_THE_SCREEN, "growth", "cuts"
LEAST_CELLS = 100_000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--cells", type=int, default=20_000_000, help="default: 20000000")
    add("--small", type=int, help="the cells of the smaller screen; default: a tenth")
    add("--screen", type=Path, default=SCREEN_SCRIPT, help="the screen's generator")
    add("--encoding", choices=("packed", "plain"), default="packed", help="for growth and cuts")
    add("--repeats", type=int, default=2, help="warm runs of each cut; default: 2")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 80 GB; default: .bench")
    args = parser.parse_args()
    args.small = args.small or args.cells // 10
    if args.cells < LEAST_CELLS or args.repeats < 1 or not 0 < args.small < args.cells:
        parser.error(f"--cells must be at least {LEAST_CELLS} and above --small, and --repeats 1")
    if set(args.only) & set(ON_THE_SCREEN) and not args.screen.is_file():
        parser.error(f"{args.screen} does not exist. Give --screen, or --only growth cuts")
    for table in tables(args):
        print(table, end="\n\n", flush=True)
    print(f"Machine: {describe_machine()}.")


def tables(args: argparse.Namespace) -> Iterator[str]:
    root, sizes = args.work.resolve(), (args.small, args.cells)
    screens = Screens(root, args.screen)
    if set(args.only) & set(CONVERSIONS):
        yield reports.converting(screens, sizes, args.only)
    if "append" in args.only:
        yield reports.appending(screens, sizes)
    if "train" in args.only:
        yield reports.training(screens, args.cells)
    if "ranks" in args.only:
        yield obs_memory.ranks_report([reports.shard_set(screens, cells) for cells in sizes])
    if "commands" in args.only:
        paths = [reports.shard_set(screens, cells) for cells in sizes]
        yield obs_memory.commands_report(paths, list(obs_memory.COMMANDS))
    if "growth" in args.only:
        yield growth.report(root, args.cells // 10, args.encoding)
    if "cuts" in args.only:
        space = Workspace(root, default_generator(), args.cells // 100)
        yield cuts.report(space, args.encoding, args.repeats)


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
