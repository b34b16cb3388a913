"""The `SoftLabels` collator, which adds a target computed from the class and a score."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from shardify._collate.base import Collation, Collator, Samples, ShardSetInfo, check_keys
from shardify._collate.collators import as_collator
from shardify._core.errors import InputError, listing, suggest
from shardify._core.public import public
from shardify._schema.classes import UNKNOWN, ClassName


@public
@dataclass(frozen=True, kw_only=True)
class SoftLabels(Collator):
    """Add a float32 `target` to another collator's batches. It is -1 for an unlabelled sample.

    >>> collate = SoftLabels(score="block_score", targets={"neg": 0, "pos": (0.5, 1)})

    Attributes:
        score: A field that holds one number for each sample.
        targets: For each class, a constant, or a pair `(a, b)` for `a + (b - a) * score`. `"*"`
            stands for the classes that are not named.
        collate: The collator for the fields.
    """

    score: str
    targets: Mapping[ClassName, float | tuple[float, float]]
    collate: str | Collator = "dense"

    def __post_init__(self) -> None:
        if not isinstance(self.targets, Mapping):
            raise InputError(f"targets must map classes to targets, not {self.targets!r}.")
        for name, target in self.targets.items():
            ends = _ends(target)
            if len(ends) != 2 or not all(isinstance(x, Real) and math.isfinite(x) for x in ends):
                raise InputError(
                    f"The target of {name!r} must be a number or a pair of them, not {target!r}."
                )

    def bind(self, info: ShardSetInfo) -> Collation:
        self._check_score(info)
        check_keys(["target"], info)
        low, high = self._by_class(info.classes)
        rise = high - low
        inner = as_collator(self.collate, info.fields).bind(info)

        def collate(samples: Samples) -> dict[str, Any]:
            batch, labels = inner.collate(samples), samples.labels
            slopes = rise[labels]
            # A class with a constant target may lack scores, and their NaN must not spread.
            scores = np.where(slopes != 0, _scores(batch[self.score]), 0)
            if not np.isfinite(scores).all():
                name = info.classes[labels[~np.isfinite(scores)][0]]
                raise InputError(
                    f"A sample of class {name!r} has no finite {self.score!r} to compute its "
                    "target from. Correct the input, or give the class a constant target."
                )
            return batch | {"target": (low[labels] + slopes * scores).astype(np.float32)}

        return replace(inner, collate=collate, padding={**inner.padding, "target": UNKNOWN})

    def _check_score(self, info: ShardSetInfo) -> None:
        fields = {field.name: field for field in info.fields}
        if self.score not in fields:
            raise InputError(
                f"The score {self.score!r} is not among the fields being loaded. "
                + suggest(self.score, fields)
            )
        field = fields[self.score]
        if field.kind != "array" or set(field.shape) - {1} or np.dtype(field.dtype).kind == "c":
            raise InputError(
                f"The score {self.score!r} must be one real number for each sample, but it is "
                f"{field.kind}, of shape {field.shape}. Name another field."
            )

    def _by_class(self, classes: tuple[ClassName, ...]) -> np.ndarray:
        """Return each class's targets at the scores 0 and 1, as two rows. Label -1 is last."""
        known = {*classes, "*"}
        for name in self.targets:
            if name not in known:
                raise InputError(f"targets names {name!r}, not a class. {suggest(name, classes)}")
        targets = [self.targets.get(name, self.targets.get("*")) for name in classes]
        if unnamed := [name for name, t in zip(classes, targets, strict=True) if t is None]:
            raise InputError(f"targets leaves out {listing(unnamed)}. Name them, or add '*'.")
        return np.array([_ends(target) for target in [*targets, UNKNOWN]], np.float64).T


def _ends(target: object) -> tuple[Any, ...]:
    """Return a target as a pair: its values at the scores 0 and 1."""
    return tuple(target) if isinstance(target, tuple | list) else (target, target)


def _scores(entry: np.ndarray | list[np.ndarray | None]) -> np.ndarray:
    """Return a batch's scores as a flat array, with NaN for a sample that has none."""
    if isinstance(entry, list):
        return np.array([np.nan if score is None else score.item() for score in entry])
    return entry.reshape(-1)
