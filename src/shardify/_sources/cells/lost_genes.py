"""Noticing a layer that is zero for many of the genes of X, as after an outer join of genes.

X must have its values in the same places as the layer for the other genes. So an X that was
imputed, or a layer that was corrected for ambient RNA, is not taken for this.
"""

import numpy as np

from shardify._sources.cells.containers import LAYER, Container, X
from shardify._sources.cells.matrices import Csc, Matrix, RowMatrix
from shardify._sources.read_errors import Unusable

_SPANS, _SPAN_ROWS, _MEMORY = 4, 64, 64 << 20
_LEAST_LOST, _LEAST_ALIKE = 0.02, 0.9


def find_lost_genes(container: Container, key: str) -> np.ndarray:
    """Return the columns that have values in X but none in the layer `key`, if there are many."""
    none = np.empty(0, np.int64)
    if not key.startswith(LAYER) or X not in container.matrices():
        return none
    try:
        layer, x = container.matrix(key), container.matrix(X)
        if layer.shape != x.shape or isinstance(layer, Csc) != isinstance(x, Csc):
            return none
        in_layer, in_x = _values_per_gene(layer), _values_per_gene(x)
    except Unusable:  # X is not needed, and a fault in the layer is found when it is converted.
        return none
    lost, kept = np.flatnonzero((in_x > 0) & (in_layer == 0)), in_layer > 0
    is_alike = kept.any() and (in_x == in_layer)[kept].mean() >= _LEAST_ALIKE
    return lost if is_alike and len(lost) >= _LEAST_LOST * np.count_nonzero(in_x) else none


def _values_per_gene(matrix: Matrix) -> np.ndarray:
    """Count each gene's positive values in a few spans of cells, or for CSC all that it stores."""
    cells, genes = matrix.shape
    if isinstance(matrix, Csc):
        return np.diff(matrix.offsets(0, genes))
    counts = np.zeros(genes, np.int64)
    if not isinstance(matrix, RowMatrix):
        return counts
    for span in range(_SPANS):
        start, stop = cells * span // _SPANS, cells * (span + 1) // _SPANS
        for _, columns, values, _ in matrix.rows(start, min(start + _SPAN_ROWS, stop), _MEMORY):
            np.add.at(counts, columns[(values > 0) & (columns >= 0) & (columns < genes)], 1)
    return counts
