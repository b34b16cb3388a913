"""The interface for making one attempt at one request. `RequestLoop` adds timeouts and retries.

HTTP and S3 have clients of their own, because fsspec's `cat_file` hides the status and the headers.
Those tell an object's size, and whether the server has ignored `Range`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from http.client import responses
from typing import Any, Literal, NamedTuple

from shardify._core.location import RemoteLocation

Span = tuple[int, int] | None
"""The bytes `start:stop` of a file, or None for all of it."""

FailureKind = Literal["missing", "size", "refused", "invalid", "busy", "broken"]

READ_BYTES = 1 << 20


class RequestError(Exception):
    """Why a request failed. Only `busy` and `broken` are worth another try.

    The file is `missing` or has the wrong `size`. Access is `refused`. The URL or an option is
    `invalid`. The server is `busy`. The connection or the reply is `broken`.
    """

    def __init__(self, kind: FailureKind, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause

    @classmethod
    def of_status(cls, status: int, name: str | None = None) -> "RequestError":
        """Classify an HTTP status. `name` is S3's error code, if there is one."""
        cause = f"the server answers {status} {name or responses.get(status, '')}".strip()
        if status == 416:
            return cls("size", "is cut short")
        if status in (404, 410):
            return cls("invalid" if name == "NoSuchBucket" else "missing", cause)
        if status in (401, 403, 407) or name in ("ExpiredToken", "InvalidToken"):
            return cls("refused", cause)
        is_temporary = status >= 500 or status in (408, 425, 429) or name == "RequestTimeout"
        return cls("busy" if is_temporary else "invalid", cause)

    @classmethod
    def of(cls, error: BaseException) -> "RequestError":
        """Classify any exception. The result keeps no reference to it."""
        if isinstance(error, RequestError):
            return cls(error.kind, error.cause)
        cause = f"{type(error).__name__}: {error}".rstrip(": .")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return cls("missing", cause)
        if isinstance(error, PermissionError):
            return cls("refused", cause)
        is_permanent = isinstance(error, TypeError | ValueError | ImportError | NotImplementedError)
        return cls("invalid" if is_permanent else "broken", cause)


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
            raise RequestError.of_status(status)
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


def range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
