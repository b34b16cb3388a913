"""AnnData's layout on disk, old and new. zarr stores and backed AnnData objects share it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from shardify._core import blocks
from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.containers import (
    LAYER,
    NO_MATRIX,
    RAW,
    FileContainer,
    X,
    empty_matrix,
    text_index,
)
from shardify._sources.cells.formats.elements import (
    Node,
    attribute,
    attribute_list,
    child,
    count_rows,
    index_name,
    is_group,
    read_blocks,
    read_frame,
    read_values,
)
from shardify._sources.cells.hdf5_arrays import open_with_arrays
from shardify._sources.cells.matrices import SPARSE_CLASSES, DenseMatrix, Matrix
from shardify._sources.hdf5 import files
from shardify._sources.hdf5.probe import ORGANISM_KEYS
from shardify._sources.read_errors import Unusable


class StoredAnnData(FileContainer):
    """The root group of an h5ad file or a zarr store. `array` makes a reader for a dataset."""

    def __init__(self, root: Node, array: Callable[[Node], Array]) -> None:
        if child(root, "obs") is None:
            raise Unusable("has no obs, so it is not AnnData. Name its format with --from.")
        self._root, self._array = root, array

    def matrices(self) -> list[str]:
        layers = child(self._root, "layers")
        keys = [X, RAW, *(LAYER + name for name in (sorted(layers) if layers is not None else ()))]
        return [key for key in keys if self._node(key) is not None]

    def matrix(self, key: str) -> Matrix:
        if key == NO_MATRIX:
            return empty_matrix(sum(map(len, self.name_blocks(key))))
        return stored_matrix(key, self._node(key), self._array)

    def obs(self, key: str) -> pd.DataFrame:
        return read_frame(self._root["obs"], self._root)

    def obs_blocks(self, key: str) -> Iterator[pd.DataFrame]:
        obs, names = self._root["obs"], self._stored_names()
        is_small = names is not None and names.size <= blocks.ROWS
        rows = None if is_small else count_rows(obs)
        return read_blocks(obs, rows) if rows else super().obs_blocks(key)

    def var(self, key: str) -> pd.DataFrame:
        return read_frame(self._raw("var") if key == RAW else self._root["var"], self._root)

    def cell_names(self, key: str) -> pd.Index:
        names = self._stored_names()
        return super().cell_names(key) if names is None else text_index(read_values(names))

    def name_blocks(self, key: str) -> Iterator[pd.Index]:
        names = self._stored_names()
        if names is None:
            return (block.index for block in self.obs_blocks(key))
        if names.size <= blocks.ROWS:
            return super().name_blocks(key)
        return (text_index(read_values(names, rows)) for rows in blocks.row_blocks(names.shape[0]))

    def _stored_names(self) -> Node | None:
        """The index of obs, if it is a plain array."""
        obs = self._root["obs"]
        index = child(obs, index_name(obs))
        return None if index is None or is_group(index) else index

    def obsm_keys(self) -> list[str]:
        obsm = child(self._root, "obsm")
        return [] if obsm is None else sorted(obsm if is_group(obsm) else obsm.dtype.names or ())

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        obsm = self._root["obsm"]
        if not is_group(obsm):  # Before anndata 0.7, obsm was one structured array.
            return SlicedArray(read_values(obsm)[key])
        node = obsm[key]
        if not is_group(node):
            return self._array(node)
        if "column-order" not in node.attrs:
            raise not_dense(key)
        return read_frame(node)

    def obsp_keys(self) -> list[str]:
        obsp = child(self._root, "obsp")
        return [] if obsp is None else sorted(obsp)

    def element(self, *names: str) -> Node | None:
        """The group or array at this path, or None."""
        return child(self._root, *names)

    def organism(self) -> str | None:
        nodes = (child(self._root, "uns", name) for name in ORGANISM_KEYS)
        return first_text(
            read_values(node).item()
            for node in nodes
            if node is not None and not is_group(node) and node.size == 1
        )

    def _node(self, key: str) -> Node | None:
        return self._raw("X") if key == RAW else child(self._root, *key.split("/", 1))

    def _raw(self, name: str) -> Node | None:
        """`raw/NAME`, or `raw.NAME` in old files."""
        node = child(self._root, "raw", name)
        return child(self._root, f"raw.{name}") if node is None else node


class H5adFile(StoredAnnData):
    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(*open_with_arrays(path, stack))

    @staticmethod
    def recognises(file: h5py.File) -> bool:
        return "obs" in file and "var" in file and "mod" not in file

    @staticmethod
    def linked_files(path: Path, keys: Sequence[str]) -> list[str]:
        return files.linked_files(str(path), ["raw/X" if key == RAW else key for key in keys])


def stored_matrix(key: str, node: Node, array: Callable[[Node], Array]) -> Matrix:
    """A dataset is a dense matrix, and a group is a sparse one."""
    if not is_group(node):
        return DenseMatrix(key, array(node))
    encoding = attribute(node, "encoding-type") or attribute(node, "h5sparse_format")
    kind = SPARSE_CLASSES.get(str(encoding).removesuffix("_matrix"))
    if kind is None:
        raise Unusable(f"stores {key} as {encoding!r}. Save it as a CSR, CSC or dense matrix.")
    shape = attribute_list(node, "shape") or attribute_list(node, "h5sparse_shape")
    parts = (array(node[name]) for name in ("indptr", "indices", "data"))
    return kind(key, tuple(map(int, shape)), *parts)


def not_dense(key: str) -> Unusable:
    return Unusable(f"has an obsm entry {key!r} that is not dense. Save it as a NumPy array.")


def first_text(values: Iterable[Any]) -> str | None:
    return next((str(value) for value in values if isinstance(value, str) and value), None)
