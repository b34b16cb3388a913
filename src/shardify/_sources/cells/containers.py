"""The few questions that a conversion asks of an input, and AnnData's answers on disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._sources.cells.arrays import Array, Sliced
from shardify._sources.cells.elements import (
    Node,
    attribute,
    attributes,
    child,
    is_group,
    read_frame,
    read_values,
    text_index,
)
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.hdf5 import hdf5_array, open_hdf5
from shardify._sources.cells.matrices import Csc, Csr, DenseMatrix, Matrix

X, RAW, LAYER = "X", "raw.X", "layers/"
ORGANISM = ("organism_ontology_term_id", "organism")
SPARSE: dict[str, type[Csr] | type[Csc]] = {"csr": Csr, "csc": Csc}
_PARTS = ("indptr", "indices", "data")


class Container(ABC):
    """An open input. Its matrices have keys such as `X`, `raw.X` and `layers/counts`."""

    @abstractmethod
    def matrices(self) -> list[str]: ...

    @abstractmethod
    def matrix(self, key: str) -> Matrix: ...

    @abstractmethod
    def obs(self, key: str) -> pd.DataFrame:
        """The rows of this matrix."""

    @abstractmethod
    def var(self, key: str) -> pd.DataFrame:
        """The columns of this matrix."""

    def cell_names(self, key: str) -> pd.Index:
        """The index of `obs`, without its columns where that is cheaper."""
        return self.obs(key).index

    def obsm_keys(self) -> list[str]:
        return []

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        raise KeyError(key)

    def obsm(self, key: str) -> Array:
        """The values of an entry, be it an array or a table."""
        entry = self.obsm_entry(key)
        return Sliced(entry.to_numpy()) if isinstance(entry, pd.DataFrame) else entry

    def organism(self) -> str | None:
        return None

    def lacks_chunks(self, key: str) -> bool:
        """Whether part of a matrix is absent from storage, and so reads as zeros."""
        return False


class StoredAnnData(Container):
    """An h5ad file or a zarr store."""

    def __init__(self, root: Node, array: Callable[[Node], Array]) -> None:
        if child(root, "obs") is None:
            raise Unusable("has no obs, so it is not AnnData. Name its format with --from.")
        self._root, self._array = root, array

    def matrices(self) -> list[str]:
        layers = child(self._root, "layers")
        keys = [X, RAW, *(LAYER + name for name in (sorted(layers) if layers is not None else ()))]
        return [key for key in keys if self._node(key) is not None]

    def matrix(self, key: str) -> Matrix:
        return stored_matrix(key, self._node(key), self._array)

    def obs(self, key: str) -> pd.DataFrame:
        return self._frame(self._root["obs"])

    def var(self, key: str) -> pd.DataFrame:
        return self._frame(self._raw("var") if key == RAW else self._root["var"])

    def cell_names(self, key: str) -> pd.Index:
        obs = self._root["obs"]
        index = child(obs, attribute(obs, "_index") or "_index")
        if index is None or is_group(index):
            return super().cell_names(key)
        return text_index(read_values(index), None)

    def obsm_keys(self) -> list[str]:
        obsm = child(self._root, "obsm")
        return [] if obsm is None else sorted(obsm if is_group(obsm) else obsm.dtype.names or ())

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        obsm = self._root["obsm"]
        if not is_group(obsm):
            return Sliced(read_values(obsm)[key])
        node = obsm[key]
        if not is_group(node):
            return self._array(node)
        return dense_entry(key, read_frame(node) if "column-order" in node.attrs else None)

    def organism(self) -> str | None:
        nodes = (child(self._root, "uns", name) for name in ORGANISM)
        return first_text(
            read_values(node).item()
            for node in nodes
            if node is not None and not is_group(node) and node.size == 1
        )

    def _node(self, key: str) -> Node | None:
        return self._raw("X") if key == RAW else child(self._root, *key.split("/", 1))

    def _raw(self, name: str) -> Node | None:
        node = child(self._root, "raw", name)
        return child(self._root, f"raw.{name}") if node is None else node

    def _frame(self, node: Node) -> pd.DataFrame:
        return read_frame(node, None if is_group(node) else child(self._root, "uns"))


@contextmanager
def open_h5ad(path: Path) -> Iterator[Container]:
    with open_hdf5(path) as root, FileIO(str(path)) as handle:
        yield StoredAnnData(root, partial(hdf5_array, handle=handle))


def stored_matrix(key: str, node: Node, array: Callable[[Node], Array]) -> Matrix:
    if not is_group(node):
        return DenseMatrix(key, array(node))
    encoding = attribute(node, "encoding-type") or attribute(node, "h5sparse_format")
    kind = SPARSE.get(str(encoding).removesuffix("_matrix"))
    if kind is None:
        raise Unusable(f"stores {key} as {encoding!r}. Save it as a CSR, CSC or dense matrix.")
    shape = attributes(node, "shape") or attributes(node, "h5sparse_shape")
    return kind(key, tuple(map(int, shape)), *(array(node[part]) for part in _PARTS))


def dense_entry(key: str, value: Any) -> Array | pd.DataFrame:
    if isinstance(value, pd.DataFrame):
        return value
    if not isinstance(value, np.ndarray):
        raise Unusable(f"has an obsm entry {key!r} that is not dense. Save it as a NumPy array.")
    return unmasked(f"obsm/{key}", value)


def unmasked(name: str, array: np.ndarray) -> Array:
    """Reading a masked array would give the values that its mask hides."""
    if np.ma.is_masked(array):
        raise Unusable(f"has masked values in {name}. Replace them, for example with .filled(0).")
    return Sliced(array)


def column_names(entry: Array | pd.DataFrame) -> tuple[str, ...] | None:
    """Those of an obsm table, unless they are only pandas' default numbers."""
    if isinstance(entry, pd.DataFrame) and not entry.columns.equals(pd.RangeIndex(entry.shape[1])):
        return tuple(map(str, entry.columns))
    return None


def counts_name(key: str) -> str:
    """What `--counts` calls a matrix."""
    short = key.removeprefix(LAYER)
    return "raw" if key == RAW else key if short in (X, "raw") else short


def first_text(values: Iterator[Any]) -> str | None:
    return next((str(value) for value in values if isinstance(value, str) and value), None)
