"""One module per input format, each yielding obs and blocks of records."""
