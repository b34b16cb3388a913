"""A URL and its storage options: checking them, and keeping credentials out of messages."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any
from urllib.parse import quote, unquote

from shardify._core.errors import InputError, MissingExtraError, ShardifyError, require
from shardify._core.public import public

HTTP = ("http", "https")
S3 = ("s3", "s3a")

# Matches `user:password@`. The second form is a password with an unescaped slash, which must not
# be confused with `host:port/`.
_USER_INFO = re.compile(r"(?<=://)([^/?#]*|[^/:@\[]*:(?!:|\d*[/?])[^@]*)@")
_QUERY = re.compile(r"(://[^?]*)\?([^\s'\"]*)")
_PUBLIC_OPTIONS = ("endpoint_url", "region_name", "profile", "host")
_SHORTEST_SECRET = 4


@public
class RemoteError(ShardifyError):
    """A server cannot be reached, keeps failing or refuses access. Its files may be intact."""


@dataclass(frozen=True)
class RequestLimits:
    """The keys of `storage_options` that are shardify's own. The others go to fsspec."""

    request_timeout: float = 30.0
    request_retries: int = 12
    requests_in_flight: int = 96

    def __post_init__(self) -> None:
        timeout, retries = self.request_timeout, self.request_retries
        count = self.requests_in_flight
        for name, is_valid, wanted in [
            ("request_timeout", isinstance(timeout, Real) and 0 < timeout < math.inf, "above 0"),
            ("request_retries", isinstance(retries, Integral) and retries >= 0, "0, 1, 2 or more"),
            ("requests_in_flight", isinstance(count, Integral) and count >= 1, "1, 2 or more"),
        ]:
            if not is_valid:
                raise InputError(
                    f"storage_options[{name!r}] is a number, {wanted}, not {getattr(self, name)!r}."
                )


def _secrets(value: Any) -> Iterator[str]:
    """Yield every string in nested options that may be secret, also decoded and word by word."""
    if isinstance(value, Mapping):
        yield from _secrets([item for name, item in value.items() if name not in _PUBLIC_OPTIONS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)
    elif isinstance(value, str):
        yield from (value, unquote(value), *value.split())


class RemoteLocation:
    """Where remote files are. The constructor checks what it can without a request.

    fsspec can chain several links into one URL: `zip://out::s3://bucket/atlas.zip` has the
    `protocols` zip and s3. The last link is the one that reaches a server.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if not isinstance(options, Mapping):
            raise InputError(f"storage_options is a dict, not {type(options).__name__}.")
        ours = [field.name for field in fields(RequestLimits)]
        self.limits = RequestLimits(**{name: options[name] for name in ours if name in options})
        self.options = {name: value for name, value in options.items() if name not in ours}
        scheme, _, rest = url.partition("://")
        self.url = f"{scheme.lower()}://{rest}"
        links = re.split(r"::(?=[A-Za-z][A-Za-z0-9+.-]*(?:::|://))", self.url)
        self.protocols = [re.split("::|://", link)[0] for link in links]
        self._shown = [_USER_INFO.sub("", link).partition("?")[0] for link in links]
        self._require_packages()
        if self.protocols[-1] in S3 and _USER_INFO.search(links[-1]):
            raise InputError(
                f"{self.shown()} has keys in its URL, where S3 does not take them. Set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give storage_options="
                "{'key': ..., 'secret': ...}."
            )
        if self.protocols[-1] in HTTP and any(
            re.search("[/?#]", user) for user in _USER_INFO.findall(links[-1])
        ):
            raise InputError(
                f"The password for {self.shown()} has a '/', '?' or '#'. Write it as %2F, %3F "
                "or %23."
            )

    def _require_packages(self) -> None:
        purpose = f"Reading {self.shown()}"
        fsspec = require("fsspec", "remote", purpose)
        for protocol in self.protocols:
            if protocol in HTTP + S3:
                require("s3fs" if protocol in S3 else "aiohttp", "remote", purpose)
            try:
                fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                raise MissingExtraError(f"{purpose} needs another package. {error}") from error
            except ValueError:
                raise InputError(
                    f"{self.shown()} starts with {protocol!r}, which fsspec does not know. Use "
                    "s3://, https://, or one of fsspec.available_protocols()."
                ) from None

    def shown(self, path: str = "") -> str:
        """Return a file's URL without user, password or query."""
        links = list(self._shown)
        first = next(number for number, link in enumerate(links) if "://" in link)
        scheme, _, folder = links[first].partition("://")
        inside = quote(path) if scheme in HTTP else path
        links[first] = f"{scheme}://" + "/".join(filter(None, (folder.rstrip("/"), inside)))
        return "::".join(links)

    def without_secrets(self, text: str) -> str:
        """Remove from another library's message whatever may be secret in the URL or options."""
        users = [user.split(":", 1) for user in _USER_INFO.findall(self.url)]
        queries = [re.findall(r"=([^&]+)", query) for _, query in _QUERY.findall(self.url)]
        text = _QUERY.sub(r"\1", _USER_INFO.sub("", text))
        for secret in sorted(_secrets([self.options, users, queries]), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text
