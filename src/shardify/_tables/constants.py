"""Finding, a block at a time, the columns of a table that one of its columns determines.

In a screen, the class determines the drug and the plate. A table with a row for each class can then
stand in for one with a row for each cell.
"""

from typing import Any

import numpy as np
import pandas as pd


class ConstantColumns:
    """Tracks the columns whose value is the same in all rows that have the same `key`.

    The key is a column of small integers, from -1 up. All blocks must have the same dtypes.
    """

    def __init__(self, key: str, columns: list[Any]) -> None:
        self._key, self._examples = key, list[pd.DataFrame]()
        self._is_seen = np.zeros(0, bool)
        # For each column that may still be constant, its value for each key plus 1.
        self._values: dict[Any, np.ndarray | None] = dict.fromkeys(c for c in columns if c != key)

    @property
    def columns(self) -> list[Any]:
        """The columns that are constant so far."""
        return list(self._values)

    def add(self, block: pd.DataFrame) -> None:
        keys = block[self._key].to_numpy(np.intp) + 1
        size = max(int(keys.max(initial=0)) + 1, len(self._is_seen))
        self._is_seen = _grown(self._is_seen, size)
        unseen = np.flatnonzero(~self._is_seen[keys])
        new, firsts = np.unique(keys[unseen], return_index=True)
        firsts, self._is_seen[new] = unseen[firsts], True
        for name, by_key in list(self._values.items()):
            values = _comparable(block[name])
            by_key = self._values[name] = _grown(values[:0] if by_key is None else by_key, size)
            by_key[new] = values[firsts]
            if not np.array_equal(by_key[keys], values, equal_nan=values.dtype.kind == "f"):
                del self._values[name]
        if len(new):
            self._examples.append(block[[self._key, *self._values]].iloc[firsts])

    def table(self) -> pd.DataFrame:
        """Return a row for each key that occurs, with the key and the constant columns."""
        columns = [self._key, *self._values]
        return pd.concat([example[columns] for example in self._examples], ignore_index=True)


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])


def is_cheap_to_compare(dtype: Any) -> bool:
    is_number = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return is_number or isinstance(dtype, pd.CategoricalDtype)


def _comparable(column: pd.Series) -> np.ndarray:
    """Return an array whose items are equal where the column's values are the same."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.codes
    if is_cheap_to_compare(column.dtype):
        return column.to_numpy()
    return column.astype(object).map(repr).to_numpy(object)
