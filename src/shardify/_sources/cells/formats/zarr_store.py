"""AnnData in zarr 2 or 3, as a folder or a zip file."""

import asyncio
import math
import os
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shardify._core.errors import require
from shardify._core.urls import UrlPath
from shardify._sources.cells.arrays import SlicedArray
from shardify._sources.cells.containers import RAW
from shardify._sources.cells.formats.elements import is_group
from shardify._sources.cells.formats.h5ad import StoredAnnData
from shardify._sources.read_errors import Unusable


class ZarrStore(StoredAnnData):
    def __init__(self, path: Path, stack: ExitStack) -> None:
        zarr = require("zarr", "zarr", f"Reading {path}")
        if isinstance(path, UrlPath) and path.is_dir():
            store, inside = _remote_store(path), ""
        elif path.is_dir():
            store, inside = zarr.storage.LocalStore(path, read_only=True), ""
        else:
            store, inside = zarr.storage.ZipStore(path, mode="r"), _root_in_zip(path) or ""
            if isinstance(path, UrlPath):  # The constructor refuses an open file, which works.
                store.path = stack.enter_context(path.open("rb"))
        root = zarr.open_group(store, path=inside, mode="r", use_consolidated=False)
        stack.callback(store.close)
        if root.attrs.get("encoding-type") == "MuData":  # Its obsm holds only masks of cells.
            raise Unusable(
                "is MuData. Save it as .h5mu, or give the folder of one modality in mod."
            )
        super().__init__(root, SlicedArray)

    @staticmethod
    def recognises(file: Path) -> bool:
        return file.suffix.lower() == ".zip" and _root_in_zip(file) is not None

    @staticmethod
    def files(path: Path, keys: Sequence[str]) -> list[Path]:
        if not path.is_dir():
            return [path]
        folders = [*keys, "raw", "raw.var"] if RAW in keys else keys
        if isinstance(path, UrlPath):
            starts = tuple(f"{path.key}/{name}/".lstrip("/") for name in folders)
            return [file for file in path.files_below() if file.key.startswith(starts)]
        return sorted({f for name in folders for f in (path / name).rglob("*") if f.is_file()})

    def lacks_chunks(self, key: str) -> bool:
        # zarr does not write chunks of zeros. Those are rare in a matrix, but usual in a table.
        node = self._node(key)
        if node is None or "column-order" in node.attrs:
            return False
        return any(
            map(_lacks_chunks, [node["indices"], node["data"]] if is_group(node) else [node])
        )


def _remote_store(folder: UrlPath) -> Any:
    """A store that knows its keys from one listing, and fetches chunks side by side."""
    from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
    from zarr.storage import MemoryStore

    keys = dict.fromkeys(folder.server.tree(folder.key))

    def fetch(key: str, byte_range: Any) -> bytes:
        with (folder / key).open("rb") as file:
            match byte_range:
                case RangeByteRequest(start=start, end=end):
                    file.seek(start)
                    return file.read(end - start)
                case OffsetByteRequest(offset=offset):
                    file.seek(offset)
                case SuffixByteRequest(suffix=suffix):
                    file.seek(max(file.seek(0, os.SEEK_END) - suffix, 0))
            return file.read()

    class UrlStore(MemoryStore):
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            if key not in keys:
                return None
            return prototype.buffer.from_bytes(await asyncio.to_thread(fetch, key, byte_range))

    return UrlStore(keys, read_only=True)  # type: ignore[arg-type]


def _root_in_zip(path: Path) -> str | None:
    """The folder of a zip file's outermost zarr group, or None if the file has no such group."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        names = [name.rpartition("/") for name in archive.namelist()]
    groups = [folder for folder, _, name in names if name in (".zgroup", "zarr.json")]
    return min(groups, key=len, default=None)


def _lacks_chunks(array: Any) -> bool:
    # zarr's own count of chunks differs by release on sharded arrays, and is quadratic in some.
    from zarr.core.sync import collect_aiterator

    keys = collect_aiterator(array.store.list_prefix(f"{array.path}/"))
    steps = array.shards or array.chunks
    expected = math.prod(-(-size // step) for size, step in zip(array.shape, steps, strict=True))
    return sum(key[-1].isdigit() for key in keys) < expected
