"""Requests to S3.

A window takes hundreds of requests, and an ordinary botocore call holds the GIL for milliseconds.
So each object's URL is presigned once, and its ranges are sent straight through the botocore
client's HTTP session, which has the user's proxies and certificates. If the server refuses such a
request, it is repeated as an ordinary call. That follows a bucket to its region, supports buckets
whose requester pays, and reports the cause of a refusal.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.loaders import create_loader

from shardify._core.location import RemoteLocation
from shardify._store.remote.client import (
    READ_BYTES,
    Client,
    Reply,
    RequestError,
    Span,
    range_header,
)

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
        self._presigned_urls: dict[str, str] = {}
        self._ordinary_calls = 0  # Since a presigned URL last worked.

    async def _connect(self) -> None:
        """Have s3fs turn the user's options into a botocore client that does not retry."""
        fs, timeout = self.file_system(), self.location.limits.request_timeout
        fs.cache_regions = False  # One client serves any region, by following redirects.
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
        self._botocore.meta.events.register("choose-signer.s3.GetObject", _presign_as_v4)

    def _recording(self, session_class: Any) -> type:
        """Return a subclass that stores its instance here. botocore has no public accessor."""
        client = self

        class RecordedSession(session_class):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                client._http_session = self

        return RecordedSession

    def _object(self, path: str) -> dict[str, str]:
        bucket, folder, _ = self._fs.split_path(self.location.url)
        return {"Bucket": bucket, "Key": f"{folder.rstrip('/')}/{path}".lstrip("/")}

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
        # When a URL expires, or the region is not yet known, every request in flight is refused
        # once. More refusals than that mean that the bucket takes no presigned URLs.
        if self._ordinary_calls > self.max_requests or self._http_session is None:
            return None
        if (url := self._presigned_urls.get(path)) is None:
            url = await self._botocore.generate_presigned_url("get_object", self._object(path))
            self._presigned_urls[path] = url
        request = AWSPreparedRequest("GET", url, range_header(span), None, True)
        response = (await self._http_session.send(request)).raw
        if response.status in (200, 206):
            self._ordinary_calls = 0
        elif RequestError.of_status(response.status).kind != "busy":
            response.release()
            return None
        return response

    async def _get_object(self, path: str, span: Span) -> dict[str, Any]:
        """Make an ordinary call, with those of the user's options that GetObject takes."""
        options = self._fs.s3_additional_kwargs | self._fs.req_kw
        known = self._botocore.meta.service_model.operation_model("GetObject").input_shape.members
        arguments = {name: value for name, value in options.items() if name in known}
        arguments |= self._object(path) | range_header(span)
        try:
            result = await self._botocore.get_object(**arguments)
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise RequestError.of_status(status, None if code.isdecimal() else code) from None
        self._presigned_urls.clear()  # They may have expired, or name the wrong region.
        self._ordinary_calls += 1
        return result

    async def close(self) -> None:
        if self._botocore is not None:
            await self._botocore.close()
