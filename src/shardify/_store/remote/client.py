"""One request to one kind of server. Retries and timeouts are the link's.

fsspec's `cat_file` hides the status and the headers, which tell an ignored `Range` and an object's
size. So HTTP and S3 are asked through the sessions that their file systems set up.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from http.client import responses
from typing import Any, Literal, NamedTuple

from shardify._store.remote.location import RemoteLocation

Span = tuple[int, int] | None
"""A first byte and a last (exclusive), or None for the whole file."""

Kind = Literal["missing", "size", "refused", "invalid", "busy", "broken"]

READ_BYTES = 1 << 20


class Fault(Exception):
    """Why a request failed. Those that are `busy` or `broken` are worth another try."""

    def __init__(self, kind: Kind, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause

    @classmethod
    def of_status(cls, status: int, name: str | None = None) -> "Fault":
        cause = f"the server answers {status} {name or responses.get(status, '')}".strip()
        if status == 416:
            return cls("size", "is cut short")
        if status in (404, 410):
            return cls("invalid" if name == "NoSuchBucket" else "missing", cause)
        if status in (401, 403, 407) or name in ("ExpiredToken", "InvalidToken"):
            return cls("refused", cause)
        is_passing = status >= 500 or status in (408, 425, 429) or name == "RequestTimeout"
        return cls("busy" if is_passing else "invalid", cause)

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if isinstance(error, Fault):
            return cls(error.kind, error.cause)
        cause = f"{type(error).__name__}: {error}".rstrip(": .")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return cls("missing", cause)
        if isinstance(error, PermissionError):
            return cls("refused", cause)
        is_lasting = isinstance(error, TypeError | ValueError | ImportError | NotImplementedError)
        return cls("invalid" if is_lasting else "broken", cause)


class Reply(NamedTuple):
    """A body on its way. `read` gives its next bytes, and none at its end."""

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
            raise Fault.of_status(status)
        match = re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
        if not match:
            raise Fault("broken", "the server does not say which bytes it sends")
        return cls(int(match[1]), None if match[2] == "*" else int(match[2]), False, read)


class Client(ABC):
    """It is built, used and closed on one event loop."""

    def __init__(self, place: RemoteLocation) -> None:
        self.place = place
        self.most_requests = place.limits.requests_in_flight

    def file_system(self) -> Any:
        """An asynchronous one of our own, which fsspec does not hand to anyone else."""
        import fsspec

        ours = {"asynchronous": True, "skip_instance_cache": True}
        return fsspec.filesystem(self.place.protocols[0], **self.place.options | ours)

    @abstractmethod
    def get(self, path: str, span: Span) -> AbstractAsyncContextManager[Reply]: ...

    @abstractmethod
    async def close(self) -> None: ...


def range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
