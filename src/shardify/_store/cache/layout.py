"""Which of the cache's files hold a shard set's files.

They are named by the paths, sizes and checksums in the manifest, which is always fetched. So a
replaced shard set finds nothing in the cache, and an appended one finds its old parts.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardify._store.cache.folder import BLOCK, NAME_DIGITS, Copy
from shardify._store.catalog import Catalog
from shardify._store.manifest import INDEX, ORDER, TOTALS, StoredFile


class Layout(NamedTuple):
    """Where a shard set's files are in the cache.

    Attributes:
        name: The set's folder, which an append keeps.
        places: For each file's path, the number of its copy and its first block there.
    """

    name: str
    copies: list[Copy]
    places: dict[str, tuple[int, int]]

    @classmethod
    def of(cls, catalog: Catalog) -> "Layout":
        """Give each part one copy for its samples, and one for its tables, which may change."""
        manifest, groups = catalog.manifest, list[list[StoredFile]]()
        edges = itertools.pairwise(catalog.shard_edges.searchsorted(catalog.part_edges))
        for part, (first, stop) in zip(manifest.parts, edges, strict=True):
            tables = dict(part.files)
            entries = [tables.pop(name) for name in (INDEX, ORDER, TOTALS) if name in tables]
            groups += [[*entries, *manifest.shardlist[first:stop]], list(tables.values())]
        grouped = {file.url for files in groups for file in files}
        groups += [[file] for file in manifest.files() if file.url not in grouped]

        layout = cls(_digest(groups[0]), [], {})
        for number, files in enumerate(groups):
            block = 0
            for file in files:
                layout.places[file.url] = number, block
                block += -(-file.filesize // BLOCK)
            layout.copies.append(Copy(f"{layout.name}/{_digest(files)}", block))
        return layout


def _digest(files: Sequence[StoredFile]) -> str:
    text = "".join(f"{file.url} {file.filesize} {file.crc32}\n" for file in files)
    return hashlib.sha256(text.encode()).hexdigest()[:NAME_DIGITS]
