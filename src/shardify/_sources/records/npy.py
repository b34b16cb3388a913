"""Reading the arrays of an npz file a few rows at a time, for npz.py and signals.py.

`np.load` would read each array whole. Object arrays are refused, so nothing is unpickled.
"""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from shardify._core.errors import InputError
from shardify._core.urls import as_path

_CHUNK = 1 << 20
# What zipfile and NumPy's header parser raise on damaged bytes.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class ArrayReader:
    """Reads one array's rows in order. `dtype` has this machine's byte order."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self._stream = archive.open(member)
        version_1 = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if version_1 else npy.read_array_header_2_0
        self.shape, fortran, self._stored_dtype = read_header(self._stream)
        if self._stored_dtype.hasobject:
            raise InputError(
                f"{archive.filename}: {member.filename.removesuffix('.npy')!r} is an object array, "
                "and reading it could run code. Save it as numbers or as fixed-width text."
            )
        self.dtype = self._stored_dtype.newbyteorder("=")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if self._stream.tell() + self.nbytes != member.file_size:
            raise ValueError(f"{member.filename} is not the size that its header gives")
        self.fortran_order = fortran and len(self.shape) > 1
        self._rest: np.ndarray | None = None

    def take(self, rows: int) -> np.ndarray:
        """Return the next rows in C order. An array in Fortran order has to be read whole."""
        if not self.fortran_order:
            return self._read((rows, *self.shape[1:]))
        if self._rest is None:
            self._rest = self._read(self.shape[::-1]).T
        taken, self._rest = self._rest[:rows], self._rest[rows:]
        return np.ascontiguousarray(taken)

    def whole(self) -> np.ndarray:
        return self.take(self.shape[0] if self.shape else 1).reshape(self.shape)

    def finish(self) -> None:
        """Read to the end, where zipfile checks the CRC."""
        while self._stream.read(_CHUNK):
            pass

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        raw = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        for start in range(0, len(raw), _CHUNK):
            size = min(_CHUNK, len(raw) - start)
            data = self._stream.read(size)
            if len(data) < size:
                raise EOFError("an array ends early")
            raw[start : start + size] = np.frombuffer(data, np.uint8)
        return raw.view(self._stored_dtype).reshape(shape).astype(self.dtype, copy=False)


@contextmanager
def open_npz(path: str | Path) -> Iterator[dict[str, ArrayReader]]:
    """Yield a reader for each array. Damage found in the `with` block raises an InputError."""
    try:
        with as_path(path).open("rb") as file, zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            _check_member_count(as_path(path), len(members))
            yield {m.filename.removesuffix(".npy"): ArrayReader(archive, m) for m in members}
    except InputError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{path} is not a readable npz file ({error}). Replace it, or pass --skip-bad."
        ) from None


def _check_member_count(path: Path, found: int) -> None:
    """Compare with the count in the zip's last 22 bytes, since damage can hide a member."""
    with path.open("rb") as file:
        file.seek(-22, os.SEEK_END)
        end = file.read()
    if end.startswith(b"PK\x05\x06") and int.from_bytes(end[10:12], "little") != min(found, 0xFFFF):
        raise ValueError("its directory leaves out an array")
