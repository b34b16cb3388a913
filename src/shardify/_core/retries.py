"""Why a request to a server failed, and when to try it again. Shards and inputs share this."""

import random
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Any, Literal

FailureKind = Literal["missing", "size", "refused", "invalid", "busy", "broken"]

RANGE_TRIES = 3
"""A server ignores `Range` if it does so this often in a row. A CDN may do it now and then."""

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
_LONGEST_ASKED_PAUSE = 600.0
_TRIES_AT_FIRST_CONTACT = 3
_JITTER = random.SystemRandom()  # It has no state for forked workers to share.


class RequestError(Exception):
    """Why a request failed. Only `busy` and `broken` are worth another try.

    The file is `missing` or has the wrong `size`. Access is `refused`. The URL or an option is
    `invalid`. The server is `busy`. The connection or the reply is `broken`.

    Attributes:
        status: The HTTP status, if the server has answered.
        asked_pause: For how many seconds the server asks to be left alone.
    """

    def __init__(
        self, kind: FailureKind, cause: str, status: int | None = None, asked_pause: float = 0
    ) -> None:
        super().__init__(kind, cause, status, asked_pause)
        self.kind, self.cause, self.status, self.asked_pause = kind, cause, status, asked_pause

    @property
    def is_temporary(self) -> bool:
        return self.kind in ("busy", "broken")

    @classmethod
    def of_status(
        cls, status: int, headers: Mapping[str, str] | None = None, name: str | None = None
    ) -> "RequestError":
        """Classify an HTTP status. `name` is S3's error code, if there is one."""
        cause = f"the server answers {status} {name or responses.get(status, '')}".strip()
        if status == 416:
            return cls("size", "is cut short", status)
        if status in (404, 410):
            return cls("invalid" if name == "NoSuchBucket" else "missing", cause, status)
        if status in (401, 403, 407) or name in ("ExpiredToken", "InvalidToken"):
            return cls("refused", cause, status)
        if status >= 500 or status in (408, 425, 429) or name == "RequestTimeout":
            return cls("busy", cause, status, _asked_pause(headers or {}))
        return cls("invalid", cause, status)

    @classmethod
    def of(cls, error: BaseException) -> "RequestError":
        """Classify an exception of any client library. The result keeps no reference to it."""
        if isinstance(error, RequestError):
            return cls(*error.args)
        if failure := _from_answer(error) or _from_answer(error.__cause__):
            return failure
        cause = f"{type(error).__name__}: {error}".rstrip(": .")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return cls("missing", cause, 404)
        # For a 403, gcsfs raises a plain OSError.
        if isinstance(error, PermissionError) or cause.startswith("OSError: Forbidden"):
            return cls("refused", cause, 403)
        is_mistake = isinstance(error, TypeError | ValueError | ImportError | NotImplementedError)
        if is_mistake or "Credentials" in type(error).__name__:
            return cls("invalid", cause)
        return cls("broken", cause)

    def pause(self, tries: int, retries: int, *, is_first_contact: bool) -> float | None:
        """Return the seconds to wait after the failure of try number `tries`, or None to give up.

        A server that has never answered is given up on soon: its address is probably mistyped.
        """
        if not self.is_temporary or tries > retries:
            return None
        if is_first_contact and self.status is None and tries >= _TRIES_AT_FIRST_CONTACT:
            return None
        doubling = min(_FIRST_PAUSE * 2 ** min(tries - 1, 20), _LONGEST_PAUSE)
        return self.asked_pause + doubling * _JITTER.uniform(0.5, 1)


def _from_answer(error: BaseException | None) -> RequestError | None:
    """Classify the server's answer, if the exception holds one."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict) and (meta := response.get("ResponseMetadata")):  # botocore
        code = response.get("Error", {}).get("Code", "")
        name = None if code.isdecimal() else code
        return RequestError.of_status(meta["HTTPStatusCode"], meta.get("HTTPHeaders"), name)
    # As aiohttp, Hugging Face and gcsfs give it.
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    # aiohttp gives the code 400 to a body that was cut short, which is worth another try.
    if not type(error).__module__.startswith("aiohttp"):
        status = status or getattr(error, "code", None)
    if not isinstance(status, int) or status < 400:
        return None
    headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    return RequestError.of_status(status, headers)


def _asked_pause(headers: Mapping[str, str]) -> float:
    """Return the seconds that `Retry-After` or else `RateLimit` asks for, or 0."""
    lower = {name.lower(): value.strip() for name, value in headers.items()}
    retry_after, seconds = lower.get("retry-after", ""), 0.0
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", retry_after):
        seconds = float(retry_after)
    elif until := _date(retry_after):
        # The server's own clock is the one that counts.
        seconds = (until - (_date(lower.get("date", "")) or datetime.now(UTC))).total_seconds()
    else:
        # Each quota reads like `"resolvers";r=0;t=55`: what remains, and when it is renewed.
        for quota in lower.get("ratelimit", "").split(","):
            numbers = dict(re.findall(r"; *([rt])=([0-9]{1,9})", quota))
            if not int(numbers.get("r", 0)):
                seconds = max(seconds, float(numbers.get("t", 0)))
    return min(max(seconds, 0), _LONGEST_ASKED_PAUSE)


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return date if date.tzinfo else date.replace(tzinfo=UTC)
    return None
