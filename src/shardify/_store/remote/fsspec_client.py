"""Requests to any fsspec file system. Each blocks a thread, which can be left behind."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any

import fsspec

from shardify._store.remote.client import Client, Fault, Reply, Span
from shardify._store.remote.location import RemoteLocation

_MOST_BLOCKING_CALLS = 8
_JOIN_SECONDS = 0.5


class AnyClient(Client):
    def __init__(self, place: RemoteLocation) -> None:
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
