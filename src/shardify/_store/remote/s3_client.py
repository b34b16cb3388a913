"""Requests to S3.

botocore spends milliseconds on each call, with the GIL held, and a window takes hundreds. So an
object's URL is presigned once, and its ranges go straight through the client's own HTTP session,
with its proxies and certificates. Whatever the server turns down is asked again as an ordinary
call, which follows a bucket to its region, pays for requests and knows the cause of a refusal.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.loaders import create_loader

from shardify._store.remote.client import READ_BYTES, Client, Fault, Reply, Span, range_header
from shardify._store.remote.location import RemoteLocation

_service_models = cache(create_loader)
"""Shared, the loader spares each new client the parsing of megabytes of JSON."""


def _presign_as_v4(signature_version: Any, **_: Any) -> str | None:
    """Older regions default to version 2, which new buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class S3Client(Client):
    def __init__(self, place: RemoteLocation) -> None:
        super().__init__(place)
        self._fs: Any = None
        self._client: Any = None
        self._urls: dict[str, str] = {}
        self._misses = 0

    async def _connect(self) -> None:
        if self._fs is None:
            fs, timeout = self.file_system(), self.place.limits.request_timeout
            fs.retries = 1
            fs.config_kwargs = {
                "max_pool_connections": self.most_requests,
                "retries": {"total_max_attempts": 1},
                "connect_timeout": timeout,
                "read_timeout": timeout,
            } | fs.config_kwargs
            if fs.session is None:
                fs.session = AioSession(**fs.kwargs)
                fs.session.register_component("data_loader", _service_models())
            self._fs = fs
        self._client = await self._fs.set_session()
        self._client.meta.events.register(
            "choose-signer.s3.GetObject", _presign_as_v4, unique_id="shardify"
        )

    def _object(self, path: str) -> dict[str, str]:
        bucket, folder, _ = self._fs.split_path(self.place.url)
        return {"Bucket": bucket, "Key": f"{folder.rstrip('/')}/{path}".lstrip("/")}

    @asynccontextmanager
    async def get(self, path: str, span: Span) -> AsyncIterator[Reply]:
        try:
            if self._client is None:
                await self._connect()
            response = await self._presigned(path, span) if span else None
            got = await self._call(path, span) if response is None else {}
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise Fault("invalid", str(error)) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            # Not final: a machine's role comes from a service, which may miss a beat.
            raise Fault("broken", "no AWS credentials were found") from None
        if response is not None:
            async with response:
                yield Reply.of(response.status, response.headers, response.content.readany)
            return
        meta, body = got["ResponseMetadata"], got["Body"]
        try:
            yield Reply.of(
                meta["HTTPStatusCode"], meta["HTTPHeaders"], partial(body.read, READ_BYTES)
            )
        finally:
            body.close()

    async def _presigned(self, path: str, span: Span) -> Any:
        """aiohttp's response, or None where an ordinary call has to be made."""
        session = self._client._endpoint.http_session
        # One round of misses is a URL that has expired, or a region that was not yet known.
        if self._misses > self.most_requests or not isinstance(session, AIOHTTPSession):
            return None
        if (url := self._urls.get(path)) is None:
            url = await self._client.generate_presigned_url("get_object", self._object(path))
            self._urls[path] = url
        request = AWSPreparedRequest("GET", url, range_header(span), None, True)
        response = (await session.send(request)).raw
        if response.status in (200, 206):
            self._misses = 0
        elif Fault.of_status(response.status).kind != "busy":
            response.release()
            return None
        return response

    async def _call(self, path: str, span: Span) -> dict[str, Any]:
        try:
            got = await self._fs._call_s3("get_object", **self._object(path), **range_header(span))
        except OSError as error:
            if not isinstance(error.__cause__, exceptions.ClientError):
                raise
            answer = error.__cause__.response
            name = answer["Error"].get("Code", "")
            status = answer["ResponseMetadata"]["HTTPStatusCode"]
            raise Fault.of_status(status, None if name.isdecimal() else name) from None
        self._urls.clear()
        self._misses += 1
        return got

    async def close(self) -> None:
        if self._client is not None:
            await self._fs._s3creator.__aexit__(None, None, None)
