"""Making each new obs column from the table's, and finding what it changes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._store.obs.table import StoredObs
from shardify._tables.conforming import Conformer, concatenate
from shardify._tables.merging import family
from shardify._tables.parquet import FrameReader, FrameWriter
from shardify._tables.values import text
from shardify._write.annotation.keys import as_keys
from shardify._write.annotation.matching import Match
from shardify._write.annotation.saved_text import with_stored_spellings
from shardify._write.annotation.table import GivenTable
from shardify._write.annotation.values import Take

_KINDS = {"bool": "booleans", "number": "numbers", "text": "text"}


@dataclass(frozen=True)
class NewColumn:
    """A column with a value for each row of obs, in a temporary file.

    Attributes:
        dtype: The dtype in which it is stored.
        old_dtype: That of the column which it replaces, or None.
        digests: `(old, new)` for each part, by number, in which its values change.
        kept: How many samples without a row in the table keep a value of the old column.
    """

    name: str
    file: Path
    dtype: Any
    old_dtype: Any
    digests: dict[int, tuple[str, str]]
    kept: int

    def read(self, reader: FrameReader, rows: slice) -> pd.Series:
        blocks = reader.blocks(None, rows.start, rows.stop, index=False)
        return concatenate([block[self.name] for block in blocks]).astype(self.dtype)


def make_column(
    obs: StoredObs, name: str, take: Take, table: GivenTable, match: Match, file: Path
) -> NewColumn:
    """Write the column `name` to `file`. `take` gives the table's values."""
    check_repeats(name, take, table, match)
    entries, edges = match.entries, obs.catalog.part_edges
    if table.is_text and name in obs.columns:
        take, entries = with_stored_spellings(obs, name, take, entries)
    digests: dict[int, tuple[Any, Any]] = {}
    changed, has_gaps = set[int](), False
    with FrameWriter(file) as writer:
        for rows, old, new in _old_and_new(obs, name, take, table, entries):
            writer.write(new.to_frame(name))
            has_gaps = has_gaps or new.hasnans
            part = int(edges.searchsorted(rows.start, "right")) - 1
            hashes = digests.setdefault(part, (hashlib.sha256(), hashlib.sha256()))
            for digest, values in zip(hashes, (old, new), strict=True):
                digest.update(_hashes(values).data)
            if part not in changed and not _are_same(old, new):
                changed.add(part)
    # Nullable dtypes served for the gaps. Without any, or with NaN at hand, store plain ones.
    plain = getattr(new.dtype, "numpy_dtype", None) if new.dtype.kind in "biuf" else None
    dtype = plain if plain is not None and (plain.kind == "f" or not has_gaps) else new.dtype
    short = {p: (digests[p][0].hexdigest()[:16], digests[p][1].hexdigest()[:16]) for p in changed}
    kept = _count_kept(obs, name, match.entries)
    return NewColumn(name, file, dtype, old.dtype if name in obs.columns else None, short, kept)


def _old(obs: StoredObs, name: str) -> Iterator[tuple[slice, pd.Series]]:
    """Yield the stored column by blocks. If there is none, every value is missing."""
    for rows, frame in obs.blocks([name if name in obs.columns else "_label"]):
        yield rows, frame[name] if name in frame else pd.Series(np.nan, frame.index)


def _count_kept(obs: StoredObs, name: str, entries: np.ndarray) -> int:
    """Count the stored values of the samples that have no row."""
    if name not in obs.columns or entries.min() >= 0:
        return 0
    return sum(int((old.notna() & (entries[rows] < 0)).sum()) for rows, old in _old(obs, name))


def _old_and_new(
    obs: StoredObs, name: str, take: Take, table: GivenTable, entries: np.ndarray
) -> Iterator[tuple[slice, pd.Series, pd.Series]]:
    """Yield blocks of both columns. A sample that has no row in the table keeps its old value."""
    first_old, first_new = next(_old(obs, name))[1], take(entries[entries.argmax() :][:1])
    if _fits_order(first_old, first_new):
        take = _cast(take, first_old.dtype)
        first_new = first_new.astype(first_old.dtype)
    if not (kept := _count_kept(obs, name, entries)):
        yield from ((rows, old, take(entries[rows])) for rows, old in _old(obs, name))
        return
    old_kind, new_kind = (_KINDS.get(family(column)) for column in (first_old, first_new))
    if old_kind and new_kind and old_kind != new_kind:
        raise InputError(
            f"{name!r} holds {new_kind} in {table.name}, which has no row for "
            f"{counted(kept, 'sample')} whose {name!r} holds {old_kind}. Give every sample a row, "
            "or give the column another name."
        )

    def blocks_of(is_new: int, _: object) -> Iterator[pd.Series]:
        return (take(entries[rows]) if is_new else old for rows, old in _old(obs, name))

    empties = [column.iloc[:0].to_frame(name) for column in (first_old, first_new)]
    conform = Conformer(empties, blocks_of, [name], index=False)
    for rows, old in _old(obs, name):
        both = [conform(column.to_frame(name))[name] for column in (old, take(entries[rows]))]
        picks = np.arange(len(old)) + len(old) * (entries[rows] >= 0)
        yield rows, old, concatenate(both).take(picks).reset_index(drop=True)


def _fits_order(old: pd.Series, new: pd.Series) -> bool:
    """Whether the old categories have an order, which new ones without any can take over."""
    return bool(
        getattr(old.dtype, "ordered", False)
        and getattr(new.dtype, "ordered", None) is False
        and new.cat.categories.isin(old.cat.categories).all()
    )


def _cast(take: Take, dtype: Any) -> Take:
    return lambda rows: take(rows).astype(dtype)


def check_repeats(name: str, take: Take, table: GivenTable, match: Match) -> None:
    later, first = (take(rows) for rows in match.repeats.T)
    if not later.equals(first):
        differs = as_keys(later).to_numpy(False) != as_keys(first).to_numpy(False)
        keys = table.column(match.keys[0]).iloc[match.repeats[differs, 0]].unique()
        raise InputError(
            f"There are rows in {table.name} that disagree about the {name!r} of "
            f"{listing(map(text, keys), 3)}. Keep one row for each."
        )


def _are_same(old: pd.Series, new: pd.Series) -> bool:
    """Whether the values are the same, even if a table saved as text has lost their dtype."""
    if old.dtype.kind == "f" and new.dtype.kind in "iuf":
        dtype = getattr(old.dtype, "numpy_dtype", old.dtype)
        with np.errstate(over="ignore"):
            left, right = (c.astype("float64").to_numpy().astype(dtype) for c in (old, new))
        return np.array_equal(left, right, equal_nan=True)
    return bool(as_keys(old).equals(as_keys(new)))


def _hashes(values: pd.Series) -> np.ndarray:
    """Hash each value, alike in all dtypes of numbers and in all dtypes of text."""
    comparable = values.astype("float64") if values.dtype.kind in "biuf" else values
    hashes = pd.util.hash_pandas_object(comparable, index=False).to_numpy()
    return np.where(values.isna().to_numpy(), np.uint64(0), hashes)
