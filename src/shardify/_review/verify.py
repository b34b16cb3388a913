"""`shardify verify`: checking every byte of a shard set, and naming each damaged file."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from shardify._core.cores import usable_cores
from shardify._core.errors import DamageError
from shardify._native.crc import crc32
from shardify._store import manifest as manifests
from shardify._store.catalog import Catalog
from shardify._store.codec import tar
from shardify._store.manifest import StoredFile
from shardify._store.obs.table import StoredObs
from shardify._store.reader import block_samples, read_block
from shardify._store.storage import MANIFEST, LostManifestError, Storage
from shardify._store.tables import read_schema


def verify(storage: Storage, *, quiet: bool = False) -> tuple[int, dict[str, str]]:
    """Return the number of files checked, and a message for each damaged one, by its path."""
    try:
        catalog = Catalog.open(storage)
    except (DamageError, LostManifestError) as error:
        return 1, {MANIFEST: str(error)}
    manifest, damaged = catalog.manifest, dict[str, str]()
    files = list(manifest.files())

    def run_check(stored: StoredFile, check: Callable[[], object]) -> int:
        """Run a check of this file and record any damage. Return the size, for the progress bar."""
        try:
            storage.retry_on_damage(check)
        except DamageError as error:
            damaged.setdefault(error.path or stored.url, str(error))
        return stored.filesize

    total = sum(stored.filesize for stored in files)
    bar = tqdm(desc="Verify", total=total, unit="B", unit_scale=True, disable=quiet or None)
    pool = ThreadPoolExecutor(min(2 * usable_cores(), 16))
    try:
        # `files` has the tars first and then the tables. The tables are checked first.
        tables = files[len(manifest.shardlist) :]
        for size in pool.map(lambda file: run_check(file, partial(catalog.check, file)), tables):
            bar.update(size)
        if not damaged:  # The checksums match, so check that the tables can also be parsed.
            run_check(tables[0], partial(_parse_tables, catalog))
        # If the index is damaged, a tar can still be checked against its own checksum.
        indexed = not any(path.endswith(manifests.INDEX) for path in damaged)
        checks = [
            partial(_check_samples, catalog, number) if indexed else partial(catalog.check, shard)
            for number, shard in enumerate(manifest.shardlist)
        ]
        for size in pool.map(run_check, manifest.shardlist, checks):
            bar.update(size)
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()
    return len(files) + 1, dict(sorted(damaged.items()))  # The 1 counts the manifest.


def _parse_tables(catalog: Catalog) -> None:
    read_schema(catalog)
    for _ in StoredObs(catalog).blocks(["_label"]):
        pass


def _check_samples(catalog: Catalog, number: int) -> None:
    """Read and decode each sample of one tar as the loader would, and check the tar's end."""
    shard = catalog.manifest.shardlist[number]
    first, stop = catalog.shard_edges[number : number + 2]
    with catalog.storage.fresh() as storage:
        for start in range(first, stop, step := block_samples(catalog)):
            positions = np.arange(start, min(start + step, stop))
            samples, picks, _ = read_block(catalog, storage, positions)
            for field in catalog.manifest.fields:
                if field.kind == "sparse":
                    samples.sparse(field, picks, catalog.width)
                else:
                    (samples.blobs if field.kind == "bytes" else samples.arrays)(field, picks)
        (last,) = catalog.index_at(storage, np.array([stop - 1]))
        tail = storage.read_range(shard.file, max(shard.filesize - len(tar.END), 0), len(tar.END))
    # The last index entry has the tar's checksum up to there, so the tail must complete it.
    if last["end"] + len(tail) != shard.filesize or crc32(tail, int(last["crc"])) != shard.crc32:
        raise storage.damaged(shard.url, "is altered: it fails its checksum")
