"""Obs columns as one small integer for each row, made a block at a time.

NumPy widens an index array to int64 before it uses it, so even look-ups go by blocks here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from shardify._core.blocks import code_type, row_blocks
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._schema.encoders import Encoder
from shardify._store.obs.table import StoredObs
from shardify._tables.values import distinct, text, text_of


class ObsInMemory:
    """A DataFrame, with those methods of `StoredObs` that this module uses."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def __len__(self) -> int:
        return len(self._frame)

    def blocks(
        self, columns: Sequence[str], *, rows: slice = slice(None)
    ) -> Iterator[tuple[slice, pd.DataFrame]]:
        yield rows, self._frame[list(columns)].iloc[rows]


Obs = StoredObs | ObsInMemory


def codes(
    obs: Obs, column: str, chosen: np.ndarray | None = None
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return a column's values as sorted text, and each row's index into them, as `text_of` does.

    A row gets -1 if its value is unknown, or if it is not `chosen`. `chosen` has a boolean for each
    row, and may end before obs does, in which case the codes end there too.
    """
    texts, numbers = numbered_texts(obs, column, chosen)
    used = np.zeros(len(texts) + 1, bool)  # The extra entry takes the number -1.
    for rows in row_blocks(len(numbers)):
        used[numbers[rows]] = True
    named = text_of(pd.Series(texts, dtype=object, name=column).where(used[:-1]))
    return tuple(named.categories), recoded(numbers, named.codes, len(named.categories))


def groups(
    obs: Obs, columns: Sequence[str], chosen: np.ndarray | None = None
) -> tuple[tuple[ClassName, ...], np.ndarray]:
    """Return the sorted combinations of the columns' values that occur, and each row's code.

    A combination is a tuple, unless there is one column. A row gets -1 if any of its values is
    unknown, or if it is not `chosen`.
    """
    values, joint = codes(obs, columns[0], chosen)
    if len(columns) == 1:
        return values, joint
    names = [(value,) for value in values]
    for column in columns[1:]:
        values, own = codes(obs, column, chosen)
        joint[own == UNKNOWN] = UNKNOWN
        keys, joint = _pairs(joint, own, 0, len(values))
        del own
        names = [(*names[key // len(values)], values[key % len(values)]) for key in keys.tolist()]
    return tuple(names), joint


def combinations(
    arrays: Iterable[np.ndarray], chosen: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Number the combinations of small integers or booleans that the `chosen` rows have.

    Returns the first row of each combination, and each row's code, which is -1 if it is not chosen.
    Unlike in `groups`, -1 in an array is a value like any other.
    """
    joint = None if chosen is None else chosen.view(np.int8) - np.int8(1)
    for array in arrays:
        low, high = int(array.min()), int(array.max())
        joint = np.zeros(len(array), np.int8) if joint is None else joint
        joint = _pairs(joint, array, low, high + 1 - low)[1]
    assert joint is not None
    first_rows = np.full(int(joint.max()) + 2, len(joint))  # The extra entry takes the code -1.
    for rows in row_blocks(len(joint)):
        np.minimum.at(first_rows, joint[rows], np.arange(rows.start, rows.stop))
    return first_rows[:-1], joint


def batch_values(obs: Obs, column: str, encoders: Mapping[str, Encoder]) -> np.ndarray:
    """Return what a batch holds of a column, for each row. Integers are as small as they can be.

    A column that has an encoder or is not numeric gives codes.
    """
    if column in encoders:
        texts, numbers = numbered_texts(obs, column, None)
        encoder = encoders[column]
        return recoded(numbers, np.array([encoder.code(value) for value in texts]), len(encoder))
    dtype = _number_type(frame[column] for _, frame in obs.blocks([column]))
    if dtype is None:
        return codes(obs, column)[1]
    missing = {"na_value": np.nan} if dtype.kind == "f" else {}
    values = np.empty(len(obs), dtype)
    for rows, frame in obs.blocks([column]):
        values[rows] = frame[column].to_numpy(dtype, **missing)
    return values


def _number_type(blocks: Iterator[pd.Series]) -> np.dtype | None:
    """Return the dtype that holds a column, if it is numeric. Missing values need a float."""
    low = high = 0
    for block in blocks:
        if block.dtype.kind not in "biuf":
            return None
        if block.dtype.kind == "f" or block.hasnans:
            is_single = block.dtype.kind == "f" and block.dtype.itemsize <= 4
            return np.dtype(np.float32 if is_single else np.float64)
        low, high = min(low, int(block.min())), max(high, int(block.max()))
    if block.dtype.kind == "b":
        return np.dtype(bool)
    return np.min_scalar_type(min(low, -high - 1)) if high < 2**63 else np.dtype(np.uint64)


def numbered_texts(
    obs: Obs, column: str, chosen: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Return a column's texts, some perhaps unused, and each row's index into them or else -1."""
    number_of: dict[str, int] = {}
    numbers = np.empty(len(obs) if chosen is None else len(chosen), np.int8)
    lookup = None
    for rows, frame in obs.blocks([column], rows=slice(len(numbers))):
        block = frame[column]
        if lookup is not None and isinstance(block.dtype, pd.CategoricalDtype):
            places = block.array.codes  # Every block has the same categories.
        else:
            places, values = distinct(block)
            found = [number_of.setdefault(text(value), len(number_of)) for value in values]
            lookup = np.array([*found, UNKNOWN])
            numbers = numbers.astype(code_type(len(number_of)), copy=False)
        numbers[rows] = lookup[places]
        if chosen is not None:
            numbers[rows][~chosen[rows]] = UNKNOWN
    return list(number_of), numbers


def recoded(numbers: np.ndarray, lookup: np.ndarray, count: int) -> np.ndarray:
    """Return `lookup[numbers]`, which are below `count`, with -1 kept. It may reuse `numbers`."""
    lookup, dtype = np.append(lookup, UNKNOWN), code_type(count)
    out = numbers if numbers.dtype == dtype else np.empty(len(numbers), dtype)
    for rows in row_blocks(len(numbers)):
        out[rows] = lookup[numbers[rows]]
    return out


def _pairs(
    left: np.ndarray, right: np.ndarray, low: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys `left * width + right - low` that occur, and each row's index there.

    Where `left` is -1, so is the index.
    """

    def keys_of(rows: slice) -> np.ndarray:
        keys = left[rows].astype(np.int64) * width + right[rows] - low
        return np.where(left[rows] == UNKNOWN, UNKNOWN, keys)

    keys = np.array([UNKNOWN], np.int64)
    for rows in row_blocks(len(left)):
        keys = pd.unique(np.concatenate([keys, keys_of(rows)]))
    index = pd.Index(np.sort(keys))
    joint = np.empty(len(left), code_type(len(keys)))
    for rows in row_blocks(len(left)):
        joint[rows] = index.get_indexer(keys_of(rows)) - 1  # The first key is UNKNOWN.
    return index.to_numpy()[1:], joint
