"""Requests to any other fsspec file system, through its blocking calls.

Such a call cannot be cancelled. So each one runs on a daemon thread of its own, which is abandoned
if the request times out.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any

import fsspec

from shardify._core.location import RemoteLocation
from shardify._store.remote.client import Client, Reply, RequestError, Span

_MAX_BLOCKING_CALLS = 8
_JOIN_SECONDS = 0.5


class FsspecClient(Client):
    def __init__(self, location: RemoteLocation) -> None:
        super().__init__(location)
        # A file system that is not asynchronous (FTP, tar) must not serve two threads at once.
        is_chain = len(location.protocols) > 1
        self._is_thread_safe = (
            not is_chain and fsspec.get_filesystem_class(location.protocols[0]).async_impl
        )
        if not self._is_thread_safe:
            # A chain may have a cache, and two of them would see each other's partial files.
            self.max_requests = 1 if is_chain else min(self.max_requests, _MAX_BLOCKING_CALLS)
        self._idle: list[tuple[Any, str]] = []  # File systems not in use, each with its folder.
        self._sizes: dict[str, int] = {}
        self._threads: set[threading.Thread] = set()

    def _read(self, path: str, span: Span) -> tuple[bytes, int | None]:
        """Return the bytes, and the file's size if it is known."""
        try:
            fs, folder = self._idle.pop()
        except IndexError:
            private = {} if self._is_thread_safe else {"skip_instance_cache": True}
            fs, folder = fsspec.url_to_fs(self.location.url, **self.location.options | private)
        name = f"{folder.rstrip('/')}/{path}" if folder else path
        try:
            if span and path not in self._sizes:
                self._sizes[path] = fs.size(name)
            data = fs.cat_file(name, start=span[0], end=span[1]) if span else fs.cat_file(name)
        except KeyError:
            raise FileNotFoundError(name) from None  # Archives raise KeyError for a missing file.
        self._idle.append((fs, folder))
        return data, self._sizes.get(path)

    def _read_into(self, future: Future[Any], path: str, span: Span) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._read(path, span))
            except BaseException as error:
                future.set_exception(RequestError.of(error))

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        future: Future[tuple[bytes, int | None]] = Future()
        thread = threading.Thread(
            target=self._read_into, args=(future, path, span), name="shardify-remote", daemon=True
        )
        thread.start()
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
        data, size = await asyncio.wrap_future(future)
        unread = [data]

        async def read() -> bytes:
            return unread.pop() if unread else b""

        is_whole = span is None or len(data) == size
        yield Reply(span[0] if span and not is_whole else 0, size, is_whole, read)

    async def close(self) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        while self._idle and not self._is_thread_safe:
            with suppress(AttributeError, OSError):
                self._idle.pop()[0].close()
