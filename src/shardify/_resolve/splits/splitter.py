"""Applies the split options to the kept samples.

A split column or blocks decide every sample's split. Otherwise all samples start in train, and
expressions hold theirs out first. Test is then chosen from what is left in train, and val last.

A sample's *stratum* is its class code plus one, so that samples without a label form stratum 0.
*Stored* samples are those of the shard set that is appended to.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.labels.classes import Labels, joint_codes
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import SplitOptions
from shardify._resolve.outcome import Existing
from shardify._resolve.splits import methods
from shardify._resolve.splits.grouped import Goal, hold_out_groups
from shardify._resolve.splits.methods import TEST, TRAIN, VAL
from shardify._schema.classes import SPLITS
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._tables.values import text_of


def count_by_split(codes: np.ndarray, splits: np.ndarray, size: int) -> np.ndarray:
    """Count the samples in a table with a row for each of `size` codes and a column per split."""
    cells = codes.astype(np.int64) * len(SPLITS) + splits
    return np.bincount(cells, minlength=size * len(SPLITS)).reshape(size, len(SPLITS))


def _stored_splits(existing: Existing) -> np.ndarray:
    return np.asarray(pd.Categorical(existing.obs["_split"], categories=SPLITS).codes)


class Groups:
    """The groups of `--split-by` or `--test-by`, matched by value across inputs and appends.

    Attributes:
        columns: The obs columns whose values, taken together, make a group.
        codes: Each input row's group, or -1 where a value is missing or a placeholder.
        stored: bool, groups by splits. Whether the group has stored samples in the split.
    """

    def __init__(
        self, obs: pd.DataFrame, columns: tuple[str, ...], existing: Existing | None
    ) -> None:
        if existing and not set(columns) <= set(existing.obs.columns):
            existing = None
        frames = [obs, existing.obs] if existing else [obs]
        codes = joint_codes(
            [union_categoricals([_group_names(frame[c]) for frame in frames]) for c in columns]
        )
        self.columns, self.codes = columns, codes[: len(obs)]
        self.stored = np.zeros((int(codes.max(initial=-1)) + 1, len(SPLITS)), bool)
        if existing:
            old = codes[len(obs) :]
            self.stored[old[old >= 0], _stored_splits(existing)[old >= 0]] = True


def _group_names(column: pd.Series) -> pd.Categorical:
    """Return a column as text. CELLxGENE's `pooled` can mean any donors, so it is no group."""
    text = text_of(column)
    return text.remove_categories("pooled") if "pooled" in text.categories else text


class Splitter:
    """Checks the split options against obs when built, and then splits any selection of rows.

    Attributes:
        own_columns: If no split option is given, each source's own split column or None.
        matches: For each split held out by expression, whether each input row satisfies it.
        groups: For each split held out by group, the groups.
    """

    def __init__(
        self,
        samples: InputSamples,
        sources: Sequence[Source],
        options: SplitOptions,
        seed: int,
        schema: Schema,
        existing: Existing | None,
        problems: Problems,
        diagnostics: Diagnostics,
    ) -> None:
        self.samples, self.options, self._seed = samples, options, seed
        self.own_columns: list[str | None] = []
        self.matches: dict[int, np.ndarray] = {}
        self.groups: dict[int, Groups] = {}
        self._stored = np.zeros((1, len(SPLITS)), np.int64)
        if existing:
            strata = existing.obs["_label"].to_numpy(np.int32) + 1
            self._stored = count_by_split(strata, _stored_splits(existing), len(schema.classes) + 1)

        defaults = [source.default_split() for source in sources]
        own = list(dict.fromkeys(filter(None, defaults)))
        if options == SplitOptions():
            self.own_columns = defaults
            if own:
                diagnostics.note(f"Splits: the inputs' own, from {listing(own)}.")
            return
        if own and options.split_column not in own:
            diagnostics.warn(
                f"The split options replace the inputs' own splits, in {listing(own)}."
            )
        if not existing:
            with problems.tolerated():
                _require_sizes(options)
        if not self._read_obs(schema, existing, problems):
            # A dry run goes on without splits.
            self.options, self.matches = SplitOptions(), {}

    def _read_obs(self, schema: Schema, existing: Existing | None, problems: Problems) -> bool:
        """Fill `matches` and `groups`. Return False if an option has a problem."""
        samples, options = self.samples, self.options
        usable = samples.require(filter(None, [options.split_column]), "--split-column", problems)
        usable &= samples.require(options.split_by, "--split-by", problems)
        usable &= samples.require(options.test_by, "--test-by", problems)
        for split, text in ((TEST, options.test_where), (VAL, options.val_where)):
            mask = samples.evaluate(text, f"--{SPLITS[split]}-where", schema, problems)
            if mask is not None:
                self.matches[split] = mask
            usable &= text is None or mask is not None
        if usable and options.split_by:
            self.groups[VAL] = self.groups[TEST] = Groups(samples.obs, options.split_by, existing)
        if usable and options.test_by not in ((), options.split_by):
            self.groups[TEST] = Groups(samples.obs, options.test_by, existing)
        return usable

    def stored_counts(self, classes: int) -> np.ndarray:
        """Count the stored samples by stratum and split, for a shard set of so many classes."""
        return np.pad(self._stored, ((0, classes + 1 - len(self._stored)), (0, 0)))

    def rows_by_own_column(self, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each of the sources' own split columns, with a mask of the rows that use it."""
        for column in dict.fromkeys(filter(None, self.own_columns)):
            uses = np.array([own == column for own in self.own_columns])
            yield column, uses[self.samples.source_of(rows)]

    def assign(self, rows: np.ndarray, labels: Labels) -> np.ndarray:
        """Return the int8 split of each of `rows`, given their labels with final codes."""
        samples, options = self.samples, self.options
        if options.split_column:
            return methods.splits_from_column(samples, options.split_column, rows, required=True)
        if options.split_blocks:
            return methods.splits_from_blocks(samples, options.split_blocks, rows, self._seed)
        splits = np.full(len(rows), TRAIN, np.int8)
        for column, mask in self.rows_by_own_column(rows):
            splits[mask] = methods.splits_from_column(samples, column, rows[mask], required=False)
        for split, matches in self.matches.items():
            if len(both := rows[matches[rows] & (splits != TRAIN)]):
                raise InputError(
                    f"--val-where and --test-where both hold for {counted(len(both), 'sample')}, "
                    f"such as {samples.describe(both[0])}. Make them exclude each other."
                )
            splits[matches[rows]] = split
        strata, stored = labels.codes + 1, self.stored_counts(len(labels.names))
        for split in (TEST, VAL):
            if split in self.matches:
                continue
            wanted = self._wanted(split, len(rows))
            if split in self.groups:
                self._hold_out_groups(split, wanted, rows, strata, len(stored), splits)
            elif wanted:
                pool = np.flatnonzero(splits == TRAIN)
                in_train = stored[:, TRAIN] > 0
                chosen = methods.hold_out_samples(
                    rows[pool], strata[pool], wanted, in_train, self._seed, SPLITS[split]
                )
                splits[pool[chosen]] = split
        return splits

    def amount(self, split: int) -> float:
        """Return `--val` or `--test`, or 0 if it is not given."""
        return {VAL: self.options.val, TEST: self.options.test}.get(split) or 0

    def _wanted(self, split: int, samples: int) -> int:
        """Return how many of the new samples to hold out. A count includes the stored ones."""
        amount = self.amount(split)
        if amount < 1:
            return int(amount * samples + 0.5)
        return min(max(int(amount) - int(self._stored[:, split].sum()), 0), samples)

    def _hold_out_groups(
        self,
        split: int,
        wanted: int,
        rows: np.ndarray,
        strata: np.ndarray,
        strata_count: int,
        splits: np.ndarray,
    ) -> None:
        """Move whole groups of about `wanted` samples from train to `split`, in `splits`."""
        groups, is_stored = self.groups[split], self._stored.sum(axis=0) > 0
        codes, pool = groups.codes[rows], splits == TRAIN

        # 1. A stored group keeps its split, and only the others are free to be chosen. The
        # appended entry is for code -1: a sample without a group is neither placed nor free.
        elsewhere = groups.stored[:, TRAIN] | (groups.stored[:, VAL] & (split == TEST))
        placed = pool & np.append(groups.stored[:, split] & ~elsewhere, False)[codes]
        free = pool & np.append(~groups.stored[:, split] & ~elsewhere, False)[codes]
        splits[placed] = split
        left = wanted - int(placed.sum())
        still_empty = bool(self.amount(split)) and not placed.any() and not is_stored[split]
        if not free.any() or (left <= 0 and not still_empty):
            return
        if wanted >= pool.sum() and self.amount(split) >= 1:
            splits[free] = split
            return

        # 2. Leave a group for train and a group for val, if they have no other samples.
        present = np.bincount(codes[free]) > 0
        for_train = not is_stored[TRAIN] and not (pool & ~placed & ~free).any()
        for_val = split == TEST and self.options.val and self.groups.get(VAL) is groups
        max_groups = int(present.sum()) - for_train - bool(for_val and not is_stored[VAL])
        if max_groups <= 0:
            return

        # 3. Aim at the same fraction of every class. The limit keeps val from aiming at all
        # that is left of a class that is mostly in test.
        sizes, in_pool, in_place = (
            np.bincount(some, minlength=strata_count)
            for some in (strata, strata[pool], strata[placed])
        )
        limit = in_pool * max(0.5, wanted / pool.sum())
        counts = np.minimum(sizes * (wanted / len(rows)), limit) - in_place
        goal = Goal(counts, sizes, left, int(still_empty), max_groups)
        renumbered = (np.cumsum(present, dtype=np.int32) - 1)[codes[free]]
        chosen = hold_out_groups(renumbered, strata[free], goal, self._seed, SPLITS[split])
        splits[np.flatnonzero(free)[chosen[renumbered]]] = split

    def require_filled(self, splits: np.ndarray) -> None:
        """Refuse if train, or a split that was asked for, would be empty in the whole shard set."""
        if self.options == SplitOptions():
            return
        sizes = np.bincount(splits, minlength=len(SPLITS)) + self._stored.sum(axis=0)
        blocks = self.options.split_blocks
        for split in (TRAIN, TEST, VAL):
            asked = self.amount(split) or split in self.matches or (blocks and blocks[split])
            if not sizes[split] and (asked or split == TRAIN):
                cause = self._why_empty(split, len(splits))
                raise InputError(f"The {SPLITS[split]} split would be empty: {cause}")

    def _why_empty(self, split: int, samples: int) -> str:
        options, name, kept = self.options, SPLITS[split], counted(samples, "sample")
        if options.split_column:
            return f"no sample has 'train' in the column {options.split_column!r}. Correct it."
        if options.split_blocks:
            return "the inputs are too short for --split-blocks. Give shorter blocks."
        if split == TRAIN:
            return f"the other splits take the {kept} kept. Hold out fewer."
        if split in self.matches:
            return f"--{name}-where holds for none of the {kept} kept. Correct the expression."
        if groups := self.groups.get(split):
            return (
                f"{listing(groups.columns)} gives {counted(len(groups.stored), 'group')}, and too "
                "few are left to give every split one. Group by another column, or by none."
            )
        return f"--{name} {self.amount(split):g} of {kept} comes to none. Hold out more."


def _require_sizes(options: SplitOptions) -> None:
    """Refuse a grouping without a split to hold out. An append may have one, for stored groups."""
    if options.test_by and not options.test:
        raise InputError("--test-by groups the test split: also give its size, as in --test 0.1.")
    by_expression = options.val_where or options.test_where
    if options.split_by and not (options.val or options.test or by_expression):
        raise InputError("--split-by groups the splits: also give their sizes, as in --val 0.1.")
