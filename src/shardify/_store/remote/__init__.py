"""Storage at a URL: S3, HTTP, or any other fsspec file system.

`RemoteStorage` turns ranges into requests. A `RequestLoop` runs many of them at once on a thread of
its own, and retries those that fail. A `Client` makes one attempt at one request.
"""
