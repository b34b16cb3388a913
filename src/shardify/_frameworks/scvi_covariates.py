"""obs columns as the covariates and labels of scvi-tools' models."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, warn
from shardify._core.placeholders import is_placeholder
from shardify._core.units import by_number, counted
from shardify._store.obs.codes import combinations
from shardify._tables.values import text, text_of

UNKNOWN_NAME = "unknown"


@dataclass(frozen=True, eq=False)
class Categories:
    """The combinations of values that occur in some obs columns.

    Codes are in order of first appearance, so an append does not change them.

    Attributes:
        codes: The code of each row.
        names: The name of each code. For one column they are its own values, with their type,
            since scvi-tools compares them with an AnnData's. Several are joined by ` | `.
        unknown: The name that missing values and placeholders share.
    """

    columns: tuple[str, ...]
    codes: np.ndarray
    names: np.ndarray
    unknown: Any = UNKNOWN_NAME

    @property
    def key(self) -> str | None:
        """The name of the one obs column in which scvi-tools expects them."""
        return " | ".join(self.columns) or None

    def with_unlabelled_last(self, category: Any) -> "Categories":
        """Give the unknown value and `category` the last code, as SCANVI does, even if unused."""
        category = self.unknown if category is None else category
        unlabelled = (text(category), text(self.unknown))
        is_known = np.array([text(name) not in unlabelled for name in _as_list(self.names)], bool)
        names = [*_as_list(self.names[is_known]), category]
        if len({isinstance(name, str) for name in names}) > 1:  # scvi-tools must sort them.
            names = list(map(text, names))
        recode = np.where(is_known, is_known.cumsum() - 1, len(names) - 1)
        codes = recode.astype(np.min_scalar_type(len(names)))[self.codes]
        return replace(self, codes=codes, names=_as_array(names), unknown=names[-1])

    def column_for(self, obs: pd.DataFrame) -> pd.Categorical:
        """Return the column `key` for another table.

        Our names come first, and then the new ones, sorted. scArches numbers them in that order.
        """
        theirs, known = categories_of(obs[list(self.columns)]), _as_list(self.names)
        ours = {text(name): name for name in known} | {text(theirs.unknown): self.unknown}
        names = [ours.get(text(name), name) for name in _as_list(theirs.names)]
        if isinstance(known[0], str):
            names = list(map(text, names))
        new = sorted({*names} - {*known}, key=lambda name: (isinstance(name, str), name))
        return pd.Categorical(names, [*known, *new])[theirs.codes]


def categories_of(frame: pd.DataFrame, argument: str | None = None) -> Categories:
    """Number the combinations of the frame's values. With `argument`, warn of unknown ones."""
    if frame.columns.empty:
        return Categories((), np.zeros(len(frame), np.uint8), np.array([0]))
    columns = [text_of(column) for _, column in frame.items()]
    for name, column in zip(frame.columns, columns, strict=True):
        if argument and (unknown := int(np.count_nonzero(column.codes < 0))):
            warn(
                f"{unknown:,} of {counted(len(frame), 'cell')} {by_number(unknown, 'has', 'have')} "
                f"no known {name!r}, so {argument} gives {by_number(unknown, 'it', 'them')} one "
                "value for the unknown."
            )
    firsts, codes = combinations(column.codes for column in columns)
    firsts, by_appearance = np.unique(firsts, return_inverse=True)
    values = [[UNKNOWN_NAME if pd.isna(v) else v for v in column[firsts]] for column in columns]
    names, unknown_name = [" | ".join(row) for row in zip(*values, strict=True)], UNKNOWN_NAME
    if len(columns) == 1:
        series = frame.iloc[:, 0]
        spellings = series[columns[0].codes < 0].drop_duplicates()
        if len(spellings) <= 1 and not spellings.hasnans:
            names, unknown_name = series.iloc[firsts].tolist(), next(iter(spellings), UNKNOWN_NAME)
    codes = by_appearance.astype(np.min_scalar_type(len(names)))[codes]
    return Categories(tuple(frame.columns), codes, _as_array(names), unknown_name)


def _as_array(names: list[Any]) -> np.ndarray:
    return pd.Series(names, dtype=object).infer_objects().to_numpy()


def _as_list(names: np.ndarray) -> list[Any]:
    """NumPy's own `tolist` would turn dates into integers."""
    return pd.Series(names).tolist()


def comparable(names: Any) -> list[str]:
    """Return categories' names as text, with one spelling for the unknown."""
    return [UNKNOWN_NAME if is_placeholder(text(name), "") else text(name) for name in names]


def continuous_values(frame: pd.DataFrame, is_used: np.ndarray | bool) -> np.ndarray:
    """Return the columns as a float32 matrix, if they are finite numbers in the rows `is_used`."""
    values = np.empty(frame.shape, np.float32)
    for number, (name, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            raise InputError(
                f"The obs column {name!r} holds {column.dtype}, not numbers. Move it from "
                "continuous_covariate_keys to categorical_covariate_keys."
            )
        values[:, number] = column.to_numpy(np.float32, na_value=np.nan)
        if missing := int(np.count_nonzero(~np.isfinite(values[:, number]) & is_used)):
            raise InputError(
                f"The continuous covariate {name!r} is missing or infinite for "
                f"{counted(missing, 'cell')}, which would make the loss NaN. Fill it in with "
                "`shardify annotate`, leave those cells out with where=, or leave it out of "
                "continuous_covariate_keys."
            )
    return values
