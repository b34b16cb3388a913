"""Pinning batches, and moving them to a device."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Generator, MutableMapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardify._collate.base import Collation, Collator, ShardSetInfo
from shardify._collate.collators import as_collator
from shardify._collate.matrices import Dense, Sparse
from shardify._core.errors import InputError, ShardifyWarning
from shardify._loading.prefetch import PrefetchTask

HOST = torch.device("cpu")


def checked_device(name: Any) -> torch.device | None:
    """None for the host, where batches already are."""
    try:
        device = torch.device(HOST if name is None else name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={name!r} names no torch device: {error}") from None
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "is_available") and not backend.is_available():  # type: ignore[union-attr]
        raise InputError(f"device={name!r} is not available to torch here. Leave device= out.")
    return None if device == HOST else device


def can_pin() -> bool:
    return torch.accelerator.is_available() and not torch.backends.mps.is_available()


@dataclass(frozen=True)
class DenseOnDevice(Collator):
    """Gives sparse rows where `Dense` would give a matrix, for `Move` to fill in."""

    dense: str | Collator

    def bind(self, context: ShardSetInfo) -> Collation:
        dense = as_collator(self.dense, context.fields)
        # Bound in any case, so that errors and warnings speak of what the user asked for.
        collation = dense.bind(context)
        if not any(field.kind == "sparse" for field in context.fields):
            return collation
        assert isinstance(dense, Dense)
        options = {field.name: getattr(dense, field.name) for field in dataclasses.fields(dense)}
        with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
            return Sparse(**options).bind(context)


def _each_tensor(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A transform may have made the batch any nest of containers."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed: Any = copy.copy(value)
        changed.update((key, _each_tensor(change, item)) for key, item in value.items())
        return changed
    if isinstance(value, list | tuple):
        items = [_each_tensor(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(
                changed, field.name, _each_tensor(change, getattr(value, field.name))
            )
        return changed
    return value


@dataclass(frozen=True)
class Move:
    """A stage from batches to batches on the device. It runs on the consumer's thread and stream.

    Attributes:
        pinned: Only a copy from pinned memory may still be running when the batch is let go.
    """

    device: torch.device
    densify: bool
    pinned: bool = False

    def __call__(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        with closing(batches):
            for batch in batches:
                yield _each_tensor(self._moved, batch)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (self.densify and tensor.layout == torch.sparse_csr):
            return tensor.to(self.device, non_blocking=self.pinned)
        # Plain tensors cross, since not every device has CSR. No step here waits for the device.
        indptr, columns, values = map(
            self._moved, (tensor.crow_indices(), tensor.col_indices(), tensor.values())
        )
        rows = torch.repeat_interleave(indptr.diff(), output_size=len(values))
        return values.new_zeros(tensor.shape).index_put_((rows, columns), values)


def pin(
    jobs: Generator[PrefetchTask, None, None], index: int
) -> Generator[PrefetchTask, None, None]:
    """A stage that has each batch pinned by the thread that makes it."""

    def pinned(run: Callable[[], Any]) -> Any:
        batch, size = run()
        # A new thread starts on device 0, and every rank would open a context there.
        torch.accelerator.set_device_index(index)
        return _each_tensor(torch.Tensor.pin_memory, batch), size

    with closing(jobs):
        for job in jobs:
            yield job._replace(run=partial(pinned, job.run)) if job.delivers else job
