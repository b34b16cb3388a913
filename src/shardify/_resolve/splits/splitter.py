"""The split of each kept sample.

Expressions hold their samples out first. Then test is drawn, and val from what is left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import SplitOptions
from shardify._resolve.splits.given import TEST, TRAIN, VAL, from_blocks, from_column
from shardify._resolve.splits.grouped import Goal, hold_out_groups
from shardify._resolve.splits.groups import Groups
from shardify._resolve.splits.stratified import hold_out_samples
from shardify._schema.classes import SPLITS


def check_options(options: SplitOptions, *, appending: bool) -> None:
    """Refuse a grouping that has nothing to group."""
    if appending:
        return
    if options.test_by and not options.test:
        raise InputError("--test-by groups the test split: also give its size, as in --test 0.1.")
    by_expression = options.val_where or options.test_where
    if options.split_by and not (options.val or options.test or by_expression):
        raise InputError("--split-by groups the splits: also give their sizes, as in --val 0.1.")


def tally(strata: np.ndarray, splits: np.ndarray, count: int) -> np.ndarray:
    """Samples by stratum and split. A sample's stratum is its class code plus one."""
    cells = strata.astype(np.int64) * len(SPLITS) + splits
    return np.bincount(cells, minlength=count * len(SPLITS)).reshape(count, len(SPLITS))


@dataclass(frozen=True)
class Splitter:
    """The split options, with all that they need from obs.

    Attributes:
        matches: For a split held out by expression, whether each input row satisfies it.
        groups: For a split held out by group, the groups.
        defaults: Each source's own split column, where the user asks for no split.
    """

    samples: InputSamples
    options: SplitOptions
    seed: int
    matches: Mapping[int, np.ndarray] = field(default_factory=dict)
    groups: Mapping[int, Groups] = field(default_factory=dict)
    defaults: Sequence[str | None] = ()

    def assign(self, rows: np.ndarray, strata: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The int8 split of each row. `held` is the `tally` of the appended-to shard set."""
        options = self.options
        if options.split_column:
            return from_column(self.samples, options.split_column, rows, required=True)
        if options.split_blocks:
            return from_blocks(self.samples, options.split_blocks, rows, self.seed)
        splits = np.full(len(rows), TRAIN, np.int8)
        for column in dict.fromkeys(filter(None, self.defaults)):
            own = np.array([c == column for c in self.defaults])[self.samples.source_of(rows)]
            splits[own] = from_column(self.samples, column, rows[own], required=False)
        for split, matches in self.matches.items():
            self._refuse_overlap(rows[matches[rows] & (splits != TRAIN)])
            splits[matches[rows]] = split
        for split in (TEST, VAL):
            if split in self.matches:
                continue
            wanted = self._wanted(split, len(rows), held)
            if split in self.groups:
                self._by_group(split, wanted, rows, strata, held, splits)
            elif wanted:
                pool = np.flatnonzero(splits == TRAIN)
                trained = held[:, TRAIN] > 0
                chosen = hold_out_samples(
                    rows[pool], strata[pool], wanted, trained, self.seed, SPLITS[split]
                )
                splits[pool[chosen]] = split
        return splits

    def require_filled(self, splits: np.ndarray, held: np.ndarray) -> None:
        """Refuse a split that was asked for, and that the whole shard set would not have."""
        if self.options == SplitOptions():
            return
        sizes = np.bincount(splits, minlength=len(SPLITS)) + held.sum(axis=0)
        blocks = self.options.split_blocks
        for split in (TRAIN, TEST, VAL):
            asked = self._amount(split) or split in self.matches or (blocks and blocks[split])
            if not sizes[split] and (asked or split == TRAIN):
                raise InputError(
                    f"The {SPLITS[split]} split would be empty: {self._cause(split, len(splits))}"
                )

    def _amount(self, split: int) -> float:
        return {VAL: self.options.val, TEST: self.options.test}.get(split) or 0

    def _wanted(self, split: int, samples: int, held: np.ndarray) -> int:
        """A fraction is of the new samples. A count is for the whole shard set."""
        amount = self._amount(split)
        if amount < 1:
            return int(amount * samples + 0.5)
        return min(max(int(amount) - int(held[:, split].sum()), 0), samples)

    def _refuse_overlap(self, rows: np.ndarray) -> None:
        if len(rows):
            raise InputError(
                f"--val-where and --test-where both hold for {counted(len(rows), 'sample')}, such "
                f"as {self.samples.describe(rows[0])}. Make them exclude each other."
            )

    def _by_group(
        self,
        split: int,
        wanted: int,
        rows: np.ndarray,
        strata: np.ndarray,
        held: np.ndarray,
        splits: np.ndarray,
    ) -> None:
        groups = self.groups[split]
        codes = groups.codes[rows]
        # A group that the shard set has stays where it is. The last entry is for "no group".
        elsewhere = groups.held[:, TRAIN] | (groups.held[:, VAL] & (split == TEST))
        stays = np.append(groups.held[:, split] & ~elsewhere, False)
        is_new = np.append(~groups.held[:, split] & ~elsewhere, False)
        pool = splits == TRAIN
        placed, free = pool & stays[codes], pool & is_new[codes]
        splits[placed] = split
        left = wanted - int(placed.sum())
        first = bool(self._amount(split)) and not placed.any() and not held[:, split].any()
        if not free.any() or (left <= 0 and not first):
            return
        present = np.bincount(codes[free]) > 0
        numbers = (np.cumsum(present, dtype=np.int32) - 1)[codes[free]]
        for_train = not held[:, TRAIN].any() and not (pool & ~placed & ~free).any()
        for_val = split == TEST and self.options.val and self.groups.get(VAL) is groups
        most = int(present.sum()) - for_train - bool(for_val and not held[:, VAL].any())
        if wanted >= pool.sum() and self._amount(split) >= 1:
            splits[free] = split
        elif most > 0:
            sizes, pooled, fixed = (
                np.bincount(some, minlength=len(held))
                for some in (strata, strata[pool], strata[placed])
            )
            # However much of a class is in test already, val does not aim at the last of it.
            limit = pooled * max(0.5, wanted / pool.sum())
            counts = np.minimum(sizes * (wanted / len(rows)), limit) - fixed
            goal = Goal(counts, sizes, left, int(first), most)
            chosen = hold_out_groups(numbers, strata[free], goal, self.seed, SPLITS[split])
            splits[np.flatnonzero(free)[chosen[numbers]]] = split

    def _cause(self, split: int, samples: int) -> str:
        options, name, kept = self.options, SPLITS[split], counted(samples, "sample")
        if options.split_column:
            return f"no sample has 'train' in the column {options.split_column!r}. Correct it."
        if options.split_blocks:
            return "the inputs are too short for --split-blocks. Give shorter blocks."
        if split == TRAIN:
            return f"the other splits take all {kept}. Hold out fewer."
        if split in self.matches:
            return f"--{name}-where holds for none of the {kept} kept. Correct the expression."
        if split in self.groups:
            groups = self.groups[split]
            return (
                f"{listing(groups.columns)} gives {counted(len(groups.held), 'group')}, and too "
                "few are left to give every split one. Group by another column, or by none."
            )
        return f"--{name} {self._amount(split):g} of {kept} comes to none. Hold out more."
