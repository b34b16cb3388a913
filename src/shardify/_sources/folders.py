"""Listing the files under a folder, and reading splits and classes from folder names."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from shardify._core.errors import InputError, listing, warn
from shardify._core.system_errors import raise_if_temporary
from shardify._core.urls import UrlPath

T = TypeVar("T")

OnBadFile = Callable[[Path, InputError], None]
"""Called for an unreadable file. It either raises the error, or records it and returns."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


class FolderLabels(NamedTuple):
    split: str | None
    label: str | None


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if k % 2 else part for k, part in enumerate(parts)], name


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files under a folder, sorted, without hidden files, system files or shard sets.

    Links are followed, unless they lead back to a folder in `above`.
    """
    real = folder.resolve()
    if real in above:
        return
    entries = sorted(entries_in(folder), key=lambda entry: natural_key(entry.name))
    if above and is_output(folder, {entry.name for entry in entries}):
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if is_folder(entry):
            yield from walk(folder / entry.name, (*above, real))
        else:
            yield folder / entry.name


def entries_in(folder: Path) -> list[os.DirEntry[str]]:
    try:
        # A UrlPath has the methods of a DirEntry that are used here.
        return list(folder.iterdir() if isinstance(folder, UrlPath) else os.scandir(folder))
    except OSError as error:
        raise_if_temporary(error, folder)
        raise InputError(
            f"{folder} cannot be listed: {error.strerror}. Make it readable, or name the inputs "
            "beside it one by one."
        ) from None


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether this is a folder, or a link to one that can be followed."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114


def warn_of_broken_links(searched: object, links: Sequence[Path]) -> None:
    """Warn, since a broken link may stand for a folder of inputs on a disk that is not mounted."""
    if links:
        warn(
            f"Passing over links in {searched} whose targets cannot be reached: "
            f"{listing(map(str, links), 3)}. If they lead to inputs, restore the targets."
        )


def is_output(folder: Path, names: set[str]) -> bool:
    """Whether a folder with these entries is a shard set, finished or not."""
    if "manifest.json" in names:
        try:
            with (folder / "manifest.json").open("rb") as file:
                if b'"format": "shardify"' in file.read(256):
                    return True
        except OSError as error:
            raise_if_temporary(error, folder)
    return ".shardify" in names


def find(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The path itself if it is a file, else the files under it that end in one of these."""
    if not path.is_dir():
        return [path]
    found = [file for file in walk(path) if file.name.lower().endswith(suffixes)]
    if not found:
        raise InputError(f"{path} holds no {' or '.join(suffixes)} file. Check the path.")
    return found


def source_name(file: Path, given: Path) -> str:
    """A name for a source that does not depend on where its input is kept."""
    return file.name if file == given else file.relative_to(given).as_posix()


def is_mostly(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether this file, or over a fifth of this folder's first 1,000, has such a suffix."""
    files = list(islice(walk(path), 1000)) if path.is_dir() else [path]
    return sum(file.name.lower().endswith(suffixes) for file in files) * 5 > len(files)


def open_each(
    files: Iterable[Path], open_one: Callable[[Path], T], on_bad_file: OnBadFile
) -> list[T]:
    """Open files on threads, since that may mean decompressing them. Errors come in order."""
    opened = []
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for file, future in [(file, pool.submit(open_one, file)) for file in files]:
            try:
                opened.append(future.result())
            except InputError as error:
                on_bad_file(file, error)
    finally:
        pool.shutdown(cancel_futures=True)
    return opened


def split_in_name(file: Path) -> str | None:
    """The split that `val-0001.tar`, `amazon_test.txt` or `train/0.tar` stands for."""
    named = {_SPLITS[word] for word in re.findall("[a-z]+", file.name.lower()) if word in _SPLITS}
    if named:
        return named.pop() if len(named) == 1 else None
    return _SPLITS.get(file.absolute().parent.name.lower())


def folder_labels(root: Path, files: Sequence[Path]) -> list[FolderLabels]:
    """Each file's split and class, from folders such as `train/cat/`, `cat/train/` or `cat/`."""
    depth = len(root.parts)
    folders = [file.parts[depth:-1] for file in files]
    distinct = set(folders)
    level = _split_level(root, distinct)
    given = Path(os.path.normpath(root.absolute()))

    def labels_of(parts: tuple[str, ...]) -> FolderLabels:
        if level is not None:
            split = _SPLITS[parts[level].lower()] if len(parts) > level else None
            return FolderLabels(split, next(iter(parts[:level] + parts[level + 1 :]), None))
        split = _SPLITS.get(given.name.lower())
        if split or any(distinct):
            return FolderLabels(split, next(iter(parts), None))
        # The input is itself one class's folder.
        return FolderLabels(_SPLITS.get(given.parent.name.lower()), given.name)

    known = {parts: labels_of(parts) for parts in distinct}
    return [known[parts] for parts in folders]


def _split_level(root: Path, folders: set[tuple[str, ...]]) -> int | None:
    """The depth below `root`, 0 or 1, at which all folders are named for splits. Else None."""
    for level in (0, 1):
        names = {parts[level] for parts in folders if len(parts) > level}
        others = sorted(name for name in names if name.lower() not in _SPLITS)
        splits = {_SPLITS[name.lower()] for name in names.difference(others)}
        if names and not others:
            return level
        # One such name may be a class, as "train" is among vehicles.
        if level == 0 and len(splits) > 1:
            raise InputError(
                f"{root} has folders named for splits beside others: {listing(others)}. "
                "Move those away, or give the splits' folders as the inputs."
            )
    return None
