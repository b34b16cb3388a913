"""Recognising stored values in a text file, such as obs that was saved with one more column.

Text has no dtypes, and reading it trims each cell. So the stored `Erdafitinib ` comes back without
its space, and a date or the category `NA` as something else. A cell counts as unchanged if saving
the stored value and reading it again would give that cell.
"""

from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._store.obs.table import StoredObs
from shardify._tables.merging import family
from shardify._tables.user_tables import as_read
from shardify._write.annotation.keys import as_keys
from shardify._write.annotation.values import Take


def is_unchanged(obs: StoredObs, name: str, take: Take, entries: np.ndarray) -> bool:
    """Whether every sample that has a row has its stored value there. `take` gives text."""
    return all(
        (_compare(frame[name], take(entries[rows]))[0] | (entries[rows] < 0)).all()
        for rows, frame in obs.blocks([name])
    )


def with_stored_spellings(
    obs: StoredObs, name: str, take: Take, entries: np.ndarray
) -> tuple[Take, np.ndarray]:
    """Return `take` and `entries`, such that text which only reading has changed stays as stored.

    A sample whose own value comes back in another spelling gets no row, and so keeps the value.
    """
    old, new = next(obs.blocks([name]))[1][name], take(entries[:1])
    if not family(old) == family(new) == "text":
        return take, entries
    if isinstance(old.dtype, pd.CategoricalDtype) and isinstance(new.dtype, pd.CategoricalDtype):
        take = _with_categories_of(old, take)
    remaining = entries
    for rows, frame in obs.blocks([name]):
        if (respelled := _compare(frame[name], take(entries[rows]))[1]).any():
            remaining = entries.copy() if remaining is entries else remaining
            remaining[rows][respelled] = -1
    return take, remaining


def _with_categories_of(old: pd.Series, take: Take) -> Take:
    """Spell each value as the stored category that reads as it, if there is exactly one."""
    meanings = defaultdict(list)
    for category in old.cat.categories:
        meanings[as_read(category)].append(category)
    names = {read: own[0] for read, own in meanings.items() if len(own) == 1 and own[0] != read}
    return (lambda rows: take(rows).cat.rename_categories(names)) if names else take


def _compare(old: pd.Series, new: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return where the new text stands for the old value, and where so in another spelling."""
    saved = old if family(old) == "text" else old.astype(str).where(old.notna())
    ours, theirs = (as_keys(column).fill_null(b"") for column in (saved, new))
    is_exact = np.array(pc.equal(ours, theirs))
    others = ours.filter(~is_exact).dictionary_encode()
    texts = (value.decode(errors="replace") for value in others.dictionary.to_pylist())
    read = pa.array([as_read(text).encode() for text in texts], ours.type).take(others.indices)
    is_same = is_exact.copy()
    is_same[~is_exact] = np.array(pc.equal(read, theirs.filter(~is_exact)))
    # An empty text is read as a missing value.
    return is_same, is_same & (~is_exact | (old.notna().to_numpy() & new.isna().to_numpy()))
