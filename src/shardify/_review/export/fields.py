"""Writing the fields of a block of cells to `X`, `layers`, `obsm` and `obsp` of an h5ad file."""

from collections.abc import Callable

import anndata
import h5py
import numpy as np

from shardify._core.blocks import code_type
from shardify._core.errors import InputError, note, warn
from shardify._review.export.tables import hdf5_names
from shardify._schema.columns import SparseRows, fill_matrix
from shardify._schema.fields import MATRIX, Field, is_pairs
from shardify._sources.stored.shards import ShardsOrigin, neighbours_of
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer

_CHUNK = 1 << 16
_ARRAY = {"encoding-type": "array", "encoding-version": "0.2.0"}
_DATAFRAME = {"encoding-type": "dataframe", "encoding-version": "0.2.0"}

BlockWriter = Callable[[SampleBuffer, np.ndarray, int], None]
"""Writes one field of a block, given the buffer, each cell's index in it, and the first row."""


def check_fields(origin: ShardsOrigin) -> None:
    """Raise if a field cannot be written, and say where cells that lack one become zeros."""
    for field in origin.fields_without_graphs():
        if field.kind not in ("sparse", "array") and not is_pairs(field):
            raise InputError(f"Not all cells have {field.name!r} in one shape, which obsm needs.")
        if field.optional and field.kind == "sparse":
            warn(f"Some cells lack the layer {field.name!r}. They are written as zeros.")
        elif field.optional:
            note(f"Cells without {field.name!r} are zeros: see obsm['has_{field.name}'].")


def field_writers(file: h5py.File, origin: ShardsOrigin, chosen: np.ndarray) -> list[BlockWriter]:
    """Create the elements for the `chosen` cells, and return the functions that fill them."""
    cells, writers = int(np.count_nonzero(chosen)), list[BlockWriter]()
    if origin.graphs:
        anndata.io.write_elem(file, "obsp", {})
        new_rows = np.cumsum(chosen, dtype=code_type(cells)) - 1
        new_rows[~chosen] = -1
        writers += [_graph_writer(file, origin, key, new_rows, cells) for key in origin.graphs]
    for field in origin.fields_without_graphs():
        if field.kind == "sparse":
            writers.append(_sparse_writer(file, field, origin.catalog, cells))
        elif is_pairs(field):
            writers.append(_pairs_writer(file, field, origin.catalog, cells))
        else:
            writers.append((_table_writer if field.columns else _array_writer)(file, field, cells))
        if field.optional and field.kind != "sparse":
            writers.append(_presence_writer(file, field, cells))
    return writers


class _GrowingMatrix:
    """A CSR matrix that grows with each block of rows."""

    def __init__(
        self, file: h5py.File, path: str, shape: tuple[int, int], dtype: str, catalog: Catalog
    ) -> None:
        # SciPy needs one type for both index arrays. A value counts for 8 of a sample's bytes.
        most_values = sum(part.samples * part.sample_bytes for part in catalog.manifest.parts) // 8
        index_type = np.int32 if max(most_values, *shape) < 2**31 else np.int64
        self._group = group = file.create_group(path)
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        group.attrs["shape"] = shape
        for name, kind in (("indices", index_type), ("data", dtype)):
            group.create_dataset(name, (0,), kind, maxshape=(None,), chunks=(_CHUNK,))
        group.create_dataset("indptr", (shape[0] + 1,), index_type)

    def append(self, rows: SparseRows, first: int) -> None:
        group, before = self._group, len(self._group["data"])
        values = rows.values.astype(group["data"].dtype, copy=False)
        if not np.array_equal(values, rows.values, equal_nan=True):
            self._widen((values := rows.values).dtype)
        for name, block in (("indices", rows.indices), ("data", values)):
            group[name].resize((before + len(block),))
            group[name][before:] = block
        group["indptr"][first : first + len(rows.indptr)] = rows.indptr.astype(np.int64) + before

    def _widen(self, dtype: np.dtype) -> None:
        """Genes that were summed have outgrown the input's type, so rewrite in the stored one."""
        old = self._group.pop("data")
        new = self._group.create_dataset(
            "data", old.shape, dtype, maxshape=(None,), chunks=old.chunks
        )
        for start in range(0, len(old), _CHUNK):
            new[start : start + _CHUNK] = old[start : start + _CHUNK]


def _sparse_writer(file: h5py.File, field: Field, catalog: Catalog, cells: int) -> BlockWriter:
    """Create `X` or a layer."""
    by_part = [part.dtypes for part in catalog.manifest.parts]
    stored = np.result_type(*(dtypes[field.name] for dtypes in by_part if field.name in dtypes))
    path = "X" if field.name == MATRIX else f"layers/{field.name}"
    matrix = _GrowingMatrix(file, path, (cells, catalog.width), field.dtype, catalog)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        matrix.append(samples.sparse(field, picks, catalog.width, stored), first)

    return write


def _pairs_writer(file: h5py.File, field: Field, catalog: Catalog, cells: int) -> BlockWriter:
    """Create a wide modality as a sparse obsm entry, with its columns' names in `uns`."""
    names = np.array(field.columns, object)
    anndata.io.write_elem(file, f"uns/{field.name}_columns", names)
    matrix = _GrowingMatrix(file, f"obsm/{field.name}", (cells, len(names)), field.dtype, catalog)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        none = np.empty((0, 2), field.dtype)
        pairs = [none if cell is None else cell for cell in samples.listed(field, picks)]
        columns, values = np.concatenate(pairs).T
        indptr = np.cumsum([0, *map(len, pairs)])
        matrix.append(SparseRows(indptr, columns.astype(np.int32), values, len(names)), first)

    return write


def _graph_writer(
    file: h5py.File, origin: ShardsOrigin, key: str, new_rows: np.ndarray, cells: int
) -> BlockWriter:
    """Create an obsp entry. `new_rows` has each cell's row in the file, or -1."""
    fields = origin.graph_fields(key)
    matrix = _GrowingMatrix(file, f"obsp/{key}", (cells, cells), fields[1].dtype, origin.catalog)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        indptr, indices, weights, _ = neighbours_of(samples, picks, fields)
        kept = np.flatnonzero(new_rows[indices] >= 0)
        rows = SparseRows(kept.searchsorted(indptr), new_rows[indices[kept]], weights[kept], cells)
        matrix.append(rows, first)

    return write


def _array_writer(file: h5py.File, field: Field, cells: int) -> BlockWriter:
    """Create an obsm entry as an array."""
    array = file.create_dataset(f"obsm/{field.name}", (cells, *field.shape), field.dtype)
    array.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        zeros = np.zeros(array.shape[1:], field.dtype)
        arrays = [zeros if cell is None else cell for cell in samples.listed(field, picks)]
        array[first : first + len(picks)] = np.stack(arrays)

    return write


def _presence_writer(file: h5py.File, field: Field, cells: int) -> BlockWriter:
    """Create the obsm entry that says which cells have a field."""
    array = file.create_dataset(f"obsm/has_{field.name}", (cells, 1), bool)
    array.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        array[first : first + len(picks), 0] = samples.arrays(field, picks).starts >= 0

    return write


def _table_writer(file: h5py.File, field: Field, cells: int) -> BlockWriter:
    """Create an obsm entry with named columns, as a DataFrame that is indexed like obs."""
    names = hdf5_names(field.columns or (), f"obsm entry {field.name!r}")
    # Only a group that tracks order has room for the names of over 4,000 columns.
    group, obs = file.create_group(f"obsm/{field.name}", track_order=True), file["obs"]
    obs_index = obs.attrs["_index"]
    # anndata wants the index to have the name of obs's, unless a column has that name.
    index = "_index" if obs_index in {name.split("/")[0] for name in names} else obs_index
    group[index] = obs[obs_index]
    group.attrs.update(_DATAFRAME | {"_index": index, "column-order": names})
    columns = [group.create_dataset(name, (cells,), field.dtype) for name in names]
    for column in columns:
        column.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        block = np.empty((len(picks), len(columns)), field.dtype)
        fill_matrix(block, samples.arrays(field, picks))
        for column, values in zip(columns, block.T, strict=True):
            column[first : first + len(picks)] = values

    return write
