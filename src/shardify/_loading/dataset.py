"""The loader's pipeline, for people who bring their own `DataLoader`, `WebLoader` or stages."""

from collections.abc import Iterator
from typing import Any

import webdataset as wds

from shardify._loading.course import Course
from shardify._loading.stages import CollateStage, ReadStage, worker_share


class Dataset(wds.DataPipeline):
    """Yields whole batches, so give a `DataLoader` `batch_size=None`."""

    def __init__(self, course: Course, read: ReadStage, collate: CollateStage) -> None:
        super().__init__(self._plan, read, collate, self._count)
        self._course = course

    def _plan(self) -> Iterator[Any]:
        self._stage = self._course.begin()
        return self._stage()

    def _count(self, batches: Iterator[Any]) -> Iterator[Any]:
        stage, (first, step) = self._stage, worker_share()
        for number, batch in enumerate(batches):
            self._course.cursor.reach(stage.start, stage.world_size, first + number * step + 1)
            yield batch

    def __len__(self) -> int:
        return len(self._course)

    def set_epoch(self, epoch: int) -> None:
        self._course.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._course.cursor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._course.cursor.load_state_dict(state)
