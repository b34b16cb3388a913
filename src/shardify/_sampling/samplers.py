"""Samplers for a user's own map-style `Dataset`. They follow the same plan as the loader.

They import no torch: a `DataLoader` needs only `__iter__` and `__len__`.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardify._core.errors import InputError, note, warn
from shardify._core.placeholders import is_placeholder
from shardify._core.public import public
from shardify._core.units import by_number, counted
from shardify._released_pickles import restore_progress
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import Plan
from shardify._sampling.policies import Ratios
from shardify._sampling.population import Population
from shardify._sampling.ranks import RankLookup
from shardify._sampling.state import Cursor
from shardify._schema.classes import UNKNOWN

if TYPE_CHECKING:
    import pandas as pd


class _Sampler:
    """What the two samplers share: the plan, the cursor and the methods that use them."""

    def __init__(self, labels: Any, sampling: SamplingOptions, ranks: RankLookup) -> None:
        self._set_up(Population.from_labels(*encode_labels(labels)), sampling, ranks)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "_given_rank" not in attributes:
            vars(self).update(attributes)
            return
        # Release 0.1 pickled it. Build it again, from its population and its options.
        plan, ranks = attributes["_plan"], RankLookup(*attributes["_given_rank"])
        self._set_up(plan.population, SamplingOptions(**vars(plan.sampling)), ranks)
        restore_progress(self, attributes["_cursor"])

    def _set_up(self, population: Population, sampling: SamplingOptions, ranks: RankLookup) -> None:
        self._plan = Plan(population, sampling)
        self._cursor = Cursor(["labels"], partial(_same_plan, self._plan))
        self._ranks = ranks
        for message in self._plan.warnings().values():
            warn(message)
        if None not in ranks.given:
            len(self)  # This refuses an epoch that the ranks cannot share.

    def __len__(self) -> int:
        return self._cursor.length(self._ranks()[1])

    @property
    def classes(self) -> Sequence[Hashable]:
        """The distinct labels, sorted: the order of `summary` and `class_weights`."""
        return self._plan.population.classes

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Without it, each iteration is the next epoch."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the progress so far. A `DataLoader` with workers reads ahead of your loop."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)

    def summary(self) -> "pd.DataFrame":
        """Return each class's size, share, draws and repeats in the current epoch."""
        return self._cursor.plan().summary(self._cursor.epoch)

    def class_weights(self) -> np.ndarray:
        """Return weights for a loss, which undo whatever imbalance the ratios leave."""
        return self._cursor.plan().class_weights(self._cursor.epoch)

    def _batches(self) -> Iterator[list[int]]:
        rank, world_size = self._ranks()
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
        sampling = SamplingOptions(
            batch_size=batch_size,
            classes_per_batch=classes_per_batch,
            **_balancing(shuffle, ratios, epoch_size, epoch_fraction),
            seed=seed,
            drop_last=drop_last,
        )
        super().__init__(labels, sampling, RankLookup(rank, world_size))

    @property
    def sampler(self) -> Self:
        """The sampler itself, because Lightning calls `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches()


@public
class DistributedBalancedSampler(_Sampler):
    """Indices at exact class ratios over each epoch, for `DataLoader(dataset, sampler=...)`.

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
        sampling = SamplingOptions(
            batch_size=1,
            whole_steps=True,
            **_balancing(shuffle, ratios, epoch_size, epoch_fraction),
            seed=seed,
            drop_last=drop_last,
        )
        super().__init__(labels, sampling, RankLookup(rank, world_size))

    def __iter__(self) -> Iterator[int]:
        extra = len(self) * self._ranks()[1] - len(self._plan.population)
        if extra > 0 and not self._plan.sampling.shuffle:
            warn(
                f"To give every rank equally many, {counted(extra, 'sample')} "
                f"{by_number(extra, 'is', 'are')} given again. To count each sample once, use "
                "BalancedBatchSampler(labels, batch_size=..., shuffle=False)."
            )
        for (index,) in self._batches():
            yield index


def _same_plan(plan: Plan, parts: int) -> Plan:
    """Stand in for `lambda parts: plan`, which could not be pickled."""
    return plan


def _balancing(
    shuffle: bool, ratios: Ratios, epoch_size: int | str | None, epoch_fraction: float | None
) -> dict[str, Any]:
    """Return the options that apply: with `shuffle=False`, the other three are ignored."""
    given = {"ratios": ratios, "epoch_size": epoch_size, "epoch_fraction": epoch_fraction}
    if shuffle:
        return {"shuffle": shuffle, **given}
    note("With shuffle=False the sampler does not balance: it gives every sample, in order.")
    for name, value in given.items():
        if value is not None and not (isinstance(value, str) and value in ("balanced", "natural")):
            warn(f"With shuffle=False the sampler ignores {name}: it gives every sample, in order.")
    return {"shuffle": shuffle}


def encode_labels(labels: Any) -> tuple[list[Hashable], np.ndarray]:
    """Return the sorted classes, and each sample's class code.

    Several columns make joint classes, which are tuples. A missing value, a placeholder such as
    "unknown", and -1 are no class, and get the code -1.
    """
    columns = [_encode_column(column) for column in _columns(labels)]
    if len(columns) == 1:
        return columns[0]
    known = np.flatnonzero(np.logical_and.reduce([codes != UNKNOWN for _, codes in columns]))
    joint, firsts = np.zeros(len(known), np.int64), known
    for values, codes in columns:
        combined = joint * len(values) + codes[known]
        _, firsts, joint = np.unique(combined, return_index=True, return_inverse=True)
    parts = [[values[code] for code in codes[known[firsts]]] for values, codes in columns]
    result = np.full(len(columns[0][1]), UNKNOWN)
    result[known] = joint
    return list(zip(*parts, strict=True)), result


def _columns(labels: Any) -> list[Any]:
    """Return the labels, in whatever container they came, as a list of pandas columns."""
    import pandas as pd

    problem = "labels must hold one label, or one row of labels, for each sample of the dataset"
    if not isinstance(labels, Iterable) or isinstance(labels, str | bytes | Mapping | Set):
        raise InputError(f"{problem}, not be a {type(labels).__name__}.")
    if isinstance(labels, pd.DataFrame):
        frame = labels
    elif isinstance(labels, pd.Series | pd.Index | pd.Categorical):
        frame = pd.DataFrame({0: pd.Series(labels)})
    elif hasattr(labels, "__array__"):
        array = np.asarray(labels)
        if array.ndim not in (1, 2):
            raise InputError(f"{problem}, not have the shape {array.shape}.")
        frame = pd.DataFrame(array)
    else:
        # Use plain values: tensors are hashed by identity, so each would be a class of its own.
        rows = [v.tolist() if hasattr(v, "tolist") else v for v in labels]
        widths = {len(row) for row in rows if isinstance(row, list | tuple)}
        if len(widths) > 1:
            raise InputError(
                f"{problem}, but its rows have from {min(widths)} to {max(widths)} labels. A "
                "sample has one class: choose one label for each."
            )
        frame = pd.DataFrame(rows)
    if frame.empty:
        raise InputError(f"{problem}, and is empty.")
    return [column for _, column in frame.items()]


def _encode_column(column: Any) -> tuple[list[Hashable], np.ndarray]:
    """Return one column's classes, with numbers sorted before text, and its codes."""
    try:
        codes, uniques = column.factorize()
    except TypeError as error:
        raise InputError(f"Labels must be numbers, text or tuples of them ({error}).") from None
    values = uniques.tolist()
    if set(values) == {-1, 1}:
        warn("The label -1 means unknown, and is no class. For two classes, use 0 and 1.")
    kept = [i for i, v in enumerate(values) if v != UNKNOWN and not is_placeholder(v, "")]
    kept.sort(key=lambda i: (0, values[i]) if isinstance(values[i], Real) else (1, str(values[i])))
    lookup = np.full(len(values) + 1, UNKNOWN, np.int32)
    lookup[kept] = np.arange(len(kept))
    return [values[i] for i in kept], lookup[codes]
