"""What the commands share: the options of a conversion, grouped help, and printing messages."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import click

from shardify._core.errors import ShardifyWarning, log, log_to_stderr
from shardify._core.options import flag_of
from shardify._write.options import Options


class GroupedOption(click.Option):
    """An option that knows the title under which `--help` lists it."""

    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose `--help` lists its options under their groups' titles."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        format_groups(self, ctx, formatter)


def format_groups(
    command: click.Command, ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    groups: dict[str, list[tuple[str, str]]] = {}
    for parameter in command.get_params(ctx):
        if record := parameter.get_help_record(ctx):
            groups.setdefault(getattr(parameter, "group", "General"), []).append(record)
    for title, records in groups.items():
        with formatter.section(title):
            formatter.write_dl(records)


def conversion_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--config` and every option of `Options`. Values stay text, for `Options` to parse."""
    function = click.option("--config", metavar="FILE", help="Options from a TOML file.")(function)
    for _, group in reversed(list(Options.groups())):
        for option in reversed(fields(group)):
            metadata = option.metadata
            function = click.option(
                flag_of(option.name),
                option.name,
                cls=GroupedOption,
                group=group.__doc__,
                is_flag=not metadata["metavar"],
                multiple=metadata["many"],
                metavar=metadata["metavar"] or None,
                help=metadata["help"],
            )(function)
    return function


def typed_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return only the options that the user typed."""
    return {name: value for name, value in options.items() if value not in (None, False, ())}


quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def print_messages(quiet: bool = False) -> Iterator[None]:
    """Print warnings, and notes unless `quiet`, on standard error as plain lines."""
    with (
        log_to_stderr(logging.WARNING if quiet else logging.INFO),
        warnings.catch_warnings(action="always", category=ShardifyWarning),
    ):
        warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
        yield
