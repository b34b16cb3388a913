"""Finding cells that are empty in one matrix of an input, but have values in another.

An outer join leaves them in a layer that only some of the joined files had. Some converters write
an `X` of zeros, and put the data in a layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardify._core.units import counted
from shardify._sources.cells.containers import LAYER, RAW, Container, X, counts_name
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.matrices import ByRow, Matrix, Scattered

_READ_ROWS = 1024
_READ_VALUES = 1 << 20
_READ_MEMORY = 64 << 20


@dataclass(frozen=True)
class Gap:
    """`lost` of an input's `cells` are empty in the matrix `key`, but not in the matrix `other`.

    Attributes:
        more_genes: `other` has more genes, which may be why it has values for those cells.
    """

    key: str
    other: str
    lost: int
    cells: int
    more_genes: bool

    def describe(self) -> str:
        verb = "has" if self.lost == 1 else "have"
        return (
            f"{self.lost:,} of {counted(self.cells, 'cell')} {verb} values in {self.other} but "
            f"none in {self.key}"
        )

    def warning(self, source: str) -> str:
        """For a conversion that takes `key` all the same."""
        return (
            f"In {source}, {self.describe()}, the matrix that is taken. Take the other with "
            f"--counts {counts_name(self.other)}, or drop empty cells with --min-genes 1."
        )


def is_value(values: np.ndarray) -> np.ndarray:
    """An outer join fills a sparse matrix with zeros, and a dense one with NaN."""
    return (values != 0) & ~np.isnan(values)


def find_gap(container: Container, key: str, suspects: np.ndarray) -> Gap | None:
    """Look among the rising rows `suspects`. Other matrices are read only where one is empty."""
    others = [k for k in container.matrices() if k != key and (k in (X, RAW) or LAYER in k)]
    if not others or not len(suspects):
        return None
    matrix = container.matrix(key)
    cells, genes = matrix.shape
    empty = suspects[~rows_with(matrix, suspects, is_value)]
    gaps = []
    for name in others if len(empty) else ():
        try:
            other = container.matrix(name)
        except Unusable:  # It is nothing that could be taken instead.
            continue
        if other.shape[0] == cells:
            # Scaling turns a cell that really is empty into negative values.
            lost = int(rows_with(other, empty, lambda values: values > 0).sum())
            gaps += [Gap(key, name, lost, cells, other.shape[1] > genes)]
    gaps = [gap for gap in gaps if gap.lost]
    return min(gaps, key=lambda gap: (gap.more_genes, -gap.lost), default=None)


def rows_with(
    matrix: Matrix, rows: np.ndarray, test: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """For each of the rising `rows`, whether one of its values passes the test."""
    found = np.zeros(matrix.shape[0], bool)
    if isinstance(matrix, ByRow):
        for near in np.split(rows, np.flatnonzero(np.diff(rows // _READ_ROWS)) + 1):
            start, stop = (int(near[0]), int(near[-1]) + 1) if len(near) else (0, 0)
            for indptr, _, values, _ in matrix.rows(start, stop, _READ_MEMORY):
                stored = np.flatnonzero(np.diff(indptr))
                found[start + stored] = np.logical_or.reduceat(test(values), indptr[stored])
                start += len(indptr) - 1
    else:
        assert isinstance(matrix, Scattered)
        for entries in matrix.entries(0, matrix.nonzeros(), _READ_VALUES):
            found[entries.rows[test(entries.values)]] = True
            if found[rows].all():
                break
    return found[rows]
