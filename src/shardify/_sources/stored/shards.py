"""A shard set as an input, from a folder or a URL. Every byte that is used passes its checksum.

The tars hold the samples class by class, and shuffled. So the encode pass does not ask for a range
of rows, but for a range of positions, and reads each tar from its start to its end.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._core.urls import UrlPath, as_path
from shardify._schema.columns import SparseRows
from shardify._schema.fields import Field
from shardify._schema.schema import Schema
from shardify._sources import folders
from shardify._sources.base import Block, Column, Workspace
from shardify._sources.stored.base import GraphBlock, Origin, StoredInput
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.obs.table import StoredObs
from shardify._store.reader import SampleRead, read_block
from shardify._store.shard_set import (
    ShardSet,
    catalog_of,
    is_shard_set,
    is_url,
    obs_of,
    open_shard_set,
)
from shardify._store.storage import MANIFEST
from shardify._store.tables import read_schema

_MAX_READ_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20
"""About this many bytes are decoded at once, so that they are still cached when they are used."""

_INDEX_ENTRIES = 1 << 16

RowFilter = Callable[[np.ndarray], np.ndarray]
"""Returns a bool for each of some rows: whether it is wanted."""

_open_origins: "WeakValueDictionary[tuple[str, str], ShardsOrigin]" = WeakValueDictionary()
"""By place and checksum, so that the sources of one shard set share its manifest and schema."""


def recognises(path: Path) -> bool:
    """Whether a path is meant as a shard set, even a damaged one."""
    if isinstance(path, UrlPath):
        has_manifest = not path.is_file() and (path / MANIFEST).is_file()
        return has_manifest and folders.is_output(path, {MANIFEST})
    return path.is_dir() and is_shard_set(str(path))


def is_chained(place: object) -> bool:
    """Whether this is a URL such as `zip://out::s3://bucket/a.zip`, which `as_path` refuses."""
    return is_url(place) and bool(re.search(r"::[A-Za-z]", str(place)))


def open_at(place: str | Path) -> ShardSet:
    """Open a shard set. A URL gets back its password and query, and the storage options."""
    if is_chained(place):
        return open_shard_set(place)
    if isinstance(path := as_path(place), UrlPath):
        return open_shard_set(path.server.address(path.key), storage_options=path.server.options)
    return open_shard_set(path)


def open_sources(given: Path | ShardSet) -> list["ShardsInput"]:
    shards = given if isinstance(given, ShardSet) else open_at(given)
    if "obs" in vars(shards):
        obs_of(shards, list(shards.obs.columns))  # This raises if the user has edited it.
    return _sources_of(catalog_of(shards))


def _sources_of(catalog: Catalog) -> list["ShardsInput"]:
    if catalog.like is not None:
        raise InputError(
            f"{catalog.storage.url()} was opened with like=. Open it without, and give like= to "
            "convert instead."
        )
    if (members := catalog.sets()) != (catalog,):
        return [source for member in members for source in _sources_of(member)]
    origin = ShardsOrigin(catalog)
    _open_origins[origin.name, origin.checksum] = origin
    sources = [
        ShardsInput(path=origin.name, number=number, checksum=origin.checksum)
        for number in range(len(origin.inputs))
    ]
    for source in sources:
        vars(source)["origin"] = origin
    return sources


class ShardsOrigin(Origin):
    """An open shard set."""

    def __init__(self, catalog: Catalog) -> None:
        parts = catalog.manifest.parts
        self.catalog, self.name = catalog, catalog.storage.url()
        self.checksum = hashlib.sha256(catalog.manifest.to_bytes()).hexdigest()[:16]
        self.inputs = [record for part in parts for record in part.sources if record.samples]
        self.fields = catalog.manifest.fields
        self.provenance = [part.provenance for part in parts]
        self.encoding = parts[-1].encoding
        self.has_training_only = catalog.splits() == ("train",)
        self.sample_bytes = sum(part.sample_bytes * part.samples for part in parts) // len(catalog)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardsOrigin, (self.catalog,)

    @cached_property
    def schema(self) -> Schema:
        return read_schema(self.catalog)

    def panel(self, number: int) -> np.ndarray:
        return self.catalog.panels[self.catalog.panels_of(self.edges[number])]

    def read_obs(self, start: int, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
        blocks = StoredObs(self.catalog).blocks(columns, index=not columns, rows=slice(start, None))
        return (frame for _, frame in blocks)

    def graph_blocks(self, key: str, wanted: np.ndarray, memory: int) -> Iterator[GraphBlock]:
        fields = self.graph_fields(key)
        for rows, samples, picks in self._samples(0, len(wanted), wanted.take, fields, memory):
            has_graph = samples.arrays(fields[0], picks).starts >= 0
            if has_graph.any():
                yield rows[has_graph], neighbours_of(samples, picks[has_graph], fields)

    def read_stored(
        self, start: int, stop: int, wanted: RowFilter, memory: int
    ) -> Iterator[tuple[np.ndarray, Block]]:
        """Yield the samples at positions `start` to `stop`, each block after its rows.

        Only the `wanted` rows are read. The fields of the graphs are left out.
        """
        fields = self.fields_without_graphs()
        for rows, samples, picks in self._samples(start, stop, wanted, fields, memory):
            yield rows, self.decode(samples, picks, fields, int(rows[0]))

    def decode(
        self, samples: SampleBuffer, picks: np.ndarray, fields: Sequence[Field], row: int
    ) -> Block:
        """Decode samples that are all in the part that holds `row`."""
        catalog, block = self.catalog, dict[str, Column]()
        part = catalog.manifest.parts[catalog.part_edges.searchsorted(row, "right") - 1]
        for field in fields:
            if field.kind == "sparse" and field.name in part.dtypes:
                dtype = _exact_type(part.dtypes[field.name])
                block[field.name] = samples.sparse(field, picks, catalog.width, dtype)
            elif field.kind == "bytes":
                blobs = samples.blobs(field, picks)
                block[field.name] = [
                    None if data is None else (field.extensions[extension], data)
                    for extension, data in zip(blobs.extensions, blobs.listed(), strict=True)
                ]
            elif field.kind != "sparse":
                block[field.name] = samples.arrays(field, picks)
        return block

    def _samples(
        self, start: int, stop: int, wanted: RowFilter, fields: Sequence[Field], memory: int
    ) -> Iterator[tuple[np.ndarray, SampleBuffer, np.ndarray]]:
        """Yield the rows, the buffer and the places in it of a few MB of samples at a time."""
        catalog, slots = self.catalog, MemberSlots(fields)
        step = max(min(_BLOCK_BYTES, memory // 8) // catalog.sample_bytes, 1)
        with catalog.storage.fresh() as storage:
            # A read starts its requests when it is made, so a URL is read one step ahead.
            reads: deque[SampleRead] = deque()
            limit = min(_MAX_READ_BYTES, memory // 8)
            to_read = _wanted_positions(catalog, start, stop, wanted, limit)
            while True:
                while len(reads) < 2 and (positions := next(to_read, None)) is not None:
                    reads.append(SampleRead(catalog, storage, positions))
                if not reads:
                    return
                read = reads.popleft()
                samples = read.read(slots)
                for first in range(0, len(read.rows), step):
                    picks = np.arange(first, min(first + step, len(read.rows)))
                    yield read.rows[picks], samples, picks


def neighbours_of(samples: SampleBuffer, picks: np.ndarray, fields: Sequence[Field]) -> SparseRows:
    """Decode the two fields of a graph. A cell that lacks them has no neighbours."""
    neighbours, weights = (samples.arrays(field, picks) for field in fields)
    indices, values = (
        np.concatenate(
            [np.empty(0, one.dtype), *(cell for cell in one.listed() if cell is not None)]
        )
        for one in (neighbours, weights)
    )
    return SparseRows(np.concatenate([[0], neighbours.shapes[:, 0].cumsum()]), indices, values, 0)


def _wanted_positions(
    catalog: Catalog, start: int, stop: int, wanted: RowFilter, limit: int
) -> Iterator[np.ndarray]:
    """Yield the positions of the wanted rows, in groups of one part and about `limit` bytes."""
    with catalog.storage.fresh() as storage:
        for first in range(start, stop, _INDEX_ENTRIES):
            positions = np.arange(first, min(first + _INDEX_ENTRIES, stop))
            part_starts = np.flatnonzero(np.diff(catalog.parts_at(positions))) + 1
            for own in np.split(positions, part_starts):
                index = catalog.index_at(storage, own)
                # The size of the first sample is not known, and counts as 0.
                sizes = np.diff(index["end"], prepend=index["end"][0])
                starts_tar = own == catalog.shard_edges[catalog.shards_at(own)]
                kept = wanted(index["row"])
                ends = np.where(starts_tar, index["end"], sizes)[kept].cumsum()
                groups = np.split(own[kept], np.flatnonzero(np.diff(ends // limit)) + 1)
                yield from (group for group in groups if len(group))


def _exact_type(stored: str) -> type:
    """Return a type that holds a stored type's values, and that the encoder takes as it is."""
    if np.can_cast(stored, np.float32):
        return np.float32
    return np.float64 if stored == "float64" else np.int64


@dataclass(frozen=True, kw_only=True)
class ShardsInput(StoredInput):
    """One input of a shard set. `checksum` is that of the manifest, and so of every file."""

    checksum: str

    @cached_property
    def origin(self) -> ShardsOrigin:
        origin = _open_origins.get((self.path, self.checksum))
        origin = origin or ShardsOrigin(catalog_of(open_at(self.path)))
        if origin.checksum != self.checksum:
            raise InputError(
                f"{self.path} has changed since the job was planned. Start the conversion again."
            )
        return _open_origins.setdefault((self.path, self.checksum), origin)

    def files(self) -> Sequence[Path]:
        manifest = self.origin.catalog.storage.local_path(MANIFEST)
        return [manifest] if manifest else []

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        """Read by row, which scatters the reads. A conversion uses `read_stored` instead."""
        catalog, first = self.origin.catalog, self.rows.start
        step = max(min(_BLOCK_BYTES, workspace.memory // 8) // catalog.sample_bytes, 1)
        with catalog.storage.fresh() as storage:
            for row in range(first + start, first + stop, step):
                rows = np.arange(row, min(row + step, first + stop))
                positions = catalog.positions_in_order(storage, "all", rows)
                samples, picks, _ = read_block(catalog, storage, positions)
                yield self.origin.decode(samples, picks, catalog.manifest.fields, row)


SOURCES = (ShardsInput,)
