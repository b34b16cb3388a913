"""Paths of inputs at a URL, which stand wherever a local `Path` does.

A path holds no password, query or storage option, so it can be shown and saved. Those are kept by
its `Server`, which is looked up by the path's host, for as long as the conversion runs.
"""

import errno
import io
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from stat import S_IFDIR, S_IFREG
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import quote, unquote

from shardify._core.errors import InputError
from shardify._core.location import HTTP, RemoteLocation
from shardify._core.servers import RefusedError, RemoteEntry, Server

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://([^/?#]*)(.*)", re.DOTALL)
_BLOCK = 1 << 16
_MAX_READ_AHEAD, _MAX_REQUEST, _KEPT_BLOCKS = 64, 256, 1024
"""In blocks: 4 MiB, 16 MiB and 64 MiB."""


@dataclass(eq=False)
class _Access:
    """One conversion's storage options, its servers by host, and the blocks that it last read."""

    options: Mapping[str, Any]
    servers: dict[str, Server] = field(default_factory=dict)
    blocks: dict[tuple[Any, ...], bytes] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def server(self, host: str, url: str | None = None) -> Server:
        """`url` is `host` with a user and a password."""
        with self.lock:
            if host not in self.servers or (url and url != self.servers[host].url):
                options = self.options
                if options and all(_is_protocol(name) for name in options):
                    options = options.get(host.partition(":")[0], {})
                self.servers[host] = Server.at(url or host, options)
            return self.servers[host]


_accesses = [_Access({})]
_own_access: ContextVar[_Access | None] = ContextVar("access", default=None)


def _access(host: str = "") -> _Access:
    """The access that this thread opened, else the newest that knows `host`, else the newest."""
    known = (access for access in _accesses[:0:-1] if host in access.servers)
    return _own_access.get() or next(known, _accesses[-1])


def _is_protocol(name: str) -> bool:
    from fsspec import available_protocols

    return name in available_protocols()


@contextmanager
def remote_access(
    options: Mapping[str, Any] | None, known: Iterable[Server] = ()
) -> Iterator[None]:
    """Reach URLs with these storage options, or through the `servers()` of another process."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"storage_options is a dict, not {type(options).__name__}.")
    access = _Access(options or {}, {server.location.shown(): server for server in known})
    _accesses.append(access)
    token = _own_access.set(access)
    try:
        yield
    finally:
        _own_access.reset(token)
        _accesses.remove(access)


def servers() -> list[Server]:
    return list(_access().servers.values())


def refresh() -> None:
    """Forget what the servers have said about their files, so that a change is seen."""
    for server in servers():
        server.refresh()


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_credentials(text: str) -> str:
    """Text that may be a URL, or NAME=URL, with the URL as its path shows it."""
    name, equals, url = ("", "", text) if is_url(text) else text.partition("=")
    return f"{name}{equals}{as_path(url)}" if is_url(url) else text


def as_path(name: str | os.PathLike[str]) -> Path:
    """A `UrlPath` for a URL, and a plain `Path` for anything else."""
    if isinstance(name, Path):
        return name
    if not (match := _URL.match(text := os.fspath(name))):
        return Path(text)
    scheme, authority, rest = match[1].lower(), match[2], match[3]
    if scheme == "file":
        return Path(authority + rest)
    if len(RemoteLocation(text, {}).protocols) > 1:
        raise InputError(f"An input's URL cannot be chained with '::', as this {scheme}:// one is.")
    query = ""
    if scheme in HTTP:
        rest, _, query = rest.partition("#")[0].partition("?")
        rest = unquote(rest)
    path = UrlPath(f"{scheme}:/{authority.rpartition('@')[2]}{rest}")
    if len(path.parts) < 2:
        raise InputError(f"{scheme}:// needs the name of a bucket or a host after it.")
    if "@" in authority or query:
        url = f"{scheme}://{authority}" if "@" in authority else None
        queries = _access(path.host).server(path.host, url).queries
        if query and queries.setdefault(path.key, query) != query:
            raise InputError(
                f"{path} is given with two different queries, and an input is named by its path "
                "alone. Download the files, or convert one and --append the other."
            )
        if query:  # A token also serves the files beside this one, and the matches of a pattern.
            queries.setdefault(re.split(r"[*[]", path.key)[0].rpartition("/")[0], query)
    return path


class UrlPath(PosixPath):
    """A file or a folder at a URL, for reading. Its parts are `s3:`, the bucket, and so on."""

    def __str__(self) -> str:
        if len(self.parts) < 2 or not self.parts[0].endswith(":"):
            return "/".join(self.parts) or "."  # It is the result of `relative_to`.
        key = quote(self.key, "/*[]=+,@:") if self.parts[0][:-1] in HTTP else self.key
        return f"{self.host}/{key}".removesuffix("/")

    @property
    def host(self) -> str:
        return "//".join(self.parts[:2])

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])

    @property
    def server(self) -> Server:
        return _access(self.host).server(self.host)

    @property
    def entry(self) -> RemoteEntry | None:
        return self.server.entry(self.key)

    @property
    def storage_options(self) -> dict[str, Any]:
        """The options of its file system, with those that fsspec takes from the environment."""
        from fsspec.config import conf

        return conf.get(self.parts[0][:-1], {}) | self.server.location.options

    @property
    def parent(self) -> Self:
        """The bucket or host is its own parent, so that no search can climb to another host."""
        return self if len(self.parts) == 2 and self.parts[0].endswith(":") else super().parent

    @property
    def parents(self) -> Any:
        above = tuple(super().parents)
        return above[:-2] if self.parts and self.parts[0].endswith(":") else above

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self, **_: Any) -> bool:
        return self.entry is not None

    def is_dir(self, **_: Any) -> bool:
        return (entry := self._visible_entry()) is not None and entry.is_folder

    def is_file(self, **_: Any) -> bool:
        return (entry := self._visible_entry()) is not None and not entry.is_folder

    def stat(self, **_: Any) -> Any:
        """The size and the mode. The version stands for the times: it can only be compared."""
        entry = self._existing_entry()
        return SimpleNamespace(
            st_mode=S_IFDIR if entry.is_folder else S_IFREG,
            st_size=entry.size,
            st_mtime_ns=entry.version,
            # Without a version, what was cached about the file is good for one conversion only.
            st_ctime_ns=entry.version or self.server,
        )

    def iterdir(self) -> Any:
        return (self / name for name in self.server.names(self.key))

    def files_below(self) -> list[Self]:
        """The files at every depth, sorted. A bucket lists them a thousand to a request."""
        return [self / name for name in self.server.tree(self.key)]

    def glob(self, pattern: Any, **_: Any) -> Any:
        """The matches, as `glob.glob` finds them: a wildcard matches no hidden name."""
        first, _slash, rest = pattern.partition("/")
        if not re.search(r"[*?[]", first):
            found = [self / first]
        else:
            found = [
                path
                for path in self.iterdir()
                if fnmatchcase(path.name, first) and (first[0] == "." or path.name[0] != ".")
            ]
            if first == "**":
                yield from self.glob(rest) if rest else found
                rest = pattern
            found = [path for path in found if not rest or path.is_dir()]
        for path in found:
            yield from path.glob(rest) if rest else filter(UrlPath.exists, [path])

    def rglob(self, pattern: Any, **_: Any) -> Any:
        return self.glob(f"**/{pattern}")

    def open(self, mode: str = "rb", *_: Any, **__: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"{self} can only be opened with the mode 'rb'")
        if (entry := self._existing_entry()).is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        return io.BufferedReader(_RangeFile(self, entry))

    def read_bytes(self) -> bytes:
        size = self._existing_entry().size
        return self.server.read(self.key, 0, size) if size else b""

    def _visible_entry(self) -> RemoteEntry | None:
        """`entry`, or None if it is refused: many servers answer 403 for a missing side file."""
        try:
            return self.entry
        except RefusedError:
            return None

    def _existing_entry(self) -> RemoteEntry:
        if (entry := self.entry) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return entry


class _RangeFile(io.RawIOBase):
    """A remote file that is read by ranges.

    Small reads go through a cache of blocks, since an input is opened many times for its metadata.
    A request fetches at least as many blocks as are cached just before it, up to 4 MiB. So the
    requests grow while a file is read in sequence.
    """

    def __init__(self, path: UrlPath, entry: RemoteEntry) -> None:
        self.name, self._key, self._entry, self._position = str(path), path.key, entry, 0
        self._server, self._access = path.server, _access(path.host)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._entry.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._entry.size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while (wanted := min(len(out) - done, self._entry.size - self._position)) > 0:
            number, skip = divmod(self._position, _BLOCK)
            part = self._from_block(number, -(-(skip + wanted) // _BLOCK))[skip : skip + wanted]
            out[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _from_block(self, number: int, needed: int) -> memoryview:
        """At least one block from `number` on. If it is not cached, `needed` blocks are fetched."""
        blocks, file = self._access.blocks, (self.name, self._entry)
        with self._access.lock:
            if block := blocks.pop((file, number), None):
                blocks[file, number] = block
                return memoryview(block)
            behind = (n for n in range(_MAX_READ_AHEAD) if (file, number - n - 1) not in blocks)
            count = min(max(needed, next(behind, _MAX_READ_AHEAD)), _MAX_REQUEST)
            count = next((n for n in range(1, count) if (file, number + n) in blocks), count)
        stop = min((number + count) * _BLOCK, self._entry.size)
        data = self._server.read(self._key, number * _BLOCK, stop)
        # A large read is not repeated, so only its last block, where the next one starts, is kept.
        first_kept = count - 1 if count > _MAX_READ_AHEAD else 0
        with self._access.lock:
            for at in range(first_kept * _BLOCK, len(data), _BLOCK):
                blocks[file, number + at // _BLOCK] = data[at : at + _BLOCK]
            while len(blocks) > _KEPT_BLOCKS:
                del blocks[next(iter(blocks))]
        return memoryview(data)
