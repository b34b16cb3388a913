"""The genes of a shard set that is an input.

They are matched like any input's, but what the first conversion found out about them is taken as
it is. The columns that shardify added to `var` are not treated as the input's own.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shardify._core.errors import warn
from shardify._resolve.genes.table import as_texts, kinds_from_names, kinds_from_var
from shardify._schema.genes import EMBEDDING, LOCUS_COLUMNS, RANK_COLUMNS, true_genes

_FLAGS = ("symbol", "organism", "is_gene", "mito", "ribo", "hb")


def own_columns(var: pd.DataFrame) -> pd.DataFrame:
    """Return `var` without the columns that are worked out again. Positions stay."""
    return var.drop(columns=[*_FLAGS, *RANK_COLUMNS, *_embeddings(var)], errors="ignore")


def names_kinds_and_organisms(var: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return these columns of a `GeneTable`. `CD4 (Antibody Capture)` is named `CD4` again."""
    names, is_gene = as_texts(var.index).copy(), true_genes(var)
    kinds = kinds_from_names(names)
    if (stated := kinds_from_var(var)) is not None:
        kinds = np.where(stated != "", stated, kinds)
    kinds = np.where(is_gene, "", np.where(kinds != "", kinds, "other")).astype(object)
    for row in np.flatnonzero(~is_gene):
        names[row] = names[row].removesuffix(f" ({kinds[row]})")
    organisms = as_texts(var["organism"]) if "organism" in var else np.full(len(var), "", object)
    return names, kinds, organisms


def with_stored_columns(
    var: pd.DataFrame, stored: pd.DataFrame, targets: np.ndarray, *, new_positions: bool
) -> pd.DataFrame:
    """Return the rows of the `stored` var, if it has every gene of the newly built `var`.

    The new one then adds only the columns that are new, or that an option has changed.

    Args:
        targets: For each stored gene, its row of `var`, or -1.
        new_positions: Whether `--gene-positions` is given.
    """
    rows = np.full(len(var) + 1, -1)
    rows[targets] = np.arange(len(targets))
    rows = rows[:-1]
    if (rows < 0).any():
        if _embeddings(stored) and not _embeddings(var):
            warn("Some genes have no embedding, so all are left out. Give them with --genes TABLE.")
        return var
    changed: Sequence[str] = (*_FLAGS, *RANK_COLUMNS, *LOCUS_COLUMNS) if new_positions else ()
    if not np.array_equal(rows, np.arange(len(stored))):
        stored, changed = stored.iloc[rows].set_axis(var.index), (*changed, *RANK_COLUMNS)
    if _embeddings(var):
        stored = stored.drop(columns=_embeddings(stored))
    # Where only the names of repeated genes differ, `_name` would repeat the stored index.
    new = [name for name in var if name in changed or name not in (*stored, "_name")]
    return stored.assign(**{name: var[name].array for name in new})


def _embeddings(var: pd.DataFrame) -> list[str]:
    return [name for name in var if str(name).startswith(EMBEDDING) and name[-1].isdigit()]
