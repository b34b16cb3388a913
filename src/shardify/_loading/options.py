"""The groups of `wds_loader`'s options that say what a batch holds and how the loader runs.

The other two groups are `Selection` (which samples) and `SamplingOptions` (in what order).
`wds_loader` documents each option.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardify._collate.base import Collator
from shardify._core.errors import InputError, warn
from shardify._loading.sets.batches import SetShaper
from shardify._sampling.policies import is_whole
from shardify._stats.variable_genes import HighlyVariable

Genes = Iterable[str] | HighlyVariable | None


def checked_names(argument: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the distinct names in an argument that takes one name or a list of them."""
    if given is None:
        return ()
    if isinstance(given, set | frozenset):
        raise InputError(f"{argument} is a set, whose order differs from run to run. Pass a list.")
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} is a name or a list of names, not {given!r:.200}.")
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True, eq=False)
class BatchOptions:
    """What a batch holds. Once checked, `obs` and any `fields` are tuples of names."""

    collate: str | Collator
    genes: Genes
    obs: Any
    fields: Any
    decode: Any
    field_transforms: Mapping[str, Any] | None
    sample_transform: Callable[..., dict[str, Any]] | None
    transform: Callable[..., Any] | None
    output: str
    sets: SetShaper | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "obs", checked_names("obs", self.obs))
        if self.fields is not None:
            object.__setattr__(self, "fields", checked_names("fields", self.fields))
            if not self.fields:
                raise InputError("fields is empty. Name some, or leave it out.")
        if isinstance(self.genes, set | frozenset):
            raise InputError(
                "genes is a set, whose order differs from run to run. Pass sorted(genes)."
            )
        if not isinstance(self.genes, Iterable | HighlyVariable | None):
            raise InputError(
                f"genes is a list of ids or symbols, or HighlyVariable(n), not {self.genes!r}."
            )
        if not isinstance(self.field_transforms, Mapping | None):
            raise InputError(
                f"field_transforms maps fields' names to functions, not {self.field_transforms!r}."
            )
        if self.sample_transform is not None and not callable(self.sample_transform):
            raise InputError(f"sample_transform is a function, not {self.sample_transform!r}.")
        if self.transform is not None and not callable(self.transform):
            raise InputError(f"transform is a function of the batch, not {self.transform!r}.")
        if self.output not in ("torch", "numpy"):
            raise InputError(f"output is 'torch' or 'numpy', not {self.output!r}.")

    @property
    def has_per_sample_steps(self) -> bool:
        return bool(self.decode or self.field_transforms) or self.sample_transform is not None


@dataclass(frozen=True)
class RuntimeOptions:
    """How the loader runs. Once checked, `device` is a `torch.device`, or None for the host."""

    rank: int | None
    world_size: int | None
    num_workers: int
    threads: int | None
    in_memory: bool
    pin_memory: bool
    device: Any

    def __post_init__(self) -> None:
        _check_count("num_workers", self.num_workers, least=0)
        if self.threads is not None:
            _check_count("threads", self.threads, least=1)
        if self.in_memory not in (True, False):
            raise InputError(f"in_memory is True or False, not {self.in_memory!r}.")
        if type(self.pin_memory) is not bool:
            raise InputError(f"pin_memory is True or False, not {self.pin_memory!r}.")
        if self.pin_memory and not _can_pin():
            warn("pin_memory=True has no effect: torch has no accelerator here that pins memory.")
            object.__setattr__(self, "pin_memory", False)
        object.__setattr__(self, "device", _checked_device(self.device))


def _check_count(name: str, value: int, least: int) -> None:
    if not is_whole(value) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _can_pin() -> bool:
    return torch.accelerator.is_available() and not torch.backends.mps.is_available()


def _checked_device(name: Any) -> torch.device | None:
    try:
        device = torch.device("cpu" if name is None else name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={name!r} names no torch device: {error}") from None
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "is_available") and not backend.is_available():
        raise InputError(f"device={name!r} is not available to torch here. Leave device= out.")
    return None if device == torch.device("cpu") else device
