"""Hashes that tell whether a command, or a file that it reads, has changed.

A job saves them when it is planned. Its finished tasks are used again only while they still match.
"""

import hashlib
import importlib.metadata
import json
import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardify._core.urls import UrlPath, as_path, is_url
from shardify._sources.base import Source
from shardify._sources.cells.source import CellFile
from shardify._sources.discover import describe
from shardify._sources.records.files import FilesSource
from shardify._sources.records.sessions import SessionSource
from shardify._sources.stored.shards import open_at
from shardify._store.shard_set import catalog_of
from shardify._store.storage import MANIFEST
from shardify._write.options import Options


class _SourceFingerprint(NamedTuple):
    """Four hashes, of what one machine sees of a source's files. No file's content is read.

    Attributes:
        host: The machine's name.
        sizes: The files' names, sizes and modification times, which a faithful copy shares. For a
            file at a URL, the ETag stands for the time.
        inodes: Their inode numbers.
        ctimes: Their ctimes, which every write moves and no program can set back.
    """

    host: str
    sizes: str
    inodes: str
    ctimes: str


def of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def of_source(source: Source) -> str:
    """Return the four hashes of a `_SourceFingerprint`, joined by colons."""
    sizes, inodes, ctimes = (hashlib.sha256() for _ in range(3))
    for path in files_read(source):
        if is_url(os.fspath(path)) and isinstance(url := as_path(path), UrlPath):
            sizes.update(json.dumps([str(url), url.entry]).encode())
            continue
        try:
            stat = os.stat(path)  # noqa: PTH116 (pathlib costs more than the stat)
        except (FileNotFoundError, NotADirectoryError):
            continue
        sizes.update(b"%b\0%d %d\0" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns))
        inodes.update(b"%d " % stat.st_ino)
        ctimes.update(b"%d " % stat.st_ctime_ns)
    hashes = [hashed.hexdigest()[:16] for hashed in (sizes, inodes, ctimes)]
    return ":".join([of_json(socket.gethostname()), *hashes])


def is_unchanged(source: Source, fingerprint: str) -> bool:
    """Whether the source's files are as they were when `of_source` gave `fingerprint`."""
    if fingerprint.count(":") != len(_SourceFingerprint._fields) - 1:
        return False  # Another release planned the job.
    then, now = (_SourceFingerprint(*text.split(":")) for text in (fingerprint, of_source(source)))
    if now.host != then.host and now.inodes != then.inodes:
        return now.sizes == then.sizes  # This machine has its own copies of the files.
    return now == then._replace(host=now.host)


def of_job(sources: Sequence[Source], source_fingerprints: Sequence[str], options: Options) -> str:
    """Hash a whole command: shardify's version, the sources, the options, and all their files.

    The machine's name is left out, so that a job can be resumed on another machine.
    """
    # Nothing shows that a Python object is unchanged, so it gets a random value.
    descriptions = [describe(source) or uuid.uuid4().hex for source in sources]
    files = [fingerprint.partition(":")[2] for fingerprint in source_fingerprints]
    values = options.for_job() | {"append": options.run.append}
    version = importlib.metadata.version("shardify")
    return of_json([version, descriptions, files, values, list(_of_option_files(options))])


def _of_option_files(options: Options) -> Iterator[Any]:
    """Hash the files that options name. They are small, so their whole content is read."""
    like = options.genes.like
    if like and "://" in like and not options.run.append:
        yield catalog_of(open_at(like)).manifest.to_bytes().decode()
    for option, name in options.named_paths():
        if option != "like" and isinstance(url := as_path(name), UrlPath):
            yield url.entry
    for name in options.files():
        # An append takes its schema from the shard set itself, whose manifest it will replace.
        if options.run.append and name == like:
            continue
        path = Path(name, MANIFEST) if Path(name).is_dir() else Path(name)
        if not path.is_file():
            yield uuid.uuid4().hex  # A pipe may give something else each time.
            continue
        with path.open("rb") as file:
            yield path.stat().st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest()


def files_read(source: Source) -> Iterator[str | Path]:
    """Yield `source.files()`, and the files behind a list, a folder, a zarr or an HDF5 link."""
    if isinstance(source, FilesSource):
        yield from (path for path in source.files() if not path.is_dir())
        yield from source.sample_files()
    elif isinstance(source, CellFile) and (folder := as_path(source.path)).is_dir():
        yield from folder.files_below() if isinstance(folder, UrlPath) else files_under(folder)
    else:
        yield from source.files()
    if isinstance(source, SessionSource):
        yield from source.linked
    elif isinstance(source, CellFile):
        yield from source.linked_files()


def files_under(folder: Path) -> Iterator[str]:
    """Yield every file in a fixed order. Links are followed, but each folder is entered once."""
    seen = set()
    for top, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(top))
        folders[:] = sorted(f for f in folders if os.path.realpath(Path(top, f)) not in seen)
        yield from (f"{top}{os.sep}{name}" for name in sorted(files))
