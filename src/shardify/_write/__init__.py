"""Conversion as lists of independent tasks, and the executors that run them."""
