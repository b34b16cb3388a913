"""Storing gene statistics in a shard set."""

import hashlib
import io
import shutil
from dataclasses import replace

from shardify._native.crc import crc32
from shardify._store.gene_passes import with_statistics
from shardify._store.manifest import StoredFile
from shardify._store.shard_set import catalog_of, open_shards
from shardify._tables.frames import write_frame
from shardify._write.files import write_bytes
from shardify._write.target import OutputFolder


def store_statistics(target: OutputFolder, batch: str | None) -> None:
    """Compute them afresh. They hold until the next append, which drops them."""
    with target.held():
        shards = open_shards(target.root)
        catalog = catalog_of(shards)
        schema = with_statistics(catalog, replace(shards.schema, statistics=None), batch)
        write_frame(schema.statistics, stream := io.BytesIO())
        data = stream.getvalue()
        path = f"meta/statistics-{hashlib.sha256(data).hexdigest()[:12]}.parquet"
        staged = target.work / "statistics"
        manifest = replace(catalog.manifest, statistics=StoredFile(path, len(data), crc32(data)))
        try:
            write_bytes(staged / path, data, durable=True)
            target.publish(manifest, staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
