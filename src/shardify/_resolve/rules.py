"""The options that refer to obs, checked against it and evaluated on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import ResolveOptions, SplitOptions
from shardify._resolve.splits.given import TEST, VAL
from shardify._resolve.splits.groups import Groups
from shardify._resolve.splits.splitter import Splitter, check_options
from shardify._schema.schema import Schema
from shardify._tables.expressions import Expression


def columns_named(options: ResolveOptions) -> list[str]:
    """The obs columns that filters and splits refer to."""
    splits = options.splits
    columns = [*splits.split_by, *splits.test_by, *filter(None, [splits.split_column])]
    for text in filter(None, (options.filters.where, splits.val_where, splits.test_where)):
        try:
            columns += Expression(text).columns
        except InputError:
            continue  # It is reported where it is evaluated.
    return columns


@dataclass(frozen=True)
class Rules:
    """In a dry run, an option that has a problem is reported and then ignored."""

    samples: InputSamples
    schema: Schema
    problems: Problems

    def matches(self, text: str | None, flag: str) -> np.ndarray | None:
        """Whether each input row satisfies an option's expression."""
        if text is not None:
            with self.problems.tolerated():
                expression = Expression(text)
                if self.samples.require(expression.columns, flag, self.problems):
                    return np.asarray(expression.evaluate(self.samples.obs, self.schema), bool)
        return None

    def splitter(
        self,
        options: SplitOptions,
        seed: int,
        defaults: Sequence[str | None],
        existing: pd.DataFrame | None,
        remarks: Diagnostics,
    ) -> Splitter:
        """`defaults` are the sources' own split columns, and `existing` the appended-to obs."""
        own = list(dict.fromkeys(filter(None, defaults)))
        if options == SplitOptions():
            if own:
                remarks.notes.append(f"Splits: the inputs' own, from {listing(own)}.")
            return Splitter(self.samples, options, seed, defaults=defaults)
        if own and options.split_column not in own:
            remarks.warnings.append(
                f"The split options replace the inputs' own splits, in {listing(own)}."
            )
        with self.problems.tolerated():
            check_options(options, appending=existing is not None)
        column = [options.split_column] if options.split_column else []
        usable = self.samples.require(column, "--split-column", self.problems)
        usable &= self.samples.require(options.split_by, "--split-by", self.problems)
        usable &= self.samples.require(options.test_by, "--test-by", self.problems)
        matches = {}
        for split, text, flag in (
            (TEST, options.test_where, "--test-where"),
            (VAL, options.val_where, "--val-where"),
        ):
            if (found := self.matches(text, flag)) is not None:
                matches[split] = found
            usable &= text is None or found is not None
        if not usable:
            return Splitter(self.samples, SplitOptions(), seed)
        wanted = {VAL: options.split_by, TEST: options.test_by or options.split_by}
        made = {c: Groups.of(self.samples.obs, c, existing) for c in set(wanted.values()) if c}
        groups = {split: made[columns] for split, columns in wanted.items() if columns}
        return Splitter(self.samples, options, seed, matches, groups)
