"""Statistics of each gene over the cells in which it was measured.

The caller reads the cells, four times over. The first pass gives means and variances, the second
the clipped variances by which `seurat_v3` ranks genes, and all four the medians. A *batch* here is
a value of an obs column, as in scanpy's `batch_key`.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, require, warn
from shardify._native.kernels import kernel
from shardify._schema.columns import SparseRows
from shardify._schema.genes import organism_groups, ranked_features, true_genes
from shardify._stats.medians import PASSES, Medians
from shardify._stats.variable_genes import PURPOSE, expected_variance, rank_column

_MAX_BATCH_GENES = 100_000_000
"""The limit on batches times genes. Each pair takes about 30 bytes during the computation."""


class CellBlock(NamedTuple):
    """Some cells, with what the statistics need to know about each.

    Attributes:
        rows: The cells' values over all stored columns, with no column twice in a row.
        totals: Each cell's recorded total.
        panels: Each cell's row in the table of panels.
        batches: Each cell's batch, or -1 where it is in none. None if there are no batches.
    """

    rows: SparseRows
    totals: np.ndarray
    panels: np.ndarray
    batches: np.ndarray | None = None


def gene_statistics(
    scan: Callable[[], Iterable[CellBlock]],
    var: pd.DataFrame,
    panels: np.ndarray,
    *,
    batch: str | None = None,
    n_batches: int = 0,
) -> pd.DataFrame:
    """Return a row for each gene of `var`. Every call of `scan` must give the same cells.

    Args:
        panels: bool, panels by genes: which genes were measured.
        batch: The name of the obs column that `CellBlock.batches` encodes, with `n_batches` codes.

    Returns:
        `mean` and `variance` of the stored values, `n_measured`, `n_expressing`, and the
        `nonzero_median` of `value / total * 1e4`. With scikit-misc, also `seurat_v3`'s
        `variance_norm` and the ranks that `variable_columns` reads.
    """
    if n_batches * len(var) > _MAX_BATCH_GENES:
        raise InputError(
            f"{batch!r} has {n_batches:,} values, and with {len(var):,} genes the limit is "
            f"{_MAX_BATCH_GENES // len(var):,}. Give a coarser batch column."
        )
    if batch is not None:
        require("skmisc.loess", "hvg", PURPOSE)
    moments, medians = _Moments(panels, 1 + n_batches), Medians(len(var))
    can_rank = find_spec("skmisc") is not None
    has_genes = true_genes(var).any()
    for pass_number in range(PASSES):
        for cells in scan():
            cells = _checked(cells, panels, n_batches)
            medians.add(cells.rows, cells.totals if has_genes else _feature_totals(cells))
            if pass_number == 0:
                moments.add(cells)
            elif pass_number == 1 and can_rank:
                moments.add_clipped(cells)
        medians.end_pass()
        if pass_number == 0:
            columns = moments.summary()
            if can_rank:
                moments.fit(_genes_by_organism(var))
    columns["nonzero_median"] = medians.values
    if can_rank:
        columns |= _rank_columns(moments, _genes_by_organism(var), batch)
    return pd.DataFrame(columns, index=var.index)


@kernel
def _add_sums(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    groups: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    expressing: np.ndarray,
) -> None:
    """Add each value and its square to group 0 and to its cell's group, and count the nonzeros."""
    for cell in range(len(groups)):
        group = groups[cell]
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene, value = indices[entry], np.float64(values[entry])
            sums[0, gene] += value
            squares[0, gene] += value * value
            expressing[gene] += abs(value) > 0
            if group:
                sums[group, gene] += value
                squares[group, gene] += value * value


@kernel
def _add_clipped(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    groups: np.ndarray,
    means: np.ndarray,
    limits: np.ndarray,
    excess: np.ndarray,
) -> None:
    """Clip each value to its limit, and add `(value - mean)² - mean²` to `excess`.

    That term is 0 for a zero, so only stored values are visited. `standardised` adds back the
    `mean²` of every measured cell.
    """
    for cell in range(len(groups)):
        group = groups[cell]
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene = indices[entry]
            value = min(np.float64(values[entry]), limits[0, gene])
            excess[0, gene] += value * (value - 2 * means[0, gene])
            if group:
                value = min(np.float64(values[entry]), limits[group, gene])
                excess[group, gene] += value * (value - 2 * means[group, gene])


class _Moments:
    """Sums for each group and gene. Group 0 is all cells, and group `k + 1` is batch `k`."""

    def __init__(self, panels: np.ndarray, n_groups: int) -> None:
        self.panels = panels
        self.cells = np.zeros((n_groups, len(panels)), np.int64)  # Counted by group and panel.
        self.expressing = np.zeros(panels.shape[1], np.int64)
        self.sums, self.squares, self.excess = np.zeros((3, n_groups, panels.shape[1]))
        # To save memory (up to 10^8 entries each), `fit` overwrites `sums` and `squares`.
        self.means, self.limits = self.sums, self.squares

    def add(self, cells: CellBlock) -> None:
        groups = _cell_groups(cells)
        np.add.at(self.cells[0], cells.panels, 1)
        np.add.at(self.cells, (groups, cells.panels), groups > 0)
        _add_sums(*cells.rows[:3], groups, self.sums, self.squares, self.expressing)

    def measured(self, group: int) -> np.ndarray:
        """Return, for each gene, the number of the group's cells in which it was measured."""
        sizes = np.zeros(self.panels.shape[1], np.int64)
        for panel in np.flatnonzero(self.cells[group]):
            sizes += self.cells[group, panel] * self.panels[panel]
        return sizes

    def summary(self) -> dict[str, np.ndarray]:
        """Return the columns that the first pass gives. Call this before `fit`."""
        sizes = self.measured(0)
        mean, variance = _mean_variance(self.sums[0], self.squares[0], sizes)
        counts = {"n_measured": sizes, "n_expressing": self.expressing}
        return {"mean": mean, "variance": variance, **counts}

    def fit(self, organisms: list[np.ndarray]) -> None:
        """Fit variance to mean, and set each limit to `mean + √cells × expected deviation`."""
        for group in range(len(self.cells)):
            sizes = self.measured(group)
            mean, variance = _mean_variance(self.sums[group], self.squares[group], sizes)
            expected = np.full(len(sizes), np.nan)
            for genes in organisms:
                expected[genes] = expected_variance(mean[genes], variance[genes])
            self.means[group], self.limits[group] = mean, mean + np.sqrt(expected * sizes)

    def add_clipped(self, cells: CellBlock) -> None:
        _add_clipped(*cells.rows[:3], _cell_groups(cells), self.means, self.limits, self.excess)

    def standardised(self, group: int) -> np.ndarray:
        """Return the clipped values' variance divided by the expected one, or NaN if no fit."""
        sizes, mean = self.measured(group), self.means[group]
        with np.errstate(divide="ignore", invalid="ignore"):
            expected = (self.limits[group] - mean) ** 2 / sizes
            return (sizes * mean**2 + self.excess[group]) / ((sizes - 1) * expected)


def _rank_columns(
    moments: _Moments, organisms: list[np.ndarray], batch: str | None
) -> dict[str, np.ndarray]:
    """Return `variance_norm`, and each gene's rank in its organism, overall and by batch."""
    columns, unfit = {"variance_norm": moments.standardised(0)}, 0
    for group, cells in enumerate(moments.cells.sum(axis=1)):
        scores = moments.standardised(group)
        ranks = np.full(len(scores), -1, np.int32)
        for genes in organisms:
            genes = genes[np.isfinite(scores[genes])]
            ranks[genes[np.argsort(-scores[genes], kind="stable")]] = np.arange(len(genes))
        if group == 0 or cells:
            columns[rank_column(None if group == 0 else batch, group - 1)] = ranks
        unfit += bool(group and cells and ranks.max() < 0)
    if unfit:
        warn(f"Too few counts to rank genes in {unfit:,} of the {batch!r} batches: left out.")
    return columns


def _mean_variance(
    sums: np.ndarray, squares: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = sums / sizes
        variance = np.maximum(squares / sizes - mean**2, 0) * (sizes / (sizes - 1))
    return mean, np.where(sizes > 1, variance, np.nan)


def _genes_by_organism(var: pd.DataFrame) -> list[np.ndarray]:
    """Return the columns of each organism's genes."""
    groups, ranked = organism_groups(var), ranked_features(var)
    return [np.flatnonzero(ranked & (groups == group)) for group in np.unique(groups[ranked])]


def _feature_totals(cells: CellBlock) -> np.ndarray:
    """Return each cell's total in a shard set that has no genes, such as one of peaks.

    Earlier releases recorded these too low, so take the row's own sum where that is larger.
    """
    indptr, _, values = cells.rows[:3]
    sums = np.append(0, values[indptr[0] : indptr[-1]].cumsum(dtype=np.float64))
    return np.maximum(cells.totals, np.diff(sums[indptr - indptr[0]]))


def _cell_groups(cells: CellBlock) -> np.ndarray:
    """Return each cell's group in `_Moments`: its batch plus 1, or 0 if it has no batch."""
    if cells.batches is None:
        return np.zeros(len(cells.totals), np.int64)
    return np.asarray(cells.batches, np.int64) + 1


def _checked(cells: CellBlock, panels: np.ndarray, n_batches: int) -> CellBlock:
    """Cast a block to the kernels' types, and check its indices, since kernels check no bounds."""
    dtypes = (np.int64, np.int32, np.float32, np.float64)
    indptr, indices, values, totals = (
        np.require(array, dtype, ("C", "W"))
        for array, dtype in zip((*cells.rows[:3], cells.totals), dtypes, strict=True)
    )
    groups, used = _cell_groups(cells), indices[indptr[0] : indptr[-1]]
    if not (
        len(indptr) - 1 == len(totals) == len(groups)
        and (np.diff(indptr, prepend=0, append=min(len(indices), len(values))) >= 0).all()
        and used.view(np.uint32).max(initial=0) < panels.shape[1]
        and 0 <= groups.min(initial=0) <= groups.max(initial=0) <= n_batches
    ):
        raise ValueError("A block of cells does not fit its genes or batches.")
    return cells._replace(rows=SparseRows(indptr, indices, values, panels.shape[1]), totals=totals)
