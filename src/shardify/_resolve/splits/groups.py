"""The groups of `--split-by` and `--test-by`, matched by value across inputs and appends."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from shardify._resolve.labels.classes import combine
from shardify._schema.classes import SPLITS
from shardify._schema.encoders import text_of


@dataclass(frozen=True)
class Groups:
    """Samples that belong in one split.

    Attributes:
        columns: Those whose values, taken together, make a group.
        codes: Each input row's group, or -1 where a value is missing or a placeholder.
        held: bool, groups by splits: where the appended-to shard set has each group.
    """

    columns: tuple[str, ...]
    codes: np.ndarray
    held: np.ndarray

    @classmethod
    def of(
        cls, obs: pd.DataFrame, columns: Sequence[str], existing: pd.DataFrame | None
    ) -> "Groups":
        if existing is None or not set(columns) <= set(existing.columns):
            codes = combine([_values(obs[column]) for column in columns])
            return cls(tuple(columns), codes, _no_splits(codes))
        codes = combine(
            [union_categoricals([_values(obs[c]), _values(existing[c])]) for c in columns]
        )
        held, old = _no_splits(codes), codes[len(obs) :]
        held[old[old >= 0], split_codes(existing)[old >= 0]] = True
        return cls(tuple(columns), codes[: len(obs)], held)


def split_codes(obs: pd.DataFrame) -> np.ndarray:
    """The position in `SPLITS` of each row of a shard set's obs."""
    return np.asarray(pd.Categorical(obs["_split"], categories=SPLITS).codes)


def _no_splits(codes: np.ndarray) -> np.ndarray:
    return np.zeros((int(codes.max(initial=-1)) + 1, len(SPLITS)), bool)


def _values(column: pd.Series) -> pd.Categorical:
    """CELLxGENE's `pooled` stands for any donors at all, so it is no group either."""
    text = text_of(column)
    text = pd.Categorical.from_codes(text.codes, categories=text.categories.astype(object))
    return text.remove_categories("pooled") if "pooled" in text.categories else text
