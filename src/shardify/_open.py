"""`open_shards`, which opens one shard set, a mix of several, or either in a model's schema.

It sits above `_store` because genes are matched by the converter's rules. The modules for that need
pandas, so they are imported only for a mix.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardify._core.errors import InputError, warn
from shardify._core.home import expand_home
from shardify._core.location import RemoteError
from shardify._core.public import public
from shardify._sampling.policies import is_number
from shardify._store.catalog import Catalog
from shardify._store.mix.catalog import MixedCatalog
from shardify._store.mix.fields import check_member_names
from shardify._store.shard_set import (
    Shards,
    ShardSet,
    catalog_of,
    check_edits,
    check_gene_tables,
    is_shard_set,
    is_url,
    open_shard_set,
)
from shardify._store.storage import MANIFEST

if TYPE_CHECKING:
    import pandas as pd

    from shardify._schema.schema import Schema

AnyShards = Shards | Sequence[Shards] | Mapping[Shards, float]


@public
def open_shards(
    path: AnyShards,
    *,
    like: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> ShardSet:
    """Open the shard set in a folder or at a URL, or several as one. No sample is read.

    Args:
        path: A folder, a URL or an open shard set. Or a list of those, which gives the samples of
            them all. Or a mapping that also gives each its share of every batch.
        like: A shard set, a schema or a saved schema, whose genes and codes the samples get.
        storage_options: For the fsspec file system of each URL.
        cache_dir: A local folder that keeps what the URLs give, for other ranks and later runs.
        cache_size: The most that it may hold, such as `"200GB"`. By default, half the free space.
    """
    return open_with_fields(path, like, None, storage_options, cache_dir, cache_size)


def open_with_fields(
    given: AnyShards,
    like: Any,
    fields: Sequence[str] | None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> ShardSet:
    """Open shards for a loader of these `fields`. The sets of a mix may differ in their others."""
    is_list = isinstance(given, list | tuple | Mapping)
    if isinstance(given, set | frozenset):
        raise InputError("The shards are a set, whose order differs from run to run. Pass a list.")
    places: list[Any] = list(given) if isinstance(given, list | tuple | Mapping) else [given]
    if not places:
        raise InputError("The list of shard sets is empty. Give at least one.")
    shares = _checked_shares(given) if isinstance(given, Mapping) else None
    # The options are for the URLs. If there is none, `open_shard_set` says that they are unused.
    has_url = any(map(is_url, [*places, like]))
    members = [
        open_shard_set(
            place, storage_options=storage_options if is_url(place) or not has_url else None
        )
        for place in places
    ]
    if cache_dir is not None or cache_size is not None:
        members = _cached(members, cache_dir, cache_size)
    if like is None and not is_list:
        return members[0]
    model = None if like is None else open_model(like, storage_options)
    catalog = _mix(members, model, fields, shares, is_list)
    return ShardSet(catalog) if model is None else AlignedShardSet(catalog, model)


def _cached(members: Sequence[ShardSet], cache_dir: Any, cache_size: Any) -> list[ShardSet]:
    """Return the shard sets, with copies of the remote ones that read through the cache."""
    from shardify._store.cache.storage import cache_folder, with_cache

    folder, result = cache_folder(cache_dir, cache_size), []
    for shards in members:
        catalog = catalog_of(shards)
        if any(own.storage.local_path(MANIFEST) is None for own in catalog.sets()):
            if isinstance(catalog, MixedCatalog):
                raise InputError(
                    f"{shards.path} was opened as a mix or with like=. Give cache_dir= to that "
                    "call of open_shards."
                )
            original, shards = shards, ShardSet(catalog)
            vars(shards).update(vars(original), _catalog=with_cache(catalog, folder))
        result.append(shards)
    if result == list(members):
        warn("cache_dir has no effect: it applies to a URL, not to a folder.")
    return result


def are_inputs(given: Any, like: Any, storage_options: Mapping[str, Any] | None) -> bool:
    """Whether a loader's first argument is meant as inputs to stream, rather than as shards."""
    if like is None or isinstance(given, Mapping | set | frozenset):
        return hasattr(given, "obs_names")
    items = given if isinstance(given, list | tuple) else [given]
    if not items or any(_is_shards(item, storage_options) for item in items):
        return False
    _check_exists(items[0], storage_options)
    return True


def _check_exists(item: Any, storage_options: Mapping[str, Any] | None) -> None:
    """Report a wrong path now, or the error would be that `split=` applies only to shards."""
    from shardify._core.urls import remote_access
    from shardify._sources.paths import expand

    # Patterns and `@lists` are left alone, since expanding them twice can be slow.
    if isinstance(item, str | os.PathLike) and not re.search(r"^@|[*[{]", os.fsdecode(item)):
        with remote_access(storage_options):
            expand(os.fsdecode(item))


def _is_shards(item: Any, storage_options: Mapping[str, Any] | None) -> bool:
    if is_url(item):
        try:
            open_shard_set(item, storage_options=storage_options)
        except (InputError, RemoteError):
            return False  # If it is no input either, reading it as one will say why.
        return True
    if isinstance(item, str | os.PathLike):
        return is_shard_set(str(expand_home(item)))
    return isinstance(item, ShardSet)


def _checked_shares(given: Mapping[Any, float]) -> tuple[float, ...]:
    for place, share in given.items():
        if not is_number(share) or share < 0:
            raise InputError(
                f"The share of {place} is {share!r}. A share is a finite number, 0 or more."
            )
    if not any(given.values()):
        raise InputError("Give some shard set a share above 0.")
    return tuple(map(float, given.values()))


def _mix(
    members: Sequence[ShardSet],
    model: "Schema | ShardSet | None",
    fields: Sequence[str] | None,
    shares: tuple[float, ...] | None,
    is_list: bool,
) -> MixedCatalog:
    from shardify._resolve.mixing.schemas import align, source_names
    from shardify._store.tables import read_schema

    catalogs, names = list(map(catalog_of, members)), [member.path for member in members]
    for member, catalog in zip(members, catalogs, strict=True):
        check_edits(member)
        if is_list and catalog.shares:
            raise InputError(
                f"{member.path} is a mix with shares, which another mix would ignore. Give all the "
                "shard sets in one mapping."
            )
    _warn_of_repeats(catalogs)
    schemas = [_with_fields(read_schema(catalog), fields) for catalog in catalogs]
    like = model.schema if isinstance(model, ShardSet) else model
    common, labels, columns = align(schemas, names, like, fields)
    check_member_names(catalogs, fields)
    named = tuple(zip(names, shares, strict=True)) if shares else catalogs[0].shares
    sources = source_names(schemas)
    return MixedCatalog(catalogs, common, labels, columns, sources, like, named, is_list)


def _with_fields(schema: "Schema", names: Sequence[str] | None) -> "Schema":
    """Mark the fields that will not be loaded as optional, so that another set may lack them."""
    if names is None:
        return schema
    fields = (f if f.name in names else replace(f, optional=True) for f in schema.fields)
    return replace(schema, fields=tuple(fields))


def _warn_of_repeats(catalogs: Sequence[Catalog]) -> None:
    ids = [{part.id for part in catalog.manifest.parts} for catalog in catalogs]
    times = Counter(id_ for own in ids for id_ in own)
    pairs = zip(catalogs, ids, strict=True)
    if names := [c.storage.url() for c, own in pairs if any(times[id_] > 1 for id_ in own)]:
        warn(f"{' and '.join(names)} hold the same samples, so the mix has those more than once.")


class AlignedShardSet(ShardSet):
    """Shards that were opened with `like=`. Their gene statistics are those of that model."""

    def __init__(self, catalog: Catalog, model: "Schema | ShardSet") -> None:
        super().__init__(catalog)
        self._model = model

    def gene_statistics(self, batch: str | None = None, *, where: Any = None) -> "pd.DataFrame":
        return model_statistics(self._model, batch, where).copy()


def open_model(like: Any, storage_options: Mapping[str, Any] | None) -> "Schema | ShardSet":
    """Return the schema or the shard set that `like=` names."""
    from shardify._schema.schema import Schema

    if isinstance(like, Schema):
        return like
    if not isinstance(like, str | os.PathLike | ShardSet | list | tuple | Mapping):
        raise InputError(
            f"like= takes a shard set, a schema or a saved schema, not {type(like).__name__}."
        )
    if isinstance(like, str | os.PathLike) and not is_url(like):
        path = expand_home(like)
        if path.is_file():
            return Schema.load(path)
        if not path.exists():
            raise InputError(f"like= {path} does not exist. Give a shard set or a saved schema.")
    places = like if isinstance(like, list | tuple | Mapping) else [like]
    shards = open_shards(
        like, storage_options=storage_options if any(map(is_url, places)) else None
    )
    check_gene_tables(shards)
    return shards


def model_statistics(
    like: "Schema | ShardSet", batch: str | None = None, where: Any = None
) -> "pd.DataFrame":
    """Return the gene statistics of the model's cells, never those of the cells being loaded."""
    from shardify._store.edits import check_gene_rows
    from shardify._store.gene_passes import statistics_suffice

    if isinstance(like, ShardSet):
        return like.gene_statistics(batch, where=where)
    if where is not None:
        raise InputError(
            "HighlyVariable(where=) chooses among the model's cells, and a schema has none. Pass "
            "the shard set as like=, or the training loader's genes: genes=loader.var.index."
        )
    if like.statistics is None or not statistics_suffice(like.statistics, batch):
        raise InputError(
            "This schema was saved without those gene statistics. Run `shardify stats`, or call "
            "shards.gene_statistics(), before saving it."
        )
    assert like.var is not None
    check_gene_rows("the schema's var or statistics", like.statistics, like.var)
    return like.statistics
