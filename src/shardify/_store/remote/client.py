"""The interface for making one attempt at one request. `RequestLoop` adds timeouts and retries.

HTTP, S3 and the Hub have clients of their own, because fsspec's `cat_file` hides the status and the
headers. Those tell an object's size, how long to wait, and whether the server has ignored `Range`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from shardify._core.location import RemoteLocation
from shardify._core.retries import RequestError

Span = tuple[int, int] | None
"""The bytes `start:stop` of a file, or None for all of it."""

READ_BYTES = 1 << 20


class Reply(NamedTuple):
    """A response whose body is still arriving.

    Attributes:
        start: The offset in the file of the body's first byte.
        file_size: The size of the whole file, if the server states it.
        is_whole: Whether the body is the whole file.
        read: Returns the body's next bytes, or no bytes at its end.
    """

    start: int
    file_size: int | None
    is_whole: bool
    read: Callable[[], Awaitable[bytes]]

    @classmethod
    def of(
        cls, status: int, headers: Mapping[str, str], read: Callable[[], Awaitable[bytes]]
    ) -> "Reply":
        if status == 200 and "content-range" not in headers:
            length = "" if "content-encoding" in headers else headers.get("content-length", "")
            return cls(0, int(length) if length.isdecimal() else None, True, read)
        if status not in (200, 206):
            raise RequestError.of_status(status, headers)
        match = re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
        if not match:
            raise RequestError("broken", "the server does not say which bytes it sends")
        return cls(int(match[1]), None if match[2] == "*" else int(match[2]), False, read)


class Client(ABC):
    """Talks to one kind of server. It is used and closed on one event loop."""

    def __init__(self, location: RemoteLocation) -> None:
        self.location = location
        self.max_requests = location.limits.requests_in_flight

    def file_system(self) -> Any:
        """Return a new asynchronous file system, which fsspec shares with nobody else."""
        import fsspec

        ours = {"asynchronous": True, "skip_instance_cache": True}
        return fsspec.filesystem(self.location.protocols[0], **self.location.options | ours)

    @abstractmethod
    def get(self, path: str, span: Span) -> AbstractAsyncContextManager[Reply]: ...

    @abstractmethod
    async def close(self) -> None: ...


def reader_of(body: bytes) -> Callable[[], Awaitable[bytes]]:
    """Return the `Reply.read` of a body that has already arrived."""
    unread = [body]

    async def read() -> bytes:
        return unread.pop() if unread else b""

    return read


def range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
