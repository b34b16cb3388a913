"""The `shardify` command: it picks the subcommand, and turns errors into one-line messages.

Each subcommand imports what it needs only when it runs, so that `--help` is quick.
"""

import difflib
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from shardify._cli import converting, reviewing
from shardify._cli.common import format_groups
from shardify._core.errors import ShardifyError
from shardify._core.system_errors import TemporaryError, permission_message, raise_if_temporary
from shardify._core.urls import remote_access

_EXAMPLES = """\b
Examples:
  shardify atlas.h5ad out/
  shardify 'atlas/*.h5ad' out/ --encoding packed --val 0.1 --split-by donor_id
  shardify more.h5ad out/ --append
  shardify inspect atlas.h5ad --label cell_type
  shardify verify out/
"""


class _DefaultToConvert(click.Group):
    """A group of commands in which `convert` is the default, and need not be typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            word = args[0]
            close = difflib.get_close_matches(word, self.commands, 1, 0.8)
            if close and word.isalpha() and not Path(word).exists():
                ctx.fail(f"There is no command or input {word!r}. Did you mean {close[0]!r}?")
            args = ["convert", *args]
        return super().parse_args(ctx, args or ["--help"])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In our order, where click would sort them.

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("shardify", "INPUT... OUT [OPTIONS]")
        formatter.write_usage("shardify", "COMMAND [ARGS]...", prefix="   or: ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        format_groups(converting.convert, ctx, formatter)


@click.group(
    cls=_DefaultToConvert,
    commands=[converting.convert, *reviewing.COMMANDS, *converting.OTHER_COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EXAMPLES,
)
@click.version_option(package_name="shardify", message="shardify %(version)s")
def cli() -> None:
    """Convert imbalanced data into class-partitioned WebDataset shards.

    INPUT is a file, a folder, a pattern or @list.txt. OUT is a new or empty folder.
    """


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class names may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with remote_access(None):
            cli.main(args, "shardify", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as stop:
        if isinstance(stop.__cause__, EOFError):
            # Click takes any EOFError for a Ctrl-D at a prompt, and we have no prompt.
            _fail(f"A file ends early ({stop.__cause__}). Copy or write it again.")
        click.echo("Stopped. A conversion carries on when the same command is run again.", err=True)
        sys.exit(130)
    except MemoryError:
        _fail(
            "Out of memory. Allow the process more, or when converting, lower --memory or --jobs."
        )
    except ShardifyError as error:
        _fail(error)
    except (OSError, ImportError, RuntimeError) as error:
        try:
            raise_if_temporary(error)
        except TemporaryError as temporary:
            _fail(temporary)
        if not isinstance(error, OSError):
            raise
        _fail(permission_message(error) or error)


def _fail(cause: object) -> NoReturn:
    click.echo(f"Error: {cause}", err=True)
    sys.exit(1)
