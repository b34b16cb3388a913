"""This rank's way through the epochs, which a loader and its dataset share."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import get_worker_info

from shardify._core.errors import InputError
from shardify._loading.stages import every_nth, worker_share
from shardify._loading.worker_sync import Entry, Ticket, WorkerSync
from shardify._sampling.plan import Plan, Window
from shardify._sampling.ranks import find_rank
from shardify._sampling.state import Checkpoint, Cursor, Progress


@dataclass(frozen=True, eq=False)
class PlanStage:
    """The windows of one iteration. A `DataLoader`'s worker k of n takes steps k, k + n, ..."""

    plan: Plan
    start: Checkpoint
    rank: int
    world_size: int

    def __call__(self) -> Iterator[Window]:
        windows = self.plan.windows(self.start.progress, self.rank, self.world_size)
        return every_nth(windows, *worker_share())

    @property
    def steps(self) -> int:
        return self.plan.remaining(self.start.progress, self.world_size)

    def after(self, steps: int) -> "PlanStage":
        progress = self.start.progress.advance(self.world_size, min(steps, self.steps))
        return replace(self, start=replace(self.start, progress=progress))


class EpochState:
    """A cursor, and the place of this process among the ranks.

    Once it is `share`d, workers' copies of it follow it, and it follows their epochs.

    Attributes:
        generation: How often this process has set its position or begun an iteration.
    """

    def __init__(self, cursor: Cursor, rank: int | None, world_size: int | None) -> None:
        self.cursor = cursor
        self.generation = 0
        self._parts = cursor.upcoming(1).parts
        self._given = rank, world_size
        self._found: tuple[int, int] | None = None
        self._ledger: WorkerSync | None = None
        # These two are of a worker's copy.
        self._joined, self._set_here = 0, False
        try:
            world_size = self.place()[1]
        except InputError:
            # Launchers set part of the environment before the process group exists.
            if None not in self._given:
                raise
            return
        cursor.length(world_size)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask, so its parent asks first."""
        with contextlib.suppress(InputError):
            self.place()
        self._catch_up()
        return self.__dict__

    def place(self) -> tuple[int, int]:
        """Rank and world size. A process that seems alone looks again each time."""
        place = self._found or find_rank(*self._given)
        if place[1] > 1:
            self._found = place
        return place

    def share(self) -> None:
        self._ledger = self._ledger or WorkerSync()

    def __len__(self) -> int:
        self._catch_up()
        return self.cursor.length(self.place()[1])

    @property
    def epoch(self) -> int:
        self._catch_up()
        return self.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        self._catch_up()
        self.cursor.set_epoch(epoch)
        self._moved()

    def state_dict(self) -> dict[str, Any]:
        if self._catch_up():
            raise InputError(
                "A DataLoader's workers have read from loader.dataset, and the loader cannot know "
                "how many of their batches have been delivered. Iterate the loader itself, with "
                "wds_loader(num_workers=...), or save the state of torchdata's StatefulDataLoader. "
                "Between epochs, call loader.set_epoch(loader.epoch + 1) first."
            )
        return self.cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor.load_state_dict(state)
        if self._ledger and not get_worker_info():
            # Persistent workers start where they are told to, and so cannot warn.
            self.cursor.warn_of_loss(self.place()[1])
        self._moved()

    def begin(self) -> PlanStage:
        """Start an iteration that this process counts."""
        self._catch_up()
        start = self.cursor.begin(self.place()[1])
        self.generation += 1
        if self._ledger:
            self._ledger.post(Entry(self.generation, self._following(start)))
        return self._stage(start)

    def join(self) -> PlanStage:
        """In a worker: start an iteration at the same place as its siblings."""
        assert self._ledger
        ticket, set_here = Ticket.of(get_worker_info(), self._joined), self._set_here
        # A new worker goes by its own copy, since its parent may have moved on while it started.
        posted = self._ledger.posted() if self._joined else None
        self._joined, self._set_here = self._joined + 1, False

        def choose(last: Checkpoint | None) -> Checkpoint:
            if not set_here:
                if last:
                    return self._following(last)
                if posted:
                    return posted.start
            return self.cursor.begin(self.place()[1])

        generation = posted.generation if posted else self.generation
        return self._stage(self._ledger.join(ticket, generation, choose))

    def state_at(self, start: Checkpoint) -> dict[str, Any]:
        """In a worker: move its own cursor there, and give that state."""
        self.cursor.reach(start, self.place()[1], 0)
        return self.cursor.state_dict()

    def _stage(self, start: Checkpoint) -> PlanStage:
        return PlanStage(self.cursor.plan(start), start, *self.place())

    def _following(self, start: Checkpoint) -> Checkpoint:
        return replace(start, parts=self._parts, progress=Progress(start.progress.epoch + 1))

    def _moved(self) -> None:
        if get_worker_info():
            self._set_here = True
            return
        self.generation += 1
        if self._ledger:
            self._ledger.post(Entry(self.generation, self.cursor.upcoming(self.place()[1])))

    def _catch_up(self) -> bool:
        """If workers have begun an epoch since this process last moved, go to that epoch's end."""
        last = self._ledger and self._ledger.latest(self.generation)
        if last:
            cursor, world_size = self.cursor, self.place()[1]
            cursor.set_epoch(last.progress.epoch)
            start = cursor.begin(world_size)
            cursor.reach(start, world_size, self._stage(start).steps)
        return bool(last)
