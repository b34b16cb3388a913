"""The public functions `convert` and `preview`. The package `_write` does their work."""

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from shardify._core.errors import InputError, showing_notes
from shardify._core.public import public
from shardify._core.urls import remote_access
from shardify._review.summary import summarize
from shardify._sources import archives
from shardify._store.shard_set import ShardSet, open_shard_set
from shardify._write.output_folder import OutputFolder
from shardify._write.passes.executors import dask_executor
from shardify._write.planning import plan
from shardify._write.preflight import Request, dry_run
from shardify._write.resources import thread_count

AnyPath = str | os.PathLike[str]


@public
def convert(
    inputs: Any,
    out: AnyPath,
    *,
    config: AnyPath | None = None,
    executor: Executor | None = None,
    quiet: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> ShardSet:
    """Convert inputs into class-partitioned shards, and return the opened shard set.

    >>> convert("atlas.h5ad", "out/", val=0.1, split_by="donor_id")  # doctest: +SKIP

    If a conversion is stopped, the same call carries on from the tasks that had finished.

    Args:
        inputs: A path, a URL, a pattern, an AnnData, a `Source` or an iterable of dicts, or a list
            of these.
        out: A folder that is new, empty, or a shard set to overwrite or append to.
        config: A TOML file of options. Options that are given here take precedence.
        executor: Runs the tasks, in place of threads. Its workers must see the same files.
        quiet: Show no progress bars and no notes.
        storage_options: For the fsspec file system of inputs at a URL. They are never saved.
        **options: The command line's options, with `_` for `-`, and `from_` for `--from`.
    """
    request, output = Request.of(inputs, config, options), OutputFolder(out)
    run = request.options.run
    if executor is not None and run.scheduler:
        raise InputError("executor and scheduler conflict. Give only one.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(remote_access(storage_options))
        stack.callback(archives.remove_copies)
        stack.enter_context(showing_notes(quiet))
        if run.scheduler:
            executor = stack.enter_context(dask_executor(run.scheduler))
        with output.locked():
            conversion = plan(request, output)
            conversion.run_all_passes(executor, thread_count(run, conversion.job.memory), quiet)
            conversion.finish()
    return open_shard_set(output.root)


@public
def preview(
    inputs: Any,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return what `convert` would do, as `shardify inspect --json` prints it. Write nothing.

    It reads only a sample of each matrix. `"problems"` lists all that would stop the conversion.
    """
    output = None if out is None else OutputFolder(out)
    with remote_access(storage_options), contextlib.ExitStack() as stack:
        stack.callback(archives.remove_copies)
        manifest, estimate, problems = dry_run(Request.of(inputs, config, options), output)
    if manifest is None or estimate is None:
        return {"problems": problems}
    summary = summarize(manifest)
    del summary["shards"], summary["bytes"]
    return summary | {"estimate": estimate._asdict(), "problems": problems}
