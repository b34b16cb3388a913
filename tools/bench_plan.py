#!/usr/bin/env python
"""Time the plan alone: how soon a rank has its rows at the largest scale, and its cost a sample."""

import argparse
import resource
import sys
import time
from itertools import islice

import numpy as np

from shardify._sampling.plan import Plan, Sampling
from shardify._sampling.population import Population
from shardify._sampling.state import Progress


def skewed(samples: int, classes: int) -> Population:
    """Classes whose sizes fall off as 1 / rank."""
    shares = 1 / np.arange(1, classes + 1)
    counts = 1 + (shares / shares.sum() * (samples - classes)).astype(np.int64)
    counts[0] += samples - counts.sum()
    names = [f"class {code}" for code in range(classes)]
    return Population.from_runs(names, np.arange(classes), np.cumsum(counts) - counts, counts)


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def seconds_to_rows(samples: int, classes: int, ranks: int, epoch: int, *, last: bool) -> float:
    """From nothing to the last rank's rows of an epoch's first or last step."""
    began = time.process_time()
    plan = Plan(skewed(samples, classes), Sampling(ratios="balanced"))
    progress = Progress(epoch).advance(ranks, plan.steps(epoch, ranks) - 1 if last else 0)
    next(plan.windows(progress, ranks - 1, ranks))
    return time.process_time() - began


def steady_state(samples: int, classes: int, ratios: str) -> tuple[float, float]:
    """Microseconds a sample, and the mean length of a window's runs of adjacent positions."""
    windows = Plan(skewed(samples, classes), Sampling(ratios=ratios)).windows(Progress(), 0, 1)
    distinct = np.unique(next(windows).positions)
    began = time.process_time()
    drawn = sum(len(window.positions) for window in islice(windows, 100))
    seconds = time.process_time() - began
    return seconds / max(drawn, 1) * 1e6, len(distinct) / (1 + (np.diff(distinct) > 1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--classes", type=int, default=50_000)
    parser.add_argument("--ranks", type=int, default=512)
    args = parser.parse_args()

    print(f"{args.samples:,} samples, {args.classes:,} classes, {args.ranks} ranks; CPU time")
    loading = seconds_to_rows(1000, 10, 1, 0, last=False)
    print(f"  {'load or compile the kernels':<32}{loading:6.2f} s")
    for name, epoch, last in [
        ("first rows", 0, False),
        ("resume at the last step", 0, True),
        ("the same, in epoch 1,000", 1000, True),
    ]:
        seconds = seconds_to_rows(args.samples, args.classes, args.ranks, epoch, last=last)
        print(f"  {name:<32}{seconds:6.2f} s")
    print(f"  {'peak memory of the process':<32}{peak_megabytes():6.0f} MB")
    for classes in (160, args.classes):
        for ratios in ("natural", "balanced"):
            cost, run = steady_state(args.samples, classes, ratios)
            name = f"{classes:,} classes, {ratios}"
            print(f"  {name:<32}{cost:6.3f} µs a sample, in runs of {run:.1f}")


if __name__ == "__main__":
    main()
