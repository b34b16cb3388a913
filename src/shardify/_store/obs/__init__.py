"""A shard set's stored obs, read by column and by block so that no table of all samples is held.

`table` and `codes` import pandas, which most loaders start without, so import them when needed.
"""
