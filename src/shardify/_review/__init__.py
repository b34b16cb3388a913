"""Looking at a shard set: inspect, verify, export and report."""
