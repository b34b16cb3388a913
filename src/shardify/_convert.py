"""`convert`: the door to the offline half."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, log
from shardify._core.public import public
from shardify._review.summary import summarize
from shardify._schema.schema import Schema
from shardify._store.shard_set import ShardSet, open_shards
from shardify._write.config import read_config
from shardify._write.executors import dask_executor
from shardify._write.job import PASSES
from shardify._write.options import Options, overlaid
from shardify._write.planning import threads_and_memory
from shardify._write.preview import dry_run
from shardify._write.start import start
from shardify._write.target import OutputFolder

Place = str | os.PathLike[str]


@public
def convert(
    inputs: Any,
    out: Place,
    *,
    config: Place | None = None,
    executor: Executor | None = None,
    quiet: bool = False,
    **options: Any,
) -> ShardSet:
    """Convert inputs into class-partitioned shards, and open them.

    >>> convert("atlas.h5ad", "out/", val=0.1, split_by="donor_id")  # doctest: +SKIP

    If it is stopped, the same call carries on from the tasks that had finished.

    Args:
        inputs: A path, a pattern, an AnnData, a `Source` or an iterable of dicts, or several.
        out: A folder that is new, empty, or a shard set to overwrite or append to.
        config: A TOML file of options. Those given here take precedence.
        executor: Runs the tasks, in place of threads. Its workers must see the same files.
        quiet: No progress bars and no notes.
        **options: The command line's options, with `_` for `-`, and `from_` for `--from`.
    """
    given, target = given_options(config, options), target_of(out)
    run = Options.of(**given).run
    if executor is not None and run.scheduler:
        raise InputError("executor and scheduler conflict. Give only one.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(narrated(quiet))
        if run.scheduler:
            executor = stack.enter_context(dask_executor(run.scheduler))
        stack.enter_context(target.held())
        conversion = start(target, listed(inputs), given, config_path(config))
        threads = threads_and_memory(Options.of(**given), conversion.job.memory)[0]
        try:
            for stage in PASSES:
                conversion.run(stage, executor, threads, quiet)
        except InputError:
            if not conversion.is_worth_keeping():
                conversion.discard()
            raise
        conversion.finish()
    return open_shards(target.root)


@public
def preview(
    inputs: Any, out: Place | None = None, *, config: Place | None = None, **options: Any
) -> dict[str, Any]:
    """What `convert` would do, as `shardify inspect --json` prints it. Nothing is written.

    It reads only a sample of each matrix. `"problems"` lists all that would stop the conversion.
    """
    target = None if out is None else target_of(out)
    found = dry_run(listed(inputs), target, given_options(config, options), config_path(config))
    summary = summarize(found.manifest) if found.manifest and found.needs else {}
    if summary and found.needs:
        del summary["shards"], summary["bytes"]
        summary["estimate"] = found.needs._asdict()
    return summary | {"problems": found.problems}


def target_of(out: Place) -> OutputFolder:
    if not isinstance(out, str | os.PathLike) or not str(out):
        raise InputError(f"The output is the path of a folder, not {out!r}.")
    if "://" in os.fspath(out):
        raise InputError(f"{out} is a URL. Convert into a local folder, and then copy that.")
    return OutputFolder(Path(out).expanduser().resolve())


def listed(inputs: Any) -> Sequence[Any]:
    """A list of dicts is one input, and any other list is several."""
    several = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], dict))
    return inputs if several else [inputs]


def config_path(config: Place | None) -> Path | None:
    return None if config is None else Path(config).expanduser()


def given_options(config: Place | None, options: dict[str, Any]) -> dict[str, Any]:
    if "dry_run" in options:
        raise InputError("There is no option 'dry_run' in Python. Call shardify.preview instead.")
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("like"), ShardSet):
        given["like"] = given["like"].path
    if isinstance(given.get("like"), Schema):
        raise InputError("like takes a path or a shard set. Call schema.save(path), and give that.")
    path = config_path(config)
    return overlaid(read_config(path) if path else {}, given)


@contextlib.contextmanager
def narrated(quiet: bool) -> Iterator[None]:
    """Show our notes, unless the program has set logging up for itself."""
    if quiet or log.hasHandlers():
        yield
        return
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
