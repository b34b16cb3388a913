"""Joins the tables of `--obs-table` to obs. Each row describes many samples, such as a donor's.

Only the distinct keys are compared. A sample's values are looked up when obs is read.
"""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.blocks import code_type, count_codes
from shardify._core.errors import InputError, listing, suggest
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.inherited import Inherited
from shardify._resolve.labels import tables
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._resolve.options import GIVEN_FRAMES, LabelOptions
from shardify._tables.block_table import BlockColumn, BlockTable, looked_up
from shardify._tables.conforming import Conformer, concatenate
from shardify._tables.numbers import with_numbers
from shardify._tables.text import normalize
from shardify._tables.user_tables import find_column, fold, read_table
from shardify._tables.values import distinct, text

_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_WITH_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(?:[, ][0-9]{3})+")
_ZERO_FRACTION = re.compile(r"^(-?[0-9]+)\.0+$")
_MAX_EXAMPLES = 100


def join_obs_tables(
    samples: InputSamples,
    options: LabelOptions,
    label: Sequence[str],
    other_columns: Sequence[str],
    inherited: Inherited,
    problems: Problems,
    diagnostics: Diagnostics,
) -> InputSamples:
    """Join the tables in the order given, so that one may join on a column of an earlier one.

    Args:
        label: The label's columns, if they are known yet. They always stay text.
        other_columns: The columns that other options refer to.
    """
    named = [*label, *other_columns]
    for column, path in options.obs_tables:
        message = f"The inputs have no obs column {column!r} on which to join {path}"
        with problems.tolerated():
            if column in samples.obs.columns:
                samples = _join(samples, column, path, label, named, inherited, diagnostics)
            elif path in inherited.files:
                diagnostics.warn(f"{message}, so they get none of its columns.")
            else:
                offered = [c for c in samples.obs.columns if c != "_row"]
                raise InputError(
                    f"{message}. {suggest(column, offered)} To join on the samples' names, which "
                    "are no column, give the table to --labels."
                )
    return samples


def _join(
    samples: InputSamples,
    column: str,
    path: str,
    label: Sequence[str],
    named: Sequence[str],
    inherited: Inherited,
    diagnostics: Diagnostics,
) -> InputSamples:
    # 1. Find the distinct keys. The code -1, a missing key, reads the last item of any lookup.
    codes, keys = samples.obs.distinct(column)
    sizes = np.roll(count_codes(codes, len(keys)), -1)
    keys = [key if size else "" for key, size in zip(keys, sizes.tolist(), strict=False)]

    # 2. Read the table, and find each key's row.
    stored = inherited.stored_table(column, path)
    table = stored
    if table is None:
        table = inherited.with_table_aliases(_read(path, [column, *named]), column, path)
    key_column = find_key_column(table, column, keys, path, diagnostics)
    # A row without a key, such as one of units, must not keep a column of numbers as text.
    table = table[table[key_column].notna()].reset_index(drop=True)
    table_keys = table[key_column]
    if column == "_source" and stored is None:
        table_keys = source_names(table_keys, samples.names, path)
    table = _joinable_columns(table.drop(columns=key_column), column, path, diagnostics)
    table = tables.with_named_headers(
        table, [c for c in named if c not in samples.obs.columns], path
    )
    labels = label or [c for c in table.columns if "celltype" in fold(c)]
    if stored is None:
        table = with_numbers(table, [c for c in table.columns if c not in labels], path)
        typed = {c: tables.to_obs_column(v, as_text=c in labels) for c, v in table.items()}
        table = pd.DataFrame(typed)
    rows = np.array([*match_keys(keys, table_keys, table, path), -1])

    # 3. Report the keys that found no row.
    def keys_without_row() -> list[str]:
        return [text(keys[k]) for k in np.flatnonzero(rows[:-1] < 0) if _spelling(keys[k])]

    if stored is not None:
        inherited.require_file(path, f"--obs-table {column}=FILE", "row", "key", keys_without_row())
        rows[np.isin(rows, np.flatnonzero(table.isna().all(axis=1)))] = -1  # Blank means no row.
    lacking = keys_without_row()
    matched = int(sizes[rows >= 0].sum())
    if not matched and path not in inherited.files:
        raise InputError(
            f"No {column!r} of the inputs has a row in {path}. The table has "
            f"{listing(table_keys.unique(), 3) or 'none'}, and the inputs have "
            f"{listing(lacking, 3) or 'none'}. Spell them alike, or join on another column."
        )
    _report(path, column, list(table.columns), matched, len(codes), lacking, diagnostics)

    # 4. Give each sample its key's values.
    obs, entries, joined = samples.obs, rows.astype(code_type(len(table)))[codes], {}
    for name, values in table.items():
        if name in obs.columns and all(
            _agrees(obs.series(name, block), values, entries[block]) for block in obs.row_blocks()
        ):
            samples = samples.with_columns({name: _with_gaps_filled(obs, values, entries)})
        else:
            joined[name] = looked_up(values.array, entries)
    return tables.add_columns(samples, joined, path, diagnostics)


def _read(path: str, expected: Sequence[str]) -> pd.DataFrame:
    frame = GIVEN_FRAMES.get(path)
    if frame is None:
        return read_table(path, expect=expected, header=True).rename(columns=str)
    has_keys_in_index = frame.index.name or not isinstance(frame.index, pd.RangeIndex)
    drop = not has_keys_in_index or frame.index.name in frame.columns
    frame = frame.reset_index(drop=drop, allow_duplicates=True).rename(columns=str)
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"{path} has several columns called {listing(repeated)}. Rename one.")
    return frame


def find_key_column(
    table: pd.DataFrame, column: str, keys: Sequence[Any], path: str, diagnostics: Diagnostics
) -> str:
    """Return the column named like the obs column, or else the only one with any of its keys."""
    if (found := find_column(table, [column], path, required=False)) is not None:
        return found
    wanted = {_meaning(key) for key in keys} - {""}
    if column == "_source":
        wanted |= {_meaning(name) for key in keys for name in tables.source_spellings(key)}
    holders = [c for c in table.columns if wanted & set(map(_meaning, distinct(table[c])[1]))]
    if len(holders) != 1:
        hint = f"Each of {listing(holders)} could be." if holders else suggest(column, table)
        raise InputError(f"{path} has no column {column!r}. Give its keys that header. {hint}")
    if _meaning(holders[0]) in wanted:
        raise InputError(f"{path} starts with the key {holders[0]!r}, not with a header. Add one.")
    diagnostics.note(f"{path} has no column {column!r}, so the keys are those in {holders[0]!r}.")
    return holders[0]


def source_names(values: pd.Series, names: Sequence[str], path: str) -> pd.Series:
    """Replace each path, file name or stem of an input by the input's name in `_source`."""
    values = values.map(_spelling)
    numbers = tables.find_sources(values, names, path)
    return values.where(numbers < 0, np.array(names, object)[numbers])


def _joinable_columns(
    table: pd.DataFrame, column: str, path: str, diagnostics: Diagnostics
) -> pd.DataFrame:
    if ours := [c for c in table.columns if c in OWN_COLUMNS]:
        diagnostics.note(f"{path}: not joined, since shardify uses the name: {listing(ours)}.")
    objects = [c for c in table.columns if table[c].dtype == object]
    if nested := [c for c in objects if not all(map(pd.api.types.is_scalar, table[c]))]:
        diagnostics.warn(f"{path}: not joined, since the values are lists: {listing(nested)}.")
    # The row numbers that R and pandas write would make equal rows disagree.
    unnamed = [c for c in table.columns if c == "column 1"]
    counters = [c for c in unnamed if table[c].astype(str).str.isdecimal().all()]
    table = table.drop(columns=[*ours, *nested, *counters])
    if table.columns.empty:
        raise InputError(f"{path} has keys for {column!r}, but no column to join. Add one.")
    return table


def _spelling(value: object) -> str:
    """Return a value as text without surrounding spaces. 7, 7.0 and `7.0` all give `7`."""
    return _ZERO_FRACTION.sub(r"\1", normalize(text(value)).strip())


def _meaning(value: object) -> str | Decimal:
    """Return the number that a value spells, so that `007` equals 7, or else its spelling."""
    spelling = _spelling(value)
    if _WITH_THOUSANDS.fullmatch(spelling):
        return Decimal(re.sub("[, ]", "", spelling))
    return Decimal(spelling) if _NUMBER.fullmatch(spelling) else spelling


def match_keys(
    keys: Sequence[Any], table_keys: pd.Series, table: pd.DataFrame, path: str
) -> list[int]:
    """Return each key's row, or -1. Keys match by spelling, or failing that by numeric value."""
    by_spelling: dict[str, list[int]] = {}
    by_meaning: dict[str | Decimal, list[int]] = {}
    for row, key in enumerate(table_keys.to_numpy()):
        if spelling := _spelling(key):
            by_spelling.setdefault(spelling, []).append(row)
            by_meaning.setdefault(_meaning(key), []).append(row)
    # If obs has both `1.1` and `1.10` as text, they are two names, and not one number.
    spellings = Counter(map(_meaning, {_spelling(key) for key in keys if isinstance(key, str)}))
    contents = np.column_stack([distinct(values)[0] for _, values in table.items()])
    found, disputed, differing = [], [], np.zeros(table.shape[1], bool)
    for key in keys:
        rows = by_spelling.get(_spelling(key), [])
        if not rows and spellings[_meaning(key)] < 2:
            rows = by_meaning.get(_meaning(key), [])
        if len(rows) > 1 and (differs := (contents[rows] != contents[rows[0]]).any(axis=0)).any():
            disputed.append(text(key))
            differing |= differs
        found.append(rows[0] if rows else -1)
    if disputed:
        raise InputError(
            f"{path} has rows that disagree about {listing(disputed, 3)}, in "
            f"{listing(table.columns[differing], 4)}. Keep one row for each key, or remove the "
            "columns that differ."
        )
    return found


def _agrees(own: pd.Series, values: pd.Series, entries: np.ndarray) -> bool:
    """Whether obs and the table say the same wherever both have a value."""
    (own_codes, own_values), (codes, table_values) = distinct(own), distinct(values)
    if own.dtype.kind == "f" and len(own_values) > len(values) + own[entries < 0].nunique():
        return False  # This saves going through a measurement that differs for every sample.
    numbers: dict[str | Decimal, int] = {"": -1}
    ours, theirs = (
        np.array([*(numbers.setdefault(_meaning(v), len(numbers)) for v in side), -1], np.int32)
        for side in (own_values, table_values)
    )
    ours, theirs = ours[own_codes], np.append(theirs[codes], np.int32(-1))[entries]
    return bool(((ours == theirs) | (ours < 0) | (theirs < 0)).all())


def _with_gaps_filled(obs: BlockTable, values: pd.Series, entries: np.ndarray) -> BlockColumn:
    """Return the column of obs that has the name of `values`, with those where it has none."""
    name = values.name

    def gaps(own: pd.Series, rows: slice) -> np.ndarray:
        return own.isna().to_numpy() & (entries[rows] >= 0)

    if not any(gaps(obs.series(name, rows), rows).any() for rows in obs.row_blocks()):
        return obs.readers[name]
    empties = [obs.frame(obs.row_blocks()[0], [name]).iloc[:0], values.to_frame().iloc[:0]]
    conform = Conformer(
        empties, lambda table, _: [values] if table else obs.column_blocks(name), [name], False
    )
    fillers = conform(values.reset_index(drop=True).to_frame())[name]

    def read(rows: slice) -> pd.Series:
        own = conform(obs.frame(rows, [name]))[name]
        picks = np.where(gaps(own, rows), len(own) + entries[rows].astype(int), np.arange(len(own)))
        return concatenate([own, fillers]).take(picks)

    return read


def _report(
    path: str,
    column: str,
    joined: list[str],
    matched: int,
    total: int,
    lacking: list[str],
    diagnostics: Diagnostics,
) -> None:
    diagnostics.findings.setdefault("obs_tables", []).append(
        {
            "file": path,
            "on": column,
            "columns": joined,
            "matched": matched,
            "samples": total,
            "keys_without_row": {"count": len(lacking), "examples": lacking[:_MAX_EXAMPLES]},
        }
    )
    message = (
        f"{path} gives {listing(joined)} for {matched:,} of {counted(total, 'sample')}, "
        f"by {column!r}."
    )
    if lacking:
        diagnostics.warn(
            f"{message} It has no row for {counted(len(lacking), 'key')}: {listing(lacking)}."
        )
    elif matched < total:
        diagnostics.warn(f"{message} The others have no {column!r}.")
    else:
        diagnostics.note(message)
