"""Shard sets among the inputs. Read as plain tars, they would lose their genes and classes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, listing, warn
from shardify._core.system_errors import raise_if_temporary
from shardify._resolve.diagnostics import Problems
from shardify._schema.classes import SPLITS
from shardify._sources import folders
from shardify._sources.discover import Discovery, discover
from shardify._sources.paths import expand
from shardify._sources.records.tars import TarSource
from shardify._store import manifest as names
from shardify._store.shard_set import ShardSet, is_shard_set
from shardify._write.options import Options
from shardify._write.target import OutputFolder


class Inputs:
    """The inputs as they were given, less any that a dry run lists among its `problems`.

    Attributes:
        paths: What the names, patterns and @lists stand for.
        lists: The files of the @lists.
    """

    def __init__(
        self,
        given: Sequence[Any],
        options: Options,
        target: OutputFolder | None,
        problems: list[str] | None = None,
    ) -> None:
        self._as_tars = options.read.from_ == "webdataset"
        self._target, self._problems = target, problems
        self._is_set: dict[Path, bool] = {}
        self._items: list[Any] = []
        self._none_given = not given
        self.paths: list[Path] = []
        self.lists: list[Path] = []
        for item in given:
            with Problems(problems).tolerated():
                self._add(item)

    def discover(self, options: Options) -> Discovery:
        if not (self._items or self._none_given):
            return Discovery([], {})
        found = discover(
            self._items,
            options.read,
            problems=self._problems,
            tmp=options.run.tmp,
            warn_of_droplets=options.filters.keeps_empty_cells,
        )
        # A folder of links may lead into a shard set too.
        for source in found.sources:
            if isinstance(source, TarSource):
                self._check(Path(source.path))
        return found

    def _add(self, item: Any) -> None:
        if isinstance(item, ShardSet):
            self._refuse(f"{item.path} is a shard set", Path(item.path))
            item = item.path
        if not isinstance(item, str | os.PathLike):
            self._items.append(item)
            return
        text = os.fsdecode(item)
        paths = expand(text)
        for path in paths:
            self._check(path)
            if path.is_dir() and not self._is_shard_set(path):
                self._check_below(path)
        self.paths += paths
        self._items += paths
        if text.startswith("@") and not os.path.lexists(text):
            self.lists.append(Path(text[1:]).expanduser())

    def _check(self, path: Path) -> None:
        for place in dict.fromkeys((path, path.resolve())):
            if self._is_shard_set(place):
                self._refuse(f"{path} is a shard set", place)
            for folder in place.parents[:3]:
                if _is_named_as_ours(place, folder) and self._is_shard_set(folder):
                    self._refuse(f"{path} is part of the shard set {folder}", folder)

    def _check_below(self, folder: Path) -> None:
        """Searching a folder passes over shard sets, so that the output may lie inside it."""
        sets = list(self._sets_below(folder, set()))
        if sets and next(folders.walk(folder), None) is None:
            shown = listing((found.relative_to(folder).as_posix() for found in sets), 3)
            raise _not_an_input(f"{folder} holds only shard sets ({shown})")
        if others := [found for found in sets if not self._is_output(found)]:
            shown = listing((found.relative_to(folder).as_posix() for found in others), 3)
            warn(f"The shard sets in {folder} are not inputs, and are left out: {shown}.")

    def _sets_below(self, folder: Path, seen: set[Path]) -> Iterator[Path]:
        try:
            with os.scandir(folder) as scan:
                entries = sorted(e.name for e in scan if e.is_dir() or e.name == names.NAME)
        except OSError as error:
            raise_if_temporary(error, folder)
            return  # The search for inputs reports it.
        if {names.NAME, "meta"} & set(entries) and self._is_shard_set(folder):
            yield folder
        elif (real := folder.resolve()) not in seen:
            seen.add(real)
            for name in entries:
                if not name.startswith("."):
                    yield from self._sets_below(folder / name, seen)

    def _refuse(self, what: str, shard_set: Path) -> None:
        if not self._as_tars:
            raise _not_an_input(what)
        if self._is_output(shard_set):
            raise InputError(f"{what}, and that is also the output. Convert into another folder.")

    def _is_output(self, folder: Path) -> bool:
        root = self._target.root if self._target else None
        return root is not None and root.exists() and folder.exists() and root.samefile(folder)

    def _is_shard_set(self, path: Path) -> bool:
        if path not in self._is_set:
            self._is_set[path] = path.is_dir() and is_shard_set(str(path))
        return self._is_set[path]


def _is_named_as_ours(path: Path, folder: Path) -> bool:
    """Whether a shard set in `folder` could have such a path. A user may keep others there."""
    first, *rest = path.relative_to(folder).parts
    if first in SPLITS:
        return path.is_dir() or path.suffix == ".tar"
    return first == "meta" or (first == names.NAME and not rest)


def _not_an_input(what: str) -> InputError:
    return InputError(
        f"{what}, and a shard set cannot be an input. Convert the files that it was made from, or "
        "the h5ad that `shardify export` writes. To take its tars as plain WebDataset tars, "
        "without genes or class names, give the set itself, --from webdataset and another output."
    )
