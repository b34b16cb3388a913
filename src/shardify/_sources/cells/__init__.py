"""Reading matrices of cells by genes. `source.py` is the place to start."""
