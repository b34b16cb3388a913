"""Which of an input's matrices is the field `x`."""

from dataclasses import dataclass

import numpy as np

from shardify._core.errors import listing, suggest
from shardify._sources.cells.containers import LAYER, RAW, Container, X, counts_name
from shardify._sources.cells.empty_cells import Gap, find_gap, is_value, rows_with
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.matrices import Csr, DenseMatrix, Matrix

_READ_WHOLE = 1 << 21
"""A file's matrix of up to this many stored values is read whole, to find its empty cells."""


@dataclass(frozen=True)
class Candidate:
    """A matrix, and what a first look at it showed.

    Attributes:
        counts: A sample of it holds only whole numbers, none negative.
        blank: It has no values at all.
        gap: Its empty cells that have values in another matrix, as far as they were looked for.
    """

    key: str
    counts: bool
    blank: bool
    gap: Gap | None

    @property
    def is_placeholder(self) -> bool:
        return self.blank and self.gap is not None

    @property
    def is_incomplete(self) -> bool:
        return self.gap is not None and not self.gap.more_genes


def choose_matrix(
    container: Container, asked: str | None, *, in_memory: bool
) -> tuple[Candidate, list[Gap]]:
    """The matrix to take, and the gaps of those that were passed over because of them."""
    seen = []
    for key in _candidate_keys(container.matrices(), asked):
        seen.append(candidate := _look_at(container, key, in_memory))
        if candidate.counts and not (candidate.is_placeholder or candidate.is_incomplete):
            break

    # If none holds counts, X is the likeliest to be what the user works with.
    ranked = sorted(seen, key=lambda c: (not c.counts, not c.counts and c.key != X))
    chosen = min(ranked, key=lambda c: (c.is_placeholder, not c.counts, c.is_incomplete))
    if chosen.is_placeholder and chosen.gap and asked is None:
        others = [counts_name(key) for key in container.matrices() if key != chosen.key]
        raise Unusable(
            f"has no values in {chosen.key}, but has some in {chosen.gap.other}. Choose one of "
            f"its matrices with --counts: {listing(others)}."
        )
    return chosen, [c.gap for c in ranked[: ranked.index(chosen)] if c.gap]


def holds_counts(values: np.ndarray) -> bool:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        return False
    return bool((values >= 0).all())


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


def _look_at(container: Container, key: str, in_memory: bool) -> Candidate:
    matrix = container.matrix(key)
    sample, cells = matrix.sample(), matrix.shape[0]
    blank = not is_value(sample).any() and not rows_with(matrix, np.arange(cells), is_value).any()
    gap = None
    if len(container.matrices()) > 1:
        # An object may be served with no conversion to check it again, so it is read whole.
        suspects = np.arange(cells) if blank or in_memory else _suspects(matrix)
        gap = find_gap(container, key, suspects)
    return Candidate(key, holds_counts(sample), blank, gap)


def _suspects(matrix: Matrix) -> np.ndarray:
    """The rows to check now. A large matrix is checked again once the conversion has read it."""
    stored = (
        matrix.shape[0] * matrix.shape[1] if isinstance(matrix, DenseMatrix) else matrix.nonzeros()
    )
    if stored <= _READ_WHOLE:
        return np.arange(matrix.shape[0])
    return matrix.unstored_rows() if isinstance(matrix, Csr) else np.empty(0, np.int64)
