from shardify._sources.read_errors import reading  # noqa: F401  # ALIAS
