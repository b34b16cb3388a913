"""Reading a shard set's `var` and annotations. Each file is checked before it is parsed.

This module imports pandas, which most loaders start without, so import it only where it is needed.
"""

import io
import json

import pandas as pd

from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.manifest import ANNOTATIONS, VAR, StoredFile
from shardify._store.mix.catalog import MixedCatalog
from shardify._store.mix.schema import mixed_schema
from shardify._store.obs.table import check_length, parsing
from shardify._tables.frames import read_frame, with_default_text


def _read_gene_table(catalog: Catalog, stored: StoredFile) -> pd.DataFrame:
    with parsing(catalog, stored):
        frame = read_frame(io.BytesIO(catalog.read(stored)))
    check_length(catalog, stored, len(frame), catalog.width)
    return with_default_text(frame)


def read_schema(catalog: Catalog) -> Schema:
    """Read the schema. The last part's `var` and annotations describe the whole shard set."""
    if isinstance(catalog, MixedCatalog):
        return mixed_schema(catalog, [read_schema(member) for member in catalog.members])
    manifest = catalog.manifest
    files = manifest.parts[-1].files
    var, statistics = (
        stored and _read_gene_table(catalog, stored)
        for stored in (files.get(VAR), manifest.statistics)
    )
    with parsing(catalog, files[ANNOTATIONS]):
        return Schema.from_annotations(
            json.loads(catalog.read(files[ANNOTATIONS])),
            fields=manifest.fields,
            label=manifest.label,
            classes=manifest.classes,
            values=manifest.values,
            var=var,
            statistics=statistics,
        )
