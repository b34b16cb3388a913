"""Opening HDF5 files safely, for inputs of cells and for recording sessions."""
