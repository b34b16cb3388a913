"""Turning a value of `ratios=` into a weight for each class of a population."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from shardify._core.errors import InputError, listing, suggest
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._sampling.policies import Nested, Ratios, Subtree
from shardify._sampling.population import Naming, Population
from shardify._sampling.set_population import SetPopulation
from shardify._schema.classes import display


def weigh(ratios: Ratios, population: Population, *, allow_absent: bool = False) -> np.ndarray:
    """Return a weight for each class. Only "natural" gives the unlabelled samples any.

    The caller has already unwrapped a `Schedule` or a `MaxRepeats`. With `allow_absent`, a mapping
    may give weight to classes that have no samples here.
    """
    if isinstance(population, SetPopulation):
        rated = weigh(ratios, population.rated(), allow_absent=allow_absent)
        return population.group_weights(rated)
    if ratios == "natural":
        return population.sizes.astype(float)
    labelled = population.labelled
    if not labelled.any():
        raise InputError("None of these samples has a label, so only ratios='natural' draws any.")
    codes, sizes = population.codes[labelled], population.sizes[labelled].astype(float)
    weights = np.zeros(len(labelled))
    if isinstance(ratios, Mapping):
        counts = np.zeros(len(population.classes))
        counts[codes] = sizes
        weights[labelled] = _KeyMatcher(population, counts).weigh(ratios, allow_absent)[codes]
    elif isinstance(ratios, Nested):
        weights[labelled] = _nested([population.classes[code] for code in codes.tolist()])
    else:  # A function of the sizes, or "balanced".
        weights[labelled] = _apply(ratios, sizes) if callable(ratios) else 1
    if not weights.any():
        raise InputError("These ratios give weight to no class that has samples here.")
    return weights


def _apply(function: Callable[[np.ndarray], Any], sizes: np.ndarray) -> np.ndarray:
    """Call a policy or a user's function on the class sizes, and check what it returns."""
    result = function(sizes)
    problem = (
        f"ratios={function!r} was given an array of {counted(len(sizes), 'class size')}, and must "
        "return as many finite weights, 0 or more. It returned"
    )
    try:
        weights = np.asarray(result, float)
    except (TypeError, ValueError):
        raise InputError(f"{problem} {result!r:.200}.") from None
    if weights.shape != sizes.shape:
        raise InputError(f"{problem} the shape {weights.shape}.")
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise InputError(f"{problem} {listing(weights[bad].tolist(), 3)}.")
    return weights


def _nested(names: list[Hashable]) -> np.ndarray:
    """Return weights that are equal over the first column, then over the second inside each."""
    paths = [name if isinstance(name, tuple) else (name,) for name in names]
    weights = np.ones(len(paths))
    for level in range(max(map(len, paths))):
        branches = Counter(path[:level] for path in {path[: level + 1] for path in paths})
        weights /= [branches[path[:level]] for path in paths]
    return weights


def _text(name: Hashable) -> str:
    return display(tuple(map(str, name))) if isinstance(name, tuple) else str(name)


class _KeyMatcher:
    """Matches the keys of a ratios mapping to classes. Its arrays are indexed by class code."""

    def __init__(self, population: Population, counts: np.ndarray) -> None:
        self._population, self._classes, self._counts = population, population.classes, counts
        self._codes = {name: code for code, name in enumerate(self._classes)}

    def weigh(self, ratios: Mapping[Any, float], allow_absent: bool) -> np.ndarray:
        """Return the weights. Plain names come first, then subtrees, and "*" takes the rest."""
        weights = np.full(len(self._counts), np.nan)  # NaN until a key takes the class.
        keys: dict[int, Hashable] = {}
        for key, weight in ratios.items():
            if key == "*" or isinstance(key, Subtree):
                continue
            code = self._find(key)
            if code in keys:
                raise InputError(f"ratios names one class twice: {keys[code]!r} and {key!r}.")
            if weight and not self._counts[code] and not allow_absent:
                raise InputError(
                    f"ratios asks for the class {key!r}, which has no samples here (in this split, "
                    "after any filter). Give it 0, or leave it out."
                )
            keys[code], weights[code] = key, weight
        subtrees = [key for key in ratios if isinstance(key, Subtree)]
        for key, codes in self._assign_to_subtrees(subtrees, np.isnan(weights)).items():
            if ratios[key] and not codes and not allow_absent:
                raise InputError(
                    f"ratios asks for {key!r}, but no samples here are under it, apart from any "
                    "that a more specific name takes. Give it 0, or leave it out."
                )
            weights[codes] = float(ratios[key]) * self._counts[codes] / self._counts[codes].sum()
        unnamed = np.flatnonzero(np.isnan(weights) & (self._counts > 0)).tolist()
        if unnamed and "*" not in ratios:
            raise InputError(
                f"ratios has no weight for {listing(self._classes[c] for c in unnamed)}. Name each "
                "class, or add '*': 0 to leave the rest out, or '*': 1 to give each that weight."
            )
        weights[unnamed] = ratios.get("*", 0)
        return weights

    @cached_property
    def _naming(self) -> Naming | None:
        return self._population.naming() if self._population.naming else None

    @cached_property
    def _texts(self) -> dict[str, int]:
        return {_text(name): code for code, name in enumerate(self._classes)}

    @cached_property
    def _aliases(self) -> Mapping[str, tuple[int, ...]]:
        return self._naming.aliases() if self._naming else {}

    def _find(self, key: Hashable) -> int:
        """Return the code of the class that a key names: as it is, as text, or by an alias."""
        if key in self._codes:
            return self._codes[key]
        # A shard set's class names are text, but people write the labels 0 and 1 as numbers.
        text = _text(key)
        if text in self._texts:
            return self._texts[text]
        codes = self._aliases.get(text, ())
        if len(codes) > 1:
            raise InputError(
                f"ratios names {key!r}, which could be any of the classes "
                f"{listing(self._classes[code] for code in codes)}. Use those names."
            )
        if not codes:
            known = [*self._classes, *self._aliases]
            raise InputError(f"ratios names {key!r}, which is not a class. {suggest(key, known)}")
        return codes[0]

    def _assign_to_subtrees(
        self, keys: list[Subtree], free: np.ndarray
    ) -> dict[Subtree, list[int]]:
        """Return each subtree's classes. A `free` class goes to the smallest that holds it."""
        if not keys:
            return {}
        if self._naming is None:
            raise InputError(f"ratios names {keys[0]!r}, but these labels have no hierarchy.")
        under = {key: frozenset(self._naming.subtree(key.term)) for key in keys}
        holders: dict[int, list[Subtree]] = {}
        for key in sorted(keys, key=lambda key: len(under[key])):
            for code in under[key]:
                if free[code] and self._counts[code]:
                    holders.setdefault(code, []).append(key)
        owned: dict[Subtree, list[int]] = {key: [] for key in keys}
        checked = set()
        for code, (inner, *outers) in sorted(holders.items()):
            for outer in outers:
                if (inner, outer) not in checked and not under[inner] < under[outer]:
                    raise InputError(
                        f"The class {self._classes[code]!r} is under both {inner!r} and {outer!r}, "
                        "and neither is more specific. Give it a ratio of its own, or drop one."
                    )
                checked.add((inner, outer))
            owned[inner].append(code)
        return owned
