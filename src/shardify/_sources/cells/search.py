"""Which files hold cells, and in what format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardify._core.errors import InputError, note, warn
from shardify._sources import folders
from shardify._sources.cells.faults import reading
from shardify._sources.cells.hdf5 import open_hdf5
from shardify._sources.cells.hdf5_guard import rehearse
from shardify._sources.cells.tenx import list_names, matrix_groups
from shardify._sources.cells.zarr_stores import zipped_root
from shardify._sources.unread_files import looks_like_data, relative, report_passed_over

_SUFFIXES = {
    ".h5ad": "h5ad",
    ".h5ad.gz": "h5ad",
    ".zarr": "zarr",
    ".zarr.zip": "zarr",
    ".mtx": "mtx",
    ".mtx.gz": "mtx",
}
_H5 = (".h5", ".h5.gz")
_HDF5 = b"\x89HDF\r\n\x1a\n"


@dataclass
class Search:
    """What is at or under a path.

    Attributes:
        found: The inputs of cells in sorted order, each with its format.
        unreadable: The `.h5` files that cannot be opened, so that their format is unknown.
    """

    found: list[tuple[Path, str]] = field(default_factory=list)
    unreadable: dict[Path, InputError] = field(default_factory=dict)


def find_cells(path: Path, forced: str | None) -> Search:
    """If a folder holds cells, this also says which other data in it is passed over."""
    if not path.is_dir() or _is_zarr(path):
        kind = forced or _by_name(path) or _by_content(path)
        return Search([(path, kind)] if kind else [])
    files = list(_walk(path, set(), in_output=False))
    present = set(files)
    copies = {f for f in files if f.suffix.lower() == ".gz" and f.with_suffix("") in present}
    search = Search()
    unlisted: list[tuple[Path, str]] = []
    for file in (file for file in files if file not in copies):
        try:
            kind = _by_name(file) or (_by_content(file) if _is_h5(file) else None)
        except InputError as error:
            search.unreadable[file] = error
            continue
        if kind is not None and forced in (None, kind):
            # An .mtx with neither list of names is in some other layout, such as Velocyto's.
            is_unlisted = kind == "mtx" and not any(list_names(file))
            (unlisted if is_unlisted else search.found).append((file, kind))
    # With nothing else to convert, opening them gives the error that says what they lack.
    search.found = search.found or unlisted
    # A damaged .h5 among Cell Ranger's is one of them, and must be reported as such.
    if forced == "10x" or any(kind == "10x" for _, kind in search.found):
        search.found = sorted(search.found + [(file, "10x") for file in search.unreadable])
        search.unreadable = {}
    if search.found:
        _report(path, files, copies, search, forced)
    return search


def name_parts(path: Path, kind: str) -> tuple[str, ...]:
    """A Matrix Market folder goes by the folder's name."""
    return path.parts[1:-1] if kind == "mtx" and path.name.startswith("matrix.") else path.parts[1:]


def _report(
    folder: Path, files: list[Path], copies: set[Path], search: Search, forced: str | None
) -> None:
    used = {file for file, _ in search.found}
    for file, kind in search.found:
        if kind == "mtx":
            used.update(*list_names(file))
    if gzipped := sorted(file for file in copies - used if file.with_suffix("") in used):
        note(f"Passing over gzipped copies of inputs in {folder}: {relative(folder, gzipped)}.")
    if search.unreadable:
        warn(
            f"Passing over files in {folder} that cannot be read: "
            f"{relative(folder, search.unreadable)}. {next(iter(search.unreadable.values()))}"
        )
    accounted = used | copies | search.unreadable.keys()
    others = [file for file in files if file not in accounted]
    broken = {file for file in others if folders.is_broken_link(file)}
    folders.warn_of_broken_links(folder, sorted(broken))
    others = [file for file in others if file not in broken]
    if forced and others:
        note(f"--from {forced} passes over other files in {folder}: {relative(folder, others)}.")
    elif others:
        report_passed_over(folder, others)


def _walk(folder: Path, seen: set[Path], *, in_output: bool) -> Iterator[Path]:
    """Whatever may hold data. `seen` holds the folders above, to which a link may lead back."""
    if (real := folder.resolve()) in seen:
        return
    entries = sorted(folders.entries_in(folder), key=lambda entry: entry.name)
    # The tars and tables of an earlier conversion are not worth a remark.
    in_output = in_output or folders.is_output(folder, {entry.name for entry in entries})
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if folders.is_folder(entry):
            if _is_zarr(path := folder / entry.name):
                yield path
            else:
                yield from _walk(path, seen | {real}, in_output=in_output)
        elif (
            entry.name.lower().endswith((*_SUFFIXES, *_H5))
            or (not in_output and looks_like_data(entry.name))
            or (entry.is_symlink() and folders.is_broken_link(folder / entry.name))
        ):
            yield folder / entry.name


def _is_zarr(folder: Path) -> bool:
    with reading(str(folder)):
        marked = (folder / ".zgroup").exists() or (folder / "zarr.json").exists()
    return marked or folder.suffix.lower() == ".zarr"


def _is_h5(path: Path) -> bool:
    return path.name.lower().endswith(_H5)


def _by_name(path: Path) -> str | None:
    with reading(str(path)):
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
        if start != _HDF5 and not _is_h5(path):
            return None
        rehearse(path, depth=1)
        with open_hdf5(path) as root:
            if "obs" in root and "var" in root:
                return "h5ad"
            return "10x" if matrix_groups(root) else None
