from shardify._sources.hdf5.files import files_behind, linked_files  # noqa: F401  # ALIAS
