#!/usr/bin/env python
"""Measure shardify beside its peers, and print one Markdown table.

Inputs, stores and the peers' environments are made on first use and kept. Figures are saved as
they come, and a partial run replaces only those that it measures again.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmark.child import RunFailed
from benchmark.results import Results
from benchmark.table import report
from benchmark.trials import SECTIONS, Trial, trials_of
from benchmark.workspace import PROJECT, SCREEN_SCRIPT, SHARED, Workspace, default_generator

REAL_CELLS = SHARED / "data" / "h5ad" / "scp1884.h5ad"
INPUTS = "synthetic", "real", "screen"
TUNED = "balanced", "cold", "natural", "tokens", "npz", "images"
LEAST_CELLS = 1_000


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    add("--inputs", nargs="+", choices=INPUTS, help="default: all that have a file or script")
    add("--cells", type=int, default=200_000, help="in each input; default: 200000")
    add("--repeats", type=int, default=3, help="runs of each timed loader; default: 3")
    add("--no-peers", action="store_true", help="compare with the peers' saved figures")
    add("--tune", action="store_true", help="first try each peer's settings, and keep the best")
    add("--reconvert", action="store_true", help="discard the shards made by earlier runs")
    add("--report", action="store_true", help="measure nothing, and show what is saved")
    add("--generator", type=Path, help="a script that takes OUT.h5ad CELLS [--gzip]")
    add("--real", type=Path, help="an h5ad file of real counts, to tile for the second input")
    add("--screen", type=Path, help="a script that takes OUT CELLS --h5ad, for the third input")
    add("--work", type=Path, default=PROJECT / ".bench", help="needs 45 GB; default: .bench")
    add("--chart", type=Path, help="an SVG or PNG file to draw the rates in")
    args = parser.parse_args()

    if args.cells < LEAST_CELLS or args.repeats < 1:
        parser.error(f"--cells must be {LEAST_CELLS} or more, and --repeats 1 or more")
    for path in filter(None, (args.generator, args.real, args.screen)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    args.generator = args.generator or default_generator()
    if args.real is None and REAL_CELLS.is_file():
        args.real = REAL_CELLS
    if args.real is None and "real" in (args.inputs or ()):
        parser.error("the real input needs --real FILE.h5ad")
    if args.screen is None and SCREEN_SCRIPT.is_file():
        args.screen = SCREEN_SCRIPT
    if args.screen is None and "screen" in (args.inputs or ()):
        parser.error("the screen input needs --screen SCRIPT.py")
    return args


def tune(trials: list[Trial], results: Results) -> None:
    """Run each candidate setting once, in the first trial that times it."""
    firsts = {trial.tuning: trial for trial in reversed(trials) if trial.section in TUNED}
    for trial in firsts.values():
        if len(trial.settings) > 1:
            rates = [trial.run(**settings)["rate"] for settings in trial.settings]
            for settings, rate in zip(trial.settings, rates, strict=True):
                print(f"Tuning {trial.tuning}: {settings}: {rate:,.0f}", file=sys.stderr)
            results.tuned[trial.tuning] = trial.settings[rates.index(max(rates))]
            results.save()


def measure(space: Workspace, trials: list[Trial], results: Results, repeats: int) -> int:
    """Go through the trials in rounds, so that a slow spell falls on all. Counts the failures."""
    failed = []
    for round_ in range(repeats):
        for trial in trials:
            if trial in failed or round_ >= trial.most_runs:
                continue
            name = f"{space.name} / {trial.row} / {trial.who}"
            settings = results.tuned.get(trial.tuning, trial.settings[0])
            start = time.perf_counter()
            try:
                figures = trial.run(**settings)
            except RunFailed as error:
                print(f"FAILED {name}: {error}", file=sys.stderr)
                results.forget(space.name, trial.row, trial.who)
                failed.append(trial)
                continue
            results.add(space.name, trial.row, trial.who, settings, figures)
            print(
                f"[{time.perf_counter() - start:3.0f} s] {name}: {_brief(figures)}", file=sys.stderr
            )
    return len(failed)


def _brief(figures: dict) -> str:
    return ", ".join(
        f"{key} {value:,.0f}" if value >= 100 else f"{key} {value:.3g}"
        for key, value in figures.items()
    )


def main() -> None:
    args = parse()
    root = args.work.resolve()
    results = Results(root / f"results-{args.cells}.json")
    origins = dict(zip(INPUTS, (args.generator, args.real, args.screen), strict=True))
    chosen = [name for name in args.inputs or INPUTS if origins[name] and not args.report]

    failures = 0
    for name in chosen:
        space = Workspace(root, origins[name].resolve(), args.cells, screen=name == "screen")
        trials = [
            trial
            for trial in trials_of(space)
            if trial.section in (args.only or SECTIONS) and not (trial.peer and args.no_peers)
        ]
        results.use_input(space.name, f"{space.describe()}, or as many as {space.many_classes:,}")
        if args.reconvert:
            space.forget_shards()
        if args.tune and name == chosen[0]:
            tune(trials, results)
        # Conversions have rounds of their own, so that the same loader does not always follow one.
        for converts in (True, False):
            some = [trial for trial in trials if (trial.section == "conversion") == converts]
            failures += measure(space, some, results, args.repeats)

    if not results.trials:
        raise RunFailed(f"There are no figures in {results.path}.")
    print(report(results))
    if args.chart:
        from benchmark.chart import draw

        draw(results, args.chart)
    if failures:
        raise RunFailed(f"{failures} trials failed, and are missing from the table: see above.")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as error:
        sys.exit(str(error))
