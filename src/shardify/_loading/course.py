"""This rank's way through the epochs, which a loader and its dataset share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardify._loading.stages import every_nth, worker_share
from shardify._sampling.plan import Plan, Window
from shardify._sampling.ranks import find_rank
from shardify._sampling.state import Bookmark, Cursor
from shardify._schema.errors import InputError


@dataclass(frozen=True, eq=False)
class PlanStage:
    """The windows of one iteration. A `DataLoader`'s worker k of n takes steps k, k + n, ..."""

    plan: Plan
    start: Bookmark
    rank: int
    world_size: int

    def __call__(self) -> Iterator[Window]:
        windows = self.plan.windows(self.start.progress, self.rank, self.world_size)
        return every_nth(windows, *worker_share())

    @property
    def steps(self) -> int:
        return self.plan.remaining(self.start.progress, self.world_size)


class Course:
    def __init__(self, cursor: Cursor, rank: int | None, world_size: int | None) -> None:
        self.cursor = cursor
        self._given = rank, world_size
        self._found: tuple[int, int] | None = None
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
        return self.__dict__

    def place(self) -> tuple[int, int]:
        """Rank and world size. A process that seems alone looks again each time."""
        place = self._found or find_rank(*self._given)
        if place[1] > 1:
            self._found = place
        return place

    def __len__(self) -> int:
        return self.cursor.length(self.place()[1])

    def begin(self) -> PlanStage:
        rank, world_size = self.place()
        start = self.cursor.begin(world_size)
        return PlanStage(self.cursor.plan(start), start, rank, world_size)
