#!/usr/bin/env python
"""Measure how long a training step on a device waits for data, and how the threads scale.

A small MLP is trained from shardify and from annbatch, on the synthetic cells of `bench.py`, whose
stores and environments it shares. `--device cpu:0` takes shardify's path for devices without a GPU.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from benchmark import contenders as c
from benchmark.child import RunFailed, call
from benchmark.environments import OFFLINE
from benchmark.results import describe_machine
from benchmark.table import FORMATS, markdown
from benchmark.trials import trials_of
from benchmark.workspace import PROJECT, Workspace, default_generator

OUTPUTS = {"genes": "2,000 genes, normalised and logged", "dense": "all genes"}
COLUMNS = {
    "step": ("the step alone, ms", lambda seconds: f"{1000 * seconds:.2f}"),
    "wait": ("its wait for data, ms", lambda seconds: f"{1000 * seconds:.2f}"),
    "waiting": ("share of the time spent waiting", FORMATS["waiting"]),
    "rate": ("cells a second", FORMATS["rate"]),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="a torch device; default: cuda")
    add("--cells", type=int, default=200_000, help="default: 200000")
    add("--repeats", type=int, default=3, help="runs of each loader; default: 3")
    add("--no-peers", action="store_true", help="leave annbatch out")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 15 GB; default: .bench")
    args = parser.parse_args()
    if args.cells < 1_000 or args.repeats < 1:
        parser.error("--cells must be 1000 or more, and --repeats 1 or more")
    try:
        torch.zeros(1, device=args.device).item()
    except (AssertionError, RuntimeError) as error:
        parser.error(f"torch cannot use {args.device}: {error}. With no GPU, try --device cpu:0.")
    return args


def trainings(space: Workspace, device: str, output: str, peers: bool) -> Iterator[tuple]:
    """Each way to feed the model: its name, and a function that measures it."""
    facts, some_genes = space.facts(), output == "genes"
    common = {"target": device, "classes": facts["classes"]}
    ours = partial(call, "training.on_shardify", store=space.store("packed"), **common)
    ours = partial(ours, output=output, genes=facts["ids"] if some_genes else None)
    yield "shardify, then `.to(device)`", ours
    yield "shardify, `device=`", partial(ours, device=device)
    yield "shardify, `device=` and `pin_memory=True`", partial(ours, device=device, pin_memory=True)
    if peers:
        on_gpu = torch.device(device).type == "cuda"
        peer = f"annbatch-cuda{torch.version.cuda.split('.')[0]}" if on_gpu else "annbatch-torch"
        theirs = partial(
            call,
            "training.on_annbatch",
            python=space.python(peer),
            env=OFFLINE,
            store=space.store("annbatch"),
            columns=facts["columns"] if some_genes else None,
            preload_to_gpu=on_gpu,
            **c.ANNBATCH_RANDOM.settings[0],
            **common,
        )
        yield f"annbatch, `preload_to_gpu={on_gpu}`", theirs


def medians(runs: dict[tuple, Callable[[], dict]], repeats: int) -> dict[tuple, dict]:
    """Go through the runs in rounds, so that a slow spell falls on all."""
    figures: dict[tuple, list[dict]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            print(f"Measuring {' / '.join(name)}", file=sys.stderr)
            figures[name].append(run())
    return {
        name: {key: statistics.median(one[key] for one in each) for key in each[0]}
        for name, each in figures.items()
    }


def waits_table(space: Workspace, args: argparse.Namespace) -> str:
    runs = {
        (title, name): run
        for output, title in OUTPUTS.items()
        for name, run in trainings(space, args.device, output, not args.no_peers)
    }
    rows = [
        (*name, *(show(figures[key]) for key, (_, show) in COLUMNS.items()))
        for name, figures in medians(runs, args.repeats).items()
    ]
    return markdown(["batches", "loader", *(title for title, _ in COLUMNS.values())], rows)


def threads_table(space: Workspace, repeats: int) -> str:
    runs = {(trial.row,): trial.run for trial in trials_of(space) if trial.section == "cores"}
    rates = {row.split()[-1]: one["rate"] for (row,), one in medians(runs, repeats).items()}
    rows = [
        (cores, FORMATS["rate"](rate), FORMATS["times"](rate / rates["1"]))
        for cores, rate in rates.items()
    ]
    return markdown(["cores and threads", "balanced, sparse: cells a second", "over one"], rows)


def main() -> None:
    args = parse()
    space = Workspace(args.work.resolve(), default_generator(), args.cells)
    print(waits_table(space, args), end="\n\n", flush=True)
    print(threads_table(space, args.repeats), end="\n\n")
    print(f"- Machine: {describe_machine()}. Device: {args.device}.")
    print(f"- Input: {space.describe()}. Each figure is the median of its runs.")
    print("- The wait is the time that a step takes beyond the same step on a resident batch.")
    if torch.device(args.device).type == "cpu":
        print("- On the CPU, the model and the loader share the cores, and nothing is pinned.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
