"""AnnData objects that the user holds, in memory or backed."""

import sys
import threading
from contextlib import ExitStack
from io import FileIO
from typing import Any

import h5py
import numpy as np
import pandas as pd

from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.containers import (
    LAYER,
    NO_MATRIX,
    RAW,
    Container,
    X,
    empty_matrix,
    text_index,
)
from shardify._sources.cells.formats.h5ad import first_text, not_dense, stored_matrix
from shardify._sources.cells.hdf5_arrays import hdf5_array
from shardify._sources.cells.matrices import SPARSE_CLASSES, DenseMatrix, Matrix
from shardify._sources.hdf5.probe import ORGANISM_KEYS
from shardify._sources.read_errors import Unusable


class LiveAnnData:
    """A user's AnnData object. Its matrices are cached, since a view builds them on each access."""

    def __init__(self, adata: Any) -> None:
        self.adata = adata
        self._values: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveAnnData, (self.adata,)

    def value(self, key: str) -> Any:
        """The matrix with this key, as anndata gives it, or None."""
        with self._lock:
            if key not in self._values:
                if key.startswith(LAYER):
                    self._values[key] = self.adata.layers[key.removeprefix(LAYER)]
                elif key.startswith("obsp/"):
                    self._values[key] = self.adata.obsp[key.removeprefix("obsp/")]
                elif key == RAW:
                    self._values[key] = None if self.adata.raw is None else self.adata.raw.X
                else:
                    absent = self.adata.isbacked and X not in self.adata.file
                    self._values[key] = None if absent else self.adata.X
            return self._values[key]


class AnnDataObject(Container):
    """An AnnData object, which may be backed by a file."""

    def __init__(self, live: LiveAnnData, stack: ExitStack) -> None:
        self._live, self._adata, self._stack = live, live.adata, stack

    def matrices(self) -> list[str]:
        layers = sorted(name for name in self._adata.layers if name is not None)
        keys = [key for key in (X, RAW) if self._live.value(key) is not None]
        return keys + [LAYER + name for name in layers]

    def matrix(self, key: str) -> Matrix:
        if key == NO_MATRIX:
            return empty_matrix(self._adata.n_obs)
        value = self._live.value(key)
        if isinstance(value, h5py.Dataset) or hasattr(value, "group"):  # It is backed by a file.
            return stored_matrix(key, getattr(value, "group", value), self._array)
        if isinstance(value, np.ndarray):
            return DenseMatrix(key, _unmasked(key, value))
        if getattr(value, "format", None) not in SPARSE_CLASSES:
            raise Unusable(
                f"holds a {type(value).__name__} in {key}. Make it a NumPy array or a SciPy CSR "
                "matrix, or write the object to a file and convert that."
            )
        parts = value.indptr, value.indices[: value.nnz], value.data[: value.nnz]
        return SPARSE_CLASSES[value.format](key, value.shape, *map(SlicedArray, parts))

    def obs(self, key: str) -> pd.DataFrame:
        return _copy_of(self._adata.obs)

    def var(self, key: str) -> pd.DataFrame:
        var = _copy_of(self._adata.raw.var if key == RAW else self._adata.var)
        # SeuratDisk's raw.var reads as row numbers, with the names in a column called `_index`.
        if "_index" in var and all(name.isdecimal() for name in var.index):
            var.index = text_index(var.pop("_index"))
        return var

    def obsm_keys(self) -> list[str]:
        return sorted(self._adata.obsm)

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        value = self._adata.obsm[key]
        if not isinstance(value, np.ndarray | pd.DataFrame):
            raise not_dense(key)
        return _unmasked(f"obsm/{key}", value) if isinstance(value, np.ndarray) else value

    def obsp_keys(self) -> list[str]:
        return sorted(self._adata.obsp)

    def organism(self) -> str | None:
        return first_text(self._adata.uns.get(name) for name in ORGANISM_KEYS)

    def _array(self, node: Any) -> Array:
        if not isinstance(node, h5py.Dataset) or node.file.driver != "sec2":
            return SlicedArray(node)
        return hdf5_array(node, self._stack.enter_context(FileIO(node.file.filename)))


def is_anndata(value: object) -> bool:
    """Check without importing anndata: a caller who has such an object has imported it."""
    return "anndata" in sys.modules and isinstance(value, sys.modules["anndata"].AnnData)


def _unmasked(name: str, array: np.ndarray) -> Array:
    """Refuse a masked array, since reading it would give the values that its mask hides."""
    if np.ma.is_masked(array):
        raise Unusable(f"has masked values in {name}. Replace them, for example with .filled(0).")
    return SlicedArray(array)


def _copy_of(frame: pd.DataFrame) -> pd.DataFrame:
    """A plain copy, indexed by text, so that the user's own table is never changed."""
    own = pd.DataFrame(frame, copy=True)
    own.index = text_index(frame.index, frame.index.name)
    return own
