"""`--gene-map`: a table that gives genes new ids, before the inputs' genes are matched.

A mapped gene is known only by its new id. It loses its organism too, so that it can meet its
ortholog. `matching` then treats it as any other gene, and genes that meet are summed.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import counted
from shardify._resolve.genes.inputs import InputFeatures
from shardify._resolve.genes.table import (
    AMBIGUOUS,
    MISSING,
    GeneTable,
    are_stable_ids,
    look_up,
    most_common,
)
from shardify._resolve.labels.tables import find_two_columns
from shardify._schema.genes import MISSING_TEXTS, strip_version
from shardify._tables import numbers
from shardify._tables.user_tables import read_table
from shardify._tables.values import text

_KINDS = ("", "_id", "_gene", "_gene_id", "_symbol", "_name")
_OLD = [f"{word}{kind}" for word in ("old", "from", "source") for kind in _KINDS]
_NEW = [f"{word}{kind}" for word in ("new", "to", "target") for kind in _KINDS]
_BLANKS = ("", "-", "--", "---", ".", "?", "NULL", "null", *MISSING_TEXTS, *numbers.MISSING)
"""What tables of orthologs, databases and spreadsheets write where a gene has no other id."""


@dataclass(frozen=True)
class GeneMap:
    """The distinct rows of the table at `path`, without the versions of Ensembl ids."""

    path: str
    old: list[str]
    new: list[str]

    @classmethod
    def read(cls, path: str) -> "GeneMap":
        """Read the table. A row with a blank, as for a gene with no ortholog, maps nothing."""
        table = read_table(path, expect=(*_OLD, *_NEW))
        table = table[list(find_two_columns(table, _OLD, _NEW, path))].dropna()
        old, new = (strip_version([text(v).strip() for v in ids]) for _, ids in table.items())
        # pandas writes the Entrez id 920 as 920.0 if its column has a blank.
        pairs = pd.DataFrame({"old": old, "new": new}).replace(r"^(\d+)\.0$", r"\1", regex=True)
        pairs = pairs[~pairs.isin(_BLANKS).any(axis=1)].drop_duplicates()
        if pairs.empty:
            raise InputError(f"{path} has no row with an old and a new id. Add one for each gene.")
        return cls(path, pairs["old"].tolist(), pairs["new"].tolist())

    def apply(self, inputs: InputFeatures, base: GeneTable) -> dict[str, Any]:
        """Give the inputs' features their new ids, and return the findings for the manifest."""
        genes, old = inputs.features, np.array(self.old, object)
        new = GeneTable.of(np.array(self.new, object))
        organisms = {*genes.organisms, *base.organisms, *new.organisms} - {""}

        # Match by name, then id, then symbol. If all genes are of one organism, a gene with a
        # stable id that matches only by symbol keeps its id, and at most its symbol changes.
        rows, by_symbol = look_up(genes.names, old), look_up(genes.symbols, old)
        rows = np.where(rows == MISSING, look_up(genes.ids, old), rows)
        rows = np.where((rows == MISSING) & (~genes.stable | (len(organisms) > 1)), by_symbol, rows)
        rows[~genes.is_gene] = MISSING
        if len(ambiguous := pd.unique(genes.names[rows == AMBIGUOUS])):
            raise InputError(
                f"{self.path} gives several new ids for {listing(ambiguous)}. Keep one row for "
                "each, such as only the one-to-one orthologs."
            )
        new_symbol = (rows < 0) & (by_symbol >= 0) & genes.is_gene
        new_symbol[new_symbol] = ~new.stable[by_symbol[new_symbol]]
        symbols = genes.symbols.copy()
        symbols[new_symbol] = new.names[by_symbol[new_symbol]]
        found = (rows >= 0) | new_symbol
        changed = symbols != genes.symbols

        # A row that maps an id to itself matters only between organisms, as for the symbol C3.
        mapped = np.flatnonzero(rows >= 0)
        differs = old[rows[mapped]] != new.names[rows[mapped]]
        changed[mapped[differs]] = True
        mapped = mapped[differs | (len(organisms) > 1)]
        before, after = genes[mapped], new[rows[mapped]]
        same_organism = (before.organisms == after.organisms) | (before.organisms == "")
        keeps_symbol = are_stable_ids(after.names) & same_organism
        after = replace(after, symbols=np.where(keeps_symbol, before.symbols, after.symbols))
        columns = {f.name: getattr(genes, f.name).copy() for f in fields(genes)}
        columns["symbols"] = symbols
        for name, column in columns.items():
            column[mapped] = getattr(after, name)
        inputs.replace_features(GeneTable(**columns), mapped)

        count, total = (len(pd.unique(genes.ids[which])) for which in (changed, genes.is_gene))
        message = f"{self.path} maps {count:,} of the inputs' {counted(total, 'gene')}."
        if found.any() or len(base):
            note(message)
        else:
            warn(
                f"{message} Its old ids are {listing(self.old[:3])}, and the inputs have "
                f"{listing(genes.names[:3])}. The old ids go in the first column, or under 'old'."
            )
        return {"file": self.path, "mapped": count, "genes": total}


def adopt_organisms(inputs: InputFeatures, table: GeneTable, rows: np.ndarray) -> None:
    """Set each input's organism to the most common one among its genes that were mapped."""
    for own in inputs.lists:
        mapped = own.features[np.isin(own.features, inputs.mapped)]
        own.organism = most_common(table.organisms[rows[mapped]]) or own.organism
