"""Checking every byte of a shard set."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from shardify._core.cores import usable_cores
from shardify._core.errors import DamageError
from shardify._native.crc import crc32
from shardify._store import entries
from shardify._store import manifest as names
from shardify._store.catalog import Catalog, NoManifestError
from shardify._store.codec import tar
from shardify._store.manifest import StoredFile
from shardify._store.shard_set import is_shard_set
from shardify._store.storage import LocalStorage, Ranges, Storage
from shardify._store.sweep import block_samples, read_block
from shardify._store.tables import read_obs, read_schema


def verify(storage: Storage, *, quiet: bool = False) -> tuple[int, dict[str, str]]:
    """How many files were checked, and what is wrong with each damaged one, by its path."""
    try:
        catalog = Catalog.open(storage)
    except DamageError as error:
        return 1, {names.NAME: str(error)}
    except NoManifestError as error:
        if isinstance(storage, LocalStorage) and is_shard_set(storage.url()):
            return 1, {names.NAME: str(error)}
        raise
    manifest, damaged = catalog.manifest, dict[str, str]()
    files = list(manifest.files())

    def attempt(stored: StoredFile, check: Callable[[], object]) -> int:
        try:
            storage.insist(check)
        except DamageError as error:
            damaged.setdefault(error.path or stored.url, str(error))
        return stored.filesize

    total = sum(stored.filesize for stored in files)
    bar = tqdm(desc="Verify", total=total, unit="B", unit_scale=True, disable=quiet or None)
    pool = ThreadPoolExecutor(min(2 * usable_cores(), 16))
    try:
        tables = files[len(manifest.shardlist) :]
        for size in pool.map(lambda file: attempt(file, partial(_whole, catalog, file)), tables):
            bar.update(size)
        if not damaged:
            attempt(tables[0], lambda: (read_schema(catalog), read_obs(catalog, ["_label"])))
        # Without a sound index, a tar can still be checked as a whole.
        indexed = not any(path.endswith(names.INDEX) for path in damaged)
        checks = [
            partial(_samples, catalog, number) if indexed else partial(_whole, catalog, shard)
            for number, shard in enumerate(manifest.shardlist)
        ]
        for size in pool.map(attempt, manifest.shardlist, checks):
            bar.update(size)
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()
    return len(files) + 1, dict(sorted(damaged.items()))


def _whole(catalog: Catalog, stored: StoredFile) -> None:
    for _ in catalog.blocks(stored):
        pass


def _samples(catalog: Catalog, number: int) -> None:
    """Read and decode each sample as the loader would, and then check what follows the last."""
    shard, storage = catalog.manifest.shardlist[number], catalog.storage.fresh()
    first, stop = catalog.shard_edges[number : number + 2]
    try:
        for start in range(first, stop, step := block_samples(catalog)):
            scanned, picks, _ = read_block(
                catalog, storage, np.arange(start, min(start + step, stop))
            )
            for field in catalog.manifest.fields:
                if field.kind == "sparse":
                    scanned.sparse(field, picks, catalog.width)
                else:
                    (scanned.blobs if field.kind == "bytes" else scanned.arrays)(field, picks)
        ((_, (last,)),) = catalog.entries_at(
            storage, names.INDEX, entries.INDEX, np.array([stop - 1])
        )
        tail = np.empty(len(tar.END), np.uint8)
        storage.fetch(Ranges.one(shard.file, max(shard.filesize - len(tail), 0), len(tail)))(
            0, 1, tail
        )
    finally:
        storage.close()
    if last["end"] + len(tail) != shard.filesize or crc32(tail, int(last["crc"])) != shard.crc32:
        raise storage.damaged(shard.url, "is altered: it fails its checksum")
