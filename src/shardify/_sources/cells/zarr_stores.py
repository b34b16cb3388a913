"""AnnData in zarr 2 or 3, as a folder or a zip file."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shardify._core.errors import require
from shardify._sources.cells.arrays import Sliced
from shardify._sources.cells.containers import (
    Container,
    StoredAnnData,
)
from shardify._sources.cells.elements import (
    Node,
    is_group,
)


class ZarrStore(StoredAnnData):
    def lacks_chunks(self, key: str) -> bool:
        # zarr also leaves out chunks of zeros. Those are rare in a matrix, and usual in a table.
        node: Node = self._node(key)
        if node is None or "column-order" in node.attrs:
            return False
        arrays = [node["indices"], node["data"]] if is_group(node) else [node]
        return any(_stored_chunks(array) < _all_chunks(array) for array in arrays)


@contextmanager
def open_zarr(path: Path) -> Iterator[Container]:
    zarr = require("zarr", "zarr", f"Reading {path}")
    if path.is_dir():
        store, inside = zarr.storage.LocalStore(path, read_only=True), ""
    else:
        store, inside = zarr.storage.ZipStore(path, mode="r"), zipped_root(path) or ""
    root = zarr.open_group(store, path=inside, mode="r", use_consolidated=False)
    with closing(store):
        yield ZarrStore(root, Sliced)


def zipped_root(path: Path) -> str | None:
    """Where a zip file's outermost zarr group is: zipping a folder puts it one level down."""
    with zipfile.ZipFile(path) as archive:
        names = [name.rpartition("/") for name in archive.namelist()]
    groups = [folder for folder, _, name in names if name in (".zgroup", "zarr.json")]
    return min(groups, key=len, default=None)


def _all_chunks(array: Any) -> int:
    steps = array.shards or array.chunks
    return math.prod(-(-size // step) for size, step in zip(array.shape, steps, strict=True))


def _stored_chunks(array: Any) -> int:
    """zarr's own count differs by release on sharded arrays, and takes quadratic time in some."""
    from zarr.core.sync import collect_aiterator

    keys = collect_aiterator(array.store.list_prefix(f"{array.path}/"))
    return sum(key[-1].isdigit() for key in keys)
