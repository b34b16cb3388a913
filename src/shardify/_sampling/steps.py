"""How an epoch's batches are shared out among ranks, and what is left after some were taken."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardify._core.errors import InputError
from shardify._sampling.options import SamplingOptions


class Unshareable(InputError):
    """Equal steps, no padding and no empty batch cannot all hold."""


@dataclass(frozen=True)
class Steps:
    """The batches that earlier stints left, as steps of this stint.

    Rank `r` takes `full` of them in a row, from `r * full`. Those past the last rank's are pooled
    with the remainder, and dealt as the closing steps. If the world size changes during those,
    the samples that are left are dealt again, as closing steps of the new stint.
    """

    batches: int = 0
    full: int = 0
    closing: int = 0
    taken: int = 0
    lost: int = 0
    """Samples that a change of world size leaves no way to share out."""
    earlier: tuple[tuple[int, int, int], ...] = ()
    """The world size, full steps and steps taken of each earlier stint."""
    deals: tuple[tuple[int, int], ...] = ()
    """For each earlier deal of closing steps, how many batches it made and how many were taken."""
    pooled_from: int = 0
    """The first batch that goes into the closing steps."""

    @property
    def remaining(self) -> int:
        return self.full + self.closing - self.taken

    def ranges(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """The ranges of the epoch's own sequence that hold a range of the batches left."""
        while first < stop:
            at, count = first, stop - first
            for world_size, full, taken in reversed(self.earlier):
                left = full - taken
                if at < world_size * left:
                    rank, step = divmod(at, left)
                    at, count = rank * full + taken + step, min(count, left - step)
                else:
                    at += world_size * taken
            yield at, at + count
            first += count


def steps_of(
    size: int, sampling: SamplingOptions, stints: tuple[tuple[int, int], ...], world_size: int
) -> Steps:
    """The steps of an epoch of `size` samples on `world_size` ranks, after `stints`."""
    if not stints or stints[-1][0] != world_size:
        stints = (*stints, (world_size, 0))
    ranks, taken = stints[0]
    steps = _after_full_steps(size, sampling, ranks, ())
    if steps.lost or not steps.remaining:
        raise _unshareable(size, sampling, ranks)
    for number, (next_ranks, next_taken) in enumerate(stints[1:], 1):
        if taken >= steps.full + steps.closing:
            if taken > steps.full + steps.closing or any(later for _, later in stints[number:]):
                raise _damaged()
            return Steps()
        if taken <= steps.full and not steps.deals:
            size -= ranks * taken * sampling.batch_size
            earlier = (*steps.earlier, (ranks, steps.full, taken))
            steps = _after_full_steps(size, sampling, next_ranks, earlier)
        else:
            # The first batches of a deal get any odd samples.
            hands, done = steps.closing * ranks, (taken - steps.full) * ranks
            pool = size - steps.full * ranks * sampling.batch_size
            size = pool - pool // hands * done - min(pool % hands, done)
            lost = size if size < next_ranks else 0
            closing = -(-(size - lost) // (sampling.batch_size * next_ranks))
            deals = (*steps.deals, (hands, done))
            steps = replace(steps, full=0, closing=closing, lost=lost, deals=deals)
        ranks, taken = next_ranks, next_taken
    if taken > steps.full + steps.closing:
        raise _damaged()
    return replace(steps, taken=taken)


def _after_full_steps(
    size: int, sampling: SamplingOptions, ranks: int, earlier: tuple[tuple[int, int, int], ...]
) -> Steps:
    full, closing, lost = _cut(size, sampling, ranks)
    batches = size // sampling.batch_size
    return Steps(batches, full, closing, lost=lost, earlier=earlier, pooled_from=full * ranks)


def _cut(size: int, sampling: SamplingOptions, ranks: int) -> tuple[int, int, int]:
    """The full steps, the closing steps, and the samples that fit in neither."""
    batch = sampling.batch_size
    full, pool = divmod(size, batch * ranks)
    if sampling.drop_last or not pool:
        return full, 0, 0
    if sampling.whole_steps:
        return full, 0, pool
    # Taking in the last full step fills empty batches, and lone ones where it has enough to spare.
    if full and pool < min(batch - 1, 2) * ranks:
        return full - 1, 2, 0
    return (full, 1, 0) if pool >= ranks else (full, 0, pool)


def _damaged() -> InputError:
    return InputError("This state is damaged: it has taken more steps than its epoch has.")


def _unshareable(size: int, sampling: SamplingOptions, ranks: int) -> Unshareable:
    if sampling.whole_steps and sampling.epoch_size == "undersample":
        return Unshareable(
            "epoch_size='undersample' draws no sample twice, and that leaves too few for one step "
            f"of {sampling.batch_size * ranks:,} samples over all ranks. Use smaller batches or "
            "fewer ranks, or allow repeats with a number as epoch_size."
        )
    if sampling.drop_last:
        return Unshareable(
            f"With drop_last=True this epoch is empty: it is smaller than one step of "
            f"{sampling.batch_size:,} samples on each of {ranks:,} ranks. "
            "Lower batch_size, or pass drop_last=False."
        )
    if sampling.whole_steps:
        return Unshareable(
            f"MaxRepeats allows too few draws to give each of {ranks:,} ranks a sample. Allow more "
            "repeats, or use fewer ranks."
        )
    larger = ", or a larger epoch_size" if sampling.shuffle else ""
    if size < ranks:
        return Unshareable(
            f"An epoch of {size:,} samples cannot give each of {ranks:,} ranks a batch. Use fewer "
            f"ranks (rank=0, world_size=1 gives every process all of it){larger}."
        )
    return Unshareable(
        f"With batch_size=1, {size:,} samples cannot give {ranks:,} ranks equal numbers of steps. "
        "Pass drop_last=True, or a larger batch_size."
    )
