"""How an epoch's batches are divided among the ranks, also after the world size has changed.

An epoch has *full steps*, in which every rank gets a full batch, and then up to two *closing
steps*, which share the draws that are left. This file only counts: plan.py fetches the draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardify._core.errors import InputError
from shardify._core.units import counted
from shardify._sampling.options import SamplingOptions


class Unshareable(InputError):
    """The epoch cannot give all ranks equally many steps, without padding or an empty batch."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come in an epoch.

    A *segment* is a part of the epoch that ran on one world size: `(world size, steps taken)`.
    """

    epoch: int = 0
    segments: tuple[tuple[int, int], ...] = ()

    def advance(self, world_size: int, steps: int = 1) -> "Progress":
        if not steps:
            return self
        segments = self.segments
        if segments and segments[-1][0] == world_size:
            segments, steps = segments[:-1], segments[-1][1] + steps
        return Progress(self.epoch, (*segments, (world_size, steps)))

    def first_world_size(self, default: int) -> int:
        """Return the world size on which the epoch began, which decides how its size is rounded."""
        return self.segments[0][0] if self.segments else default


@dataclass(frozen=True)
class Steps:
    """The steps of an epoch's current segment.

    The full batches that earlier segments left are numbered from 0. Rank `r` takes `full` of them,
    from number `r * full`. The others are pooled with the remainder, and split into the batches of
    the closing steps. If the world size changes between closing steps, what is left of the pool is
    split again.

    Attributes:
        batches: How many full batches the earlier segments left.
        full: The number of full steps.
        closing: The number of closing steps.
        taken: How many of all these steps have been taken.
        lost: How many draws cannot be divided among this many ranks.
        pooled_from: The number of the first batch that goes into the pool.
        earlier_segments: Each one's world size, number of full steps, and steps taken.
        earlier_splits: For each earlier split of the pool, the batches made and those delivered.
    """

    batches: int = 0
    full: int = 0
    closing: int = 0
    taken: int = 0
    lost: int = 0
    pooled_from: int = 0
    earlier_segments: tuple[tuple[int, int, int], ...] = ()
    earlier_splits: tuple[tuple[int, int], ...] = ()

    @property
    def remaining(self) -> int:
        return self.full + self.closing - self.taken

    def ranges(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Translate a range of this segment's batch numbers into ranges of the epoch's own."""
        while first < stop:
            batch, count = first, stop - first
            # An earlier segment left the end of each rank's range, and then its pooled batches.
            for world_size, full, taken in reversed(self.earlier_segments):
                left = full - taken
                if batch < world_size * left:
                    rank, step = divmod(batch, left)
                    batch, count = rank * full + taken + step, min(count, left - step)
                else:
                    batch += world_size * taken
            yield batch, batch + count
            first += count


def steps_of(size: int, sampling: SamplingOptions, progress: Progress, world_size: int) -> Steps:
    """Return the steps on `world_size` ranks, in an epoch of `size` draws that has come so far."""
    segments = progress.segments
    if not segments or segments[-1][0] != world_size:
        segments = (*segments, (world_size, 0))
    ranks, taken = segments[0]
    steps = _divide(size, sampling, ranks)
    if steps.lost or not steps.remaining:
        raise _unshareable(size, sampling, ranks)
    # Replay each change of world size. `size` becomes the number of draws that are left.
    for number, (next_ranks, next_taken) in enumerate(segments[1:], 1):
        if taken >= steps.full + steps.closing:  # The epoch was over.
            if taken > steps.full + steps.closing or any(later for _, later in segments[number:]):
                raise _damaged()
            return Steps()
        if taken <= steps.full and not steps.earlier_splits:  # No closing step had been taken.
            size -= ranks * taken * sampling.batch_size
            earlier = (*steps.earlier_segments, (ranks, steps.full, taken))
            steps = replace(_divide(size, sampling, next_ranks), earlier_segments=earlier)
        else:
            made, delivered = steps.closing * ranks, (taken - steps.full) * ranks
            pool = size - steps.full * ranks * sampling.batch_size
            # The first `pool % made` batches of a split have one draw more than the others.
            size = pool - pool // made * delivered - min(pool % made, delivered)
            lost = size if size < next_ranks else 0
            closing = -(-(size - lost) // (sampling.batch_size * next_ranks))
            splits = (*steps.earlier_splits, (made, delivered))
            steps = replace(steps, full=0, closing=closing, lost=lost, earlier_splits=splits)
        ranks, taken = next_ranks, next_taken
    if taken > steps.full + steps.closing:
        raise _damaged()
    return replace(steps, taken=taken)


def _divide(size: int, sampling: SamplingOptions, ranks: int) -> Steps:
    """Divide `size` draws into full and closing steps."""
    batch_size = sampling.batch_size
    full, pool = divmod(size, batch_size * ranks)
    closing = lost = 0
    if sampling.drop_last or not pool:
        pass
    elif sampling.whole_steps:
        lost = pool
    elif full and pool < min(batch_size - 1, 2) * ranks:
        # One closing step would have an empty batch, or a batch of one, which BatchNorm rejects.
        # Pooling the last full step too avoids that, as far as `batch_size` allows.
        full, closing = full - 1, 2
    elif pool >= ranks:
        closing = 1
    else:
        lost = pool
    return Steps(size // batch_size, full, closing, lost=lost, pooled_from=full * ranks)


def _damaged() -> InputError:
    return InputError("This state is damaged: it has taken more steps than its epoch has.")


def _unshareable(size: int, sampling: SamplingOptions, ranks: int) -> Unshareable:
    """Return the error for an epoch that cannot be divided, with the remedy that fits its cause."""
    unit = sampling.unit
    step = f"one step of {counted(sampling.batch_size * ranks, unit)} on {counted(ranks, 'rank')}"
    if sampling.whole_steps and sampling.epoch_size == "undersample":
        return Unshareable(
            f"epoch_size='undersample' draws no sample twice, and that leaves too few for {step}. "
            "Use smaller batches or fewer ranks, or allow repeats with a number as epoch_size."
        )
    if sampling.drop_last:
        return Unshareable(
            f"With drop_last=True this epoch is empty: it is smaller than {step}. "
            "Lower batch_size, or pass drop_last=False."
        )
    if sampling.whole_steps:
        return Unshareable(
            f"MaxRepeats allows too few draws to give each of {ranks:,} ranks a sample. Allow more "
            "repeats, or use fewer ranks."
        )
    if size < ranks:
        return Unshareable(
            f"An epoch of {counted(size, unit)} cannot give each of {ranks:,} ranks a batch. "
            "Use fewer ranks (rank=0, world_size=1 gives every process all of it) or, if you "
            "shuffle, a larger epoch_size."
        )
    return Unshareable(
        f"With batch_size=1, {size:,} {unit}s cannot give {ranks:,} ranks equal numbers of steps. "
        "Pass drop_last=True, or a larger batch_size."
    )
