"""Requests to S3.

A window takes hundreds of requests, and an ordinary botocore call holds the GIL for milliseconds.
So each object's URL is presigned once, and its ranges are sent straight through the botocore
client's HTTP session, which has the user's proxies and certificates. If the server refuses such a
request, it is repeated as an ordinary call, which reports the cause.

A presigned URL is good only in the bucket's own region, and botocore presigns for the client's. So
once the server says that the region is wrong, a new client is made for the right one.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.loaders import create_loader

from shardify._core.location import RemoteLocation
from shardify._core.retries import RequestError
from shardify._store.remote.client import READ_BYTES, Client, Reply, Span, range_header

_WRONG_REGION = (301, 307, 400)
_regions: dict[tuple[str, str], str] = {}
"""The region that each endpoint has named for a bucket, so that later clients start there."""

_service_models = cache(create_loader)
"""One loader for all clients, so that each need not parse megabytes of botocore's JSON again."""


def _presign_as_v4(signature_version: Any, **_: Any) -> str | None:
    """Choose signature version 4. Older regions default to version 2, which new buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class S3Client(Client):
    def __init__(self, location: RemoteLocation) -> None:
        super().__init__(location)
        self._connecting = asyncio.Lock()
        self._fs: Any = None
        self._botocore: Any = None
        self._http_session: Any = None
        self._clients: list[Any] = []  # `_botocore`, and any that it has replaced.
        self._bucket = "", ""  # Its key in `_regions`.
        self._has_asked_region = False
        self._presigned_urls: dict[str, tuple[str, dict[str, str]]] = {}  # With their headers.
        self._last_signed_headers: dict[str, str] = {}
        self._ordinary_calls = 0  # Since a presigned URL last worked.

    async def _connect(self) -> None:
        await self._make_client(None)
        self._bucket = self._botocore.meta.endpoint_url, self._object("")["Bucket"]
        if region := _regions.get(self._bucket):
            await self._make_client(region)

    async def _make_client(self, region: str | None) -> None:
        """Have s3fs turn the user's options into a botocore client that does not retry."""
        fs, timeout = self.file_system(), self.location.limits.request_timeout
        fs.cache_regions = False
        if region:
            fs.client_kwargs = fs.client_kwargs | {"region_name": region}
            if ".amazonaws.com" in self._bucket[0]:
                # Otherwise botocore presigns for the global endpoint, which newer regions lack.
                fs.config_kwargs = {"s3": {"addressing_style": "virtual"}} | fs.config_kwargs
        fs.config_kwargs = config = {
            "max_pool_connections": self.max_requests,
            "retries": {"total_max_attempts": 1},
            "connect_timeout": timeout,
            "read_timeout": timeout,
        } | fs.config_kwargs
        session_class = config.get("http_session_cls", AIOHTTPSession)
        if issubclass(session_class, AIOHTTPSession):
            config["http_session_cls"] = self._recording(session_class)
        if fs.session is None:
            fs.session = AioSession(**fs.kwargs)
            fs.session.register_component("data_loader", _service_models())
        self._fs, self._botocore = fs, await fs.set_session()
        self._clients.append(self._botocore)
        self._presigned_urls.clear()
        self._botocore.meta.events.register("choose-signer.s3.GetObject", _presign_as_v4)
        self._botocore.meta.events.register("before-sign.s3.GetObject", self._keep_signed_headers)

    def _keep_signed_headers(self, request: Any, **_: Any) -> None:
        """Note the headers that options such as `requester_pays` add. All objects get the same."""
        if request.context.get("is_presign_request"):
            self._last_signed_headers = dict(request.headers.items())

    async def _find_region(self) -> None:
        """Ask once for the bucket's region, which HeadBucket names even if it is refused."""
        async with self._connecting:
            if self._has_asked_region:
                return
            try:
                answer = await self._botocore.head_bucket(Bucket=self._bucket[1])
            except exceptions.ClientError as error:
                if (failure := RequestError.of(error)).is_temporary:
                    raise failure from None
                answer = error.response
            if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
                _regions[self._bucket] = region
                await self._make_client(region)
            self._has_asked_region = True

    def _recording(self, session_class: Any) -> type:
        """Return a subclass that stores its instance here. botocore has no public accessor."""
        client = self

        class RecordedSession(session_class):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                client._http_session = self

        return RecordedSession

    def _object(self, path: str) -> dict[str, Any]:
        """Return GetObject's arguments, with those of the user's options that it takes."""
        bucket, folder, _ = self._fs.split_path(self.location.url)
        options = self._fs.s3_additional_kwargs | self._fs.req_kw
        known = self._botocore.meta.service_model.operation_model("GetObject").input_shape.members
        arguments = {name: value for name, value in options.items() if name in known}
        return arguments | {"Bucket": bucket, "Key": f"{folder.rstrip('/')}/{path}".lstrip("/")}

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        try:
            async with self._connecting:
                if self._botocore is None:
                    await self._connect()
            response = await self._get_presigned(path, span) if span else None
            result = await self._get_object(path, span) if response is None else {}
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise RequestError("invalid", str(error)) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            # This is retried: a machine's role comes from a service, which can fail briefly.
            raise RequestError("broken", "no AWS credentials were found") from None
        if response is not None:
            async with response:
                yield Reply.of(response.status, response.headers, response.content.readany)
            return
        meta, body = result["ResponseMetadata"], result["Body"]
        try:
            read = partial(body.read, READ_BYTES)
            yield Reply.of(meta["HTTPStatusCode"], meta["HTTPHeaders"], read)
        finally:
            body.close()

    async def _get_presigned(self, path: str, span: Span) -> Any:
        """Return aiohttp's response, or None if an ordinary call has to be made."""
        # When a URL expires, every request in flight is refused once. More refusals than that
        # mean that the bucket takes no presigned URLs.
        if self._ordinary_calls > self.max_requests or self._http_session is None:
            return None
        could_move = not self._has_asked_region
        url, headers = self._presigned_urls.get(path) or await self._presign(path)
        request = AWSPreparedRequest("GET", url, headers | range_header(span), None, True)
        response = (await self._http_session.send(request)).raw
        if response.status in (200, 206):
            self._ordinary_calls = 0
        elif not RequestError.of_status(response.status).is_temporary:
            response.release()
            if could_move and response.status in _WRONG_REGION:
                await self._find_region()
                return await self._get_presigned(path, span)
            return None
        return response

    async def _presign(self, path: str) -> tuple[str, dict[str, str]]:
        url = await self._botocore.generate_presigned_url("get_object", self._object(path))
        # Headers that were signed must be sent too. Others may have moved into the query.
        signed = parse_qs(urlsplit(url).query).get("X-Amz-SignedHeaders")
        headers = {
            name: value
            for name, value in self._last_signed_headers.items()
            if not signed or name.lower() in signed[0].split(";")
        }
        self._presigned_urls[path] = url, headers
        return url, headers

    async def _get_object(self, path: str, span: Span) -> dict[str, Any]:
        result = await self._botocore.get_object(**self._object(path), **range_header(span))
        self._presigned_urls.clear()  # They may have expired.
        self._ordinary_calls += 1
        return result

    async def close(self) -> None:
        for client in self._clients:
            await client.close()
