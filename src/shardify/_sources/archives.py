"""Reading inputs of cells from inside tar and zip archives, such as GEO's `GSE1_RAW.tar`.

A member has the path `ARCHIVE/member`, which can be shown and saved in a job. A process that opens
it first unpacks the archive into a temporary folder of its own. Only plain files and folders are
made there, and no part of a member's name can lead out of it.
"""

import atexit
import os
import re
import shutil
import socket
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from shardify._core.errors import InputError
from shardify._sources.read_errors import Unusable, reading
from shardify._sources.registry import CELL_FORMATS

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_MAX_NESTING = 2
_KEPT_BYTES = 4 << 30
"""Before another archive is unpacked, the copies that are not in use are cut down to this size."""


@dataclass
class _UnpackedCopy:
    folder: Path
    size: int
    process: int
    users: int = 0


_copies: dict[tuple[Path, int, int, int], _UnpackedCopy] = {}
"""By the archive's path, size and times. The most recently used is last."""
_lock = threading.Lock()


def has_archive_name(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_SUFFIXES) and not name.endswith(".zarr.zip")


def archive_of(path: Path) -> Path | None:
    """The archive that holds `path`, or None if the path is not a member's."""
    return next((up for up in path.parents if has_archive_name(up) and up.is_file()), None)


@contextmanager
def local_copy(path: Path, tmp: str | None) -> Iterator[Path]:
    """The unpacked copy of a member, or else the path itself."""
    if archive := archive_of(path):
        with unpacked(archive, tmp) as folder:
            yield folder.joinpath(*path.parts[len(archive.parts) :])
    else:
        yield path


@contextmanager
def unpacked(archive: Path, tmp: str | None) -> Iterator[Path]:
    """A folder with the archive's members, under `tmp` or the system's temporary folder."""
    with _lock:
        stat = archive.stat()
        key = (archive, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        copy = _copies.pop(key, None)
        if copy is None or not copy.folder.exists():
            _remove_unused(_KEPT_BYTES)
            copy = _new_copy(archive, Path(tmp or tempfile.gettempdir()).absolute())
        _copies[key] = copy
        copy.users += 1
    try:
        yield copy.folder
    except InputError as error:
        raise InputError(str(error).replace(str(copy.folder), str(archive))) from error
    finally:
        with _lock:
            copy.users -= 1


@atexit.register
def remove_copies() -> None:
    """Remove this process's unpacked copies, except those that are being read."""
    with _lock:
        _remove_unused(-1)


def _remove_unused(kept_bytes: int) -> None:
    unused = [key for key, c in _copies.items() if not c.users and c.process == os.getpid()]
    while unused and sum(_copies[key].size for key in unused) > kept_bytes:
        shutil.rmtree(_copies.pop(unused.pop(0)).folder, ignore_errors=True)


def _new_copy(archive: Path, tmp: Path) -> _UnpackedCopy:
    # The name has the process's id, so that what a killed process leaves can be removed.
    prefix = f".shardify-unpacked-{socket.gethostname()}-{os.getuid()}-"
    try:
        tmp.mkdir(parents=True, exist_ok=True)
        for old in tmp.iterdir():
            owner = re.fullmatch(rf"{re.escape(prefix)}(\d{{1,9}})-\w+", old.name)
            if owner and not _is_running(int(owner[1])):
                shutil.rmtree(old, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=tmp))
    except OSError as error:
        raise InputError(
            f"{archive} cannot be unpacked in {tmp}: {error.strerror}. Name another folder with "
            "--tmp."
        ) from None
    try:
        return _UnpackedCopy(folder, _unpack(archive, folder, str(archive), 0), os.getpid())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_running(process: int) -> bool:
    with suppress(ProcessLookupError):
        os.getpgid(process)
        return True
    return False


def _unpack(archive: Path, folder: Path, shown: str, depth: int) -> int:
    """Write the members into `folder`, and return their size. An inner archive becomes a folder."""
    written: dict[Path, int] = {}
    with reading(shown), ExitStack() as stack:
        file = stack.enter_context(archive.open("rb"))
        is_zip = shown.lower().endswith(".zip")
        for name, size, content in _zip_members(file) if is_zip else _tar_members(file):
            parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
            if "__MACOSX" in parts:
                continue
            if (target := folder.joinpath(*parts)).exists():
                raise Unusable(f"holds {name!r} twice. Unpack it, and keep the right one.")
            if size > shutil.disk_usage(folder).free:
                raise Unusable(
                    "does not fit into the temporary folder when it is unpacked. Name a larger "
                    "one with --tmp."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as out:
                shutil.copyfileobj(content, out, 1 << 20)
            written[target] = size
    for target in written:
        if depth < _MAX_NESTING and has_archive_name(target) and target.name[0] != ".":
            packed = target.rename(target.with_name(f".{target.name}.packed"))
            target.mkdir()
            inner = f"{shown}/{target.relative_to(folder)}"
            written[target] = _unpack(packed, target, inner, depth + 1)
            packed.unlink()
    # If the archive's top level is itself a store, such as zarr, move it into a subfolder, so
    # that it has a path of the form ARCHIVE/member.
    markers = (marker for entry in CELL_FORMATS.values() for marker in entry.markers)
    if not depth and any(folder / marker in written for marker in markers):
        entries, store = list(folder.iterdir()), Path(tempfile.mkdtemp(dir=folder))
        for entry in entries:
            entry.rename(store / entry.name)
        store.rename(folder / (archive.name.partition(".")[0] or "store"))
    return sum(written.values())


def _zip_members(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise Unusable("is protected by a password. Unpack it, and give the folder.")
            if not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, member.file_size, content


def _tar_members(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """A link gives the content of the member that it leads to, and never that of a file on disk."""
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except KeyError:
                raise Unusable(
                    f"holds a link, {member.name!r}, to a file that it does not hold. Pack it "
                    "again with tar --dereference."
                ) from None
            if content:
                yield member.name, member.size, content
        # tarfile stops in silence at a missing or damaged header. Reading on checks gzip's CRC.
        stream = archive.fileobj
        assert stream
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise Unusable("is cut short or damaged: it has no end. Copy it again.")
        while rest := stream.read(1 << 20):
            if rest.strip(b"\0"):
                raise Unusable("has data after its end. Unpack it with tar --ignore-zeros.")
