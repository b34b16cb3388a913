"""The stored `var`: the inputs' own columns, with ours beside them."""

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note
from shardify._resolve.genes.positions import COLUMNS
from shardify._resolve.genes.table import GeneTable, or_missing
from shardify._resolve.genes.var_columns import NAME, OwnColumns
from shardify._schema.genes import EMBEDDING
from shardify._tables.frames import merge_frames, with_default_text

_POSITIONS = [*COLUMNS, "genomic_order", "position_bin"]
# The loader would take an input's column of one of these names for ours.
_RESERVED = ("organism", "genomic_order", "position_bin")


def our_columns(
    genes: GeneTable, flags: pd.DataFrame, embeddings: np.ndarray | None
) -> pd.DataFrame:
    columns = {"symbol": or_missing(genes.symbols)}
    if (genes.organisms != "").any():
        columns["organism"] = pd.Categorical(or_missing(genes.organisms))
    parts = [pd.DataFrame(columns), flags.reset_index(drop=True)]
    if embeddings is not None:
        parts.append(pd.DataFrame(embeddings).add_prefix(EMBEDDING))
    return pd.concat(parts, axis=1).set_axis(_unique_names(genes))


def build_var(
    ours: pd.DataFrame, own: OwnColumns, targets: np.ndarray, stored: pd.DataFrame | None
) -> pd.DataFrame:
    """Join the two, given each feature's row. Rows that are already `stored` stay as they are.

    Only their positions are taken anew, since a new gene may fall between two of them.
    """
    if own.left_out:
        note(
            f"var is full, so these columns of later inputs are left out: {listing(own.left_out)}."
        )
    first = 0 if stored is None else len(stored)
    theirs = own.frame(own.names, np.maximum(targets - first, -1), len(ours) - first)
    var = _beside(theirs.set_axis(ours.index[first:]), ours.iloc[first:])
    if stored is None:
        named = len(set(own.index_names)) == 1 and NAME not in var and own.index_names[0] not in var
        return var.rename_axis(own.index_names[0] if named else None)
    placed = ours[_POSITIONS] if "position_bin" in ours else ours[[]]
    if "position_bin" not in stored:
        stored = _beside(stored, placed.iloc[:first].set_axis(stored.index))
    if len(var):
        stored = with_default_text(merge_frames([stored, var])).rename_axis(stored.index.name)
    return stored.assign(**{name: column.array for name, column in placed.items()})


def _unique_names(genes: GeneTable) -> pd.Index:
    """The names. A later feature that shares one says what it is: `CD4 (Antibody Capture)`."""
    index = pd.Index(genes.names)
    if index.is_unique:
        return index
    ids, taken = genes.names.copy(), set(genes.names)
    for row in np.flatnonzero(index.duplicated()):
        ids[row] += f" ({genes.kinds[row] or genes.organisms[row] or 'gene'})"
        while ids[row] in taken:
            ids[row] += "'"
        taken.add(ids[row])
    return pd.Index(ids)


def _beside(theirs: pd.DataFrame, ours: pd.DataFrame) -> pd.DataFrame:
    if NAME in theirs:
        names = theirs[NAME].to_numpy(object, na_value=None)
        if ((names == ours.index.to_numpy(object)) | pd.isna(names)).all():
            theirs = theirs.drop(columns=NAME)
    renamed = {}
    for name in theirs.columns:
        if name in ours and _same(theirs[name], ours[name]):
            if ours[name].dtype.kind in "bif":
                theirs = theirs.assign(**{name: ours[name]})
            ours = ours.drop(columns=name)
        elif name in ours or (name != NAME and _is_reserved(name, ours)):
            renamed[name] = f"{name}_input".lstrip("_")
            while renamed[name] in theirs:
                renamed[name] += "_"
    if renamed:
        note(
            f"The var columns {listing(renamed)} differ from shardify's own of the same names, "
            f"and are kept as {listing(renamed.values())}."
        )
    return pd.concat([theirs.rename(columns=renamed), ours], axis=1) if theirs.shape[1] else ours


def _is_reserved(name: str, ours: pd.DataFrame) -> bool:
    return "is_gene" in ours and (name in _RESERVED or name.startswith(EMBEDDING))


def _same(first: pd.Series, second: pd.Series) -> bool:
    a, b = (column.to_numpy(object, na_value=None) for column in (first, second))
    return bool((a == b).all())
