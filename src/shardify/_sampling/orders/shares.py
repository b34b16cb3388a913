"""Exact shares of several shard sets in every batch, with the ratios applied inside each set.

The population has a class for each class of each set, and each set is a stratum (see strata.py).
A class's weight is its set's share times its own share of that set.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardify._core.errors import InputError
from shardify._core.units import counted
from shardify._sampling.arithmetic import MAX_TOTAL, round_shares, whole_weights
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation, checked_size, size_by_rule
from shardify._sampling.orders.repeats import RepeatLimit
from shardify._sampling.policies import MaxRepeats, MaxSamples, Ratios
from shardify._sampling.population import Population, SetShares
from shardify._sampling.set_population import SetPopulation
from shardify._sampling.weights import weigh

NamedShares = Sequence[tuple[str, float]]
"""Each shard set's folder or URL, and its share."""


def set_shares(shares: NamedShares, of_class: np.ndarray) -> SetShares:
    """Return the shares for a population, given the set of each of its classes."""
    for number, (name, share) in enumerate(shares):
        if share and number not in of_class:
            raise InputError(
                f"{name} has a share of every batch, but no samples here (in this split, after any "
                "filter). Give it the share 0, or mix the sets as a list."
            )
    names, weights = zip(*shares, strict=True)
    return SetShares(names, whole_weights(np.array(weights, float)), of_class)


def by_shard_set(population: Population, run_sets: np.ndarray, shares: NamedShares) -> Population:
    """Divide each class among the shard sets, given the set that holds each run."""
    run_codes = np.repeat(population.codes, np.diff(population.first_runs))
    order = np.argsort(run_sets, kind="stable")
    run_sets, run_codes = run_sets[order], run_codes[order]
    firsts = np.flatnonzero(np.diff(run_sets, prepend=-1) | np.diff(run_codes, prepend=0))
    return replace(
        population,
        codes=run_codes[firsts],
        first_runs=np.append(firsts, len(order)),
        run_starts=population.run_starts[order],
        run_counts=population.run_counts[order],
        sets=set_shares(shares, run_sets[firsts]),
        strata=(run_sets[firsts],),
    )


def allocate_shares(
    population: Population, ratios: Ratios, sampling: SamplingOptions
) -> Allocation:
    """Step 1: return the epoch's size, and the weight of each class of each set."""
    assert population.sets
    shares, sizes = population.sets.weights, population.sizes
    unlimited = ratios.ratios if isinstance(ratios, MaxRepeats) else ratios
    weigh(unlimited, population)  # This checks the names, each of which any set may have.
    classes = {
        number: population.sets.classes_of(number) for number in np.flatnonzero(shares).tolist()
    }
    real = {number: _weigh_set(unlimited, population, number) for number in classes}
    inner = {number: whole_weights(weights) for number, weights in real.items()}

    def joined(inner: dict[int, np.ndarray]) -> np.ndarray:
        """Return weights whose sums are exactly in the proportions of the sets' shares."""
        most = MAX_TOTAL // int(shares.sum())
        unit = min(math.lcm(*(int(weights.sum()) for weights in inner.values())), most)
        weights = np.zeros(len(sizes), np.int64)
        for number, own in inner.items():
            total = int(shares[number]) * unit
            weights[classes[number]] = round_shares(total, own, np.zeros(1, np.int64))
        return weights

    def largest_epoch(draws: dict[int, int]) -> int:
        """Return the size of the largest epoch in which no set has more than these draws."""
        return min(count * int(shares.sum()) // int(shares[n]) for n, count in draws.items())

    weights = joined(inner)
    if isinstance(sampling.epoch_size, str):
        size = size_by_rule(sizes, weights, sampling)
    else:
        default = len(population)
        if isinstance(unlimited, MaxSamples):
            default = largest_epoch({number: round(own.sum()) for number, own in real.items()})
        size = sampling.epoch_size or max(round(default * (sampling.epoch_fraction or 1)), 1)
    if not isinstance(ratios, MaxRepeats) or sampling.epoch_size == "undersample":
        return Allocation(sampling, weights, checked_size(size, sampling))

    # What a class cannot take goes to the other classes of its set, and never to another set.
    limits = {
        number: RepeatLimit(ratios.repeats, sizes[classes[number]], own, sampling, 1, 1)
        for number, own in inner.items()
    }
    most = largest_epoch({number: limit.largest_epoch for number, limit in limits.items()})
    oversamples = sampling.epoch_size == "oversample"
    if oversamples:
        needs = (
            (limit.epoch_size(size_by_rule(limit.sizes, limit.weights, sampling)), int(shares[n]))
            for n, limit in limits.items()
        )
        size = max(-(-draws * int(shares.sum()) // share) for draws, share in needs)
    if size > most and (sampling.epoch_size or sampling.epoch_fraction):
        raise InputError(
            f"With MaxRepeats({ratios.repeats}) and these shares, an epoch holds at most "
            f"{counted(most, sampling.unit)}, not {size:,}. Allow more repeats, ask for a smaller "
            "epoch, or give the small shard set a smaller share."
        )

    def capped(size: int) -> np.ndarray:
        draws = {n: -(-size * int(shares[n]) // int(shares.sum())) for n in limits}
        return joined({n: limit.weights_for(draws[n]) for n, limit in limits.items()})

    asked = checked_size(min(size, most), sampling)
    weights, remainder = capped(asked), asked % sampling.batch_size
    full = asked - remainder
    whole = RepeatLimit(ratios.repeats, sizes, weights, sampling, 1, 1)
    # The full batches and the remainder are rounded apart, which could pass a class's limit. An
    # epoch of whole batches is rounded only once.
    if full and remainder and not whole.survives_two_roundings(weights, full, remainder):
        can_grow = oversamples and full + sampling.batch_size <= most
        asked = full + sampling.batch_size * can_grow
        weights = capped(asked)
    return Allocation(sampling, weights, asked, shortened_by=max(size - asked, 0))


def _weigh_set(ratios: Ratios, population: Population, number: int) -> np.ndarray:
    """Return a weight for each class of one set. A set without any label is drawn as it is."""
    assert population.sets
    own = population.sets.classes_of(number)
    first_runs = population.first_runs[own.start : own.stop + 1]
    part = replace(population, codes=population.codes[own], first_runs=first_runs, sets=None)
    if not (part.rated() if isinstance(part, SetPopulation) else part).labelled.any():
        return part.sizes.astype(float)
    try:
        return weigh(ratios, part, allow_absent=True)
    except InputError as error:
        raise InputError(
            f"The ratios apply inside each shard set, and fail in {population.sets.names[number]}. "
            f"{error}"
        ) from None
