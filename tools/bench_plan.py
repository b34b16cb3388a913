#!/usr/bin/env python
"""Measure the plan alone, with no shards: its time and memory, or how well it mixes samples.

The figures in docs/sampling.md come from this script, run with no option and with --mixing.
"""

import argparse
import resource
import sys
import time
from itertools import islice

import numpy as np

from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress


def zipf_population(samples: int, classes: int) -> Population:
    """Return classes of one run each, whose sizes fall off as 1, 1/2, 1/3 and so on."""
    shares = 1 / np.arange(1, classes + 1)
    counts = 1 + (shares / shares.sum() * (samples - classes)).astype(np.int64)
    counts[0] += samples - counts.sum()
    names = [f"class {code}" for code in range(classes)]
    return Population.from_runs(names, np.arange(classes), np.cumsum(counts) - counts, counts)


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def seconds_to_window(samples: int, classes: int, ranks: int, epoch: int, *, last: bool) -> float:
    """Time building a plan and getting the last rank's window at the first or last step."""
    began = time.process_time()
    plan = Plan(zipf_population(samples, classes), SamplingOptions(ratios="balanced"))
    progress = Progress(epoch).advance(ranks, plan.steps(epoch, ranks) - 1 if last else 0)
    next(plan.windows(progress, ranks - 1, ranks))
    return time.process_time() - began


def steady_state(samples: int, classes: int, ratios: str) -> tuple[float, float]:
    """Return the microseconds for each sample, and the mean length of a window's reads."""
    windows = Plan(zipf_population(samples, classes), SamplingOptions(ratios=ratios)).windows(
        Progress(), 0, 1
    )
    distinct = np.unique(next(windows).positions)
    began = time.process_time()
    drawn = sum(len(window.positions) for window in islice(windows, 100))
    seconds = time.process_time() - began
    return seconds / max(drawn, 1) * 1e6, len(distinct) / (1 + (np.diff(distinct) > 1).sum())


def neighbours_meeting(shuffle_buffer: int, distance: int, epochs: int = 10) -> float:
    """Return how many times as often as by chance two samples of a class share a batch.

    The two are stored `distance` apart. Chance is a uniform shuffle of the whole epoch.
    """
    population, batch_size = zipf_population(200_000, 160), 256
    plan = Plan(population, SamplingOptions(batch_size, shuffle_buffer=shuffle_buffer))
    labels = np.repeat(population.codes, population.sizes)
    same_class = labels[distance:] == labels[:-distance]
    batch_of, together = np.empty(len(population), np.int64), 0.0
    for epoch in range(epochs):
        windows = plan.windows(Progress(epoch), 0, 1)
        batches = (batch for w in windows for batch in np.split(w.positions, w.offsets[1:-1]))
        for number, batch in enumerate(batches):
            batch_of[batch] = number
        together += (batch_of[distance:] == batch_of[:-distance])[same_class].mean()
    return together / epochs / ((batch_size - 1) / (len(population) - 1))


def print_mixing() -> None:
    distances = (1, 10, 100, 1000)
    print("200,000 samples, 160 classes, natural ratios, batches of 256")
    print("How many times as often as by chance two samples of a class share a batch, by distance")
    print(f"  {'shuffle_buffer':>14}" + "".join(f"{distance:8,}" for distance in distances))
    for buffer in (1024, 4096, 16_384, 65_536):
        ratios = (neighbours_meeting(buffer, distance) for distance in distances)
        print(f"  {buffer:14,}" + "".join(f"{ratio:8.1f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--classes", type=int, default=50_000)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--mixing", action="store_true", help="measure mixing, at a fixed size")
    args = parser.parse_args()
    if args.mixing:
        print_mixing()
        return

    print(f"{args.samples:,} samples, {args.classes:,} classes, {args.ranks} ranks; CPU time")
    loading = seconds_to_window(1000, 10, 1, 0, last=False)
    print(f"  {'load or compile the kernels':<32}{loading:6.2f} s")
    for name, epoch, last in [
        ("first window", 0, False),
        ("resume at the last step", 0, True),
        ("the same, in epoch 1,000", 1000, True),
    ]:
        seconds = seconds_to_window(args.samples, args.classes, args.ranks, epoch, last=last)
        print(f"  {name:<32}{seconds:6.2f} s")
    print(f"  {'peak memory of the process':<32}{peak_megabytes():6.0f} MB")
    for classes in (160, args.classes):
        for ratios in ("natural", "balanced"):
            cost, run = steady_state(args.samples, classes, ratios)
            name = f"{classes:,} classes, {ratios}"
            print(f"  {name:<32}{cost:6.3f} µs a sample, in runs of {run:.1f}")


if __name__ == "__main__":
    main()
