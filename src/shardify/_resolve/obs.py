"""Merges the obs of all sources into one table, and adds shardify's own columns to it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.outcome import Assignment, Existing, Measures
from shardify._schema.classes import SPLITS
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._tables.expressions import Expression
from shardify._tables.frames import merge_frames
from shardify._tables.values import text_of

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
    """

    obs: pd.DataFrame
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    columns: tuple[tuple[str, ...], ...]

    def source_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of each row's source."""
        return np.asarray(self.obs["_source"].array.codes)[rows]

    def with_columns(self, columns: Mapping[str, Any]) -> "InputSamples":
        """Return the samples with these columns set. Every source then has them."""
        obs = self.obs.copy(deep=False)
        for name, values in columns.items():
            obs[name] = values
        return replace(self, obs=obs, columns=tuple((*own, *columns) for own in self.columns))

    def describe(self, row: int) -> str:
        """Name a sample for a message, as in `'AAAC-1' of a.h5ad`."""
        return f"{str(self.obs.index[row])!r} of {self.obs['_source'].iloc[row]}"

    def organisms(self) -> list[str | None]:
        """Return each source's organism, or None unless its obs names exactly one."""
        found: list[str | None] = [None] * len(self.names)
        ends = np.cumsum(self.sizes)
        for column in self.obs.columns.intersection(_ORGANISM_COLUMNS):
            text = text_of(self.obs[column])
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
                    return np.asarray(expression.evaluate(self.obs, schema.encoders), bool)
        return None

    def _missing_column_message(self, source: int, column: str, flag: str) -> str:
        if column in _FLAG_FOR_MEASURE:
            remedy = f"It is known only once the matrix is read: use {_FLAG_FOR_MEASURE[column]}."
        else:
            remedy = suggest(column, [c for c in self.columns[source] if c not in OWN_COLUMNS])
            if column in self.obs.columns:
                remedy += " Other inputs have it: add it to this one, or leave this one out."
        return f"{self.names[source]} has no obs column {column!r}, which {flag} needs. {remedy}"


class Aliases:
    """Applies `--obs-alias` to one source's obs after another, and then reports what it did."""

    def __init__(self, new_names: Mapping[str, str], diagnostics: Diagnostics) -> None:
        if ours := [name for name in new_names.values() if name in OWN_COLUMNS]:
            raise InputError(f"--obs-alias cannot give the name {ours[0]!r}, which shardify uses.")
        self._new_names, self._diagnostics = new_names, diagnostics
        self._renamed: dict[str, list[str]] = {old: [] for old in new_names}
        self._with_both: dict[str, list[str]] = {old: [] for old in new_names}

    def apply(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        for old, new in self._new_names.items():
            if old in frame.columns and new in frame.columns and old != new:
                self._with_both[old].append(source)
            elif old in frame.columns:
                frame = frame.rename(columns={old: new})
                self._renamed[old].append(source)
        return frame

    def report(self, columns: Iterable[str], *, required: bool) -> None:
        """An append inherits the aliases, so they are not `required` to apply to its inputs."""
        for old, new in self._new_names.items():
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
    sources: Sequence[Source], aliases: Aliases, existing: Existing | None, problems: Problems
) -> InputSamples:
    """Read and merge every source's obs."""
    taken = set(existing.obs["_source"].unique() if existing else ())
    names = _unique_names([source.name for source in sources], taken)
    sizes: list[int] = []
    columns: list[tuple[str, ...]] = []

    def read(source: Source) -> pd.DataFrame:
        frame = pd.DataFrame(index=pd.Index([], dtype=str))
        with problems.tolerated():
            frame = aliases.apply(source.obs(), source.name)
        sizes.append(len(frame))
        columns.append((*map(str, frame.columns), "_source", "_row"))
        return frame

    obs = merge_frames(map(read, sources))
    with problems.tolerated():
        aliases.report(obs.columns, required=existing is None)
    if replaced := [column for column in OWN_COLUMNS if column in obs.columns]:
        note(f"Columns of the inputs' obs are replaced by this conversion's: {listing(replaced)}.")
    codes = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    obs["_source"] = pd.Categorical.from_codes(codes, categories=pd.Index(names))
    obs["_row"] = np.arange(len(obs)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return InputSamples(obs, names, tuple(sizes), tuple(columns))


def _unique_names(names: Sequence[str], taken: set[str]) -> tuple[str, ...]:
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


def kept_obs(
    samples: InputSamples, assignment: Assignment, measures: Measures | None
) -> pd.DataFrame:
    """Return the kept rows, with our own columns last. Only cells have `measures`."""
    rows = assignment.rows
    whole = len(rows) == len(samples.obs)
    obs = (samples.obs if whole else samples.obs.take(rows)).copy(deep=False)
    own = {name: obs.pop(name).array for name in OWN_COLUMNS if name in obs.columns}
    obs["_source"], obs["_row"] = own["_source"], own["_row"]
    obs["_split"] = pd.Categorical.from_codes(assignment.splits, categories=pd.Index(SPLITS))
    obs["_label"] = assignment.labels
    if measures is not None:
        obs["_total_counts"] = measures.total if whole else measures.total[rows]
        obs["_n_genes"] = measures.genes if whole else measures.genes[rows]
    return obs
