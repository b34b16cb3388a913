"""No run removes or replaces a file that it reads.

Files are compared by device and inode, so that no other spelling, symbolic link or hard link
hides one.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from shardify._core.errors import InputError
from shardify._sources.base import Source
from shardify._sources.cells.source import CellObject
from shardify._sources.discover import Discovery, describe
from shardify._sources.records.files import FilesSource
from shardify._store import manifest as names
from shardify._store.manifest import Manifest
from shardify._write import disk, fingerprints
from shardify._write.inputs import Inputs
from shardify._write.job import Job
from shardify._write.options import Options
from shardify._write.target import OutputFolder

_Identity = tuple[int, int]


def check_reads_survive(
    target: OutputFolder,
    manifest: Manifest | None,
    options: Options,
    inputs: Inputs,
    discovery: Discovery,
    config: Path | None,
) -> None:
    """Raise if the conversion would remove or replace one of the files that it reads."""
    spill = disk.spill_folder(target, options)
    _check_spill_is_no_input(spill, discovery.sources)
    doomed = _doomed(target, manifest, options, spill)
    if not doomed:
        return
    reads = chain[str | Path](
        [*inputs.paths, *inputs.lists, *discovery.skipped, *([config] if config else [])],
        _named_files(options, target),
        *map(_files_of, discovery.sources),
    )
    for path in reads:
        for identity in _identities(path) & doomed.keys():
            place, fate = doomed[identity]
            alias = "" if Path(path) == place else f" It is the same file as {place}."
            raise InputError(
                f"This run reads {path}, and would remove or replace it.{alias} {fate} Copy the "
                "file to another folder and name the copy, or choose another output folder."
            )


def check_is_not_part_of(path: Path, root: Path, manifest: Manifest) -> None:
    """For a command that reads the shard set in `root`, and writes the one file `path`."""
    identities = _identities(path)
    for own in _files_of_set(root, manifest) if identities else ():
        if identities & _identities(own):
            raise InputError(
                f"{path} is a file of the shard set {root}, which this command reads. "
                "Name another file."
            )


def _doomed(
    target: OutputFolder, manifest: Manifest | None, options: Options, spill: Path
) -> dict[_Identity, tuple[Path, str]]:
    """The files that the run may remove or replace, each with its path and the reason."""
    doomed: dict[_Identity, tuple[Path, str]] = {}
    if manifest:
        files = _files_of_set(target.root, manifest)
        if options.run.append:
            statistics = [manifest.statistics.url] if manifest.statistics else []
            files = [target.root / name for name in (names.NAME, *statistics)]
        for path in files:
            reason = "It belongs to the shard set in the output folder."
            doomed |= dict.fromkeys(_identities(path), (path, reason))
    job = Job.load(target.root)
    emptied = {target.work, spill, *([Path(job.spill).parent] if job else [])}
    leftovers = [Path(top, name) for f in emptied for top, _, own in os.walk(f) for name in own]
    for path in {*leftovers, *target.leftovers(manifest)} - {target.lock}:
        reason = "It lies among a conversion's temporary files."
        # Removing a link leaves the file that it leads to.
        doomed |= dict.fromkeys(_identities(path, follow=False), (path, reason))
    return doomed


def _files_of_set(root: Path, manifest: Manifest) -> list[Path]:
    return [root / names.NAME, *(root / stored.url for stored in manifest.files())]


def _named_files(options: Options, target: OutputFolder) -> Iterator[str | Path]:
    for path in map(Path, options.files()):
        if not path.is_dir():
            yield path
        # --like OUT reads only the genes, classes and encoders, and the result holds those.
        elif not (target.root.exists() and path.samefile(target.root)):
            yield path / names.NAME
            yield from fingerprints.files_under(path / "meta")


def _files_of(source: Source) -> Iterator[str | Path]:
    if describe(source):
        yield from fingerprints.files_read(source)
        return
    if isinstance(source, CellObject) and source.live.adata.filename:
        yield source.live.adata.filename
    for path in map(Path, source.files()):
        yield from fingerprints.files_under(path) if path.is_dir() else [path]


def _identities(path: str | Path, *, follow: bool = True) -> set[_Identity]:
    """Of a name itself and, if it is a link, of the file that it leads to."""
    found = set()
    for follow_symlinks in {False, follow}:
        try:
            stat = os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
        except (OSError, ValueError):
            continue  # What cannot be reached is not read either.
        found.add((stat.st_dev, stat.st_ino))
    return found


def _check_spill_is_no_input(spill: Path, sources: Iterable[Source]) -> None:
    """Every file under a folder of labelled files is a sample, and so would the spill's be."""
    for source in sources:
        folder = Path(source.path).resolve() if isinstance(source, FilesSource) else None
        if not (folder and spill.is_relative_to(folder)):
            continue
        if not any(part.startswith(".") for part in spill.relative_to(folder).parts):
            raise InputError(
                f"--tmp {spill.parent} is inside the input {folder}, where temporary files would "
                "be taken for samples. Name a folder outside it."
            )
