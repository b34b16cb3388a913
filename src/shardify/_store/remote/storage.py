"""`Storage` for a URL. It turns ranges into requests, and failed requests into users' errors."""

import errno
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardify._core.errors import DamageError, InputError, warn
from shardify._core.location import HTTP, S3, RemoteError, RemoteLocation
from shardify._core.retries import RequestError
from shardify._store.remote.client import Client
from shardify._store.remote.event_loop import WHOLE, LoopClosedError, RangeRequest, RequestLoop
from shardify._store.storage import MANIFEST, Collect, Ranges, Storage, T

_MAX_REQUEST_BYTES = 4 << 20
"""A longer range is split, so that it comes over several connections."""
_MAX_MANIFEST_BYTES = 1 << 30
_TRIES_AT_DAMAGE = 3

_S3_REMEDY = (
    "Check the AWS credentials, or for a public bucket give storage_options={'anon': True} or set "
    "FSSPEC_S3_ANON=true."
)


def _client_for(location: RemoteLocation) -> Client:
    protocol = "::".join(location.protocols)
    if protocol in HTTP:
        from shardify._store.remote.http_client import HttpClient

        return HttpClient(location)
    if protocol in S3:
        from shardify._store.remote.s3_client import S3Client

        return S3Client(location)
    if protocol == "hf":
        from shardify._store.remote.hub_client import HubClient

        return HubClient(location)
    from shardify._store.remote.fsspec_client import FsspecClient

    return FsspecClient(location)


class RemoteStorage(Storage):
    """A shard set at a URL. Each process starts a `RequestLoop` of its own, at its first read."""

    gap = 16 << 10

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._location = RemoteLocation(url, options)
        self._arguments = url, dict(options)
        self._loops: dict[int, RequestLoop] = {}  # By process id.
        self._is_single_use = self._is_closed_for_good = self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, self._arguments

    def fresh(self) -> "RemoteStorage":
        # Once closed, the copy stays closed. Otherwise a loader's thread that is being stopped
        # could connect again.
        other = RemoteStorage(*self._arguments)
        other._is_single_use = True
        return other

    def url(self, path: str = "") -> str:
        return self._location.shown(path)

    def read_manifest(self) -> bytes:
        request = RangeRequest(MANIFEST, WHOLE, 0, _MAX_MANIFEST_BYTES)
        self._wait(self._loop(), [request])
        return b"".join(request.chunks)

    def fetch(self, ranges: Ranges) -> Collect:
        loop = self._loop()
        which, starts = ranges.which.tolist(), ranges.offsets.tolist()
        stops = (ranges.offsets + ranges.sizes).tolist()

        def requests_for(number: int) -> list[RangeRequest]:
            file, stop = ranges.files[which[number]], stops[number]
            return [
                RangeRequest(file.path, file.size, start, min(start + _MAX_REQUEST_BYTES, stop))
                for start in range(starts[number], stop, _MAX_REQUEST_BYTES)
            ]

        def collect(start: int, stop: int, out: np.ndarray) -> None:
            if ranges.sizes[start:stop].sum() > len(out):
                raise ValueError("the ranges do not fit the buffer")
            # A range that has been collected before is requested again.
            requests = [
                r for n in range(start, stop) for r in started.pop(n, None) or requests_for(n)
            ]
            self._wait(loop if loop.pid == os.getpid() else self._loop(), requests)
            at = 0
            for request in requests:
                for chunk in request.chunks:
                    out[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    at += len(chunk)
                request.chunks = []

        started = {number: requests_for(number) for number in range(len(starts))}
        try:
            loop.start([request for requests in started.values() for request in requests])
        except LoopClosedError:
            raise self._closed() from None
        return collect

    def retry_on_damage(self, read_and_check: Callable[[], T]) -> T:
        for _ in range(_TRIES_AT_DAMAGE - 1):
            try:
                return read_and_check()
            except DamageError:
                continue
        return read_and_check()

    def close(self) -> None:
        self._is_closed_for_good = self._is_single_use
        pid = os.getpid()
        if loop := self._loops.get(pid):
            loop.close()
            self._loops.pop(pid, None)

    def _loop(self) -> RequestLoop:
        """Return this process's loop. No lock guards it, since a fork could leave one held."""
        loop = self._loops.get(os.getpid())
        if loop is None:
            new = RequestLoop(_client_for(self._location))
            if (loop := self._loops.setdefault(new.pid, new)) is not new:
                new.close()
        if self._is_closed_for_good:
            self.close()
            raise self._closed()
        return loop

    def _wait(self, loop: RequestLoop, requests: list[RangeRequest]) -> None:
        try:
            failure = loop.wait(requests)
        except LoopClosedError:
            raise self._closed() from None
        if failure:
            raise self._error(*failure)
        if loop.ignores_range and not self._has_warned:
            self._has_warned = True
            warn(
                f"The server of {self.url()} ignores Range requests, so every read goes through "
                "its file from the start, which is slow. Serve the shards with one that honours "
                "them, or download them."
            )

    def _closed(self) -> RemoteError:
        return RemoteError(f"{self.url()} was closed while it was being read.")

    def _error(self, request: RangeRequest, failure: RequestError) -> Exception:
        """Return the user's error. It has no `__cause__`, which could quote credentials."""
        if failure.kind == "missing":
            if request.file_size == WHOLE:
                return InputError(
                    f"{self.url()} is not a shard set: it has no {MANIFEST}. Check the URL, or "
                    "upload the whole folder of a conversion there."
                )
            return self.damaged(request.path, "is missing")
        if failure.kind == "size":
            return self.damaged(request.path, failure.cause)
        is_s3 = self._location.protocols[-1] in S3
        if failure.kind == "refused" and is_s3:
            remedy = f"{_S3_REMEDY} Without s3:ListBucket, a missing object gives a 403 too."
        elif failure.kind == "refused":
            remedy = "Check the credentials in the URL or in storage_options."
        elif "AWS credentials" in failure.cause:
            remedy = _S3_REMEDY
        elif os.strerror(errno.EMFILE) in failure.cause:
            remedy = "Raise the limit on open files with `ulimit -n`, or close some."
        elif failure.kind == "invalid":
            remedy = "Check the URL and storage_options."
        else:
            remedy = (
                "Check the address, the network and the server. To wait longer, raise "
                "request_timeout or request_retries in storage_options."
            )
        cause = " ".join(self._location.without_secrets(failure.cause).split())
        return RemoteError(f"{self.url(request.path)} cannot be read: {cause}. {remedy}")
