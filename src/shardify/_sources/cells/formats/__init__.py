"""One `Container` for each format of cells. `_sources/registry.py` lists the formats."""
