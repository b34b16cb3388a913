"""Writing files that appear complete or not at all, even if several processes write at once."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARIES = ".*.tmp"
"""The glob pattern of our temporary files, which a killed process leaves behind."""


@contextlib.contextmanager
def temporary_for(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path`."""
    temporary = path.parent / TEMPORARIES.replace("*", uuid.uuid4().hex)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` if the block succeeds. `durable` syncs it first."""
    with temporary_for(path) as temporary, temporary.open("wb") as stream:
        yield stream
        if durable:
            stream.flush()
            os.fsync(stream.fileno())
