"""Marking a class or function as part of the public interface."""

from typing import TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """Make it print and pickle as `shardify.NAME`, so that it can move without breaking pickles."""
    definition.__module__ = "shardify"
    return definition
