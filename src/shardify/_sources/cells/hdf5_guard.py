from shardify._sources.hdf5.guard import probe_file as rehearse  # noqa: F401  # ALIAS
