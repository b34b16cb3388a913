"""Which samples each rank gets at each step: arithmetic on counts, with no file opened."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardify._core.errors import InputError, listing, note
from shardify._sampling.arithmetic import edges_of
from shardify._sampling.mix import Mix, mix_of
from shardify._sampling.options import SamplingOptions
from shardify._sampling.order import Draws, ShuffledOrder, StoredOrder
from shardify._sampling.policies import Ratios, Schedule
from shardify._sampling.population import Population
from shardify._sampling.state import Progress
from shardify._sampling.steps import Steps, steps_of

if TYPE_CHECKING:
    import pandas as pd

MANY_REPEATS = 100


@dataclass(frozen=True, eq=False)
class Window:
    """A rank's consecutive batches that share a shuffle buffer."""

    positions: np.ndarray
    offsets: np.ndarray
    """Batch `i` is `positions[offsets[i]:offsets[i + 1]]`."""
    seeds: np.ndarray
    """One for each draw, for whatever is chosen at random about it."""


class Plan:
    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        if not len(population):
            raise InputError("There are no samples to draw from. Check the split and any filter.")
        self.population, self.sampling = population, sampling
        ratios = sampling.ratios
        self._schedule = ratios if isinstance(ratios, Schedule) else Schedule([ratios])
        self._start_caches(fixed_rounding=False)
        # Mixing every stage now finds a misspelt class before training starts, not days in.
        self._remarks: dict[str, str] = {}
        for epoch in reversed(self._schedule.known_starts()):
            self._remarks |= self._review(self._mix(epoch))

    def with_fixed_rounding(self) -> Self:
        """This plan as a state without a "rounding" entry knows it. See `fixed_rounding.py`."""
        plan = copy.copy(self)
        plan._start_caches(fixed_rounding=True)
        return plan

    def steps(self, epoch: int, world_size: int) -> int:
        return self.remaining(Progress(epoch), world_size)

    def remaining(self, progress: Progress, world_size: int) -> int:
        return self._steps(progress, world_size).remaining

    def lost(self, progress: Progress, world_size: int) -> int:
        """How many samples the epoch ends without, because the world size changed during it."""
        return self._steps(progress, world_size).lost

    def check(self, progress: Progress) -> None:
        """Refuse progress that no run of this plan could have made."""
        if progress.stints:
            self._steps(progress, progress.stints[-1][0])

    def windows(self, progress: Progress, rank: int, world_size: int) -> Iterator[Window]:
        """This rank's batches for the rest of the epoch."""
        steps, size = self._steps(progress, world_size), self.sampling.batch_size
        if not steps.remaining:
            return
        order = self._order(progress.epoch, _first_world_size(progress, world_size))

        def batches(first: int, stop: int) -> Iterator[Draws]:
            for span in steps.ranges(first, stop):
                yield from order.batches(*span)

        for rows, seeds in batches(rank * steps.full + steps.taken, (rank + 1) * steps.full):
            yield Window(order.positions(rows), np.arange(0, len(rows) + 1, size), seeds)
        if not steps.closing:
            return
        pool = Draws.join([*batches(steps.pooled_from, steps.batches), order.rest()])
        for hands, taken in steps.deals:
            pool = Draws.join(order.share(pool, hands, range(taken, hands)))
        hands, done = steps.closing * world_size, max(steps.taken - steps.full, 0)
        dealt = order.share(pool, hands, range(done * world_size + rank, hands, world_size))
        width = max(self.sampling.window, 2)
        for first in range(0, len(dealt), width):
            window = dealt[first : first + width]
            rows, seeds = Draws.join(window)
            offsets = edges_of(np.array([len(batch.rows) for batch in window]))
            yield Window(order.positions(rows), offsets, seeds)

    def identity(self, epoch: int = 0) -> dict[str, Any]:
        """What a state saved in that epoch must match. A cause comes before what it changes."""
        names = ["shuffle", "batch_size", "seed", "drop_last"]
        if self.sampling.shuffle:
            names += ["classes_per_batch", "epoch_size", "epoch_fraction", "shuffle_buffer"]
        arguments = {name: getattr(self.sampling, name) for name in names}
        return {**arguments, "samples": self.population.digest, "ratios": self._mix(epoch).digest}

    def history(self, progress: Progress) -> str:
        """A digest of where earlier epochs left each class, which decides this epoch's samples."""
        before = self._draws_before(progress.epoch, _first_world_size(progress, 1))
        places = (before % self.population.sizes).astype("<i8")
        return hashlib.sha256(places.tobytes()).hexdigest()[:16]

    def rounding_error(self, epoch: int) -> float:
        """The largest relative error that fixed rounding gives a share, from that epoch on."""
        fixed, error = self.with_fixed_rounding(), 0.0
        for first in (epoch, *(e for e in self._schedule.known_starts() if e > epoch)):
            shares = self._mix(first).shares
            errors = abs(fixed._mix(first).shares - shares)[shares > 0] / shares[shares > 0]
            error = max(error, errors.max())
        return error

    def summary(self, epoch: int = 0) -> "pd.DataFrame":
        """Each class's size, share, draws in that epoch over all ranks, and draws a sample."""
        import pandas as pd

        population, mix = self.population, self._mix(epoch)
        names = list(population.classes)
        if not population.labelled.all():
            names.append("(unlabelled)")
        draws = mix.totals(epoch, epoch + 1, 1)
        columns = {
            "size": population.sizes,
            "share": mix.shares,
            "draws": draws,
            "repeats": draws / population.sizes,
        }
        frame = pd.DataFrame(columns, index=population.codes % len(names))
        frame = frame.reindex(range(len(names)), fill_value=0)
        return frame.set_axis(pd.Index(names, name="class", tupleize_cols=False))

    def class_weights(self, epoch: int = 0) -> np.ndarray:
        """Weights by class code that make a loss count every drawn class equally.

        They undo the imbalance that the ratios leave, and average 1 over the labelled samples
        drawn. A class that is never drawn gets 0.
        """
        population, shares = self.population, self._mix(epoch).shares
        drawn = population.labelled & (shares > 0)
        weights = np.zeros(len(population.classes), np.float32)
        weights[population.codes[drawn]] = shares[drawn].sum() / (shares[drawn] * drawn.sum())
        return weights

    def warnings(self) -> dict[str, str]:
        """Return the messages to warn the user with once, by topic."""
        return dict(self._remarks)

    def remarks(self) -> list[str]:  # ALIAS
        return list(self.warnings().values())

    def shares(self, epoch: int) -> np.ndarray:
        """Return each class's share of the draws in that epoch."""
        return self._mix(epoch).shares

    @property
    def window(self) -> int:
        """The most batches in a window."""
        return self.sampling.window

    @property
    def leaves_out_unlabelled(self) -> bool:
        """Whether there are unlabelled samples that the ratios of some epoch never draw."""
        unlabelled = ~self.population.labelled
        mixes = map(self._mix, self._schedule.known_starts())
        return unlabelled.any() and not all(mix.weights[unlabelled].any() for mix in mixes)

    def _start_caches(self, fixed_rounding: bool) -> None:
        self._fixed_rounding = fixed_rounding
        self._last_mix: tuple[Ratios, Mix] | None = None
        # (world size, epoch, each class's draws before it), to carry on from.
        self._history = (0, 0, np.zeros(len(self.population.codes), np.int64))

    def _mix(self, epoch: int) -> Mix:
        ratios, last = self._schedule.at(epoch), self._last_mix
        if last is None or (last[0] is not ratios and last[0] != ratios):
            mix = mix_of(ratios, self.population, self.sampling, self._fixed_rounding)
            last = self._last_mix = ratios, mix
        return last[1]

    def _steps(self, progress: Progress, world_size: int) -> Steps:
        size = self._mix(progress.epoch).size(_first_world_size(progress, world_size))
        return steps_of(size, self.sampling, progress.stints, world_size)

    def _order(self, epoch: int, world_size: int) -> ShuffledOrder | StoredOrder:
        if not self.sampling.shuffle:
            return StoredOrder(self.population, self.sampling)
        before = self._draws_before(epoch, world_size)
        draws = self._mix(epoch).draws(epoch, world_size)
        return ShuffledOrder(self.population, self.sampling, epoch, draws, before)

    def _draws_before(self, epoch: int, world_size: int) -> np.ndarray:
        ranks, known, before = self._history
        if ranks != world_size or known > epoch:
            known, before = 0, np.zeros_like(before)
        for first, stop in self._schedule.spans(known, epoch):
            before = before + self._mix(first).totals(first, stop, world_size)
        self._history = world_size, epoch, before
        return before

    def _review(self, mix: Mix) -> dict[str, str]:
        population, remarks = self.population, {}
        labelled = population.labelled
        unlabelled = int(population.sizes[~labelled].sum())
        if mix.weights[~labelled].any():
            remarks["unlabelled"] = (
                f"{unlabelled:,} of {len(population):,} samples have no label, and come with the "
                "label -1. Give the loss ignore_index=-1, or use ratios that leave them out."
            )
        elif unlabelled:
            note(f"These ratios leave out the {unlabelled:,} samples that have no label.")
        if mix.held_back:
            note(
                f"{mix.held_back:,} classes are in every batch, and so below their ratios: with "
                "classes_per_batch, a class has at most one place in a batch."
            )
        if mix.shortened_by and self.sampling.classes_per_batch:
            remarks["shortened"] = (
                f"MaxRepeats cuts an epoch from {mix.asked + mix.shortened_by:,} samples to "
                f"{mix.asked:,}, because the small classes run out and every batch needs "
                f"{self.sampling.classes_per_batch} classes. For a longer epoch, allow more "
                "repeats or lower classes_per_batch."
            )
        elif mix.shortened_by:
            note(f"MaxRepeats allows an epoch of only {mix.asked:,} samples.")
        repeats = np.where(labelled, mix.asked * mix.shares / population.sizes, 0)
        many = np.flatnonzero(repeats > MANY_REPEATS * (1 + 1e-9))
        if len(many):
            codes = population.codes[many[np.argsort(-repeats[many], kind="stable")]]
            remarks["repeats"] = (
                f"Samples of {listing((population.classes[c] for c in codes.tolist()), 3)} will "
                f"repeat more than {MANY_REPEATS} times an epoch (up to {repeats.max():,.0f}), so "
                "a model may learn them by heart. MaxRepeats(n) or Temperature(0.5) is gentler."
            )
        return remarks


def _first_world_size(progress: Progress, world_size: int) -> int:
    return progress.stints[0][0] if progress.stints else world_size
