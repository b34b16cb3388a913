from shardify._sources.hdf5.files import load_filters, open_hdf5  # noqa: F401  # ALIAS
