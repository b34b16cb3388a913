from shardify._collate.padding import Pad  # noqa: F401  # ALIAS
