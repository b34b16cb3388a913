"""The encoders and hierarchies of a mix, which are put together only when its schema is read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shardify._schema.encoders import Encoder
from shardify._schema.merging import with_merged_annotations
from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.mix.catalog import MixedCatalog
from shardify._store.obs.codes import codes
from shardify._store.obs.table import StoredObs


def mixed_schema(catalog: MixedCatalog, schemas: Sequence[Schema]) -> Schema:
    """Return a new schema for the mix, given those of its members."""
    like, common = catalog.like, catalog.common
    models = [like] if like else []
    encoded = dict.fromkeys(column for schema in (*models, *schemas) for column in schema.encoders)
    renamed = map(_with_source_names, schemas, catalog.source_names)
    pairs = zip(renamed, catalog.members, strict=True)
    merged = with_merged_annotations([*models, *(_encoding(encoded, *pair) for pair in pairs)])
    if like:
        # As with --like, a column that the model knows gets no new code, except for `_source`.
        known = {column: e for column, e in like.encoders.items() if column != "_source"}
        merged = replace(merged, encoders=merged.encoders | known, hierarchies=like.hierarchies)
    return replace(
        common,
        var=None if common.var is None else common.var.copy(),
        encoders=merged.encoders,
        hierarchies=merged.hierarchies,
    )


def _with_source_names(schema: Schema, names: Mapping[str, str]) -> Schema:
    if not names:
        return schema
    return replace(schema, encoders=schema.encoders | {"_source": Encoder(tuple(names.values()))})


def _encoding(columns: Collection[str], schema: Schema, catalog: Catalog) -> Schema:
    """Give a set encoders for these columns too, where it stores them as plain text or numbers."""
    obs = StoredObs(catalog)
    plain = [name for name in columns if name not in schema.encoders and name in obs.columns]
    added = {name: Encoder(codes(obs, name)[0]) for name in plain}
    return replace(schema, encoders=schema.encoders | added)
