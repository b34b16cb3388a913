"""An open manifest, as arrays for fast look-ups, and checked reads of the files that it names.

The other layers read a shard set through its `Catalog`. A *row* is a sample's number in the order
of the inputs, and a *position* its number in stored order. Both count through all parts.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardify._core.errors import InputError, suggest
from shardify._core.lazy import cached_property
from shardify._native.crc import crc32
from shardify._schema.classes import SPLITS
from shardify._store import entries
from shardify._store.codec.column_maps import SampleMaps
from shardify._store.manifest import INDEX, ORDER, PANELS, Manifest, StoredFile, parse
from shardify._store.storage import MANIFEST, Storage

if TYPE_CHECKING:
    from shardify._schema.schema import Schema

_BLOCK_BYTES = 16 << 20
_MOST_KEPT_SAMPLES = 1 << 21
_ENTRIES_A_LOOK_UP = 100
"""Reading one entry by itself takes about as long as reading this many in a row."""


class Runs(NamedTuple):
    """A table with a row for each run: consecutive positions of one part, split and class."""

    parts: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


class ObsChanges(NamedTuple):
    """How a part's obs differs from its stored table, as it does in a mix of shard sets.

    Attributes:
        labels: The class code for each stored `_label`, and last that for -1.
        constants: The value of each added integer column.
        source_names: Maps to new names for the values of `_source`, to be applied in turn.
    """

    labels: np.ndarray | None = None
    constants: Mapping[str, int] = MappingProxyType({})
    source_names: tuple[Mapping[str, str], ...] = ()


def _edges(sizes: list[int]) -> np.ndarray:
    """Return the bounds of intervals of these sizes, laid end to end: [2, 3] gives [0, 2, 5]."""
    return np.cumsum([0, *sizes], dtype=np.int64)


def _interval_of(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return edges.searchsorted(numbers, "right") - 1


class Catalog:
    """Tells in which part, shard and run a sample is.

    Attributes:
        part_edges: The first position of each part, and then the number of samples.
        shard_edges: The same for shards.
        width: The number of genes.
        sample_bytes: The mean size of a decoded sample, in the part where that is largest.
        like: The schema in whose genes and codes the samples are read, if not in their own.
        shares: The name of each of `sets()` and its share of every batch, if a mix gives shares.
        row_fields: In a mix, the fields whose values are rows, and so need `row_offsets` too.
    """

    like: "Schema | None" = None
    shares: tuple[tuple[str, float], ...] | None = None
    row_fields: frozenset[str] = frozenset()

    _kept_entries: dict[str, np.ndarray] | None = None
    _look_ups: Counter[str]

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.storage = storage
        self.manifest = manifest
        parts = manifest.parts
        self.part_edges = _edges([part.samples for part in parts])
        self.shard_edges = _edges([shard.nsamples for shard in manifest.shardlist])
        self.shard_files = [shard.file for shard in manifest.shardlist]
        self.shard_sizes = np.array([shard.filesize for shard in manifest.shardlist], np.int64)
        packed = np.array([part.encoding == "packed" for part in parts])
        self.shard_is_packed = packed[_interval_of(self.part_edges, self.shard_edges[:-1])]
        splits, labels, counts = (
            np.array([value for part in parts for value in part.runs[column]], np.int64)
            for column in ("split", "label", "samples")
        )
        run_parts = np.repeat(np.arange(len(parts)), [len(part.runs["split"]) for part in parts])
        self.runs = Runs(run_parts, splits, labels, counts.cumsum() - counts, counts)
        self.width = parts[-1].genes
        self.sample_bytes = max(part.sample_bytes for part in parts)

    @classmethod
    def open(cls, storage: Storage) -> "Catalog":
        """Read and check the manifest, and leave no file or connection open."""
        url = storage.url(MANIFEST)
        with storage:
            manifest = storage.retry_on_damage(lambda: parse(storage.read_manifest(), url))
        return cls(storage, manifest)

    def keeping_entries(self) -> "Catalog":
        """Return a copy for many look-ups of scattered rows, in the split "all".

        In a set of up to two million samples, it reads a file of entries whole and keeps it, once
        the look-ups in that file have cost as much. That takes up to 40 bytes a sample.
        """
        other = copy.copy(self)
        if len(self) <= _MOST_KEPT_SAMPLES:
            other._kept_entries, other._look_ups = {}, Counter()
        return other

    def kept_or_read(
        self, name: str, numbers: np.ndarray, read: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return `read(numbers)`, an item for each row or position, from the file `name`.

        After `keeping_entries`, the items of all samples may be read once, and used from then on.
        """
        kept = self._kept_entries
        if kept is None:
            return read(numbers)
        if name not in kept:
            if self._look_ups[name] * _ENTRIES_A_LOOK_UP <= len(self):
                self._look_ups[name] += len(numbers)
                return read(numbers)
            kept[name] = read(np.arange(len(self)))
        return kept[name].take(numbers)

    def __len__(self) -> int:
        return int(self.part_edges[-1])

    def is_local(self) -> bool:
        return all(self.storage.local_path(part.files[ORDER].url) for part in self.manifest.parts)

    def splits(self) -> tuple[str, ...]:
        return tuple(SPLITS[code] for code in np.unique(self.runs.splits))

    def runs_of(self, split: str, parts: int | None = None) -> Runs:
        """Return the runs of a split, or of "all". `parts` keeps only so many parts, the oldest."""
        if split != "all" and split not in self.splits():
            remedy = f"Convert with --{split}." if split in ("val", "test") else ""
            raise InputError(
                f"{self.storage.url()} has no split {split!r}. "
                f"{suggest(split, [*self.splits(), 'all'])} {remedy}".strip()
            )
        keep = self.runs.parts < (len(self.manifest.parts) if parts is None else parts)
        if split != "all":
            keep &= self.runs.splits == SPLITS.index(split)
        return Runs(*(column[keep] for column in self.runs))

    def labels_at(self, positions: np.ndarray) -> np.ndarray:
        return self.runs.labels[_interval_of(self.runs.starts, positions)]

    def shards_at(self, positions: np.ndarray) -> np.ndarray:
        return _interval_of(self.shard_edges, positions)

    def parts_at(self, positions: np.ndarray) -> np.ndarray:
        return _interval_of(self.part_edges, positions)

    def entries_at(
        self, storage: Storage, name: str, dtype: np.dtype, positions: np.ndarray
    ) -> np.ndarray:
        """Read the entries of ascending positions from their parts' files `name`."""
        parts = self.parts_at(positions)
        return self._read_entries(storage, name, dtype, parts, positions - self.part_edges[parts])

    def index_at(self, storage: Storage, positions: np.ndarray) -> np.ndarray:
        """Read the index entries of ascending positions, and check their rows."""
        parts, edges = self.parts_at(positions), self.part_edges[:-1]
        index = self._read_entries(storage, INDEX, entries.INDEX, parts, positions - edges[parts])
        rows = index["row"] - (edges - self.row_offsets(edges))[parts]
        if (is_outside := (rows < 0) | (rows >= np.diff(self.part_edges)[parts])).any():
            path = self.manifest.parts[parts[is_outside.argmax()]].files[INDEX].url
            raise storage.damaged(path, "names a row outside its part")
        return index

    def positions_in_order(self, storage: Storage, split: str, numbers: np.ndarray) -> np.ndarray:
        """Return the positions of a split's samples, which are numbered in the inputs' order.

        For the split "all", `numbers` are simply rows.
        """
        read = partial(self._read_positions, storage, split)
        return self.kept_or_read(ORDER, numbers, read) if split == "all" else read(numbers)

    def _read_positions(self, storage: Storage, split: str, numbers: np.ndarray) -> np.ndarray:
        wanted, inverse = np.unique(numbers, return_inverse=True)
        # Each part's order.bin lists the split in `sizes` entries, from entry `firsts` on.
        part_sizes = np.diff(self.part_edges)
        firsts, sizes = np.zeros_like(part_sizes), part_sizes
        if split != "all":
            by_split, code = np.zeros((len(sizes), len(SPLITS)), np.int64), SPLITS.index(split)
            np.add.at(by_split, (self.runs.parts, self.runs.splits), self.runs.counts)
            firsts, sizes = part_sizes + by_split[:, :code].sum(axis=1), by_split[:, code]
        edges = _edges(sizes.tolist())
        parts = _interval_of(edges, wanted)
        in_file = wanted - edges[parts] + firsts[parts]
        positions = self._read_entries(storage, ORDER, entries.ORDER, parts, in_file)["position"]
        if (is_outside := (positions < 0) | (positions >= part_sizes[parts])).any():
            path = self.manifest.parts[parts[is_outside.argmax()]].files[ORDER].url
            raise storage.damaged(path, "points outside its part")
        return (positions + self.part_edges[parts])[inverse]

    def _read_entries(
        self, storage: Storage, name: str, dtype: np.dtype, parts: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        """Read entry `numbers[i]` of the file `name` of part `parts[i]`. The parts are sorted."""
        is_read = np.bincount(parts) > 0
        files = [self.manifest.parts[part].files[name].file for part in np.flatnonzero(is_read)]
        return entries.read_entries(storage, files, dtype, (is_read.cumsum() - 1)[parts], numbers)

    @cached_property
    def panels(self) -> np.ndarray:
        """The panels of all parts, as a boolean matrix of panels by genes."""
        return self.read_panels()

    @cached_property
    def _source_panels(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each input, and the input's index in `panels`."""
        sizes, panels, before = [], [], 0
        for part in self.manifest.parts:
            sizes += [source.samples for source in part.sources]
            panels += [before + source.panel for source in part.sources]
            before += part.panel_count
        return _edges(sizes), np.array(panels, np.int64)

    def panels_of(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's index in `panels`."""
        edges, panels = self._source_panels
        return panels[_interval_of(edges, rows)]

    def sets_at(self, numbers: np.ndarray) -> np.ndarray:
        """Return the index in `sets()` of the shard set that holds each row, or each position."""
        return _interval_of(_edges([len(member) for member in self.sets()]), numbers)

    # A mix overrides the next five methods.

    def sets(self) -> "tuple[Catalog, ...]":
        """Return the shard sets of a mix, or else just this one."""
        return (self,)

    def row_offsets(self, positions: np.ndarray) -> np.ndarray | int:
        """Return what to add to the rows that are stored at these positions."""
        return 0

    def column_maps(self, positions: np.ndarray) -> SampleMaps | None:
        """Return the maps from the columns that are stored at these positions to ours."""
        return None

    def obs_changes(self, part: int) -> ObsChanges:
        return ObsChanges()

    def read_panels(self) -> np.ndarray:
        tables = [np.zeros((0, self.width), bool)]
        for part in self.manifest.parts:
            if PANELS in part.files:
                bits = np.frombuffer(self.read(part.files[PANELS]), np.uint8)
                bits = bits[: part.panel_count * part.panel_bytes].reshape(-1, part.panel_bytes)
                tables.append(np.unpackbits(bits, axis=1, count=self.width).astype(bool))
        return np.concatenate(tables)

    def read(self, stored: StoredFile) -> bytes:
        """Read a whole file, and check it."""
        return self.storage.retry_on_damage(lambda: b"".join(b.data for b in self.blocks(stored)))

    def check(self, stored: StoredFile) -> None:
        """Check a whole file, without keeping it."""
        for _ in self.blocks(stored):
            pass

    def blocks(self, stored: StoredFile) -> Iterator[np.ndarray]:
        """Yield a whole file in blocks. After the last one, raise if its checksum is wrong."""
        crc = 0
        with self.storage.fresh() as storage:
            for offset in range(0, stored.filesize, _BLOCK_BYTES):
                size = min(_BLOCK_BYTES, stored.filesize - offset)
                block = storage.read_range(stored.file, offset, size)
                crc = crc32(block, crc)
                yield block
        if crc != stored.crc32:
            raise storage.damaged(stored.url, "is altered: it fails its checksum")
