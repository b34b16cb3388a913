"""Files that look like data but that no format reads.

A search names those that it passes over. It also refuses to store matrices of cells as samples of
bytes, which the formats `files` and `webdataset` would otherwise do.
"""

import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import counted
from shardify._sources.folders import OnBadFile
from shardify._sources.read_errors import reading


def _ending_in(pattern: str) -> re.Pattern[str]:
    """A regex for file names that end in `pattern`, or in it and a compression suffix."""
    return re.compile(rf"(?:{pattern})(?:\.(?:gz|bz2|xz|zst))?$", re.IGNORECASE)


_UNSUPPORTED_CELLS = _ending_in(r"\.(h5seurat|rds|rda|rdata|robj|qs|qs2)")
_CELLS = _ending_in(
    r"\.(h5ad|loom|h5mu|mtx|zarr|zarr\.zip|tdb|soma)|(bc_matrix|_filtered)\.h5|barcodes\.tsv"
)
_COUNT_TABLE = _ending_in(
    r"(?<![a-z])(counts?|matrix|expr|expression|umis?|dge|tpm|fpkm)(?![a-z]).*\.(csv|tsv|txt|tab)"
    r"|^GS[ME]\d+.*\.(csv|tsv|txt|tab)"
)
_ARCHIVE = _ending_in(r"\.(tar|tgz|zip|7z|rar)")
_ARRAYS = _ending_in(r"\.npz|\.(h5|hdf5)\.(gz|bz2|xz|zst)")
_MAYBE_DATA = _ending_in(
    r"\.(csv|tsv|tab|parquet|feather|arrow|xlsx?|h5|hdf5|npy|mat)|^(?!readme|licen|md5).*\.txt"
)
_IN_AN_ARCHIVE = _ending_in(
    r"^\.zgroup|^zarr\.json|^GSM\d+.*\.(h5|csv|tsv|txt|tar|tgz|zip)"
    r"|^[^.]*(counts\.txt|(counts|matrix|expression)\.(csv|tsv))"
)
"""Parts of zarr stores, GEO's files and count tables, but no usual WebDataset member."""
_TAR = _ending_in(r"\.(tar|tgz)")
_GEO_ARCHIVE = _ending_in(r"^GSE\d+_RAW\.tar")
_PARQUET = _ending_in(r"\.parquet")
_LIKELY_DATA = (_UNSUPPORTED_CELLS, _CELLS, _COUNT_TABLE, _ARCHIVE, _ARRAYS)

_REMEDY = "Save the cells as .h5ad, or as matrix.mtx with barcodes.tsv and features.tsv."


def looks_like_data(name: str) -> bool:
    return any(pattern.search(name) for pattern in (*_LIKELY_DATA, _MAYBE_DATA))


def report_passed_over(folder: Path, files: Sequence[Path]) -> None:
    """Warn of files that probably hold samples, and give a note for the others."""
    likely = {
        file for file in files if file.is_dir() or any(p.search(file.name) for p in _LIKELY_DATA)
    }
    if likely:
        remedy = "To include one, give it as an input of its own."
        if not folder.is_dir():
            remedy = (
                "To add those of another format, give the archive again with --from FORMAT "
                "--append. To add any other, unpack the archive and give that file."
            )
        warn(
            f"Passing over {counted(len(likely), 'file')} in {folder} that may hold samples: "
            f"{relative(folder, sorted(likely))}. {remedy}"
        )
    if others := [file for file in files if file not in likely]:
        note(f"Passing over files in {folder} that are not inputs: {relative(folder, others)}.")


def relative(folder: Path, files: Iterable[Path]) -> str:
    """A short list of the files for a message, as paths from `folder`."""
    return listing(file.relative_to(folder).as_posix() for file in files)


def refuse_other_cell_format(path: Path) -> None:
    if found := _UNSUPPORTED_CELLS.search(path.name):
        raise InputError(f"{path} is a .{found[1]} file, which shardify cannot read. {_REMEDY}")


def refuse_cells_as_bytes(path: Path, files: Sequence[Path]) -> None:
    """Refuse a folder if over a fifth of its files are matrices."""
    patterns = (_UNSUPPORTED_CELLS, _CELLS, _COUNT_TABLE, _PARQUET)
    matrices = [file for file in files if any(p.search(file.name) for p in patterns)]
    if len(matrices) * 5 > len(files):
        cause, remedy = "matrices that shardify cannot read", _REMEDY
        if all(_PARQUET.search(file.name) for file in matrices):
            cause = "parquet files, but none with cells as lists of numbers"
            remedy = "Give the folder of the cells."
        raise InputError(
            f"{path} holds {cause}: {relative(path, matrices)}. {remedy} To store each file as "
            "one sample of bytes, give --from files."
        )


def with_count_table_hint(on_bad_file: OnBadFile, table: Path) -> OnBadFile:
    """Add a hint to the error for a table that fails as a list of files: it may hold counts."""
    hint = f"If {table.name} is a table of counts, give --from table."

    def report(path: Path, error: InputError) -> None:
        # An error of several lines lists missing files. Others were found, so it is a list.
        is_list = path != table or "\n" in str(error) or _PARQUET.search(table.name)
        on_bad_file(path, error if is_list else InputError(f"{error} {hint}"))

    return report


def is_tar_of_cells(path: Path) -> bool:
    """Whether a file is a tar whose first members are matrices, such as GEO's `GSE1_RAW.tar`."""
    if not _TAR.search(path.name) or not path.is_file():
        return False
    if _GEO_ARCHIVE.search(path.name):
        return True
    patterns = (_UNSUPPORTED_CELLS, _CELLS, _IN_AN_ARCHIVE)
    return any(pattern.search(name) for name in _first_members(path) for pattern in patterns)


def refuse_unnamed_archive(path: Path) -> None:
    """Archives are known by their suffix, which a download from GEO's link may lack."""
    if re.fullmatch(r"\.[A-Za-z]\w*", path.suffix) or not path.is_file():
        return
    with reading(str(path)), path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if kind := "zip" if is_zip else "tar" if any(_first_members(path)) else None:
        raise InputError(
            f"{path} is a {kind} archive, but is not named like one. Rename it, or link to it, "
            f"so that the name ends in .{kind}."
        )


def _first_members(path: Path) -> Iterator[str]:
    """The names of a tar's first members. Damage is reported by the source that reads it."""
    with (
        suppress(tarfile.TarError, OSError, EOFError, ValueError, zlib.error),
        path.open("rb") as file,
        tarfile.open(fileobj=file) as archive,
    ):
        yield from (Path(member.name).name for member in islice(archive, 50))
