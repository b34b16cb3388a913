"""From a user's labels, of any type, to classes and codes."""

from collections.abc import Hashable, Iterable, Mapping, Set
from numbers import Real
from typing import Any

import numpy as np

from shardify._core.errors import InputError, warn
from shardify._schema.classes import UNKNOWN, is_placeholder


def encode_labels(labels: Any) -> tuple[list[Hashable], np.ndarray]:
    """The sorted classes, and each sample's code. Several columns make joint classes, as tuples.

    A missing value, a placeholder and -1 are no class, and get the code -1.
    """
    columns = [_encode_column(column) for column in _columns(labels)]
    if len(columns) == 1:
        return columns[0]
    known = np.flatnonzero(np.logical_and.reduce([codes != UNKNOWN for _, codes in columns]))
    joint, firsts = np.zeros(len(known), np.int64), known
    for values, codes in columns:
        combined = joint * len(values) + codes[known]
        _, firsts, joint = np.unique(combined, return_index=True, return_inverse=True)
    parts = [[values[code] for code in codes[known[firsts]]] for values, codes in columns]
    result = np.full(len(columns[0][1]), UNKNOWN)
    result[known] = joint
    return list(zip(*parts, strict=True)), result


def _columns(labels: Any) -> list[Any]:
    import pandas as pd

    problem = "labels must hold one label, or one row of labels, for each sample of the dataset"
    if not isinstance(labels, Iterable) or isinstance(labels, str | bytes | Mapping | Set):
        raise InputError(f"{problem}, not be a {type(labels).__name__}.")
    if isinstance(labels, pd.DataFrame):
        frame = labels
    elif isinstance(labels, pd.Series | pd.Index | pd.Categorical):
        frame = pd.DataFrame({0: pd.Series(labels)})
    elif hasattr(labels, "__array__"):
        array = np.asarray(labels)
        if array.ndim not in (1, 2):
            raise InputError(f"{problem}, not have the shape {array.shape}.")
        frame = pd.DataFrame(array)
    else:
        # A tensor is hashed by its identity, which would make every sample a class.
        rows = [v.tolist() if hasattr(v, "tolist") else v for v in labels]
        widths = {len(row) for row in rows if isinstance(row, list | tuple)}
        if len(widths) > 1:
            raise InputError(
                f"{problem}, but its rows have from {min(widths)} to {max(widths)} labels. A "
                "sample has one class: choose one label for each."
            )
        frame = pd.DataFrame(rows)
    if frame.empty:
        raise InputError(f"{problem}, and is empty.")
    return [column for _, column in frame.items()]


def _encode_column(column: Any) -> tuple[list[Hashable], np.ndarray]:
    try:
        codes, uniques = column.factorize()
    except TypeError as error:
        raise InputError(f"Labels must be numbers, text or tuples of them ({error}).") from None
    values = uniques.tolist()
    if set(values) == {-1, 1}:
        warn("The label -1 means unknown, and is no class. For two classes, use 0 and 1.")
    kept = [i for i, v in enumerate(values) if v != UNKNOWN and not is_placeholder(v, "")]
    kept.sort(key=lambda i: (0, values[i]) if isinstance(values[i], Real) else (1, str(values[i])))
    lookup = np.full(len(values) + 1, UNKNOWN, np.int32)
    lookup[kept] = np.arange(len(kept))
    return [values[i] for i in kept], lookup[codes]
