"""Files in and out of the page cache."""

import os
import time
from pathlib import Path

CAN_EVICT = hasattr(os, "posix_fadvise")
READ_BYTES = 8 * 2**20
PROBE_BYTES = 2**30


def files_of(path: str | Path) -> list[Path]:
    path = Path(path)
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def size_of(path: str | Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def flush(path: str | Path) -> None:
    """Finish writing, which would otherwise go on during a later run."""
    for file in files_of(path):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())


def evict(path: str | Path) -> None:
    flush(path)  # Dirty pages are not dropped.
    for file in files_of(path):
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: str | Path, limit: float = float("inf")) -> int:
    """Read the files in order, which leaves them cached. Returns the bytes read."""
    buffer, total = bytearray(READ_BYTES), 0
    for file in files_of(path):
        with file.open("rb", buffering=0) as handle:
            while total < limit and (count := handle.readinto(buffer)):
                total += count
    return total


def sequential_rate(path: str) -> dict:
    evict(path)
    start = time.perf_counter()
    total = read_through(path, PROBE_BYTES)
    return {"bytes_a_second": total / (time.perf_counter() - start)}
