"""Merges the obs of all sources into one table, and adds shardify's own columns to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.heap import release_freed_memory
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.outcome import Assignment, Existing, Measures
from shardify._schema.classes import SPLITS
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.stored.base import StoredInput
from shardify._tables.block_table import BlockColumn, BlockTable, sliced
from shardify._tables.expressions import Expression
from shardify._tables.kinds import Held, kind_of
from shardify._tables.spilling import spill_frames

OWN_COLUMNS = ("_source", "_row", "_split", "_label", "_total_counts", "_n_genes")

_ORGANISM_COLUMNS = ["organism", "organism_ontology_term_id"]
_FLAG_FOR_MEASURE = {"_total_counts": "--min-counts", "_n_genes": "--min-genes"}


@dataclass(frozen=True)
class InputSamples:
    """Every input row, counted through all sources in order.

    Attributes:
        obs: The sources' columns, with `_source` and `_row`.
        names: Each source's name.
        sizes: Each source's number of rows.
        columns: The columns of `obs` that each source has.
        aliases: The new names that `--obs-alias` gives.
        kinds: Which sources have which kind of value in each of their own columns.
    """

    obs: BlockTable
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    columns: tuple[tuple[str, ...], ...]
    aliases: Mapping[str, str]
    kinds: Sequence[Held]

    def renamed(self, source: int, column: str) -> str:
        """Return the name in `obs` of what a source itself calls `column`."""
        return column if column in self.columns[source] else self.aliases.get(column, column)

    def source_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of each row's source."""
        return _source_of(rows, self.sizes)

    def with_columns(self, columns: Mapping[str, BlockColumn]) -> "InputSamples":
        """Return the samples with these columns set. Every source then has them."""
        obs = self.obs.with_columns(columns)
        return replace(self, obs=obs, columns=tuple((*own, *columns) for own in self.columns))

    def describe(self, row: int) -> str:
        """Name a sample for a message, as in `'AAAC-1' of a.h5ad`."""
        return f"{str(self.obs.name_of(row))!r} of {self.names[self.source_of(np.array(row))]}"

    def describe_first(self, mask: np.ndarray) -> str:
        return self.describe(int(mask.argmax()))

    def organisms(self) -> list[str | None]:
        """Return each source's organism, or None unless its obs names exactly one."""
        found: list[str | None] = [None] * len(self.names)
        ends = np.cumsum(self.sizes)
        for column in filter(_ORGANISM_COLUMNS.__contains__, self.obs.columns):
            text = self.obs.text(column)
            for source, codes in enumerate(np.split(text.codes, ends[:-1])):
                known = codes[codes >= 0]
                if len(known) and known.min() == known.max():
                    found[source] = text.categories[known[0]]
        return found

    def sources_without(self, column: str) -> list[int]:
        """Return the numbers of the sources that have samples, but not this column."""
        return [i for i, own in enumerate(self.columns) if self.sizes[i] and column not in own]

    def require(self, columns: Iterable[str], flag: str, problems: Problems) -> bool:
        """Report each source that lacks a column that `flag` needs. Return True if none does."""
        complete = True
        for column in columns:
            lacking = self.sources_without(column)
            messages = [self._missing_column_message(source, column, flag) for source in lacking]
            problems.report_each(messages, [self.names[source] for source in lacking])
            complete &= not lacking
        return complete

    def evaluate(
        self, text: str | None, flag: str, schema: Schema, problems: Problems
    ) -> np.ndarray | None:
        """Return whether each row satisfies an expression, or None if it is absent or bad."""
        if text is not None:
            with problems.tolerated():
                expression = Expression(text)
                if self.require(expression.columns, flag, problems):
                    return self._satisfying(expression, schema)
        return None

    def _satisfying(self, expression: Expression, schema: Schema) -> np.ndarray:
        obs = self.obs
        columns = [column for column in expression.columns if column in obs.columns]
        frames: Iterable[pd.DataFrame] = (obs.frame(rows, columns) for rows in obs.row_blocks())
        if any(obs.dtype(column) == np.dtype(object) for column in columns):
            # How such a column compares depends on the types of all its values.
            frames = [pd.DataFrame({column: obs.whole_column(column) for column in columns})]
        masks = expression.evaluate_blocks(frames, schema.encoders)
        return np.concatenate([np.asarray(mask, bool) for mask in masks])

    def _missing_column_message(self, source: int, column: str, flag: str) -> str:
        if column in _FLAG_FOR_MEASURE:
            remedy = f"It is known only once the matrix is read: use {_FLAG_FOR_MEASURE[column]}."
        else:
            remedy = suggest(column, [c for c in self.columns[source] if c not in OWN_COLUMNS])
            if column in self.obs.columns:
                remedy += " Other inputs have it: add it to this one, or leave this one out."
        return f"{self.names[source]} has no obs column {column!r}, which {flag} needs. {remedy}"


def _source_of(rows: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum(sizes).searchsorted(rows, "right")


class Aliases:
    """Applies `--obs-alias` to one source's obs after another, and then reports what it did."""

    def __init__(self, new_names: Mapping[str, str], diagnostics: Diagnostics) -> None:
        if ours := [name for name in new_names.values() if name in OWN_COLUMNS]:
            raise InputError(f"--obs-alias cannot give the name {ours[0]!r}, which shardify uses.")
        self.new_names, self._diagnostics = new_names, diagnostics
        self._renamed: dict[str, list[str]] = {old: [] for old in new_names}
        self._with_both: dict[str, list[str]] = {old: [] for old in new_names}

    def apply(self, frames: Iterable[pd.DataFrame], source: str) -> Iterator[pd.DataFrame]:
        """Rename the columns in the blocks of one source."""
        for number, frame in enumerate(frames):
            for old, new in self.new_names.items():
                if old not in frame.columns:
                    continue
                has_both = new in frame.columns and old != new
                if not number:
                    (self._with_both if has_both else self._renamed)[old].append(source)
                if not has_both:
                    frame = frame.rename(columns={old: new})
            yield frame

    def report(self, columns: Iterable[str], *, required: bool) -> None:
        """An append inherits the aliases, so they are not `required` to apply to its inputs."""
        for old, new in self.new_names.items():
            renamed, with_both = self._renamed[old], self._with_both[old]
            if required and not renamed and not with_both:
                raise InputError(
                    f"No input has the obs column {old!r} of --obs-alias. {suggest(old, columns)}"
                )
            found = {"old": old, "new": new, "inputs": len(renamed)}
            self._diagnostics.findings.setdefault("obs_aliases", []).append(found)
            if renamed:
                self._diagnostics.note(
                    f"The obs column {old!r} is now {new!r} in {counted(len(renamed), 'input')}: "
                    f"{listing(renamed, 3)}."
                )
            if with_both:
                self._diagnostics.warn(
                    f"Both {old!r} and {new!r} are obs columns of {listing(with_both, 3)}, so "
                    "--obs-alias renames nothing there."
                )


def gather_obs(
    sources: Sequence[Source],
    aliases: Aliases,
    existing: Existing | None,
    problems: Problems,
    scratch: Path | None,
) -> InputSamples:
    """Read and merge every source's obs, into a temporary file in the folder `scratch`."""
    taken = set(existing.source_names if existing else ())
    names = unique_source_names([source.name for source in sources], taken)
    sizes, columns = [0] * len(sources), [dict[Any, None]() for _ in sources]
    holders: dict[tuple[Any, str], list[str]] = {}

    def frames() -> Iterator[pd.DataFrame]:
        for number, source in enumerate(sources):
            has_kind = set[Any]()
            with problems.tolerated():
                for frame in aliases.apply(source.obs_blocks(), source.name):
                    columns[number] |= dict.fromkeys(frame.columns)
                    for column, values in frame.items():
                        if column not in has_kind and (kind := kind_of([values])):
                            holders.setdefault((column, kind), []).append(names[number])
                            has_kind.add(column)
                    if not (isinstance(source, StoredInput) and "_row" in frame):
                        frame = frame.copy(deep=False)
                        frame["_row"] = np.arange(sizes[number], sizes[number] + len(frame))
                    sizes[number] += len(frame)
                    yield frame

    obs = spill_frames(frames(), scratch)
    release_freed_memory(len(obs))
    with problems.tolerated():
        aliases.report(dict.fromkeys(c for own in columns for c in own), required=existing is None)
    new = [own for own, s in zip(columns, sources, strict=True) if not isinstance(s, StoredInput)]
    if replaced := [column for column in OWN_COLUMNS if any(column in own for own in new)]:
        note(f"Columns of the inputs' obs are replaced by this conversion's: {listing(replaced)}.")
    dtype = pd.CategoricalDtype(pd.Index(names))

    def source_column(rows: slice) -> pd.Series:
        codes = _source_of(np.arange(rows.start, rows.stop), sizes)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))

    row_column = obs.readers.get("_row", sliced(np.empty(0, np.int64)))
    obs = obs.without(["_row"]).with_columns({"_source": source_column, "_row": row_column})
    own_columns = tuple((*map(str, own), "_source", "_row") for own in columns)
    kinds = [Held(column, kind, own) for (column, kind), own in holders.items()]
    return InputSamples(obs, names, tuple(sizes), own_columns, aliases.new_names, kinds)


def unique_source_names(names: Sequence[str], taken: set[str]) -> tuple[str, ...]:
    """Rename a source to `name (2)` if its name is `taken`, or an earlier source has it."""
    distinct, renamed = [], []
    for name in names:
        unique, copy = name, 1
        while unique in taken:
            copy += 1
            unique = f"{name} ({copy})"
        taken.add(unique)
        distinct.append(unique)
        if copy > 1:
            renamed.append(unique)
    if renamed:
        note(f"Some inputs' names are already in use, so _source calls them {listing(renamed)}.")
    return tuple(distinct)


def with_own_columns(
    obs: BlockTable, assignment: Assignment, measures: Measures | None
) -> BlockTable:
    """Return obs as it is stored, with our own columns last. Only cells have `measures`."""

    def splits(rows: slice) -> pd.Series:
        return pd.Series(pd.Categorical.from_codes(assignment.splits[rows], pd.Index(SPLITS)))

    own = {name: obs.readers[name] for name in ("_source", "_row")}
    own |= {"_split": splits, "_label": sliced(assignment.labels)}
    if assignment.seen is not None:
        own["_seen"] = sliced(assignment.seen)
    if measures is not None:
        own["_total_counts"] = lambda rows: pd.Series(measures.read(rows)["total"].copy())
        own["_n_genes"] = lambda rows: pd.Series(measures.read(rows)["genes"].copy())
    return obs.without(OWN_COLUMNS).with_columns(own)
