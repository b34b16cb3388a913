"""The HTML report on a shard set."""
