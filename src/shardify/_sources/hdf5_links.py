"""The other files in which an HDF5 file may keep its data."""

from collections.abc import Iterable
from pathlib import Path

import h5py

from shardify._sources.records.signals import open_hdf5


def files_behind(node: h5py.Dataset | h5py.Group) -> set[str]:
    """The node's own file, where an external link may have led, and a dataset's storage."""
    file = Path(node.file.filename)
    names = []
    if isinstance(node, h5py.Dataset):
        names = [name for name, _, _ in node.external or ()]
        if node.is_virtual:
            names += [source.file_name for source in node.virtual_sources()]
    # HDF5 looks for a relative name both beside the file and in the working folder.
    places = [folder / name for name in names for folder in (file.parent, Path.cwd())]
    return {str(file.absolute()), *(str(place) for place in places if place.is_file())}


def linked_files(path: str, keys: Iterable[str]) -> list[str]:
    """The files, other than `path`, behind some of its elements and their members."""
    found: set[str] = set()
    with open_hdf5(path) as file:
        for node in (file[key] for key in keys if key in file):
            members = node.values() if isinstance(node, h5py.Group) else ()
            found.update(*(files_behind(one) for one in (node, *members) if one is not None))
    return sorted(found - {path})
