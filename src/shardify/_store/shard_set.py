"""An open shard set."""

import contextlib
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._schema.classes import UNKNOWN, ClassName, display
from shardify._schema.errors import InputError, suggest
from shardify._schema.fields import Field
from shardify._schema.lazy import cached_property
from shardify._store.catalog import Catalog
from shardify._store.decode import Scanned
from shardify._store.manifest import INDEX, NAME, ORDER
from shardify._store.storage import is_url, open_storage
from shardify._store.sweep import read_block

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema


class ShardSet:
    """A shard set as it was when `open_shards` opened it. It holds no open file.

    `shards[row]` reads one sample, so a shard set serves as a map-style torch `Dataset`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("obs", "labels")}

    def __len__(self) -> int:
        return len(self._catalog)

    def __repr__(self) -> str:
        manifest = self._catalog.manifest
        sizes = {split: int(self._catalog.runs_of(split).counts.sum()) for split in self.splits}
        what = f"cells x {self._catalog.width:,} genes" if manifest.values else "samples"
        by = f" of {' | '.join(manifest.label)}" if manifest.label else ""
        return (
            f"<ShardSet {self.path}: {len(self):,} {what}, {len(self.classes):,} classes{by}; "
            + ", ".join(f"{split} {size:,}" for split, size in sizes.items())
            + f"; {', '.join(dict.fromkeys(part.encoding for part in manifest.parts))}>"
        )

    @property
    def path(self) -> str:
        """Its folder or URL."""
        return self._catalog.storage.url()

    @property
    def classes(self) -> list[ClassName]:
        """A class's code is its position here: sorted, with those of each append after."""
        return list(self._catalog.manifest.classes)

    @property
    def splits(self) -> tuple[str, ...]:
        """Those that hold a sample."""
        return self._catalog.splits()

    @property
    def fields(self) -> tuple[Field, ...]:
        return self._catalog.manifest.fields

    def counts(self, split: str = "train") -> dict[ClassName, int]:
        """The samples of each class in a split, or in `"all"`. Those with no class are left out."""
        runs = self._catalog.runs_of(split)
        totals = np.bincount(runs.labels + 1, runs.counts, len(self.classes) + 1)[1:]
        return dict(zip(self.classes, totals.astype(np.int64).tolist(), strict=True))

    def urls(self, split: str = "train", cls: ClassName | int | None = None) -> list[str]:
        """The tars of a split, or of one class in it, by name or code, for stock webdataset."""
        catalog = self._catalog
        runs = catalog.runs_of(split)
        code = None if cls is None else self._code(cls)
        own = slice(None) if code is None else runs.labels == code
        firsts = catalog.shards_at(runs.starts[own]).tolist()
        lasts = catalog.shards_at((runs.starts + runs.counts - 1)[own]).tolist()
        numbers = {
            n for first, last in zip(firsts, lasts, strict=True) for n in range(first, last + 1)
        }
        shards = [catalog.manifest.shardlist[number] for number in sorted(numbers)]
        for shard in shards:
            if code is not None and shard.label != code:
                raise InputError(
                    f"Class {cls!r} shares {shard.url} with other small classes. Take "
                    f"urls({split!r}) and select on each sample's `cls`, or use wds_loader."
                )
        return [catalog.storage.url(shard.url) for shard in shards]

    @cached_property
    def obs(self) -> "pd.DataFrame":
        """A row for each sample, in the inputs' order. `batch["index"]` points into it."""
        from shardify._schema.frames import with_default_text
        from shardify._store.tables import read_obs

        return with_default_text(read_obs(self._catalog))

    @cached_property
    def labels(self) -> np.ndarray:
        """The int64 class of each row, or -1."""
        from shardify._store.tables import read_obs

        return read_obs(self._catalog, ["_label"])["_label"].to_numpy(np.int64)

    @property
    def var(self) -> "pd.DataFrame":
        """A row for each gene, indexed by id."""
        if self.schema.var is None:
            raise InputError(f"{self.path} does not hold cells, so it has no genes.")
        return self.schema.var

    @cached_property
    def schema(self) -> "Schema":
        """Genes, encoders, hierarchies and statistics, which can be saved beside a checkpoint."""
        from shardify._store.tables import read_schema

        return read_schema(self._catalog)

    def gene_statistics(self, batch: str | None = None) -> "pd.DataFrame":
        """Statistics of each gene over the training split.

        They are computed from the shards, and kept in `schema`, unless `shardify stats` has stored
        them. With `batch`, variable genes are also ranked within each value of that obs column.
        """
        from shardify._store.gene_passes import with_statistics

        self.schema = with_statistics(self._catalog, self.schema, batch)
        return self.schema.statistics

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Each row's `label`, `index` and fields. Sparse rows come dense, as float32."""
        numbers, size = [_row_number(row) for row in rows], len(self)
        if not numbers:
            return []
        for row in min(numbers), max(numbers):
            if not -size <= row < size:
                raise IndexError(f"{self.path} has rows 0 to {size - 1:,}, and no row {row:,}.")
        wanted = np.array(numbers, np.int64) % size
        catalog, storage = self._catalog, self._catalog.storage.fresh()
        try:
            positions = catalog.positions_in_order(storage, "all", wanted)
            scanned, picks, found = read_block(catalog, storage, positions)
        finally:
            storage.close()
        if (found != wanted).any():
            part = catalog.part_edges.searchsorted(wanted[found != wanted][0], "right") - 1
            path = catalog.manifest.parts[part].files[ORDER].url
            raise storage.damaged(path, "disagrees with the index")
        columns = {field.name: self._values(scanned, field, picks) for field in self.fields}
        columns["label"] = catalog.labels_at(positions).tolist()
        columns["index"] = found.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _values(self, scanned: Scanned, field: Field, picks: np.ndarray) -> list[Any]:
        if field.kind != "sparse":
            return scanned.listed(field, picks)
        indptr, indices, values, width = scanned.sparse(field, picks, self._catalog.width)
        dense = np.zeros((len(picks), width), np.float32)
        dense[np.repeat(np.arange(len(picks)), np.diff(indptr)), indices] = values
        return list(dense)

    def _code(self, cls: ClassName | int) -> int:
        classes = self._catalog.manifest.classes
        if isinstance(cls, int | np.integer) and UNKNOWN <= cls < len(classes):
            return int(cls)
        if cls in classes:
            return classes.index(cls)
        raise InputError(f"{self.path} has no class {cls!r}. {suggest(cls, map(display, classes))}")


def _row_number(row: Any) -> int:
    try:
        return operator.index(row)
    except TypeError:
        raise TypeError(
            f"A shard set is indexed by one row's number, not by a {type(row).__name__}. To read "
            "many rows, use wds_loader, or a DataLoader over the shard set."
        ) from None


Shards = str | os.PathLike[str] | ShardSet


def open_shards(path: Shards, *, storage_options: Mapping[str, Any] | None = None) -> ShardSet:
    """Open the shard set in a folder or at a URL. Only its manifest is read.

    Args:
        storage_options: For the URL's fsspec file system.
    """
    if isinstance(path, ShardSet):
        return path
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Shards are a path, a URL or an open shard set, not {type(path).__name__}."
        )
    return ShardSet(Catalog.open(open_storage(path, storage_options)))


def is_shard_set(path: str) -> bool:
    """Whether a path is meant as a shard set, sound or not, rather than as an input."""
    folder = Path(path)
    if is_url(path) or any(folder.glob(f"meta/*/{INDEX}")):
        return True
    # A folder of inputs may well have a manifest.json of its own.
    with contextlib.suppress(OSError):
        if (folder / NAME).is_file():
            with (folder / NAME).open("rb") as stream:
                return b'"shardify"' in stream.read(256)
    return False


def catalog_of(shards: ShardSet) -> Catalog:
    """What the other layers read a shard set through."""
    return shards._catalog
