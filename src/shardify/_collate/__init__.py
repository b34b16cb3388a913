"""Decoded samples to batches: dense, sparse, tokens and padding."""
