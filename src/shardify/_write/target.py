"""The output folder: what may be in it, and how a new manifest takes over."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardify._core.errors import DamageError, InputError, listing
from shardify._store import manifest as names
from shardify._store.manifest import Manifest
from shardify._write.files import explained, flush_folder, locked, write_bytes

WORK = ".shardify"
"""Holds everything unfinished, and is gone once a conversion has ended."""

_HARMLESS = {WORK, ".DS_Store", "lost+found"}


class OutputFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.work = root / WORK
        self.lock = self.work / "lock"
        self._litter = self.work / "litter.json"

    @contextlib.contextmanager
    def held(self, *, shared: bool = False) -> Iterator[None]:
        """Keep other conversions out. A folder that we made, and left empty, is removed."""
        self._check_is_no_file()
        made = not self.root.exists()
        busy = f"Another shardify is writing to {self.root}. Wait for it, or choose another folder."
        with explained(self.root), locked(self.lock, busy, shared=shared):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if list(self.work.iterdir()) == [self.lock]:
                        self.lock.unlink()
                        self.work.rmdir()
                        if made:
                            self.root.rmdir()

    def manifest(self) -> Manifest | None:
        path = self.root / names.NAME
        return names.parse(path.read_bytes(), str(path)) if path.exists() else None

    def check_is_ours(self) -> Manifest | None:
        """The manifest, if there is one. Raises if the folder holds anything that is not ours."""
        self._check_is_no_file()
        try:
            manifest = self.manifest()
        except DamageError as error:
            raise InputError(
                f"{self.root} holds a {names.NAME} that is damaged or not ours, so we cannot tell "
                "which files may be replaced. Remove the folder yourself, or choose another."
            ) from error
        ours = self._read_litter() | _paths(manifest) | {names.NAME}
        ours |= {parent.as_posix() for path in ours for parent in Path(path).parents}
        foreign = list(self._strangers(self.root, ours)) if self.root.exists() else []
        if foreign:
            raise InputError(
                f"{self.root} holds files that are not part of a shard set: {listing(foreign, 3)}. "
                "Move them away, or choose a new or empty folder."
            )
        return manifest

    def _check_is_no_file(self) -> None:
        for path in (self.root, *self.root.parents):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is a file. The output goes into a folder, named last.")

    def _strangers(self, folder: Path, ours: set[str]) -> Iterator[str]:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self.root).as_posix()
            if name in ours and path.is_dir():
                yield from self._strangers(path, ours)
            elif name not in ours and path.name not in _HARMLESS:
                yield name

    def publish(self, manifest: Manifest, staged: Path) -> None:
        """Move the staged files in, replace the manifest, and only then delete the old files.

        Old and new files are first noted as litter, so that whichever a kill strands are still
        known to be ours, and are swept away later.
        """
        for stored in manifest.files():
            places = [folder / stored.url for folder in (staged, self.root)]
            sizes = [place.stat().st_size for place in places if place.exists()]
            if sizes[:1] != [stored.filesize]:
                raise DamageError(
                    f"{places[1]} is missing or has the wrong size, so nothing was published. If "
                    "`shardify verify` finds no fault in the folder, run the same command again."
                )
        litter = self._read_litter() | _paths(self.manifest()) | _paths(manifest)
        write_bytes(self._litter, json.dumps(sorted(litter)).encode(), durable=True)
        flush_folder(self.work)
        for name in _paths(manifest):
            if (staged / name).exists():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(self.root / name)
        for folder in _folders(self.root, _paths(manifest)):
            flush_folder(folder)
        write_bytes(self.work / names.NAME, manifest.to_bytes(), durable=True)
        (self.work / names.NAME).replace(self.root / names.NAME)
        flush_folder(self.root)
        self.sweep()

    def leftovers(self, manifest: Manifest | None) -> list[Path]:
        """The files of ours that the manifest does not name, which a killed run has left."""
        return [self.root / name for name in self._read_litter() - _paths(manifest)]

    def sweep(self) -> None:
        """Delete the files of ours that the manifest does not name."""
        litter = self._read_litter() - _paths(self.manifest())
        for name in litter:
            (self.root / name).unlink(missing_ok=True)
        for folder in _folders(self.root, litter):
            if folder != self.root:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        self._litter.unlink(missing_ok=True)

    def clear_work(self, *, last: str) -> None:
        """Remove all unfinished work, and the file named `last` after the rest."""
        self.sweep()
        for path in sorted(self.work.iterdir(), key=lambda path: path.name == last):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path != self.lock:
                path.unlink()

    def _read_litter(self) -> set[str]:
        listed = json.loads(self._litter.read_bytes()) if self._litter.exists() else []
        return {name for name in listed if names.is_inside(name)}


def part_ids(manifest: Manifest | None) -> list[str]:
    return [part.id for part in manifest.parts] if manifest else []


def _paths(manifest: Manifest | None) -> set[str]:
    return {stored.url for stored in manifest.files()} if manifest else set()


def _folders(root: Path, paths: Iterable[str]) -> list[Path]:
    """The folders above some files, deepest first."""
    return sorted({root / parent for path in paths for parent in Path(path).parents}, reverse=True)
