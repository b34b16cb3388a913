"""Gene statistics, medians, and highly variable genes. Nothing here reads a file."""
