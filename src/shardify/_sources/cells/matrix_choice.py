"""Choosing which of an input's matrices becomes the field `x`.

The first of `layers/counts`, `raw.X` and `X` that holds counts is taken, unless 2% or more
of its cells are *lost*: empty in it, but with values in another matrix. An outer join leaves those
in a layer that only some of the joined files had, and some converters write an `X` of zeros. Fewer
lost cells get a warning, since ambient correction also empties a few.
"""

from dataclasses import dataclass

import numpy as np

from shardify._core.errors import listing, suggest
from shardify._core.units import by_number, counted
from shardify._sources.cells.containers import LAYER, RAW, Container, X, counts_name
from shardify._sources.cells.matrices import Csr, DenseMatrix, Matrix
from shardify._sources.read_errors import Unusable

_READ_WHOLE = 1 << 21
"""A file's matrix of up to this many stored values is read whole, to find its empty cells."""


@dataclass(frozen=True)
class LostCells:
    """`count` of an input's `total` cells are empty in the matrix `key`, but not in `other`.

    `more_genes` is true if `other` has more genes, which may be why it has values for those cells.
    """

    key: str
    other: str
    count: int
    total: int
    more_genes: bool

    def describe(self) -> str:
        return (
            f"{self.count:,} of {counted(self.total, 'cell')} "
            f"{by_number(self.count, 'has', 'have')} values in {self.other} but none in {self.key}"
        )

    def warning(self, source: str) -> str:
        """The warning for a conversion that takes `key` anyway."""
        return (
            f"In {source}, {self.describe()}, the matrix that is taken. Take the other with "
            f"--counts {counts_name(self.other)}, or drop empty cells with --min-genes 1."
        )


@dataclass(frozen=True)
class Candidate:
    """A matrix that could be taken.

    Attributes:
        counts: A sample of it holds only whole numbers, none negative.
        blank: It has no values at all.
        lost: Its lost cells, among the rows that were checked.
    """

    key: str
    counts: bool
    blank: bool
    lost: LostCells | None

    @property
    def is_placeholder(self) -> bool:
        return self.blank and self.lost is not None

    @property
    def is_incomplete(self) -> bool:
        lost = self.lost
        return lost is not None and not lost.more_genes and lost.count >= 0.02 * lost.total


def choose_matrix(
    container: Container, asked: str | None, *, in_memory: bool
) -> tuple[Candidate, list[LostCells]]:
    """The matrix to take, and the lost cells of the matrices that would otherwise come first."""
    seen = []
    for key in _candidate_keys(container.matrices(), asked):
        seen.append(candidate := _examine(container, key, in_memory))
        if candidate.counts and not (candidate.is_placeholder or candidate.is_incomplete):
            break

    # Counts come first. Of the rest, X is the likeliest to be what the user works with.
    ranked = sorted(seen, key=lambda c: (not c.counts, not c.counts and c.key != X))
    chosen = min(ranked, key=lambda c: (c.is_placeholder, not c.counts, c.is_incomplete))
    if chosen.blank and chosen.lost and asked is None:
        others = [counts_name(key) for key in container.matrices() if key != chosen.key]
        raise Unusable(
            f"has no values in {chosen.key}, but has some in {chosen.lost.other}. Choose one of "
            f"its matrices with --counts: {listing(others)}."
        )
    return chosen, [c.lost for c in ranked[: ranked.index(chosen)] if c.lost]


def holds_counts(values: np.ndarray) -> bool:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        return False
    return bool((values >= 0).all())


def find_lost_cells(container: Container, key: str, rows: np.ndarray) -> LostCells | None:
    """Look for lost cells among the sorted `rows`. Other matrices are read only at empty rows."""
    others = [k for k in container.matrices() if k != key and (k in (X, RAW) or LAYER in k)]
    if not others or not len(rows):
        return None
    matrix = container.matrix(key)
    cells, genes = matrix.shape
    empty = rows[~matrix.any_in_rows(rows, _is_value)]
    found = []
    for name in others if len(empty) else ():
        try:
            other = container.matrix(name)
        except Unusable:  # It could not be taken instead.
            continue
        # Only positive values count, since scaling makes a truly empty cell negative.
        if other.shape[0] == cells and (lost := other.any_in_rows(empty, lambda v: v > 0).sum()):
            found.append(LostCells(key, name, int(lost), cells, other.shape[1] > genes))
    return min(found, key=lambda lost: (lost.more_genes, -lost.count), default=None)


def _is_value(values: np.ndarray) -> np.ndarray:
    """False for the fillers of an outer join: zero in a sparse matrix, and NaN in a dense one."""
    return (values != 0) & ~np.isnan(values)


def _candidate_keys(keys: list[str], asked: str | None) -> list[str]:
    if not keys:
        raise Unusable("has no matrix: no X, no raw.X and no layers. There is nothing to convert.")
    names = list(map(counts_name, keys))
    if asked is not None:
        for key in (RAW if asked in ("raw", "raw/X") else asked, LAYER + asked):
            if key in keys:
                return [key]
        raise Unusable(f"has no matrix {asked!r}. {suggest(asked, names)}")
    candidates = [key for key in keys if key.lower() == f"{LAYER}counts"]
    candidates += [key for key in (RAW, X) if key in keys]
    if not candidates:
        raise Unusable(f"has no X. Choose one of its matrices with --counts: {listing(names)}.")
    return candidates


def _examine(container: Container, key: str, in_memory: bool) -> Candidate:
    matrix = container.matrix(key)
    sample, cells = matrix.sample(), matrix.shape[0]
    blank = not (_is_value(sample).any() or matrix.any_in_rows(np.arange(cells), _is_value).any())
    lost = None
    if len(container.matrices()) > 1:
        # A loader can serve an object with no conversion to check it again, so it is read whole.
        rows = np.arange(cells) if blank or in_memory else _rows_to_check(matrix)
        lost = find_lost_cells(container, key, rows)
    return Candidate(key, holds_counts(sample), blank, lost)


def _rows_to_check(matrix: Matrix) -> np.ndarray:
    """The rows that are cheap to check now. The conversion checks the rest after reading."""
    cells, genes = matrix.shape
    if (cells * genes if isinstance(matrix, DenseMatrix) else matrix.nonzeros()) <= _READ_WHOLE:
        return np.arange(cells)
    if isinstance(matrix, Csr):
        return np.flatnonzero(matrix.genes_per_cell() == 0)
    return np.empty(0, np.int64)
