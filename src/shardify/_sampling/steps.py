"""How an epoch's batches are shared out among ranks, and what is left after some were taken."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardify._sampling.options import Sampling
from shardify._schema.errors import InputError


class Unshareable(InputError):
    """Equal steps, no padding and no empty batch cannot all hold."""


@dataclass(frozen=True)
class Steps:
    """The batches that earlier stints left, as steps of this stint.

    Rank `r` takes `full` of them in a row, from `r * full`. Those past the last rank's are pooled
    with the remainder, and dealt as the closing steps.
    """

    batches: int = 0
    full: int = 0
    closing: int = 0
    taken: int = 0
    lost: int = 0
    """Samples that a change of world size leaves no way to share out."""
    earlier: tuple[tuple[int, int, int], ...] = ()
    """The world size, full steps and steps taken of each earlier stint."""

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
    size: int, sampling: Sampling, stints: tuple[tuple[int, int], ...], world_size: int
) -> Steps:
    """The steps of an epoch of `size` samples on `world_size` ranks, after `stints`."""
    if not stints or stints[-1][0] != world_size:
        stints = (*stints, (world_size, 0))
    earlier: tuple[tuple[int, int, int], ...] = ()
    for number, (ranks, taken) in enumerate(stints, 1):
        full, closing, lost = _cut(size, sampling, ranks)
        if number == 1 and (lost or not full + closing):
            raise _unshareable(size, sampling, ranks)
        is_over = taken > full or taken == full + closing
        if taken > full + closing or (is_over and any(steps for _, steps in stints[number:])):
            raise InputError("This state is damaged: it has taken more steps than its epoch has.")
        if number == len(stints):
            break
        if is_over:
            pool = size - full * ranks * sampling.batch_size
            return Steps(lost=pool - _first_of_two(pool, ranks) if taken < full + closing else 0)
        earlier += ((ranks, full, taken),)
        size -= ranks * taken * sampling.batch_size
    return Steps(size // sampling.batch_size, full, closing, taken, lost, earlier)


def _cut(size: int, sampling: Sampling, ranks: int) -> tuple[int, int, int]:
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


def _first_of_two(pool: int, ranks: int) -> int:
    """The samples in the first of two closing steps, whose first batches get any odd ones."""
    each, odd = divmod(pool, 2 * ranks)
    return each * ranks + min(odd, ranks)


def _unshareable(size: int, sampling: Sampling, ranks: int) -> Unshareable:
    if sampling.drop_last:
        return Unshareable(
            f"With drop_last=True this epoch is empty: it is smaller than one step of "
            f"{sampling.batch_size:,} samples on each of {ranks:,} ranks. "
            "Lower batch_size, or pass drop_last=False."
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
