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
from shardify._core.retries import RequestError
from shardify._store.remote.client import Client, Reply, Span, reader_of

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
        # A blocking file system opens the file, and would read megabytes ahead.
        self._turns_off_read_ahead = not is_chain and not self._is_thread_safe
        self._idle: list[tuple[Any, str]] = []  # File systems not in use, each with its folder.
        self._sizes: dict[str, int] = {}
        self._threads: set[threading.Thread] = set()

    def _read(self, path: str, span: Span) -> Reply:
        """Make the blocking call. Several threads may do so at once."""
        try:
            fs, folder = self._idle.pop()
        except IndexError:
            private = {} if self._is_thread_safe else {"skip_instance_cache": True}
            fs, folder = fsspec.url_to_fs(self.location.url, **self.location.options | private)
        name = f"{folder.rstrip('/')}/{path}" if folder else path
        try:
            if span and path not in self._sizes:
                self._sizes[path] = fs.size(name)
            data = self._read_range(fs, name, *span) if span else fs.cat_file(name)
        except KeyError:
            raise FileNotFoundError(name) from None  # Archives raise KeyError for a missing file.
        self._idle.append((fs, folder))
        size = self._sizes.get(path)
        is_whole = span is None or len(data) == size
        return Reply(span[0] if span and not is_whole else 0, size, is_whole, reader_of(data))

    def _read_range(self, fs: Any, name: str, start: int, end: int) -> Any:
        if self._turns_off_read_ahead:
            try:
                return fs.cat_file(name, start=start, end=end, cache_type="none")
            except TypeError as error:
                # Some file systems, such as SMB's, pass the option on to a library that has none.
                if "cache_type" not in str(error):
                    raise
                self._turns_off_read_ahead = False
        return fs.cat_file(name, start=start, end=end)

    def _read_into(self, future: Future[Any], path: str, span: Span) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._read(path, span))
            except BaseException as error:
                future.set_exception(RequestError.of(error))

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        future: Future[Reply] = Future()
        thread = threading.Thread(
            target=self._read_into, args=(future, path, span), name="shardify-remote", daemon=True
        )
        thread.start()
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
        yield await asyncio.wrap_future(future)

    async def close(self) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        while self._idle and not self._is_thread_safe:
            with suppress(AttributeError, OSError):
                self._idle.pop()[0].close()
