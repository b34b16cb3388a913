"""Opening HDF5 files, and finding the other files in which they keep data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import h5py

from shardify._core.errors import require
from shardify._sources.hdf5.guard import probe_file
from shardify._sources.hdf5.gzip_file import SeekableGzip, is_gzipped
from shardify._sources.read_errors import reading


@contextmanager
def open_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Open a plain or gzipped file without locking it, which NFS and Lustre may refuse."""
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
def open_checked(path: str | Path) -> Iterator[h5py.File]:
    """Probe a file's top two levels and open it. Damage becomes an error that names the file."""
    with reading(str(path)):
        _probe_once(Path(path), Path(path).stat().st_mtime_ns)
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


def linked_files(path: str, keys: Iterable[str]) -> list[str]:
    """The files other than `path` that hold the nodes at `keys`, or the children of those nodes."""
    found: set[str] = set()
    with open_checked(path) as file:
        for node in (file[key] for key in keys if key in file):
            children = node.values() if isinstance(node, h5py.Group) else ()
            found.update(*(files_behind(one) for one in (node, *children) if one is not None))
    return sorted(found - {path})
