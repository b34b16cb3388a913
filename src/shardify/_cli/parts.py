"""What the commands share: the converter's options, grouped help, and how messages look."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import click

from shardify._core.errors import ShardifyWarning, log
from shardify._core.options import flag_of
from shardify._write.options import Options


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class GroupedCommand(click.Command):
    """Lists its options under their groups' titles."""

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
    """Add every option of `Options`. Values stay text, for `Options` to parse."""
    function = click.option("--config", metavar="FILE", help="Options from a TOML file.")(function)
    for _, group in reversed(list(Options.groups())):
        for option in reversed(fields(group)):
            about = option.metadata
            function = click.option(
                flag_of(option.name),
                option.name,
                cls=GroupedOption,
                group=group.__doc__,
                is_flag=not about["metavar"],
                multiple=about["many"],
                metavar=about["metavar"] or None,
                help=about["help"],
            )(function)
    return function


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Only those that the user typed."""
    return {name: value for name, value in options.items() if value not in (None, False, ())}


quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def speaking(quiet: bool = False) -> Iterator[None]:
    """Send notes and our warnings to standard error, as plain lines."""
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        with warnings.catch_warnings(action="always", category=ShardifyWarning):
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
