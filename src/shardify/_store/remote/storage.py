"""Bytes by name and range, from S3, HTTP or any other fsspec URL."""

import errno
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardify._core.errors import DamageError, warn
from shardify._store.remote.client import Client, Fault
from shardify._store.remote.event_loop import WHOLE, Closed, Link, RangeRequest
from shardify._store.remote.location import HTTP, S3, RemoteError, RemoteLocation
from shardify._store.storage import Fetch, Ranges, Storage, T

_PIECE_BYTES = 4 << 20
"""A longer range is split, so that it comes over several connections."""
_MOST_WHOLE_BYTES = 1 << 30
_TRIES_AT_DAMAGE = 3

_S3_ACCESS = (
    "Check the AWS credentials, or for a public bucket give storage_options={'anon': True} or set "
    "FSSPEC_S3_ANON=true."
)


def _client_for(place: RemoteLocation) -> Client:
    protocol = "::".join(place.protocols)
    if protocol in HTTP:
        from shardify._store.remote.http_client import HttpClient

        return HttpClient(place)
    if protocol in S3:
        from shardify._store.remote.s3_client import S3Client

        return S3Client(place)
    from shardify._store.remote.fsspec_client import AnyClient

    return AnyClient(place)


class RemoteStorage(Storage):
    """A shard set at a URL. Each process opens a link of its own, at its first read."""

    gap = 16 << 10

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._place = RemoteLocation(url, options)
        self._arguments = url, dict(options)
        self._links: dict[int, Link] = {}
        self._is_fresh = self._is_spent = self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, self._arguments

    def fresh(self) -> "RemoteStorage":
        """Once closed it stays so, or a thread that is being stopped could open it again."""
        other = RemoteStorage(*self._arguments)
        other._is_fresh = True
        return other

    def url(self, path: str = "") -> str:
        return self._place.shown(path)

    def read(self, path: str) -> bytes:
        piece = RangeRequest(path, WHOLE, 0, _MOST_WHOLE_BYTES)
        self._wait(self._link(), [piece])
        return b"".join(piece.chunks)

    def fetch(self, ranges: Ranges) -> Fetch:
        link = self._link()
        which, starts = ranges.which.tolist(), ranges.offsets.tolist()
        stops = (ranges.offsets + ranges.sizes).tolist()

        def pieces_of(number: int) -> list[RangeRequest]:
            file, stop = ranges.files[which[number]], stops[number]
            return [
                RangeRequest(file.path, file.size, start, min(start + _PIECE_BYTES, stop))
                for start in range(starts[number], stop, _PIECE_BYTES)
            ]

        def collect(first: int, last: int, out: np.ndarray) -> None:
            if ranges.sizes[first:last].sum() > len(out):
                raise ValueError("the ranges do not fit the buffer")
            pieces = [p for n in range(first, last) for p in started.pop(n, None) or pieces_of(n)]
            self._wait(link if link.pid == os.getpid() else self._link(), pieces)
            at = 0
            for piece in pieces:
                for chunk in piece.chunks:
                    out[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    at += len(chunk)
                piece.chunks = []

        started = {number: pieces_of(number) for number in range(len(starts))}
        try:
            link.start([piece for pieces in started.values() for piece in pieces])
        except Closed:
            raise self._closed() from None
        return collect

    def insist(self, attempt: Callable[[], T]) -> T:
        for _ in range(_TRIES_AT_DAMAGE - 1):
            try:
                return attempt()
            except DamageError:
                continue
        return attempt()

    def close(self) -> None:
        self._is_spent = self._is_fresh
        pid = os.getpid()
        if link := self._links.get(pid):
            link.close()
            self._links.pop(pid, None)

    def _link(self) -> Link:
        # There is no lock, since a fork could leave it held.
        link = self._links.get(os.getpid())
        if link is None:
            new = Link(_client_for(self._place))
            if (link := self._links.setdefault(new.pid, new)) is not new:
                new.close()
        if self._is_spent:
            self.close()
            raise self._closed()
        return link

    def _wait(self, link: Link, pieces: list[RangeRequest]) -> None:
        try:
            failure = link.wait(pieces)
        except Closed:
            raise self._closed() from None
        if failure:
            raise self._error(*failure)
        if link.ignores_ranges and not self._has_warned:
            self._has_warned = True
            warn(
                f"The server of {self.url()} ignores Range requests, so every read goes through "
                "its file from the start, which is slow. Serve the shards with one that honours "
                "them, or download them."
            )

    def _closed(self) -> RemoteError:
        return RemoteError(f"{self.url()} was closed while it was being read.")

    def _error(self, piece: RangeRequest, fault: Fault) -> Exception:
        """It has no `__cause__`, since other libraries' errors quote URLs and headers in full."""
        if fault.kind == "missing":
            if piece.file_size == WHOLE:
                return FileNotFoundError(self.url(piece.path))
            return self.damaged(piece.path, "is missing")
        if fault.kind == "size":
            return self.damaged(piece.path, fault.cause)
        is_s3 = self._place.protocols[-1] in S3
        if fault.kind == "refused" and is_s3:
            remedy = f"{_S3_ACCESS} Without s3:ListBucket, a missing object gives a 403 too."
        elif fault.kind == "refused":
            remedy = "Check the credentials in the URL or in storage_options."
        elif "AWS credentials" in fault.cause:
            remedy = _S3_ACCESS
        elif os.strerror(errno.EMFILE) in fault.cause:
            remedy = "Raise the limit on open files with `ulimit -n`, or close some."
        elif fault.kind == "invalid":
            remedy = "Check the URL and storage_options."
        else:
            remedy = (
                "Check the address, the network and the server. To wait longer, raise "
                "request_timeout or request_retries in storage_options."
            )
        cause = " ".join(self._place.scrubbed(fault.cause).split())
        return RemoteError(f"{self.url(piece.path)} cannot be read: {cause}. {remedy}")
