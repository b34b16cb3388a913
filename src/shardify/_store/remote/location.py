"""The former home of `RemoteError`."""

from shardify._core.location import RemoteError

__all__ = ["RemoteError"]
