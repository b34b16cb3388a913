"""`Loader`, which `wds_loader` returns, and `loader.dataset`, its form for other data loaders."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import webdataset as wds
from torch.utils.data import get_worker_info

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._core.units import counted
from shardify._loading.devices import DenseOnDevice, pin_batches, to_device
from shardify._loading.epoch_state import EpochState
from shardify._loading.lightning_resume import follow_longer_epochs, load_dropped_state
from shardify._loading.options import RuntimeOptions
from shardify._loading.stages import PlanStage, ReadStage, collate_stage, worker_and_count
from shardify._loading.workers import batches_from_workers
from shardify._released_pickles import rebuilt_loader
from shardify._sampling.orders.base import Window
from shardify._sampling.state import checked_epoch

if TYPE_CHECKING:
    import pandas as pd

    from shardify._loading.sets.plan import SetsPlan

_WORKER_STATE_KEYS = {"start", "taken", "workers", "world_size"}


@public
class Loader:
    """An iterable of batches, an epoch at a time. Build one with `wds_loader`.

    It is not a `DataLoader`, so that frameworks do not split it over ranks a second time.

    Attributes:
        reads: Counts of the requests, bytes and samples read so far in this process.
    """

    def __init__(self, epochs: EpochState, read: ReadStage, runtime: RuntimeOptions) -> None:
        self.reads = read.reader.reads
        self._epochs, self._read, self._runtime = epochs, read, runtime
        self._collate = partial(collate_stage, threads=runtime.threads)
        self._densify = isinstance(read.maker.collator, DenseOnDevice)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        is_from_first_release = "_course" in attributes
        vars(self).update(vars(rebuilt_loader(attributes)) if is_from_first_release else attributes)

    def __repr__(self) -> str:
        plan = self._epochs.cursor.plan()
        samples = counted(len(plan.population), plan.sampling.unit)
        return f"<Loader of {samples} in batches of {self.batch_size:,}, at epoch {self.epoch}>"

    def __len__(self) -> int:
        """Return the number of steps in an epoch, which is the same on every rank."""
        return len(self._epochs)

    def __iter__(self) -> Iterator[Any]:
        plan = self._epochs.begin()
        reach = self._epochs.cursor.reach
        # Close explicitly: a traceback keeps this frame alive, and would keep the threads too.
        with closing(self._batches(plan)) as batches:
            for steps, batch in enumerate(batches, 1):
                reach(plan.start, plan.world_size, steps)
                yield batch

    def _batches(self, plan: PlanStage) -> Generator[Any, None, None]:
        runtime = self._runtime
        if runtime.num_workers:
            batches = batches_from_workers(plan, [self._read, self._collate], runtime)
        elif runtime.pin_memory:
            batches = self._collate(pin_batches(self._read(plan()), runtime.device))
        else:
            batches = self._collate(self._read(plan()))
        if runtime.device:
            return self._to_device(runtime.device, runtime.pin_memory)(batches)
        return batches

    def _to_device(self, device: torch.device, pinned: bool) -> Callable[..., Any]:
        sets, densify = self._read.maker.options.sets, self._densify
        size = sets.size if sets else None
        return partial(to_device, device=device, densify=densify, pinned=pinned, set_size=size)

    @cached_property
    def dataset(self) -> "Dataset":
        """The loader's stages as a `webdataset.DataPipeline`. Its batches stay on the host."""
        stages: list[Callable[..., Any]] = [self._read, self._collate]
        if self._densify:
            stages.append(self._to_device(torch.device("cpu"), pinned=False))
        return Dataset(self._epochs, stages)

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for code that calls `loader.sampler.set_epoch`."""
        return self

    @property
    def batch_size(self) -> int:
        return self._epochs.cursor.plan().sampling.batch_size

    @property
    def epoch(self) -> int:
        """The epoch in progress, or last set."""
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that epoch. A loaded state in that epoch keeps its progress."""
        load_dropped_state(self)
        self._epochs.set_epoch(epoch)
        if self._epochs.began_before_append:
            follow_longer_epochs()

    def state_dict(self) -> dict[str, Any]:
        """Return the progress after the last batch delivered, as JSON types. All ranks agree."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on with the batch after the one where `state` was taken."""
        self._epochs.load_state_dict(state)

    def summary(self, epoch: int | None = None) -> "pd.DataFrame":
        """Return each class's size, share, draws over all ranks and repeats, in one epoch.

        With `Sets` there is a row for each group, with its sets, fillers and controls too.
        """
        return self._epochs.cursor.plan().summary(self._given_or_current(epoch))

    @property
    def groups(self) -> "pd.DataFrame":
        """With `Sets`: each group's values of the `by` columns. `batch["group"]` points into it."""
        if not self._read.maker.options.sets:
            raise InputError("Only a loader of sets has groups. Pass sets=Sets(...) to wds_loader.")
        return cast("SetsPlan", self._epochs.cursor.plan()).groups

    def class_weights(self, epoch: int | None = None) -> torch.Tensor:
        """Return weights by class that make a loss undo whatever imbalance the ratios leave."""
        plan = self._epochs.cursor.plan()
        return torch.from_numpy(plan.class_weights(self._given_or_current(epoch)))

    def _given_or_current(self, epoch: int | None) -> int:
        return self.epoch if epoch is None else checked_epoch(epoch)

    @property
    def var(self) -> "pd.DataFrame":
        """The rows of `var` for the genes being loaded, in the batches' order."""
        info = self._read.maker.info
        var = info.schema().var
        if var is None:
            raise InputError("These samples are not cells, and have no genes.")
        return var if info.genes is None else var.iloc[info.genes]

    @property
    def panels(self) -> torch.Tensor:
        """A bool tensor of panels by loaded genes: True where the panel measured the gene.

        With `measured="panel"` in the collator, `panels[batch["panel"]]` is the batch's mask.
        """
        maker, n_genes = self._read.maker, len(self.var)
        sets = maker.options.sets
        for_blanks = torch.zeros((1 if sets and sets.pads else 0, n_genes), dtype=torch.bool)
        return torch.cat([torch.tensor(maker.info.loaded_panels()), for_blanks])

    def gene_embeddings(self) -> torch.Tensor:
        """Return the loaded genes' rows of the table that was given to `--genes`."""
        return torch.from_numpy(self._read.maker.info.schema().gene_embeddings(self.var.index))


class Dataset(wds.DataPipeline):
    """A loader's pipeline. It yields whole batches, so give a `DataLoader` `batch_size=None`."""

    def __init__(self, epochs: EpochState, stages: Sequence[Callable[..., Any]]) -> None:
        epochs.sync_with_workers()
        self._epochs, self._progress = epochs, _DatasetProgress(epochs)
        super().__init__(self._progress.windows, *stages, self._progress.count)

    def __iter__(self) -> Iterator[Any]:
        # Begin now, since `StatefulDataLoader` asks for the state before the first batch.
        self._progress.begin()
        return super().__iter__()

    def __len__(self) -> int:
        return len(self._epochs)

    def set_epoch(self, epoch: int) -> None:
        """Do the same as the loader's `set_epoch`."""
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return this process's progress. `StatefulDataLoader` calls this in each worker."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the saved one, which may be nothing."""
        self._progress.load_state_dict(state)


class _DatasetProgress:
    """A `Dataset`'s first stage, which begins an iteration, and its last, which counts batches.

    It is a separate object so that the copies made by `Dataset.compose` share it. A worker sees
    only its own batches, so a worker's state is the iteration's start and how many it has made.
    """

    def __init__(self, epochs: EpochState) -> None:
        self._epochs = epochs
        self._plan: PlanStage | None = None
        # The generation in which `begin` made `_plan`, or None once `windows` has used that plan.
        self._begun_in: int | None = None
        # Only in a worker: the state at the iteration's start, the worker's batches since then,
        # and the batches that a loaded state says to skip.
        self._start_state: dict[str, Any] | None = None
        self._taken = self._to_skip = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _DatasetProgress, (self._epochs,)

    def begin(self) -> None:
        if get_worker_info():
            plan = self._epochs.begin_in_worker()
            self._start_state = self._epochs.cursor.state_dict()
            self._taken, self._to_skip = self._to_skip, 0
            self._plan = plan.skip(self._taken * worker_and_count()[1])
        else:
            self._plan = self._epochs.begin()
        self._begun_in = self._epochs.generation

    def windows(self) -> Iterator[Window]:
        # Begin again if the pipeline repeats, or the epoch has been set since `Dataset.__iter__`.
        if self._begun_in != self._epochs.generation:
            self.begin()
        self._begun_in = None
        assert self._plan
        return self._plan()

    def count(self, batches: Any) -> Iterator[Any]:
        assert self._plan
        return self._count(batches, self._plan)

    def _count(self, batches: Any, plan: PlanStage) -> Iterator[Any]:
        in_worker, reach = bool(get_worker_info()), self._epochs.cursor.reach
        with closing(batches):
            for steps, batch in enumerate(batches, 1):
                if in_worker:
                    self._taken += 1
                else:
                    reach(plan.start, plan.world_size, steps)
                yield batch
        if not in_worker and not plan.steps:  # An empty iteration also ends its epoch.
            reach(plan.start, plan.world_size, 0)

    def state_dict(self) -> dict[str, Any]:
        if not get_worker_info():
            return self._epochs.state_dict()
        start = self._start_state or self._epochs.cursor.state_dict()
        return {"start": start, "taken": self._taken, **self._process_counts()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.keys() == _WORKER_STATE_KEYS:
            for name, value in self._process_counts().items():
                if state[name] != value:
                    raise InputError(
                        f"This state was saved by a DataLoader's worker with {name}={state[name]}, "
                        f"and cannot be resumed with {name}={value}. The state of the loader "
                        "itself can: iterate that, with wds_loader(num_workers=...)."
                    )
            self._to_skip, state = state["taken"], state["start"]
        self._epochs.load_state_dict(state)
        self._epochs.set_epoch(state["epoch"])

    def _process_counts(self) -> dict[str, int]:
        info = get_worker_info()
        return {"workers": info.num_workers if info else 0, "world_size": self._epochs.world_size}
