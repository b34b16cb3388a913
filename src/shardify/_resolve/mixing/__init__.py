"""Deciding the one schema in which several shard sets load, from their schemas alone."""
