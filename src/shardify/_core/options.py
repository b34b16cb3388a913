"""Declaring an option once, for the command line, the config file and Python.

An option is a field of an `OptionGroup`. The field's metadata holds its parser and its help:

    jobs: int = declare_option(1, parsers.whole(1), "N", "How many processes to use.")
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from shardify._core import parsers
from shardify._core.errors import InputError


def declare_option(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    """Return the dataclass field for an option. `text` is its help."""
    many = parse in (parsers.texts, parsers.assignments, parsers.terms)  # It can be repeated.
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "many": many}
    )


def declare_flag(text: str) -> Any:
    return declare_option(False, parsers.flag, "", text)


def flag_of(name: str) -> str:
    """Return an option's name on the command line: `shard_size` gives `--shard-size`."""
    return "--" + name.rstrip("_").replace("_", "-")


def pairs(items: tuple[str, ...]) -> dict[str, str]:
    """Turn an option's NAME=VALUE items into a dict."""
    return {name: value for name, _, value in (item.partition("=") for item in items)}


@dataclass(frozen=True)
class OptionGroup:
    """The base of dataclasses of options. It parses each value when the group is built."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_empty = isinstance(value, list | tuple) and not value
            if value is None or value is option.default or is_empty:
                value = option.default
            else:
                try:
                    value = option.metadata["parse"](value)
                except ValueError as error:
                    shown = value[0] if isinstance(value, list | tuple) and not value[1:] else value
                    raise InputError(
                        f"{flag_of(option.name)} must be {error}, not {shown!r}."
                    ) from None
            object.__setattr__(self, option.name, value)

    def _exclusive(self, name: str, *others: str) -> None:
        """Raise if the option `name` is given together with one of the `others`."""
        for other in others:
            if getattr(self, name) and getattr(self, other):
                raise InputError(f"{flag_of(name)} and {flag_of(other)} conflict. Give only one.")
