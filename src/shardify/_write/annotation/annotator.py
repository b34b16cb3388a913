"""The steps of `annotate`, and the columns that it must not change."""

import contextlib
import errno
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from shardify._core.errors import InputError, ShardifyError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._resolve.labels.tables import NAME_HEADERS
from shardify._resolve.obs import OWN_COLUMNS
from shardify._store.obs.table import StoredObs
from shardify._store.shard_set import obs_of, open_shard_set
from shardify._tables.merging import family
from shardify._tables.user_tables import fold, is_unnamed
from shardify._write.annotation.columns import NewColumn, check_repeats, make_column
from shardify._write.annotation.matching import Match, match_rows
from shardify._write.annotation.publishing import stage
from shardify._write.annotation.saved_text import is_unchanged
from shardify._write.annotation.table import GivenTable
from shardify._write.annotation.values import ColumnReader, looks_like_text
from shardify._write.conversion import tidy_published_job
from shardify._write.job import JOB_FILE
from shardify._write.output_folder import OutputFolder


def annotate_folder(output: OutputFolder, given: Any, on: str | None) -> None:
    """Join a table to the stored obs, and publish the result."""
    open_shard_set(output.root)  # This raises if there is no shard set, before anything is created.
    with output.locked(), _scratch(output) as scratch:
        shards = open_shard_set(output.root)
        obs = obs_of(shards)
        expected = [on] if on else NAME_HEADERS
        with contextlib.closing(GivenTable(given, expected, scratch)) as table:
            match = match_rows(obs, table, on, scratch)
            columns = _changed_columns(obs, table, match, on, scratch)
        if columns:
            staged = scratch / "staged"
            output.publish(stage(obs, shards.schema, columns, match.entries, staged), staged)
    for column in columns:
        verb = "Added" if column.old_dtype is None else "Replaced"
        note(f"{verb} {column.name!r} ({_describe(column.dtype)}).")


def _describe(dtype: Any) -> str:
    if isinstance(dtype, pd.CategoricalDtype):
        return f"categorical, with {counted(len(dtype.categories), 'value')}"
    return "text" if isinstance(dtype, pd.StringDtype) else str(dtype).lower()


@contextlib.contextmanager
def _scratch(output: OutputFolder) -> Iterator[Path]:
    tidy_published_job(output)
    if (output.work / JOB_FILE).exists():
        raise ShardifyError(
            f"{output.root} has an unfinished conversion, which would undo the new columns. Run "
            "its command again to finish it, and then annotate."
        )
    output.clear_work(last=JOB_FILE)  # A run that was killed may have left files.
    folder = output.work / "annotate"
    try:
        folder.mkdir()
        yield folder
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ShardifyError(
            f"{output.root}: {os.strerror(error.errno)}. Free some space, for a copy of obs and of "
            "the table, and run the same command again."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _changed_columns(
    obs: StoredObs, table: GivenTable, match: Match, on: str | None, scratch: Path
) -> list[NewColumn]:
    manifest = obs.catalog.manifest
    names = _value_columns(table, match, on)
    fixed = [name for name in names if name in (*manifest.label, *OWN_COLUMNS)]
    if fixed == names:
        raise _cannot_change(obs, fixed[0], table, match, on)
    table.blank_rows_without(match.keys[0])
    unchanged = [name for name in names if _is_saved_as_stored(obs, name, table, match)]
    names = [name for name in names if name not in unchanged]
    is_partial = bool(match.entries.min() < 0)
    as_text = [name for name in names if name in obs.columns and _stays_text(obs, name, is_partial)]
    reader, changed = ColumnReader(table, names, as_text), []
    for number, name in enumerate(sorted(names, key=lambda name: name not in fixed)):
        file = scratch / f"column-{number}.parquet"
        column = make_column(obs, name, reader.load(name), table, match, file)
        if name in fixed and column.digests:
            raise _cannot_change(obs, name, table, match, on)
        # A table of text has no dtypes, so only its values can be meant as a change.
        is_retyped = not table.is_text and name not in fixed and column.dtype != column.old_dtype
        if column.digests or is_retyped or column.old_dtype is None:
            changed.append(column)
        else:
            unchanged.append(name)
    if unchanged:
        have = by_number(len(unchanged), "has", "have")
        note(f"{listing(unchanged)} already {have} the values in {table.name}.")
    _report(obs, changed)
    return changed


def _value_columns(table: GivenTable, match: Match, on: str | None) -> list[str]:
    """Return the table's columns that are to be stored."""
    others = [name for name in table.head.columns if name not in (*match.keys, on)]
    unnamed = [name for name in others if is_unnamed(name)]
    # pandas and R write row numbers first, and without a header. Elsewhere that is a mistake.
    if lacking := [name for name in unnamed if name != table.head.columns[0]]:
        raise InputError(
            f"There are values but no header in {listing(lacking)} of {table.name}. Give the "
            "table one row of headers, with a name for each column."
        )
    if unnamed:
        note(f"The first column of {table.name} has no header, and is left out.")
    if len(unnamed) == len(others):
        raise InputError(f"There is no column to store in {table.name}, only keys. Add one.")
    return [name for name in others if name not in unnamed]


def _is_saved_as_stored(obs: StoredObs, name: str, table: GivenTable, match: Match) -> bool:
    """Whether a text file has a stored column as it is. Numbers are compared once parsed."""
    if not table.is_text or name not in obs.columns:
        return False
    if next(obs.blocks([name]))[1][name].dtype.kind in "biuf":
        return False
    take = ColumnReader(table, [name], as_text=[name]).load(name)
    if is_same := is_unchanged(obs, name, take, match.entries):
        check_repeats(name, take, table, match)
    return is_same


def _stays_text(obs: StoredObs, name: str, is_partial: bool) -> bool:
    """Whether a stored column of text is replaced by text, even if that looks like numbers.

    So it is if old values may remain beside the new, or if they look like numbers too, as the
    names of clusters do.
    """
    old = next(obs.blocks([name]))[1][name]
    return family(old) == "text" and (is_partial or not looks_like_text(old))


def _cannot_change(
    obs: StoredObs, name: str, table: GivenTable, match: Match, on: str | None
) -> InputError:
    out, label = obs.catalog.storage.url(), obs.catalog.manifest.label
    again = ["shardify", out, out, "--overwrite"]
    if name not in (*label, "_label"):
        remedy = f"To split again, run {shlex.join(again)} with --val or --test. Or give"
        return InputError(
            f"{name!r} is a column that shardify sets, so {table.name} cannot change it. "
            f"{remedy if name == '_split' else 'Give'} the column another name."
        )
    file = "TABLE.csv" if table.is_frame else table.name
    join = ["--obs-table", f"{on}={file}"] if on else ["--labels", file]
    relabel = "relabel"
    if lacking := int((match.entries < 0).sum()):
        relabel = (
            f"add rows for the other {counted(lacking, 'sample')}, which would lose the class "
            "without one, and relabel"
        )
    return InputError(
        f"{name!r} is the label of {out}, whose tars are sorted by it, so annotate cannot replace "
        f"it. Give the column another name and use it with balance_by=, or {relabel} with:\n"
        f"  {shlex.join([*again, *join])}"
    )


def _report(obs: StoredObs, columns: list[NewColumn]) -> None:
    options = obs.catalog.manifest.parts[-1].provenance["options"]
    for column in columns:
        alike = [name for name in obs.columns if fold(name) == fold(column.name)]
        if column.old_dtype is None and alike:
            warn(
                f"{column.name!r} is added beside {listing(alike)}. To replace a column, spell its "
                "name exactly."
            )
        if column.kept:
            keep = by_number(column.kept, "keeps its", "keep their")
            note(f"{counted(column.kept, 'sample')} without a row {keep} old {column.name!r}.")
        if column.digests and column.name in (
            *options.get("split_by", ()),
            *options.get("test_by", ()),
        ):
            warn(
                f"The splits were made by {column.name!r}, and stay as they are, so one of its new "
                "values may lie in several splits. To split again, convert the shard set again."
            )
