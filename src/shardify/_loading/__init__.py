"""The loader: read-ahead, ranks and workers."""
