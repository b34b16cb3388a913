"""Which genes a shard set has, and where each input's columns go among them."""
