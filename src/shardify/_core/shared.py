"""Letting the processes of a node share one copy of an array that each of them has computed.

The array is saved in a temporary file that is named by its content, and every process maps that
file. So the processes need not know of each other, and no file can be out of date. The file is
removed when the process that wrote it drops the array. Others keep their mappings.
"""

import contextlib
import hashlib
import mmap
import os
import stat
import tempfile
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardify._core.cleanup import finalize_here
from shardify._core.errors import note
from shardify._core.locks import exclusive_lock, try_to_lock

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

MIN_BYTES = 1 << 18
_PIECE_BYTES = 1 << 20
_LOCK_SECONDS = 60.0


def node_shared(array: np.ndarray) -> np.ndarray:
    """Return an equal, read-only array in shared memory, or `array` if it is small."""
    if array.nbytes < MIN_BYTES or fcntl is None:
        return array
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    try:
        mapping = _map(_folder() / hashlib.sha256(content).hexdigest()[:32], content)
    except OSError as error:
        note(
            f"This process keeps its own copy of a table of the samples ({error}). To share one "
            "among a node's ranks, set TMPDIR to a local folder with free space."
        )
        return array
    return np.frombuffer(mapping, array.dtype).reshape(array.shape)


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"shardify-tables-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise OSError(f"other users can change {folder}")
    return folder


def _map(path: Path, content: memoryview) -> mmap.mmap:
    """Map the file at `path`, after writing it if it is absent or incomplete."""
    # The folder's lock is held for one write at most, and keeps a second process from repeating it.
    with exclusive_lock(path.parent / "lock", _LOCK_SECONDS):
        _remove_unused(path.parent)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if _holds(file, content):
                return _locked_mapping(file)
        return _write_and_map(path, content)


def _write_and_map(path: Path, content: memoryview) -> mmap.mmap:
    path.unlink(missing_ok=True)  # Never write into a file that another process may have mapped.
    try:
        path.write_bytes(content)
        with path.open("rb") as file:
            mapping = _locked_mapping(file)
    except OSError:
        path.unlink(missing_ok=True)
        raise
    finalize_here(mapping, partial(_remove, path))
    return mapping


def _locked_mapping(file: BinaryIO) -> mmap.mmap:
    """Map a file, and mark it as in use. The mapping's own descriptor keeps the lock."""
    fcntl.flock(file, fcntl.LOCK_SH)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _holds(file: BinaryIO, content: memoryview) -> bool:
    starts = range(0, len(content) + 1, _PIECE_BYTES)
    return all(file.read(_PIECE_BYTES) == bytes(content[at : at + _PIECE_BYTES]) for at in starts)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_unused(folder: Path) -> None:
    """Remove the files that killed processes left behind, which are those that nobody locks."""
    for path in folder.iterdir():
        if path.name != "lock":
            with contextlib.suppress(OSError), path.open("r+b") as file:
                if try_to_lock(file):
                    path.unlink()
