"""Inputs that hold the same cells, such as the raw and the filtered matrix of one run.

Different samples share barcodes by chance, and raw matrices share all of them, so the counts
decide. The inputs are visited from the smallest to the largest. Each leaves a fingerprint: the
counts of a few of its deepest cells. A later input's counts are read only if it has all the
barcodes of a fingerprint, which keeps the work close to linear in the number of inputs.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.lazy import cached_property
from shardify._sources.cells.containers import Container
from shardify._sources.cells.droplets import entries_of, genes_per_cell
from shardify._sources.cells.matrices import Csr, Entries, Matrix
from shardify._sources.cells.search import name_parts
from shardify._sources.cells.source import CellFile

_CELLS, _GENES = 8, 32
_FINGERPRINT = np.dtype(
    [
        ("size", np.int64),  # The input's number of cells.
        ("format", "U4"),
        ("barcodes", np.uint64, _CELLS),  # Hashes of the names of a few of its cells.
        ("depths", np.int64, _CELLS),  # A lower bound on each one's number of genes.
        ("genes", np.uint64, (_CELLS, _GENES)),  # Hashes of the ids of some of those genes.
        ("counts", float, (_CELLS, _GENES)),  # NaN where there are too few cells or genes.
    ]
)

_FIRST_ENTRIES = 1 << 14
_BARCODE = re.compile("[ACGT]{8}")
_FROM_ALIGNERS = ("10x", "mtx")


@dataclass(frozen=True)
class _Match:
    """An input that is no larger than another, and shares cells with it.

    Attributes:
        rows: Where its cells are in the other input. -1 for one that is not there.
        exact: Whether the counts are equal. If not, they are close, as after ambient correction.
    """

    source: CellFile
    rows: np.ndarray
    exact: bool


def redundant_inputs(
    sources: Sequence[CellFile],
    folders: Mapping[str, Path],
    refuse: Callable[[InputError], None],
) -> set[str]:
    """The paths of the inputs to leave out, since other inputs hold their cells.

    `folders` gives, by an input's path, the folder whose search found it. Overlaps that cannot be
    settled without the user are passed to `refuse`.
    """
    if len(sources) < 2:
        return set()
    left_out: dict[CellFile, CellFile] = {}
    overlaps: list[tuple[CellFile, CellFile]] = []
    # Of an .h5 and its copy as text, the .h5 comes first and is the one that stays.
    ordered = sorted(_with_barcodes(sources), key=lambda pair: (pair[0], pair[1].format))
    earlier = _Fingerprints(len(ordered))
    for _, source in ordered if len(ordered) > 1 else ():
        with source.open() as container:
            reader = _Reader(source, container)
            matches = [m for m in earlier.matches(reader) if m.source not in left_out]
            if matches and _is_redundant(reader, matches):
                left_out[source] = matches[0].source
                continue
            if matches and (error := _ambiguity(reader, matches)):
                refuse(error)
            elif matches:
                overlaps.append((source, matches[0].source))
            earlier.add(reader)
    if left_out:
        named = any(source.path not in folders for source in left_out)
        (warn if named else note)(_leaving_out(left_out))
    if overlaps:
        warn(
            f"Some cells seem to be in two inputs, with the same barcodes and nearly or exactly "
            f"the same counts: {listing((f'{a.name} and {b.name}' for a, b in overlaps), 3)}. "
            "All are kept. If they are copies, leave one input of each pair out."
        )
    _refuse_namesakes([source for source in sources if source not in left_out], folders, refuse)
    return {source.path for source in left_out}


def _with_barcodes(sources: Sequence[CellFile]) -> list[tuple[int, CellFile]]:
    """Each input whose names can identify cells, with its size. Names such as `cell1` cannot."""
    found = []
    for source in sources:
        with source.open() as container:
            if source.format in _FROM_ALIGNERS or any(
                map(_BARCODE.search, container.cell_names(source.matrix)[:1])
            ):
                found.append((container.matrix(source.matrix).shape[0], source))
    return found


class _Reader:
    """An open input. After `read`, `depths` holds the number of genes of every cell."""

    def __init__(self, source: CellFile, container: Container) -> None:
        self.source, self.container = source, container
        self.matrix: Matrix = container.matrix(source.matrix)
        self.size = self.matrix.shape[0]
        self.depths = np.empty(0, np.int64)
        self._barcodes = _barcodes(source, container, self.size)
        self._order = np.argsort(self._barcodes, kind="stable")
        self._sorted = self._barcodes[self._order]

    @cached_property
    def genes(self) -> np.ndarray:
        """A hash of each column's id. A probe, named `GENE|SYMBOL|PROBE`, counts as its gene."""
        var = self.container.var(self.source.matrix)
        # scanpy names genes by symbol, and moves Cell Ranger's ids to this column.
        ids = pd.Index(var.get("gene_ids", var.index)).map(str)
        if any("|" in name for name in ids[:1]):
            ids = ids.str.partition("|").get_level_values(0)
        return _hashes(ids)

    def rows_of(self, barcodes: np.ndarray) -> np.ndarray:
        """The row of each barcode, or -1."""
        if not self.size:
            return np.full(barcodes.shape, -1)
        places = self._sorted.searchsorted(barcodes).clip(max=self.size - 1)
        return np.where(self._sorted[places] == barcodes, self._order[places], -1)

    def read(self, rows: np.ndarray) -> Callable[[int], Entries]:
        """Fill in `depths`, and give a function that returns any of these rows."""
        matrix = self.matrix
        if isinstance(matrix, Csr):
            self.depths = genes_per_cell(matrix)
            return cache(lambda row: _csr_row(matrix, row))
        depths, wanted = np.zeros(self.size, np.int64), np.zeros(self.size, bool)
        wanted[rows] = True
        blocks = [Entries(*np.empty((3, 0), np.int32))]
        for entries in entries_of(matrix):
            np.add.at(depths, entries.rows, 1)
            blocks.append(_take(entries, wanted[entries.rows]))
        kept = Entries(*map(np.concatenate, zip(*blocks, strict=True)))
        kept = _take(kept, np.argsort(kept.rows, kind="stable"))
        starts = np.append(0, np.cumsum(depths * wanted))
        self.depths = depths
        return lambda row: _take(kept, slice(starts[row], starts[row + 1]))

    def counts_at(
        self, read_row: Callable[[int], Entries], rows: np.ndarray, genes: np.ndarray
    ) -> np.ndarray:
        """In each row, the counts of the genes on the same line. NaN for a gene not measured."""
        counts = np.where(np.isin(genes, self.genes), 0.0, np.nan)
        for row, lines in pd.Series(rows).groupby(rows).indices.items():
            own, values = self._by_gene(read_row(row))
            if len(own):
                places = own.searchsorted(genes[lines]).clip(max=len(own) - 1)
                counts[lines] += np.where(own[places] == genes[lines], values[places], 0)
        return counts

    def fingerprint(self) -> np.ndarray | None:
        """From the deepest cells of a CSR matrix, and from the start of any other."""
        matrix = self.matrix
        if isinstance(matrix, Csr):
            deepest = np.argsort(genes_per_cell(matrix))[::-1][:_CELLS]
            rows = [_csr_row(matrix, row) for row in deepest]
        elif (first := next(entries_of(matrix, _FIRST_ENTRIES), None)) is not None:
            cells, depths = np.unique(first.rows, return_counts=True)
            rows = [_take(first, first.rows == row) for row in cells[depths.argsort()[-_CELLS:]]]
        else:
            return None
        rows = [_take(row, row.values != 0) for row in rows if row.values.any()]
        if not rows:
            return None
        result = np.zeros((), _FINGERPRINT)
        result["size"], result["format"], result["counts"] = self.size, self.source.format, np.nan
        result["barcodes"] = np.resize(self._barcodes[[row.rows[0] for row in rows]], _CELLS)
        for cell, row in enumerate(rows):
            genes, counts = self._by_gene(row)
            result["depths"][cell], kept = len(genes), min(len(genes), _GENES)
            result["genes"][cell, :kept], result["counts"][cell, :kept] = (
                genes[:kept],
                counts[:kept],
            )
        return result

    def _by_gene(self, row: Entries) -> tuple[np.ndarray, np.ndarray]:
        """A cell's genes in the order of their hashes, and their counts."""
        # A column out of range is damage, which the conversion reports.
        genes, places = np.unique(self.genes.take(row.columns, mode="clip"), return_inverse=True)
        return genes, np.bincount(places, row.values.astype(float), len(genes))


class _Fingerprints:
    """Those of the inputs visited so far. An input is compared with all of them at once."""

    def __init__(self, capacity: int) -> None:
        self._sources: list[CellFile] = []
        self._table = np.zeros(capacity, _FINGERPRINT)

    def add(self, reader: _Reader) -> None:
        if (fingerprint := reader.fingerprint()) is not None:
            self._table[len(self._sources)] = fingerprint
            self._sources.append(reader.source)

    def matches(self, reader: _Reader) -> list[_Match]:
        table = self._table[: len(self._sources)]
        # Inputs of one size and format are not two outputs of one run. Skipping them spares a
        # collection of raw matrices, which all have the same barcodes, from being read.
        found = np.flatnonzero(
            (table["size"] < reader.size) | (table["format"] != reader.source.format)
        )
        for cell in range(_CELLS):
            found = found[reader.rows_of(table["barcodes"][found, cell]) >= 0]
        if not len(found):
            return []
        rows = reader.rows_of(table["barcodes"][found])
        read_row = reader.read(rows)
        alive = np.flatnonzero((2 * reader.depths[rows] >= table["depths"][found]).all(axis=1))
        ours: dict[int, list[np.ndarray]] = {}
        for cell in range(_CELLS):
            if not len(alive):
                return []
            counts = reader.counts_at(
                read_row, rows[alive, cell], table["genes"][found[alive], cell]
            )
            # One cell is few counts, so this test is looser than the one on all of them.
            is_close = _are_close(counts, table["counts"][found[alive], cell], 0.75)
            alive = alive[is_close]
            for i, line in zip(alive.tolist(), counts[is_close], strict=True):
                ours.setdefault(i, []).append(line)
        matches = []
        for i in alive.tolist():
            exact = _verdict(np.concatenate(ours[i]), table["counts"][found[i]].ravel())
            if exact is not None:
                source = self._sources[found[i]]
                with source.open() as container:
                    barcodes = _barcodes(source, container, table["size"][found[i]])
                matches.append(_Match(source, reader.rows_of(barcodes), exact))
        return matches


def _are_close(ours: np.ndarray, theirs: np.ndarray, share: float) -> np.ndarray:
    """For each line, whether this share of our counts is not zero, and on one side of theirs.

    Removing ambient RNA, or counting introns, moves nearly every count in the same direction.
    """
    known = ~np.isnan(ours + theirs)
    one_side = np.maximum((ours >= theirs).sum(axis=-1), (ours <= theirs).sum(axis=-1))
    nonzero = (known & (ours != 0)).sum(axis=-1)
    return np.minimum(one_side, nonzero) >= share * known.sum(axis=-1)


def _verdict(ours: np.ndarray, theirs: np.ndarray) -> bool | None:
    """True if the counts are equal, False if they are close, and None if they differ."""
    known, equal = np.count_nonzero(~np.isnan(ours + theirs)), np.count_nonzero(ours == theirs)
    if 2 * known < np.count_nonzero(~np.isnan(theirs)):
        return None
    if equal == known > 0:
        return True
    if known >= 100 and equal >= 0.3 * known and _are_close(ours, theirs, 0.95):
        return False
    return None


def _is_redundant(reader: _Reader, matches: list[_Match]) -> bool:
    """Whether this is the raw matrix of the matching inputs, or a copy of one in another format."""
    inside = [match for match in matches if match.rows.min() >= 0]
    if not inside:
        return False
    is_shared = np.zeros(reader.size, bool)
    for match in inside:
        is_shared[match.rows] = True
    usual = np.median(reader.depths[is_shared])
    if np.median(reader.depths) < usual / 10:
        return True
    # With fewer empty droplets than that, it may be an atlas beside a subset of it, or a merge of
    # several runs. Only an aligner's output with few further cells is safe to leave out.
    further_cells = np.count_nonzero(reader.depths[~is_shared] > usual / 2)
    formats = {reader.source.format, *(match.source.format for match in inside)}
    return (
        formats.issubset(_FROM_ALIGNERS)
        and any(match.exact for match in inside)
        and 3 * int(further_cells) <= reader.size
    )


def _ambiguity(reader: _Reader, matches: list[_Match]) -> InputError | None:
    """The error for an input that holds all of a smaller one, and further cells."""
    for match in matches:
        if match.exact and match.rows.min() >= 0 and len(match.rows) < reader.size:
            # CELLxGENE publishes subsets, and marks the copies so that --where can drop them.
            if "is_primary_data" in reader.container.obs(reader.source.matrix):
                return None
            return InputError(
                f"{reader.source.path} holds all {len(match.rows):,} cells of {match.source.path}, "
                f"with the same counts, and {reader.size - len(match.rows):,} more. Converting "
                "both would store the same cells twice. Name only the inputs that you want, or a "
                "pattern that matches them."
            )
    return None


def _leaving_out(left_out: Mapping[CellFile, CellFile]) -> str:
    source, kept = next(iter(left_out.items()))
    message = (
        f"Leaving out {source.name}: it is the raw (unfiltered) matrix of {kept.name} or a copy "
        "of it, judging by their barcodes and counts."
    )
    if others := [other.name for other in left_out if other is not source]:
        message += f" Also left out for that reason: {listing(others)}."
    return f"{message} To convert such a matrix, give it without its counterpart."


def _refuse_namesakes(
    sources: Sequence[CellFile],
    folders: Mapping[str, Path],
    refuse: Callable[[InputError], None],
) -> None:
    """In a searched folder, `a.h5ad` beside `a.zarr` is suspect even if the counts do not tell."""
    first: dict[tuple[object, ...], Path] = {}
    for source in sources:
        if (folder := folders.get(source.path)) is None:
            continue
        path = Path(source.path)
        *parents, name = name_parts(path, source.format) or ("",)
        name = re.sub(r"(\.h5|\.h5ad|\.zarr|\.zarr\.zip)(\.gz)?$", "", name)
        parts = (re.sub(r"(raw|filtered)_(?=\w+_bc_matri)", "", p) for p in (*parents, name))
        if (other := first.setdefault((folder, *parts), path)) != path:
            refuse(
                InputError(
                    f"{folder} holds {other.relative_to(folder)} and {path.relative_to(folder)}, "
                    "which look like the same cells twice. Name the inputs themselves, or a "
                    "pattern that matches them."
                )
            )


def _barcodes(source: CellFile, container: Container, size: int) -> np.ndarray:
    """A hash of each cell's name, without the `-1` that some tools add and others remove."""
    names = container.cell_names(source.matrix)
    if len(names) != size:
        source.obs()  # Raises the error that explains this.
    return _hashes([name.removesuffix("-1") for name in names.tolist()])


def _hashes(names: Sequence[str] | pd.Index) -> np.ndarray:
    return pd.util.hash_array(np.asarray(names, dtype=object), categorize=False)


def _csr_row(matrix: Csr, row: int) -> Entries:
    block = next(matrix.rows(row, row + 1, 1 << 20))
    return Entries(np.full(len(block.indices), row), block.indices.copy(), block.values.copy())


def _take(entries: Entries, which: np.ndarray | slice) -> Entries:
    return Entries(*(array[which] for array in entries))
