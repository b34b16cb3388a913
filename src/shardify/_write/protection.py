"""Two checks that keep a conversion from losing the user's data. `preflight` makes both.

`CheckedInputs` refuses a part of a shard set as an input: read as plain tars, it would lose its
genes and classes. `check_no_input_is_deleted` refuses a run that would remove or replace a file
that it reads, except for a shard set that is converted in place and read as it is now. Files are
compared by device and inode, so that a link or another spelling hides nothing.
"""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeGuard

from shardify._core.errors import InputError, listing, warn
from shardify._core.home import expand_home
from shardify._core.system_errors import raise_if_temporary
from shardify._core.urls import UrlPath, as_path
from shardify._resolve.diagnostics import Problems
from shardify._schema.classes import SPLITS
from shardify._sources import folders
from shardify._sources.base import Source
from shardify._sources.cells.source import CellObject
from shardify._sources.discover import Discovery, describe, discover
from shardify._sources.options import ReadOptions
from shardify._sources.paths import expand
from shardify._sources.records.files import FilesSource
from shardify._sources.records.tars import TarSource
from shardify._sources.stored import shards
from shardify._sources.stored.shards import ShardsInput
from shardify._store.manifest import Manifest
from shardify._store.shard_set import ShardSet, is_shard_set
from shardify._store.storage import MANIFEST
from shardify._write import fingerprints, resources
from shardify._write.job import Job
from shardify._write.options import Options
from shardify._write.output_folder import OutputFolder

_FileId = tuple[int, int]
"""A device and an inode."""


class CheckedInputs:
    """The inputs of a conversion, checked not to be parts of a shard set.

    With `--from webdataset`, the tars of any shard set but the output are allowed. A dry run passes
    `problems`: a refused input is then listed there, and left out.

    Attributes:
        paths: The files and folders that the names, patterns and @lists stand for.
        lists: The @list files themselves.
    """

    def __init__(
        self,
        given: Sequence[Any],
        options: ReadOptions,
        output: OutputFolder | None,
        problems: list[str] | None = None,
    ) -> None:
        self._given, self._output, self._problems = given, output, problems
        self._as_tars, self._given_options = options.from_ == "webdataset", options
        self._is_shard_set = functools.cache(lambda path: path.is_dir() and is_shard_set(str(path)))
        self._accepted: list[Any] = []
        self.paths: list[Path] = []
        self.lists: list[Path] = []
        for item in given:
            with Problems(problems).tolerated():
                self._add(item)

    def discover(self, options: Options) -> Discovery:
        """Open the accepted inputs as sources."""
        if self._given and not self._accepted:
            return Discovery([], {})
        # The options that an append inherits say how to read files, and do not fit a shard set.
        only_sets = options.run.append and all(map(_is_whole_set, self._accepted))
        found = discover(
            self._accepted,
            self._given_options if only_sets else options.read,
            given=self._given_options,
            problems=self._problems,
            tmp=options.run.tmp,
            warn_of_droplets=options.filters.keeps_empty_cells,
        )
        # An input folder may hold links to the tars of a shard set.
        for source in found.sources:
            if isinstance(source, TarSource):
                self._check_path(as_path(source.path))
            elif options.run.append and self.is_in_place(source):
                raise InputError(f"{source.path} cannot be appended to itself. Leave it out.")
        return found

    def is_in_place(self, source: Source) -> TypeGuard[ShardsInput]:
        """Whether a source belongs to the shard set in the output folder."""
        return isinstance(source, ShardsInput) and self._is_output(Path(source.path))

    def _add(self, item: Any) -> None:
        if isinstance(item, ShardSet) and self._as_tars:
            item = item.path
        if not isinstance(item, str | os.PathLike):
            self._accepted.append(item)
            return
        text = os.fsdecode(item)
        paths = expand(text)
        for path in paths:
            self._check_path(path)
            if not isinstance(path, UrlPath) and path.is_dir() and not self._is_shard_set(path):
                self._check_subfolders(path)
        self.paths += paths
        self._accepted += paths
        if text.startswith("@") and not os.path.lexists(text):
            self.lists.append(expand_home(text[1:]))

    def _check_path(self, path: Path) -> None:
        if isinstance(path, UrlPath):
            return
        for spelling in dict.fromkeys((path, path.resolve())):
            if self._as_tars and self._is_shard_set(spelling):
                self._refuse_unless_tars(f"{path} is a shard set", spelling)
            for folder in spelling.parents[:3]:  # No file of a shard set lies deeper.
                if _could_belong_to(spelling, folder) and self._is_shard_set(folder):
                    self._refuse_unless_tars(f"{path} is part of the shard set {folder}", folder)

    def _check_subfolders(self, folder: Path) -> None:
        """Report the shard sets inside an input folder.

        The search for inputs skips them, so that the output may lie inside an input folder.
        """

        def shown(paths: list[Path]) -> str:
            return listing((path.relative_to(folder).as_posix() for path in paths), 3)

        shard_sets = list(self._shard_sets_in(folder, set()))
        if shard_sets and next(folders.walk(folder), None) is None:
            raise InputError(
                f"{folder} holds only shard sets ({shown(shard_sets)}). To merge them, name each "
                "as an input."
            )
        if others := [path for path in shard_sets if not self._is_output(path)]:
            warn(f"The shard sets in {folder} are left out unless named: {shown(others)}.")

    def _shard_sets_in(self, folder: Path, seen: set[Path]) -> Iterator[Path]:
        try:
            with os.scandir(folder) as scan:
                names = sorted(e.name for e in scan if e.is_dir() or e.name == MANIFEST)
        except OSError as error:
            raise_if_temporary(error, folder)
            return  # The search for inputs will report the error.
        if {MANIFEST, "meta"} & set(names) and self._is_shard_set(folder):
            yield folder
        elif (real := folder.resolve()) not in seen:
            seen.add(real)
            for name in names:
                if not name.startswith("."):
                    yield from self._shard_sets_in(folder / name, seen)

    def _refuse_unless_tars(self, cause: str, shard_set: Path) -> None:
        if not self._as_tars:
            raise InputError(
                f"{cause}. Give the shard set itself. To take its tars as plain WebDataset tars, "
                "without genes or class names, give --from webdataset and another output."
            )
        if self._is_output(shard_set):
            raise InputError(f"{cause}, and that is also the output. Convert into another folder.")

    def _is_output(self, folder: Path) -> bool:
        return self._output is not None and self._output.is_at(folder)


def _is_whole_set(item: Any) -> bool:
    return isinstance(item, ShardSet) or (isinstance(item, Path) and shards.recognises(item))


def _could_belong_to(path: Path, shard_set: Path) -> bool:
    """Whether `path` is named like a file or folder of the shard set, and not of the user's."""
    first, *rest = path.relative_to(shard_set).parts
    if first in SPLITS:
        return path.is_dir() or path.suffix == ".tar"
    return first == "meta" or (first == MANIFEST and not rest)


def check_no_input_is_deleted(
    output: OutputFolder,
    manifest: Manifest | None,
    options: Options,
    inputs: CheckedInputs,
    discovery: Discovery,
    config: Path | None,
) -> None:
    """Raise if the conversion would remove or replace one of the files that it reads."""
    spill = resources.spill_root(output, options.run)
    _check_spill_is_outside_inputs(spill, discovery.sources)
    for source in filter(inputs.is_in_place, discovery.sources):
        if manifest and not source.number:
            _check_is_current(source, manifest)
    deleted = _files_to_delete(output, manifest, options.run.append, spill)
    if not deleted:
        return
    reads = chain[str | Path](
        [*inputs.paths, *inputs.lists, *discovery.skipped, *([config] if config else [])],
        _files_of_options(options, output),
        # A shard set that is converted in place is deleted only once the new one is complete.
        *(_files_of_source(s) for s in discovery.sources if not inputs.is_in_place(s)),
    )
    for path in reads:
        for file_id in _file_ids(path) & deleted.keys():
            other_name, reason = deleted[file_id]
            alias = "" if Path(path) == other_name else f" It is the same file as {other_name}."
            raise InputError(
                f"This run reads {path}, and would remove or replace it.{alias} {reason} Copy the "
                "file to another folder and name the copy, or choose another output folder."
            )


def _check_is_current(source: ShardsInput, manifest: Manifest) -> None:
    """An open shard set stays as it was opened, so it may lack parts or columns of its folder."""
    if source.origin.catalog.manifest.parts != manifest.parts:
        raise InputError(
            f"{source.path} has changed since it was opened, and converting it in place would "
            "lose what was appended or annotated since. Give its path, or open it again."
        )


def check_is_not_part_of(path: Path, root: Path, manifest: Manifest) -> None:
    """Raise if `path`, which a command is about to write, is a file of the shard set in `root`."""
    ids = _file_ids(path)
    if ids and any(ids & _file_ids(file) for file in _files_of_shard_set(root, manifest)):
        raise InputError(
            f"{path} is a file of the shard set {root}, which this command reads. "
            "Name another file."
        )


def _files_to_delete(
    output: OutputFolder, manifest: Manifest | None, append: bool, spill: Path
) -> dict[_FileId, tuple[Path, str]]:
    """Return the files that the run may remove or replace, each with its path and the reason."""
    deleted: dict[_FileId, tuple[Path, str]] = {}
    if manifest:
        files = _files_of_shard_set(output.root, manifest)
        if append:
            statistics = [manifest.statistics.url] if manifest.statistics else []
            files = [output.root / name for name in (MANIFEST, *statistics)]
        reason = "It belongs to the shard set in the output folder."
        deleted |= {file_id: (path, reason) for path in files for file_id in _file_ids(path)}
    job = Job.load(output.root)
    temporary = {output.root / name for name in output.leftovers(manifest)}
    for folder in {output.work, spill, *([Path(job.spill).parent] if job else [])}:
        temporary |= {Path(top, name) for top, _, names in os.walk(folder) for name in names}
    reason = "It lies among a conversion's temporary files."
    for path in temporary - {output.lock_file}:
        # Removing a symbolic link does not harm the file that it points to.
        deleted |= dict.fromkeys(_file_ids(path, follow=False), (path, reason))
    return deleted


def _files_of_shard_set(root: Path, manifest: Manifest) -> list[Path]:
    return [root / MANIFEST, *(root / stored.url for stored in manifest.files())]


def _files_of_options(options: Options, output: OutputFolder) -> Iterator[str | Path]:
    for path in map(Path, options.files()):
        if not path.is_dir():
            yield path
        # A folder is the shard set of --like. That may be the output itself, since the new shard
        # set keeps all that is read from the old one: the genes, classes and encoders.
        elif not output.is_at(path):
            yield path / MANIFEST
            yield from fingerprints.files_under(path / "meta")


def _files_of_source(source: Source) -> Iterator[str | Path]:
    if isinstance(source, ShardsInput):
        if not source.number and source.files():
            yield from _files_of_shard_set(Path(source.path), source.origin.catalog.manifest)
        return
    if describe(source):
        yield from fingerprints.files_read(source)
        return
    # The source is a Python object: an AnnData, which may be backed by a file, or the user's own.
    if isinstance(source, CellObject) and source.live.adata.filename:
        yield source.live.adata.filename
    for path in map(Path, source.files()):
        yield from fingerprints.files_under(path) if path.is_dir() else [path]


def _file_ids(path: str | Path, *, follow: bool = True) -> set[_FileId]:
    """Identify `path` itself and, if it is a link and `follow` is set, the file it points to."""
    found = set()
    for follow_symlinks in {False, follow}:
        try:
            stat = os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
        except (OSError, ValueError):
            continue  # A file that cannot be reached cannot be read either.
        found.add((stat.st_dev, stat.st_ino))
    return found


def _check_spill_is_outside_inputs(spill: Path, sources: Iterable[Source]) -> None:
    """In a folder of labelled files, every file that is not hidden is taken for a sample."""
    for source in sources:
        folder = Path(source.path).resolve() if isinstance(source, FilesSource) else None
        if not (folder and spill.is_relative_to(folder)):
            continue
        if not any(part.startswith(".") for part in spill.relative_to(folder).parts):
            raise InputError(
                f"--tmp {spill.parent} is inside the input {folder}, where temporary files would "
                "be taken for samples. Name a folder outside it."
            )
