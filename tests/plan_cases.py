"""Random plans for property tests, and plain ways to look at what they give."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.population import Population
from shardify._sampling.steps import Progress


def population_of(counts, classes=None, *, unlabelled=0, naming=None):
    """One run a class, end to end, and then the unlabelled. Classes default to "0", "1", ..."""
    sizes = np.array([*counts, unlabelled])
    classes = classes or [str(code) for code in range(len(counts))]
    codes = [*range(len(counts)), -1]
    return Population.from_runs(classes, codes, np.cumsum(sizes) - sizes, sizes, naming=naming)


def plan_of(counts, **arguments):
    return Plan(population_of(counts), SamplingOptions(**arguments))


def batches_of(plan, progress=0, rank=0, world_size=1):
    """A rank's batches for the rest of an epoch, which may be given by its number."""
    progress = progress if isinstance(progress, Progress) else Progress(progress)
    windows = plan.windows(progress, rank, world_size)
    return [batch for w in windows for batch in np.split(w.positions, w.offsets[1:-1])]


def steps_of(plan, progress, world_size):
    """The rest of an epoch as steps, each with a batch for every rank."""
    ranks = [batches_of(plan, progress, rank, world_size) for rank in range(world_size)]
    return list(zip(*ranks, strict=True))


def as_lists(steps):
    return [[batch.tolist() for batch in step] for step in steps]


def joined(steps):
    return np.concatenate([np.empty(0, np.int64), *(batch for step in steps for batch in step)])


@dataclass(frozen=True)
class Case:
    population: Population
    labels: np.ndarray
    """The class of each position, and -1 where the population has none."""
    weights: tuple[int, ...]
    sampling: SamplingOptions
    world_size: int

    @cached_property
    def plan(self):
        return Plan(self.population, self.sampling)

    @cached_property
    def counts(self):
        return self.tally(np.flatnonzero(self.labels >= 0))

    @cached_property
    def shares(self):
        return np.array([Fraction(weight, sum(self.weights)) for weight in self.weights])

    def tally(self, positions):
        return np.bincount(self.labels[positions], minlength=len(self.weights))

    def spread(self, times):
        """The most by which the times that two samples of a class were drawn differ."""
        return max(np.ptp(times[self.labels == code]) for code in range(len(self.weights)))

    def using(self, **arguments):
        return replace(self, sampling=replace(self.sampling, **arguments))

    def is_shareable(self):
        size, ranks = self.sampling.epoch_size, self.world_size
        return size >= ranks and (self.sampling.batch_size > 1 or size % ranks == 0)


def random_cases(seed, count):
    rng = np.random.default_rng(seed)
    return [_random_case(rng) for _ in range(count)]


def shareable_cases(seed, count):
    return [case for case in random_cases(seed, count) if case.is_shareable()]


def _random_case(rng):
    k = rng.choice([1, 2, 3, 5, 12, 30])
    counts = rng.choice([1, 1, 2, 3, 5, 9, 20, 60, 200], k)
    skewed, with_zeros = rng.choice([1, 1, 2, 5, 1000], k), [1, *rng.integers(0, 3, k - 1)]
    weights = tuple(map(int, [counts, [1] * k, skewed, with_zeros][rng.integers(4)]))
    sampling = SamplingOptions(
        batch_size=int(rng.choice([1, 2, 3, 4, 7, 16, 64])),
        ratios={str(code): weight for code, weight in enumerate(weights)},
        epoch_size=int(counts.sum() if rng.random() < 0.4 else rng.integers(1, 400)),
        shuffle_buffer=int(rng.choice([1, 8, 30, 100, 16384])),
        seed=int(rng.integers(2**31)),
    )
    world_size = int(rng.choice([1, 2, 3, 4, 8]))
    return Case(*_random_population(rng, counts), weights, sampling, world_size)


def _random_population(rng, counts):
    """Classes in up to five parts, with positions of no class between them."""
    parts = rng.choice([1, 2, 5])
    pieces = np.array([rng.multinomial(n, rng.dirichlet([1] * parts)) for n in counts])
    sizes = np.vstack([pieces, rng.integers(0, 5, parts)]).T.ravel()
    codes = np.tile([*range(len(counts)), -1], parts)
    labels, starts, kept = np.repeat(codes, sizes), np.cumsum(sizes) - sizes, codes >= 0
    classes = [str(code) for code in range(len(counts))]
    if rng.random() < 0.7:
        return Population.from_runs(classes, codes[kept], starts[kept], sizes[kept]), labels
    run_starts = starts if rng.random() < 0.5 else None
    population = Population.from_labels(classes, labels, chosen=labels >= 0, run_starts=run_starts)
    return population, labels
