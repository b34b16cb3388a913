"""Applies the split options to the kept samples.

A split column or blocks decide every sample's split. Otherwise all samples start in train, and
expressions hold theirs out first. Test is then chosen from what is left in train, and val last.
Either way, the *controls*, which satisfy `--train-where`, are in train. If an append only inherits
the options, they do not apply to an input that is a shard set with splits of its own.

A sample's *stratum* is its class code plus one, so that samples without a label form stratum 0.
*Stored* samples are those of the shard set that is appended to. Arrays have an item for every input
row, and a set of rows is a mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from shardify._core.blocks import count_codes, row_blocks
from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.labels.classes import Labels
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import SplitOptions
from shardify._resolve.outcome import DROPPED, Existing
from shardify._resolve.splits import methods
from shardify._resolve.splits.group_search import Goal, hold_out_groups, random_groups
from shardify._resolve.splits.groups import Groups
from shardify._resolve.splits.methods import TEST, TRAIN, VAL
from shardify._schema.classes import SPLITS
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.stored.base import StoredInput, origins_of


def count_by_split(
    codes: np.ndarray, splits: np.ndarray, size: int, mask: np.ndarray | None = None
) -> np.ndarray:
    """Count the kept rows, or those of `mask`, by code and by split.

    The table's first row is for the code -1, and `size` rows for the other codes follow.
    """
    counts = np.zeros((size + 1) * len(SPLITS), np.int64)
    for rows in row_blocks(len(codes)):
        cells = (codes[rows].astype(np.int64) + 1) * len(SPLITS) + splits[rows]
        counted_rows = splits[rows] != DROPPED if mask is None else mask[rows]
        counts += np.bincount(cells[counted_rows], minlength=len(counts))
    return counts.reshape(size + 1, len(SPLITS))


class Splitter:
    """Checks the split options against obs when built, and then splits any selection of rows.

    Attributes:
        own_columns: If no split option is given, each source's own split column or None.
        from_shard_set: Whether each source belongs to a shard set.
        already_split: Whether each input row keeps its stored split despite inherited options.
        matches: For each split held out by expression, whether each input row satisfies it.
        groups: For each split held out by group, the groups.
        controls: With `--train-where`, whether each input row satisfies it.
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
        *,
        is_inherited: bool = False,
    ) -> None:
        self.samples, self.options, self._seed = samples, options, seed
        self.own_columns: list[str | None] = []
        self.matches: dict[int, np.ndarray] = {}
        self.groups: dict[int, Groups] = {}
        self.controls = samples.evaluate(options.train_where, "--train-where", schema, problems)
        self._stored = existing.counts if existing else np.zeros((1, len(SPLITS)), np.int64)

        self.from_shard_set = [isinstance(source, StoredInput) for source in sources]
        keeps = [is_inherited and isinstance(s, StoredInput) and s.default_split() for s in sources]
        self.already_split = np.array(keeps, bool).repeat(samples.sizes) if any(keeps) else None
        for origin in origins_of(compress(sources, keeps)):
            diagnostics.note(
                f"{origin.name} keeps its splits. To replace them, give split options."
            )
        defaults = [None if k else s.default_split() for s, k in zip(sources, keeps, strict=True)]
        defaults = [name and samples.renamed(i, name) for i, name in enumerate(defaults)]
        own = list(dict.fromkeys(filter(None, defaults)))
        if replace(options, train_where=None) == SplitOptions():
            self.own_columns = defaults
            if own:
                diagnostics.note(f"Splits: the inputs' own, from {listing(own)}.")
                for name in (one.name for one in origins_of(sources) if one.has_training_only):
                    diagnostics.note(f"{name} holds nothing out, so its samples stay in train.")
            return
        if own and options.split_column not in own:
            diagnostics.warn(
                f"The split options replace the inputs' own splits, in {listing(own)}."
            )
        if not existing:
            with problems.tolerated():
                _require_sizes(options)
        if options.combination_separator and len(options.split_by) != 1:
            message = "--combination-separator needs exactly one --split-by column, to cut up."
            problems.report(InputError(message))
            self.options = replace(options, combination_separator=None)
        if not self._read_obs(schema, existing, problems, diagnostics):
            # A dry run goes on without splits.
            self.options, self.matches = SplitOptions(), {}

    def _read_obs(
        self,
        schema: Schema,
        existing: Existing | None,
        problems: Problems,
        diagnostics: Diagnostics,
    ) -> bool:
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
            self.groups[VAL] = self.groups[TEST] = self._split_by_groups(existing, diagnostics)
        if usable and options.test_by not in ((), options.split_by):
            self.groups[TEST] = Groups(samples.obs, options.test_by, existing)
        if options.train_where:
            # A stored group that is both held out and in train has only its controls in train.
            for split, groups in self.groups.items():
                groups.stored[:, TRAIN] &= ~groups.stored[:, split]
        return usable

    def _split_by_groups(self, existing: Existing | None, diagnostics: Diagnostics) -> Groups:
        obs, columns = self.samples.obs, self.options.split_by
        if not (separator := self.options.combination_separator):
            return Groups(obs, columns, existing)
        values, controls = obs.texts(columns[0]), set(existing.control_values if existing else ())
        if self.controls is not None:
            controls.update(obs.texts(columns[0], self.controls))
        # An append needs these even if its inputs have no controls.
        diagnostics.findings["control_values"] = sorted(controls)
        groups = Groups(obs, columns, existing, separator, controls)
        assert groups.combinations
        if not existing and not any(separator in value for value in values):
            diagnostics.warn(
                f"No value of {columns[0]!r} holds {separator!r}, so none is a combination. "
                f"Check --combination-separator against {listing(values, 3)}."
            )
        if not (existing and controls) and (member := groups.combinations.probable_control()):
            diagnostics.warn(
                f"{member!r} is a member of most values of {columns[0]!r}. If it stands for the "
                f"control, --train-where must name samples whose value is {member!r}."
            )
        return groups

    def without_controls(self, kept: np.ndarray) -> np.ndarray:
        """Return the `kept` rows that do not satisfy `--train-where`."""
        return kept if self.controls is None else kept & ~self.controls

    def to_split(self, kept: np.ndarray) -> np.ndarray:
        """Return the `kept` rows that the options apply to."""
        return kept if self.already_split is None else kept & ~self.already_split

    def stored_counts(self, classes: int) -> np.ndarray:
        """Count the stored samples by stratum and split, for a shard set of so many classes."""
        return np.pad(self._stored, ((0, classes + 1 - len(self._stored)), (0, 0)))

    def rows_by_own_column(self, kept: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each of the sources' own split columns, with the `kept` rows that use it."""
        for column in dict.fromkeys(filter(None, self.own_columns)):
            uses = np.array([own == column for own in self.own_columns])
            yield column, kept & uses.repeat(self.samples.sizes)

    def assign(self, kept: np.ndarray, labels: Labels) -> np.ndarray:
        """Return the int8 split of each row, or `DROPPED`, given the labels with final codes."""
        free = self.to_split(kept)
        splits = self._assign(self.without_controls(free), labels, int(np.count_nonzero(free)))
        if self.controls is not None:
            splits[free & self.controls] = TRAIN
        if self.already_split is not None:
            rows = kept & self.already_split
            stored = methods.splits_from_column(self.samples, "_split", rows, required=False)
            np.copyto(splits, stored, where=rows)
        return splits

    def seen(self, splits: np.ndarray) -> np.ndarray | None:
        """With combinations, count the members of each row's value that occur in train."""
        groups = self.groups.get(VAL)
        return groups.seen(splits == TRAIN) if groups and groups.combinations else None

    def _assign(self, mask: np.ndarray, labels: Labels, kept: int) -> np.ndarray:
        """Split the rows of `mask`, which are no controls. Fractions are of all `kept` samples."""
        samples, options = self.samples, self.options
        splits = np.where(mask, np.int8(TRAIN), np.int8(DROPPED))
        if column := options.split_column:
            named = methods.splits_from_column(samples, column, mask, required=True)
            return np.where(mask, named, splits)
        if blocks := options.split_blocks:
            return np.where(mask, methods.splits_from_blocks(samples, blocks, self._seed), splits)
        for column, rows in self.rows_by_own_column(mask):
            named = methods.splits_from_column(samples, column, rows, required=False)
            np.copyto(splits, named, where=rows)
        for split, matches in self.matches.items():
            if (both := matches & (splits > TRAIN)).any():
                raise InputError(
                    "--val-where and --test-where both hold for "
                    f"{counted(int(both.sum()), 'sample')}, such as "
                    f"{samples.describe_first(both)}. Make them exclude each other."
                )
            splits[matches & mask] = split
        in_train = self.stored_counts(len(labels.names))[:, TRAIN] > 0
        for split in (TEST, VAL):
            if split in self.matches:
                continue
            wanted = self._wanted(split, kept)
            if split in self.groups:
                chosen = self._hold_out_groups(split, wanted, labels, splits)
                splits[self.groups[split].rows_of(chosen) & (splits == TRAIN)] = split
            elif wanted:
                chosen = methods.hold_out_samples(
                    splits == TRAIN, labels.codes, wanted, in_train, self._seed, SPLITS[split]
                )
                splits[chosen] = split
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
        self, split: int, wanted: int, labels: Labels, splits: np.ndarray
    ) -> np.ndarray:
        """Return a mask of groups to move from train to `split`, with about `wanted` samples."""
        groups, is_stored = self.groups[split], self._stored.sum(axis=0) > 0
        by_split = count_by_split(labels.codes, splits, len(labels.names))
        sizes, in_pool = by_split.sum(axis=1), by_split[:, TRAIN]
        table = groups.counts_by_stratum(labels.codes, len(labels.names), splits == TRAIN)
        group_sizes, pool = table.sum(axis=1), int(in_pool.sum())

        # 1. A stored group keeps its split, and only the others are free to be chosen.
        elsewhere = groups.stored[:, TRAIN] | (groups.stored[:, VAL] & (split == TEST))
        here = groups.stored[:, split]
        if combinations := groups.combinations:
            # So does a stored member that was held out, and it takes new combinations along.
            held_out = combinations.members_in(here) - combinations.members_in(elsewhere)
            here = here | combinations.holding(held_out)
            elsewhere = elsewhere | np.array([not members for members in combinations.members])
        placed = (group_sizes > 0) & here & ~elsewhere
        free = (group_sizes > 0) & ~here & ~elsewhere
        left = wanted - int(group_sizes[placed].sum())
        still_empty = bool(self.amount(split)) and not placed.any() and not is_stored[split]
        if not free.any() or (left <= 0 and not still_empty):
            return placed
        if wanted >= pool and self.amount(split) >= 1:
            return placed | free
        if combinations:
            in_train = elsewhere
            if self.controls is not None:
                in_train = in_train | (groups.sizes(self.controls) > 0)
            in_test = groups.stored[:, TEST] | (groups.sizes(splits == TEST) > 0)
            in_test |= placed & (split == TEST)
            chosen = combinations.hold_out(
                group_sizes * free, in_train, in_test, left, self._seed, SPLITS[split]
            )
            return placed | (free & chosen)

        # 2. Leave a group for train and a group for val, if they have no other samples.
        for_train = not is_stored[TRAIN] and group_sizes[placed | free].sum() == pool
        for_val = split == TEST and self.options.val and self.groups.get(VAL) is groups
        max_groups = int(free.sum()) - int(for_train) - bool(for_val and not is_stored[VAL])
        if max_groups <= 0:
            return placed

        # 3. Aim at the same fraction of every class. The limit keeps val from aiming at all
        # that is left of a class that is mostly in test.
        limit = in_pool * max(0.5, wanted / pool)
        in_place = table[np.flatnonzero(placed)].sum(axis=0)
        counts = np.minimum(sizes * (wanted / int(sizes.sum())), limit) - in_place
        goal = Goal(counts, sizes, left, int(still_empty), max_groups)
        table, chosen = table[np.flatnonzero(free)], placed.copy()
        is_joint, is_by_class = len(groups.columns) > 1, np.bincount(table.indices).max() == 1
        if self.controls is not None and (is_joint or is_by_class):
            # Balancing the classes would choose by size: the largest groups if each class is in
            # one group, and for every drug the same cell line if the groups are pairs.
            spare = groups.spare_by_value(free | (groups.stored[:, TRAIN] & ~here))
            chosen[free] = random_groups(
                group_sizes[free], groups.values[free], spare, goal, self._seed, SPLITS[split]
            )
        else:
            chosen[free] = hold_out_groups(table, goal, self._seed, SPLITS[split])
        return chosen

    def require_filled(self, splits: np.ndarray) -> None:
        """Refuse if train, or a split that was asked for, would be empty in the whole shard set."""
        if self.options == SplitOptions():
            return
        new = count_codes(splits, len(SPLITS))[1:]
        sizes = new + self._stored.sum(axis=0)
        blocks = self.options.split_blocks
        for split in (TRAIN, TEST, VAL):
            asked = self.amount(split) or split in self.matches or (blocks and blocks[split])
            if not sizes[split] and (asked or split == TRAIN):
                cause = self._why_empty(split, int(new.sum()))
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
            but = " and not held back by --train-where" if options.train_where else ""
            return f"--{name}-where holds for none of the {kept} kept{but}. Correct the expression."
        if groups := self.groups.get(split):
            return (
                f"{listing(groups.columns)} gives {counted(len(groups.stored), 'group')}, and too "
                "few are left to give every split one. Group by another column, or by none."
            )
        if options.train_where and self._wanted(split, samples):
            return "--train-where leaves too few samples to hold out. Narrow it."
        return f"--{name} {self.amount(split):g} of {kept} comes to none. Hold out more."


def _require_sizes(options: SplitOptions) -> None:
    """Refuse a grouping without a split to hold out. An append may have one, for stored groups."""
    if options.test_by and not options.test:
        raise InputError("--test-by groups the test split: also give its size, as in --test 0.1.")
    by_expression = options.val_where or options.test_where
    if options.split_by and not (options.val or options.test or by_expression):
        raise InputError("--split-by groups the splits: also give their sizes, as in --val 0.1.")
