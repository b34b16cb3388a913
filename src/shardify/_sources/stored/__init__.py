"""Inputs that shardify wrote itself: a shard set, or the h5ad file that `export` made of one."""
