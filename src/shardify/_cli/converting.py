"""The commands that write to a shard set: convert, annotate, stats, and a job array's steps."""

import contextlib
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from shardify._cli.common import (
    GroupedCommand,
    conversion_options,
    print_messages,
    quiet_option,
    typed_options,
)
from shardify._core import urls
from shardify._core.errors import InputError, warn
from shardify._core.options import flag_of
from shardify._core.units import counted

_paths = click.argument("paths", nargs=-1, metavar="INPUT... OUT")


def _inputs_and_out(paths: Sequence[str]) -> tuple[list[str], str]:
    if len(paths) < 2:
        raise click.UsageError(
            "Give the inputs and then the output folder: shardify atlas.h5ad out/"
        )
    return list(paths[:-1]), paths[-1]


@contextlib.contextmanager
def _suggesting_label(words: Sequence[str], options: dict[str, Any]) -> Iterator[None]:
    """If no column is the obvious label, add to the error the same command with a label."""
    from shardify._resolve.labels.choice import NoLabelError

    try:
        yield
    except NoLabelError as error:
        typed = ["shardify", *words]
        for name, value in typed_options(options).items():
            for item in value if isinstance(value, tuple) else [value]:
                typed += [flag_of(name)] if item is True else [flag_of(name), item]
        typed += ["--label", error.candidates[0]] if error.candidates else ["--no-label"]
        shown = shlex.join(map(urls.without_credentials, typed))
        raise InputError(f"{error}\nFor example:\n  {shown}") from None


def _closing_summary(out: str) -> None:
    """Print what the finished shard set holds, and a line of Python that loads it."""
    from shardify._review.summary import as_text, summarize
    from shardify._store.shard_set import catalog_of, open_shard_set

    summary = summarize(catalog_of(open_shard_set(out)).manifest)
    ratios = ', ratios="balanced"' if len(summary["classes"]) > 1 else ""
    split = "" if "train" in summary["splits"] else ', split="all"'
    click.echo(f"Wrote {out}\n{as_text(summary)}\nLoad it with:")
    click.echo(f"  from shardify import wds_loader; loader = wds_loader({out!r}{split}{ratios})")


@click.command(cls=GroupedCommand, short_help="Convert INPUT... into OUT. This is the default.")
@_paths
@conversion_options
@click.option("--dry-run", is_flag=True, help="Print what would be done, and every problem found.")
@quiet_option
def convert(paths: Sequence[str], dry_run: bool, quiet: bool, **options: Any) -> None:
    """Convert files, folders, patterns or an @list.txt into the folder OUT.

    If it is stopped, the same command carries on from the tasks that had finished.
    """
    from shardify import _convert
    from shardify._cli.reviewing import show_preview

    inputs, out = _inputs_and_out(paths)
    with print_messages(quiet), _suggesting_label(paths, options):
        if dry_run:
            sys.exit(show_preview(_convert.preview(inputs, out, **typed_options(options)), False))
        _convert.convert(inputs, out, quiet=quiet, **typed_options(options))
    if not quiet:
        _closing_summary(out)


@click.command(short_help="Add or replace obs columns, without touching a tar.")
@click.argument("out")
@click.argument("table")
@click.option("--on", metavar="COL", help="Join on this obs column, in place of samples' names.")
@quiet_option
def annotate(out: str, table: str, on: str | None, quiet: bool) -> None:
    """Store the columns of TABLE, a CSV, TSV or parquet file, in the obs of OUT.

    It is atomic, and does not disturb a loader that is running.
    """
    from shardify import _annotate

    with print_messages(quiet):
        _annotate.annotate(out, table, on, quiet=quiet)
    if not quiet:
        click.echo(f"Annotated {out}")


@click.command(short_help="Compute gene statistics, and store them.")
@click.argument("out")
@click.option(
    "--batch", metavar="COL", help="Also rank variable genes within this column's values."
)
def stats(out: str, batch: str | None) -> None:
    """Compute gene statistics from the training split, and store them in OUT.

    Without them, each process that asks for variable genes or medians computes its own.
    """
    from shardify._write.output_folder import OutputFolder
    from shardify._write.statistics import store_statistics

    with print_messages(quiet=True):
        store_statistics(OutputFolder(out), batch)
    click.echo(f"Stored gene statistics in {out}")


@click.command(cls=GroupedCommand, short_help="Job arrays, step 1: plan a conversion.")
@_paths
@conversion_options
def plan(paths: Sequence[str], config: str | None, **options: Any) -> None:
    """Plan a conversion, for `shardify task` to carry out.

    --memory and --jobs apply to each job of the array.
    """
    from shardify._write import planning
    from shardify._write.output_folder import OutputFolder
    from shardify._write.preflight import Request

    inputs, out = _inputs_and_out(paths)
    output, request = OutputFolder(out), Request.of(inputs, config, typed_options(options))
    if request.options.run.scheduler:
        raise click.UsageError("--scheduler is for `shardify convert`. A job array needs none.")
    typed = options | {"config": config}
    with print_messages(), _suggesting_label(["plan", *paths], typed), output.locked():
        job = planning.plan(request, output).job
        if any(server.queries or "@" in server.url for server in urls.servers()):
            warn(
                "A URL's password and query are not saved, so the tasks will go without them. If "
                "the server needs them, give them in FSSPEC_HTTP, or use `shardify convert`."
            )
    prepare = counted(len(job.preparations), "prepare task")
    click.echo(f"Planned {prepare} and {counted(len(job.row_ranges), 'encode task')}.")
    click.echo("Run each pass for every I from 0 to N - 1, and let it end before the next:")
    for stage in ["prepare"] * bool(job.preparations) + ["encode", "write"]:
        click.echo(f"  shardify task {shlex.quote(out)} {stage} --index I --of N")
    click.echo(f"  shardify finish {shlex.quote(out)}")


@click.command(short_help="Job arrays, step 2: run some of a pass's tasks.")
@click.argument("out")
@click.argument("stage", type=click.Choice(["prepare", "encode", "layout", "write"]))
@click.option("--index", type=click.IntRange(0), default=0, metavar="I", help="This job, from 0.")
@click.option("--of", "size", type=click.IntRange(1), default=1, metavar="N", help="Array size.")
def task(out: str, stage: str, index: int, size: int) -> None:
    """Run the tasks I, I + N, I + 2N, ... of one pass of the conversion planned in OUT.

    It is safe to run again. `layout` is the step that needs most memory, and one job runs it. If
    you leave it out, the first write task runs it while the others wait.
    """
    from shardify._write.conversion import Conversion
    from shardify._write.output_folder import OutputFolder

    if index >= size:
        raise click.UsageError(f"--index counts from 0, so it must be below --of {size}.")
    output = OutputFolder(out)
    with print_messages(), output.locked(shared=True):
        conversion = Conversion.reopen(output)
        conversion.run_pass(stage, None, conversion.job.jobs, False, slice(index, None, size))


@click.command(short_help="Job arrays, step 3: publish the shard set.")
@click.argument("out")
def finish(out: str) -> None:
    """Write the index and the manifest, once every task in OUT has run."""
    from shardify._write.conversion import Conversion
    from shardify._write.output_folder import OutputFolder

    output = OutputFolder(out)
    with print_messages(), output.locked():
        Conversion.reopen(output).finish()
    _closing_summary(out)


OTHER_COMMANDS = [annotate, stats, plan, task, finish]
