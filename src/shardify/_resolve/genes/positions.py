"""Finding where each gene lies on the genome, and making the position columns of `var`.

Positions come from the files of `--gene-positions`, or else from the inputs' own var columns.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._resolve.genes.annotations import parse_positions, position_columns, read_annotation
from shardify._resolve.genes.inputs import InputVarColumns
from shardify._resolve.genes.table import (
    AMBIGUOUS,
    MISSING,
    GeneTable,
    as_texts,
    look_up,
    most_common,
    or_missing,
)
from shardify._schema.genes import LOCUS_COLUMNS, matches, organism_groups

_MITOCHONDRION = r"(?i)^(?:(?:chr)?(?:mt?|mito|mtdna)|mitochondrion.*|NC_012920.*|NC_005089.*)$"
_BY_ID, _BY_SYMBOL = 1, 2


@dataclass(frozen=True)
class GenePositions:
    """The position of each gene of a table.

    Attributes:
        loci: The `LOCUS_COLUMNS`, with empty text and -1 for a gene that has no position.
        symbols: The annotation's symbol for each gene that was found by id, and else empty text.
        found_by: `_BY_ID`, `_BY_SYMBOL` or `AMBIGUOUS`, and 0 for any other gene.
        origins: Where the positions came from, for messages.
    """

    loci: pd.DataFrame
    symbols: np.ndarray
    found_by: np.ndarray
    origins: tuple[str, ...]

    @property
    def mitochondrial(self) -> np.ndarray:
        return matches(self.loci["chromosome"].to_numpy(object), _MITOCHONDRION)

    def columns(
        self, table: GeneTable, rows: np.ndarray, tolerance: int, index: pd.Index
    ) -> pd.DataFrame:
        """Return the position columns of `var`, for these rows of the table.

        `genomic_order` sorts genes by organism, chromosome (as text) and start. A `position_bin`
        opens with each chromosome, and where a start is more than `tolerance` past the one before.
        """
        loci, groups = self.loci.iloc[rows], _organism_codes(table.organisms[rows])
        chromosome = pd.Categorical(or_missing(as_texts(loci["chromosome"])))
        start = loci["start"].to_numpy(np.int64)
        order = np.lexsort((start, chromosome.codes, groups))
        order = order[start[order] >= 0]
        opens_bin = np.zeros(len(order), bool)
        opens_bin[1:] = np.diff(start[order]) > tolerance
        opens_bin[1:] |= (np.diff(chromosome.codes[order]) != 0) | (np.diff(groups[order]) != 0)
        ranks, bins = np.full((2, len(loci)), -1, np.int64)
        ranks[order], bins[order] = np.arange(len(order)), np.cumsum(opens_bin)
        columns = {
            "chromosome": chromosome,
            "start": start,
            "end": loci["end"].to_numpy(np.int64),
            "strand": pd.Categorical(or_missing(as_texts(loci["strand"])), ["+", "-"]),
            "genomic_order": ranks,
            "position_bin": bins,
        }
        return pd.DataFrame(columns, index)

    def report(self, table: GeneTable, rows: np.ndarray) -> dict[str, Any]:
        """Tell the user how many genes in these rows have a position, and return the findings."""
        rows = rows[table.is_gene[rows]]
        found_by, unplaced = self.found_by[rows], rows[self.loci["start"].to_numpy()[rows] < 0]
        placed = len(rows) - len(unplaced)
        by_id, by_symbol, ambiguous = (
            int((found_by == k).sum()) for k in (_BY_ID, _BY_SYMBOL, AMBIGUOUS)
        )
        message = (
            f"{placed:,} of {counted(len(rows), 'gene')} ({placed / max(len(rows), 1):.1%}) "
            f"{by_number(placed, 'has', 'have')} a position, from {' and '.join(self.origins)}"
            + (f": {by_id:,} by id and {by_symbol:,} by symbol." if by_id + by_symbol else ".")
            + (f" Several loci match {counted(ambiguous, 'gene')}." if ambiguous else "")
            + (f" Without one: {listing(table.ids[unplaced], 4)}." if len(unplaced) else "")
        )
        (warn if len(unplaced) > placed else note)(message)
        return {"genes": len(rows), "placed": placed, "by_id": by_id, "by_symbol": by_symbol}


def find_positions(
    table: GeneTable,
    rows: np.ndarray,
    var_columns: InputVarColumns,
    paths: tuple[str, ...],
    stored: pd.DataFrame | None,
) -> GenePositions | None:
    """Return the positions of a table's genes, or None if nothing gives any.

    Args:
        rows: For each feature (a column of the inputs' matrices), its gene's row in `table`.
        paths: The files of `--gene-positions`.
        stored: The existing `var`, if any. Its genes come first, and keep their positions.
    """
    positions = _from_files(table, paths) if paths else _from_var(var_columns, rows, len(table))
    if stored is None or "position_bin" not in stored:
        return positions
    return _with_stored(stored, positions, len(table))


def agree(paths: tuple[str, ...], stored: pd.DataFrame) -> bool:
    """Return whether these files give the genes of a stored `var` their stored positions."""
    if "position_bin" not in stored:
        return False
    loci = _from_files(GeneTable.of_var(stored), paths).loci
    return all((as_texts(stored[name]) == as_texts(loci[name])).all() for name in LOCUS_COLUMNS)


def _from_files(table: GeneTable, paths: tuple[str, ...]) -> GenePositions:
    """Match by stable id in any file, and then by name in the file that best fits each organism."""
    frames = [read_annotation(path) for path in paths]
    annotations = [GeneTable.of(as_texts(f["id"]), as_texts(f["symbol"])) for f in frames]
    starts = np.cumsum([0, *map(len, frames)])
    # `found` is each gene's row in all the files together.
    found, found_by = np.full(len(table), MISSING), np.zeros(len(table), np.int8)

    def record(rows: np.ndarray, hits: np.ndarray, file: int, by: int | np.ndarray) -> None:
        """Keep one file's hits for those of the rows that no earlier look-up has matched."""
        unmatched = found[rows] == MISSING
        found[rows[unmatched]] = np.where(hits >= 0, hits + starts[file], hits)[unmatched]
        found_by[rows[unmatched]] = np.select([hits >= 0, hits == AMBIGUOUS], [by, AMBIGUOUS])[
            unmatched
        ]

    stable = np.flatnonzero(table.stable)
    for file, annotation in enumerate(annotations):
        record(stable, look_up(table.ids[stable], annotation.ids, annotation.stable), file, _BY_ID)
    groups = _organism_codes(table.organisms)
    for group in np.unique(groups[table.is_gene]):
        rows = np.flatnonzero((groups == group) & table.is_gene)
        genes = table[rows]
        organism = most_common(genes.organisms)
        by_file = {
            file: _by_name(genes, annotation)
            for file, annotation in enumerate(annotations)
            if not organism or most_common(annotation.organisms) in ("", organism)
        }
        if by_file:
            file = max(by_file, key=lambda file: np.count_nonzero(by_file[file][0] >= 0))
            record(rows, by_file[file][0], file, by_file[file][1])
    _check_files_used(
        table, annotations, paths, np.searchsorted(starts, found[found >= 0], "right") - 1
    )
    # An empty row, appended last, so that genes that were not found select it with index -1.
    nowhere = pd.DataFrame([("", -1, -1, "", "")], columns=[*LOCUS_COLUMNS, "symbol"])
    loci = pd.concat([*frames, nowhere]).iloc[np.maximum(found, -1)].reset_index(drop=True)
    return GenePositions(
        loci[LOCUS_COLUMNS],
        np.where(found_by == _BY_ID, as_texts(loci["symbol"]), ""),
        found_by,
        paths,
    )


def _from_var(var_columns: InputVarColumns, rows: np.ndarray, n_rows: int) -> GenePositions | None:
    """Return the positions in the inputs' own columns, if they have a chromosome and a start."""
    # A shard set's var has our columns, beside the input's own that they were made from.
    has_ours = all(name in var_columns.pieces for name in LOCUS_COLUMNS)
    try:
        columns = position_columns(LOCUS_COLUMNS if has_ours else var_columns.pieces, "var")
    except InputError as error:
        warn(f"The positions in var are not used. {error}")
        return None
    if not {"chromosome", "start"} <= columns.keys():
        return None
    loci = parse_positions(var_columns.frame(columns.values(), rows, n_rows), columns, None)
    if (loci["start"] < 0).all():
        return None
    return _without_annotation(loci, f"the var columns {listing(columns.values())}")


def _with_stored(var: pd.DataFrame, positions: GenePositions | None, n_rows: int) -> GenePositions:
    """Merge new positions with those stored in `var`. Where a gene has both, the stored wins."""
    loci = pd.DataFrame({"chromosome": "", "start": -1, "end": -1, "strand": ""}, range(n_rows))
    positions = positions or _without_annotation(loci, "the shard set")
    loci = positions.loci.copy()
    rows = np.flatnonzero(var["start"] >= 0)
    starts = loci["start"].to_numpy()[rows]
    if moved := var.index[rows[(starts >= 0) & (starts != var["start"].to_numpy()[rows])]].tolist():
        warn(
            f"The positions from {' and '.join(positions.origins)} differ from the stored ones for "
            f"{counted(len(moved), 'gene')}, such as {listing(moved, 3)}. The stored ones stay. "
            "If this is another genome build, the positions of new genes will not fit them."
        )
    for name in LOCUS_COLUMNS:
        stored = var[name].to_numpy() if name in ("start", "end") else as_texts(var[name])
        loci.loc[rows, name] = stored[rows]
    return GenePositions(loci, positions.symbols, positions.found_by, positions.origins)


def _without_annotation(loci: pd.DataFrame, origin: str) -> GenePositions:
    return GenePositions(
        loci, np.full(len(loci), "", object), np.zeros(len(loci), np.int8), (origin,)
    )


def _organism_codes(organisms: np.ndarray) -> np.ndarray:
    return organism_groups(pd.DataFrame({"organism": or_missing(organisms)}))


def _by_name(genes: GeneTable, annotation: GeneTable) -> tuple[np.ndarray, np.ndarray]:
    """Look up genes by id, then by symbol. Return annotation rows and `found_by` codes."""
    hits = look_up(genes.ids, annotation.ids)
    rest = hits == MISSING
    hits[rest] = look_up(genes.symbols[rest], annotation.symbols)
    return hits, np.where(rest | (genes.ids == genes.symbols), _BY_SYMBOL, _BY_ID)


def _check_files_used(
    table: GeneTable, annotations: list[GeneTable], paths: tuple[str, ...], used: np.ndarray
) -> None:
    """Warn of each file that placed no gene, and raise if none did. `used` holds file numbers."""
    for file in np.setdiff1d(np.arange(len(paths)), used):
        message = (
            f"{paths[file]} gives none of the inputs' genes a position. It has "
            f"{listing(annotations[file].ids[:4])}; the inputs have {listing(table.ids[:4])}."
        )
        if not len(used):
            raise InputError(f"{message} Give an annotation of the same organism.")
        warn(message)
