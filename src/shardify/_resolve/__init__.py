"""Decides the genes of a conversion, and the class and split of each sample.

This layer sits between the sources and the writer. Start reading at `resolver.py`.
"""
