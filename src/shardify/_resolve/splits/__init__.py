"""Decides each sample's split.

`splitter` applies the split options. Single samples are split by `methods`. Whole `groups` are
chosen by `group_search`, or by `combinations`. `leaks` then reports what could make held-out
scores misleading.
"""
