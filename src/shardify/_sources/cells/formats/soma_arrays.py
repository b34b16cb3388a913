"""The arrays of a TileDB-SOMA experiment, read for some of its cells and genes.

An array is indexed by `soma_joinid`, which may have gaps. Here a cell's row, and a gene's column,
is the place of its id in a sorted list of ids.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shardify._schema.columns import SparseRows
from shardify._sources.cells.arrays import Buffer, SlicedArray
from shardify._sources.cells.matrices import Csr, Entries, RowMatrix
from shardify._sources.cells.transpose import sort_by_row
from shardify._sources.read_errors import Unusable

_TILE_ROWS = 2048
"""tiledbsoma's default. Reading one cell of a tile costs nearly as much as reading them all."""

_READ_VALUES = 1 << 22
_BYTES_PER_VALUE = 64  # TileDB's tiles, and our copies before and after sorting.
_SAMPLE_CELLS = 256


class JoinIds(NamedTuple):
    """The cells and genes to read.

    Attributes:
        cells, genes: Their sorted ids.
        spacing: The mean distance between the ids of the experiment's cells, rounded down.
        all_genes: No gene was left out on purpose, so a value for any other gene is damage.
    """

    cells: np.ndarray
    genes: np.ndarray
    spacing: int
    all_genes: bool


class SomaMatrix(RowMatrix):
    """A sparse layer. Values come in no promised order, so a range of cells is read and sorted.

    `samples` is shared by the experiment's sources, so that each layer is sampled only once.
    """

    def __init__(self, name: str, array: Any, selection: JoinIds, samples: dict[str, Any]):
        shape = len(selection.cells), len(selection.genes)
        super().__init__(name, shape, _dtype(array))
        self._array, self._selection, self._samples = array, selection, samples
        self._buffers = [Buffer(dtype) for dtype in (np.int32, np.int32, self.dtype) * 2]

    def nonzeros(self) -> int:
        # `array.nnz` is exact, but may read the whole array.
        return int(self._sample()[1] * self.shape[0])

    def sample(self) -> np.ndarray:
        return self._sample()[0]

    def rows(self, start: int, stop: int, memory: int) -> Iterator[SparseRows]:
        return self.wanted_rows(start, stop, memory, None)

    def wanted_rows(
        self, start: int, stop: int, memory: int, wanted: np.ndarray | None
    ) -> Iterator[SparseRows]:
        cells, limit = self._selection.cells, memory // _BYTES_PER_VALUE
        depth = self._sample()[2] + 1
        fit = min(limit / depth, max(_TILE_ROWS, _READ_VALUES / depth))
        step, first = _power_of_two(fit), start
        while first < stop:
            # A read ends at a round id, which is where a tile ends too.
            span = step * _power_of_two(self._selection.spacing)
            last_id = min((int(cells[first]) // span + 1) * span - 1, int(cells[-1]))
            last = min(stop, first + step, int(cells.searchsorted(last_id, "right")))
            rows = np.arange(last - first, dtype=np.int32)
            if wanted is not None:
                rows = rows[wanted[first - start : last - start]]
            parts, held = [], 0
            for entries in self._entries(cells[first:last][rows]):
                is_all = len(rows) == last - first
                parts.append(entries if is_all else entries._replace(rows=rows[entries.rows]))
                if (held := held + len(entries.rows)) > 1.25 * limit and step > 1:
                    step //= 2  # These cells are deeper than the sample, so try again with fewer.
                    break
            else:
                yield from self._by_cell(parts, last - first).rows(0, last - first, memory)
                first = last

    def _entries(self, cells: np.ndarray) -> Iterator[Entries]:
        """The values of these cells, with rows that count through `cells`."""
        for cell_ids, gene_ids, values in read_entries(self._array, cells):
            rows, columns = _places(cell_ids, cells), _places(gene_ids, self._selection.genes)
            if columns.min() < 0:
                if self._selection.all_genes:
                    raise Unusable(
                        f"has values in {self.name} for soma_joinid {gene_ids[columns.argmin()]}, "
                        "which var lacks. Write it again."
                    )
                rows, columns, values = (part[columns >= 0] for part in (rows, columns, values))
            yield Entries(rows, columns, values)

    def _by_cell(self, parts: list[Entries], cells: int) -> Csr:
        """Sort the entries by cell. `parts` is emptied, to free its memory."""
        size = sum(len(part.rows) for part in parts)
        taken = [buffer.take(size) for buffer in self._buffers]
        entries, out = Entries(*taken[:3]), Entries(*taken[3:])
        for joined, *pieces in zip(entries, *parts, strict=True) if parts else ():
            np.concatenate(pieces, out=joined)
        parts.clear()
        starts = np.zeros(cells + 2, np.int64)
        sort_by_row(*entries, 0, 0, starts, *out)
        arrays = map(SlicedArray, (starts[:-1], out.columns, out.values))
        return Csr(self.name, (cells, self.shape[1]), *arrays)

    def _sample(self) -> tuple[np.ndarray, float, float]:
        """Sampled values, and the mean values per cell: of the genes read, then of all genes."""
        if self._array.uri not in self._samples:
            cells = self._selection.cells[self.shape[0] // 2 :][:_SAMPLE_CELLS]
            if self.shape[0] <= _TILE_ROWS:
                cells = self._selection.cells[:: self.shape[0] // _SAMPLE_CELLS + 1]
            kept, stored = [np.empty(0, self.dtype)], 0
            for _, gene_ids, values in read_entries(self._array, cells):
                kept.append(values[_places(gene_ids, self._selection.genes) >= 0])
                stored += len(values)
            sample, count = np.concatenate(kept), max(1, len(cells))
            self._samples[self._array.uri] = sample, len(sample) / count, stored / count
        return self._samples[self._array.uri]


class DenseRows:
    """A dense layer or an obsm entry, which can be sliced like a NumPy array."""

    def __init__(self, array: Any, cells: np.ndarray, columns: np.ndarray | None = None) -> None:
        if columns is None:
            # Before tiledbsoma 1.15, the shape was only a very large capacity.
            is_exact = array.tiledbsoma_has_upgraded_shape
            columns = np.arange(array.shape[1] if is_exact else array.non_empty_domain()[1][1] + 1)
        self._array, self._cells, self._columns = array, cells, columns
        self.shape, self.dtype = (len(cells), len(columns)), _dtype(array)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        cells = self._cells[rows]
        out = np.zeros((len(cells), self.shape[1]), self.dtype)
        if self._array.is_sparse:
            for cell_ids, column_ids, values in read_entries(self._array, cells):
                out[_places(cell_ids, cells), column_ids] = values
        elif out.size:  # A dense array can be read only by ranges.
            for near in np.split(np.arange(len(cells)), np.flatnonzero(np.diff(cells >> 8)) + 1):
                first, last = int(cells[near[0]]), int(cells[near[-1]])
                block = self._array.read((slice(first, last), slice(0, int(self._columns[-1]))))
                out[near] = block.to_numpy()[np.ix_(cells[near] - first, self._columns)]
        return out[:, columns]


def read_entries(array: Any, ids: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The row ids, column ids and values of some rows of a sparse array, in blocks."""
    for table in array.read(coordinates(ids)).tables() if len(ids) else ():
        if len(table):
            yield [table[name].to_numpy() for name in ("soma_dim_0", "soma_dim_1", "soma_data")]


def coordinates(ids: np.ndarray) -> tuple[Any]:
    """Sorted ids as tiledbsoma takes them. A slice is the faster to read, and includes its end."""
    return (slice(int(ids[0]), int(ids[-1])) if _has_no_gaps(ids) else ids,)


def _places(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each id is among the sorted `known` ids, as int32. -1 for one that is not there."""
    if _has_no_gaps(known) and known[0] <= ids.min() and ids.max() <= known[-1]:
        return np.subtract(ids, known[0], out=np.empty(len(ids), np.int32), casting="unsafe")
    return pd.Index(known).get_indexer(ids).astype(np.int32)


def _has_no_gaps(ids: np.ndarray) -> bool:
    return len(ids) > 0 and ids[-1] - ids[0] == len(ids) - 1


def _power_of_two(limit: float) -> int:
    """The largest that is within the limit, and at least 1."""
    return 1 << (max(1, int(limit)).bit_length() - 1)


def _dtype(array: Any) -> np.dtype:
    return np.dtype(array.schema.field("soma_data").type.to_pandas_dtype())
