"""The `files` format: labelled images, audio or other files, each a sample stored byte for byte."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from shardify._core.atomic import temporary_for
from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._core.urls import as_path, is_url
from shardify._schema.fields import Field
from shardify._sources import folders
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.options import ReadOptions
from shardify._sources.records.common import PathSource, blocks
from shardify._sources.records.file_lists import AUDIO, IMAGES, list_files, locate

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".parquet")
# The last extension, or the last two if they end in .gz, as in `nii.gz`.
_EXTENSION = re.compile(r"[^./\\]\.((?:[a-z][a-z0-9]{0,7}\.(?=gz$))?[a-z0-9_]{1,16})$")
_MAX_NAMES_SHOWN = 200


@dataclass(frozen=True)
class FilesSource(PathSource):
    """The files that one list, table or folder names.

    Attributes:
        root: Where its relative paths start.
        listed: How many files it names.
        skipped: The rows of the list that --skip-bad left out, or that an append already stored.
        size: The total bytes of the files that are not skipped.
    """

    root: str
    listed: int
    skipped: Sequence[int]
    size: int
    extensions: Sequence[str]
    label: str | None
    split: str | None

    def fields(self) -> list[Field]:
        kinds = set(self.extensions)
        name = "image" if kinds <= IMAGES else "audio" if kinds <= AUDIO else "file"
        return [Field(name, "bytes", extensions=tuple(self.extensions))]

    def obs(self) -> pd.DataFrame:
        obs = list_files(as_path(self.path)).obs
        if len(obs) != self.listed:
            raise InputError(f"{self.path} changed while it was being read. Run again.")
        return obs[~pd.RangeIndex(len(obs)).isin(self.skipped)]

    def preparations(self, memory: int) -> int:
        return 1

    def prepare(self, task: int, workspace: Workspace) -> None:
        """Save the paths, so that no task has to walk the folder or parse the list again."""
        table = pa.table({"path": pa.array(self.obs().index, pa.large_string())})
        workspace.scratch.mkdir(parents=True, exist_ok=True)
        with temporary_for(workspace.scratch / "paths.arrow") as temporary:
            feather.write_feather(table, temporary, compression="uncompressed")

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        name = self.fields()[0].name
        with pa.memory_map(str(workspace.scratch / "paths.arrow")) as file:
            paths = pa.ipc.open_file(file).read_all()["path"][start:stop]
            yield from blocks(({name: self._load(p.as_py())} for p in paths), workspace)

    def _load(self, written: str) -> bytes | tuple[str, bytes]:
        data = self.content(written)
        return (_extension(written), data) if len(self.extensions) > 1 else data

    def content(self, written: str) -> bytes:
        """Return the bytes of a file. `written` is its path as it appears in the list."""
        try:
            return as_path(locate(self.root, written) or Path(self.root, written)).read_bytes()
        except OSError as error:
            raise InputError(
                f"{error.filename or written}, of {self.title}, can no longer be read: "
                f"{error.strerror}. Run again."
            ) from None

    def sample_files(self) -> list[str]:
        """List the input again, and return the paths of the files that exist."""
        located = (locate(self.root, name) for name in list_files(as_path(self.path)).obs.index)
        return [file for file in located if file]

    def without(self, names: Collection[str], nbytes: int) -> "FilesSource":
        """Return a copy that skips the named samples, which take `nbytes` in all."""
        rows = np.flatnonzero(list_files(as_path(self.path)).obs.index.isin(names)).tolist()
        return replace(self, skipped=sorted({*self.skipped, *rows}), size=self.size - nbytes)

    def default_label(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    def default_split(self) -> str | None:
        return self.split

    def nbytes(self) -> int:
        return self.size


SOURCES = (FilesSource,)


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return path.name.lower().removesuffix(".gz").endswith(_LIST_SUFFIXES)
    return any(
        file.parent != path or _extension(file.name) in IMAGES | AUDIO
        for file in folders.walk(path)
    )


def open_sources(path: Path, options: ReadOptions, bad: folders.OnBadFile) -> list[Source]:
    try:
        found = list_files(path)
        written = found.obs.index.tolist()
        root = _root(path, written, options)
        sizes = [_size_if_readable(root, name) for name in written]
        skipped = [row for row, size in enumerate(sizes) if size is None]
        if skipped and (not options.skip_bad or len(skipped) == len(written)):
            raise _missing_files_error(path, root, [written[row] for row in skipped], len(written))
    except InputError as error:
        bad(path, error)
        return []
    for row in skipped:
        file = as_path(root) / written[row]
        bad(file, InputError(f"{file}, named in {path}, is missing or unreadable."))
    kept = {name: size for name, size in zip(written, sizes, strict=True) if size is not None}
    extensions = Counter(map(_extension, kept))
    source = FilesSource(
        path=str(path.absolute()),
        title=path.name,
        root=root,
        listed=len(written),
        skipped=skipped,
        size=sum(filter(None, sizes)),
        extensions=sorted(extensions),
        label=found.label,
        split=found.split,
    )
    for message in found.notes:
        note(message)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in extensions.most_common(8))
    note(f"{path}: the files are the field {source.fields()[0].name!r} ({counts}).")
    if empty := [name for name, size in kept.items() if not size]:
        warn(f"{path}: storing {counted(len(empty), 'empty file')}: {listing(empty)}.")
    if len(repeated := found.obs.index[found.obs.index.duplicated()].unique()):
        warn(
            f"{path} names {counted(len(repeated), 'file')} more than once, and each time gives a "
            f"sample: {listing(repeated)}."
        )
    if absolute := [name for name in kept if os.path.isabs(name)]:  # noqa: PTH117
        warn(
            f"{path} names {counted(len(absolute), 'file')} by absolute path, such as "
            f"{absolute[0]!r}. A sample is named by its path, so anyone who gets the shard set can "
            "read your folders' names. To keep them out, list relative paths and give --root."
        )
    return [source]


def _extension(name: str) -> str:
    match = _EXTENSION.search(name.lower())
    return match[1] if match else "bin"


def _root(path: Path, written: list[str], options: ReadOptions) -> str:
    """Choose where relative paths start: --root, the list's folder, or the current folder."""
    if path.is_dir():
        if options.root:
            warn(f"--root is for lists and tables, and has no effect on the folder {path}.")
        return str(path.absolute())
    if options.root:
        if not as_path(options.root).is_dir():
            raise InputError(f"--root {options.root} is not a folder.")
        return str(as_path(options.root).absolute())
    own, here = str(path.absolute().parent), str(Path.cwd())
    if is_url(own):
        return own
    pairs = [(locate(own, name), locate(here, name)) for name in written[:100]]
    if not any(in_own for in_own, _ in pairs) and any(in_here for _, in_here in pairs):
        note(f"The paths in {path} start at the current folder.")
        return here
    if any(in_own and in_here and not Path(in_own).samefile(in_here) for in_own, in_here in pairs):
        warn(
            f"The paths in {path} fit both its own folder and the current one, which hold "
            f"different files. Those under {own} are taken. To choose, give --root."
        )
    return own


def _size_if_readable(root: str, written: str) -> int | None:
    file = locate(root, written)
    is_readable = file and (is_url(file) or os.access(file, os.R_OK))
    return as_path(file).stat().st_size if file and is_readable else None


def _missing_files_error(path: Path, root: str, missing: list[str], listed: int) -> InputError:
    if len(missing) == listed:
        subject = by_number(listed, "The only file", f"None of the {listed:,} files")
        return InputError(
            f"{subject} that {path} names {by_number(listed, 'is not', 'is')} under {root}: "
            f"{listing(missing, 3)}. Pass --root with the folder where its paths start."
        )
    lines = missing[:_MAX_NAMES_SHOWN]
    if len(missing) > _MAX_NAMES_SHOWN:
        lines.append(f"and {len(missing) - _MAX_NAMES_SHOWN:,} more")
    are, them = by_number(len(missing), "is", "are"), by_number(len(missing), "it", "them")
    return InputError(
        f"{len(missing):,} of the {listed:,} files that {path} names {are} missing or unreadable "
        f"under {root}. Restore {them}, or pass --skip-bad to leave {them} out:\n  "
        + "\n  ".join(lines)
    )
