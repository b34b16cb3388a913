"""The user's own tables: `--labels`, joined on the sample's name, and `--rename-labels`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._tables.numbers import with_numbers
from shardify._tables.user_tables import find_column, fold, read_table

_HEADERS = ("cell", "cell_id", "cell_name", "barcode", "obs_names", "index", "name", "_source")
_LABEL_HEADERS = ("cell_type", "label")
_NUMBER = r"-?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?|[iI]nf)"
_NOT_A_NUMBER = "(?:NA|NaN|nan|n/a|N/A)"
_OLD = ("old", "old_label", "old_name", "from", "original", "original_label", "before")
_NEW = ("new", "new_label", "new_name", "to", "renamed", "replacement", "after")


def join_labels(
    samples: InputSamples,
    path: str,
    named: Sequence[str],
    label: Sequence[str],
    remarks: Diagnostics,
) -> tuple[InputSamples, list[str]]:
    """Add a table's columns to obs, and say what they are called.

    Args:
        named: The columns that options name. A header that spells one differently is that column.
        label: The label's columns, where they are known. They always stay text.
    """
    codes, names = pd.factorize(samples.obs.index.astype(str))
    table, key = _read(path, names, named, label)
    entries = _match(table, key, samples, codes, names, path)
    if ours := [c for c in table.columns if c in OWN_COLUMNS and c != "_source"]:
        remarks.notes.append(f"{path}: {listing(ours)} are names that we use, and are not joined.")
    table = table.drop(columns=[c for c in table.columns if c == key or c in OWN_COLUMNS])
    if table.columns.empty:
        raise InputError(f"{path} has names but no column to join. Add a column of labels.")
    _report(entries, table, key, samples, path, remarks)
    obs = samples.obs.copy(deep=False)
    spare = [column for column in table.columns if column not in named]
    labels = label or [c for c in table.columns if spare == [c] or "celltype" in fold(c)]
    table = with_numbers(table, [c for c in table.columns if c not in labels], path)
    for column, values in table.items():
        if column in obs.columns:
            aside = f"{column}_original"
            while aside in obs.columns or aside in table.columns:
                aside += "_"
            obs.columns = pd.Index([aside if c == column else c for c in obs.columns])
            remarks.notes.append(f"{column!r} comes from {path}. The inputs' own is {aside!r}.")
        obs[column] = _typed(values, as_text=column in labels).take(entries, allow_fill=True)
    added = tuple(c for c in obs.columns if c in table.columns or c not in samples.obs.columns)
    columns = tuple(own + added for own in samples.columns)
    return replace(samples, obs=obs, columns=columns), list(table.columns)


def _read(
    path: str, names: pd.Index, named: Sequence[str], label: Sequence[str]
) -> tuple[pd.DataFrame, str]:
    """The table, and its column of sample names."""
    expected = [name.lower() for name in (*_HEADERS, *_LABEL_HEADERS, *named)]
    table = read_table(path, expect=expected, header=True)
    table = table.rename(columns=lambda c: "_source" if str(c).lower() == "_source" else str(c))
    key = _key(table, names, path)
    if key in names and fold(key) not in map(fold, expected):
        if table.shape[1] != 2:
            raise InputError(f"{path} starts with the sample {key!r}, not with a header. Add one.")
        other = label[0] if len(label) == 1 else "label"
        columns = ["_name" if column == key else other for column in table.columns]
        table, key = read_table(path, header=False).set_axis(columns, axis=1), "_name"
    for name in named:
        column = find_column(table, [name], path, required=False)
        if column is not None and column not in (key, *named) and name not in OWN_COLUMNS:
            table = table.rename(columns={column: name})
    return table.drop_duplicates(), key


def _key(table: pd.DataFrame, names: pd.Index, path: str) -> str:
    """The column with the most distinct sample names. Its header may be one, if there is none."""

    def matches(column: str) -> float:
        found = names.get_indexer(table[column].dropna().astype(str).unique()) >= 0
        return int(found.sum()) + (column in names) / 2

    columns = [column for column in table.columns if column != "_source"]
    scores = [matches(column) for column in columns]
    if not any(scores):
        theirs = listing(table[columns[0]].dropna().iloc[:3]) if columns else ""
        raise InputError(
            f"No name in {path} is a sample's name. The table has {theirs or 'none'}, and the "
            f"inputs have {listing(names[:3])}. Give it a column that holds the names in obs."
        )
    best = [column for column, score in zip(columns, scores, strict=True) if score == max(scores)]
    usual = [column for column in best if fold(column) in map(fold, _HEADERS)]
    first, *others = usual or best
    if rivals := [column for column in others if not table[column].equals(table[first])]:
        raise InputError(
            f"{path}: each of the columns {listing([first, *rivals])} could hold the samples' "
            "names. Head the one to join on 'cell', and give the others no such name."
        )
    return str(first)


def _match(
    table: pd.DataFrame,
    key: str,
    samples: InputSamples,
    codes: np.ndarray,
    names: pd.Index,
    path: str,
) -> np.ndarray:
    """For each sample, its row of the table, or -1."""
    theirs = np.where(table[key].isna(), -1, names.get_indexer(table[key].astype(str)))
    if "_source" in table.columns:
        sources = _sources_named(table["_source"], samples.names, path)
        theirs = np.where((theirs < 0) | (sources < 0), -1, sources * len(names) + theirs)
        codes = samples.source_of(np.arange(len(codes))).astype(np.int64) * len(names) + codes
    entries = np.flatnonzero(theirs >= 0)
    index = pd.Index(theirs[entries])
    if not index.is_unique:
        repeated = table[key].iloc[entries[index.duplicated()]].unique()
        remedy = "Keep one row for each"
        if "_source" not in table.columns and len(samples.names) > 1:
            remedy += ", or add a _source column that names each row's input"
        raise InputError(f"{path} has rows that disagree about {listing(repeated, 3)}. {remedy}.")
    found = np.append(entries, -1)[index.get_indexer(codes)]
    shared = np.flatnonzero(np.bincount(found + 1)[1:] > 1)
    if len(shared):
        rows = np.flatnonzero(found == shared[0])[:2]
        apart = len(set(samples.source_of(rows))) > 1
        remedy = "Add a _source column that names each row's input"
        raise InputError(
            f"{path}: {counted(len(shared), 'name')} could mean several samples, such as "
            f"{samples.describe(rows[0])} and {samples.describe(rows[1])}. "
            f"{remedy if apart else 'Make the names in that input unique, or drop these rows'}."
        )
    return found


def _sources_named(values: pd.Series, names: Sequence[str], path: str) -> np.ndarray:
    """The position of each value's source, or -1. A file's own name or stem will do if unique."""
    meanings: dict[str, set[int]] = defaultdict(set)
    for position, name in enumerate(names):
        for spelling in (PurePath(name).name, PurePath(name).stem):
            meanings[spelling].add(position)
    meanings.update({name: {position} for position, name in enumerate(names)})
    if values.isna().any():
        raise InputError(f"{path}: _source is blank in {counted(values.isna().sum(), 'row')}.")
    codes, spellings = pd.factorize(values.astype(str))
    positions = []
    for spelling in spellings:
        # A longer path means the input whose name it ends in, and no other of that file name.
        meant = meanings.get(spelling) or {
            position for position, name in enumerate(names) if PurePath(spelling).match(name)
        }
        if len(meant) > 1:
            raise InputError(
                f"{path}: the _source {spelling!r} could mean any of "
                f"{listing(names[position] for position in sorted(meant))}. Write it in full."
            )
        positions.append(min(meant, default=-1))
    if max(positions) < 0:
        raise InputError(
            f"No _source in {path} is an input. The table has {listing(spellings, 3)}, and the "
            f"inputs are {listing(names, 3)}. Use those names."
        )
    return np.array(positions, np.int64)[codes]


def _typed(values: pd.Series, *, as_text: bool) -> Any:
    """Text becomes categories, or numbers where that merges no values and drops no zeros."""
    if values.dtype.kind in "biu":
        return pd.array(values)
    if values.dtype.kind != "O" or isinstance(values.dtype, pd.CategoricalDtype):
        return values.array
    text = pd.Categorical(values)
    spellings = text.categories.astype(str)
    if as_text or not len(spellings):
        return text
    # Only beside fractions is `NA` surely a missing number, and not a name.
    blank = spellings.str.fullmatch(_NOT_A_NUMBER) & ("." in "".join(spellings))
    if not (spellings.str.fullmatch(_NUMBER) | blank).all():
        return text
    numbers = pd.Index(pd.to_numeric(spellings.astype(object).where(~blank)))
    if not numbers.dropna().is_unique:
        return text
    return pd.array(numbers).take(text.codes, allow_fill=True)


def _report(
    entries: np.ndarray,
    table: pd.DataFrame,
    key: str,
    samples: InputSamples,
    path: str,
    remarks: Diagnostics,
) -> None:
    matched = int((entries >= 0).sum())
    if not matched:
        raise InputError(f"No row of {path} names a sample of its _source. Check that column.")
    remarks.findings["joined_labels"] = {
        "matched": matched,
        "samples": len(entries),
        "unused_rows": len(table) - matched,
    }
    message = (
        f"{path} gives {listing(table.columns)} for {matched:,} of "
        f"{counted(len(entries), 'sample')} ({matched * 1000 // len(entries) / 10:g}%)."
    )
    if key != "_name" and fold(key) not in map(fold, _HEADERS):
        message += f" The names are those in {key!r}."
    if matched < len(table):
        message += f" It has {counted(len(table) - matched, 'row')} for no sample."
    if matched < len(entries):
        remarks.warnings.append(f"{message} It lacks {samples.describe(int(entries.argmin()))}.")
    else:
        remarks.notes.append(message)


def read_renames(path: str) -> dict[str, str]:
    """Old and new labels: the columns so headed, or else the only two."""
    table = read_table(path, expect=(*_OLD, *_NEW))
    old, new = (find_column(table, names, path, required=False) for names in (_OLD, _NEW))
    if old is None or new is None:
        if table.shape[1] != 2:
            raise InputError(
                f"{path} has {counted(table.shape[1], 'column')}. Give it two, old and new "
                "labels, or head those two 'old' and 'new'."
            )
        first, second = table.columns
        old, new = (second, first) if new == first or old == second else (first, second)
    table = table[[old, new]].dropna(how="all").drop_duplicates()
    if table.isna().any(axis=None):
        halves = table[table.isna().any(axis=1)].stack().dropna()
        raise InputError(
            f"{path} has a blank beside {listing(halves)}. Fill it in ('unknown' means no label), "
            "or delete the row."
        )
    if table.empty:
        raise InputError(f"{path} has a header and no labels. Add a row for each to rename.")
    table = table.astype(str)
    if table[old].duplicated().any():
        repeated = table[old][table[old].duplicated()].unique()
        raise InputError(f"{path} gives several new labels for {listing(repeated)}. Keep one.")
    return dict(zip(table[old], table[new], strict=True))


def report_renames(
    renames: Mapping[str, str], labels: Collection[str], path: str, remarks: Diagnostics
) -> None:
    """Say how much of the table applied to these labels."""
    present = {*labels, *(label.strip() for label in labels)}
    used = {old: new for old, new in renames.items() if old in present}
    remarks.findings["renamed_labels"] = used
    message = f"{path} renames {len(used):,} of {counted(len(labels), 'label')}."
    if unused := [old for old in renames if old not in used]:
        message += f" No sample has {listing(unused, 5)}."
    if not used:
        remarks.warnings.append(f"{message} The labels are {listing(sorted(labels), 5)}.")
    else:
        remarks.notes.append(message)
    if chained := [new for new in dict.fromkeys(used.values()) if renames.get(new, new) != new]:
        remarks.warnings.append(
            f"{path} has {listing(chained)} as both an old and a new label. Each label is "
            "renamed once: name its final label in each row."
        )
