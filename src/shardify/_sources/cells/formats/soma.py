"""TileDB-SOMA experiments, on disk or at a URI, and queries on them.

A shard set records one panel for each source. So where a presence matrix says which genes each
dataset measured, as in the CELLxGENE Census, each dataset becomes a source of its own.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd

from shardify._core.blocks import row_blocks
from shardify._core.errors import listing, note, require, suggest, warn
from shardify._core.lazy import cached_property
from shardify._core.urls import UrlPath, as_path
from shardify._sources.base import Block, Genes, Workspace
from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.containers import LAYER, RAW, Container, FileContainer, X, text_index
from shardify._sources.cells.formats.soma_arrays import (
    DenseRows,
    JoinIds,
    SomaMatrix,
    coordinates,
    read_entries,
)
from shardify._sources.cells.matrices import DenseMatrix, Matrix
from shardify._sources.cells.source import CellFile
from shardify._sources.options import ReadOptions
from shardify._sources.read_errors import Unusable, reading

_ID, _DATASET, _PRESENCE = "soma_joinid", "dataset_id", "feature_dataset_presence_matrix"
_SMALL_BUFFERS = {"soma.init_buffer_bytes": 4 << 20}
"""By default, each read allocates a gigabyte for each column."""

_URI_PREFIXES = ("s3://", "gs://", "gcs://", "azure://", "tiledb://")
"""The stores that TileDB reads. It would take an HTTP address for one of Amazon S3."""

_S3_SETTINGS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "aws_access_key_id": "aws_access_key_id",
    "aws_secret_access_key": "aws_secret_access_key",
    "aws_session_token": "aws_session_token",
    "region_name": "region",
    "anon": "no_sign_request",
    "requester_pays": "requester_pays",
}
"""For each of s3fs's options, TileDB's name for it under `vfs.s3`."""


class Store:
    """Opens SOMA objects when they are first needed, and keeps them for the sources to share.

    `settings` are the arguments of a `SOMATileDBContext`. By default they follow from the path.
    """

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.samples: dict[str, Any] = {}
        self._settings, self._lock = settings, threading.Lock()
        self._opened: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._settings,)

    def open(self, uri: str | Path, *members: str) -> Any:
        """The object at `uri`, or the one that these names lead to inside it."""
        with self._lock:
            # TileDB's threads do not survive a fork.
            if (key := (os.getpid(), str(uri))) not in self._opened:
                soma = require("tiledbsoma", "soma", f"Reading {uri}")
                settings = dict(self._settings or {"tiledb_config": _tiledb_config(as_path(uri))})
                settings["tiledb_config"] = settings["tiledb_config"] | _SMALL_BUFFERS
                self._opened[key] = soma.open(str(uri), context=soma.SOMATileDBContext(**settings))
            found = self._opened[key]
            for name in members:
                found = found[name]
            return found


@dataclass(frozen=True, kw_only=True)
class SomaSource(CellFile):
    """One measurement of the experiment at `path`, for all cells or for those of one dataset.

    Attributes:
        uri: What tiledbsoma opens. It equals `path`, except for a query on a remote experiment,
            whose `path` is only a description for messages.
        named: The SOMA layer for each matrix key that comes from `--counts` or `--layer`.
        span: The first and the last id of its cells, and their number.
        spacing: See `JoinIds`.
        dataset: The `dataset_id` of its cells, if the experiment is divided by that.
        presence_row: The dataset's row of the presence matrix.
    """

    uri: str
    measurement: str = ""
    named: Mapping[str, str] = field(default_factory=dict, hash=False)
    span: Sequence[int] = (0, -1, 0)
    spacing: int = 1
    dataset: str | None = None
    presence_row: int | None = None
    store: Store = field(default_factory=Store, compare=False)

    def container(self, stack: ExitStack) -> Container:
        return SomaExperiment(self)

    def member(self, *names: str) -> Any:
        return self.store.open(self.uri, *names)

    def selection(self) -> JoinIds:
        first, last, count = self.span
        if last - first + 1 == count:
            cells = np.arange(first, last + 1)
        else:
            ids = _ids_and_datasets(self.member("obs"), (slice(first, last),), bool(self.dataset))
            cells = (ids[ids[_DATASET] == self.dataset] if self.dataset else ids)[_ID].to_numpy()
        genes = _ids_and_datasets(self.member("ms", self.measurement, "var"))[_ID].to_numpy()
        return JoinIds(cells, genes, self.spacing, all_genes=True)

    def genes(self) -> Genes | None:
        genes = super().genes()
        return genes and replace(genes, measured=self._measured())

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        measured = self._measured()
        for block in super().read(start, stop, workspace):
            if measured is not None and not measured[block["x"].indices].all():  # type: ignore
                warn(
                    f"{self.name} has values for genes that {_PRESENCE} says it did not measure. "
                    "They are stored, but the genes are marked as not measured."
                )
                measured = None
            yield block

    def files(self) -> Sequence[Path]:
        root = as_path(self.path)
        with reading(self.path):
            folders = {root / "obs", root / "ms" / self.measurement, root / "ms" / "raw"}
            return sorted(
                f for top in folders if top.is_dir() for f in top.rglob("*") if f.is_file()
            )

    def _measured(self) -> np.ndarray | None:
        if self.presence_row is None:
            return None
        with reading(self.path):
            presence = self.member("ms", self.measurement, _PRESENCE)
            blocks = read_entries(presence, np.array([self.presence_row]))
            present = [np.empty(0, np.int64), *(ids[flags != 0] for _, ids, flags in blocks)]
            return np.isin(self.selection().genes, np.concatenate(present))


@dataclass(frozen=True, kw_only=True)
class SomaQuery(SomaSource):
    """What an `ExperimentAxisQuery` selects. `gene_joinids` is None if that is every gene."""

    cell_joinids: np.ndarray = field(compare=False)
    gene_joinids: np.ndarray | None = field(compare=False)

    def selection(self) -> JoinIds:
        genes = self.gene_joinids
        if genes is None:
            genes = _ids_and_datasets(self.member("ms", self.measurement, "var"))[_ID].to_numpy()
        return JoinIds(self.cell_joinids, genes, self.spacing, self.gene_joinids is None)


class SomaExperiment(FileContainer):
    """The layer `data` is AnnData's `X`, and the layer or the measurement `raw` is `raw.X`."""

    def __init__(self, source: SomaSource) -> None:
        self._source, own = source, source.measurement
        measurement = source.member("ms", own)
        layers = sorted(source.member("ms", own, "X")) if "X" in measurement else []
        self._obsm = sorted(source.member("ms", own, "obsm")) if "obsm" in measurement else []
        usual = {"data": X, "X": X, "raw": RAW}
        if len(layers) == 1 and layers[0] not in (*usual, "counts"):
            usual = {layers[0]: X}
        self._layers = {usual.get(name, LAYER + name): (own, name) for name in layers}
        self._layers |= {key: (own, name) for key, name in source.named.items() if name in layers}
        # tiledbsoma.io keeps AnnData's raw in a measurement, which a query does not include.
        if own != "raw" and "raw" in source.member("ms") and not isinstance(source, SomaQuery):
            for name in list(source.member("ms", "raw", "X"))[:1]:
                self._layers.setdefault(RAW, ("raw", name))

    def matrices(self) -> list[str]:
        return sorted(self._layers)

    def matrix(self, key: str) -> Matrix:
        measurement, layer = self._layers[key]
        array, chosen = self._source.member("ms", measurement, "X", layer), self._selection_of(key)
        if array.is_sparse:
            return SomaMatrix(key, array, chosen, self._source.store.samples)
        return DenseMatrix(key, SlicedArray(DenseRows(array, chosen.cells, chosen.genes)))

    def obs(self, key: str) -> pd.DataFrame:
        return _table(self._source.member("obs"), self._selection.cells, ["obs_id"])

    def obs_blocks(self, key: str) -> Iterator[pd.DataFrame]:
        obs, cells = self._source.member("obs"), self._selection.cells
        if obs.index_column_names[0] != _ID or not len(cells):  # Each read would scan the table.
            return super().obs_blocks(key)
        return (_table(obs, cells[rows], ["obs_id"]) for rows in row_blocks(len(cells)))

    def var(self, key: str) -> pd.DataFrame:
        var = self._source.member("ms", self._measurement_of(key), "var")
        return _table(var, self._selection_of(key).genes, ["var_id", "feature_id"]).drop(
            columns=_ID
        )

    def obsm_keys(self) -> list[str]:
        return self._obsm

    def obsm_entry(self, key: str) -> Array:
        array = self._source.member("ms", self._source.measurement, "obsm", key)
        return SlicedArray(DenseRows(array, self._selection.cells))

    @cached_property
    def _selection(self) -> JoinIds:
        return self._source.selection()

    def _measurement_of(self, key: str) -> str:
        return self._layers[key][0] if key == RAW else self._source.measurement

    def _selection_of(self, key: str) -> JoinIds:
        if (measurement := self._measurement_of(key)) == self._source.measurement:
            return self._selection
        return replace(self._source, measurement=measurement).selection()


def is_query(value: object) -> bool:
    """Check without importing tiledbsoma: a caller who has such an object has imported it."""
    soma = sys.modules.get("tiledbsoma")
    return soma is not None and isinstance(value, soma.ExperimentAxisQuery)


def open_sources(value: Any, name: str, options: ReadOptions) -> list[Any]:
    """The sources of a query, or of the path of an experiment or of a collection that holds one."""
    with reading(name if is_query(value) else str(value)):
        whole = _query_source(value, name) if is_query(value) else _stored_source(value, name)
        whole = _with_matrices(whole, options)
        has_presence = _PRESENCE in whole.member("ms", whole.measurement)
        presence_rows = _presence_rows(whole) if has_presence else None
        obs = whole.member("obs")
        if isinstance(whole, SomaQuery):
            ids = _ids_and_datasets(obs, coordinates(whole.cell_joinids), bool(presence_rows))
        else:
            ids = _ids_and_datasets(obs, (), bool(presence_rows))
        if ids.empty:
            raise Unusable("has no cells. There is nothing to convert.")
        first, last = obs.non_empty_domain()[0] if obs.index_column_names == (_ID,) else (0, 0)
        whole = replace(whole, spacing=max(1, int(last - first + 1) // obs.count))
        if not presence_rows:
            return [_with_cells(whole, ids[_ID])]
        if unknown := [str(key) for key in ids[_DATASET].unique() if key not in presence_rows]:
            raise Unusable(
                f"has cells whose {_DATASET} is not in census_info/datasets: {listing(unknown)}. "
                "Add them to that table, so that their measured genes can be found."
            )
    return [
        _with_cells(
            whole, cells, title=f"{name}/{key}", dataset=key, presence_row=presence_rows[key]
        )
        for key, cells in ids.groupby(_DATASET, sort=False, observed=True)[_ID]
    ]


def _stored_source(path: Path, name: str) -> SomaSource:
    if isinstance(path, UrlPath) and not str(path).startswith(_URI_PREFIXES):
        raise Unusable(
            f"is SOMA, which TileDB reads only from a disk or from {', '.join(_URI_PREFIXES)}. "
            "Give such an address, or download the folder."
        )
    store = Store()
    found = list(_experiments(store, path))
    if not found:
        raise Unusable("is no SOMA experiment, and holds none. Give the folder with obs and ms.")
    if len(found) > 1:
        raise Unusable(
            f"holds several experiments. Give the path of each that you want: "
            f"{', '.join(str(path.joinpath(*names)) for names in found)}."
        )
    uri = str(path.joinpath(*found[0]))
    return SomaSource(title=name, path=uri, uri=uri, format="soma", store=store)


def _experiments(store: Store, path: Path, *names: str) -> Iterator[tuple[str, ...]]:
    """The names that lead to each experiment at or under a path."""
    found = store.open(path, *names)
    if found.soma_type == "SOMAExperiment":
        yield names
    elif found.soma_type == "SOMACollection":
        for name in sorted(found):
            yield from _experiments(store, path, *names, name)


def _query_source(query: Any, name: str) -> SomaQuery:
    experiment = query.experiment
    if experiment.closed:
        raise Unusable("is on a closed experiment. Convert it inside the `with` that opens that.")
    config, genes = dict(experiment.context.tiledb_config), np.sort(query.var_joinids().to_numpy())
    uri = experiment.uri.rstrip("/").removeprefix("file://")
    uri = uri if "://" in uri else str(Path(uri).absolute())
    return SomaQuery(
        title=name,
        path=f"The query on {uri}" if "://" in uri else uri,
        uri=uri,
        format="soma",
        measurement=query.measurement_name,
        store=Store({"tiledb_config": config, "timestamp": experiment.tiledb_timestamp_ms}),
        cell_joinids=np.sort(query.obs_joinids().to_numpy()),
        gene_joinids=None
        if len(genes) == experiment.ms[query.measurement_name].var.count
        else genes,
    )


def _with_matrices(source: SomaSource, options: ReadOptions) -> SomaSource:
    """Choose the measurement. `--counts` is `LAYER`, `MEASUREMENT` or `MEASUREMENT/LAYER`."""
    names = [source.measurement] if source.measurement else sorted(source.member("ms"))
    names = [name for name in names if name != "raw"] or names
    asked = options.counts or ""
    measurement, _, layer = asked.partition("/")
    if measurement not in names:
        if layer and asked not in ("raw/X", LAYER + layer):
            raise Unusable(f"has no measurement {measurement!r}. {suggest(measurement, names)}")
        usual = [name for name in names if name.lower() == "rna" or len(names) == 1]
        if not usual:
            raise Unusable(
                f"has no measurement named RNA. Choose one with --counts MEASUREMENT or --counts "
                f"MEASUREMENT/LAYER: {listing(names)}."
            )
        measurement, layer = usual[0], asked
        if others := [name for name in names if name != measurement]:
            note(f"Taking {measurement} of {source.name}. --counts can name {listing(others)}.")
    elif not layer:
        layers = sorted(source.member("ms", measurement, "X"))
        layer = next((n for n in ("counts", "raw", "data", *layers) if n in layers), "")
    named = {LAYER + name: name for name in options.layer}
    if asked and asked != "raw":
        named[LAYER + layer if asked == layer else asked] = layer
    return replace(source, measurement=measurement, named=named)


def _presence_rows(source: SomaSource) -> dict[str, int] | None:
    """Each dataset's row of the presence matrix, from the Census that holds the experiment."""
    soma = sys.modules["tiledbsoma"]
    if _DATASET in source.member("obs").schema.names:
        for folder in (source.uri.rsplit("/", levels)[0] for levels in (2, 1, 0)):
            if folder.endswith("/"):  # It is above a bucket.
                continue
            try:
                table = source.store.open(f"{folder}/census_info/datasets")
            except soma.DoesNotExistError:
                continue
            ids = _ids_and_datasets(table, (), with_datasets=True)
            return dict(zip(ids[_DATASET], ids[_ID].tolist(), strict=True))
    warn(
        f"The {_PRESENCE} of {source.name} is not used, so every gene counts as measured. It needs "
        f"the obs column {_DATASET}, and census_info/datasets beside the folder census_data."
    )
    return None


def _with_cells(source: SomaSource, ids: pd.Series, **changes: Any) -> SomaSource:
    if isinstance(source, SomaQuery):
        changes["cell_joinids"] = ids.to_numpy()
    return replace(source, span=(int(ids.iloc[0]), int(ids.iloc[-1]), len(ids)), **changes)


def _read(table: Any, coords: tuple[Any, ...], columns: list[str] | None = None) -> pd.DataFrame:
    """The rows of a SOMA DataFrame that have these ids, sorted by id."""
    by_id = table.index_column_names[0] == _ID
    frame = table.read(coords if by_id else (), column_names=columns).concat().to_pandas()
    if coords and not by_id:
        ids = frame[_ID]
        is_range = isinstance(coords[0], slice)
        frame = frame[
            ids.between(coords[0].start, coords[0].stop) if is_range else ids.isin(*coords)
        ]
    return frame if frame[_ID].is_monotonic_increasing else frame.sort_values(_ID)


def _ids_and_datasets(
    table: Any, coords: tuple[Any, ...] = (), with_datasets: bool = False
) -> pd.DataFrame:
    return _read(table, coords, [_ID, _DATASET] if with_datasets else [_ID])


def _table(table: Any, ids: np.ndarray, usual_names: list[str]) -> pd.DataFrame:
    """The rows of obs or var with these ids, indexed by their names, or else by the ids."""
    frame = _read(table, coordinates(ids))
    original = json.loads(table.metadata.get("soma_dataframe_original_index_name", "null"))
    # tiledbsoma.io records the column that was AnnData's index, unless that had no name.
    names = [original, *usual_names]
    name = next((name for name in names if name in frame), None)
    frame.index = text_index(frame.pop(name) if name else frame[_ID], name)
    return frame


def _tiledb_config(path: Path) -> dict[str, Any]:
    """TileDB's settings for the storage options of a URL."""
    if not isinstance(path, UrlPath) or not str(path).startswith("s3://"):
        return {}
    options = path.storage_options
    options = {**options.get("client_kwargs", {}), **options}
    config = {
        f"vfs.s3.{name}": str(value).lower() if isinstance(value, bool) else value
        for option, name in _S3_SETTINGS.items()
        if (value := options.get(option)) is not None
    }
    endpoint = options.get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL_S3")
    if endpoint := endpoint or os.environ.get("AWS_ENDPOINT_URL"):
        config["vfs.s3.scheme"], config["vfs.s3.endpoint_override"] = urlsplit(endpoint)[:2]
        config["vfs.s3.use_virtual_addressing"] = "false"
    return config
