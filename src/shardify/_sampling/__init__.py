"""Which samples make which batch. Arithmetic on counts: no files and no torch."""
