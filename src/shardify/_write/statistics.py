"""Storing gene statistics in a finished shard set, for `shardify stats`."""

import hashlib
import io
import shutil
from dataclasses import replace

from shardify._native.crc import crc32
from shardify._store.gene_passes import with_statistics
from shardify._store.manifest import StoredFile
from shardify._store.shard_set import catalog_of, open_shard_set
from shardify._tables.frames import write_frame
from shardify._write.conversion import tidy_published_job
from shardify._write.output_folder import OutputFolder, write_bytes


def store_statistics(output: OutputFolder, batch: str | None) -> None:
    """Compute the statistics anew, and publish a manifest that lists them.

    `batch` is an obs column within whose values the variable genes are also ranked. The next
    append drops the statistics.
    """
    with output.locked():
        tidy_published_job(output)
        shards = open_shard_set(output.root)
        catalog = catalog_of(shards)
        schema = with_statistics(catalog, replace(shards.schema, statistics=None), batch)
        write_frame(schema.statistics, stream := io.BytesIO())
        data = stream.getvalue()
        path = f"meta/statistics-{hashlib.sha256(data).hexdigest()[:12]}.parquet"
        staged = output.work / "statistics"
        manifest = replace(catalog.manifest, statistics=StoredFile(path, len(data), crc32(data)))
        try:
            write_bytes(staged / path, data)
            output.publish(manifest, staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
