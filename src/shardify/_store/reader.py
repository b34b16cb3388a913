"""Reading samples from the tars: from their positions to checked bytes in memory.

1. A `SampleRead` looks the positions up in the index, and has the storage start on their bytes.
2. The samples are divided into *chunks* of about 8 MiB, which threads can read independently.
3. A kernel works through a chunk in *slices* of 256 KiB. It reads a slice, checks it and copies
   out the wanted members while the slice is still in the CPU cache. Tar headers, padding and
   other fields are not kept, and so cost no memory.

The result is a `SampleBuffer`, which decodes the fields.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import numpy as np

from shardify._native.addresses import address_of, atomic_add, copy
from shardify._native.crc import ISAL_CRC
from shardify._native.intrinsics import LINE, fence, stream_line
from shardify._native.kernels import inner_kernel, kernel
from shardify._store import entries
from shardify._store.catalog import Catalog, Runs
from shardify._store.codec import scan
from shardify._store.codec.decode import SLACK, Allocator, SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.local import PREAD, read_ranges
from shardify._store.locations import distinct_positions, locate
from shardify._store.manifest import TOTALS
from shardify._store.storage import Storage

CHUNK_BYTES = 8 << 20
SLICE_BYTES = 256 << 10
_BLOCK_BYTES = 64 << 20
_NO_DESCRIPTORS = np.empty(0, np.int64)


class SampleRead:
    """One read of the samples at some positions, which are int64, ascending and distinct.

    Attributes:
        rows: The row of each sample.
        nbytes: The samples' size in the tars.
        requests: The number of ranges that the storage is asked for.
    """

    def __init__(self, catalog: Catalog, storage: Storage, positions: np.ndarray) -> None:
        self._raise_damaged = partial(_raise_damaged, catalog, positions)
        self._at = at = locate(catalog, storage, positions, CHUNK_BYTES, self._raise_damaged)
        offsets = catalog.row_offsets(positions)
        self.rows = at.expected[:, scan.ROW] + offsets
        self._row_offsets = dict.fromkeys(catalog.row_fields, np.asarray(offsets))
        self.nbytes, self.requests = at.nbytes, at.range_edges[-1]
        self._column_maps = catalog.column_maps(positions)
        self._storage, self._collect = storage, storage.fetch(at.ranges)

    def start(
        self, slots: MemberSlots, empty: Allocator = np.empty
    ) -> tuple[SampleBuffer, list[Callable[[], None]]]:
        """Return an unfilled `SampleBuffer`, and for each chunk a call that reads it in.

        The buffer could hold everything that is read. It is filled from its start, and the pages
        that are left over are never touched, so they take no memory. If the fields are small
        arrays, their size is known, and the buffer has room for just them.
        """
        count, most_kept = len(self.rows), slots.fixed_bytes or 0
        if 2 * most_kept * count > self.nbytes:
            most_kept = 0
        room = most_kept * count or self.nbytes + LINE * max(len(slots), 1) * count
        buffer = empty((LINE + room + SLACK,), np.uint8)
        samples = SampleBuffer(
            buffer, len(self.rows), slots, self._raise_damaged, self._column_maps, self._row_offsets
        )
        # Samples that are larger than a slice come first, each in whole cache lines.
        sizes = self._at.samples.sizes
        large_sizes = (sizes + (LINE - 1) & -LINE) * (sizes > SLICE_BYTES) * (not most_kept)
        ends = large_sizes.cumsum() + -buffer.ctypes.data % LINE
        read = partial(self._read_chunk, samples, ends - large_sizes, ends[-1:].copy(), most_kept)
        return samples, [partial(read, chunk) for chunk in range(len(self._at.sample_edges) - 1)]

    def _read_chunk(
        self, into: SampleBuffer, places: np.ndarray, used: np.ndarray, most_kept: int, chunk: int
    ) -> None:
        at = self._at
        first, last = at.sample_edges[chunk : chunk + 2]
        sizes, done = at.samples.sizes, first

        def read_up_to(stop: int, fds: np.ndarray, offsets: np.ndarray, raw: np.ndarray) -> None:
            nonlocal done
            todo, slots = slice(done, stop), into.slots
            source = fds, offsets, sizes[todo], places[todo], raw
            wanted = at.expected[todo], slots.text, slots.edges, into.found[todo]
            target = into.buffer, used, most_kept
            kept, bad = _read_slices((PREAD, ISAL_CRC), *source, *wanted, *target)
            done += kept
            if bad >= 0:
                self._raise_damaged(todo.start + bad)

        def read_from_descriptors(group: slice, fds: np.ndarray, offsets: np.ndarray) -> None:
            if group.start == done:  # Otherwise an earlier read has failed.
                size = max(SLICE_BYTES, sizes[group].max() if most_kept else 0)
                read_up_to(group.stop, fds, offsets, np.empty(size + LINE, np.uint8))

        def read_from_storage() -> None:
            raw = np.empty(sizes[first:last].sum() + LINE, np.uint8)
            self._collect(at.range_edges[chunk], at.range_edges[chunk + 1], raw)
            read_up_to(last, _NO_DESCRIPTORS, _NO_DESCRIPTORS, raw[sizes[first:done].sum() :])

        if PREAD:
            self._storage.visit_descriptors(at.samples, first, last, read_from_descriptors)
        # Samples are left if the storage has no descriptors, or if a read has failed. In that case
        # the storage tries again, and can report the cause.
        if done < last:
            self._storage.retry_on_damage(read_from_storage)

    def read(self, slots: MemberSlots) -> SampleBuffer:
        """Read all chunks on this thread."""
        samples, reads = self.start(slots)
        for read in reads:
            read()
        return samples


@kernel
def _read_slices(
    functions: tuple[int, int],
    fds: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    places: np.ndarray,
    raw: np.ndarray,
    expected: np.ndarray,
    text: np.ndarray,
    edges: np.ndarray,
    found: np.ndarray,
    buffer: np.ndarray,
    used: np.ndarray,
    most_kept: int,
) -> tuple[int, int]:
    """Read and check samples, copy their wanted members to `buffer`, and note where in `found`.

    Returns the number of samples that are done, and the first damaged one or -1. A failed read
    returns early too, with -1.

    Args:
        functions: The addresses of `pread` and of the CRC function.
        fds: A descriptor for each sample, or none at all if the samples are already in `raw`.
        places: Each sample's offset in `buffer`, used only if it is larger than a slice. Such a
            sample does not fit the cache, so it is read straight there and kept whole.
        raw: With `fds`, scratch space for one slice. Without, the samples' bytes, end to end. It
            ends with a spare cache line, since members are copied in whole lines.
        expected: For each sample, its row, its CRCs before and after, and whether it is packed.
        text, edges: The names of the wanted members, end to end, and the offsets between them.
        found: Receives each wanted member's `(start, size)` in `buffer`, by sample and slot.
        used: One number, shared by all threads: where the free part of `buffer` starts.
        most_kept: Unless 0, a sample's wanted members take at most this much of `buffer`. Large
            samples then go through `raw` too, which must hold the largest.
    """
    first, passed = 0, 0
    while first < len(sizes):
        last, size = first + 1, sizes[first]
        while last < len(sizes) and size + sizes[last] <= SLICE_BYTES:
            last, size = last + 1, size + sizes[last]
        own, members = slice(first, last), found[first:last]
        large = size > SLICE_BYTES and not most_kept
        data = buffer[places[first] :] if large else raw[0 if len(fds) else passed :]
        if len(fds):
            if read_ranges(functions[0], fds[own], offsets[own], sizes[own], data) < last - first:
                return first, -1
        elif large:
            copy(address_of(data), address_of(raw) + passed, size)
        base = address_of(data)
        bad = scan.scan_samples(functions[1], base, sizes[own], expected[own], text, edges, members)
        if bad >= 0:
            return first, first + bad
        for i in range(first, last if most_kept else first):
            if _copied_bytes(found, i) > most_kept:
                return first, i
        if large:
            for slot in range(found.shape[1]):
                found[first, slot, 0] += places[first] * (found[first, slot, 0] >= 0)
        else:
            _copy_members(base, members, address_of(buffer), address_of(used))
        first, passed = last, passed + size
    return first, -1


@inner_kernel
def _copied_bytes(found: np.ndarray, i: int) -> int:
    size = 0
    for slot in range(found.shape[1]):
        size += found[i, slot, 1] + LINE - 1 & -LINE
    return size


@inner_kernel
def _copy_members(origin: int, found: np.ndarray, target: int, used: int) -> None:
    """Reserve whole cache lines at `target` for each member, copy it, and update its start."""
    size = 0
    for i in range(len(found)):
        size += _copied_bytes(found, i)
    at = atomic_add(used, size)
    for i in range(len(found)):
        for slot in range(found.shape[1]):
            start = found[i, slot, 0]
            if start >= 0:
                found[i, slot, 0] = at
                # Nothing will read the copy for a while, so it bypasses the CPU cache.
                for line in range(start, start + found[i, slot, 1], LINE):
                    stream_line(target + at, origin + line)
                    at += LINE
    fence()


def _raise_damaged(catalog: Catalog, positions: np.ndarray, sample: int) -> NoReturn:
    shard = int(catalog.shards_at(positions[sample : sample + 1])[0])
    number = positions[sample] - catalog.shard_edges[shard]
    raise catalog.storage.damaged(
        catalog.shard_files[shard].path,
        f"is altered: its sample number {number:,} is not what the index describes",
    )


def read_totals(catalog: Catalog, storage: Storage, positions: np.ndarray) -> np.ndarray:
    """Return each cell's stored sum of counts. The positions must be ascending."""

    def read(positions: np.ndarray) -> np.ndarray:
        return catalog.entries_at(storage, TOTALS, entries.TOTALS, positions)["total"].copy()

    return catalog.kept_or_read(TOTALS, positions, read)


def read_block(
    catalog: Catalog, storage: Storage, positions: np.ndarray
) -> tuple[SampleBuffer, np.ndarray, np.ndarray]:
    """Read all fields of the samples at any positions, in any order.

    Returns `(buffer, picks, rows)`. The sample at `positions[i]` is number `picks[i]` in the
    buffer, and its row is `rows[i]`.
    """
    distinct, picks = distinct_positions(positions)
    read = SampleRead(catalog, storage, distinct)
    return read.read(MemberSlots(catalog.manifest.fields)), picks, read.rows[picks]


def block_samples(catalog: Catalog) -> int:
    """Return how many samples a pass over the shard set gives to `read_block` at a time."""
    return min(max(_BLOCK_BYTES // catalog.sample_bytes, 1), 1 << 15)


def stored_blocks(catalog: Catalog, runs: Runs) -> Iterator[np.ndarray]:
    """Yield the positions of the runs, `block_samples` at a time."""
    ends, step = runs.counts.cumsum(), block_samples(catalog)
    for first in range(0, int(runs.counts.sum()), step):
        numbers = np.arange(first, min(first + step, ends[-1]))
        run = ends.searchsorted(numbers, "right")
        yield numbers - (ends - runs.counts)[run] + runs.starts[run]
