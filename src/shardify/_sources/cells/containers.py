"""AnnData on disk and in memory, behind the few questions that a conversion asks."""

import sys
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from shardify._schema.errors import require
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
from shardify._sources.cells.matrices import Csc, Csr, Dense, Matrix

X, RAW, LAYER = "X", "raw.X", "layers/"
_ORGANISM = ("organism_ontology_term_id", "organism")
_SPARSE: dict[str, type[Csr] | type[Csc]] = {"csr": Csr, "csc": Csc}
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

    def obsm_keys(self) -> list[str]:
        return []

    def obsm(self, key: str) -> Array:
        raise KeyError(key)

    def organism(self) -> str | None:
        return None


class Stored(Container):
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
        return _stored_matrix(key, self._node(key), self._array)

    def obs(self, key: str) -> pd.DataFrame:
        return self._frame(self._root["obs"])

    def var(self, key: str) -> pd.DataFrame:
        return self._frame(self._raw("var") if key == RAW else self._root["var"])

    def obsm_keys(self) -> list[str]:
        obsm = child(self._root, "obsm")
        return [] if obsm is None else sorted(obsm if is_group(obsm) else obsm.dtype.names or ())

    def obsm(self, key: str) -> Array:
        obsm = self._root["obsm"]
        if not is_group(obsm):
            return Sliced(read_values(obsm)[key])
        node = obsm[key]
        if not is_group(node):
            return self._array(node)
        return _obsm_array(key, read_frame(node) if "column-order" in node.attrs else None)

    def organism(self) -> str | None:
        nodes = (child(self._root, "uns", name) for name in _ORGANISM)
        return _first_text(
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


class Live:
    """A user's AnnData object. A view builds its matrices on each access, so they are kept."""

    def __init__(self, adata: Any) -> None:
        self.adata = adata
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Live, (self.adata,)

    def value(self, key: str) -> Any:
        with self._lock:
            if key not in self._values:
                if key.startswith(LAYER):
                    self._values[key] = self.adata.layers[key.removeprefix(LAYER)]
                elif key == RAW:
                    self._values[key] = None if self.adata.raw is None else self.adata.raw.X
                else:
                    absent = self.adata.isbacked and X not in self.adata.file
                    self._values[key] = None if absent else self.adata.X
            return self._values[key]


class InMemory(Container):
    """An AnnData object, which may be backed by a file."""

    def __init__(self, live: Live, stack: ExitStack) -> None:
        self._live, self._adata, self._stack = live, live.adata, stack

    def matrices(self) -> list[str]:
        layers = sorted(name for name in self._adata.layers if name is not None)
        keys = [key for key in (X, RAW) if self._live.value(key) is not None]
        return keys + [LAYER + name for name in layers]

    def matrix(self, key: str) -> Matrix:
        value = self._live.value(key)
        if isinstance(value, h5py.Dataset) or hasattr(value, "group"):
            return _stored_matrix(key, getattr(value, "group", value), self._array)
        if isinstance(value, np.ndarray):
            return Dense(key, Sliced(value))
        if getattr(value, "format", None) not in _SPARSE:
            raise Unusable(
                f"holds a {type(value).__name__} in {key}. Make it a NumPy array or a SciPy CSR "
                "matrix, or write the object to a file and convert that."
            )
        parts = value.indptr, value.indices[: value.nnz], value.data[: value.nnz]
        return _SPARSE[value.format](key, value.shape, *map(Sliced, parts))

    def obs(self, key: str) -> pd.DataFrame:
        return _own_frame(self._adata.obs)

    def var(self, key: str) -> pd.DataFrame:
        return _own_frame(self._adata.raw.var if key == RAW else self._adata.var)

    def obsm_keys(self) -> list[str]:
        return sorted(self._adata.obsm)

    def obsm(self, key: str) -> Array:
        return _obsm_array(key, self._adata.obsm[key])

    def organism(self) -> str | None:
        return _first_text(self._adata.uns.get(name) for name in _ORGANISM)

    def _array(self, node: Node) -> Array:
        if not isinstance(node, h5py.Dataset) or node.file.driver != "sec2":
            return Sliced(node)
        return hdf5_array(node, self._stack.enter_context(FileIO(node.file.filename)))


def is_anndata(value: object) -> bool:
    """Whoever holds an AnnData object has imported anndata, so we need not."""
    return "anndata" in sys.modules and isinstance(value, sys.modules["anndata"].AnnData)


@contextmanager
def open_live(live: Live) -> Iterator[Container]:
    with ExitStack() as stack:
        yield InMemory(live, stack)


@contextmanager
def open_h5ad(path: Path) -> Iterator[Container]:
    with open_hdf5(path) as root, FileIO(root.filename) as handle:
        yield Stored(root, partial(hdf5_array, handle=handle))


@contextmanager
def open_zarr(path: Path) -> Iterator[Container]:
    zarr = require("zarr", "zarr", f"Reading {path}")
    if path.is_dir():
        store, inside = zarr.storage.LocalStore(path, read_only=True), ""
    else:
        store, inside = zarr.storage.ZipStore(path, mode="r"), zipped_root(path)
    root = zarr.open_group(store, path=inside or "", mode="r", use_consolidated=False)
    with closing(store):
        yield Stored(root, Sliced)


def zipped_root(path: Path) -> str | None:
    """Where a zip file's outermost zarr group is: zipping a folder puts it one level down."""
    with zipfile.ZipFile(path) as archive:
        names = [name.rpartition("/") for name in archive.namelist()]
    groups = [folder for folder, _, name in names if name in (".zgroup", "zarr.json")]
    return min(groups, key=len, default=None)


def _stored_matrix(key: str, node: Node, array: Callable[[Node], Array]) -> Matrix:
    if not is_group(node):
        return Dense(key, array(node))
    encoding = attribute(node, "encoding-type") or attribute(node, "h5sparse_format")
    kind = _SPARSE.get(str(encoding).removesuffix("_matrix"))
    if kind is None:
        raise Unusable(f"stores {key} as {encoding!r}. Save it as a CSR, CSC or dense matrix.")
    shape = attributes(node, "shape") or attributes(node, "h5sparse_shape")
    return kind(key, tuple(map(int, shape)), *(array(node[part]) for part in _PARTS))


def _obsm_array(key: str, value: Any) -> Array:
    if isinstance(value, pd.DataFrame):
        value = value.to_numpy()
    if not isinstance(value, np.ndarray):
        raise Unusable(f"has an obsm entry {key!r} that is not dense. Save it as a NumPy array.")
    return Sliced(value)


def _own_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """A plain frame, so that nothing we do to it reaches the user's object."""
    own = pd.DataFrame(frame, copy=True)
    own.index = text_index(frame.index, frame.index.name)
    return own


def _first_text(values: Iterator[Any]) -> str | None:
    return next((str(value) for value in values if isinstance(value, str) and value), None)
