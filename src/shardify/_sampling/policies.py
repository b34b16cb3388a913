"""The ratio policies: the values of `ratios=`, which say how often each class is drawn.

This file checks them when they are built. weights.py applies them to the classes of a population.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

from shardify._core.errors import InputError, suggest
from shardify._core.public import public


@public
@dataclass(frozen=True)
class Subtree:
    """A key of a ratios mapping: a term of the label's hierarchy, and all classes under it.

    They share its weight in natural proportion:
    `ratios={Subtree("T cell"): 1, Subtree("B cell"): 1, "*": 0}`.
    """

    term: str

    def __post_init__(self) -> None:
        if not isinstance(self.term, str):
            raise InputError(f"Subtree takes a term's name or id, not {self.term!r}.")

    def __repr__(self) -> str:
        return f"Subtree({self.term!r})"


@public
@dataclass(frozen=True)
class Temperature:
    """Weigh a class of `n` samples by `n ** alpha`: 1 is natural, and 0 is balanced."""

    alpha: float

    def __post_init__(self) -> None:
        if not is_number(self.alpha):
            raise InputError(f"Temperature takes a number, such as 0.5, not {self.alpha!r}.")

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        return counts ** float(self.alpha)


@public
@dataclass(frozen=True)
class Saturating:
    """Weigh a class of `n` samples by `n * scale / (n + scale)`, as scDataLoader does.

    Classes much larger than `scale` are balanced, and much smaller ones stay natural.
    """

    scale: float = 10

    def __post_init__(self) -> None:
        if not is_number(self.scale) or self.scale <= 0:
            raise InputError(f"Saturating takes a number above 0, not {self.scale!r}.")

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        return counts * float(self.scale) / (counts + float(self.scale))


@public
@dataclass(frozen=True)
class MaxSamples:
    """Draw at most `samples` of each class in an epoch. A larger class goes on in the next.

    The epoch shrinks to fit. A given `epoch_size` or `epoch_fraction` scales every class alike.
    """

    samples: int

    def __post_init__(self) -> None:
        if not is_whole(self.samples) or self.samples < 1:
            raise InputError(f"MaxSamples takes a whole number above 0, not {self.samples!r}.")

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        return np.minimum(counts, float(self.samples))


@public
@dataclass(frozen=True)
class MaxRepeats:
    """Follow `ratios`, but draw no sample more than `repeats` times an epoch.

    The draws that a small class cannot take go to the other classes.
    """

    repeats: int
    ratios: "Ratios" = "balanced"

    def __post_init__(self) -> None:
        if not is_whole(self.repeats) or self.repeats < 1:
            raise InputError(f"MaxRepeats takes a whole number above 0, not {self.repeats!r}.")
        if isinstance(self.ratios, Schedule | MaxRepeats):
            kind = type(self.ratios).__name__
            raise InputError(f"MaxRepeats cannot hold a {kind}. A Schedule can hold MaxRepeats.")
        object.__setattr__(self, "ratios", checked_ratios(self.ratios))


@public
@dataclass(frozen=True)
class Nested:
    """Balance joint classes level by level.

    With classes of (cell type, donor): equal over cell types, then equal over donors inside each.
    """


@public
class Schedule:
    """Ratios that change with the epoch.

    Give a mapping from a stage's first epoch to its ratios, a list with one entry for each epoch
    (the last entry holds from then on), or a function from the epoch to its ratios. The function
    must always give the same ratios for the same epoch.
    """

    def __init__(
        self, stages: "Mapping[int, Ratios] | Sequence[Ratios] | Callable[[int], Ratios]"
    ) -> None:
        self._function = stages if callable(stages) else None
        self._stages: dict[int, Ratios] = {}
        if callable(stages):
            return
        if isinstance(stages, Sequence) and not isinstance(stages, str):
            stages = dict(enumerate(stages))
        starts = list(stages) if isinstance(stages, Mapping) else []
        if isinstance(stages, str) or not all(map(is_whole, starts)) or min(starts, default=1) != 0:
            raise InputError(
                "Schedule takes a list of ratios, a function of the epoch, or a mapping that "
                f"starts at epoch 0, such as {{0: 'natural', 5: 'balanced'}}, not {stages!r:.200}."
            )
        self._stages = {int(e): _checked_stage(r) for e, r in sorted(stages.items())}

    def __repr__(self) -> str:
        return f"Schedule({self._function or self._stages!r})"

    def at(self, epoch: int) -> "Ratios":
        """Return the ratios of that epoch."""
        if self._function:
            return _checked_stage(self._function(epoch))
        return self._stages[max(first for first in self._stages if first <= epoch)]

    def known_starts(self) -> list[int]:
        """Return the epochs at which stages begin. For a function, only epoch 0 is known."""
        return list(self._stages) or [0]

    def spans(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut a range of epochs into ranges over which the ratios stay the same."""
        for epoch in range(first + 1, stop) if self._function else self._stages:
            if first < epoch < stop and self.at(epoch) != self.at(first):
                yield first, epoch
                first = epoch
        if first < stop:
            yield first, stop


Ratios = str | Mapping[Any, float] | Callable[[np.ndarray], Any] | MaxRepeats | Nested | Schedule
"""A callable is given the sizes of the classes that have samples, and returns their weights."""


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_whole(value: Any) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_ratios(ratios: Any) -> Ratios:
    """Return `ratios`, or refuse them if they are invalid whatever the classes.

    A mapping is copied, because the caller might change it later.
    """
    if isinstance(ratios, str):
        if ratios not in ("natural", "balanced"):
            raise InputError(
                f"There are no ratios called {ratios!r}. {suggest(ratios, ['natural', 'balanced'])}"
            )
        return ratios
    if isinstance(ratios, type):
        raise InputError(f"ratios takes an object, not its class: {ratios.__name__}(...).")
    if hasattr(ratios, "items"):
        weights = dict(ratios.items())
        for name, weight in weights.items():
            if not is_number(weight) or weight < 0:
                raise InputError(
                    f"The ratio of {name!r} is {weight!r}. A ratio is a finite number, 0 or more."
                )
        if not any(weights.values()):
            raise InputError("ratios must give some class a weight above 0.")
        return weights
    if callable(ratios) or isinstance(ratios, MaxRepeats | Nested | Schedule):
        return ratios
    raise InputError(
        "ratios takes 'natural', 'balanced', a mapping of class name to weight, a function of the "
        f"class sizes, or a policy such as Temperature(0.5), not {ratios!r:.200}."
    )


def _checked_stage(ratios: Any) -> Ratios:
    if isinstance(ratios, Schedule):
        raise InputError("A Schedule cannot hold another Schedule. List its stages in the first.")
    return checked_ratios(ratios)
