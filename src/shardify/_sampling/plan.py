"""The plan: which positions each rank gets at each step.

It asks an `Order` for the batches of an epoch, and steps.py for this rank's part of them. Nothing
here opens a file, and ranks agree without communicating. docs/plan.md explains the algorithm.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardify._core.errors import InputError, listing, note
from shardify._core.units import by_number, counted
from shardify._sampling.arithmetic import edges_of
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation
from shardify._sampling.orders.base import Draws, Order, Window
from shardify._sampling.orders.distinct_classes import DistinctClassesOrder
from shardify._sampling.orders.sets import SetsOrder
from shardify._sampling.orders.shuffled import ShuffledOrder
from shardify._sampling.orders.stored import StoredOrder
from shardify._sampling.population import Population
from shardify._sampling.set_population import SetPopulation
from shardify._sampling.steps import Progress, Steps, steps_of

if TYPE_CHECKING:
    import pandas as pd

MANY_REPEATS = 100
"""The user is warned of a class whose samples are drawn more often than this in an epoch."""


def choose_order(population: Population, sampling: SamplingOptions) -> Order:
    """Return the order that the options ask for. No other code tells the orders apart."""
    if not isinstance(population, SetPopulation):
        return _order_of_draws(population, sampling)
    # These two options count samples, and the inner order counts sets.
    buffer = max(sampling.shuffle_buffer // population.samples_per_draw, 1)
    block = sampling.block_size and -(-sampling.block_size // population.set_size)
    inner = _order_of_draws(population, replace(sampling, shuffle_buffer=buffer, block_size=block))
    return SetsOrder(population, sampling, inner)


def _order_of_draws(population: Population, sampling: SamplingOptions) -> Order:
    if not sampling.shuffle:
        return StoredOrder(population, sampling)
    if sampling.classes_per_batch and population.sets:
        raise InputError(
            "classes_per_batch fills a batch equally from a few classes, so it cannot give each "
            "shard set a share of it. Mix the sets as a list, or leave classes_per_batch out."
        )
    if sampling.classes_per_batch:
        return DistinctClassesOrder(population, sampling)
    return ShuffledOrder(population, sampling)


class Plan:
    """Gives any rank's batches from any step of any epoch. A `Cursor` keeps the progress.

    Attributes:
        leaves_out_unlabelled: Whether there are unlabelled samples that some epoch never draws.
        obs_columns: The obs columns that chose or grouped the population.
    """

    obs_columns: tuple[str, ...] = ()

    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        if not len(population):
            raise InputError("There are no samples to draw from. Check the split and any filter.")
        self.population, self.sampling = population, sampling
        self.leaves_out_unlabelled = False
        self._order = choose_order(population, sampling)
        # Reviewing every stage of a schedule now finds a misspelt class before training starts.
        self._warnings: dict[str, str] = {}
        for epoch in reversed(self._order.stage_starts):
            self._warnings |= self._review(self._order.allocation(epoch))

    @property
    def window(self) -> int:
        """The most batches in a window."""
        return self._order.window

    def steps(self, epoch: int, world_size: int) -> int:
        """Return the number of steps in a whole epoch."""
        return self.remaining(Progress(epoch), world_size)

    def remaining(self, progress: Progress, world_size: int) -> int:
        """Return the number of steps that are left in the epoch."""
        return self._steps(progress, world_size).remaining

    def lost(self, progress: Progress, world_size: int) -> int:
        """Return how many draws the epoch ends without, because its world size has changed."""
        return self._steps(progress, world_size).lost

    def check(self, progress: Progress) -> None:
        """Refuse progress that no run of this plan could have made."""
        if progress.segments:
            self._steps(progress, progress.segments[-1][0])

    def windows(self, progress: Progress, rank: int, world_size: int) -> Iterator[Window]:
        """Yield this rank's batches for the rest of the epoch: steps 6 and 7 of docs/plan.md."""
        steps = self._steps(progress, world_size)
        if not steps.remaining:
            return
        epoch = self._order.epoch(progress.epoch, progress.first_world_size(world_size))

        def batches(first: int, stop: int) -> Iterator[Draws]:
            for bounds in steps.ranges(first, stop):
                yield from epoch.batches(*bounds)

        # Step 6. Each rank takes one consecutive range of the full batches.
        for draws in batches(rank * steps.full + steps.taken, (rank + 1) * steps.full):
            offsets = np.arange(0, len(draws.entries) + 1, self.sampling.batch_size)
            yield epoch.window(draws, offsets)
        if not steps.closing:
            return

        # Step 7. Pool the other batches with the remainder, and leave out what was delivered of
        # that pool before the world size changed. Split the rest into the closing steps' batches.
        pool = Draws.join([*batches(steps.pooled_from, steps.batches), epoch.remainder()])
        for count, delivered in steps.earlier_splits:
            pool = Draws.join(epoch.split(pool, count, range(delivered, count)))
        count, taken = steps.closing * world_size, max(steps.taken - steps.full, 0)
        own = epoch.split(pool, count, range(taken * world_size + rank, count, world_size))
        width = max(self.window, 2)
        for first in range(0, len(own), width):
            together = own[first : first + width]
            offsets = edges_of(np.array([len(batch.entries) for batch in together]))
            yield epoch.window(Draws.join(together), offsets)

    def batch_numbers(self, epoch: int, rank: int, world_size: int) -> list[int]:
        """Return where each batch that `windows` gives a rank comes among those of all ranks."""
        steps = self._steps(Progress(epoch), world_size)
        full, closing = steps.full * world_size, steps.closing * world_size
        own = range(rank * steps.full, (rank + 1) * steps.full)
        return [*own, *range(full + rank, full + closing, world_size)]

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        """Return what a state saved in that epoch must match.

        A mismatch is reported by its first key, so an option comes before the digests it changes.
        """
        ratios = self._order.allocation(epoch).digest
        sets = self.population.sets
        shares = {"shares": (sets.weights / sets.weights.sum()).tolist()} if sets else {}
        samples = self.population.digest
        return {**self._order.identity(), **shares, "samples": samples, "ratios": ratios}

    def history(self, progress: Progress) -> str:
        """Return a digest of where the earlier epochs left each class's stream."""
        return self._order.history(progress.epoch, progress.first_world_size(1))

    def with_fixed_rounding(self) -> Self:
        """Return this plan as it is for a state that has no "rounding" entry."""
        plan = copy.copy(self)
        plan._order = choose_order(self.population, replace(self.sampling, fixed_rounding=True))
        return plan

    def rounding_error(self, epoch: int) -> float:
        """Return the largest relative error that fixed rounding gives a share, from that epoch."""
        fixed, error = self.with_fixed_rounding(), 0.0
        for first in (epoch, *(start for start in self._order.stage_starts if start > epoch)):
            shares = self.shares(first)
            errors = abs(fixed.shares(first) - shares)[shares > 0] / shares[shares > 0]
            error = max(error, errors.max())
        return error

    def shares(self, epoch: int) -> np.ndarray:
        """Return each class's share of the draws in that epoch."""
        return self._order.allocation(epoch).shares

    def summary(self, epoch: int = 0) -> "pd.DataFrame":
        """Return each class's size, share, draws in that epoch, and draws for each sample.

        Where shard sets have shares, there is a row for each class that each set has.
        """
        import pandas as pd

        population, names = self.population, list(self.population.classes)
        if not population.labelled.all():
            names.append("(unlabelled)")
        draws = self._order.allocation(epoch).totals(epoch, epoch + 1, 1)
        columns = {
            "size": population.sizes,
            "share": self.shares(epoch),
            "draws": draws,
            "repeats": draws / population.sizes,
        }
        if population.sets:
            classes = pd.Index([names[code] for code in population.codes], tupleize_cols=False)
            levels = [population.sets.of_class, classes]
            index = pd.MultiIndex.from_arrays(levels, names=["shard_set", "class"])
            return pd.DataFrame(columns, index=index)
        frame = pd.DataFrame(columns, index=population.codes % len(names))  # Code -1 comes last.
        frame = frame.reindex(range(len(names)), fill_value=0)
        return frame.set_axis(pd.Index(names, name="class", tupleize_cols=False))

    def class_weights(self, epoch: int = 0) -> np.ndarray:
        """Return weights, by class code, that make a loss count every drawn class equally.

        They undo the imbalance that the ratios leave, and average 1 over the labelled samples
        drawn. A class that is never drawn gets 0.
        """
        shares = self._class_shares(epoch)
        weights, drawn = np.zeros(len(shares), np.float32), shares > 0
        weights[drawn] = shares.sum() / (shares[drawn] * drawn.sum())
        return weights

    def _class_shares(self, epoch: int) -> np.ndarray:
        """Return the share of the draws that has each class as a batch's `label`."""
        population = self.population
        shares = np.bincount(population.codes + 1, self.shares(epoch), len(population.classes) + 1)
        return shares[1:]

    def warnings(self) -> dict[str, str]:
        """Return the messages to warn the user with once, by topic."""
        return dict(self._warnings)

    def _steps(self, progress: Progress, world_size: int) -> Steps:
        allocation = self._order.allocation(progress.epoch)
        size = allocation.size(progress.first_world_size(world_size))
        return steps_of(size, allocation.sampling, progress, world_size)

    def _note_left_out(self, unlabelled: int) -> None:
        have = by_number(unlabelled, "has", "have")
        note(f"These ratios leave out the {counted(unlabelled, 'sample')} that {have} no label.")

    def _review(self, allocation: Allocation) -> dict[str, str]:
        """Log the notes about one allocation, and return its warnings, by topic."""
        population, labelled, warnings = self.population, self.population.labelled, {}
        unlabelled = int(population.sizes[~labelled].sum())
        have = by_number(unlabelled, "has", "have")
        if allocation.weights[~labelled].any():
            warnings["unlabelled"] = (
                f"{unlabelled:,} of {counted(len(population), 'sample')} {have} no label, and will "
                "come with the label -1. Give the loss ignore_index=-1, or use ratios that leave "
                "out unlabelled samples."
            )
        elif unlabelled:
            self.leaves_out_unlabelled = True
            self._note_left_out(unlabelled)
        warnings |= self._order.review(allocation)
        repeats = np.where(labelled, allocation.asked * allocation.shares / population.sizes, 0)
        many = np.flatnonzero(repeats > MANY_REPEATS * (1 + 1e-9))
        if len(many):
            codes = population.codes[many[np.argsort(-repeats[many], kind="stable")]]
            names = dict.fromkeys(population.classes[code] for code in codes.tolist())
            warnings["repeats"] = (
                f"Samples of {listing(names, 3)} will "
                f"repeat more than {MANY_REPEATS} times an epoch (up to {repeats.max():,.0f}), so "
                "a model may memorise them. MaxRepeats(n) or Temperature(0.5) repeats less."
            )
        return warnings
