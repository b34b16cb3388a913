"""Storage at a URL: S3, HTTP, or any other fsspec file system."""
