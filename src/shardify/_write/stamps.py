"""Hashes that tell whether a command, or a file that it reads, has changed."""

import hashlib
import importlib.metadata
import json
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shardify._schema.options import Options
from shardify._sources.base import Source
from shardify._sources.discover import describe
from shardify._store import manifest as names


def of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def of_source(source: Source) -> str:
    """Changes when the source's files do. One that has none is never taken to be the same."""
    files = source.files()
    return _of_files(files) if files else uuid.uuid4().hex


def of_job(sources: Sequence[Source], stamps: Sequence[str], options: Options) -> str:
    """The same only for the same command on unchanged files."""
    # An append takes its schema from the set itself, whose manifest it is about to replace.
    unread = options.genes.like if options.run.append else None
    paths = [Path(name) for name in options.files() if name != unread]
    tables = _of_files(path / names.NAME if path.is_dir() else path for path in paths)
    described = [describe(source) for source in sources]
    flat = options.flat(run=False) | {"append": options.run.append}
    return of_json([importlib.metadata.version("shardify"), described, stamps, flat, tables])


def _of_files(paths: Iterable[Path]) -> str:
    stats = ((str(path), path.stat() if path.exists() else None) for path in paths)
    return of_json([(name, stat and (stat.st_size, stat.st_mtime_ns)) for name, stat in stats])
