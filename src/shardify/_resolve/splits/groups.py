"""The groups of `--split-by` and `--test-by`: which one each sample is in."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from shardify._core.blocks import code_type, count_codes, row_blocks
from shardify._resolve.labels.classes import joint_codes
from shardify._resolve.outcome import Existing
from shardify._resolve.splits.combinations import Combinations
from shardify._resolve.splits.methods import TRAIN
from shardify._schema.classes import SPLITS, UNKNOWN
from shardify._tables.block_table import BlockTable
from shardify._tables.values import text_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Groups:
    """The groups of some columns, matched by value across inputs and appends.

    Args:
        separator: If given, each value of the one column is a combination of members.
        controls: The values that are no members of a combination.

    Attributes:
        columns: The obs columns whose values, taken together, make a group.
        codes: Each input row's group, or -1 where a value is missing or a placeholder.
        values: Groups by columns. A number for the group's value, which no other column uses.
        stored: bool, groups by splits. Whether the group has stored samples in the split.
        combinations: With a `separator`, the groups' members.
    """

    def __init__(
        self,
        obs: BlockTable,
        columns: tuple[str, ...],
        existing: Existing | None,
        separator: str | None = None,
        controls: Collection[str] = (),
    ) -> None:
        stored = existing.groups if existing and set(columns) <= set(existing.groups) else None
        names = [_group_names(obs, stored, column) for column in columns]
        codes = joint_codes(names)
        count = int(codes.max(initial=-1)) + 1
        self.combinations = None
        if separator:
            self.combinations = Combinations(names[0].categories, separator, controls)
            codes = np.append(self.combinations.group_of_value, np.int32(UNKNOWN))[codes]
            count = len(self.combinations.members)
        self.columns, self.codes = columns, codes[: len(obs)].astype(code_type(count), copy=False)
        self.values = _values_by_group(names, codes, count)
        self.stored = np.zeros((count, len(SPLITS)), bool)
        if stored is not None:
            old = codes[len(obs) :]
            splits = pd.Categorical(stored["_split"], categories=SPLITS).codes
            self.stored[old[old >= 0], splits[old >= 0]] = True

    def sizes(self, mask: np.ndarray) -> np.ndarray:
        """Count the rows of `mask` in each group."""
        return count_codes(self.codes, len(self.stored), mask)[1:]

    def rows_of(self, groups: np.ndarray) -> np.ndarray:
        """Turn a mask of groups into a mask of rows."""
        return np.append(groups, False)[self.codes]

    def seen(self, train: np.ndarray) -> np.ndarray:
        """Count the members of each row's combination that are stored in train or in its mask."""
        assert self.combinations
        in_train = self.stored[:, TRAIN] | (self.sizes(train) > 0)
        return np.append(self.combinations.seen(in_train), np.int16(0))[self.codes]

    def spare_by_value(self, in_train: np.ndarray) -> np.ndarray:
        """Count, for each value, the groups of the mask `in_train` that may leave train.

        That is all but one, unless the value has only one group, as a donor in a study does.
        """
        groups = np.bincount(self.values.ravel())
        return np.bincount(self.values[in_train].ravel(), minlength=len(groups)) - (groups > 1)

    def counts_by_stratum(self, labels: np.ndarray, classes: int, mask: np.ndarray) -> "csr_array":
        """Count the rows of `mask` that have a group, by group and by class code plus one."""
        from scipy.sparse import csr_array

        counts = csr_array((len(self.stored), classes + 1), dtype=np.int64)
        for rows in row_blocks(len(mask)):
            some = mask[rows] & (self.codes[rows] >= 0)
            groups, strata = self.codes[rows][some], labels[rows][some] + 1
            counts += csr_array((np.ones(len(groups), np.int64), (groups, strata)), counts.shape)
        return counts


def _values_by_group(names: list[pd.Categorical], codes: np.ndarray, count: int) -> np.ndarray:
    if len(names) == 1:
        return np.arange(count)[:, None]
    values = np.zeros((count + 1, len(names)), np.int64)  # The last row is for the code -1.
    for rows in row_blocks(len(codes)):
        values[codes[rows]] = np.stack([name.codes[rows] for name in names], axis=1)
    return values[:-1] + np.cumsum([0, *(len(name.categories) for name in names[:-1])])


def _group_names(obs: BlockTable, stored: pd.DataFrame | None, column: str) -> pd.Categorical:
    """Return a column as text: that of the inputs, and then that of the stored groups.

    CELLxGENE's `pooled` can mean any donors, so it is no group.
    """
    text = obs.text(column)
    if stored is not None:
        text = union_categoricals([text, text_of(stored[column])])
    return text.remove_categories("pooled") if "pooled" in text.categories else text
