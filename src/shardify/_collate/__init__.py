"""Collators, which turn decoded samples into a batch: the last stage of loading.

base.py has their contract with the loader. dense.py, sparse.py, padding.py, soft_labels.py and
tokens/ each have one collator, and the other files have what those share.
"""
