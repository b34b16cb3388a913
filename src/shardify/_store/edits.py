"""Detecting a user's edits to `shards.obs` and `shards.var`.

An edit such as `shards.obs["age"] = 0` changes only the table in memory, and loaders read the
stored one. So that no edit is ignored in silence, the table that the user was given (`shown`) is
compared with the stored one. This module imports pandas, so `shard_set` imports it lazily.
"""

from collections.abc import Sequence

import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number
from shardify._tables.frames import with_default_text
from shardify._tables.values import text_of

FIXED_OBS = ("_label", "_split", "_total_counts")
"""Columns of obs whose values loaders always take from the shards."""

ROW_IDENTITY = ("_source", "_row")
"""Columns of obs that together identify a sample. If they differ, rows have moved."""

FIXED_VAR = ("is_gene", "organism")
"""Columns of var on which the stored totals and gene statistics depend."""

OBS_REMEDY = (
    "To choose samples by your own values, pass a boolean mask as where=. To get them in a batch, "
    "look them up by batch['index']. To store them, use shardify.annotate."
)


def edited_columns(shown: pd.DataFrame, stored: pd.DataFrame) -> list[str]:
    """Return the columns of `stored` whose values differ in `shown`. A new dtype is no edit."""
    return [
        name
        for name, column in with_default_text(stored).items()
        if name in shown.columns and not _same_values(shown[name], column)
    ]


def _same_values(shown: pd.Series, stored: pd.Series) -> bool:
    return shown.array.equals(stored.array) or text_of(shown).equals(text_of(stored))


def were_edited(columns: Sequence[str], table: str) -> str:
    """Return the start of a message: `'age' of shards.obs was edited`."""
    return f"{listing(columns)} of shards.{table} {by_number(len(columns), 'was', 'were')} edited"


def is_reordered(shown: pd.Index, stored: pd.Index) -> bool:
    """Whether the two indexes hold the same names in different orders."""
    return (
        len(shown) == len(stored)
        and not shown.equals(stored)
        and bool(shown.isin(stored).all() and stored.isin(shown).all())
    )


def warn_of_obs_edits(shown: pd.DataFrame, stored: pd.DataFrame, label: Sequence[str]) -> None:
    """Warn if rows were moved, or if one of the columns in `stored` was edited."""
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
            f"{were_edited(edited, 'obs')}, which the loader ignores: it uses the "
            f"stored labels, splits and totals. {OBS_REMEDY}"
            + (relabel if set(edited) & {"_label", *label} else "")
        )


def check_gene_rows(name: str, table: pd.DataFrame, genes: pd.DataFrame) -> None:
    """Raise if the table's rows are no longer those of `genes`. Renaming them is allowed."""
    moved = len(table) != len(genes) or is_reordered(table.index, genes.index)
    has_symbols = "symbol" in table and "symbol" in genes
    if not moved and has_symbols and not table.index.equals(genes.index):
        # The ids were renamed, so only the symbols can show a new order.
        moved = is_reordered(pd.Index(table["symbol"]), pd.Index(genes["symbol"]))
    if moved:
        raise InputError(
            f"Rows of {name} were dropped, added or reordered, so they no longer match the stored "
            "genes. Open the shards or the schema again, edit only a copy(), and choose genes "
            "with genes=."
        )


def var_snapshot(var: pd.DataFrame) -> pd.DataFrame:
    """Copy the part of `var` that `check_var` compares."""
    return var.filter(["symbol", *FIXED_VAR]).copy().set_axis(var.index.copy(deep=True))


def check_var(shown: pd.DataFrame, stored: pd.DataFrame) -> None:
    """Raise if genes were moved, and warn of edits that stored results do not follow."""
    check_gene_rows("shards.var", shown, stored)
    if edited := edited_columns(shown, stored.filter(FIXED_VAR)):
        warn(
            f"{were_edited(edited, 'var')}. That changes neither the cells' totals "
            "nor gene statistics that were stored or computed before. Choose genes with genes=."
        )
