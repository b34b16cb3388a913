"""The output folder: its lock, which files may be in it, and how a new manifest is published.

Everything unfinished lies in the subfolder `.shardify`, which is gone once a conversion has ended.
The functions at the end write files there so that each appears whole or not at all.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from shardify._core.atomic import whole_file
from shardify._core.errors import DamageError, InputError, ShardifyError, listing, warn
from shardify._core.home import expand_home
from shardify._core.system_errors import permission_message, raise_if_temporary
from shardify._store import manifest as manifests
from shardify._store.manifest import Manifest
from shardify._store.storage import MANIFEST

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

WORK_FOLDER = ".shardify"
_IGNORED_NAMES = {WORK_FOLDER, ".DS_Store", "lost+found"}
_OPEN_ON_NFS = ".nfs"
"""NFS gives such a name to a temporary file that is still open, and removes it afterwards."""


class OutputFolder:
    """The folder that holds a shard set, or will. It need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path):
            raise InputError(f"The output must be the path of a folder, not {path!r}.")
        if "://" in os.fspath(path):
            raise InputError(f"{path} is a URL. Convert into a local folder, and then copy that.")
        self.root = expand_home(path).resolve()
        self.work = self.root / WORK_FOLDER
        self.lock_file = self.work / "lock"
        # While a manifest is being replaced, this lists the files of the old and the new one.
        self._journal = self.work / "litter.json"
        self._parsed: tuple[bytes, Manifest] | None = None

    @contextlib.contextmanager
    def locked(self, *, shared: bool = False) -> Iterator[None]:
        """Keep other conversions out. The tasks of a job array hold the lock `shared`.

        If this creates the folder and the folder stays empty, it is removed again.
        """
        self._check_is_not_a_file()
        created = not self.root.exists()
        busy = f"Another shardify is writing to {self.root}. Wait for it, or choose another folder."
        with explain_os_errors(self.root), file_lock(self.lock_file, busy, shared=shared):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if list(self.work.iterdir()) == [self.lock_file]:
                        self.lock_file.unlink()
                        self.work.rmdir()
                        if created:
                            self.root.rmdir()

    def is_at(self, path: Path) -> bool:
        """Whether `path` is this folder, under any name."""
        return self.root.exists() and path.exists() and self.root.samefile(path)

    def manifest(self) -> Manifest | None:
        """Read the manifest as it is now. It is parsed again only if its bytes have changed."""
        path = self.root / MANIFEST
        if not path.exists():
            return None
        data = path.read_bytes()
        if self._parsed is None or self._parsed[0] != data:
            self._parsed = data, manifests.parse(data, str(path))
        return self._parsed[1]

    def check_contents(self) -> Manifest | None:
        """Raise if the folder holds a file that shardify did not write. Return its manifest."""
        self._check_is_not_a_file()
        try:
            manifest = self.manifest()
        except DamageError as error:
            raise InputError(
                f"{self.root} holds a {MANIFEST} that is damaged or not ours, so we cannot "
                "tell which files may be replaced. Remove the folder yourself, or choose another."
            ) from error
        ours = self._read_journal() | _listed_files(manifest) | {MANIFEST}
        ours |= {folder.relative_to(self.root).as_posix() for folder in self._folders_above(ours)}
        if self.root.exists() and (foreign := list(self._foreign_files(self.root, ours))):
            raise InputError(
                f"{self.root} holds files that are not part of a shard set: {listing(foreign, 3)}. "
                "Move them away, or choose a new or empty folder."
            )
        return manifest

    def _check_is_not_a_file(self) -> None:
        for path in (self.root, *self.root.parents):
            if path.exists() and not path.is_dir():
                raise InputError(
                    f"{path} is a file. Name a folder for the output, after the inputs."
                )

    def _foreign_files(self, folder: Path, ours: set[str]) -> Iterator[str]:
        prefix = "" if folder == self.root else f"{folder.relative_to(self.root).as_posix()}/"
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = prefix + entry.name
            if name in ours and entry.is_dir():
                yield from self._foreign_files(folder / entry.name, ours)
            elif name not in ours and entry.name not in _IGNORED_NAMES:
                yield name

    def publish(self, manifest: Manifest, staged: Path) -> None:
        """Move the files from `staged` in, replace the manifest, and then delete the old files.

        The old and the new files are first listed in the journal. If the process is killed
        midway, the next run therefore knows that the files left over are ours, and deletes them.
        """
        old_files, new_files = _listed_files(self.manifest()), _listed_files(manifest)
        waiting = new_files & {path.relative_to(staged).as_posix() for path in staged.rglob("*")}
        for stored in manifest.files():
            if _size(staged if stored.url in waiting else self.root, stored.url) != stored.filesize:
                raise DamageError(
                    f"{self.root / stored.url} is missing or has the wrong size, so nothing was "
                    "published. If `shardify verify` finds no fault in the folder, run the same "
                    "command again."
                )
        journal = self._read_journal() | old_files | new_files
        write_bytes(self._journal, json.dumps(sorted(journal)).encode())
        flush_folder(self.work)
        for name in waiting:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self.root / name)
        for folder in self._folders_above(waiting | (new_files - old_files)):
            flush_folder(folder)
        self._parsed = manifest.to_bytes(), manifest
        write_bytes(self.work / MANIFEST, self._parsed[0])
        (self.work / MANIFEST).replace(self.root / MANIFEST)
        flush_folder(self.root)
        self._delete_leftovers()

    def leftovers(self, manifest: Manifest | None) -> set[str]:
        """Return the relative paths that are in the journal, but not in `manifest`."""
        return self._read_journal() - _listed_files(manifest)

    def _delete_leftovers(self) -> None:
        leftovers = self.leftovers(self.manifest())
        for name in leftovers:
            (self.root / name).unlink(missing_ok=True)
        for folder in self._folders_above(leftovers):
            if folder != self.root:
                with contextlib.suppress(OSError):  # The folder is not empty.
                    folder.rmdir()
        self._journal.unlink(missing_ok=True)

    def clear_work(self, *, last: str) -> None:
        """Remove all unfinished work. The file named `last` is removed after the others."""
        self._delete_leftovers()
        for path in sorted(self.work.iterdir(), key=lambda path: path.name == last):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path != self.lock_file and not path.name.startswith(_OPEN_ON_NFS):
                path.unlink()

    def _read_journal(self) -> set[str]:
        listed = json.loads(self._journal.read_bytes()) if self._journal.exists() else []
        return {name for name in listed if manifests.is_inside(name)}

    def _folders_above(self, names: Iterable[str]) -> list[Path]:
        """Return the folders that hold these files, the deepest first and the root last."""
        one_each = {name.rpartition("/")[0]: name for name in names}.values()
        folders = {self.root / parent for name in one_each for parent in Path(name).parents}
        return sorted(folders, reverse=True)


def part_ids(manifest: Manifest | None) -> list[str]:
    return [part.id for part in manifest.parts] if manifest else []


def _size(folder: Path, name: str) -> int | None:
    try:
        return os.stat(f"{folder}/{name}").st_size  # noqa: PTH116 (pathlib costs more than the stat)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _listed_files(manifest: Manifest | None) -> set[str]:
    return {stored.url for stored in manifest.files()} if manifest else set()


def create_file(path: Path, *, durable: bool = True) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open a file that appears at `path` once it is complete. Its folder is created if need be.

    A `durable` file is flushed to disk first, so that it also survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    return whole_file(path, durable=durable)


def write_bytes(path: Path, data: bytes) -> None:
    with create_file(path) as stream:
        stream.write(data)


def flush_folder(path: Path) -> None:
    """Flush a folder's list of names to disk, where the system can."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        # Some systems cannot open or flush a folder at all, so only real failures are raised.
        raise_if_temporary(error, path)
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def file_lock(path: Path, busy: str | None = None, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock on `path`, which the system releases if the process dies.

    If the lock is taken, raise an error with the message `busy`. Without a message, wait.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as stream:
            try:
                if fcntl is None:
                    raise OSError(errno.ENOSYS, "no locks on this system")
                kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(stream, kind | (fcntl.LOCK_NB if busy else 0))
            except BlockingIOError:
                raise ShardifyError(busy) from None
            except OSError as error:
                warn(f"{path} cannot be locked ({error.strerror}). Run one conversion at a time.")
            # The previous holder may have removed the file, and then we must lock a new one.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                yield
                return


@contextlib.contextmanager
def explain_os_errors(place: object) -> Iterator[None]:
    """Turn a failure of the file system into an error that names the cause and the remedy."""
    try:
        yield
    except (InputError, ImportError, RuntimeError) as error:
        raise_if_temporary(error, place)
        raise
    except OSError as error:
        raise_if_temporary(error, place)
        if message := permission_message(error, place):
            raise ShardifyError(message) from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or move the spill with --tmp" if full else "Fix that"
        raise ShardifyError(
            f"{error.filename or place}: {error.strerror or error}. {remedy}, and run the same "
            "command again: it carries on from the finished tasks."
        ) from error
