"""Noticing an input that is mostly empty droplets, such as an aligner's raw matrix."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardify._core.errors import listing, warn
from shardify._sources.cells.matrices import ByRow, Csr, Entries, Matrix, Scattered
from shardify._sources.cells.source import CellSource

_USUAL_MIN_GENES = 200
_BLOCK = 1 << 18
_MEMORY = 1 << 26


def entries_of(matrix: Matrix, block: int = _BLOCK) -> Iterator[Entries]:
    """Every stored value of a matrix of any kind, in small blocks."""
    if isinstance(matrix, Scattered):
        yield from matrix.entries(0, matrix.nonzeros(), block)
        return
    assert isinstance(matrix, ByRow)
    first = 0
    for rows in matrix.rows(0, matrix.shape[0], _MEMORY):
        lengths = np.diff(rows.indptr)
        yield Entries(first + np.arange(len(lengths)).repeat(lengths), rows.indices, rows.values)
        first += len(lengths)


def genes_per_cell(matrix: Matrix) -> np.ndarray:
    """How many values each cell has stored. Unless the matrix is CSR, this reads all of it."""
    if isinstance(matrix, Csr):
        return np.diff(matrix.indptr.read(0, matrix.shape[0] + 1).astype(np.int64))
    genes = np.zeros(matrix.shape[0], np.int64)
    for entries in entries_of(matrix):
        np.add.at(genes, entries.rows, 1)
    return genes


def min_genes_for(source: CellSource) -> int | None:
    """The `--min-genes` to advise if most of the input's barcodes are empty, and else None."""
    with source.open() as container:
        matrix = container.matrix(source.matrix)
        cells, width = matrix.shape
        if not cells or not _worth_counting(matrix):
            return None
        genes = genes_per_cell(matrix)
    # The limit is relative to the input's deep cells and to its number of genes, so that shallow
    # cells and small panels do not count as empty.
    deep = int(np.sort(genes)[-1 - min(10, cells // 100)])
    advised = max(1, min(_USUAL_MIN_GENES, deep // 10, width // 100))
    return advised if genes.any() and np.mean(genes < advised / 2) > 0.5 else None


def warn_of_droplets(advised: Mapping[str, int]) -> None:
    """`advised` is the result of `min_genes_for`, by the name of the input."""
    if advised:
        names = listing(advised, 3) if len(advised) > 1 else next(iter(advised))
        warn(
            f"Most barcodes of {names} have few counts or none, and look like empty droplets. "
            "Each becomes a cell. Convert the filtered matrix instead, or drop them with "
            f"--min-genes {min(advised.values())}"
        )


def _worth_counting(matrix: Matrix) -> bool:
    """A large matrix is read for this check only if its mean depth is suspiciously low."""
    if isinstance(matrix, Csr) or (stored := matrix.nonzeros()) <= _BLOCK:
        return True
    return stored / matrix.shape[0] < min(2 * _USUAL_MIN_GENES, matrix.shape[1] / 20)
