"""The public function `annotate`. The package `_write.annotation` does its work."""

import contextlib
import os
from typing import Any

from shardify._core.errors import InputError, showing_notes
from shardify._core.public import public
from shardify._core.urls import remote_access
from shardify._store.shard_set import Shards, ShardSet, is_as_stored, is_url, open_shard_set
from shardify._write.annotation.annotator import annotate_folder
from shardify._write.output_folder import OutputFolder


@public
def annotate(path: Shards, table: Any, on: str | None = None, *, quiet: bool = False) -> ShardSet:
    """Add or replace obs columns without touching a tar, and return the shard set opened anew.

    >>> annotate("out/", "donors.csv", on="donor_id")  # doctest: +SKIP

    It is atomic. Shard sets that are open, and their loaders, keep the obs that they had. A sample
    for which the table has no row keeps its value in a replaced column, and has none in a new one.

    Args:
        path: A shard set in a folder.
        table: A DataFrame, a named Series, or a CSV, TSV or parquet file.
        on: The obs column that the table's keys refer to. By default they are the samples' names.
        quiet: Show no notes.
    """
    if isinstance(path, ShardSet) and not is_as_stored(path):
        raise InputError(
            f"{path.path} was opened as a mix or with like=, and annotate changes one stored shard "
            "set. Give it each set's folder, and then open them again."
        )
    folder = path.path if isinstance(path, ShardSet) else path
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"annotate takes one shard set, not a {type(folder).__name__}.")
    if is_url(folder):
        raise InputError(
            f"{folder} is a URL. Annotate a local copy, and then upload its new files."
        )
    if not isinstance(on, str | None):
        raise InputError(f"on= is the name of one obs column, not a {type(on).__name__}.")
    output = OutputFolder(folder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(remote_access(None))
        stack.enter_context(showing_notes(quiet))
        annotate_folder(output, table, on)
    return open_shard_set(output.root)
