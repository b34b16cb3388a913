"""The obs of all sources as one table, and the columns that we add to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, suggest
from shardify._resolve.diagnostics import Problems
from shardify._resolve.outcome import Assignment, Measures
from shardify._schema.classes import SPLITS
from shardify._schema.encoders import text_of
from shardify._sources.base import Source
from shardify._tables.frames import merge_frames

OWN_COLUMNS = ("_source", "_row", "_split", "_label", "_total_counts", "_n_genes")

_ORGANISM = ["organism", "organism_ontology_term_id"]
_MEASURED_BY = {"_total_counts": "--min-counts", "_n_genes": "--min-genes"}


@dataclass(frozen=True)
class InputSamples:
    """Every input row, counted through all sources in order.

    Attributes:
        obs: The sources' columns, with `_source` and `_row`.
        names: Of each source.
        sizes: Each source's number of rows.
        columns: The columns of `obs` that each source has.
    """

    obs: pd.DataFrame
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    columns: tuple[tuple[str, ...], ...]

    def source_of(self, rows: np.ndarray) -> np.ndarray:
        """The position of each row's source."""
        return np.asarray(self.obs["_source"].array.codes)[rows]

    def describe(self, row: int) -> str:
        return f"{str(self.obs.index[row])!r} of {self.obs['_source'].iloc[row]}"

    def organisms(self) -> list[str | None]:
        """Each source's organism, where its obs names just one."""
        found: list[str | None] = [None] * len(self.names)
        ends = np.cumsum(self.sizes)
        for column in self.obs.columns.intersection(_ORGANISM):
            text = text_of(self.obs[column])
            for source, codes in enumerate(np.split(text.codes, ends[:-1])):
                known = codes[codes >= 0]
                if len(known) and known.min() == known.max():
                    found[source] = text.categories[known[0]]
        return found

    def lacking(self, column: str) -> list[int]:
        """The sources that have samples, but not this column."""
        return [i for i, own in enumerate(self.columns) if self.sizes[i] and column not in own]

    def require(self, columns: Iterable[str], flag: str, problems: Problems) -> bool:
        """Report each source that lacks one of the columns. True if none does."""
        complete = True
        for column in columns:
            lacking = self.lacking(column)
            messages = [self._lacks(source, column, flag) for source in lacking]
            problems.report_each(messages, [self.names[source] for source in lacking])
            complete &= not lacking
        return complete

    def _lacks(self, source: int, column: str, flag: str) -> str:
        if column in _MEASURED_BY:
            remedy = f"It is known only once the matrix is read: use {_MEASURED_BY[column]}."
        else:
            remedy = suggest(column, [c for c in self.columns[source] if c not in OWN_COLUMNS])
            if column in self.obs.columns:
                remedy += " Other inputs have it: add it to this one, or leave this one out."
        return f"{self.names[source]} has no obs column {column!r}, which {flag} needs. {remedy}"


def gather(sources: Sequence[Source], taken: Iterable[str], problems: Problems) -> InputSamples:
    """Read and merge every source's obs. `taken` are the source names already in use."""
    names = _distinct([source.name for source in sources], set(taken))
    sizes: list[int] = []
    columns: list[tuple[str, ...]] = []

    def read(source: Source) -> pd.DataFrame:
        frame = pd.DataFrame(index=pd.Index([], dtype=str))
        with problems.tolerated():
            frame = source.obs()
        sizes.append(len(frame))
        columns.append((*map(str, frame.columns), "_source", "_row"))
        return frame

    obs = merge_frames(map(read, sources))
    if replaced := [column for column in OWN_COLUMNS if column in obs.columns]:
        note(f"The inputs' obs columns {listing(replaced)} are replaced by this conversion's.")
    codes = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    obs["_source"] = pd.Categorical.from_codes(codes, categories=pd.Index(names))
    obs["_row"] = np.arange(len(obs)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return InputSamples(obs, names, tuple(sizes), tuple(columns))


def _distinct(names: Sequence[str], taken: set[str]) -> tuple[str, ...]:
    """Different files may share a name. The later one becomes `name (2)`."""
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
    """The kept rows, with our columns last. `measures` is None where they are not of cells."""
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
