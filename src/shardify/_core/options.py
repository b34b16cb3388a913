"""How an option is declared, once, for the command line, the config file and Python."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from shardify._core import parsers
from shardify._core.errors import InputError


def declare_option(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    many = parse in (parsers.texts, parsers.assignments, parsers.terms)
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "many": many}
    )


def declare_flag(text: str) -> Any:
    return declare_option(False, parsers.flag, "", text)


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def pairs(items: tuple[str, ...]) -> dict[str, str]:
    """The NAME=VALUE items of an option, as a mapping."""
    return {name: value for name, _, value in (item.partition("=") for item in items)}


@dataclass(frozen=True)
class OptionGroup:
    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if (
                value is None
                or value is option.default
                or (isinstance(value, list | tuple) and not value)
            ):
                value = option.default
            else:
                try:
                    value = option.metadata["parse"](value)
                except ValueError as error:
                    raise InputError(
                        f"{flag_of(option.name)} must be {error}, not {value!r}."
                    ) from None
            object.__setattr__(self, option.name, value)

    def _exclusive(self, name: str, *others: str) -> None:
        for other in others:
            if getattr(self, name) and getattr(self, other):
                raise InputError(f"{flag_of(name)} and {flag_of(other)} conflict. Give only one.")
