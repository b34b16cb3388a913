"""Highly variable genes, as scanpy's `seurat_v3` flavour chooses them.

`statistics` stores every gene's rank, so that any number of genes can be chosen here from those.
"""

import hashlib
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, require, warn
from shardify._core.public import public
from shardify._schema.genes import organism_groups
from shardify._tables.where import checked_where

if TYPE_CHECKING:
    import pandas as pd

PURPOSE = "Choosing highly variable genes"
"""What the error says that scikit-misc is needed for."""

_LOESS_SPAN = 0.3
_MIN_GENES = 20


@public
@dataclass(frozen=True, eq=False, repr=False)
class HighlyVariable:
    """The `n` most variable genes of each organism in the training split, for `genes=`.

    They are those of `scanpy.pp.highly_variable_genes(flavor="seurat_v3")`, in stored order.

    Attributes:
        batch: An obs column. Genes are ranked within each of its values, as by `batch_key`.
        where: Rank genes on just these cells, whatever their split, instead of the training
            split: an expression over obs, or a boolean for each of its rows.

    Example:
        >>> loader = wds_loader("out/", genes=HighlyVariable(2000, batch="donor_id"))
    """

    n: int
    batch: str | None = None
    where: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.n, bool) or not isinstance(self.n, int | np.integer) or self.n < 1:
            raise InputError(f"HighlyVariable takes a number of genes, 1 or more, not {self.n!r}.")
        if not isinstance(self.batch, str | None):
            raise InputError(f"batch is the name of one obs column, not {self.batch!r}.")
        object.__setattr__(self, "n", operator.index(self.n))
        object.__setattr__(self, "where", checked_where(self.where))

    def __repr__(self) -> str:
        where = self.where
        if where is None:
            shown = ""
        elif isinstance(where, str):
            shown = f", where={where!r}"
        else:
            digest = hashlib.sha256(where.tobytes()).hexdigest()[:16]
            shown = f", where=<mask of {where.size:,} rows, {digest}>"
        return f"HighlyVariable(n={self.n}, batch={self.batch!r}{shown})"

    # A mask is an array, so it cannot be hashed or compared with ==. The repr has its digest.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, HighlyVariable) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def rank_column(batch: str | None, code: int = 0) -> str:
    """Name the column of each gene's rank in its organism: 0 for the most variable, -1 for none."""
    return "variable_rank" if batch is None else f"variable_rank:{batch}:{code}"


def has_ranks(statistics: "pd.DataFrame | None", batch: str | None) -> bool:
    """Return whether these statistics hold the ranks that `HighlyVariable(n, batch)` needs."""
    return statistics is not None and bool(_rank_columns(statistics, batch))


def variable_columns(
    which: HighlyVariable, statistics: "pd.DataFrame", var: "pd.DataFrame"
) -> np.ndarray:
    """Return the chosen genes' int64 columns, ascending.

    Genes are sorted by their median rank over the batches that have them in the top `n`. A tie goes
    to the gene that more batches have there.
    """
    names = _rank_columns(statistics, which.batch)
    if not names:
        require("skmisc.loess", "hvg", PURPOSE)
    ranks = statistics[names].to_numpy(np.int32)
    top = (ranks >= 0) & (ranks < which.n)
    genes = np.flatnonzero(top.any(axis=1))
    if not len(genes):
        within = "" if which.batch is None else f" within any value of {which.batch!r}"
        raise InputError(
            f"Too few genes vary{within} to fit a trend of variance against mean. "
            "Name the genes instead."
        )
    n_batches = top[genes].sum(axis=1)
    ordered = np.sort(np.where(top[genes], ranks[genes], np.iinfo(np.int32).max), axis=1)
    rows = np.arange(len(genes))
    twice_median = ordered[rows, (n_batches - 1) // 2] + ordered[rows, n_batches // 2]
    genes = genes[np.lexsort((-n_batches, twice_median))]
    groups = organism_groups(var)[genes]
    chosen = [genes[groups == group][: which.n] for group in np.unique(groups)]
    if (fewest := min(map(len, chosen))) < which.n:
        warn(f"{which} asks for more genes than there are: only {fewest:,} can be ranked.")
    return np.sort(np.concatenate(chosen))


def expected_variance(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the variance that a loess fit on log scales expects at each mean, or NaN if none."""
    varies = (variance > 0) & (mean > 0) & np.isfinite(variance)
    x, y = np.log10(mean[varies]), np.log10(variance[varies])
    expected = np.where(np.isfinite(variance), 1.0, np.nan)
    # On fewer points the Fortran code may crash rather than fail.
    if len(x) < _MIN_GENES or len(np.unique(x)) < 4:
        return expected * np.nan
    try:
        model = require("skmisc.loess", "hvg", PURPOSE).loess(x, y, span=_LOESS_SPAN, degree=2)
        model.fit()
    except ValueError:
        return expected * np.nan
    expected[varies] = 10**model.outputs.fitted_values
    return expected


def _rank_columns(statistics: "pd.DataFrame", batch: str | None) -> list[str]:
    if batch is None:
        return [name for name in statistics.columns if name == rank_column(None)]
    stem = rank_column(batch).rpartition(":")[0]
    return [name for name in statistics.columns if name.rpartition(":")[0] == stem]
