"""A manifest as arrays, and checked access to the files that it names.

A *position* is a sample's place in stored order, and a *row* its place in the inputs' order. Both
count through all parts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardify._core.errors import InputError, suggest
from shardify._core.lazy import cached_property
from shardify._core.system_errors import permission_message, raise_if_temporary
from shardify._native.crc import crc32
from shardify._schema.classes import SPLITS
from shardify._store import entries
from shardify._store import manifest as names
from shardify._store.manifest import Manifest, StoredFile
from shardify._store.storage import Ranges, Storage, is_url

_BLOCK_BYTES = 16 << 20


class NoManifestError(InputError):
    """A place has no manifest: it never held a shard set, or has lost the file."""


class Runs(NamedTuple):
    """Stretches of positions, each of one split and one class."""

    parts: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


def _edges(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int64)


def _holder(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return edges.searchsorted(numbers, "right") - 1


class Catalog:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.storage = storage
        self.manifest = manifest
        parts = manifest.parts
        self.part_edges = _edges([part.samples for part in parts])
        self.shard_edges = _edges([shard.nsamples for shard in manifest.shardlist])
        self.shard_files = [shard.file for shard in manifest.shardlist]
        self.shard_sizes = np.array([shard.filesize for shard in manifest.shardlist], np.int64)
        packed = np.array([part.encoding == "packed" for part in parts])
        self.shard_is_packed = packed[_holder(self.part_edges, self.shard_edges[:-1])]
        splits, labels, counts = (
            np.array([value for part in parts for value in part.runs[column]], np.int64)
            for column in ("split", "label", "samples")
        )
        owners = np.repeat(np.arange(len(parts)), [len(part.runs["split"]) for part in parts])
        self.runs = Runs(owners, splits, labels, counts.cumsum() - counts, counts)
        self.width = parts[-1].genes
        self.sample_bytes = max(part.sample_bytes for part in parts)

    @classmethod
    def open(cls, storage: Storage) -> "Catalog":
        url = storage.url(names.NAME)
        try:
            manifest = storage.insist(lambda: names.parse(storage.read(names.NAME), url))
        except NotADirectoryError:
            raise InputError(
                f"{storage.url()} is a file, and a shard set is a folder. Give the folder, or to "
                f"make one from this file, run `shardify {storage.url()} OUT`."
            ) from None
        except FileNotFoundError:
            remedy = (
                "Check the URL, or upload the whole folder of a conversion there."
                if is_url(storage.url())
                else "To make one, or to finish a conversion that was stopped, run "
                f"`shardify INPUT {storage.url()}`."
            )
            raise NoManifestError(
                f"{storage.url()} is not a shard set: it has no {names.NAME}. {remedy}"
            ) from None
        except OSError as error:
            raise_if_temporary(error, url)
            message = permission_message(error, url) or f"{url} cannot be read: {error}."
            raise InputError(message) from error
        finally:
            storage.close()
        return cls(storage, manifest)

    def __len__(self) -> int:
        return int(self.part_edges[-1])

    def splits(self) -> tuple[str, ...]:
        return tuple(SPLITS[code] for code in np.unique(self.runs.splits))

    def runs_of(self, split: str, parts: int | None = None) -> Runs:
        """The runs of a split, or of `all`, in the first `parts` parts."""
        if split != "all" and split not in self.splits():
            how = f"Convert with --{split}." if split in ("val", "test") else ""
            raise InputError(
                f"{self.storage.url()} has no split {split!r}. "
                f"{suggest(split, [*self.splits(), 'all'])} {how}".strip()
            )
        keep = self.runs.parts < (len(self.manifest.parts) if parts is None else parts)
        if split != "all":
            keep &= self.runs.splits == SPLITS.index(split)
        return Runs(*(column[keep] for column in self.runs))

    def labels_at(self, positions: np.ndarray) -> np.ndarray:
        return self.runs.labels[_holder(self.runs.starts, positions)]

    def shards_at(self, positions: np.ndarray) -> np.ndarray:
        return _holder(self.shard_edges, positions)

    def entries_at(
        self, storage: Storage, name: str, dtype: np.dtype, numbers: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """For each part, its number and its share of the entries of ascending `numbers`."""
        cuts = numbers.searchsorted(self.part_edges)
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            own = numbers[cuts[part] : cuts[part + 1]] - self.part_edges[part]
            file = self.manifest.parts[part].files[name].file
            yield part, entries.read_entries(storage, file, dtype, own)

    def positions_in_order(self, storage: Storage, split: str, ranks: np.ndarray) -> np.ndarray:
        """Where the samples stand that come at these ranks in a split's input order."""
        wanted, back = np.unique(ranks, return_inverse=True)
        runs, found, passed = self.runs, [np.empty(0, np.int64)], 0
        for number, part in enumerate(self.manifest.parts):
            first, size = 0, part.samples
            if split != "all":
                own, code = runs.parts == number, SPLITS.index(split)
                first = part.samples + int(runs.counts[own & (runs.splits < code)].sum())
                size = int(runs.counts[own & (runs.splits == code)].sum())
            numbers = wanted[slice(*wanted.searchsorted([passed, passed + size]))] - passed + first
            file = part.files[names.ORDER].file
            positions = entries.read_entries(storage, file, entries.ORDER, numbers)["position"]
            if ((positions < 0) | (positions >= part.samples)).any():
                raise storage.damaged(file.path, "points outside its part")
            found.append(positions + self.part_edges[number])
            passed += size
        return np.concatenate(found)[back]

    @cached_property
    def panels(self) -> np.ndarray:
        """bool, panels by genes: the distinct sets of measured genes of all parts, in order."""
        tables = [np.zeros((0, self.width), bool)]
        for part in self.manifest.parts:
            if names.PANELS in part.files:
                bits = np.frombuffer(self.read(part.files[names.PANELS]), np.uint8)
                step = max(-(-part.genes // 8), 1)
                bits = bits[: len(bits) // step * step].reshape(-1, step)
                tables.append(np.unpackbits(bits, axis=1, count=self.width).astype(bool))
        return np.concatenate(tables)

    @cached_property
    def _source_panels(self) -> tuple[np.ndarray, np.ndarray]:
        sizes, panels, before = [], [], 0
        for part in self.manifest.parts:
            sizes += [source.samples for source in part.sources]
            panels += [before + source.panel for source in part.sources]
            before += part.files[names.PANELS].filesize // max(-(-part.genes // 8), 1)
        return _edges(sizes), np.array(panels, np.int64)

    def panels_of(self, rows: np.ndarray) -> np.ndarray:
        edges, panels = self._source_panels
        return panels[_holder(edges, rows)]

    def read(self, stored: StoredFile) -> bytes:
        """A whole file, checked."""
        return self.storage.insist(lambda: b"".join(block.data for block in self.blocks(stored)))

    def blocks(self, stored: StoredFile) -> Iterator[np.ndarray]:
        """A whole file in blocks. If it is not what the manifest says, the last step raises."""
        storage, crc = self.storage.fresh(), 0
        try:
            for offset in range(0, stored.filesize, _BLOCK_BYTES):
                block = np.empty(min(_BLOCK_BYTES, stored.filesize - offset), np.uint8)
                storage.fetch(Ranges.one(stored.file, offset, len(block)))(0, 1, block)
                crc = crc32(block, crc)
                yield block
        finally:
            storage.close()
        if crc != stored.crc32:
            raise storage.damaged(stored.url, "is altered: it fails its checksum")
