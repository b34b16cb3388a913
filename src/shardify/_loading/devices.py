"""The optional stages for `pin_memory=` and `device=`."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from shardify._collate.base import Collation, Collator, ShardSetInfo
from shardify._collate.collators import as_collator
from shardify._collate.dense import Dense
from shardify._collate.sparse import Sparse
from shardify._core.errors import ShardifyWarning
from shardify._loading.prefetch import Tasks


@dataclasses.dataclass(frozen=True)
class DenseOnDevice(Collator):
    """Gives sparse rows in place of `Dense`'s matrix, so that only non-zero values are copied.

    `to_device` then builds the dense matrix on the device.
    """

    dense: str | Collator

    def bind(self, context: ShardSetInfo) -> Collation:
        dense = as_collator(self.dense, context.fields)
        # Bind the user's collator too, so that errors and warnings name what the user asked for.
        collation = dense.bind(context)
        if not any(field.kind == "sparse" for field in context.fields):
            return collation
        assert isinstance(dense, Dense)
        options = {field.name: getattr(dense, field.name) for field in dataclasses.fields(dense)}
        with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
            return Sparse(**options).bind(context)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply a function to every tensor in a batch, which a transform may have nested in any way."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):  # Some, such as a `ModelOutput`, are dataclasses too.
        return _map_values(function, value)
    if isinstance(value, list | tuple):
        items = [_map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)  # `_make` builds a named tuple.
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        for field in dataclasses.fields(value):
            item = _map_tensors(function, getattr(value, field.name))
            object.__setattr__(mapped, field.name, item)
        return mapped
    if isinstance(value, Mapping):
        return _map_values(function, value)
    return value


def _map_values(function: Callable[[torch.Tensor], torch.Tensor], mapping: Any) -> Any:
    """Do `_map_tensors` for a mapping. The result has its type, or is a dict if that fails."""
    items = {key: _map_tensors(function, value) for key, value in mapping.items()}
    if type(mapping) is dict:
        return items
    with suppress(TypeError):  # A read-only mapping raises this.
        changed = copy.copy(mapping)
        for key, item in items.items():
            changed[key] = item
        return changed
    with suppress(TypeError, AttributeError, KeyError):
        rebuilt = type(mapping)(items)
        # Its constructor may take something else than the items.
        if all(rebuilt[key] is item for key, item in items.items()):
            return rebuilt
    return items


def to_device(
    batches: Generator[Any, None, None],
    device: torch.device,
    densify: bool,
    pinned: bool = False,
    set_size: int | None = None,
) -> Generator[Any, None, None]:
    """Yield the batches on the device. This runs on the training loop's thread and stream.

    Args:
        densify: Turn the sparse rows of `DenseOnDevice` into dense matrices.
        pinned: Copy without blocking. That is safe only from pinned memory, since other memory may
            be reused while the copy is still running.
        set_size: With `Sets`, the dense matrices get an axis of sets, which sparse rows lack.
    """
    move = partial(_move, device, densify, pinned, set_size)
    with closing(batches):
        for batch in batches:
            yield _map_tensors(move, batch)


def _move(
    device: torch.device, densify: bool, pinned: bool, set_size: int | None, tensor: torch.Tensor
) -> torch.Tensor:
    if not (densify and tensor.layout == torch.sparse_csr):
        return tensor.to(device, non_blocking=pinned)
    # Copy the CSR tensor's three arrays separately, since not every device supports CSR.
    # Passing `output_size` keeps `repeat_interleave` from waiting for the device.
    parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    indptr, columns, values = (part.to(device, non_blocking=pinned) for part in parts)
    rows = torch.repeat_interleave(indptr.diff(), output_size=len(values))
    dense = values.new_zeros(tensor.shape).index_put_((rows, columns), values)
    return dense.unflatten(0, (-1, set_size)) if set_size else dense


def as_current(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make the device this thread's current one for a while, if it is of a kind that has one."""
    backend = device and device.index is not None and getattr(torch, device.type, None)
    return getattr(backend, "device", nullcontext)(device)


def pin_batches(tasks: Tasks, device: torch.device | None) -> Tasks:
    """Change the tasks so that each batch is pinned by the thread that makes it."""
    # Ask for the current device now, on the training loop's thread.
    index = device.index if device else None
    index = torch.accelerator.current_device_index() if index is None else index

    def run_and_pin(run: Callable[[], Any]) -> Any:
        batches, size = run()
        # A new thread defaults to device 0. Without this, pinning would make every rank open a
        # CUDA context on that device.
        torch.accelerator.set_device_index(index)
        return _map_tensors(torch.Tensor.pin_memory, batches), size

    def pinning() -> Tasks:
        with closing(tasks):
            for task in tasks:
                run = partial(run_and_pin, task.run) if task.makes_batches else task.run
                yield task._replace(run=run)

    return pinning()
