from shardify._sampling.orders.allocation import Allocation as Mix  # noqa: F401  # ALIAS
