"""Which files hold cells, and in what format."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardify._schema.errors import InputError, listing, note
from shardify._sources.cells.faults import reading
from shardify._sources.cells.hdf5 import open_hdf5
from shardify._sources.cells.tenx import matrix_groups
from shardify._sources.cells.zarr_stores import zipped_root

_SUFFIXES = {
    ".h5ad": "h5ad",
    ".zarr": "zarr",
    ".zarr.zip": "zarr",
    ".mtx": "mtx",
    ".mtx.gz": "mtx",
}
_HDF5 = b"\x89HDF\r\n\x1a\n"


def find_cells(path: Path, forced: str | None) -> list[tuple[Path, str]]:
    """The inputs at or under a path, in sorted order, each with its format."""
    if not path.is_dir() or _is_zarr(path):
        kind = forced or _by_name(path) or _by_content(path)
        return [(path, kind)] if kind else []
    found, others, unreadable = [], [], []
    with reading(str(path)):
        candidates = list(_walk(path, set()))
    for candidate in candidates:
        try:
            kind = _by_name(candidate) or _by_content(candidate)
        except InputError:
            kind = None
            unreadable.append(candidate)
        if kind is None:
            others.append(candidate)
        elif forced in (None, kind):
            found.append((candidate, kind))
    # A damaged .h5 among Cell Ranger's is one of them, and must be reported as such.
    if forced == "10x" or any(kind == "10x" for _, kind in found):
        found = sorted(found + [(candidate, "10x") for candidate in unreadable])
        others = [other for other in others if other not in unreadable]
    _refuse_copies(found, path)
    if found and others:
        names = listing((other.relative_to(path).as_posix() for other in others), 3)
        note(f"Passing over files in {path} that hold no matrix of cells: {names}.")
    return found


def name_parts(path: Path, kind: str) -> tuple[str, ...]:
    """A Matrix Market folder goes by the folder's name."""
    return path.parts[1:-1] if kind == "mtx" and path.name.startswith("matrix.") else path.parts[1:]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Whatever may hold cells. `seen` holds the folders above, to which a link may lead back."""
    if (real := folder.resolve()) in seen:
        return
    with os.scandir(folder) as entries:
        found = [
            (entry.name, entry.is_dir())
            for entry in entries
            if not entry.name.startswith(".")
            and (entry.is_dir() or entry.name.lower().endswith((*_SUFFIXES, ".h5")))
        ]
    for name, is_dir in sorted(found):
        if is_dir and not _is_zarr(folder / name):
            yield from _walk(folder / name, seen | {real})
        else:
            yield folder / name


def _is_zarr(folder: Path) -> bool:
    marked = (folder / ".zgroup").exists() or (folder / "zarr.json").exists()
    return marked or folder.suffix.lower() == ".zarr"


def _by_name(path: Path) -> str | None:
    if path.is_dir():
        return "zarr"
    return next((kind for end, kind in _SUFFIXES.items() if path.name.lower().endswith(end)), None)


def _by_content(path: Path) -> str | None:
    with reading(str(path)):
        if path.exists() and not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(len(_HDF5))
        if path.suffix.lower() == ".zip":
            return None if zipped_root(path) is None else "zarr"
        if start != _HDF5 and path.suffix.lower() != ".h5":
            return None
        with open_hdf5(path) as root:
            if "obs" in root and "var" in root:
                return "h5ad"
            return "10x" if matrix_groups(root) else None


def _refuse_copies(found: list[tuple[Path, str]], folder: Path) -> None:
    """Cell Ranger writes the same cells up to four times: raw and filtered, as .h5 and as text."""
    first: dict[tuple[str, ...], Path] = {}
    for path, kind in found:
        *parents, name = name_parts(path, kind) or ("",)
        name = re.sub(r"(\.h5|\.h5ad|\.zarr|\.zarr\.zip)$", "", name)
        key = tuple(re.sub(r"(raw|filtered)_(?=\w+_bc_matri)", "", p) for p in (*parents, name))
        if first.setdefault(key, path) != path:
            raise InputError(
                f"{folder} holds {first[key].relative_to(folder)} and {path.relative_to(folder)}, "
                "which look like the same cells twice. Name the inputs themselves, or a pattern "
                "that matches them."
            )
