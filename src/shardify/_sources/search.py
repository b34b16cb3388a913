"""Finding the inputs at or under a path, and the format of each, by asking the registry.

Formats of cells come first: every such file or store in a folder is an input of its own. A path
that holds no cells is offered, as a whole, to each of the other formats in turn. Formats marked
`only_if_alone` are searched for last, in a folder that gives no input without them.
So are archives.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shardify._core.errors import InputError, note, warn
from shardify._sources import archives, folders, unread_files
from shardify._sources.hdf5.files import open_hdf5
from shardify._sources.hdf5.guard import probe_file
from shardify._sources.read_errors import reading
from shardify._sources.registry import (
    CELL_FORMATS,
    FORMATS,
    MODULE_FORMATS,
    SHARDS,
    CellFormat,
    Format,
    ModuleFormat,
)
from shardify._sources.unread_files import relative

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class FoundInput(NamedTuple):
    """A path or an object. For a file of cells, `folder` is the folder whose search found it."""

    value: Any
    format: Format
    folder: Path | None = None


def find_inputs(path: Path, forced: str | None, tmp: str | None = None) -> list[FoundInput]:
    """The inputs at or under `path`, sorted: at least one.

    `forced` is the value of `--from`, and `tmp` that of `--tmp`, where archives are unpacked.
    """
    if forced != "webdataset" and SHARDS.reader.recognises(path):
        return [FoundInput(path, SHARDS)]
    if forced and forced not in CELL_FORMATS:
        return [FoundInput(path, FORMATS[forced])]
    if path.is_dir() and not _by_name(path):
        return _find_in_folder(path, forced, tmp)
    if _is_archive(path, forced):
        if found := _find_in_archive(path, forced, tmp):
            return found
        raise InputError(
            f"{path} holds no {forced or 'known'} input of cells. Unpack it and give the folder, "
            "or give --from webdataset for a tar of samples."
        )
    if forced != "zarr":
        unread_files.refuse_unnamed_archive(path)
    if entry := CELL_FORMATS[forced] if forced else _by_name(path) or _by_content(path):
        return [FoundInput(path, entry)]
    return [FoundInput(path, _module_format(path, {}))]


def _search_order(forced: str | None) -> list[list[CellFormat]]:
    """Groups of formats. A folder's inputs are those of the first group that it has."""
    if forced:
        return [[CELL_FORMATS[forced]]]
    later = [entry for entry in CELL_FORMATS.values() if entry.only_if_alone]
    # Text tables come last, since beside any other format they are usually its metadata.
    return [
        [entry for entry in CELL_FORMATS.values() if not entry.only_if_alone],
        [entry for entry in later if entry.name != "table"],
        [entry for entry in later if entry.name == "table"],
    ]


def _find_in_folder(folder: Path, forced: str | None, tmp: str | None) -> list[FoundInput]:
    files = list(_walk(folder, set(), in_output=False))
    unreadable: dict[Path, InputError] = {}
    first, *later = _search_order(forced)
    if found := _search_folder(folder, files, first, unreadable, forced):
        return found
    try:
        if forced:
            raise InputError(f"{folder} holds no {forced} input. Check --from.")
        return [FoundInput(folder, _module_format(folder, unreadable))]
    except InputError:
        packed = (file for file in files if _is_archive(file, forced))
        members = {file: _find_in_archive(file, forced, tmp) for file in packed}
        if found := [one for inputs in members.values() for one in inputs]:
            unread_files.report_passed_over(folder, [f for f in files if not members.get(f)])
            return found
        for formats in later:
            if found := _search_folder(folder, files, formats, unreadable):
                return found
        if unreadable:
            raise next(iter(unreadable.values())) from None
        raise


def _is_archive(path: Path, forced: str | None) -> bool:
    """Whether a file is an archive to unpack, and neither a zarr store nor a tar of samples."""
    if not archives.has_archive_name(path) or not path.is_file():
        return False
    if path.suffix.lower() == ".zip":
        with reading(str(path)):
            return not CELL_FORMATS["zarr"].reader.recognises(path)
    return bool(forced) or unread_files.is_tar_of_cells(path)


def _find_in_archive(archive: Path, forced: str | None, tmp: str | None) -> list[FoundInput]:
    """The inputs of cells among an archive's members, which are searched as a folder is."""
    with archives.unpacked(archive, tmp) as folder:
        files = list(_walk(folder, set(), in_output=False))
        unreadable: dict[Path, InputError] = {}
        for formats in _search_order(forced):
            if found := _search_folder(folder, files, formats, unreadable, forced, archive):
                if any(one.format.name == "soma" for one in found):
                    raise InputError(
                        f"{archive} holds a SOMA store. Unpack it and give the folder."
                    )
                members = [archive.joinpath(*one.value.relative_to(folder).parts) for one in found]
                return [
                    FoundInput(member, one.format, archive)
                    for member, one in zip(members, found, strict=True)
                ]
        if unreadable:
            raise next(iter(unreadable.values()))
    return []


def _module_format(path: Path, unreadable: dict[Path, InputError]) -> ModuleFormat:
    """The format that takes the whole path. Matrices of cells are not taken for bytes."""
    entries = sorted(MODULE_FORMATS, key=lambda entry: entry.takes_any_file)
    other = next((entry for entry in entries if entry.reader.recognises(path)), None)
    files = list(islice(folders.walk(path), 1000)) if path.is_dir() else [path]
    if other is None or other.stores_bytes:
        for file in filter(unread_files.is_tar_of_cells, files):
            raise InputError(
                f"{file} is an archive of single-cell files, but none is in a format that shardify "
                "reads. To store its members as samples of bytes, give --from webdataset."
            )
    if (other is None or other.takes_any_file) and path.is_dir():
        if len(unreadable) * 5 > len(files):
            raise next(iter(unreadable.values()))
        unread_files.refuse_cells_as_bytes(path, files)
    if other:
        return other
    data = [file for file in files if file != path and unread_files.looks_like_data(file.name)]
    raise InputError(
        f"{path} {'holds nothing' if path.is_dir() else 'is not'} in a format that shardify "
        f"recognises. Name a format with --from: {', '.join(FORMATS)}."
        + (f" It holds {relative(path, data)}." if data else "")
    )


def _search_folder(
    folder: Path,
    files: list[Path],
    formats: list[CellFormat],
    unreadable: dict[Path, InputError],
    forced: str | None = None,
    archive: Path | None = None,
) -> list[FoundInput]:
    """The inputs of these formats among a folder's files. If there are any, report the others.

    Files that cannot be opened to find their format are added to `unreadable`. If the folder is
    the unpacked copy of an `archive`, messages name that.
    """
    present = set(files)
    copies = {f for f in files if f.suffix.lower() == ".gz" and f.with_suffix("") in present}
    shared = tuple(end for entry in formats for end in entry.shared_suffixes)
    named = {}
    for file in (file for file in files if file not in copies):
        try:
            entry = _by_name(file) or (_by_content(file) if _ends_in(file, shared) else None)
        except InputError as error:
            unreadable[file] = error
            continue
        if entry in formats:
            named[file] = entry
    found = _without_strays(named)
    # A damaged .h5 among Cell Ranger's files is one of them, and must be reported as a bad input.
    for entry in formats if forced else set(found.values()):
        for file in [file for file in unreadable if _ends_in(file, entry.shared_suffixes)]:
            found[file] = entry
            del unreadable[file]
    if not found:
        return []

    shown = archive or folder
    used = set(found).union(*(entry.reader.side_files(file) for file, entry in found.items()))
    if gzipped := sorted(file for file in copies - used if file.with_suffix("") in used):
        note(f"Passing over gzipped copies of inputs in {shown}: {relative(folder, gzipped)}.")
    if unreadable:
        warn(
            f"Passing over files in {shown} that cannot be read: "
            f"{relative(folder, unreadable)}. {next(iter(unreadable.values()))}"
        )
    others = present - used - copies - unreadable.keys()
    broken = set(filter(folders.is_broken_link, others))
    folders.warn_of_broken_links(folder, sorted(broken))
    rest = sorted(others - broken)
    if forced and (unasked := [file for file in rest if file not in named]):
        note(f"--from {forced} passes over other files in {shown}: {relative(folder, unasked)}.")
        rest = [file for file in rest if file in named]
    unread_files.report_passed_over(shown, [shown / file.relative_to(folder) for file in rest])
    return [FoundInput(file, found[file], folder) for file in sorted(found)]


def _without_strays(named: dict[Path, CellFormat]) -> dict[Path, CellFormat]:
    """Leave out stray files, such as an .mtx with no list of names, unless there is nothing else.

    Those with side files come next. Opening any other gives the error that says what it lacks.
    """
    if usual := {file: entry for file, entry in named.items() if not entry.reader.is_stray(file)}:
        return usual
    sides = {file: entry.reader.side_files(file) for file, entry in named.items()}
    parts = set().union(*sides.values())
    whole = {file: entry for file, entry in named.items() if sides[file] and file not in parts}
    first: dict[tuple[Path, ...], Path] = {}
    for file in whole:
        if (other := first.setdefault(tuple(sides[file]), file)) != file:
            raise InputError(
                f"{other} and {file.name} share {sides[file][0].name}, so they hold the same "
                "cells. Give the one to convert as the input. Unpack an archive first."
            )
    return whole or named


def _walk(folder: Path, above: set[Path], *, in_output: bool) -> Iterator[Path]:
    """The files and stores that may hold data. A link to a folder in `above` is not followed."""
    if (real := folder.resolve()) in above:
        return
    entries = sorted(folders.entries_in(folder), key=lambda entry: entry.name)
    # The tars and tables of an earlier conversion need no mention.
    in_output = in_output or folders.is_output(folder, {entry.name for entry in entries})
    formats = CELL_FORMATS.values()
    suffixes = tuple(end for entry in formats for end in entry.suffixes + entry.shared_suffixes)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if folders.is_folder(entry):
            if _by_name(path := folder / entry.name):
                yield path
            else:
                yield from _walk(path, above | {real}, in_output=in_output)
        elif (
            entry.name.lower().endswith(suffixes)
            or (not in_output and unread_files.looks_like_data(entry.name))
            or (entry.is_symlink() and folders.is_broken_link(folder / entry.name))
        ):
            yield folder / entry.name


def _ends_in(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _by_name(path: Path) -> CellFormat | None:
    """The format that a file's suffix gives, or a folder's suffix or marker files."""
    with reading(str(path)):
        is_folder = path.is_dir()
        for entry in CELL_FORMATS.values():
            if not is_folder and _ends_in(path, entry.suffixes):
                return entry
            if is_folder and entry.markers:
                is_marked = any((path / name).exists() for name in entry.markers)
                if is_marked or path.suffix.lower() in entry.suffixes:
                    return entry
    return None


def _by_content(path: Path) -> CellFormat | None:
    """The first format whose reader recognises the file."""
    unread_files.refuse_other_cell_format(path)
    with reading(str(path)):
        if path.exists() and not path.is_file():
            return None
        with path.open("rb") as file:
            is_hdf5 = file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
        formats = CELL_FORMATS.values()
        if found := next((e for e in formats if not e.hdf5 and e.reader.recognises(path)), None):
            return found
        if not is_hdf5 and not any(e.hdf5 and _ends_in(path, e.shared_suffixes) for e in formats):
            return None
        probe_file(path, depth=1)
        with open_hdf5(path) as root:
            return next((e for e in formats if e.hdf5 and e.reader.recognises(root)), None)
