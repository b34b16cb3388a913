from shardify._store.reader import block_samples, read_block  # noqa: F401  # ALIAS
