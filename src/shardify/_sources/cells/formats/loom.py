"""Loom files: dense matrices of genes by cells, with attributes for the rows and the columns.

They are read with h5py, which also opens the files from R that loompy rejects.
"""

import html
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.containers import LAYER, FileContainer, X, text_index
from shardify._sources.cells.formats.elements import child, is_group, read_values
from shardify._sources.cells.matrices import DenseMatrix, Matrix
from shardify._sources.hdf5.files import load_filters, open_hdf5
from shardify._sources.read_errors import Unusable

# The attributes that name the cells and the genes, in lower case and in order of preference.
_CELL_NAMES = ("cellid", "obs_names", "cell_names", "cell_id", "barcode", "index")
_GENE_NAMES = ("gene", "var_names", "gene_names", "accession", "gene_name", "gene_id", "index")


class LoomFile(FileContainer):
    """`matrix` is `X`. An attribute with several numbers for each cell is an obsm entry."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._root = root = stack.enter_context(open_hdf5(path))
        if not self.recognises(root):
            raise Unusable("has no matrix with col_attrs, so it is not loom. Check its format.")
        self._genes, self._cells = root["matrix"].shape

    @staticmethod
    def recognises(file: h5py.File) -> bool:
        return "matrix" in file and "col_attrs" in file and not is_group(file["matrix"])

    def matrices(self) -> list[str]:
        return [X, *(LAYER + name for name in sorted(child(self._root, "layers") or ()))]

    def matrix(self, key: str) -> Matrix:
        return DenseMatrix(key, _TransposedArray(self._root["matrix" if key == X else key]))

    def obs(self, key: str) -> pd.DataFrame:
        return _table(self._attributes("col_attrs"), self._cells, _CELL_NAMES)

    def var(self, key: str) -> pd.DataFrame:
        return _table(self._attributes("row_attrs"), self._genes, _GENE_NAMES)

    def obsm_keys(self) -> list[str]:
        nodes = self._attributes("col_attrs").items()
        return [name for name, node in nodes if node.dtype.names or node.size > self._cells]

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        node = self._root["col_attrs"][key]
        load_filters(node)
        if node.dtype.names:
            return pd.DataFrame(dict(_members(node)))
        # R writes its column-major matrices with their axes swapped.
        return SlicedArray(node) if len(node) == self._cells else _TransposedArray(node)

    def _attributes(self, axis: str) -> dict[str, h5py.Dataset]:
        """The attributes of one axis by name. One with a slash in its name lies in a subgroup."""
        group, names = self._root[axis], list[str]()
        group.visit(names.append)
        return {name: group[name] for name in names if not is_group(group[name])}


class _TransposedArray:
    """An `Array` whose rows are the columns of a dataset."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        load_filters(dataset)
        self.stored, self._dataset = self, dataset
        self.shape: tuple[int, ...] = dataset.shape[::-1]
        self.dtype: np.dtype = dataset.dtype
        # Without chunks, or in a file that is gzipped whole, every read passes over the whole
        # matrix. Each should then be as large as memory allows.
        is_seekable = dataset.chunks and dataset.file.driver != "fileobj"
        self.step: int = dataset.chunks[-1] if is_seekable else max(1, self.shape[0])

    def __getitem__(self, slices: tuple[slice, slice]) -> np.ndarray:
        return self._dataset[slices[::-1]].T

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._dataset[..., start:stop].T


def _table(nodes: dict[str, h5py.Dataset], rows: int, index_names: tuple[str, ...]) -> pd.DataFrame:
    """The attributes that have one value for each row. Without names, the rows are numbered."""
    columns = {}
    for name, node in nodes.items():
        if rows not in node.shape:
            raise Unusable(
                f"is damaged: {node.name.lstrip('/')} has shape {node.shape}, but needs {rows:,} "
                "values to fit the matrix. Write it again."
            )
        if node.size > rows:
            continue
        if not node.dtype.names:
            columns[name] = _column(read_values(node), node.dtype)
        elif any(node.dtype[member].kind != "f" for member in node.dtype.names):
            # SCope keeps its clusterings in such a table, and one may be the label.
            columns |= {f"{name}.{member}": values for member, values in _members(node)}
    folded = {name.lower(): name for name in reversed(columns)}
    index = next((folded[name] for name in index_names if name in folded), None)
    labels = np.arange(rows) if index is None else columns.pop(index)
    return pd.DataFrame(columns, index=text_index(labels, index))


def _members(node: h5py.Dataset) -> Iterator[tuple[str, np.ndarray | pd.Categorical]]:
    """The columns of a compound attribute."""
    records = read_values(node)
    return ((name, _column(records[name], node.dtype[name])) for name in node.dtype.names)


def _column(values: np.ndarray, stored: np.dtype) -> np.ndarray | pd.Categorical:
    """One axis of numbers, text or categories. Loom escapes text that is not ASCII as XML does."""
    values = values.ravel()
    if levels := h5py.check_enum_dtype(stored):
        codes = pd.Index(list(levels.values())).get_indexer(values.astype(np.int64))
        if levels.keys() == {"FALSE", "TRUE", "NA"}:  # R's logical vector.
            truths = [{"FALSE": False, "TRUE": True}.get(level) for level in levels]
            return pd.array(truths, "boolean").take(codes, allow_fill=True)
        return pd.Categorical.from_codes(codes, list(levels))
    if values.dtype.kind in "SO":
        return np.array(list(map(html.unescape, text_index(values))), object)
    return values.astype(values.dtype.name, copy=False)
