"""The options of a conversion, and how they are read from arguments and from a config file.

Each option is declared once, in a group, for the command line, the config file and `convert`.
The groups about inputs, labels, genes, filters and splits are declared by the layers that use
them. This module imports nothing heavy at the top, because `--help` is built from it.
"""

import contextlib
import os
import tomllib
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from shardify._core import parsers
from shardify._core.errors import InputError, suggest
from shardify._core.home import expand_home
from shardify._core.options import OptionGroup, declare_flag, declare_option
from shardify._resolve.options import ResolveOptions

_LATER_OPTIONS = {
    "indices",
    "var",
    "cells_in",
    "obsp",
    "modality",
    "obs_table",
    "obs_alias",
    "gene_map",
    "train_where",
    "combination_separator",
}
"""The options that release 0.1 lacks. They are recorded only if they are used, so that a command
that works in that release writes the same manifest, and that release can append to the result."""

_NOT_OPTIONS = ("inherited_files", "inherits_splits")

_PASTED_CHARACTERS = "\xa0\u2018\u2019\u201c\u201d"
"""The non-breaking space and the curly quotes that come with text from a word processor."""


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """Output"""

    encoding: str | None = declare_option(
        None,
        parsers.choice("plain", "packed"),
        "plain|packed",
        "packed (recommended) is a third of the size. plain (default) reads without shardify.",
    )
    shard_size: int = declare_option(
        256_000_000, parsers.size("10KB"), "SIZE", "The largest size of a tar. Default: 256MB."
    )
    seed: int = declare_option(
        0, parsers.whole(0), "N", "Seeds the splits and the stored order. Default: 0."
    )


@dataclass(frozen=True)
class RunOptions(OptionGroup):
    """Running"""

    overwrite: bool = declare_flag("Replace the shard set in OUT, once the new one is complete.")
    append: bool = declare_flag("Add the inputs to the shard set in OUT.")
    jobs: int | None = declare_option(
        None, parsers.whole(1), "N", "The number of threads. Default: every usable core."
    )
    memory: int = declare_option(
        2_000_000_000, parsers.size("500MB"), "SIZE", "The memory budget. Default: 2GB."
    )
    tmp: str | None = declare_option(
        None, parsers.text, "DIR", "The folder for temporary files. Default: inside OUT."
    )
    scheduler: str | None = declare_option(
        None, parsers.text, "ADDRESS", "Run on this Dask scheduler."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("overwrite", "append")


@dataclass(frozen=True)
class Options(ResolveOptions):
    """All the groups of options. The manifest records every group except `run`."""

    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)

    @classmethod
    def groups(cls) -> Iterator[tuple[str, Any]]:
        """Yield the name and the class of each group."""
        return ((g.name, g.default_factory) for g in fields(cls) if g.name not in _NOT_OPTIONS)

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        """Return the declaration of every option, by its name."""
        return {option.name: option for _, group in cls.groups() for option in fields(group)}

    @classmethod
    def of(cls, /, **values: Any) -> "Options":
        """Parse options that are given by name, as `convert` takes them, into their groups."""
        if unknown := sorted(values.keys() - cls.declared().keys()):
            name = unknown[0]
            raise InputError(f"There is no option {name!r}. {suggest(name, cls.declared())}")
        groups = {
            name: group(**{o.name: values[o.name] for o in fields(group) if o.name in values})
            for name, group in cls.groups()
        }
        return cls(**groups)

    def flat(self, *, run: bool = True) -> dict[str, Any]:
        """Return each option's value by its name, ready for JSON, with or without `run`."""
        groups = [getattr(self, name) for name, _ in self.groups() if run or name != "run"]
        values = {o.name: getattr(group, o.name) for group in groups for o in fields(group)}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def recorded(self) -> dict[str, Any]:
        """Return the options as a manifest holds them."""
        values = self.flat(run=False)
        return {name: v for name, v in values.items() if v or name not in _LATER_OPTIONS}

    def for_job(self) -> dict[str, Any]:
        """Return the options as a job file holds them."""
        return self.recorded() | self.inheritance()

    def inheritance(self) -> dict[str, Any]:
        """Return the attributes that are not options, as far as they are set."""
        return {name: value for name in _NOT_OPTIONS if (value := getattr(self, name))}

    def files(self) -> list[str]:
        """Return the files and folders that the options name, and that exist."""
        return [path for _, path in self.named_paths() if _existing(path)]

    def with_absolute_paths(self) -> "Options":
        """Make `files` absolute, so that a task or a later append may run in any folder."""
        values = self.flat()
        for name in dict(self.named_paths()):
            value = values[name]
            if isinstance(value, str):
                values[name] = _existing(value) or value
            elif _takes_pairs(name):
                items = (item.partition("=") for item in value)
                values[name] = [f"{key}={_existing(path) or path}" for key, _, path in items]
            else:
                values[name] = [_existing(path) or path for path in value]
        return Options.of(**values)


def _existing(name: str) -> str | None:
    """Return the absolute path of `name`, or None if there is no such file or folder."""
    # No shell expands a `~` that comes from Python, from a config file or from COL=FILE.
    path = str(expand_home(name).absolute())
    return path if os.path.exists(path) else None  # noqa: PTH110


def _takes_pairs(name: str) -> bool:
    """Whether `name` is an option whose values have the form NAME=VALUE."""
    option = Options.declared().get(name)
    return option is not None and "=" in option.metadata["metavar"]


def with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Add to the `given` options each of `defaults` that they neither set nor conflict with."""
    Options.of(**given)  # An error in these must be raised, and not taken for a conflict.
    merged = dict(given)
    for name, value in defaults.items():
        if name not in given:
            with contextlib.suppress(InputError):
                Options.of(**merged, **{name: value})
                merged[name] = value
    return merged


def read_config(path: Path) -> dict[str, Any]:
    """Return the options in a TOML file. Relative paths in it start at the working folder."""
    from shardify._tables.text import read_text

    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = 'Write one option on each line, as in label = "cell_type"'
        if set(text) & set(_PASTED_CHARACTERS):
            remedy += ", and retype its curly quotes and non-breaking spaces as plain ones"
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}.") from None
    values, declared = dict[str, Any](), Options.declared()
    for key, value in _config_items(table):
        name = _option_name(key)
        if name not in declared:
            raise InputError(f"{path}: there is no option {key!r}. {suggest(key, declared)}")
        if name in values:
            raise InputError(f"{path} gives {key!r} twice. Keep one.")
        values[name] = value
    try:
        Options.of(**values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def _config_items(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the options of a config file, including those that a [section] groups."""
    for key, value in table.items():
        if isinstance(value, dict) and not _takes_pairs(_option_name(key)):
            yield from value.items()
        else:
            yield key, value


def _option_name(key: str) -> str:
    """Turn a key such as `shard-size` or `--Shard-Size` into `shard_size`."""
    name = key.strip().lstrip("-").lower().replace("-", "_")
    return "from_" if name == "from" else name
