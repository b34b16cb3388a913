from shardify._sources.cells.formats.anndata_object import LiveAnnData as Live  # noqa: F401  # ALIAS
