"""The loader's pipeline, for people who bring their own `DataLoader`, `WebLoader` or stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import webdataset as wds
from torch.utils.data import get_worker_info

from shardify._core.errors import InputError
from shardify._loading.epoch_state import EpochState, PlanStage
from shardify._loading.stages import worker_share
from shardify._sampling.plan import Window

_WORKER_KEYS = {"start", "taken", "workers", "world_size"}


class _Walk:
    """The first and last of our stages. The copies that `compose` makes share one."""

    def __init__(self, course: EpochState) -> None:
        self.course = course
        self._stage: PlanStage | None = None
        # The generation in which `start` made `_stage`, until an iteration takes it.
        self._fresh: int | None = None
        # In a worker: its iteration's start, its own batches since, and those of a loaded state.
        self._origin: dict[str, Any] | None = None
        self._taken = self._skip = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Walk, (self.course,)

    def start(self) -> None:
        course = self.course
        if get_worker_info():
            stage = course.join()
            self._origin = course.state_at(stage.start)
            self._taken, self._skip = self._skip, 0
            self._stage = stage.after(self._taken * worker_share()[1])
        else:
            self._stage = course.begin()
        self._fresh = course.generation

    def plan(self) -> Iterator[Window]:
        if self._fresh != self.course.generation:
            self.start()
        self._fresh = None
        assert self._stage
        return self._stage()

    def count(self, batches: Any) -> Iterator[Any]:
        assert self._stage
        return self._counted(batches, self._stage)

    def _counted(self, batches: Any, stage: PlanStage) -> Iterator[Any]:
        in_worker, reach = bool(get_worker_info()), self.course.cursor.reach
        with closing(batches):
            for steps, batch in enumerate(batches, 1):
                if in_worker:
                    self._taken += 1
                else:
                    reach(stage.start, stage.world_size, steps)
                yield batch
        if not in_worker and not stage.steps:
            reach(stage.start, stage.world_size, 0)

    def state_dict(self) -> dict[str, Any]:
        if not get_worker_info():
            return self.course.state_dict()
        start = self._origin or self.course.cursor.state_dict()
        return {"start": start, "taken": self._taken, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.keys() == _WORKER_KEYS:
            for name, value in self._layout().items():
                if state[name] != value:
                    raise InputError(
                        f"This state was saved by a DataLoader's worker with {name}={state[name]}, "
                        f"and cannot be resumed with {name}={value}. The state of the loader "
                        "itself can: iterate that, with wds_loader(num_workers=...)."
                    )
            self._skip, state = state["taken"], state["start"]
        self.course.load_state_dict(state)
        self.course.set_epoch(state["epoch"])

    def _layout(self) -> dict[str, int]:
        info = get_worker_info()
        return {"workers": info.num_workers if info else 0, "world_size": self.course.place()[1]}


class Dataset(wds.DataPipeline):
    """Yields whole batches, so give a `DataLoader` `batch_size=None`."""

    def __init__(self, course: EpochState, stages: Sequence[Callable[..., Any]]) -> None:
        course.share()
        self._walk = _Walk(course)
        super().__init__(self._walk.plan, *stages, self._walk.count)

    def __iter__(self) -> Iterator[Any]:
        # Not left to the first batch: `StatefulDataLoader` asks for the state before that.
        self._walk.start()
        return super().__iter__()

    def __len__(self) -> int:
        return len(self._walk.course)

    def set_epoch(self, epoch: int) -> None:
        """The same as the loader's."""
        self._walk.course.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """For `StatefulDataLoader`, which calls it in each worker."""
        return self._walk.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the saved one, which may be nothing."""
        self._walk.load_state_dict(state)
