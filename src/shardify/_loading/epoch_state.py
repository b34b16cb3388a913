"""Where a loader is in its epochs, and where its next iteration starts.

The `Cursor` does the counting. This module adds the rank, and the case in which the workers of a
user's own `DataLoader` iterate copies of `loader.dataset`. Those copies and their parent keep each
other up to date through `worker_sync.py`.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from shardify._core.errors import InputError
from shardify._loading.stages import PlanStage
from shardify._loading.worker_sync import IterationId, WorkerSync
from shardify._sampling.ranks import RankLookup
from shardify._sampling.state import Checkpoint, Cursor
from shardify._sampling.steps import Progress


class EpochState:
    """One rank's progress, shared by a loader and its dataset.

    Attributes:
        generation: Goes up whenever the parent process sets its progress or begins an iteration.
            Iterations that workers ran in an earlier generation no longer decide the next epoch.
    """

    def __init__(self, cursor: Cursor, rank: int | None, world_size: int | None) -> None:
        self.cursor, self.generation = cursor, 0
        self._parts = cursor.upcoming(1).parts
        self._rank_and_world_size = RankLookup(rank, world_size)
        self._sync: WorkerSync | None = None
        # Only in a worker's copy: how many iterations it has begun, and whether `set_epoch` or
        # `load_state_dict` has been called on the copy since the last one.
        self._worker_iterations, self._set_in_worker = 0, False
        try:
            world_size = self.world_size
        except InputError:
            # Launchers may set only part of the environment before the process group exists.
            if None not in self._rank_and_world_size.given:
                raise
            return
        cursor.length(world_size)  # Raises if the ranks cannot all take the same number of steps.

    def __getstate__(self) -> dict[str, Any]:
        # Find the rank now, since a spawned worker has no process group to ask.
        with contextlib.suppress(InputError):
            self._rank_and_world_size()
        self._catch_up_with_workers()
        return self.__dict__

    @property
    def world_size(self) -> int:
        return self._rank_and_world_size()[1]

    def sync_with_workers(self) -> None:
        """From now on, keep in step with the copies in a `DataLoader`'s workers."""
        self._sync = self._sync or WorkerSync()

    def __len__(self) -> int:
        self._catch_up_with_workers()
        return self.cursor.length(self.world_size)

    @property
    def epoch(self) -> int:
        self._catch_up_with_workers()
        return self.cursor.epoch

    @property
    def began_before_append(self) -> bool:
        """Whether the epoch that was just set lacks parts that later epochs will have."""
        return self.cursor.parts < self._parts

    def set_epoch(self, epoch: int) -> None:
        self._catch_up_with_workers()
        self.cursor.set_epoch(epoch)
        self._announce_progress()

    def state_dict(self) -> dict[str, Any]:
        if self._catch_up_with_workers():
            raise InputError(
                "A DataLoader's workers have read from loader.dataset, and the loader cannot know "
                "how many of their batches have been delivered. Iterate the loader itself, with "
                "wds_loader(num_workers=...), or save the state of torchdata's StatefulDataLoader. "
                "Between epochs, call loader.set_epoch(loader.epoch + 1) first."
            )
        return self.cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor.load_state_dict(state)
        if self._sync and not get_worker_info():
            # Persistent workers skip `Cursor.begin`, which would give this warning.
            self.cursor.warn_of_loss(self.world_size)
        self._announce_progress()

    def begin(self) -> PlanStage:
        """Start an iteration whose batches this process delivers and counts."""
        self._catch_up_with_workers()
        start = self.cursor.begin(self.world_size)
        self.generation += 1
        if self._sync:
            self._sync.write_next(self.generation, self._epoch_after(start))
        return self._plan_stage(start)

    def begin_in_worker(self) -> PlanStage:
        """In a worker: start an iteration at the same step as the other workers."""
        assert self._sync
        id = IterationId.of(get_worker_info(), self._worker_iterations)
        # Only a persistent worker asks its parent. A new worker's own copy is right, whereas the
        # parent may have moved on while the worker was starting.
        from_parent = self._sync.read_next() if self._worker_iterations else None
        was_set, self._set_in_worker = self._set_in_worker, False
        self._worker_iterations += 1

        def choose(last_start: Checkpoint | None) -> Checkpoint:
            if last_start and not was_set:
                return self._epoch_after(last_start)
            if from_parent and not was_set:
                return from_parent.start
            return self.cursor.begin(self.world_size)

        generation = from_parent.generation if from_parent else self.generation
        stage = self._plan_stage(self._sync.agree(id, generation, choose))
        self.cursor.reach(stage.start, stage.world_size, 0)
        return stage

    def _plan_stage(self, start: Checkpoint) -> PlanStage:
        return PlanStage(self.cursor.plan(start), start, *self._rank_and_world_size())

    def _epoch_after(self, start: Checkpoint) -> Checkpoint:
        """Return the start of the next epoch, which includes any parts appended since `start`."""
        return replace(start, parts=self._parts, progress=Progress(start.progress.epoch + 1))

    def _announce_progress(self) -> None:
        """Make the progress that was just set decide where workers start next."""
        if get_worker_info():
            self._set_in_worker = True
            return
        self.generation += 1
        if self._sync:
            self._sync.write_next(self.generation, self.cursor.upcoming(self.world_size))

    def _catch_up_with_workers(self) -> bool:
        """If workers have begun an epoch in this generation, go to its end and return True."""
        last_start = self._sync and self._sync.last_start(self.generation)
        if last_start:
            self.cursor.set_epoch(last_start.progress.epoch)
            stage = self._plan_stage(self.cursor.begin(self.world_size))
            self.cursor.reach(stage.start, stage.world_size, stage.steps)
        return bool(last_start)
