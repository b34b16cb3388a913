"""Finding inputs that hold the same cells, such as the raw and the filtered matrix of one run.

Barcodes cannot decide this: different samples share some by chance, and raw matrices share all.
So the counts are compared. A cell's *depth* is the number of genes that it has.

1. Inputs are visited from the smallest to the largest.
2. Each input that is kept leaves a *sketch*: the barcodes of 8 deep cells, with 32 counts of each.
3. A later input's counts are read only if it has all the barcodes of some sketch. That keeps the
   work close to linear in the number of inputs.
4. If its counts match the sketch, it is left out, refused or kept with a warning, depending on
   how many further cells it has.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._core.lazy import cached_property
from shardify._core.units import counted
from shardify._core.urls import as_path
from shardify._sources.cells.containers import Container
from shardify._sources.cells.matrices import Csr, Entries, Matrix
from shardify._sources.cells.probed_file import by_genes, remembered, take_early
from shardify._sources.cells.source import CellFile
from shardify._sources.registry import CELL_FORMATS

_CELLS, _GENES = 8, 32
_SKETCH = np.dtype(
    [
        ("size", np.int64),  # The input's number of cells.
        ("format", "U32"),
        ("barcodes", np.uint64, _CELLS),  # Hashes of the names of a few of its cells.
        ("depths", np.int64, _CELLS),  # A lower bound on each one's number of genes.
        ("genes", np.uint64, (_CELLS, _GENES)),  # Hashes of the ids of some of those genes.
        ("counts", float, (_CELLS, _GENES)),  # NaN where there are too few cells or genes.
    ]
)

_FIRST_ENTRIES = 1 << 14
_EQUAL_SIZES_COMPARED = 8
_RAW_BARCODES = 100_000
"""A run has fewer cells than this, so a larger matrix from an aligner is a raw one."""

_BARCODE = re.compile("[ACGT]{8}")
_RAW, _FILTERED = re.compile("(?<![a-z])raw|unfiltered"), re.compile("filtered")
_FROM_ALIGNERS = {name for name, entry in CELL_FORMATS.items() if entry.from_aligner}


@dataclass(frozen=True)
class _Overlap:
    """An input that is no larger than another, and shares cells with it.

    Attributes:
        rows: Where its cells are in the other input. -1 for one that is not there.
        exact: Whether the counts are equal. If not, they are close, as after ambient correction.
    """

    source: CellFile
    rows: np.ndarray
    exact: bool


def redundant_inputs(
    sources: Mapping[CellFile, Path | None], refuse: Callable[[str], None]
) -> list[CellFile]:
    """The inputs to leave out, since other inputs hold their cells.

    `sources` maps each input to the folder whose search found it, or to None if the user named it.
    `refuse` gets the error message for an overlap that only the user can settle.
    """
    if len(sources) < 2:
        return []
    left_out: dict[CellFile, CellFile] = {}
    lost_cells: dict[str, int] = {}
    overlaps: list[tuple[CellFile, CellFile]] = []
    # Of an .h5 and its copy as text, the .h5 comes first and is the one that stays.
    ordered = sorted(_with_barcodes(sources), key=lambda pair: (pair[0], pair[1].format))
    earlier = _Sketches(len(ordered))
    for _, source in ordered if len(ordered) > 1 else ():
        early = take_early(source, barcodes_and_sketch)
        if early and not earlier.may_match(early[0]):
            earlier.add(source, early[1])
            continue
        with source.open() as container:
            current = _OpenInput(source, container)
            matches = [m for m in earlier.matches(current) if m.source not in left_out]
            inside = [match for match in matches if match.rows.min() >= 0]
            if inside and (lost := _cells_lost_without(current, inside)) is not None:
                left_out[source] = inside[0].source
                lost_cells |= {source.name: lost} if lost else {}
                continue
            if error := _subset_error(current, inside, is_named=sources[source] is None):
                refuse(error)
            elif matches:
                overlaps.append((source, matches[0].source))
            earlier.add(source, current.sketch())
    if left_out:
        # An aligner's raw matrix is the expected case. A file that a user made or named is not.
        expected = all(sources[s] is not None and s.format in _FROM_ALIGNERS for s in left_out)
        (note if expected else warn)(_left_out_message(left_out))
    if lost_cells:
        where = listing((f"{count:,} in {name}" for name, count in lost_cells.items()), 3)
        warn(
            f"Some barcodes have as many genes as a cell, but are only in a matrix that is left "
            f"out: {where}. To keep them, convert that matrix alone, with --min-genes."
        )
    if overlaps:
        warn(
            f"Some cells seem to be in two inputs, with the same barcodes and nearly or exactly "
            f"the same counts: {listing((f'{a.name} and {b.name}' for a, b in overlaps), 3)}. "
            "All are kept. If they are copies, leave one input of each pair out."
        )
    _refuse_similar_names({s: f for s, f in sources.items() if s not in left_out}, refuse)
    return list(left_out)


def _with_barcodes(sources: Iterable[CellFile]) -> list[tuple[int, CellFile]]:
    """The size and the source of each input whose cell names hold DNA barcodes."""
    sizes = ((remembered(source, size_if_barcoded), source) for source in sources)
    return [(size, source) for size, source in sizes if size is not None]


def size_if_barcoded(source: CellFile) -> int | None:
    with source.open() as container:
        if source.format in _FROM_ALIGNERS or any(
            map(_BARCODE.search, next(container.name_blocks(source.matrix))[:1])
        ):
            return container.matrix(source.matrix).shape[0]
    return None


def barcodes_and_sketch(source: CellFile) -> tuple[np.ndarray, np.ndarray | None] | None:
    """All that is needed of an input that shares no cells, so that it is not opened again."""
    if remembered(source, size_if_barcoded) is None:
        return None
    with source.open() as container:
        current = _OpenInput(source, container)
        return current.barcodes, current.sketch()


class _OpenInput:
    """An open input. After `read`, `depths` holds the number of genes of every cell."""

    def __init__(self, source: CellFile, container: Container) -> None:
        self.source, self.container = source, container
        self.matrix: Matrix = container.matrix(source.matrix)
        self.size = self.matrix.shape[0]
        self.depths = np.empty(0, np.int64)
        self.barcodes = _barcodes(source, container, self.size)
        self._order = np.argsort(self.barcodes, kind="stable")

    @cached_property
    def genes(self) -> np.ndarray:
        """A hash of each column's id. A probe, named `GENE|SYMBOL|PROBE`, counts as its gene."""
        return by_genes(self.source, ("hashes", self.source.matrix), self._gene_hashes)

    def _gene_hashes(self) -> np.ndarray:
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
        places = self.barcodes.searchsorted(barcodes, sorter=self._order).clip(max=self.size - 1)
        rows = self._order[places]
        return np.where(self.barcodes[rows] == barcodes, rows, -1)

    def read(self, rows: np.ndarray) -> Callable[[int], Entries]:
        """Fill in `depths`, and give a function that returns any of these rows."""
        matrix = self.matrix
        if isinstance(matrix, Csr):
            self.depths = matrix.genes_per_cell()
            return cache(lambda row: _csr_row(matrix, row))
        depths, wanted = np.zeros(self.size, np.int64), np.zeros(self.size, bool)
        wanted[rows] = True
        blocks = [Entries(*np.empty((3, 0), np.int32))]
        for entries in matrix.all_entries():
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
        """Line `i` has the counts of `genes[i]` in the cell `rows[i]`, NaN where not measured."""
        counts = np.where(np.isin(genes, self.genes), 0.0, np.nan)
        for row, lines in pd.Series(rows).groupby(rows).indices.items():
            own, values = self._by_gene(read_row(row))
            if len(own):
                places = own.searchsorted(genes[lines]).clip(max=len(own) - 1)
                counts[lines] += np.where(own[places] == genes[lines], values[places], 0)
        return counts

    def sketch(self) -> np.ndarray | None:
        """Sketch the deepest cells of a CSR matrix, or the deepest at the start of any other."""
        matrix = self.matrix
        if isinstance(matrix, Csr):
            deepest = np.argsort(matrix.genes_per_cell())[::-1][:_CELLS]
            rows = [_csr_row(matrix, row) for row in deepest]
        elif (first := next(matrix.all_entries(_FIRST_ENTRIES), None)) is not None:
            cells, depths = np.unique(first.rows, return_counts=True)
            rows = [_take(first, first.rows == row) for row in cells[depths.argsort()[-_CELLS:]]]
        else:
            return None
        rows = [_take(row, row.values != 0) for row in rows if row.values.any()]
        if not rows:
            return None
        result = np.zeros((), _SKETCH)
        result["size"], result["format"], result["counts"] = self.size, self.source.format, np.nan
        result["barcodes"] = np.resize(self.barcodes[[row.rows[0] for row in rows]], _CELLS)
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


class _Sketches:
    """The sketches of the inputs visited so far, in one table that is searched at once."""

    def __init__(self, capacity: int) -> None:
        self._sources: list[CellFile] = []
        self._table = np.zeros(capacity, _SKETCH)
        self._by_first_barcode: dict[int, list[int]] = {}

    def add(self, source: CellFile, sketch: np.ndarray | None) -> None:
        if sketch is not None:
            self._table[len(self._sources)] = sketch
            numbers = self._by_first_barcode.setdefault(int(sketch["barcodes"][0]), [])
            numbers.append(len(self._sources))
            self._sources.append(source)

    def may_match(self, barcodes: np.ndarray) -> bool:
        """Whether all the sketched cells of some earlier input have one of these barcodes."""
        index = self._by_first_barcode
        found = [number for key in index.keys() & barcodes.tolist() for number in index[key]]
        return bool(found and np.isin(self._table["barcodes"][found], barcodes).all(axis=1).any())

    def matches(self, current: _OpenInput) -> list[_Overlap]:
        """The earlier inputs whose sketched cells are in `current`, with equal or close counts."""
        table, index = self._table, self._by_first_barcode
        if current.size < len(index):
            firsts = index.keys() & current.barcodes.tolist()
        else:
            keys = np.fromiter(index, np.uint64, len(index))
            firsts = set(keys[current.rows_of(keys) >= 0].tolist())
        found = np.sort(np.array([number for key in firsts for number in index[key]], np.int64))
        # Raw matrices of one size all have the same barcodes, and comparing every pair would take
        # quadratic time. So among inputs of one size and format, only the last few are compared.
        is_recent = found >= len(self._sources) - _EQUAL_SIZES_COMPARED
        found = found[
            (table["size"][found] < current.size)
            | (table["format"][found] != current.source.format)
            | (is_recent & (current.size < _RAW_BARCODES))
        ]
        for cell in range(_CELLS):
            found = found[current.rows_of(table["barcodes"][found, cell]) >= 0]
        if not len(found):
            return []
        rows = current.rows_of(table["barcodes"][found])
        read_row = current.read(rows)
        # Keep the sketches whose cells are at least half as deep here, then compare cell by cell.
        candidates = np.flatnonzero(
            (2 * current.depths[rows] >= table["depths"][found]).all(axis=1)
        )
        ours: dict[int, list[np.ndarray]] = {}
        for cell in range(_CELLS):
            if not len(candidates):
                return []
            counts = current.counts_at(
                read_row, rows[candidates, cell], table["genes"][found[candidates], cell]
            )
            # One cell has few counts, so this test is looser than the final one on all cells.
            is_close = _are_close(counts, table["counts"][found[candidates], cell], 0.75)
            candidates = candidates[is_close]
            for i, line in zip(candidates.tolist(), counts[is_close], strict=True):
                ours.setdefault(i, []).append(line)
        matches = []
        for i in candidates.tolist():
            exact = _compare_counts(np.concatenate(ours[i]), table["counts"][found[i]].ravel())
            if exact is not None:
                source = self._sources[found[i]]
                with source.open() as container:
                    barcodes = _barcodes(source, container, table["size"][found[i]])
                matches.append(_Overlap(source, current.rows_of(barcodes), exact))
        return matches


def _are_close(ours: np.ndarray, theirs: np.ndarray, share: float) -> np.ndarray:
    """For each line, whether `share` of `ours` is not zero, and all >= or all <= `theirs`.

    Removing ambient RNA, or counting introns, moves nearly every count in the same direction.
    """
    known = ~np.isnan(ours + theirs)
    one_side = np.maximum((ours >= theirs).sum(axis=-1), (ours <= theirs).sum(axis=-1))
    nonzero = (known & (ours != 0)).sum(axis=-1)
    return np.minimum(one_side, nonzero) >= share * known.sum(axis=-1)


def _compare_counts(ours: np.ndarray, theirs: np.ndarray) -> bool | None:
    """True if the counts are equal, False if they are close, and None if they differ."""
    known, equal = np.count_nonzero(~np.isnan(ours + theirs)), np.count_nonzero(ours == theirs)
    if 2 * known < np.count_nonzero(~np.isnan(theirs)):
        return None
    if equal == known > 0:
        return True
    if known >= 100 and equal >= 0.3 * known and _are_close(ours, theirs, 0.95):
        return False
    return None


def _cells_lost_without(current: _OpenInput, inside: list[_Overlap]) -> int | None:
    """Return None if the input must be kept, or else how many cells leaving it out would lose.

    It can be left out if it is the raw matrix of the inputs `inside` it, or a copy of one in
    another format. Cell calling rejects a few deep barcodes, so up to 5% count as no loss.
    """
    is_shared = np.zeros(current.size, bool)
    for match in inside:
        is_shared[match.rows] = True
    shared, shared_depth = np.count_nonzero(is_shared), np.median(current.depths[is_shared])
    further_cells = int(np.count_nonzero(current.depths[~is_shared] > shared_depth / 2))
    formats = {current.source.format, *(match.source.format for match in inside)}
    if further_cells > shared or (shared == current.size and len(formats) == 1):
        return None  # An atlas beside a subset of it, or two samples that happen to be equal.
    mostly_empty = np.median(current.depths) < shared_depth / 10
    has_same_counts = any(match.exact for match in inside)
    is_copy = has_same_counts and formats <= _FROM_ALIGNERS and not further_cells
    # With few empty droplets, the counts cannot tell a raw matrix from a superset of cells.
    is_named_raw = has_same_counts and (
        _RAW.search(current.source.name.lower())
        or all(_FILTERED.search(match.source.name.lower()) for match in inside)
    )
    if not (mostly_empty or is_copy or is_named_raw):
        return None
    return further_cells if further_cells > 0.05 * shared else 0


def _subset_error(current: _OpenInput, inside: list[_Overlap], *, is_named: bool) -> str | None:
    """Return the error for an input that holds all of a smaller one, and further cells."""
    if is_named and current.source.format not in _FROM_ALIGNERS:
        return None  # The user may drop the copies with --where, so a warning is enough.
    for match in inside:
        if match.exact and len(match.rows) < current.size:
            # CELLxGENE publishes subsets, and marks the copies so that --where can drop them.
            if "is_primary_data" in next(current.container.obs_blocks(current.source.matrix)):
                return None
            return (
                f"{current.source.path} holds all {counted(len(match.rows), 'cell')} of "
                f"{match.source.path}, with the same counts, and "
                f"{current.size - len(match.rows):,} more. Converting both would store the same "
                "cells twice. Name only the inputs that you want, or a pattern that matches them."
            )
    return None


def _left_out_message(left_out: Mapping[CellFile, CellFile]) -> str:
    source, kept = next(iter(left_out.items()))
    message = (
        f"Leaving out {source.name}: it is the raw (unfiltered) matrix of {kept.name} or a copy "
        "of it, judging by their barcodes and counts."
    )
    if others := [other.name for other in left_out if other is not source]:
        message += f" Also left out for that reason: {listing(others)}."
    return f"{message} To convert such a matrix, give it without its counterpart."


def _refuse_similar_names(
    sources: Mapping[CellFile, Path | None], refuse: Callable[[str], None]
) -> None:
    """Refuse `a.h5ad` beside `a.zarr`, or `raw_` beside `filtered_`, in a searched folder."""
    first: dict[tuple[object, ...], Path] = {}
    for source, folder in sources.items():
        if folder is None:
            continue
        path = as_path(source.path)
        *parents, name = CELL_FORMATS[source.format].reader.name_parts(path) or ("",)
        name = re.sub(r"(\.h5|\.h5ad|\.zarr|\.zarr\.zip)(\.gz)?$", "", name)
        parts = (re.sub(r"(raw|filtered)_(?=\w+_bc_matri)", "", p) for p in (*parents, name))
        if (other := first.setdefault((folder, *parts), path)) != path:
            refuse(
                f"{folder} holds {other.relative_to(folder)} and {path.relative_to(folder)}, "
                "which look like the same cells twice. Name the inputs themselves, or a "
                "pattern that matches them."
            )


def _barcodes(source: CellFile, container: Container, size: int) -> np.ndarray:
    """A hash of each cell's name, without the `-1` that some tools add and others remove."""
    blocks = (names.tolist() for names in container.name_blocks(source.matrix))
    hashes = np.concatenate([_hashes([n.removesuffix("-1") for n in names]) for names in blocks])
    if len(hashes) != size:
        source.obs()  # Raises the error that explains this.
    return hashes


def _hashes(names: Sequence[str] | pd.Index) -> np.ndarray:
    return pd.util.hash_array(np.asarray(names, dtype=object), categorize=False)


def _csr_row(matrix: Csr, row: int) -> Entries:
    block = next(matrix.rows(row, row + 1, 1 << 20))
    return Entries(np.full(len(block.indices), row), block.indices.copy(), block.values.copy())


def _take(entries: Entries, which: np.ndarray | slice) -> Entries:
    return Entries(*(array[which] for array in entries))
