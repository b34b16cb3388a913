"""Parsers for the values of options, which may be typed text or Python objects.

A parser raises a ValueError that completes the sentence "--option must be ...". `whole`, `size` and
`choice` are not parsers themselves, but return one.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return os.fsdecode(value)


def texts(value: Any) -> tuple[str, ...]:
    """Parse one text or several, without repeats. A mapping gives KEY=VALUE items."""
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(map(text, items)))


def assignments(value: Any) -> tuple[str, ...]:
    items = texts(value)
    if not all(all(item.partition("=")) for item in items):
        raise ValueError("of the form NAME=VALUE")
    return items


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < float("inf"):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number, 0 or more")


def whole(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", str(value)) or not least <= int(value) < 2**63:
            raise ValueError(f"a whole number, {least} or more")
        return int(value)

    return parse


def amount(value: Any) -> float:
    """Parse a share of the samples, or a number of them."""
    parsed = number(value)
    if parsed >= 1 and parsed % 1:
        raise ValueError("a fraction below 1, or a whole number of samples")
    return parsed


def fraction(value: Any) -> float:
    if number(value) > 1:
        raise ValueError("a fraction from 0 to 1, such as 0.2 for 20%")
    return number(value)


def size(least: str) -> Callable[[Any], int]:
    """Return a parser for a number of bytes, such as `500MB` or `2GiB`."""

    def to_bytes(value: Any) -> int:
        match = re.fullmatch(
            r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower()
        )
        if not match:
            return -1
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)

    def parse(value: Any) -> int:
        if not to_bytes(least) <= to_bytes(value) < 2**62:
            raise ValueError(f"a size such as 500MB or 2GB, and at least {least}")
        return to_bytes(value)

    return parse


def choice(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def text_or_number(value: Any) -> str:
    return str(value) if isinstance(value, int | float) else text(value)


def terms(value: Any) -> tuple[str, ...]:
    """Like `texts`, but integers are accepted too, since a class may be named by a number."""
    items = value if isinstance(value, list | tuple) else [value]
    return texts([str(item) if isinstance(item, int) else item for item in items])


def blocks(value: Any) -> tuple[int, ...]:
    """Parse the lengths of the train, val, test and gap blocks."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    parts = [str(part).strip() for part in parts]
    if len(parts) != 4 or not all(part.isdecimal() for part in parts) or not int(parts[0]):
        raise ValueError("four whole numbers, TRAIN,VAL,TEST,GAP, such as 8,1,1,0")
    return tuple(map(int, parts))
