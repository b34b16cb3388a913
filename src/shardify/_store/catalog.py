"""An open manifest, as arrays for fast look-ups, and checked reads of the files that it names.

The other layers read a shard set through its `Catalog`. A *row* is a sample's number in the order
of the inputs, and a *position* its number in stored order. Both count through all parts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardify._core.errors import InputError, suggest
from shardify._core.lazy import cached_property
from shardify._native.crc import crc32
from shardify._schema.classes import SPLITS
from shardify._store import entries
from shardify._store.manifest import ORDER, PANELS, Manifest, StoredFile, parse
from shardify._store.storage import MANIFEST, Storage

_BLOCK_BYTES = 16 << 20


class Runs(NamedTuple):
    """A table with a row for each run: consecutive positions of one part, split and class."""

    parts: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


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
    """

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

    def __len__(self) -> int:
        return int(self.part_edges[-1])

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

    def entries_at(
        self, storage: Storage, name: str, dtype: np.dtype, positions: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Read the entries of ascending positions from each part's file `name`.

        Yields the number of each part that holds some of them, and those entries.
        """
        cuts = positions.searchsorted(self.part_edges)
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            in_part = positions[cuts[part] : cuts[part + 1]] - self.part_edges[part]
            file = self.manifest.parts[part].files[name].file
            yield part, entries.read_entries(storage, file, dtype, in_part)

    def positions_in_order(self, storage: Storage, split: str, numbers: np.ndarray) -> np.ndarray:
        """Return the positions of a split's samples, which are numbered in the inputs' order.

        For the split "all", `numbers` are simply rows.
        """
        wanted, inverse = np.unique(numbers, return_inverse=True)
        runs, found, passed = self.runs, [np.empty(0, np.int64)], 0
        for part_number, part in enumerate(self.manifest.parts):
            # This part's order.bin lists the split in `size` entries, from entry `first` on.
            first, size = 0, part.samples
            if split != "all":
                in_part, code = runs.parts == part_number, SPLITS.index(split)
                first = part.samples + int(runs.counts[in_part & (runs.splits < code)].sum())
                size = int(runs.counts[in_part & (runs.splits == code)].sum())
            in_file = wanted[slice(*wanted.searchsorted([passed, passed + size]))] - passed + first
            file = part.files[ORDER].file
            positions = entries.read_entries(storage, file, entries.ORDER, in_file)["position"]
            if ((positions < 0) | (positions >= part.samples)).any():
                raise storage.damaged(file.path, "points outside its part")
            found.append(positions + self.part_edges[part_number])
            passed += size
        return np.concatenate(found)[inverse]

    @cached_property
    def panels(self) -> np.ndarray:
        """The panels of all parts, as a boolean matrix of panels by genes."""
        tables = [np.zeros((0, self.width), bool)]
        for part in self.manifest.parts:
            if PANELS in part.files:
                bits = np.frombuffer(self.read(part.files[PANELS]), np.uint8)
                bits = bits[: part.panel_count * part.panel_bytes].reshape(-1, part.panel_bytes)
                tables.append(np.unpackbits(bits, axis=1, count=self.width).astype(bool))
        return np.concatenate(tables)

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
