from shardify._collate.dense import Dense  # noqa: F401  # ALIAS
from shardify._collate.sparse import Sparse  # noqa: F401  # ALIAS
