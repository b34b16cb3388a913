"""`shardify export`: writing a shard set of cells back to one h5ad file.

anndata writes the tables. It would need whole matrices in memory, so we write those ourselves, a
block of cells at a time, in its on-disk format.
"""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from tqdm import tqdm

from shardify._core.errors import InputError, listing, note, warn
from shardify._review.export_graphs import graph_fields, graph_writer, without_graphs
from shardify._review.hdf5_output import whole_hdf5
from shardify._schema.columns import SparseRows, fill_matrix
from shardify._schema.fields import MATRIX, Field, is_modality, is_pairs
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.reader import block_samples, read_block
from shardify._store.shard_set import ShardSet, catalog_of
from shardify._tables.values import text

_CHUNK = 1 << 16
_ARRAY = {"encoding-type": "array", "encoding-version": "0.2.0"}
_DATAFRAME = {"encoding-type": "dataframe", "encoding-version": "0.2.0"}

_BlockWriter = Callable[[SampleBuffer, np.ndarray, int], None]
"""Writes one field of a block, given the buffer, each cell's index in it, and the first row."""


def export(shards: ShardSet, path: Path, *, quiet: bool = False) -> None:
    """Write the cells in the inputs' order. The file appears whole or not at all."""
    catalog = catalog_of(shards)
    only_obsm = "only_obsm" in catalog.manifest.parts[0].provenance.get("findings", {})
    var = pd.DataFrame() if only_obsm else shards.var
    frames = {"var": _writable(var, "var"), "obs": _writable(shards.obs, "obs")}
    for field in without_graphs(catalog):
        if is_modality(field):
            if field.optional:
                note(f"Cells without {field.name!r} are zeros: see obsm['has_{field.name}'].")
            continue
        if field.kind != "sparse" and (field.optional or field.kind != "array"):
            raise InputError(f"Not all cells have {field.name!r} in one shape, which obsm needs.")
        if field.optional:
            warn(f"Some cells lack the layer {field.name!r}. They are written as zeros.")
    elements = {**frames, "layers": {}, "obsm": {}, "uns": {}, **_measured_genes(catalog)}
    with whole_hdf5(path) as (file, check):
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        with (
            anndata.settings.override(allow_write_nullable_strings=True),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Forward slashes")
            for name, content in elements.items():
                check()
                anndata.io.write_elem(file, name, content)
        _write_fields(file, catalog, check, quiet)


def _write_fields(
    file: h5py.File, catalog: Catalog, check: Callable[[], None], quiet: bool
) -> None:
    """Write every field of every cell. `check` raises if an earlier write has failed."""
    writers = [graph_writer(file, key, catalog) for key in graph_fields(catalog)]
    for field in without_graphs(catalog):
        create = _table_writer if field.columns else _array_writer
        create = _sparse_writer if field.kind == "sparse" or is_pairs(field) else create
        writers.append(create(file, field, catalog))
        if field.optional and field.kind != "sparse":
            writers.append(_presence_writer(file, field, catalog))
    step = block_samples(catalog)
    bar = tqdm(desc="Export", total=len(catalog), unit="cell", disable=quiet or None)
    with bar, catalog.storage.fresh() as storage:
        for first in range(0, len(catalog), step):
            check()
            rows = np.arange(first, min(first + step, len(catalog)))
            positions = catalog.positions_in_order(storage, "all", rows)
            samples, picks, _ = read_block(catalog, storage, positions)
            for write in writers:
                write(samples, picks, first)
            bar.update(len(rows))


def _hdf5_names(names: Iterable[object], what: str) -> list[str]:
    """Return column names that HDF5 can hold, with a warning for each that had to change.

    HDF5 reads a name as a path, so `CD3/CD28` cannot be stored beside `CD3`.
    """
    given = [str(name) for name in names]
    taken, usable = set(given), []
    for name in given:
        parts = name.split("/")
        folders = ("/".join(parts[:end]) for end in range(1, len(parts)))
        if name == "_index" or {"", "."} & set(parts) or not taken.isdisjoint(folders):
            new = name.replace("/", "_")
            while new in taken:
                new += "_"
            warn(f"h5ad cannot hold a column named {name!r} in {what}, so it becomes {new!r}.")
            taken.add(name := new)
        usable.append(name)
    return usable


def _measured_genes(catalog: Catalog) -> dict[str, Any]:
    """Return `varm` and `uns` entries that say which input measured which gene, unless all did."""
    if catalog.panels.all():
        return {}
    sources = [
        source for part in catalog.manifest.parts for source in part.sources if source.samples
    ]
    first_rows = np.cumsum([0, *(source.samples for source in sources)])[:-1]
    note('Genes that an input did not measure are zeros in X. varm["measured"] tells them apart.')
    return {
        "varm": {"measured": catalog.panels[catalog.panels_of(first_rows)].T},
        "uns": {"measured_sources": np.array([source.name for source in sources], object)},
    }


def _writable(frame: pd.DataFrame, what: str) -> pd.DataFrame:
    """Return the table in types that h5ad can hold.

    Text with missing values, mixed types and dates all become categories of text.
    """
    frame, changed = frame.copy(deep=False), []
    for name, column in frame.items():
        categorical = isinstance(column.dtype, pd.CategoricalDtype)
        values = column.cat.categories if categorical else column
        if not categorical and column.dtype.kind == "f" and not isinstance(column.dtype, np.dtype):
            frame[name] = column.to_numpy(np.float64, na_value=np.nan)
        if values.dtype.kind in "biuf" or isinstance(values.dtype, pd.StringDtype):
            continue
        if pd.api.types.infer_dtype(values, skipna=True) not in ("string", "empty"):
            changed.append(name)
            frame[name] = column.astype(object).map(text, na_action="ignore").astype("category")
        elif column.hasnans:
            frame[name] = column.astype("category")
    if changed:
        note(
            f"h5ad cannot hold the types of {what}'s {listing(changed)}, so the values become text."
        )
    clash = frame.index.name in frame.columns
    frame.index = pd.Index(frame.index.map(text), object, name=None if clash else frame.index.name)
    return frame.set_axis(_hdf5_names(frame.columns, what), axis=1)


def _sparse_writer(file: h5py.File, field: Field, catalog: Catalog) -> _BlockWriter:
    """Create `X`, a layer or a wide modality as a CSR matrix that grows with each block."""
    if field.columns:
        stored, group = np.dtype(field.dtype), file.create_group(f"obsm/{field.name}")
        anndata.io.write_elem(file, f"uns/{field.name}_columns", np.array(field.columns, object))
    else:
        by_part = [part.dtypes for part in catalog.manifest.parts]
        stored = np.result_type(*(dtypes[field.name] for dtypes in by_part if field.name in dtypes))
        group = file.create_group("X" if field.name == MATRIX else f"layers/{field.name}")
    shape = len(catalog), len(field.columns) if field.columns else catalog.width
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    for name, dtype in (("indices", np.int32), ("data", np.dtype(field.dtype))):
        group.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(_CHUNK,))
    group.create_dataset("indptr", (len(catalog) + 1,), np.int64)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        if field.columns:
            cells = [
                np.empty((0, 2), stored) if c is None else c for c in samples.listed(field, picks)
            ]
            columns, values = np.concatenate(cells).T
            indptr = np.cumsum([0, *map(len, cells)])
            rows = SparseRows(indptr, columns.astype(np.int32), values, shape[1])
        else:
            rows = samples.sparse(field, picks, catalog.width, stored)
        before = len(group["data"])
        values = rows.values.astype(group["data"].dtype)
        if not np.array_equal(values, rows.values, equal_nan=True):
            # Genes that were summed have outgrown the input's type, so rewrite in the stored one.
            values, written = rows.values, group["data"][:].astype(stored)
            del group["data"]
            group.create_dataset("data", data=written, maxshape=(None,), chunks=(_CHUNK,))
        for name, block in (("indices", rows.indices), ("data", values)):
            group[name].resize((before + len(block),))
            group[name][before:] = block
        group["indptr"][first : first + len(picks) + 1] = rows.indptr.astype(np.int64) + before

    return write


def _array_writer(file: h5py.File, field: Field, catalog: Catalog) -> _BlockWriter:
    """Create an obsm entry as an array."""
    array = file.create_dataset(f"obsm/{field.name}", (len(catalog), *field.shape), field.dtype)
    array.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        array[first : first + len(picks)] = np.stack(samples.listed(field, picks))

    return write


def _presence_writer(file: h5py.File, field: Field, catalog: Catalog) -> _BlockWriter:
    """Create the obsm entry that says which cells have a modality."""
    array = file.create_dataset(f"obsm/has_{field.name}", (len(catalog), 1), bool)
    array.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        array[first : first + len(picks), 0] = samples.arrays(field, picks).starts >= 0

    return write


def _table_writer(file: h5py.File, field: Field, catalog: Catalog) -> _BlockWriter:
    """Create an obsm entry with named columns, as a DataFrame that is indexed like obs."""
    names = _hdf5_names(field.columns or (), f"obsm entry {field.name!r}")
    # Only a group that tracks order has room for the names of over 4,000 columns.
    group, obs = file.create_group(f"obsm/{field.name}", track_order=True), file["obs"]
    obs_index = obs.attrs["_index"]
    # anndata wants the index to have the name of obs's, unless a column has that name.
    index = "_index" if obs_index in {name.split("/")[0] for name in names} else obs_index
    group[index] = obs[obs_index]
    group.attrs.update(_DATAFRAME | {"_index": index, "column-order": names})
    columns = [group.create_dataset(name, (len(catalog),), field.dtype) for name in names]
    for column in columns:
        column.attrs.update(_ARRAY)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        block = np.empty((len(picks), len(columns)), field.dtype)
        fill_matrix(block, samples.arrays(field, picks))
        for column, values in zip(columns, block.T, strict=True):
            column[first : first + len(picks)] = values

    return write
