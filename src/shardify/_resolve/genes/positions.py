"""Where the genes lie: matching them to annotations, and ordering and binning them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import counted
from shardify._resolve.genes.annotations import coordinates, position_columns, read_annotation
from shardify._resolve.genes.ids import commonest
from shardify._resolve.genes.table import AMBIGUOUS, MISSING, GeneTable, look_up, or_missing, texts
from shardify._resolve.genes.var_columns import OwnColumns
from shardify._schema.genes import matches, organism_groups

COLUMNS = ["chromosome", "start", "end", "strand"]

_MITOCHONDRION = r"(?i)^(?:(?:chr)?(?:mt?|mito|mtdna)|mitochondrion.*|NC_012920.*|NC_005089.*)$"
_BY_ID, _BY_SYMBOL = 1, 2


@dataclass(frozen=True)
class Placement:
    """The position of each gene of a table.

    Attributes:
        loci: `COLUMNS`, with empty text and -1 for a gene that has none.
        symbols: The annotations' symbol for each gene that was found by id.
        how: Found by id or by symbol, or `AMBIGUOUS`. Zero for any other gene.
        origins: Where the positions came from.
    """

    loci: pd.DataFrame
    symbols: np.ndarray
    how: np.ndarray
    origins: tuple[str, ...]

    @property
    def mitochondrial(self) -> np.ndarray:
        return matches(self.loci["chromosome"].to_numpy(object), _MITOCHONDRION)

    def symbols_for(self, table: GeneTable) -> np.ndarray:
        return np.where(table.symbols != "", table.symbols, self.symbols)

    def columns(
        self, table: GeneTable, rows: np.ndarray, tolerance: int, index: pd.Index
    ) -> pd.DataFrame:
        """Our columns of `var`, for the genes in these rows.

        Genes are sorted by organism, chromosome (as text) and start. A bin opens with each
        chromosome, and wherever a start is more than `tolerance` past the one before.
        """
        loci, groups = self.loci.iloc[rows], _groups(table.organisms[rows])
        chromosome = pd.Categorical(or_missing(texts(loci["chromosome"])))
        start = loci["start"].to_numpy(np.int64)
        order = np.lexsort((start, chromosome.codes, groups))
        order = order[start[order] >= 0]
        opens = np.zeros(len(order), bool)
        opens[1:] = np.diff(start[order]) > tolerance
        opens[1:] |= (np.diff(chromosome.codes[order]) != 0) | (np.diff(groups[order]) != 0)
        ranks, bins = np.full((2, len(loci)), -1, np.int64)
        ranks[order], bins[order] = np.arange(len(order)), np.cumsum(opens)
        columns = {
            "chromosome": chromosome,
            "start": start,
            "end": loci["end"].to_numpy(np.int64),
            "strand": pd.Categorical(or_missing(texts(loci["strand"])), ["+", "-"]),
            "genomic_order": ranks,
            "position_bin": bins,
        }
        return pd.DataFrame(columns, index)

    def report(self, table: GeneTable, rows: np.ndarray) -> dict[str, Any]:
        """Say how many of these rows' genes have a position."""
        rows = rows[table.is_gene[rows]]
        how, lost = self.how[rows], rows[self.loci["start"].to_numpy()[rows] < 0]
        placed = len(rows) - len(lost)
        by_id, by_symbol, unsure = (int((how == k).sum()) for k in (_BY_ID, _BY_SYMBOL, AMBIGUOUS))
        message = (
            f"{placed:,} of {len(rows):,} genes ({placed / max(len(rows), 1):.1%}) have a "
            f"position, from {' and '.join(self.origins)}"
            + (f": {by_id:,} by id and {by_symbol:,} by symbol." if by_id + by_symbol else ".")
            + (f" {unsure:,} match several loci." if unsure else "")
            + (f" Without one: {listing(table.ids[lost], 4)}." if len(lost) else "")
        )
        (warn if len(lost) > placed else note)(message)
        return {"genes": len(rows), "placed": placed, "by_id": by_id, "by_symbol": by_symbol}


def place(
    table: GeneTable,
    rows: np.ndarray,
    own: OwnColumns,
    paths: tuple[str, ...],
    stored: pd.DataFrame | None,
) -> Placement | None:
    """Positions from these files, or else from the inputs' own var. None if nothing gives any."""
    placement = _from_files(table, paths) if paths else _from_var(own, rows, len(table))
    if stored is None or "position_bin" not in stored:
        return placement
    return _keeping(stored, placement, len(table))


def agree(paths: tuple[str, ...], stored: pd.DataFrame) -> bool:
    """Whether these files give the genes of a stored `var` the positions that they have there."""
    if "position_bin" not in stored:
        return False
    loci = _from_files(GeneTable.of_var(stored), paths).loci
    return not _moved(stored, loci).any()


def _moved(stored: pd.DataFrame, loci: pd.DataFrame) -> np.ndarray:
    """For each stored gene, whether the first rows of `loci` say something else of it."""
    return np.any([texts(stored[c]) != texts(loci[c].iloc[: len(stored)]) for c in COLUMNS], axis=0)


def _from_files(table: GeneTable, paths: tuple[str, ...]) -> Placement:
    """Match by stable id in any file, then by name in the file that best fits each organism."""
    frames = [read_annotation(path) for path in paths]
    annotations = [GeneTable.of(texts(f["id"]), texts(f["symbol"])) for f in frames]
    starts = np.cumsum([0, *map(len, frames)])
    found, how = np.full(len(table), MISSING), np.zeros(len(table), np.int8)

    def take(rows: np.ndarray, hits: np.ndarray, file: int, way: int | np.ndarray) -> None:
        open_ = found[rows] == MISSING
        found[rows[open_]] = np.where(hits >= 0, hits + starts[file], hits)[open_]
        how[rows[open_]] = np.select([hits >= 0, hits == AMBIGUOUS], [way, AMBIGUOUS])[open_]

    stable = np.flatnonzero(table.stable)
    for file, annotation in enumerate(annotations):
        take(stable, look_up(table.ids[stable], annotation.ids, annotation.stable), file, _BY_ID)
    groups = _groups(table.organisms)
    for group in np.unique(groups[table.is_gene]):
        rows = np.flatnonzero((groups == group) & table.is_gene)
        genes = table[rows]
        organism = commonest(genes.organisms)
        fits = {
            file: _by_name(genes, annotation)
            for file, annotation in enumerate(annotations)
            if not organism or commonest(annotation.organisms) in ("", organism)
        }
        if fits:
            file = max(fits, key=lambda file: np.count_nonzero(fits[file][0] >= 0))
            take(rows, fits[file][0], file, fits[file][1])
    _check_use(table, annotations, paths, np.searchsorted(starts, found[found >= 0], "right") - 1)
    nowhere = pd.DataFrame([("", -1, -1, "", "")], columns=[*COLUMNS, "symbol"])
    loci = pd.concat([*frames, nowhere]).iloc[np.maximum(found, -1)].reset_index(drop=True)
    return Placement(loci[COLUMNS], np.where(how == _BY_ID, texts(loci["symbol"]), ""), how, paths)


def _from_var(own: OwnColumns, rows: np.ndarray, n_rows: int) -> Placement | None:
    """The positions in the inputs' own columns, if they have a chromosome and a start."""
    try:
        columns = position_columns(own.names, "var")
    except InputError as error:
        warn(f"The positions in var are not used. {error}")
        return None
    if not {"chromosome", "start"} <= columns.keys():
        return None
    loci = coordinates(own.frame(columns.values(), rows, n_rows), columns, None)
    if (loci["start"] < 0).all():
        return None
    return _given(loci, f"the var columns {listing(columns.values())}")


def _keeping(var: pd.DataFrame, placement: Placement | None, n_rows: int) -> Placement:
    """A placement in which the genes of a stored `var`, which come first, stay where they are."""
    loci = pd.DataFrame({"chromosome": "", "start": -1, "end": -1, "strand": ""}, range(n_rows))
    placement = placement or _given(loci, "the shard set")
    loci = placement.loci.copy()
    rows = np.flatnonzero(var["start"] >= 0)
    starts = loci["start"].to_numpy()[rows]
    if moved := var.index[rows[(starts >= 0) & (starts != var["start"].to_numpy()[rows])]].tolist():
        warn(
            f"The positions from {' and '.join(placement.origins)} differ from the stored ones for "
            f"{counted(len(moved), 'gene')}, such as {listing(moved, 3)}. The stored ones stay. "
            "If this is another genome build, the positions of new genes will not fit them."
        )
    for name in COLUMNS:
        stored = var[name].to_numpy() if name in ("start", "end") else texts(var[name])
        loci.loc[rows, name] = stored[rows]
    return Placement(loci, placement.symbols, placement.how, placement.origins)


def _given(loci: pd.DataFrame, origin: str) -> Placement:
    return Placement(loci, np.full(len(loci), "", object), np.zeros(len(loci), np.int8), (origin,))


def _groups(organisms: np.ndarray) -> np.ndarray:
    return organism_groups(pd.DataFrame({"organism": or_missing(organisms)}))


def _by_name(genes: GeneTable, annotation: GeneTable) -> tuple[np.ndarray, np.ndarray]:
    """The annotation's row for each gene, by id and then by symbol, and which of the two it was."""
    everywhere = np.ones(len(annotation), bool)
    hits = look_up(genes.ids, annotation.ids, everywhere)
    rest = hits == MISSING
    hits[rest] = look_up(genes.symbols[rest], annotation.symbols, everywhere)
    return hits, np.where(rest | (genes.ids == genes.symbols), _BY_SYMBOL, _BY_ID)


def _check_use(
    table: GeneTable, annotations: list[GeneTable], paths: tuple[str, ...], used: np.ndarray
) -> None:
    for file in np.setdiff1d(np.arange(len(paths)), used):
        message = (
            f"{paths[file]} gives none of the inputs' genes a position. It has "
            f"{listing(annotations[file].ids[:4])}; they have {listing(table.ids[:4])}."
        )
        if not len(used):
            raise InputError(f"{message} Give an annotation of the same organism.")
        warn(message)
