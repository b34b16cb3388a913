"""Writing an HDF5 file on a disk that may fill up, for `export`.

After a failed write, the HDF5 library cannot close its file, and crashes the process when it tries.
So HDF5 writes through a stream that never reports a failure, and we raise the error ourselves.
"""

import contextlib
import errno
import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py

from shardify._core.atomic import temporary_for
from shardify._core.errors import ShardifyError


class _UnfailingStream(io.RawIOBase):
    """A file that keeps its first error in `error` and does not raise it.

    From then on writes are kept in memory, so that HDF5 can still read back what it wrote.
    """

    def __init__(self, file: io.FileIO) -> None:
        self.error: OSError | None = None
        self._file = file
        self._unwritten: list[tuple[int, bytes]] = []  # The offset and data of each write.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def write(self, buffer: Any) -> int:
        start, data = self.tell(), memoryview(buffer).cast("B")
        with self._recording_errors():
            rest = data
            while rest and not self.error:
                rest = rest[self._file.write(rest) :]
        if self.error:
            self._unwritten.append((start, bytes(data)))
            self.seek(start + len(data))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, into = self.tell(), memoryview(buffer).cast("B")
        with self._recording_errors():
            into[:] = self._file.read(len(into)).ljust(len(into), b"\0")
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(into), offset + len(data))
            if low < high:
                into[low - start : high - start] = data[low - offset : high - offset]
        return self.seek(start + len(into)) - start

    def truncate(self, size: int | None = None) -> int:
        with self._recording_errors():
            self._file.truncate(size)
        return self.tell() if size is None else size

    def sync(self) -> None:
        """Flush the file to disk. A network file system may report a full disk only now."""
        with self._recording_errors():
            os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Record Ctrl-C in a list. If it were raised in the stream, HDF5 would see a failed write."""
    received: list[int] = []
    can_defer = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_defer:
        signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        if can_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def whole_hdf5(path: Path) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield a new HDF5 file, which appears whole or not at all, and a function `check`.

    `check` raises after a failed write or Ctrl-C. Call it often, as failed writes fill memory.
    """

    def check() -> None:
        if interrupts:
            raise KeyboardInterrupt
        if stream.error:
            raise _cannot_write(path, stream.error)

    with temporary_for(path) as temporary, _deferred_interrupts() as interrupts:
        try:
            file = io.FileIO(temporary, "w+")
        except OSError as error:
            raise _cannot_write(path, error) from error
        with file:
            stream = _UnfailingStream(file)
            with h5py.File(stream, "w") as root:
                yield root, check
            stream.sync()
            check()


def _cannot_write(path: Path, error: OSError) -> ShardifyError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space, or write it to another disk" if full else "Write it elsewhere"
    return ShardifyError(f"{path} cannot be written: {error.strerror}. {remedy}.")
