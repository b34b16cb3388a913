"""`ShardSet`: a shard set as users see it.

The functions after it are for the other layers, which need more of a shard set than its public
methods. Whatever needs pandas is imported on first use, since most loaders start without it.
"""

import contextlib
import hashlib
import operator
import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, listing, suggest, warn
from shardify._core.home import expand_home
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._core.units import by_number, counted
from shardify._schema.classes import UNKNOWN, ClassName, display
from shardify._schema.fields import Field
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.local import LocalStorage, has_index_files
from shardify._store.manifest import ORDER
from shardify._store.reader import read_block
from shardify._store.storage import MANIFEST, Storage
from shardify._store.tar_order import widest_first
from shardify._tables.where import check_mask, row_numbers

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema
    from shardify._store.obs.table import StoredObs

_find_take = cache(partial(pkgutil.resolve_name, "shardify._take:take"))
"""This layer's one call upwards. It is looked up when first called, since it needs torch."""

_NOT_PICKLED = ("obs", "labels", "_stored_obs", "_stored_var", "_chosen_statistics")


@public
class ShardSet:
    """A shard set as it was when `open_shards` opened it. Only `take` keeps files open.

    `shards[row]` reads one sample, so a shard set serves as a map-style torch `Dataset`.
    """

    _chosen_statistics: "tuple[bytes, pd.DataFrame] | None" = None
    """The digest of the last mask whose gene statistics were computed, and those statistics."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __len__(self) -> int:
        return len(self._catalog)

    def __repr__(self) -> str:
        manifest = self._catalog.manifest
        sizes = {split: int(self._catalog.runs_of(split).counts.sum()) for split in self.splits}
        size = counted(len(self), "cell" if manifest.values else "sample")
        genes = f" x {counted(self._catalog.width, 'gene')}" if manifest.values else ""
        label = f" of {' | '.join(manifest.label)}" if manifest.label else ""
        return (
            f"<ShardSet {self.path}: {size}{genes}, {counted(len(self.classes), 'class')}{label}; "
            + ", ".join(f"{split} {count:,}" for split, count in sizes.items())
            + f"; {', '.join(dict.fromkeys(part.encoding for part in manifest.parts))}>"
        )

    @property
    def path(self) -> str:
        """The shard set's folder or URL."""
        return self._catalog.storage.url()

    @property
    def classes(self) -> list[ClassName]:
        """The names of the classes, by code. They are sorted, and an append adds its own last."""
        return list(self._catalog.manifest.classes)

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that hold at least one sample."""
        return self._catalog.splits()

    @property
    def fields(self) -> tuple[Field, ...]:
        return self._catalog.manifest.fields

    def counts(self, split: str = "train") -> dict[ClassName, int]:
        """Count each class's samples in a split, or in `"all"`. Unlabelled ones are left out."""
        runs = self._catalog.runs_of(split)
        totals = np.bincount(runs.labels + 1, runs.counts, len(self.classes) + 1)[1:]
        return dict(zip(self.classes, totals.astype(np.int64).tolist(), strict=True))

    def urls(self, split: str = "train", cls: ClassName | int | None = None) -> list[str]:
        """List a split's tars for stock webdataset. `cls` chooses one class, by name or code."""
        catalog = self._catalog
        if not is_as_stored(self):
            raise InputError(
                f"The tars of {self.path} keep their own columns and codes, which only wds_loader "
                "translates. Convert them into one shard set, and take its urls()."
            )
        runs = catalog.runs_of(split)
        code = None if cls is None else self._code(cls)
        chosen = slice(None) if code is None else runs.labels == code
        firsts = catalog.shards_at(runs.starts[chosen]).tolist()
        lasts = catalog.shards_at((runs.starts + runs.counts - 1)[chosen]).tolist()
        numbers = {
            n for first, last in zip(firsts, lasts, strict=True) for n in range(first, last + 1)
        }
        shards = widest_first(catalog.manifest, sorted(numbers))
        for shard in shards:
            if code is not None and shard.label != code:
                raise InputError(
                    f"Class {cls!r} shares {shard.url} with other small classes. Take "
                    f"urls({split!r}) and select on each sample's `cls`, or use wds_loader."
                )
        return [catalog.storage.url(shard.url) for shard in shards]

    @cached_property
    def obs(self) -> "pd.DataFrame":
        """A row for each sample, in the inputs' order. `batch["index"]` points into it.

        Edits change only this table in memory. Loaders read the stored one, and raise or warn if
        they would ignore an edit.
        """
        return self.read_obs()

    def read_obs(
        self, columns: str | Sequence[str] | None = None, rows: Any = None
    ) -> "pd.DataFrame":
        """Read part of the stored `obs` as a new table, without reading the rest.

        Args:
            columns: A name or several, or None for all.
            rows: Row numbers such as `batch["index"]`, a slice, a boolean for each row, or an
                expression as for `where=`. None stands for all rows.
        """
        from shardify._tables.frames import with_default_text

        obs = self._stored_obs
        if isinstance(rows, str):
            rows = obs.mask(rows, self.schema.encoders)
        names = [columns] if isinstance(columns, str) else None if columns is None else [*columns]
        numbers = None if rows is None else row_numbers(rows, len(self))
        return with_default_text(obs.read(names, numbers, index=True))

    @cached_property
    def _stored_obs(self) -> "StoredObs":
        from shardify._store.obs.table import StoredObs

        return StoredObs(self._catalog)

    @cached_property
    def labels(self) -> np.ndarray:
        """The class code of each row, as int64. -1 means that it has no class."""
        return self._stored_obs.read(["_label"])["_label"].to_numpy(np.int64)

    @property
    def var(self) -> "pd.DataFrame":
        """A row for each gene, indexed by id."""
        if self.schema.var is None:
            raise InputError(f"{self.path} does not hold cells, so it has no genes.")
        return self.schema.var

    @cached_property
    def schema(self) -> "Schema":
        """Genes, encoders, hierarchies and statistics, which can be saved beside a checkpoint."""
        from shardify._store.edits import var_snapshot
        from shardify._store.tables import read_schema

        schema = read_schema(self._catalog)
        if schema.var is not None:
            self._stored_var = var_snapshot(schema.var)
        return schema

    @cached_property
    def _stored_var(self) -> "pd.DataFrame":
        """A snapshot of `var` before any edit. It is not pickled, so a copy reads it again."""
        from shardify._store.edits import var_snapshot

        return var_snapshot(ShardSet(self._catalog).var)

    def gene_statistics(self, batch: str | None = None, *, where: Any = None) -> "pd.DataFrame":
        """Statistics of each gene over the training split, as a new table.

        They are computed from the shards, and kept in `schema`, unless `shardify stats` has stored
        them.

        Args:
            batch: Variable genes are also ranked within each value of this obs column.
            where: Use just these cells, whatever their split: an expression over obs, or a boolean
                for each of its rows. Their statistics never replace those in `schema`.
        """
        from shardify._store import gene_passes

        if not isinstance(batch, str | None):
            raise InputError(
                f"batch is the name of one obs column, not a {type(batch).__name__}. A mask goes "
                "in where=."
            )
        check_gene_tables(self)
        if batch is not None and "obs" in vars(self):
            obs_of(self, [batch])  # This raises if the user has edited the column.
        if where is None:
            self.schema = gene_passes.with_statistics(self._catalog, self.schema, batch)
            assert self.schema.statistics is not None
            return self.schema.statistics.copy()
        warn_if_mask_is_reordered(self, where)
        mask = mask_of(self, where)
        digest, last = hashlib.sha256(np.packbits(mask).data).digest(), self._chosen_statistics
        # Keep the last result, because the loaders of one fold all ask for the same cells.
        if last is None or last[0] != digest or not gene_passes.statistics_suffice(last[1], batch):
            last = digest, gene_passes.compute_statistics(self._catalog, self.schema, batch, mask)
            self._chosen_statistics = last
        return last[1].copy()

    def take(
        self,
        rows: Any,
        *,
        collate: Any = "dense",
        genes: Any = None,
        obs: Any = None,
        fields: Any = None,
        decode: Any = None,
        output: str = "torch",
    ) -> dict[str, Any]:
        """Return one batch of these rows of `obs`, in this order. Rows may repeat.

        The options are those of `wds_loader`. The first call with them prepares what later calls
        reuse, including open files, which are closed when the shard set is dropped.

        >>> batch = shards.take([7, 0, 7], genes=["CD4", "CD8A"])  # doctest: +SKIP
        """
        options = {"genes": genes, "obs": obs, "fields": fields, "decode": decode, "output": output}
        return _find_take()(self, rows, collate=collate, **options)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Read each row as a dict of its fields, `label` and `index`. Sparse rows come dense."""
        numbers, size = [_row_number(row) for row in rows], len(self)
        if not numbers:
            return []
        for row in min(numbers), max(numbers):
            if not -size <= row < size:
                raise IndexError(f"{self.path} has rows 0 to {size - 1:,}, and no row {row:,}.")
        wanted = np.array(numbers, np.int64) % size
        catalog = self._catalog
        with catalog.storage.fresh() as storage:
            positions = catalog.positions_in_order(storage, "all", wanted)
            samples, picks, found = read_block(catalog, storage, positions)
        if (found != wanted).any():
            part = catalog.parts_at(wanted[found != wanted])[0]
            path = catalog.manifest.parts[part].files[ORDER].url
            raise storage.damaged(path, "disagrees with the index")
        columns = {field.name: self._values(samples, field, picks) for field in self.fields}
        columns["label"] = catalog.labels_at(positions).tolist()
        columns["index"] = found.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _values(self, samples: SampleBuffer, field: Field, picks: np.ndarray) -> list[Any]:
        if field.kind != "sparse":
            return samples.listed(field, picks)
        indptr, indices, values, width = samples.sparse(field, picks, self._catalog.width)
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
            "many rows, use shards.take(rows)."
        ) from None


Shards = str | os.PathLike[str] | ShardSet


def open_shard_set(path: Shards, *, storage_options: Mapping[str, Any] | None = None) -> ShardSet:
    """Open one shard set, reading only its manifest. The public `open_shards` also mixes."""
    if storage_options and (isinstance(path, ShardSet) or not is_url(path)):
        warn("storage_options has no effect: it applies to a URL, not a folder or open shards.")
    if isinstance(path, ShardSet):
        return path
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Shards are a path, a URL or an open shard set, not {type(path).__name__}."
        )
    return ShardSet(Catalog.open(open_storage(path, storage_options)))


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", place))


def open_storage(place: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Storage:
    """Choose the storage for a folder or a URL."""
    if is_url(place):
        from shardify._store.remote.storage import RemoteStorage

        return RemoteStorage(str(place), options or {})
    return LocalStorage(expand_home(place).absolute())


def is_shard_set(path: str) -> bool:
    """Whether a path is meant as a shard set, even a damaged one, rather than as an input."""
    folder = Path(path)
    if is_url(path) or has_index_files(folder):
        return True
    # A folder of inputs may well have a manifest.json of its own.
    with contextlib.suppress(OSError):
        if (folder / MANIFEST).is_file():
            with (folder / MANIFEST).open("rb") as stream:
                return b'"shardify"' in stream.read(256)
    return False


def catalog_of(shards: ShardSet) -> Catalog:
    return shards._catalog


def is_as_stored(shards: ShardSet) -> bool:
    """Whether opening `shards.path` gives the same again. It does not for a mix or with `like=`."""
    return shards._catalog.like is None and len(shards._catalog.sets()) == 1


def obs_of(shards: ShardSet, columns: Sequence[str] = ()) -> "StoredObs":
    """Return the stored obs. Raise if the user has edited these columns in `shards.obs`."""
    from shardify._store.edits import OBS_REMEDY, edited_columns, were_edited

    obs, shown = shards._stored_obs, vars(shards).get("obs")
    if shown is None:
        return obs
    if added := [name for name in columns if name in shown and name not in obs.columns]:
        raise InputError(
            f"{listing(added)} {by_number(len(added), 'was', 'were')} added to shards.obs only in "
            f"memory, and not to {shards.path}. {OBS_REMEDY}"
        )
    if edited := [name for name in columns if edited_columns(shown, obs.read([name]))]:
        raise InputError(
            f"{were_edited(edited, 'obs')} in memory, and {shards.path} still stores the old "
            f"values, which would be used. {OBS_REMEDY}"
        )
    return obs


def stored_obs(shards: ShardSet, columns: Sequence[str]) -> "pd.DataFrame":
    """Read whole obs columns as stored, with the check of `obs_of`."""
    return obs_of(shards, columns).read(columns)[list(columns)]


def mask_of(shards: ShardSet, where: Any) -> np.ndarray:
    """Return a boolean for each row, from an expression over obs or from a user's mask."""
    if not isinstance(where, str):
        mask = np.asarray(where)
        check_mask(mask, len(shards))
        return mask
    from shardify._tables.expressions import Expression

    return obs_of(shards, Expression(where).columns).mask(where, shards.schema.encoders)


def warn_if_mask_is_reordered(
    samples: "ShardSet | pd.DataFrame", where: Any, argument: str = "where"
) -> None:
    """Warn if `where` is a Series whose index lists the samples in another order than obs."""
    if isinstance(where, str | np.ndarray | None):
        return
    import pandas as pd

    from shardify._store.edits import is_reordered

    if not isinstance(where, pd.Series):
        return
    if where.index.dtype.kind in "iu":
        names = pd.RangeIndex(len(samples))
    elif isinstance(samples, pd.DataFrame):
        names = samples.index
    else:
        names = (samples.obs if "obs" in vars(samples) else samples.read_obs([])).index
    if is_reordered(where.index, names):
        warn(
            f"The Series in {argument}= has the samples in another order than obs, and a "
            "mask goes by position, not by its index. Put it in that order first, with reindex()."
        )


def check_gene_tables(shards: ShardSet) -> None:
    """Raise or warn if `var` or the statistics were edited in a way that cannot take effect."""
    schema = vars(shards).get("schema")
    if schema is None or schema.var is None:
        return
    from shardify._store.edits import check_gene_rows, check_var

    check_var(schema.var, shards._stored_var)
    if schema.statistics is not None:
        check_gene_rows("shards.schema.statistics", schema.statistics, shards._stored_var)


def check_edits(shards: ShardSet) -> None:
    """Raise or warn if a new loader would ignore an edit to `obs`, `labels` or `var`."""
    check_gene_tables(shards)
    shown, labels = vars(shards).get("obs"), vars(shards).get("labels")
    if shown is None and labels is None:
        return
    from shardify._store.edits import FIXED_OBS, OBS_REMEDY, ROW_IDENTITY, warn_of_obs_edits

    label, columns = shards._catalog.manifest.label, ["_label"]
    if shown is not None:
        names = dict.fromkeys([*label, *FIXED_OBS, *ROW_IDENTITY])
        columns = [name for name in names if name in shards._stored_obs.columns]
    stored = shards._stored_obs.read(columns)
    if shown is not None:
        warn_of_obs_edits(shown, stored, label)
    if labels is not None and not np.array_equal(labels, stored["_label"]):
        warn(f"shards.labels was edited, which the loader ignores. {OBS_REMEDY}")
