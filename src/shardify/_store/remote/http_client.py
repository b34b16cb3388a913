"""Requests to a web server. A query in the URL, such as a token, is sent for every file."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import quote

import aiohttp

from shardify._store.remote.client import READ_BYTES, Client, Reply, Span, range_header


class HttpClient(Client):
    _session: Any = None

    async def _connect(self) -> None:
        """Have fsspec turn the user's options into a session without limits or timeouts."""
        self._fs = fs = self.file_system()
        self._connector = aiohttp.TCPConnector(limit=0)
        fs.client_kwargs = {
            "connector": self._connector,
            "timeout": aiohttp.ClientTimeout(),
            "read_bufsize": READ_BYTES,
        } | fs.client_kwargs
        # Offsets count the stored bytes, so nothing may be compressed on the way.
        self._headers = {"Accept-Encoding": "identity", **fs.kwargs.pop("headers", {})}
        folder, mark, query = self.location.url.partition("?")
        self._url = cache(
            lambda path: fs.encode_url(f"{folder.rstrip('/')}/{quote(path)}{mark}{query}")
        )
        self._session = await fs.set_session()

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        if self._session is None:
            await self._connect()
        headers = self._headers | range_header(span)
        ours = {"headers": headers, "raise_for_status": False}
        async with self._session.get(self._url(path), **self._fs.kwargs | ours) as response:
            yield Reply.of(response.status, response.headers, response.content.readany)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            await self._connector.close()
