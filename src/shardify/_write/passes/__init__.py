"""The work on the samples themselves, and the executors that run its tasks.

In order: `encode` (which uses `records` and `sparse_rows`) and `write`, with the package `layout`
between them. The prepare pass has no module here, since it only calls `Source.prepare`.
"""
