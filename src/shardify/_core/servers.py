"""Asking a bucket or a web server about input files, and for their bytes, through fsspec.

Every request is retried. What a server says about its files is cached until `refresh`, so the
readers may ask as often as they would ask a disk. `urls.py` makes paths and files out of this.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from shardify._core.errors import ShardifyError
from shardify._core.location import HTTP, S3, RemoteError, RemoteLocation
from shardify._core.retries import RANGE_TRIES, RequestError
from shardify._core.system_errors import raise_if_temporary

T = TypeVar("T")

_KEPT_DOWNLOADS = 4
_VERSION_KEYS = ("ETag", "etag", "blob_id", "LastModified", "mtime", "updated", "created")
"""What file systems call the value that changes with a file's content, the best first."""


class RefusedError(RemoteError):
    """The server has refused a request, and would do so again."""


class RemoteEntry(NamedTuple):
    """A file or a folder. `version` is a file's ETag, or else its time, or else empty."""

    is_folder: bool
    size: int = 0
    version: str = ""

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "RemoteEntry":
        if info["type"] == "directory":
            return cls(True)
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return cls(False, info["size"], str(version))


class Server:
    """One bucket or host. A `key` is a path below it, with no slash at either end.

    Attributes:
        url: Its scheme and name, with the user and password if there are any.
        options: The user's storage options.
        queries: The query to send with each key, and with the keys below it.
    """

    _listings_are_complete = True

    def __init__(self, url: str, options: Mapping[str, Any], queries: dict[str, str]) -> None:
        self.url, self.options, self.queries = url, options, queries
        self.location = RemoteLocation(url, options)
        self._fs: Any = None
        self._lock, self._has_answered = threading.RLock(), False
        self._entries: dict[str, RemoteEntry | None] = {}
        self._names: dict[str, list[str]] = {}
        self._trees: dict[str, list[str]] = {}
        self._ever_listed: set[str] = set()

    @staticmethod
    def at(url: str, options: Mapping[str, Any]) -> "Server":
        return (WebServer if url.partition(":")[0] in HTTP else Server)(url, options, {})

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets what it needs to connect, and none of the caches."""
        return type(self), (self.url, self.options, self.queries)

    def refresh(self) -> None:
        self._entries, self._names, self._trees = {}, {}, {}
        if self._fs is not None:
            self._fs.invalidate_cache()  # Hugging Face's caches listings even when told not to.

    def entry(self, key: str) -> RemoteEntry | None:
        """What is at `key`, or None if there is nothing."""
        entries, (folder, _, name) = self._entries, key.rpartition("/")
        # One listing describes many files, but needs a permission that the user may lack. So
        # use it only for a folder that has been listed before.
        is_listed = key and key not in entries and folder in self._ever_listed
        if is_listed and name not in self.names(folder):
            return None
        if key not in entries:
            entries[key] = self._retried(key, lambda: self._describe(key))
        return entries[key]

    def names(self, key: str) -> list[str]:
        """The sorted names in a folder."""
        if (names := self._names.get(key)) is None:
            found = self._retried(key, lambda: self._list(key)) or {}
            names = self._names[key] = self._remember(key, found)
            if names and self._listings_are_complete:
                self._ever_listed.add(key)
        return names

    def tree(self, key: str) -> list[str]:
        """The sorted paths, from a folder, of all the files below it."""
        if (names := self._trees.get(key)) is None:
            names = self._trees[key] = self._remember(key, self._find(key))
        return names

    def read(self, key: str, start: int, stop: int) -> bytes:
        """These bytes of a file, which must lie inside it."""
        parts = []
        while start < stop:  # A server may send only the first part of a range.
            data = self._retried(key, partial(self._get, key, start, stop))
            if not data or len(data) > stop - start:
                raise self._changed_error(key)
            parts.append(data)
            start += len(data)
        return b"".join(parts)

    @property
    def fs(self) -> Any:
        """The fsspec file system, which is shared with nobody else and caches no listing."""
        import fsspec

        with self._lock:
            if self._fs is None:
                protocol, timeout = self.location.protocols[0], self.location.limits.request_timeout
                ours = {"skip_instance_cache": True, "use_listings_cache": False}
                fs = fsspec.filesystem(protocol, **self.location.options | ours)
                if protocol in S3:
                    fs.retries, fs.read_timeout, fs.connect_timeout = 1, timeout, timeout
                    fs.config_kwargs = {"retries": {"total_max_attempts": 1}} | fs.config_kwargs
                    fs.connect()
                self._fs = fs
            return self._fs

    def address(self, key: str) -> str:
        """The URL to ask for, with any password and query. It must not be shown or saved."""
        return f"{self.url}/{key}"

    def _describe(self, key: str) -> RemoteEntry:
        if not key and self.location.protocols[0] in S3:
            # s3fs may use HeadBucket, which has no way to say that the requester pays.
            self.fs.ls(self.address(key))
            return RemoteEntry(True)
        return RemoteEntry.of(self.fs.info(self.address(key)))

    def _list(self, key: str) -> dict[str, RemoteEntry | None]:
        return self._by_name(key, self.fs.ls(self.address(key), detail=True))

    def _find(self, key: str) -> dict[str, RemoteEntry | None]:
        found = self._retried(key, lambda: self.fs.find(self.address(key), detail=True)) or {}
        return self._by_name(key, [info for name, info in found.items() if name[-1] != "/"])

    def _get(self, key: str, start: int, stop: int) -> bytes:
        # A blocking file system opens the file, and would read megabytes ahead.
        exactly = {} if self.fs.async_impl else {"cache_type": "none"}
        return self.fs.cat_file(self.address(key), start=start, end=stop, **exactly)

    def _by_name(self, key: str, infos: list[Any]) -> dict[str, RemoteEntry | None]:
        above = self.address(key).partition("://")[2].strip("/")
        found = {info["name"].strip("/")[len(above) + 1 :]: info for info in infos}
        return {name: RemoteEntry.of(info) for name, info in found.items() if name}

    def _remember(self, key: str, found: Mapping[str, RemoteEntry | None]) -> list[str]:
        for name, entry in found.items():
            if entry:
                self._entries[f"{key}/{name}".lstrip("/")] = entry
        return sorted(found)

    def _retried(self, key: str, request: Callable[[], T]) -> T | None:
        """The result of a request, or None if the server has no such file."""
        retries, tries = self.location.limits.request_retries, 0
        while True:
            try:
                result = request()
            except ShardifyError:
                raise
            except Exception as error:
                raise_if_temporary(error, self.location.shown(key))
                failure, tries = RequestError.of(error), tries + 1
                self._has_answered |= failure.status is not None
                if failure.status in (404, 410):
                    return None
                if failure.status in (412, 416):
                    raise self._changed_error(key) from None
                pause = failure.pause(tries, retries, is_first_contact=not self._has_answered)
                if pause is None:
                    raise self._failure(key, failure) from None
            else:
                self._has_answered = True
                return result
            time.sleep(pause)

    def _failure(self, key: str, failure: RequestError) -> RemoteError:
        queries = [query.replace("&", " ").replace("=", " ") for query in self.queries.values()]
        secrets = RemoteLocation(self.url, {"options": self.options, "queries": queries})
        cause = " ".join(secrets.without_secrets(failure.cause).split())
        remedy = (
            "Check the address and the network, and run the same command again to carry on."
            if failure.is_temporary
            else "Check the URL, and the keys in the environment or in storage_options. A public "
            "bucket needs anonymous access, such as FSSPEC_S3_ANON=true."
        )
        kind = RemoteError if failure.is_temporary else RefusedError
        return kind(f"{self.location.shown(key)} cannot be read ({cause[:300]}). {remedy}")

    def _changed_error(self, key: str) -> RemoteError:
        return RemoteError(
            f"{self.location.shown(key)} has changed while it was being read. Start the "
            "conversion again."
        )


class WebServer(Server):
    """A folder is an index page with links, at a URL that ends in a slash.

    Files are asked for with GET alone, since a presigned URL allows nothing else. If the server
    ignores `Range`, they are downloaded whole, and only the last few are kept.
    """

    _listings_are_complete = False

    def __init__(self, url: str, options: Mapping[str, Any], queries: dict[str, str]) -> None:
        super().__init__(url, options, queries)
        self._ignores_ranges: set[str] = set()
        self._downloaded = lru_cache(_KEPT_DOWNLOADS)(self._download)

    def address(self, key: str, end: str = "") -> str:
        above = (str(path).removeprefix("/") for path in PurePosixPath("/", key, "_").parents)
        query = next((self.queries[path] for path in above if path in self.queries), "")
        return f"{self.url}/{quote(key)}{end if key else ''}{'?' if query else ''}{query}"

    def _describe(self, key: str) -> RemoteEntry:
        try:
            response, _ = self._request(key, 0, 1)
        except Exception as error:
            if RequestError.of(error).status == 416:
                return RemoteEntry(False)
            raise
        headers = response.headers
        if response.url.path.endswith("/") and response.content_type == "text/html":
            return RemoteEntry(True)
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        if response.status == 206:
            return RemoteEntry(False, int(headers["Content-Range"].rpartition("/")[2]), version)
        self._ignores_ranges.add(key)
        if (size := response.content_length) is None:
            size = self._download(key, None).seek(0, 2)
        return RemoteEntry(False, size, version)

    def _list(self, key: str) -> dict[str, RemoteEntry | None]:
        links = self.fs.ls(page := self.address(key, "/"), detail=False)
        links = [link.removeprefix(page).lstrip("/").removeprefix("./") for link in links]
        names = (unquote(link) for link in links if not link.startswith(("?", "#")))
        return {
            name.rstrip("/"): RemoteEntry(True) if name.endswith("/") else None
            for name in names
            if name.strip("./") and "/" not in name.rstrip("/")
        }

    def _find(self, key: str) -> dict[str, RemoteEntry | None]:
        found: dict[str, RemoteEntry | None] = {}
        for name in self.names(key):
            if (entry := self.entry(inside := f"{key}/{name}".lstrip("/"))) and entry.is_folder:
                found |= {f"{name}/{below}": None for below in self.tree(inside)}
            elif entry:
                found[name] = entry
        return found

    def _get(self, key: str, start: int, stop: int) -> bytes:
        if key not in self._ignores_ranges:
            response, data = self._request(key, start, stop)
            if response.status == 206:
                return data
            self._ignores_ranges.add(key)
        with self._lock:
            file = self._downloaded(key, self.entry(key))
            file.seek(start)
            return file.read(stop - start)

    def _download(self, key: str, entry: RemoteEntry | None) -> IO[bytes]:
        """Download to a temporary file. `entry` only puts the version into the cache's key."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self._request(key, 0, 0, into=file)
        return file

    def _request(self, key: str, start: int, stop: int, into: Any = None) -> tuple[Any, bytes]:
        """The response, and its body if that is the range. With `into`, copy the file there."""
        import aiohttp
        from fsspec.asyn import sync

        fs, seconds = self.fs, self.location.limits.request_timeout
        headers = {"Accept-Encoding": "identity", **fs.kwargs.get("headers", {})}
        headers |= {} if into else {"Range": f"bytes={start}-{stop - 1}"}
        timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        arguments = fs.kwargs | {"headers": headers, "timeout": timeout, "raise_for_status": True}

        async def request() -> tuple[Any, bytes]:
            session = await fs.set_session()
            async with session.get(fs.encode_url(self.address(key)), **arguments) as response:
                if into:
                    async for data in response.content.iter_any():
                        into.write(data)
                elif response.status == 206:
                    if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                        raise OSError("the server sends other bytes than were asked for")
                    return response, await response.read()
                return response, b""

        for _ in range(1 if into else RANGE_TRIES):
            response, body = sync(fs.loop, request)
            if response.status == 206 or response.content_type == "text/html":
                break
        return response, body
