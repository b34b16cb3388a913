"""Finding users' edits to a shard set's tables, which change only the copy in memory."""

from collections.abc import Sequence

import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._schema.encoders import text_of
from shardify._tables.frames import with_default_text

FIXED_OBS = ("_label", "_split", "_total_counts")
"""Columns that show what every loader takes from the shards."""

ROW_IDENTITY = ("_source", "_row")

FIXED_VAR = ("is_gene", "organism")
"""Columns of var on which the stored totals and gene statistics depend."""

OBS_REMEDY = (
    "To choose samples by your own values, pass a boolean mask as where=. To get them in a batch, "
    "look them up by batch['index']. To store them, convert again with --labels FILE."
)


def edited_columns(shown: pd.DataFrame, stored: pd.DataFrame) -> list[str]:
    """The columns of `stored` that hold other values in `shown`. A change of type is no edit."""
    return [
        name
        for name, column in with_default_text(stored).items()
        if name in shown.columns and not _same_values(shown[name], column)
    ]


def _same_values(shown: pd.Series, stored: pd.Series) -> bool:
    return shown.array.equals(stored.array) or text_of(shown).equals(text_of(stored))


def is_reordered(shown: pd.Index, stored: pd.Index) -> bool:
    """Whether these are the same names in another order."""
    return (
        len(shown) == len(stored)
        and not shown.equals(stored)
        and bool(shown.isin(stored).all() and stored.isin(shown).all())
    )


def review_obs(shown: pd.DataFrame, stored: pd.DataFrame, label: Sequence[str]) -> None:
    """Warn of edits that a user would expect to change any loader's batches."""
    edited = edited_columns(shown, stored)
    if len(shown) != len(stored) or set(edited) & set(ROW_IDENTITY):
        warn(
            "Rows of shards.obs were dropped, added or reordered, which the loader ignores: it "
            "draws the stored samples, and masks and batch['index'] go by the stored order. Edit "
            "shards.obs.copy() instead, and choose samples with where=."
        )
    elif edited:
        relabel = " To rename classes, convert again with --rename-labels FILE."
        warn(
            f"{listing(edited)} of shards.obs was edited, which the loader ignores: it uses the "
            f"stored labels, splits and totals. {OBS_REMEDY}"
            + (relabel if set(edited) & {"_label", *label} else "")
        )


def check_gene_rows(name: str, table: pd.DataFrame, genes: pd.DataFrame) -> None:
    """Refuse a table whose rows are no longer those of `genes`. They may have been renamed."""
    moved = len(table) != len(genes) or is_reordered(table.index, genes.index)
    if (
        not moved
        and not table.index.equals(genes.index)
        and "symbol" in table
        and "symbol" in genes
    ):
        moved = is_reordered(pd.Index(table["symbol"]), pd.Index(genes["symbol"]))
    if moved:
        raise InputError(
            f"Rows of {name} were dropped, added or reordered, so they no longer match the stored "
            "genes. Open the shards or the schema again, edit only a copy(), and choose genes "
            "with genes=."
        )


def var_snapshot(var: pd.DataFrame) -> pd.DataFrame:
    """A copy of what `review_var` compares."""
    return var.filter(["symbol", *FIXED_VAR]).copy().set_axis(var.index.copy(deep=True))


def review_var(shown: pd.DataFrame, stored: pd.DataFrame) -> None:
    """Loaders use `var` as it is in memory, but what was stored does not follow it."""
    check_gene_rows("shards.var", shown, stored)
    if edited := edited_columns(shown, stored.filter(FIXED_VAR)):
        warn(
            f"{listing(edited)} of shards.var was edited. Cells' totals, and gene statistics that "
            "were stored or computed before, ignore that. Choose genes with genes= instead."
        )
