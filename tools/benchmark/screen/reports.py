"""The tables. A figure for each cell is the slope between a small and a large screen."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median

from atlas import write_atlas

from benchmark import disk
from benchmark.child import RunFailed, call
from benchmark.growth import BYTES_A_CELL, GROWTH
from benchmark.screen.inputs import DEPTH, Screens
from benchmark.table import markdown, verdict
from benchmark.workspace import made, remove

BUDGET = 600_000_000
OPTIONS = {
    "label": ["cell_line_id", "sample"],
    "val": 0.05,
    "encoding": "packed",
    "memory": BUDGET,
    "jobs": 2,
}
APPENDS = 40
_WARM_UP_CELLS = 1000

Runs = Sequence[dict]


def shard_set(screens: Screens, cells: int) -> Path:
    """Return the shard set that `converting` has left, or else make it."""
    inputs = screens.many_files(cells)
    make = partial(call, "screen.runs.on_threads", inputs=inputs, **OPTIONS)
    return made(screens.root / f"set-{cells}", lambda out: make(out=out))


def converting(screens: Screens, sizes: Sequence[int], cases: Sequence[str]) -> str:
    """Run those of `dry-run`, `one-file`, `dask` and `convert` that are among `cases`."""

    def measure(function: str, source: Callable[[int], Path], *, keep: bool = False) -> Runs:
        runs = []
        for cells in (_WARM_UP_CELLS, *sizes):  # The first run compiles the kernels.
            inputs = source(cells)
            out = screens.root / (f"set-{cells}" if keep else "temporary-set")
            print(f"{function}: {inputs.name}", file=sys.stderr)
            remove(out)
            disk.read_through(inputs)
            runs.append(call(f"screen.runs.{function}", inputs=inputs, out=out, **OPTIONS))
            print(runs[-1], file=sys.stderr)
            if not keep:
                remove(out)
        return runs[1:]

    rows, digests, row = [], set(), partial(_row, sizes)
    if "dry-run" in cases:
        rows.append(row("a dry run", measure("dry_run", screens.many_files)))
    if "one-file" in cases:
        rows.append(row("one parquet file", measure("on_threads", screens.one_parquet)))
        rows.append(row("one h5ad file", measure("on_threads", screens.one_h5ad)))
    if "dask" in cases:
        runs = measure("on_dask", screens.many_files)
        rows.append(row("Dask, the planning process", runs))
        rows.append(row("Dask, a worker", [run | {"memory": run["worker_memory"]} for run in runs]))
        digests.add(runs[-1]["digest"])
    if "convert" in cases:
        runs = measure("on_threads", screens.many_files, keep=True)
        rows.append(row("many parquet files", runs))
        digests.add(runs[-1]["digest"])
    if len(digests) > 1:
        raise RunFailed("Dask and threads wrote different shard sets.")
    header = (
        "converting",
        "seconds",
        f"growth of the time a cell: < {GROWTH:.0%}",
        "peak MB",
        f"bytes a cell: ≤ {BYTES_A_CELL}",
        "bound, MB",
    )
    note = (
        f"Pairs of figures are for {_pair(sizes, ',')} cells of about {DEPTH} molecules. The bound "
        f"is `--memory` ({BUDGET / 1e6:g} MB) plus {BYTES_A_CELL} bytes a cell."
    )
    return f"{markdown(header, rows)}\n\n{note}"


def _pair(values: Sequence[float], style: str) -> str:
    return " and ".join(format(value, style) for value in values)


def _slope(sizes: Sequence[int], runs: Runs) -> float:
    return (runs[1]["memory"] - runs[0]["memory"]) / (sizes[1] - sizes[0])


def _row(sizes: Sequence[int], name: str, runs: Runs) -> list[str]:
    growth = runs[1]["seconds"] / sizes[1] / (runs[0]["seconds"] / sizes[0]) - 1
    slope, bounds = _slope(sizes, runs), [BUDGET + BYTES_A_CELL * cells for cells in sizes]
    excess = max(run["memory"] - bound for run, bound in zip(runs, bounds, strict=True))
    return [
        name,
        _pair([run["seconds"] for run in runs], ".0f"),
        f"{growth:+.0%} {verdict(growth, '<', GROWTH)}",
        _pair([run["memory"] / 1e6 for run in runs], ",.0f"),
        f"{slope:.1f} {verdict(slope, '≤', BYTES_A_CELL)}",
        f"{_pair([bound / 1e6 for bound in bounds], ',.0f')} {verdict(excess, '≤', 0)}",
    ]


def appending(screens: Screens, sizes: Sequence[int]) -> str:
    """Append 1,000 cells to a copy of each set. Then append to a small set many times."""
    rows, new = [], screens.many_files(1000)
    for name, options in (("random", {}), ("`--split-by sample`", {"split_by": "sample"})):
        runs = []
        for cells in (sizes[0], *sizes):  # The first run compiles the kernels.
            with tempfile.TemporaryDirectory(dir=screens.root) as folder:
                out = Path(folder, "out")
                shutil.copytree(shard_set(screens, cells), out, copy_function=os.link)
                run = call("screen.runs.on_threads", inputs=new, out=out, append=True, **options)
            runs = [*runs[-1:], run]
        seconds = _pair([run["seconds"] for run in runs], ".1f")
        peaks = _pair([run["memory"] / 1e6 for run in runs], ",.0f")
        rows.append([name, seconds, peaks, f"{_slope(sizes, runs):.1f}"])
    table = markdown(("appending 1,000 cells", "seconds", "peak MB", "bytes a stored cell"), rows)

    write = partial(write_atlas, cells=1000, genes=2000, depth=DEPTH)
    names = [screens.root / "appends" / f"{seed}.h5ad" for seed in range(APPENDS + 1)]
    inputs = [made(path, partial(write, seed=seed)) for seed, path in enumerate(names)]
    with tempfile.TemporaryDirectory(dir=screens.root) as out:
        times = call("screen.runs.appends", inputs=inputs, out=out, label="cell_type")
        files = len(disk.files_of(out))
    return (
        f"{table}\n\nOf {APPENDS} appends of 1,000 cells, which leave {files:,} files, the first "
        f"five take a median of {median(times[:5]):.2f} s, and the last five "
        f"{median(times[-5:]):.2f} s."
    )


def training(screens: Screens, cells: int) -> str:
    header = (
        "an epoch of",
        "steps",
        "cells",
        "killed after step",
        "steps done twice, and equal",
        "cells a second",
        "peak MB",
        "loss",
    )
    path = shard_set(screens, cells)
    return markdown(header, [_epoch(path, sets) for sets in (False, True)])


def _epoch(path: Path, sets: bool) -> list[str]:
    """Train, be killed, and resume. The rate and the peak are those of the second process."""
    with tempfile.TemporaryDirectory() as folder:
        train = partial(call, "screen.runs.train", path=path, sets=sets, folder=folder)
        try:
            train(kill=True)
            raise RunFailed("The epoch is too short to be killed on the way.")
        except RunFailed as error:
            if f"status {-signal.SIGKILL}" not in str(error):
                raise
        before = Path(folder, "steps").read_text().splitlines()
        run = train(kill=False)
        after = Path(folder, "steps").read_text().splitlines()[len(before) :]
    twice = before[run["first"] :]
    steps = [[float(word) for word in line.split()] for line in before[: run["first"]] + after]
    if not twice or twice != after[: len(twice)] or len(steps) != run["steps"]:
        raise RunFailed("The resumed epoch differs from the one that was killed.")
    _, sizes, _, losses = zip(*steps, strict=True)
    return [
        "`Sets`" if sets else "balanced batches",
        f"{len(steps):,}",
        f"{sum(sizes):,.0f}",
        f"{len(before):,}",
        f"{len(twice)}",
        f"{sum(sizes[run['first'] :]) / run['seconds']:,.0f}",
        f"{run['memory'] / 1e6:,.0f}",
        f"{losses[0]:.2f} to {fmean(losses[-20:]):.2f}",
    ]
