"""Warning of an input that is mostly empty droplets, such as an aligner's raw matrix."""

from collections.abc import Mapping

import numpy as np

from shardify._core.errors import listing, warn
from shardify._sources.cells.matrices import Csr, Matrix
from shardify._sources.cells.source import CellSource

_USUAL_MIN_GENES = 200
_SMALL_MATRIX = 1 << 18


def advised_min_genes(source: CellSource) -> int | None:
    """The `--min-genes` to advise if most of the input's barcodes are empty, and else None."""
    with source.open() as container:
        matrix = container.matrix(source.matrix)
        cells, width = matrix.shape
        if not cells or not _worth_counting(matrix):
            return None
        genes = matrix.genes_per_cell()
    # The limit is relative to the input's deep cells and to its number of genes, so that shallow
    # cells and small panels do not count as empty.
    deep = int(np.sort(genes)[-1 - min(10, cells // 100)])
    advised = max(1, min(_USUAL_MIN_GENES, deep // 10, width // 100))
    return advised if genes.any() and np.mean(genes < advised / 2) > 0.5 else None


def warn_of_droplets(advised: Mapping[str, int]) -> None:
    """Give one warning for all inputs. `advised` has each one's `advised_min_genes`, by name."""
    if advised:
        names = listing(advised, 3) if len(advised) > 1 else next(iter(advised))
        warn(
            f"Most barcodes of {names} have few counts or none, and look like empty droplets. "
            "Each becomes a cell. Convert the filtered matrix instead, or drop them with "
            f"--min-genes {min(advised.values())}"
        )


def _worth_counting(matrix: Matrix) -> bool:
    """A large matrix that is not CSR is read only if its cells have few genes on average."""
    if isinstance(matrix, Csr) or (stored := matrix.nonzeros()) <= _SMALL_MATRIX:
        return True
    return stored / matrix.shape[0] < min(2 * _USUAL_MIN_GENES, matrix.shape[1] / 20)
