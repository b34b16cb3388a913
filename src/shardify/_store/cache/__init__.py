"""A cache on local disk for shard sets at a URL: `cache_dir=` and `cache_size=`.

`CachedStorage` wraps a storage, and asks it only for the bytes that are not on disk. `CacheFolder`
keeps those bytes within the size limit, for all processes of a node.
"""
