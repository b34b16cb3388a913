"""A storage that keeps on local disk what another one gives it.

The cache holds exactly the ranges that were read, not whole tars, so a cold cache makes the same
requests as none. Bytes are stored before they are checked. If they then fail a check, whether they
came from the disk or from the server, `retry_on_damage` fetches and stores them again.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any

import numpy as np

from shardify._core.errors import DamageError, InputError, ShardifyError, warn
from shardify._core.home import expand_home
from shardify._core.parsers import size as size_parser
from shardify._store.cache.folder import BLOCK, CacheFolder, Extent
from shardify._store.cache.layout import Layout
from shardify._store.catalog import Catalog
from shardify._store.local import LocalStorage
from shardify._store.storage import Collect, Ranges, Storage, T, Visit

_IS_RETRY = ContextVar("is_retry", default=False)
"""Whether this thread is reading again what has failed a check. No cache is read meanwhile."""


def cache_folder(cache_dir: Any, cache_size: Any) -> CacheFolder:
    """Check the user's two options."""
    if cache_dir is None:
        raise InputError("cache_size= needs cache_dir=, a folder on a local disk.")
    if not isinstance(cache_dir, str | os.PathLike) or "://" in str(cache_dir) or not cache_dir:
        raise InputError(f"cache_dir is a folder on a local disk, not {cache_dir!r:.200}.")
    if isinstance(cache_size, float) and cache_size.is_integer():
        cache_size = int(cache_size)
    try:
        size = None if cache_size is None else size_parser("1MB")(cache_size)
    except ValueError as error:
        raise InputError(f"cache_size is {error}, not {cache_size!r:.200}.") from None
    return CacheFolder(expand_home(cache_dir).absolute() / "shardify", size)


def with_cache(catalog: Catalog, folder: CacheFolder) -> Catalog:
    """Return a catalog of the same shard set that reads through the cache."""
    inner = catalog.storage.inner if isinstance(catalog.storage, CachedStorage) else catalog.storage
    storage = CachedStorage(inner, folder, Layout.of(catalog))
    with storage.writing():
        try:
            folder.start_using(storage.layout.name).close()  # So that it is the last to be evicted.
        except (NotADirectoryError, FileExistsError, PermissionError) as error:
            raise InputError(
                f"cache_dir {folder.root.parent} cannot be used: {error.strerror}. Name a folder "
                "that this user can write to."
            ) from None
        folder.trim()
    return Catalog(storage, catalog.manifest)


class CachedStorage(Storage):
    """Reads from the cache what is there, and the rest from `inner`, which it then stores."""

    is_cache = True

    def __init__(self, inner: Storage, folder: CacheFolder, layout: Layout) -> None:
        self.inner, self.folder, self.layout, self.gap = inner, folder, layout, inner.gap
        self._disk = LocalStorage(folder.root)
        self._data = [copy.data for copy in layout.copies]
        self._maps = [copy.map for copy in layout.copies]
        self._created: set[int] = set()
        self._locks: list[IO[bytes]] = []  # Threads that start together may each take one.
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStorage, (self.inner, self.folder, self.layout)

    def fresh(self) -> "CachedStorage":
        return CachedStorage(self.inner.fresh(), self.folder, self.layout)

    def url(self, path: str = "") -> str:
        return self.inner.url(path)

    def read_manifest(self) -> bytes:
        return self.inner.read_manifest()

    def close(self) -> None:
        self.inner.close()
        self._disk.close()
        locks, self._locks, self._created = self._locks, [], set()
        for lock in locks:
            lock.close()

    def fetch(self, ranges: Ranges) -> Collect:
        collect_cached = self._fetch(ranges, use_cached=True)

        def collect(start: int, stop: int, out: np.ndarray) -> None:
            if ranges.sizes[start:stop].sum() > len(out):
                raise ValueError("the ranges do not fit the buffer")
            if _IS_RETRY.get():
                collect_again = self._fetch(ranges.sliced(slice(start, stop)), use_cached=False)
                collect_again(0, stop - start, out)
            else:
                collect_cached(start, stop, out)

        return collect

    def visit_descriptors(self, ranges: Ranges, start: int, stop: int, visit: Visit) -> None:
        def visit_ours(group: slice, handles: np.ndarray, offsets: np.ndarray) -> None:
            visit(slice(start + group.start, start + group.stop), handles, offsets)

        on_disk = self._on_disk(ranges.sliced(slice(start, stop)))
        # After any failure, the caller collects the rest, which fetches damaged bytes again.
        with suppress(ShardifyError):
            if self._marks(on_disk)[0].all():
                self._disk.visit_descriptors(on_disk, 0, stop - start, visit_ours)

    def retry_on_damage(self, read_and_check: Callable[[], T]) -> T:
        if not _IS_RETRY.get():
            with suppress(DamageError):
                return read_and_check()
        token = _IS_RETRY.set(True)
        try:
            return self.inner.retry_on_damage(read_and_check)
        finally:
            _IS_RETRY.reset(token)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to change the cache into a warning. This storage then adds no more."""
        try:
            yield
        except OSError as error:
            self._has_failed = True
            warn(
                f"The cache in {self.folder.root.parent} cannot be written: "
                f"{error.strerror or error}. What it lacks is read from the server. Make room, or "
                "choose another cache_dir."
            )

    def _fetch(self, ranges: Ranges, *, use_cached: bool) -> Collect:
        """Split each range into a cached head, a middle that has to be fetched, and a cached tail.

        Any of the three may be empty. A range that is not all cached still takes one request.
        """
        on_disk, sizes = self._on_disk(ranges), ranges.sizes
        heads, tails = np.zeros_like(sizes), np.zeros_like(sizes)
        collect_cached: Collect | None = None
        with suppress(ShardifyError):  # If the cache's files are gone, it holds nothing.
            if use_cached and (ends := self._cached_ends(on_disk)).any():
                offsets = on_disk.offsets, on_disk.offsets + sizes - ends[:, 1]
                both = on_disk.which.repeat(2), np.column_stack(offsets).ravel(), ends.ravel()
                collect_cached = self._disk.fetch(Ranges(self._data, *both))
                heads, tails = ends.T

        # The middles are fetched in whole blocks, since only those can be marked as present.
        missed = np.flatnonzero(heads + tails < sizes)
        which, middles = ranges.which[missed], (sizes - heads - tails)[missed]
        starts, skips = np.divmod((ranges.offsets + heads)[missed], BLOCK)
        starts *= BLOCK
        file_sizes = np.array([ranges.files[number].size for number in which.tolist()], np.int64)
        lengths = np.minimum((skips + middles + BLOCK - 1) // BLOCK * BLOCK, file_sizes - starts)
        blocks = (on_disk.offsets + heads)[missed] // BLOCK
        if len(missed):
            collect_missed = self.inner.fetch(Ranges(ranges.files, which, starts, lengths))

        def collect(start: int, stop: int, out: np.ndarray) -> None:
            first, last = missed.searchsorted([start, stop])
            kept = (heads + tails)[start:stop]
            cached = out if first == last else np.empty(kept.sum(), np.uint8)
            if collect_cached and kept.any():
                collect_cached(2 * start, 2 * stop, cached)
            if first == last:
                return
            own, fetched = slice(first, last), np.empty(lengths[first:last].sum(), np.uint8)
            collect_missed(first, last, fetched)
            datas = np.split(fetched, lengths[own].cumsum()[:-1])
            copies = [self.layout.copies[number] for number in on_disk.which[missed[own]]]
            self._store(list(map(Extent, copies, blocks[own].tolist(), datas)), not use_cached)

            # Cut the cached bytes after each head that has a middle, and put the middles between.
            between = np.split(cached, kept.cumsum()[missed[own] - start] - tails[missed[own]])
            parts = [between[0]]
            for data, skip, size, after in zip(
                datas, skips[own], middles[own], between[1:], strict=True
            ):
                parts += [data[skip : skip + size], after]
            np.concatenate(parts, out=out[: sizes[start:stop].sum()])

        return collect

    def _on_disk(self, ranges: Ranges) -> Ranges:
        """Return the same ranges in the cache's files, and create those that are missing."""
        starts_file = np.diff(ranges.which, prepend=-1) != 0
        paths = (ranges.files[number].path for number in ranges.which[starts_file].tolist())
        places = np.array([self.layout.places[path] for path in paths], np.int64).reshape(-1, 2)
        if new := set(places[:, 0].tolist()) - self._created:
            with self.writing():
                if not self._locks:
                    lock = self.folder.start_using(self.layout.name)
                    self._locks.append(lock)  # `close` may have replaced the list meanwhile.
                self.folder.create(self.layout.copies[number] for number in new)
            self._created |= new
        which, blocks = places[starts_file.cumsum() - 1].T.copy()
        return Ranges(self._data, which, ranges.offsets + blocks * BLOCK, ranges.sizes)

    def _marks(self, on_disk: Ranges) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each block of each range is present, and each range's number of blocks."""
        firsts = on_disk.offsets // BLOCK
        counts = (on_disk.offsets + on_disk.sizes + BLOCK - 1) // BLOCK - firsts
        marks = np.empty(counts.sum(), np.uint8)
        self._disk.read(Ranges(self._maps, on_disk.which, firsts, counts), 0, len(counts), marks)
        return marks == 1, counts

    def _cached_ends(self, on_disk: Ranges) -> np.ndarray:
        """Return for each range how many bytes at its start and at its end are in the cache."""
        (is_present, counts), sizes = self._marks(on_disk), on_disk.sizes
        absent, edges = np.flatnonzero(~is_present), np.append(0, counts.cumsum())
        cuts = absent.searchsorted(edges)
        missed = np.flatnonzero(np.diff(cuts))
        # Count bytes from the start of each range, which may lie inside its first block.
        origins = (edges[:-1] * BLOCK + on_disk.offsets % BLOCK)[missed]
        ends = np.column_stack([sizes, np.zeros_like(sizes)])
        ends[missed, 0] = absent[cuts[missed]] * BLOCK - origins
        ends[missed, 1] = origins + sizes[missed] - (absent[cuts[missed + 1] - 1] + 1) * BLOCK
        return np.maximum(ends, 0)

    def _store(self, extents: list[Extent], replaces_damage: bool) -> None:
        if not self._has_failed:
            with self.writing():
                if replaces_damage:
                    self.folder.forget(extents)  # There may be no room to write them again.
                self.folder.write(extents)
