"""Hashes that tell whether a command, or a file that it reads, has changed."""

import hashlib
import importlib.metadata
import json
import os
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardify._sources.base import Source
from shardify._sources.cells.containers import LAYER, RAW
from shardify._sources.cells.source import CellFile
from shardify._sources.discover import describe
from shardify._sources.hdf5_links import linked_files
from shardify._sources.records.files import FilesSource
from shardify._sources.records.sessions import SessionSource
from shardify._store import manifest as names
from shardify._store.shard_set import catalog_of, open_shards
from shardify._write.options import Options


class _Stamp(NamedTuple):
    """The machine that looked at a source's files, and three hashes of what it saw.

    Attributes:
        sizes: Of their names, sizes and modification times, which a faithful copy shares.
        inodes: Of their inode numbers.
        changes: Of their ctimes, which every write moves and no program can set back.
    """

    host: str
    sizes: str
    inodes: str
    changes: str


def of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def of_source(source: Source) -> str:
    """Changes when any file that the source reads does."""
    return ":".join(_of_files(files_read(source)))


def still_holds(stamp: str, source: Source) -> bool:
    """Whether the source's files are as they were. Another machine may have its own copies."""
    if stamp.count(":") != len(_Stamp._fields) - 1:
        return False  # Another release planned the job.
    then, now = _Stamp(*stamp.split(":")), _of_files(files_read(source))
    copies = now.host != then.host and now.inodes != then.inodes
    return now.sizes == then.sizes if copies else now[1:] == then[1:]


def of_job(sources: Sequence[Source], stamps: Sequence[str], options: Options) -> str:
    """The same only for the same command on unchanged files, on whichever machine it is given."""
    # What a Python object yields depends on its code and its state, of which files tell nothing.
    described = [describe(source) or uuid.uuid4().hex for source in sources]
    files = [stamp.partition(":")[2] for stamp in stamps]
    flat = options.flat(run=False) | {"append": options.run.append}
    version = importlib.metadata.version("shardify")
    return of_json([version, described, files, flat, list(_of_named_files(options))])


def files_read(source: Source) -> Iterator[str | Path]:
    """`files()`, and the files that a list, a folder, a zarr store or an HDF5 link stands for."""
    if isinstance(source, FilesSource):
        yield from (path for path in source.files() if not path.is_dir())
        yield from source.sample_files()
    elif isinstance(source, CellFile) and Path(source.path).is_dir():
        yield from files_under(Path(source.path))
    else:
        yield from source.files()
    if isinstance(source, SessionSource):
        yield from source.linked
    elif isinstance(source, CellFile) and source.format == "h5ad" and Path(source.path).exists():
        keys = ["obs", "var", "raw/X" if source.matrix == RAW else source.matrix]
        keys += [LAYER + name for name in source.layers] + [f"obsm/{key}" for key in source.obsm]
        yield from linked_files(source.path, keys)


def files_under(folder: Path) -> Iterator[str]:
    """All of them, in a fixed order. Links are followed, but into each folder only once."""
    seen = set()
    for top, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(top))
        folders[:] = sorted(f for f in folders if os.path.realpath(Path(top, f)) not in seen)
        yield from (f"{top}{os.sep}{name}" for name in sorted(files))


def _of_files(paths: Iterable[str | Path]) -> _Stamp:
    sizes, inodes, changes = (hashlib.sha256() for _ in range(3))
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116 (pathlib costs more than the stat)
        except (FileNotFoundError, NotADirectoryError):
            continue
        sizes.update(b"%b\0%d %d\0" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns))
        inodes.update(b"%d " % stat.st_ino)
        changes.update(b"%d " % stat.st_ctime_ns)
    hashes = (hashed.hexdigest()[:16] for hashed in (sizes, inodes, changes))
    return _Stamp(of_json(socket.gethostname()), *hashes)


def _of_named_files(options: Options) -> Iterator[Any]:
    """They are small enough to be known by their content."""
    like = options.genes.like
    if like and "://" in like and not options.run.append:
        yield catalog_of(open_shards(like)).manifest.to_bytes().decode()
    for name in options.files():
        # An append takes its schema from the set itself, whose manifest it is about to replace.
        if options.run.append and name == like:
            continue
        path = Path(name, names.NAME) if Path(name).is_dir() else Path(name)
        if not path.is_file():
            yield uuid.uuid4().hex  # A pipe may give anything.
            continue
        with path.open("rb") as file:
            yield path.stat().st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest()
