"""The values of a pandas column as text, which is how classes and categories are named."""

import re
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.blocks import code_type
from shardify._core.placeholders import is_placeholder


def text(value: object) -> str:
    """Return one value as text.

    3.0 gives "3", because pandas turns a column of integers into floats if one is missing.
    """
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def dense(series: pd.Series) -> pd.Series:
    """Return a sparse column as an ordinary one, which Arrow can take, and any other as it is."""
    return series.sparse.to_dense() if isinstance(series.dtype, pd.SparseDtype) else series


def distinct(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return `(codes, values)`, such that row `i` holds `values[codes[i]]`. -1 means missing."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, values = series.array.codes, series.cat.categories
    elif series.dtype == object and pd.api.types.infer_dtype(series).startswith("mixed"):
        # Compare by repr, because hashing would take True for 1, and would fail on a list.
        codes, _ = pd.factorize(series.map(repr).where(series.notna()))
        used, first_rows = np.unique(codes, return_index=True)
        values = series.iloc[first_rows[used >= 0]]
    else:
        codes, values = pd.factorize(series)
    # Floats stay NumPy scalars: as a Python float, the float32 0.1 prints as 0.10000000149.
    return codes, list(values.to_numpy()) if values.dtype.kind == "f" else values.tolist()


def text_of(series: pd.Series) -> pd.Categorical:
    """Return a column as a categorical of text, with sorted categories that are all used.

    Missing values and placeholders become NA.
    """
    codes, values = distinct(series)
    used = np.zeros(len(values) + 1, bool)  # The extra entry takes the code -1.
    used[codes] = True
    texts = [text(value) if seen else "" for value, seen in zip(values, used, strict=False)]
    names = sorted({name for name in texts if not is_placeholder(name, str(series.name))})
    # Sort integers by value. Labels 0 to 10 then get the codes 0 to 10, as a trained model expects.
    if all(re.fullmatch("-?[0-9]{1,100}", name) for name in names):
        names.sort(key=int)
    code_of = {name: code for code, name in enumerate(names)}
    recode = np.array([*(code_of.get(name, -1) for name in texts), -1], code_type(len(names)))
    return pd.Categorical.from_codes(recode[codes], pd.Index(names, dtype=object), validate=False)


def differs(one: pd.Series, other: pd.Series) -> np.ndarray:
    """Return a bool for each row: whether `text_of` gives the two columns different values."""
    ours, theirs = text_of(one), text_of(other.rename(one.name))
    places = ours.categories.get_indexer(theirs.categories)
    return ours.codes != np.append(np.where(places < 0, -2, places), -1)[theirs.codes]
