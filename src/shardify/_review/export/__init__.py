"""`shardify export`. `writer.py` is the entry point."""
