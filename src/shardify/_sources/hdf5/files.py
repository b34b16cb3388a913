"""Opening HDF5 files, and finding the other files in which they keep data."""

import gc
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import h5py

from shardify._core.errors import require
from shardify._core.urls import UrlPath, as_path
from shardify._sources.hdf5.guard import probe_file
from shardify._sources.hdf5.gzip_file import SeekableGzip, is_gzipped
from shardify._sources.read_errors import Unusable, reading

_COLLECTIONS_PER_FULL = 100
_remote_lock = threading.Lock()
_remote_files: list[bool] = []
"""For each remote file that is open: whether garbage collection was on before the first."""


@contextmanager
def open_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Open a plain or gzipped file without locking it, which NFS and Lustre may refuse."""
    if isinstance(path := as_path(path), UrlPath):
        stream = SeekableGzip(path) if is_gzipped(path) else path.open("rb")
        with _manual_garbage_collection(), stream, h5py.File(stream, "r") as file:
            yield file
        return
    if is_gzipped(path):
        with SeekableGzip(path) as unpacked, h5py.File(unpacked, "r") as file:
            yield file
        return
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        # This process has it open already, and HDF5 wants the same settings each time.
        file = h5py.File(path, "r")
    with file:
        yield file


@contextmanager
def _manual_garbage_collection() -> Iterator[None]:
    """Collect garbage only on the threads that close remote files, while any such file is open.

    h5py holds its lock while it waits for fsspec's thread to fetch bytes. A collection on that
    thread could find an h5py object, wait for the same lock to free it, and so deadlock.
    """
    with _remote_lock:
        _remote_files.append(_remote_files[0] if _remote_files else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _remote_lock:
            if (was_enabled := _remote_files.pop()) and not _remote_files:
                gc.enable()
        if was_enabled and _remote_files:
            gc.collect(2 if gc.get_count()[2] > _COLLECTIONS_PER_FULL else 1)


@contextmanager
def open_checked(path: str | Path) -> Iterator[h5py.File]:
    """Probe a file's top two levels and open it. Damage becomes an error that names the file."""
    with reading(str(path)):
        _probe_once(as_path(path), as_path(path).stat().st_mtime_ns)
        with open_hdf5(path) as file:
            yield file


@lru_cache(maxsize=1 << 14)
def _probe_once(path: Path, modified: int) -> None:
    """`modified` is part of the cache's key, so that a changed file is probed again."""
    probe_file(path, depth=2)


def load_filters(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Return the dataset's filters, after loading the plugins if it needs one."""
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
    if not all(map(h5py.h5z.filter_avail, filters)):
        purpose = f"The compression of {dataset.name} in {dataset.file.filename}"
        require("hdf5plugin", "hdf5-plugins", purpose)
    return filters


def files_behind(node: h5py.Dataset | h5py.Group) -> set[str]:
    """The file that holds a node, which may be a linked one, and a dataset's external storage."""
    file = Path(node.file.filename)
    names = []
    if isinstance(node, h5py.Dataset):
        names = [name for name, _, _ in node.external or ()]
        if node.is_virtual:
            names += [source.file_name for source in node.virtual_sources()]
    # HDF5 looks for a relative name both beside the file and in the working directory.
    paths = [folder / name for name in names for folder in (file.parent, Path.cwd())]
    return {str(file.absolute()), *(str(path) for path in paths if path.is_file())}


def _refuse_links(file: h5py.File, keys: Iterable[str]) -> None:
    """HDF5 would look for the other file on this machine, and might read zeros in its place."""
    for key in keys:
        names = ["/".join(key.split("/")[:depth]) for depth in range(1, key.count("/") + 2)]
        for name in names:  # The list grows by the children of the node at `key`.
            is_link = isinstance(file.get(name, getlink=True), h5py.ExternalLink)
            node = None if is_link else file.get(name)
            if is_link or (isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)):
                raise Unusable(f"keeps {name} in another file. Download them both, side by side.")
            if name == key and isinstance(node, h5py.Group):
                names += [f"{key}/{child}" for child in node]


def linked_files(path: str, keys: Iterable[str]) -> list[str]:
    """The files other than `path` that hold the nodes at `keys`, or the children of those nodes."""
    found: set[str] = set()
    with open_checked(path) as file:
        if isinstance(as_path(path), UrlPath):
            _refuse_links(file, keys)
            return []
        for node in (file[key] for key in keys if key in file):
            children = node.values() if isinstance(node, h5py.Group) else ()
            found.update(*(files_behind(one) for one in (node, *children) if one is not None))
    return sorted(found - {path})
