"""A loader in the forms that `ShardTrainer` gives to transformers' training and evaluation loops.

Nothing here imports transformers, which takes seconds.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch

from shardify._collate.tokens.masking import IGNORED
from shardify._core.errors import InputError, listing, warn
from shardify._loading.loader import Loader

ToInputs = Callable[[Any], dict[str, Any]]


def model_inputs(batch: Any, names: Collection[str] | None, pad_token: int) -> dict[str, Any]:
    """Return the batch's entries that have these `names`, or all, with the usual aliases."""
    if not isinstance(batch, Mapping):
        raise InputError(
            f"ShardTrainer needs batches that are dicts, not {type(batch).__name__}. Make the "
            "loader's transform return a dict of the model's arguments."
        )
    if isinstance(batch.get("index"), np.ndarray):
        raise InputError("ShardTrainer needs tensors. Leave out the loader's output='numpy'.")
    inputs = _with_aliases(batch, pad_token)
    if names is None:
        return inputs
    if not inputs.keys() & set(names) - {"label", "labels"}:
        raise InputError(
            f"The model's forward names none of the batch's inputs: it takes {listing(names)}, and "
            f"the batch has {listing(inputs)}. Use collate=Tokens(...), or rename them with the "
            "loader's transform=."
        )
    return {name: value for name, value in inputs.items() if name in names}


def _with_aliases(batch: Mapping[str, Any], pad_token: int) -> dict[str, Any]:
    """Add `input_ids`, `attention_mask` and `labels`, also to the controls of `Sets`.

    An embedding has no row for -1, so such padding becomes `pad_token` in `input_ids`.
    """
    inputs = dict(batch)
    if "genes" in batch and "mask" in batch:
        tokens = batch.get("input_ids", batch["genes"])
        inputs["input_ids"] = torch.where(tokens < 0, pad_token, tokens)
        inputs.setdefault("attention_mask", batch["mask"].long())
    if "labels" not in batch and isinstance(label := batch.get("label"), torch.Tensor):
        inputs["labels"] = label if label.is_floating_point() else label.where(label >= 0, IGNORED)
    if isinstance(control := batch.get("control"), Mapping):
        inputs["control"] = _with_aliases(control, pad_token)
    return inputs


class TrainingBatches:
    """Each iteration is the rest of an epoch, from the last optimiser step that was recorded.

    `Trainer` works out the epoch and the batches to skip from its count of steps, which goes wrong
    once the world size or an epoch's length has changed. So this has no `set_epoch` for it to call.

    Attributes:
        state: The loader's state at the last optimiser step. The loader itself may be further on,
            since `Trainer` fetches all the batches of a step before it takes that step.
        epoch: The epoch in progress.
        length: How many batches the whole of that epoch has.
        left: How many of those come after the last one delivered.
    """

    def __init__(self, loader: Loader, to_inputs: ToInputs, state: Any) -> None:
        """Start from `state`, or from the first epoch if that is None."""
        self.loader, self._to_inputs = loader, to_inputs
        if state is None:
            _rewind(loader)
        self.state = loader.state_dict() if state is None else state
        self._restore()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._restore()
        for batch in self.loader:
            self.left -= 1
            yield self._to_inputs(batch)

    def _restore(self) -> None:
        self.loader.load_state_dict(self.state)
        cursor, world_size = self.loader._epochs.cursor, self.loader._epochs.world_size
        start = cursor.upcoming(world_size)
        self.epoch, self.length = start.progress.epoch, len(self.loader)
        self.left = cursor.plan(start).remaining(start.progress, world_size)

    @property
    def epochs_done(self) -> float:
        return self.epoch + max(1 - self.left / self.length, 0)

    def record_step(self) -> None:
        self.state = self.loader.state_dict()

    def skip_to_next_epoch(self) -> None:
        self.loader.set_epoch(self.epoch + 1)
        self.record_step()

    def steps_until(self, epochs: float, accumulation: int) -> int:
        """Return the optimiser steps that are left until `epochs`, which may have a fraction."""
        total = 0
        for epoch in range(self.epoch, math.ceil(epochs)):
            steps = left = self._steps(epoch, accumulation)
            if epoch == self.epoch:
                left = math.ceil(self.left / accumulation)
            unwanted = steps - math.ceil(min(epochs - epoch, 1) * steps)
            total += max(left - unwanted, 0)
        return total

    def epochs_for(self, steps: int, accumulation: int) -> int:
        """Return how many epochs will have begun after this many more optimiser steps."""
        epoch, steps = self.epoch + 1, steps - math.ceil(self.left / accumulation)
        while steps > 0:
            epoch, steps = epoch + 1, steps - self._steps(epoch, accumulation)
        return epoch

    def _steps(self, epoch: int, accumulation: int) -> int:
        epochs = self.loader._epochs
        if epoch == self.epoch:  # It may have begun before an append.
            return math.ceil(self.length / accumulation)
        return math.ceil(epochs.cursor.plan().steps(epoch, epochs.world_size) / accumulation)


class EvaluationBatches:
    """A loader's first epoch, with the bookkeeping that counts each of its samples once.

    Ranks' batches may differ in size, and the processes of one split model have the same batch.

    Attributes:
        is_last: Whether the current batch is the last.
        samples: The samples so far, over all ranks.
    """

    def __init__(self, loader: Loader, to_inputs: ToInputs, accelerator: Any) -> None:
        self.loader, self._to_inputs, self._accelerator = loader, to_inputs, accelerator
        # Every evaluation then has the same samples and masks, so their scores can be compared.
        _rewind(loader)
        self._length = len(loader)
        self.is_last, self.samples, self._size = False, 0, 0
        self._batch_of_sample: list[torch.Tensor] = []
        self._loss_and_weight, self._loss_is_next = np.zeros(2), False

        rank, world_size = loader._epochs._rank_and_world_size()
        plan = loader._epochs.cursor.plan()
        self._batch_numbers = plan.batch_numbers(0, rank, world_size)
        ranks = self._from_all_processes(rank).tolist()
        # Of the processes that have the same batches, only the first is counted.
        self._is_counted = torch.tensor(
            [r not in ranks[:process] for process, r in enumerate(ranks)]
        )
        summary = loader.summary()
        if plan.sampling.drop_last or (summary["draws"] != summary["size"]).any():
            warn(
                "This loader does not give each sample once, so the evaluation's scores are not "
                "those of its split. Leave out ratios, epoch_size and drop_last."
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for step, batch in enumerate(self.loader, 1):
            inputs = _without_fillers(self._to_inputs(batch), batch.get("valid"))
            self._size = len(batch.get("index", next(iter(inputs.values()))))
            sizes = self._from_all_processes(self._size) * self._is_counted
            numbers = self._from_all_processes(self._batch_numbers[step - 1])
            self._batch_of_sample.append(numbers.repeat_interleave(sizes))
            self.samples += int(sizes.sum())
            self.is_last = step == self._length
            yield inputs

    def _from_all_processes(self, number: int) -> torch.Tensor:
        return self._accelerator.gather(
            torch.tensor([number], device=self._accelerator.device)
        ).cpu()

    def gather(self, data: Any) -> Any:
        """Join all ranks' tensors along their first axes, whose lengths may differ."""
        if self._loss_is_next:  # `Trainer` has repeated it for a batch of another size.
            data, self._loss_is_next = data[:1].repeat(self._size), False
        return _map_arrays(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)
        if accelerator.num_processes == 1:
            return tensor
        lengths = self._from_all_processes(len(tensor)) * self._is_counted
        parts = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def add_loss(self, loss: torch.Tensor, labels: Any) -> None:
        """Add a batch's mean loss. It weighs as many as the batch has labels, or else samples."""
        if weight := int((labels != IGNORED).sum()) if _is_coded(labels) else self._size:
            self._loss_and_weight += float(loss) * weight, weight
        self._loss_is_next = True

    def mean_loss(self) -> float:
        """Return the mean over all ranks, which must all call this."""
        own = torch.tensor(self._loss_and_weight[None], dtype=torch.float32)
        each = self._accelerator.gather(own.to(self._accelerator.device)).cpu()
        loss, weight = each[self._is_counted].sum(0)
        return float(loss / weight)

    def in_epoch_order(self, data: Any) -> Any:
        """Put arrays that were gathered step by step into the order of the epoch's batches."""
        if self._is_counted.sum() == 1:
            return data
        order = torch.cat(self._batch_of_sample).argsort(stable=True).numpy()
        return _map_arrays(lambda array: array[order] if len(array) == len(order) else array, data)


def _without_fillers(inputs: dict[str, Any], valid: Any) -> dict[str, Any]:
    """Make the loss ignore the fillers of `Sets`, if there are labels for each cell of a set."""
    labels = inputs.get("labels")
    if not isinstance(valid, torch.Tensor) or not _is_coded(labels):
        return inputs
    if valid.ndim != 2 or labels.shape[:2] != valid.shape:
        return inputs
    is_filler = ~valid.reshape(*valid.shape, *[1] * (labels.ndim - 2))
    return inputs | {"labels": labels.masked_fill(is_filler, IGNORED)}


def _is_coded(labels: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point()


def _rewind(loader: Loader) -> None:
    """Go to the start of the first epoch, even after a resume from a checkpoint in that epoch."""
    loader._epochs.cursor.forget_loaded_state()
    loader.set_epoch(0)


def _map_arrays(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _map_arrays(function, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_map_arrays(function, value) for value in data)
    return function(data) if isinstance(data, np.ndarray | torch.Tensor) else data
