"""Finding each sample's row of the table: by the sample's name, or by its value in a column."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.blocks import code_type
from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.labels.obs_tables import find_key_column, match_keys, source_names
from shardify._resolve.labels.tables import (
    are_numbers,
    find_name_column,
    find_sources,
    is_name_header,
    names_in,
)
from shardify._store.obs.codes import numbered_texts, recoded
from shardify._store.obs.table import StoredObs
from shardify._tables.parquet import BLOCK_ROWS
from shardify._tables.user_tables import is_unnamed
from shardify._tables.values import text
from shardify._write.annotation.keys import Joined, are_same, as_keys, join, with_prefix
from shardify._write.annotation.table import GivenTable
from shardify._write.annotation.values import MANY_VALUES, first_distinct

_SAMPLE_ROWS = 2000
_NO_REPEATS = np.empty((0, 2), np.int64)


class Match(NamedTuple):
    """`entries` and `repeats` are those of `Joined`. `keys` are the columns that were joined on."""

    keys: list[str]
    entries: np.ndarray
    repeats: np.ndarray


def match_rows(obs: StoredObs, table: GivenTable, on: str | None, scratch: Path) -> Match:
    """Join the table to obs, and report how much of each was used."""
    if not len(table):
        raise InputError(f"There are no rows in {table.name}. Add a row for each sample or key.")
    match = _by_name(obs, table, scratch) if on is None else _by_column(obs, table, on, scratch)
    used, has_row = np.zeros(len(table) + 1, bool), match.entries >= 0
    for start in range(0, len(obs), BLOCK_ROWS):
        used[match.entries[start : start + BLOCK_ROWS]] = True
    matched, used_rows = int(np.count_nonzero(has_row)), int(np.count_nonzero(used[:-1]))
    if not matched:
        stored = obs.read([on] if on else [], np.arange(min(len(obs), 100)), index=True)
        ours, theirs = stored[on] if on else stored.index, table.head[match.keys[0]]
        remedy = "Spell them alike" if on else "Give it the names in obs, or join with --on COL"
        raise InputError(
            f"No sample's {repr(on) if on else 'name'} has a row in {table.name}. The table has "
            f"{_examples(theirs)}, and the shard set has "
            f"{_examples(ours)}. {remedy}."
        )
    if on is None and used_rows < matched:
        raise _ambiguous(obs, table, match.entries, matched - used_rows)
    message = f"{matched:,} of {counted(len(obs), 'sample')} have a row in {table.name}"
    message += f", by {match.keys[0]!r}." if on or not is_name_header(match.keys[0]) else "."
    if unused := len(table) - used_rows - len(match.repeats):
        message += f" It has {counted(unused, 'row')} for no sample."
    if matched == len(obs):
        note(message)
    else:
        first = obs.read([on] if on else [], np.array([has_row.argmin()]), index=True)
        whose = f", whose {on!r} is {_examples(first[on])}" if on else ""
        warn(f"{message} The first without one is {listing(first.index)}{whose}.")
    return match


def _examples(keys: pd.Series | pd.Index) -> str:
    return listing(map(text, keys.dropna().unique()[:3])) or "none"


def _by_name(obs: StoredObs, table: GivenTable, scratch: Path) -> Match:
    key = _name_column(obs, table)
    has_source = "_source" in table.head.columns
    inputs = [source for part in obs.catalog.manifest.parts for source in part.sources]
    # Inputs of different parts may share a name, and the table cannot tell those apart.
    numbers, names = pd.factorize(np.array([source.name for source in inputs], object))
    ends = np.cumsum([source.samples for source in inputs])

    def stored_keys() -> Iterator[pa.Array]:
        for rows, frame in obs.blocks([], index=True):
            own = numbers[ends.searchsorted(np.arange(rows.start, rows.stop), "right")]
            yield with_prefix(own, as_keys(frame.index)) if has_source else as_keys(frame.index)

    def table_keys() -> Iterator[pa.Array]:
        for block in table.blocks([key, "_source"] if has_source else [key]):
            keys = as_keys(block[key])
            yield with_prefix(source_numbers(block["_source"]), keys) if has_source else keys

    if has_source:
        spellings = pd.concat(b["_source"].drop_duplicates() for b in table.blocks(["_source"]))
        spellings = spellings.astype(object).drop_duplicates()
        meant = find_sources(spellings, list(names), table.name)

    def source_numbers(values: pd.Series) -> np.ndarray:
        return np.asarray(meant[pd.Index(spellings).get_indexer(values.astype(object))])

    if len(table) == len(obs) and are_same(table_keys(), stored_keys()):
        # The rows are those of obs, so even a name that several samples share is no puzzle.
        joined = Joined(np.arange(len(obs), dtype=code_type(len(obs) - 1)), _NO_REPEATS)
    else:
        joined = join(stored_keys(), len(obs), table_keys(), len(table), scratch)
    return Match([key, *["_source"] * has_source], *joined)


def _name_column(obs: StoredObs, table: GivenTable) -> str:
    """Return the column that holds the samples' names, judging by the table's first rows."""
    head = table.head.iloc[:_SAMPLE_ROWS].drop(columns="_source", errors="ignore")
    if head.columns.empty:
        raise InputError(f"There is no column of samples' names in {table.name}. Add one.")
    columns = [column for _, column in head.items() if column.dtype.kind not in "bf"]
    cells = pa.concat_arrays([as_keys(head.columns), *map(as_keys, columns)]).drop_null()
    found: set[str] = set()
    for _, frame in obs.blocks([], index=True):
        is_there = pc.is_in(as_keys(frame.index), cells).to_numpy(False)
        found.update(frame.index[is_there].astype(str))
    headers = [*table.index, *filter(None, [frame.index.name])]
    meant = [column for column in head if column in headers or is_name_header(column)]
    names = pd.Index(sorted(found), dtype=object)
    texts = head.astype(object).map(text, na_action="ignore")
    # Numbers that obs has a column for, such as `_row`, are no rivals of a column meant for names.
    stored = [c for c in head if meant and c in obs.columns and c not in meant]
    texts = texts.drop(columns=[c for c in stored if are_numbers(names_in(texts[c], names))])
    if any(len(names_in(column, names)) or name in found for name, column in texts.items()):
        key = find_name_column(texts, names, table.name, headers)
        values = names_in(texts[key], names)
    else:  # The first rows may be those of samples that were filtered out.
        key = (meant or head.columns)[0]
        values = texts[key].dropna().to_numpy()
    if key in meant:
        return key
    if key in found:
        raise InputError(
            f"{table.name} starts with the sample {key!r}, not with a header. Add one."
        )
    if len(values) and are_numbers(values):
        raise InputError(
            f"The numbers in {key!r} of {table.name} could equal samples' names by chance, so rows "
            "are not matched by them. Put the names in a column called 'cell', or in a "
            "DataFrame's index, as set_axis(shards.obs.index) does for rows in the order of obs. "
            "Or join with --on COL."
        )
    return key


def _ambiguous(obs: StoredObs, table: GivenTable, entries: np.ndarray, count: int) -> InputError:
    """Describe a row of the table that several samples have matched."""
    ordered = np.sort(entries)
    shared = ordered[1:][((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).argmax()]
    samples = obs.read(["_source"], np.flatnonzero(entries == shared)[:2], index=True)
    remedy = "Give a row for every sample, in the order of obs"
    if samples["_source"].nunique() > 1:
        remedy = "Add a _source column that names each row's input"
    return InputError(
        f"The name {listing(samples.index[:1])} in {table.name} could mean several samples, of "
        f"{listing(samples['_source'].unique())}. In all, {counted(count, 'sample')} would share a "
        f"row with another. {remedy}."
    )


def _by_column(obs: StoredObs, table: GivenTable, on: str, scratch: Path) -> Match:
    some = first_distinct(frame[on] for _, frame in obs.blocks([on]))
    diagnostics = Diagnostics()
    key = find_key_column(table.head, on, some.tolist(), table.name, diagnostics)
    diagnostics.emit()
    table_keys = (as_keys(block[key]) for block in table.blocks([key]))
    if len(some) > MANY_VALUES:
        stored_keys = (as_keys(frame[on]) for _, frame in obs.blocks([on]))
        return Match([key], *join(stored_keys, len(obs), table_keys, len(table), scratch))

    # With few keys, each is looked up once. In a small table, `007` then also matches 7.
    keys, codes = numbered_texts(obs, on, None)
    if table.is_whole and len(table) <= MANY_VALUES:
        spelled = table.head[key].astype(object).fillna("")
        if on == "_source":
            spelled = source_names(spelled, keys, table.name)
        values = table.head.drop(columns=[c for c in table.head if is_unnamed(c) and c != key])
        values = values.drop(columns=key) if values.shape[1] > 1 else values
        rows = np.array(match_keys(keys, spelled, values, table.name), np.int64)
        repeats = _NO_REPEATS
    else:
        wanted = [as_keys(pd.Series(keys, dtype=object))]
        rows, repeats = join(wanted, len(keys), table_keys, len(table), scratch)
    return Match([key], recoded(codes, rows, len(table)), repeats)
