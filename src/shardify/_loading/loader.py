"""What `wds_loader` returns."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import webdataset as wds

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._loading.dataset import Dataset
from shardify._loading.devices import HOST, DenseOnDevice, Move, pin
from shardify._loading.epoch_state import EpochState, PlanStage
from shardify._loading.memory import check_memory
from shardify._loading.readers import Reads
from shardify._loading.stages import CollateStage, ReadStage
from shardify._loading.workers import from_workers
from shardify._sampling.policies import is_whole
from shardify._sampling.state import checked_epoch

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class RuntimeOptions:
    """Where batches are made. None of it changes them. `wds_loader` documents the options."""

    num_workers: int = 0
    threads: int | None = None
    pin_memory: bool = False
    device: torch.device | None = None

    def __post_init__(self) -> None:
        for name, least in (("num_workers", 0), ("threads", 1)):
            value = getattr(self, name)
            if (value is not None or not least) and (not is_whole(value) or value < least):
                raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


@public
class Loader:
    """An iterable of batches, an epoch at a time. Build one with `wds_loader`.

    It is no `DataLoader`, so that frameworks do not split it over ranks a second time.

    Attributes:
        reads: Counts of the requests, bytes and samples read so far in this process.
    """

    def __init__(
        self, course: EpochState, read: ReadStage, running: RuntimeOptions, reads: Reads
    ) -> None:
        check_memory(course, read, running.num_workers, running.threads)
        self.reads = reads
        self._course, self._read, self._running = course, read, running

    def __repr__(self) -> str:
        plan = self._course.cursor.plan()
        return (
            f"<Loader of {len(plan.population):,} samples in batches of {self.batch_size:,}, "
            f"at epoch {self.epoch}>"
        )

    def __len__(self) -> int:
        """The steps of an epoch, which are the same on every rank."""
        return len(self._course)

    def __iter__(self) -> Iterator[Any]:
        stage = self._course.begin()
        reach = self._course.cursor.reach
        # A traceback keeps this frame alive, and must not keep threads or workers with it.
        with closing(self._batches(stage)) as batches:
            for steps, batch in enumerate(batches, 1):
                reach(stage.start, stage.world_size, steps)
                yield batch

    def _batches(self, plan: PlanStage) -> Generator[Any, None, None]:
        running = self._running
        stages: list[Callable[..., Any]] = [self._read, CollateStage(running.threads)]
        if running.num_workers:
            batches = from_workers(plan, stages, running.num_workers, running.pin_memory)
        else:
            if running.pin_memory:
                index = running.device.index if running.device else None
                index = torch.accelerator.current_device_index() if index is None else index
                stages.insert(1, partial(pin, index=index))
            batches = wds.DataPipeline(plan, *stages).iterator1()
        if running.device:
            return Move(running.device, self._densifies, running.pin_memory)(batches)
        return batches

    @property
    def _densifies(self) -> bool:
        return isinstance(self._read.batches.recipe.collate, DenseOnDevice)

    @cached_property
    def dataset(self) -> Dataset:
        """The `webdataset.DataPipeline` of plan, read and collate stages, in the host's memory."""
        stages: list[Callable[..., Any]] = [self._read, CollateStage(self._running.threads)]
        if self._densifies:
            stages.append(Move(HOST, densify=True))
        return Dataset(self._course, stages)

    @property
    def sampler(self) -> "Loader":
        """Itself, for code that calls `loader.sampler.set_epoch`."""
        return self

    @property
    def batch_size(self) -> int:
        return self._course.cursor.plan().sampling.batch_size

    @property
    def epoch(self) -> int:
        """The epoch in progress, or last set."""
        return self._course.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that epoch. A loaded state in that epoch keeps its position."""
        self._course.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, JSON-able, alike on all ranks."""
        return self._course.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on with the batch after the one where `state` was taken."""
        self._course.load_state_dict(state)

    def summary(self, epoch: int | None = None) -> "pd.DataFrame":
        """Each class's size, share, draws over all ranks, and repeats, in this or that epoch."""
        return self._course.cursor.plan().summary(self._or_current(epoch))

    def class_weights(self, epoch: int | None = None) -> torch.Tensor:
        """Weights by class that make a loss undo whatever imbalance the ratios leave."""
        plan = self._course.cursor.plan()
        return torch.from_numpy(plan.class_weights(self._or_current(epoch)))

    def _or_current(self, epoch: int | None) -> int:
        return self.epoch if epoch is None else checked_epoch(epoch)

    @property
    def var(self) -> "pd.DataFrame":
        """The rows of `var` for the genes being loaded, in the batches' order."""
        context = self._read.batches.context
        var = context.schema().var
        if var is None:
            raise InputError("These samples are not cells, and have no genes.")
        return var if context.genes is None else var.iloc[context.genes]

    def gene_embeddings(self) -> torch.Tensor:
        """The rows of the table that `--genes` was given, for the genes being loaded."""
        return torch.from_numpy(self._read.batches.context.schema().gene_embeddings(self.var.index))
