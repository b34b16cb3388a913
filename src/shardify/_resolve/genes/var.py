"""Building the stored `var`: the inputs' own columns, followed by the columns that we add."""

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note
from shardify._core.units import by_number
from shardify._resolve.genes.inputs import INPUT_NAME, InputVarColumns
from shardify._resolve.genes.table import GeneTable, as_texts, or_missing
from shardify._schema.genes import EMBEDDING, LOCUS_COLUMNS, RANK_COLUMNS, stored_ids
from shardify._tables.frames import merge_frames, with_default_text

_POSITION_COLUMNS = [*LOCUS_COLUMNS, *RANK_COLUMNS]
# The loader would take an input's column of one of these names for ours.
_RESERVED = ("organism", *RANK_COLUMNS)
_MATCHED_ID = "_gene_id"
"""`stored_ids` reads this column as it does any that is named for ids."""


def our_columns(
    genes: GeneTable, flags: pd.DataFrame, embeddings: np.ndarray | None
) -> pd.DataFrame:
    """Return the columns that we add, but for positions, indexed by the genes' names."""
    columns = {"symbol": or_missing(genes.symbols)}
    if (genes.organisms != "").any():
        columns["organism"] = pd.Categorical(or_missing(genes.organisms))
    parts = [pd.DataFrame(columns), flags.reset_index(drop=True)]
    if embeddings is not None:
        parts.append(pd.DataFrame(embeddings).add_prefix(EMBEDDING))
    return pd.concat(parts, axis=1).set_axis(_unique_names(genes))


def build_var(
    ours: pd.DataFrame, given: InputVarColumns, targets: np.ndarray, stored: pd.DataFrame | None
) -> pd.DataFrame:
    """Join the inputs' columns and ours. `targets` gives each feature's row, or -1.

    Rows that are already `stored` stay as they are. Only their position columns are replaced,
    since a new gene may fall between two of them.
    """
    if given.left_out:
        left_out = listing(given.left_out)
        note(f"var has too many columns to take these from later inputs: {left_out}.")
    n_stored = 0 if stored is None else len(stored)
    theirs = given.frame(given.pieces, np.maximum(targets - n_stored, -1), len(ours) - n_stored)
    var = _join_columns(theirs.set_axis(ours.index[n_stored:]), ours.iloc[n_stored:])
    if stored is None:
        # The index keeps its name if it is the inputs' own index, and all give it that name.
        name = given.index_names[0]
        keeps_name = len(set(given.index_names)) == 1 and INPUT_NAME not in var and name not in var
        return var.rename_axis(name if keeps_name else None)
    positions = ours[_POSITION_COLUMNS] if "position_bin" in ours else ours[[]]
    if "position_bin" not in stored:
        stored = _join_columns(stored, positions.iloc[:n_stored].set_axis(stored.index))
    if len(var):
        stored = with_default_text(merge_frames([stored, var])).rename_axis(stored.index.name)
    return stored.assign(**{name: column.array for name, column in positions.items()})


def with_matched_ids(var: pd.DataFrame, ids: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
    """Record the stable id of each gene that has none in `var`, and was matched by its symbol.

    A later input then finds the gene by id, even under a new symbol. An id that went to several
    genes, or a gene that got several ids, settles nothing.

    Args:
        ids, targets: Each feature's stable id or an empty text, and its row of `var` or -1.
    """
    matched = (ids != "") & (targets >= 0)
    ids, targets = ids[matched], targets[matched]
    if (var.index.to_numpy(object)[targets] == ids).all():
        return var
    known = stored_ids(var)
    pairs = pd.DataFrame({"id": ids, "row": targets}).drop_duplicates()
    is_clear = ~pairs.duplicated("id", keep=False) & ~pairs.duplicated("row", keep=False)
    new = pairs[is_clear & (known[pairs["row"]] == "") & ~pairs["id"].isin(known)]
    if new.empty:
        return var
    column = as_texts(var.get(_MATCHED_ID, np.full(len(var), "", object))).copy()
    column[new["row"]] = new["id"]
    return with_default_text(var.assign(**{_MATCHED_ID: or_missing(column)}))


def _unique_names(genes: GeneTable) -> pd.Index:
    """Return the names. A repeat gets its kind or organism added: `CD4 (Antibody Capture)`."""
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


def _join_columns(theirs: pd.DataFrame, ours: pd.DataFrame) -> pd.DataFrame:
    """Put our columns after the inputs'.

    An input's column that has the name of one of ours is kept once if the values are the same,
    and is otherwise renamed to `NAME_input`. `INPUT_NAME` is dropped if it only repeats the index.
    """
    if INPUT_NAME in theirs:
        names = theirs[INPUT_NAME].to_numpy(object, na_value=None)
        if ((names == ours.index.to_numpy(object)) | pd.isna(names)).all():
            theirs = theirs.drop(columns=INPUT_NAME)
    renamed = {}
    for name in theirs.columns:
        if name in ours and _same_values(theirs[name], ours[name]):
            if ours[name].dtype.kind in "bif":
                theirs = theirs.assign(**{name: ours[name]})
            ours = ours.drop(columns=name)
        elif name in ours or (name != INPUT_NAME and _is_reserved(name, ours)):
            renamed[name] = f"{name}_input".lstrip("_")
            while renamed[name] in theirs:
                renamed[name] += "_"
    if renamed:
        columns = by_number(len(renamed), "column", "columns")
        note(
            f"Renamed the inputs' var {columns} {listing(renamed)} to {listing(renamed.values())}, "
            "since shardify uses such names for other content."
        )
    return pd.concat([theirs.rename(columns=renamed), ours], axis=1) if theirs.shape[1] else ours


def _is_reserved(name: str, ours: pd.DataFrame) -> bool:
    """Return whether the name is reserved. It is only when `ours` is more than the positions."""
    return "is_gene" in ours and (name in _RESERVED or name.startswith(EMBEDDING))


def _same_values(first: pd.Series, second: pd.Series) -> bool:
    a, b = (column.to_numpy(object, na_value=None) for column in (first, second))
    return bool((a == b).all())
