"""Decides each sample's split.

`splitter` applies the split options, with the functions of `methods` and the search of `grouped`.
`leaks` then reports what could make held-out scores misleading.
"""
