"""The commands that only read a shard set: inspect, verify, export, report and bench."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardify._cli.common import (
    GroupedCommand,
    conversion_options,
    json_option,
    print_messages,
    quiet_option,
    typed_options,
)
from shardify._core.errors import InputError, ShardifyError
from shardify._core.options import flag_of
from shardify._core.units import counted

if TYPE_CHECKING:
    from shardify._store.shard_set import ShardSet

_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")


def show_preview(preview: dict[str, Any], as_json: bool) -> int:
    """Print what a conversion would do, and return the exit status."""
    from shardify._review.summary import as_text

    if as_json:
        click.echo(json.dumps(preview, indent=2))
    else:
        if "samples" in preview:
            click.echo(f"Converting would write:\n{as_text(preview, table=True)}")
        for problem in preview["problems"]:
            click.echo(f"Problem: {problem}")
    return 1 if preview["problems"] else 0


def _checked_path(name: str, overwrite: bool, shards: "ShardSet") -> Path:
    """Return the path for a file made from `shards`, or raise if it must not be written."""
    from shardify._store.shard_set import catalog_of
    from shardify._write.protection import check_is_not_part_of

    path = Path(name)
    root = Path(shards.path.removeprefix("file://"))
    check_is_not_part_of(path, root, catalog_of(shards).manifest)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{name} cannot be written. Name a file in a folder that exists.")
    if path.exists() and not overwrite:
        raise InputError(f"{name} exists. Add --overwrite to replace it.")
    return path


def _is_input_url(text: str) -> bool:
    """Whether a URL names inputs. It is taken for a shard set unless the server shows otherwise."""
    from shardify._core.urls import is_url
    from shardify._sources.paths import expand
    from shardify._store.storage import MANIFEST

    if not is_url(text):
        return False
    if re.search(r"[*{]|\.(h5ad|h5|gz|parquet)$", text.partition("?")[0]):
        return True
    try:
        path = expand(text)[0]
        return path.is_file() or not (path / MANIFEST).is_file()
    except ShardifyError:
        return False  # A shard set needs no right to list, and a chained URL is never an input.


@click.command(
    cls=GroupedCommand, short_help="Show a shard set, or what converting inputs would do."
)
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@conversion_options
@json_option
def inspect(paths: Sequence[str], as_json: bool, **options: Any) -> None:
    """For a shard set, show what is in it. For inputs, show what converting them would do."""
    from shardify._review.summary import as_text, joining_advice, summarize
    from shardify._store.shard_set import catalog_of, is_shard_set, open_shard_set

    if len(paths) > 1 or not is_shard_set(paths[0]) or _is_input_url(paths[0]):
        from shardify._convert import preview

        with print_messages():
            sys.exit(show_preview(preview(list(paths), None, **typed_options(options)), as_json))
    if typed := list(typed_options(options)):
        raise click.UsageError(f"{flag_of(typed[0])} is for inputs, and this is a shard set.")
    shards = open_shard_set(paths[0])
    summary = summarize(catalog_of(shards).manifest)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        click.echo(f"{shards.path}\n{as_text(summary, table=True)}")
        if advice := joining_advice(catalog_of(shards).manifest, shards.path):
            click.echo(f"\n{advice}")


@click.command(short_help="Check every byte of a shard set.")
@click.argument("out")
@json_option
def verify(out: str, as_json: bool) -> None:
    """Check every byte of OUT, a folder or a URL. Exits with 1 and names each damaged file."""
    from shardify._review.verify import verify
    from shardify._store.shard_set import open_storage

    checked, damaged = verify(storage := open_storage(out, None))
    if as_json:
        click.echo(json.dumps({"ok": not damaged, "files": checked, "damaged": damaged}, indent=2))
    elif damaged:
        click.echo("\n".join(damaged.values()))
        click.echo(f"Damaged: {len(damaged):,} of {counted(checked, 'file')}.")
    else:
        click.echo(f"All {checked:,} files of {storage.url()} are whole.")
    sys.exit(1 if damaged else 0)


@click.command(short_help="Write a shard set back to AnnData.")
@click.argument("out")
@click.argument("file", metavar="FILE.h5ad")
@click.option("--where", metavar="EXPR", help="Only the cells whose obs satisfy this.")
@click.option(
    "--split", "splits", metavar="NAME", multiple=True, help="Only this split. Repeatable."
)
@click.option("--memory", metavar="SIZE", default="2GB", help="The memory budget. Default: 2GB.")
@_overwrite_option
@quiet_option
def export(out: str, file: str, memory: Any, overwrite: bool, quiet: bool, **choice: Any) -> None:
    """Write the cells of OUT to an h5ad file, in the inputs' order, with their obs and var."""
    from shardify._review.export.writer import export
    from shardify._store.shard_set import open_shard_set
    from shardify._write.options import RunOptions

    with print_messages(quiet):
        run, shards = RunOptions(memory=memory), open_shard_set(out)
        path = _checked_path(file, overwrite, shards)
        cells = export(shards, path, run=run, quiet=quiet, **choice)
    if not quiet:
        click.echo(f"Wrote {counted(cells, 'cell')} to {file}")


@click.command(short_help="Write one page of plots.")
@click.argument("out")
@click.argument("file", metavar="FILE.html")
@_overwrite_option
def report(out: str, file: str, overwrite: bool) -> None:
    """Write one self-contained page that shows what is in OUT."""
    from shardify._review.report.writer import write_report
    from shardify._store.shard_set import open_shard_set

    with print_messages():
        write_report(shards := open_shard_set(out), _checked_path(file, overwrite, shards))
    click.echo(f"Wrote {file}")


@click.command(short_help="Measure the loader's and the disk's rates.")
@click.argument("out")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=5.0,
    metavar="N",
    help="The longest that each measurement takes. Default: 5.",
)
@click.option(
    "--batch-size", type=click.IntRange(1), default=256, metavar="N", help="Default: 256."
)
def bench(out: str, seconds: float, batch_size: int) -> None:
    """Time shuffled loading from OUT, cold and warm. This drops its tars from the page cache."""
    from shardify._cli.bench import rates
    from shardify._store.shard_set import open_shard_set

    for title, rate in rates(open_shard_set(out), seconds, batch_size):
        click.echo(f"{title:<17} {rate}")


COMMANDS = [inspect, verify, export, report, bench]
