"""AnnData objects that the user holds, in memory or backed."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from typing import Any

import h5py
import numpy as np
import pandas as pd

from shardify._sources.cells.arrays import Array, Sliced
from shardify._sources.cells.containers import (
    LAYER,
    ORGANISM,
    RAW,
    SPARSE,
    Container,
    X,
    dense_entry,
    first_text,
    stored_matrix,
    unmasked,
)
from shardify._sources.cells.elements import (
    Node,
    text_index,
)
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.hdf5 import hdf5_array
from shardify._sources.cells.matrices import DenseMatrix, Matrix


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
            return stored_matrix(key, getattr(value, "group", value), self._array)
        if isinstance(value, np.ndarray):
            return DenseMatrix(key, unmasked(key, value))
        if getattr(value, "format", None) not in SPARSE:
            raise Unusable(
                f"holds a {type(value).__name__} in {key}. Make it a NumPy array or a SciPy CSR "
                "matrix, or write the object to a file and convert that."
            )
        parts = value.indptr, value.indices[: value.nnz], value.data[: value.nnz]
        return SPARSE[value.format](key, value.shape, *map(Sliced, parts))

    def obs(self, key: str) -> pd.DataFrame:
        return _own_frame(self._adata.obs)

    def var(self, key: str) -> pd.DataFrame:
        var = _own_frame(self._adata.raw.var if key == RAW else self._adata.var)
        # SeuratDisk's raw.var reads as row numbers, with the names in a column called `_index`.
        if "_index" in var and all(name.isdecimal() for name in var.index):
            var.index = text_index(var.pop("_index"), None)
        return var

    def obsm_keys(self) -> list[str]:
        return sorted(self._adata.obsm)

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        return dense_entry(key, self._adata.obsm[key])

    def organism(self) -> str | None:
        return first_text(self._adata.uns.get(name) for name in ORGANISM)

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


def _own_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """A plain frame, so that nothing we do to it reaches the user's object."""
    own = pd.DataFrame(frame, copy=True)
    own.index = text_index(frame.index, frame.index.name)
    return own
