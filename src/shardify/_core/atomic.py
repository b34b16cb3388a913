"""Files that appear whole or not at all, even if several processes write one at once."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARIES = ".*.tmp"
"""Matches what a killed process leaves behind."""


@contextlib.contextmanager
def aside(path: Path) -> Iterator[Path]:
    """A name to write to, which takes the place of `path` if all goes well."""
    temporary = path.parent / TEMPORARIES.replace("*", uuid.uuid4().hex)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """The same, opened. `durable` flushes it to disk before it takes that place."""
    with aside(path) as temporary, temporary.open("wb") as stream:
        yield stream
        if durable:
            stream.flush()
            os.fsync(stream.fileno())
