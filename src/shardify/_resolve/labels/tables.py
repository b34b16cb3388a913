"""Reads the user's tables: `--labels`, which is joined to obs, and `--rename-labels`.

`obs_tables` shares the functions that name, type and add the joined columns.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.blocks import code_type
from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._tables.block_table import BlockColumn, looked_up
from shardify._tables.numbers import with_numbers
from shardify._tables.user_tables import find_column, fold, is_unnamed, read_table

NAME_HEADERS = ("cell", "cell_id", "cell_name", "barcode", "obs_names", "index", "name", "_source")
_LABEL_HEADERS = ("cell_type", "label")
PLAIN_NUMBER = r"-?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?|[iI]nf)"
_NOT_A_NUMBER = "(?:NA|NaN|nan|n/a|N/A)"
_OLD = ("old", "old_label", "old_name", "from", "original", "original_label", "before")
_NEW = ("new", "new_label", "new_name", "to", "renamed", "replacement", "after")


def join_table(
    samples: InputSamples,
    path: str,
    label: Sequence[str],
    other_columns: Sequence[str],
    diagnostics: Diagnostics,
) -> tuple[InputSamples, list[str]]:
    """Join a table to obs on the sample's name. Return the samples and the added columns.

    Args:
        label: The label's columns, if they are known yet. They always stay text.
        other_columns: The columns that filters and splits refer to.
    """
    named = [*label, *other_columns]
    codes, names = pd.factorize(samples.obs.whole_index().astype(str))
    table, key = _read_label_table(path, names, named, label)
    if key != "_name" and not is_name_header(key) and are_numbers(names_in(table[key], names)):
        diagnostics.warn(
            f"{path} is joined on {key!r}, whose numbers could equal the samples' names by chance. "
            "Check that, and call the column of names 'cell'."
        )
    entries = _match_rows(table, key, samples, codes, names, path).astype(code_type(len(table)))
    if ours := [c for c in table.columns if c in OWN_COLUMNS and c != "_source"]:
        diagnostics.note(f"{path}: not joined, since shardify uses the name: {listing(ours)}.")
    table = table.drop(columns=[c for c in table.columns if c == key or c in OWN_COLUMNS])
    if table.columns.empty:
        raise InputError(f"{path} has names but no column to join. Add a column of labels.")
    _report_join(entries, table, key, samples, path, diagnostics)
    # While the label is not known, any column that may be chosen as the label stays text.
    spare = [column for column in table.columns if column not in named]
    labels = label or [c for c in table.columns if spare == [c] or "celltype" in fold(c)]
    table = with_numbers(table, [c for c in table.columns if c not in labels], path)
    joined = {
        column: looked_up(to_obs_column(values, as_text=column in labels), entries)
        for column, values in table.items()
    }
    return add_columns(samples, joined, path, diagnostics), list(table.columns)


def add_columns(
    samples: InputSamples, joined: Mapping[str, BlockColumn], path: str, diagnostics: Diagnostics
) -> InputSamples:
    """Add a table's columns to obs. A column of the same name there becomes `NAME_original`."""
    obs, originals = samples.obs, {}
    for column in [column for column in joined if column in obs.columns]:
        renamed = f"{column}_original"
        while renamed in obs.columns or renamed in joined:
            renamed += "_"
        obs = obs.renamed(column, renamed)
        originals[renamed] = obs.readers[renamed]
        diagnostics.note(f"{column!r} comes from {path}. The inputs' own is {renamed!r}.")
    return replace(samples, obs=obs).with_columns(originals | dict(joined))


def with_named_headers(
    table: pd.DataFrame, named: Sequence[str], path: str, key: str | None = None
) -> pd.DataFrame:
    """Respell each header that matches a `named` column except for case or punctuation."""
    for name in named:
        column = find_column(table, [name], path, required=False)
        if column is not None and column not in (key, *named) and name not in OWN_COLUMNS:
            table = table.rename(columns={column: name})
    return table


def _read_label_table(
    path: str, names: pd.Index, named: Sequence[str], label: Sequence[str]
) -> tuple[pd.DataFrame, str]:
    """Return the table and its column of sample names."""
    expected = [name.lower() for name in (*NAME_HEADERS, *_LABEL_HEADERS, *named)]
    table = read_table(path, expect=expected, header=True)
    table = table.rename(columns=lambda c: "_source" if str(c).lower() == "_source" else str(c))
    key = find_name_column(table, names, path)
    if key in names and fold(key) not in map(fold, expected):
        # The first row is a sample, so the table has no header.
        if table.shape[1] != 2:
            raise InputError(f"{path} starts with the sample {key!r}, not with a header. Add one.")
        other = label[0] if len(label) == 1 else "label"
        columns = ["_name" if column == key else other for column in table.columns]
        table, key = read_table(path, header=False).set_axis(columns, axis=1), "_name"
    return with_named_headers(table, named, path, key).drop_duplicates(), key


def is_name_header(column: str) -> bool:
    """Whether a column has a usual header for names, or none, as an index that was saved."""
    return is_unnamed(column) or fold(column) in map(fold, NAME_HEADERS)


def names_in(column: pd.Series, names: pd.Index) -> np.ndarray:
    """Return the distinct sample `names` that a column holds."""
    values = np.asarray(column.dropna().astype(str).unique())
    return values[names.get_indexer(values) >= 0]


def are_numbers(names: Iterable[str]) -> bool:
    """Whether names are like anndata's default ones, which a column of ranks or counts has too."""
    return all(map(str.isdecimal, names))


def find_name_column(
    table: pd.DataFrame, names: pd.Index, path: str, headers: Collection[str] = ()
) -> str:
    """Return the column that holds the most distinct sample names.

    Numbers may equal names by chance, so they count last, unless their header says that they are
    names. `headers` are more such headers.
    """
    usual = {fold(header) for header in (*NAME_HEADERS, *headers)}

    def score(column: str) -> tuple[bool, float]:
        found = names_in(table[column], names)
        # pandas also calls its row numbers `index`.
        is_sure = fold(column) in usual - {"index"} or not are_numbers(found)
        # In a table without a header, the column's "name" is a sample too.
        return is_sure and len(found) > 0, len(found) + (column in names) / 2

    columns = [column for column in table.columns if column != "_source"]
    scores = [score(column) for column in columns]
    if not any(count for _, count in scores):
        table_names = listing(table[columns[0]].dropna().iloc[:3].astype(str)) if columns else ""
        raise InputError(
            f"No name in {path} is a sample's name. The table has {table_names or 'none'}, and "
            f"the inputs have {listing(names[:3])}. Give it a column that holds the names in obs."
        )
    best = [column for column, own in zip(columns, scores, strict=True) if own == max(scores)]
    first, *others = [column for column in best if fold(column) in usual] or best
    if rivals := [column for column in others if not table[column].equals(table[first])]:
        raise InputError(
            f"{path}: each of the columns {listing([first, *rivals])} could hold the samples' "
            "names. Call the one to join on 'cell', and give the others another header."
        )
    return str(first)


def _match_rows(
    table: pd.DataFrame,
    key: str,
    samples: InputSamples,
    codes: np.ndarray,
    names: pd.Index,
    path: str,
) -> np.ndarray:
    """Return each sample's row of the table, or -1. `codes` index the distinct sample `names`."""
    table_names = np.where(table[key].isna(), -1, names.get_indexer(table[key].astype(str)))
    if "_source" in table.columns:
        # Join on the source and the name together, combined into one integer.
        sources = find_sources(table["_source"], samples.names, path)
        table_names = np.where(
            (table_names < 0) | (sources < 0), -1, sources * len(names) + table_names
        )
        codes = samples.source_of(np.arange(len(codes))).astype(np.int64) * len(names) + codes
    entries = np.flatnonzero(table_names >= 0)
    index = pd.Index(table_names[entries])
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
        remedy = "Make the names in that input unique, or drop these rows"
        if len(set(samples.source_of(rows))) > 1:
            remedy = "Add a _source column that names each row's input"
        raise InputError(
            f"{path}: {counted(len(shared), 'name')} could mean several samples, such as "
            f"{samples.describe(rows[0])} and {samples.describe(rows[1])}. {remedy}."
        )
    return found


def source_spellings(name: str) -> tuple[str, str]:
    """Return the shorter names by which a table may call a source."""
    return PurePath(name).name, PurePath(name).stem


def find_sources(values: pd.Series, names: Sequence[str], path: str) -> np.ndarray:
    """Return the number of each value's source, or -1. A value is a path, file name or stem."""
    meanings: dict[str, set[int]] = defaultdict(set)
    for number, name in enumerate(names):
        for spelling in source_spellings(name):
            meanings[spelling].add(number)
    meanings.update({name: {number} for number, name in enumerate(names)})
    if values.isna().any():
        raise InputError(f"{path}: _source is blank in {counted(values.isna().sum(), 'row')}.")
    codes, spellings = pd.factorize(values.astype(str))
    numbers = []
    for spelling in spellings:
        # A longer path, such as /data/y/b.h5ad, means the input that it ends in: y/b.h5ad.
        meant = meanings.get(spelling) or {
            number for number, name in enumerate(names) if PurePath(spelling).match(name)
        }
        if len(meant) > 1:
            raise InputError(
                f"{path}: the _source {spelling!r} could mean any of "
                f"{listing(names[number] for number in sorted(meant))}. Write it in full."
            )
        numbers.append(min(meant, default=-1))
    if max(numbers, default=-1) < 0:
        raise InputError(
            f"No _source in {path} is an input. The table has {listing(spellings, 3)}, and the "
            f"inputs are {listing(names, 3)}. Use those names."
        )
    return np.array(numbers, np.int64)[codes]


def to_obs_column(values: pd.Series, *, as_text: bool) -> Any:
    """Convert text to categories, or to numbers if that merges no values and drops no zeros."""
    if values.dtype.kind in "biu":
        return pd.array(values)
    if values.dtype.kind != "O" or isinstance(values.dtype, pd.CategoricalDtype):
        return values.array
    text = pd.Categorical(values)
    spellings = text.categories.astype(str)
    if as_text or not len(spellings):
        return text
    # `NA` could be a name, so it counts as a missing number only in a column with fractions.
    blank = spellings.str.fullmatch(_NOT_A_NUMBER) & ("." in "".join(spellings))
    if not (spellings.str.fullmatch(PLAIN_NUMBER) | blank).all():
        return text
    # `float` gives the nearest value, which `pd.to_numeric` often misses.
    is_whole = spellings.str.fullmatch("-?[0-9]+").all()
    plain = spellings.to_numpy(object, copy=True)
    plain[blank] = "nan"
    numbers = pd.Index(plain.astype(np.int64 if is_whole else np.float64))
    # Comparing the bits keeps 0.0 and -0.0 apart, which rounded scores both have.
    if not pd.Index(numbers[~blank].to_numpy().view(np.int64)).is_unique:
        return text
    return pd.array(numbers).take(text.codes, allow_fill=True)


def _report_join(
    entries: np.ndarray,
    table: pd.DataFrame,
    key: str,
    samples: InputSamples,
    path: str,
    diagnostics: Diagnostics,
) -> None:
    """Report how many samples the table covers. `entries` is each sample's row of it, or -1."""
    matched = int((entries >= 0).sum())
    if not matched:
        raise InputError(f"No row of {path} names a sample of its _source. Check that column.")
    diagnostics.findings["joined_labels"] = {
        "matched": matched,
        "samples": len(entries),
        "unused_rows": len(table) - matched,
    }
    message = (
        f"{path} gives {listing(table.columns)} for {matched:,} of "
        f"{counted(len(entries), 'sample')} ({matched * 1000 // len(entries) / 10:g}%)."
    )
    if key != "_name" and fold(key) not in map(fold, NAME_HEADERS):
        message += f" The names are those in {key!r}."
    if matched < len(table):
        message += f" It has {counted(len(table) - matched, 'row')} for no sample."
    if matched < len(entries):
        diagnostics.warn(f"{message} It lacks {samples.describe(int(entries.argmin()))}.")
    else:
        diagnostics.note(message)


def find_two_columns(
    table: pd.DataFrame, first: Sequence[str], second: Sequence[str], path: str
) -> tuple[Any, Any]:
    """Return the columns with one of the `first` and `second` headers, or else the only two."""
    one, other = (find_column(table, names, path, required=False) for names in (first, second))
    if one is not None and other is not None:
        return one, other
    if table.shape[1] != 2:
        raise InputError(
            f"{path} has {counted(table.shape[1], 'column')}: {listing(table.columns)}. It needs "
            f"one called {first[0]!r} and one called {second[0]!r}, or just those two."
        )
    left, right = table.columns
    return (right, left) if other == left or one == right else (left, right)


def read_renames(path: str) -> dict[str, str]:
    """Return the new label of each old label in a `--rename-labels` table."""
    table = read_table(path, expect=(*_OLD, *_NEW))
    old, new = find_two_columns(table, _OLD, _NEW, path)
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
    renames: Mapping[str, str], labels: Collection[str], path: str, diagnostics: Diagnostics
) -> None:
    """Report how much of a `--rename-labels` table applies to these labels."""
    present = {*labels, *(label.strip() for label in labels)}
    used = {old: new for old, new in renames.items() if old in present}
    diagnostics.findings["renamed_labels"] = used
    message = f"{path} renames {len(used):,} of {counted(len(labels), 'label')}."
    if unused := [old for old in renames if old not in used]:
        message += f" No sample has {listing(unused, 5)}."
    if not used:
        diagnostics.warn(f"{message} The labels are {listing(sorted(labels), 5)}.")
    else:
        diagnostics.note(message)
    if chained := [new for new in dict.fromkeys(used.values()) if renames.get(new, new) != new]:
        diagnostics.warn(
            f"{path} has {listing(chained)} as both an old and a new label. Each label is "
            "renamed once: name its final label in each row."
        )
