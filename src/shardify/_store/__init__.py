"""The format: manifest, index, tars, encodings, and local and remote bytes."""
