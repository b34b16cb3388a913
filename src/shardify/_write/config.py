"""Options from a TOML file."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, suggest
from shardify._tables.text import read_text
from shardify._write.options import Options

_PASTED = "\xa0\u2018\u2019\u201c\u201d"


def _name(key: str) -> str:
    name = key.strip().lstrip("-").lower().replace("-", "_")
    return "from_" if name == "from" else name


def _items(table: dict[str, Any], top: bool = True) -> Iterator[tuple[str, Any]]:
    """Tables only group options, but for those options that take NAME=VALUE pairs."""
    declared = Options.declared()
    for key, value in table.items():
        option = declared.get(_name(key))
        if top and isinstance(value, dict) and not (option and "=" in option.metadata["metavar"]):
            yield from _items(value, top=False)
        else:
            yield key, value


def read_config(path: Path) -> dict[str, Any]:
    """Keys are options, with `-` or `_`. Paths in it count from the working folder, as flags do."""
    text = read_text(path).replace("\r\n", "\n")
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = 'Write a line an option, as in label = "cell_type"'
        if set(text) & set(_PASTED):
            remedy += ", and retype its curly quotes and non-breaking spaces as plain ones"
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}.") from None
    given: dict[str, Any] = {}
    for key, value in _items(table):
        if _name(key) not in Options.declared():
            raise InputError(
                f"{path}: there is no option {key!r}. {suggest(key, Options.declared())}"
            )
        if _name(key) in given:
            raise InputError(f"{path} gives {key!r} twice. Keep one.")
        given[_name(key)] = value
    try:
        Options.of(**given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return given
