#!/usr/bin/env python
"""Time `Sets` against cell-load and against ordinary batches, and its plan at 100 million cells.

The cells come from ../shared/tools/screen.py, with one plate and three lines. A batch is 16 sets
and their controls, as 2,000 dense genes. Only valid cells and their controls count. Every read
comes from the page cache. docs/perturbation-screens.md has the figures.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from benchmark.child import RunFailed, call, check_call, usable_cores
from benchmark.environments import python_of
from benchmark.results import describe_machine
from benchmark.table import markdown
from benchmark.workspace import PROJECT, SCREEN_SCRIPT

SIZES = [32, 512]
STORES = {"all": "shards of all genes, with `genes=`", "chosen": "shards of the 2,000 genes"}
CONTROLS = {"controls": "drug == 'DMSO_TF'", "match": ["cell_line_id", "plate"]}
PLANS = {
    "the classes, without controls": {},
    "the classes, with controls by line and plate": CONTROLS,
    "`by` the label's columns, with those controls": {"by": ["cell_line_id", "sample"]} | CONTROLS,
}


def prepared(folder: Path, prepare: Callable[[], object]) -> Path:
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        prepare()
        (folder / "complete").touch()
    return folder


def rates(args: argparse.Namespace) -> None:
    screen, work = args.work / f"sets-screen-{args.cells}", args.work / f"sets-{args.cells}"

    def prepare() -> None:
        options = [str(args.cells), "--plates=1", "--lines=3"]
        command = [sys.executable, SCREEN_SCRIPT, screen, *options]
        prepared(screen, lambda: check_call(command, "screen.py"))
        call("sets.prepare", screen=screen, work=work)

    prepared(work, prepare)
    settings = [
        {"use_consecutive_loading": True, "num_workers": workers} for workers in (0, usable_cores())
    ]
    python = python_of("cell-load", args.work / "environments")
    peers = call("sets.cell_load_rates", python=python, work=work, sizes=SIZES, settings=settings)
    sizes = list(map(str, SIZES))
    best = {size: max(peer[size] for peer in peers) for size in sizes}

    rows = []
    for store, name in STORES.items():
        own = call("sets.shardify_rates", work=work, store=store, sizes=SIZES, rounds=args.rounds)
        cells = [
            f"{round(own[n], -3):,.0f} ({own[n] / own['ordinary']:.0%}, {own[n] / best[n]:.1f} ×)"
            for n in sizes
        ]
        rows.append([name, f"{round(own['ordinary'], -3):,.0f}", *cells])
    for options, peer in zip(settings, peers, strict=True):
        cells = [f"{round(peer[size], -2):,.0f}" for size in sizes]
        rows.append([f"cell-load, `num_workers={options['num_workers']}`", "", *cells])
    print(markdown(["cells a second", "ordinary batches", *(f"sets of {n}" for n in sizes)], rows))
    print("\nIn brackets: against ordinary batches, and against cell-load's best rate.\n")


def plans(args: argparse.Namespace) -> None:
    folder = args.work / f"sets-plan-{args.plan_cells}"
    prepared(folder, lambda: call("sets_plan.prepare", folder=folder, cells=args.plan_cells))

    def seconds(options: dict, epoch: int | None) -> str:
        arguments = {"folder": folder, "options": options, "resumed_epoch": epoch}
        return f"{call('sets_plan.seconds_to_start', **arguments):.1f} s"

    seconds({}, None)  # This compiles the kernels, if they are not cached.
    rows = [[name, seconds(sets, None), seconds(sets, 1_000)] for name, sets in PLANS.items()]
    header = f"{args.plan_cells:,} cells in 67,000 groups"
    print(markdown([header, "start", "resume at the end of epoch 1,000"], rows), "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=["rates", "plans"], help="default: both")
    add("--cells", type=int, default=200_000, help="default: 200000")
    add("--plan-cells", type=int, default=100_000_000, help="default: 100000000")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 6 GB; default: .bench")
    args = parser.parse_args()
    args.work = args.work.resolve()
    for part in (rates, plans):
        if args.only in (None, part.__name__):
            part(args)
    print(f"Machine: {describe_machine()}.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
