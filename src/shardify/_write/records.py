from shardify._write.passes.records import encode_block, reordered  # noqa: F401  # ALIAS
