"""Requests to the Hugging Face Hub, for `hf://`, through the HTTP session of its own library.

The Hub answers a file's URL with a redirect to a signed URL on its CDN, and allows a few thousand
such *resolves* in five minutes. An epoch makes far more requests. So each file is resolved once,
and its ranges go straight to the CDN, until the signed URL expires.
"""

import threading
from collections import defaultdict
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

import fsspec
from huggingface_hub import get_session
from huggingface_hub.utils import build_hf_headers

from shardify._core.location import RemoteLocation
from shardify._core.retries import RequestError
from shardify._store.remote.client import Reply, Span, range_header, reader_of
from shardify._store.remote.fsspec_client import FsspecClient
from shardify._store.storage import MANIFEST

_MAX_THREADS = 32


@cache
def _folder_url(url: str, endpoint: str, token: str | bool | None) -> str:
    """Return the HTTP URL of a folder, with a final slash. This takes calls of the Hub's API."""
    fs, folder = fsspec.url_to_fs(url, endpoint=endpoint, token=token)
    return fs.url(f"{folder.rstrip('/')}/{MANIFEST}").removesuffix(MANIFEST)


class HubClient(FsspecClient):
    def __init__(self, location: RemoteLocation) -> None:
        super().__init__(location)
        self.max_requests = min(location.limits.requests_in_flight, _MAX_THREADS)
        self._fs = fsspec.filesystem("hf", **location.options)
        self._resolved: dict[str, str] = {}
        self._resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def _read(self, path: str, span: Span) -> Reply:
        with self._resolving[""]:
            url = _folder_url(self.location.url, self._fs.endpoint, self._fs.token) + quote(path)
        if span is None:
            response = self._request("GET", url, span)
        else:
            response = self._request("GET", signed := self._resolve(path, url), span)
            if 400 <= response.status_code < 429:
                response = self._request("GET", self._resolve(path, url, expired=signed), span)
        return Reply.of(response.status_code, response.headers, reader_of(response.content))

    def _resolve(self, path: str, url: str, expired: str | None = None) -> str:
        with self._resolving[path]:
            if self._resolved.get(path) in (None, expired):
                # No Range is sent, since the CDN's URL may be signed for just that range. It may
                # also refuse HEAD, which does not matter: only where the redirects end is used.
                response = self._request("HEAD", url, None)
                if response.status_code >= 400 and self._is_hub(str(response.url)):
                    raise RequestError.of_status(response.status_code, response.headers)
                self._resolved[path] = str(response.url)
            return self._resolved[path]

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._fs.endpoint)[:2]

    def _request(self, method: str, url: str, span: Span) -> Any:
        headers = {"Accept-Encoding": "identity"} | range_header(span)
        if self._is_hub(url):  # The token is for the Hub alone.
            headers |= build_hf_headers(token=self._fs.token)
        timeout = self.location.limits.request_timeout
        return get_session().request(method, url, headers=headers, timeout=timeout)
