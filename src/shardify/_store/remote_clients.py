"""One request to one kind of server. Retries and timeouts are the link's.

fsspec's `cat_file` hides the status and the headers, which tell an ignored `Range` and an object's
size. So HTTP and S3 are asked through the sessions that their file systems set up.
"""

import asyncio
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cache, partial
from http.client import responses
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from shardify._store.remote_place import HTTP, S3, Place

Span = tuple[int, int] | None
"""A first byte and a last (exclusive), or None for the whole file."""

Kind = Literal["missing", "size", "refused", "invalid", "busy", "broken"]

_READ_BYTES = 1 << 20
_MOST_BLOCKING_CALLS = 8
_JOIN_SECONDS = 0.5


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

    def __init__(self, place: Place) -> None:
        self.place = place
        self.most_requests = place.limits.requests_in_flight

    @abstractmethod
    def get(self, path: str, span: Span) -> AbstractAsyncContextManager[Reply]: ...

    @abstractmethod
    async def close(self) -> None: ...


def client_for(place: Place) -> Client:
    protocol = "::".join(place.protocols)
    return (_Http if protocol in HTTP else _S3 if protocol in S3 else _Other)(place)


def _range(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}


def _unshared(place: Place) -> Any:
    import fsspec

    ours = {"asynchronous": True, "skip_instance_cache": True}
    return fsspec.filesystem(place.protocols[0], **place.options | ours)


class _Http(Client):
    _session: Any = None

    async def _connect(self) -> None:
        import aiohttp

        self._fs = fs = _unshared(self.place)
        self._connector = aiohttp.TCPConnector(limit=0)
        fs.client_kwargs = {
            "connector": self._connector,
            "timeout": aiohttp.ClientTimeout(),
            "read_bufsize": _READ_BYTES,
        } | fs.client_kwargs
        # Offsets count the stored bytes, so nothing may be compressed on the way.
        self._headers = {"Accept-Encoding": "identity", **fs.kwargs.pop("headers", {})}
        folder, mark, query = self.place.url.partition("?")
        self._url = cache(
            lambda path: fs.encode_url(f"{folder.rstrip('/')}/{quote(path)}{mark}{query}")
        )
        self._session = await fs.set_session()

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        if self._session is None:
            await self._connect()
        headers = self._headers | _range(span)
        ask = {"headers": headers, "raise_for_status": False}
        async with self._session.get(self._url(path), **self._fs.kwargs | ask) as response:
            yield Reply.of(response.status, response.headers, response.content.readany)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            await self._connector.close()


@cache
def _service_models() -> Any:
    """botocore's loader. Shared, it spares each new client the parsing of megabytes of JSON."""
    from botocore.loaders import create_loader

    return create_loader()


class _S3(Client):
    _fs: Any = None
    _client: Any = None

    async def _connect(self) -> None:
        from aiobotocore.session import AioSession

        if self._fs is None:
            fs, timeout = _unshared(self.place), self.place.limits.request_timeout
            fs.retries = 1
            fs.config_kwargs = {
                "max_pool_connections": self.most_requests,
                "retries": {"total_max_attempts": 1},
                "connect_timeout": timeout,
                "read_timeout": timeout,
            } | fs.config_kwargs
            if fs.session is None:
                fs.session = AioSession(**fs.kwargs)
                fs.session.register_component("data_loader", _service_models())
            self._fs = fs
        self._bucket, self._folder, _ = self._fs.split_path(self.place.url)
        self._client = await self._fs.set_session()

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        from botocore import exceptions

        try:
            if self._client is None:
                await self._connect()
            key = f"{self._folder.rstrip('/')}/{path}".lstrip("/")
            got = await self._fs._call_s3(
                "get_object", Bucket=self._bucket, Key=key, **_range(span)
            )
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise Fault("invalid", str(error)) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            # Not final: a machine's role comes from a service, which may miss a beat.
            raise Fault("broken", "no AWS credentials were found") from None
        except OSError as error:
            if not isinstance(error.__cause__, exceptions.ClientError):
                raise
            answer = error.__cause__.response
            name = answer["Error"].get("Code", "")
            status = answer["ResponseMetadata"]["HTTPStatusCode"]
            raise Fault.of_status(status, None if name.isdecimal() else name) from None
        meta, body = got["ResponseMetadata"], got["Body"]
        try:
            read = partial(body.read, _READ_BYTES)
            yield Reply.of(meta["HTTPStatusCode"], meta["HTTPHeaders"], read)
        finally:
            body.close()

    async def close(self) -> None:
        if self._client is not None:
            await self._fs._s3creator.__aexit__(None, None, None)


class _Other(Client):
    """Any file system, through blocking calls. Each has a thread, which can be left behind."""

    def __init__(self, place: Place) -> None:
        import fsspec

        super().__init__(place)
        is_chain = len(place.protocols) > 1
        self._is_shared = (
            not is_chain and fsspec.get_filesystem_class(place.protocols[0]).async_impl
        )
        if not self._is_shared:
            # Two caches in one folder would see each other's half-written files.
            self.most_requests = 1 if is_chain else min(self.most_requests, _MOST_BLOCKING_CALLS)
        self._idle: list[tuple[Any, str]] = []
        self._sizes: dict[str, int] = {}
        self._threads: set[threading.Thread] = set()

    def _cat(self, path: str, span: Span) -> tuple[bytes, int | None]:
        import fsspec

        # One that is not asynchronous (FTP, tar) may not be used by two threads at once.
        try:
            fs, folder = self._idle.pop()
        except IndexError:
            own = {} if self._is_shared else {"skip_instance_cache": True}
            fs, folder = fsspec.url_to_fs(self.place.url, **self.place.options | own)
        name = f"{folder.rstrip('/')}/{path}" if folder else path
        try:
            if span and path not in self._sizes:
                self._sizes[path] = fs.size(name)
            data = fs.cat_file(name, start=span[0], end=span[1]) if span else fs.cat_file(name)
        except KeyError:
            raise FileNotFoundError(name) from None  # as archives put it
        self._idle.append((fs, folder))
        return data, self._sizes.get(path)

    def _settle(self, future: Future[Any], path: str, span: Span) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._cat(path, span))
            except BaseException as error:
                future.set_exception(Fault.of(error))

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        future: Future[tuple[bytes, int | None]] = Future()
        thread = threading.Thread(
            target=self._settle, args=(future, path, span), name="shardify-remote", daemon=True
        )
        thread.start()
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
        data, size = await asyncio.wrap_future(future)
        left = [data]

        async def read() -> bytes:
            return left.pop() if left else b""

        is_whole = span is None or len(data) == size
        yield Reply(span[0] if span and not is_whole else 0, size, is_whole, read)

    async def close(self) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        while self._idle and not self._is_shared:
            with suppress(AttributeError, OSError):
                self._idle.pop()[0].close()
