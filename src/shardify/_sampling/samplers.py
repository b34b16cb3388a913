"""Samplers for a map-style `Dataset`, on the loader's plan. They need no torch themselves."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardify._core.errors import note, warn
from shardify._core.public import public
from shardify._sampling.labels import encode_labels
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.policies import Ratios
from shardify._sampling.population import Population
from shardify._sampling.ranks import find_rank
from shardify._sampling.state import Cursor

if TYPE_CHECKING:
    import pandas as pd


class _Sampler:
    def __init__(
        self, labels: Any, rank: int | None, world_size: int | None, **arguments: Any
    ) -> None:
        sampling = SamplingOptions(**arguments)
        self._plan = Plan(Population.from_labels(*encode_labels(labels)), sampling)
        self._cursor = Cursor(["labels"], partial(_same_plan, self._plan))
        self._given_rank = rank, world_size
        self._found_rank: tuple[int, int] | None = None
        for remark in self._plan.remarks():
            warn(remark)
        if rank is not None and world_size is not None:
            len(self)

    def __len__(self) -> int:
        return self._cursor.length(self._rank[1])

    @property
    def classes(self) -> Sequence[Hashable]:
        """The distinct labels, sorted: the order of `summary` and `class_weights`."""
        return self._plan.population.classes

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Without it, each iteration is the next epoch."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after what was last handed over, which a `DataLoader`'s workers run ahead."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)

    def summary(self) -> "pd.DataFrame":
        """Each class's size, share, draws and repeats in the current epoch."""
        return self._cursor.plan().summary(self._cursor.epoch)

    def class_weights(self) -> np.ndarray:
        """Weights for a loss, that undo whatever imbalance the ratios leave."""
        return self._cursor.plan().class_weights(self._cursor.epoch)

    @property
    def _rank(self) -> tuple[int, int]:
        """Rank and world size. A process that seems alone looks again each time."""
        found = self._found_rank or find_rank(*self._given_rank)
        if found[1] > 1:
            self._found_rank = found
        return found

    def _steps(self) -> Iterator[list[int]]:
        rank, world_size = self._rank
        start, steps = self._cursor.begin(world_size), 0
        for window in self._cursor.plan(start).windows(start.progress, rank, world_size):
            indices = window.positions.tolist()
            for first, stop in pairwise(window.offsets.tolist()):
                steps += 1
                self._cursor.reach(start, world_size, steps)
                yield indices[first:stop]


@public
class BalancedBatchSampler(_Sampler):
    """Batches of indices at exact class ratios, for `DataLoader(dataset, batch_sampler=...)`.

    `labels` has a label of any type for each sample; rows of several make joint classes. With
    `classes_per_batch=P`, every batch has P distinct classes and `batch_size / P` samples of each.
    The other arguments, and the guarantees, are those of `wds_loader`.

    >>> sampler = BalancedBatchSampler(list("aaaaaabbcc"), batch_size=4, classes_per_batch=2)
    >>> [len(batch) for batch in sampler]
    [4, 4, 4]
    """

    def __init__(
        self,
        labels: Any,
        *,
        batch_size: int,
        classes_per_batch: int | None = None,
        ratios: Ratios = "balanced",
        epoch_size: int | str | None = None,
        epoch_fraction: float | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            labels,
            rank,
            world_size,
            batch_size=batch_size,
            classes_per_batch=classes_per_batch,
            **_balancing(shuffle, ratios, epoch_size, epoch_fraction),
            seed=seed,
            drop_last=drop_last,
        )

    @property
    def sampler(self) -> Self:
        """Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        return self._steps()


@public
class DistributedBalancedSampler(_Sampler):
    """Indices at exact class ratios an epoch, for `DataLoader(dataset, sampler=...)`.

    As with torch's `DistributedSampler`, every rank gets equally many: the epoch is rounded up to
    a multiple of the world size, or down with `drop_last`. `shuffle=False` does not balance.

    >>> labels = list("aaaaaaab")
    >>> sorted(labels[index] for index in DistributedBalancedSampler(labels))
    ['a', 'a', 'a', 'a', 'b', 'b', 'b', 'b']
    """

    def __init__(
        self,
        labels: Any,
        *,
        ratios: Ratios = "balanced",
        epoch_size: int | str | None = None,
        epoch_fraction: float | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            labels,
            rank,
            world_size,
            batch_size=1,
            whole_steps=True,
            **_balancing(shuffle, ratios, epoch_size, epoch_fraction),
            seed=seed,
            drop_last=drop_last,
        )

    def __iter__(self) -> Iterator[int]:
        extra = len(self) * self._rank[1] - len(self._plan.population)
        if extra > 0 and not self._plan.sampling.shuffle:
            warn(
                f"To give every rank equally many, {extra} samples are given again. To count each "
                "once, use BalancedBatchSampler(labels, batch_size=..., shuffle=False)."
            )
        for (index,) in self._steps():
            yield index


def _same_plan(plan: Plan, parts: int) -> Plan:
    return plan


def _balancing(
    shuffle: bool, ratios: Ratios, epoch_size: int | str | None, epoch_fraction: float | None
) -> dict[str, Any]:
    given = {"ratios": ratios, "epoch_size": epoch_size, "epoch_fraction": epoch_fraction}
    if shuffle:
        return {"shuffle": shuffle, **given}
    note("With shuffle=False the sampler does not balance: it gives every sample, in order.")
    for name, value in given.items():
        if value is not None and not (isinstance(value, str) and value in ("balanced", "natural")):
            warn(f"With shuffle=False the sampler ignores {name}: it gives every sample, in order.")
    return {"shuffle": shuffle}
