"""The population for `Sets`: each class is a group, and what the plan draws from it are sets."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardify._core.lazy import cached_property
from shardify._sampling.population import Population


@dataclass(frozen=True, eq=False, kw_only=True)
class SetPopulation(Population):
    """A group's entries number its sets. Which samples make a set is up to orders/sets.py.

    A group's code is its row of `loader.groups`, and `classes` has the groups' names.

    Attributes:
        set_size: The samples in a set.
        short: What becomes of a group's last, short set: "repeat", "pad" or "drop".
        samples: The groups' samples. Its classes are those of this population, in order.
        controls: The controls, whose classes are the *matches*: the values of the `match` columns.
        run_matches: For each run of `samples`, the index of its match in `controls.codes`.
        rated_classes: The names of the classes that `ratios` weighs: the groups whose values are
            all known, or the values of `balance_by`.
        rated_codes: For each group's code, the code of its rated class, or -1.
        is_balanced_by: Whether the groups of a rated class weigh the same, and not by their sizes.
        options: What a state records of the user's `Sets`, as JSON values.
    """

    set_size: int
    short: str
    samples: Population
    controls: Population | None
    run_matches: np.ndarray
    rated_classes: Sequence[Hashable]
    rated_codes: np.ndarray
    is_balanced_by: bool
    options: Mapping[str, Any]

    @property
    def sample_count(self) -> int:
        return len(self.samples) + (0 if self.controls is None else len(self.controls))

    @property
    def samples_per_draw(self) -> int:
        return self.set_size * (1 if self.controls is None else 2)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.samples.digest.encode())
        if self.controls is not None:
            # The controls share the samples' table, which may be large.
            digest.update(replace(self.controls, table=None).digest.encode())
            digest.update(self.run_matches.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def run_groups(self) -> np.ndarray:
        """The group of each run of `samples`."""
        return np.repeat(np.arange(len(self.codes)), np.diff(self.samples.first_runs))

    def all_positions(self) -> np.ndarray:
        own = self.samples.all_positions()
        return own if self.controls is None else np.union1d(own, self.controls.all_positions())

    def rated(self) -> Population:
        """Return the sets by rated class."""
        codes, starts = self.rated_codes[self.codes], self.run_starts[self.first_runs[:-1]]
        classes, naming = self.rated_classes, self.naming
        return Population.from_runs(classes, codes, starts, self.sizes, naming=naming)

    def group_weights(self, rated_weights: np.ndarray) -> np.ndarray:
        """Return each group's weight, given one for each class of `rated()`."""
        rated = np.unique(self.rated_codes[self.codes], return_inverse=True)[1]
        portions = np.ones(len(rated)) if self.is_balanced_by else self.sizes
        return rated_weights[rated] * portions / np.bincount(rated, portions)[rated]

    def run_shares(self, shares: np.ndarray) -> np.ndarray:
        """Return the share of the valid samples drawn that each run gives, given the groups'."""
        sizes = self.samples.sizes
        valid_in_a_set = np.minimum(sizes / self.sizes, self.set_size)
        by_run = (shares * valid_in_a_set / sizes)[self.run_groups] * self.samples.run_counts
        return by_run / by_run.sum()

    def controls_by_group(self) -> np.ndarray:
        """Return how many controls match at least one sample of each group."""
        assert self.controls is not None
        count = len(self.controls.codes)
        groups, matches = np.divmod(np.unique(self.run_groups * count + self.run_matches), count)
        return np.bincount(groups, self.controls.sizes[matches]).astype(np.int64)
