"""The shard set: its format, and reading it.

From the bottom up: a `Storage` reads bytes (`storage`, `local`, `remote/`), a `Catalog` knows where
each sample is (`manifest`, `entries`, `catalog`), `reader` reads and checks samples, `codec/`
encodes and decodes them, and `ShardSet` is what users open.
"""
