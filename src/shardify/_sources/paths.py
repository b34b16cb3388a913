"""Expanding the names, URLs, globs, brace patterns and `@lists` that the user gives into paths."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from shardify._core.errors import InputError, suggest
from shardify._core.home import expand_home
from shardify._core.urls import UrlPath, as_path, is_url, without_credentials
from shardify._sources import folders

MAX_PATHS = 1_000_000
"""The most paths that one brace pattern may give, so that a mistyped range cannot fill memory."""


def expand(text: str) -> list[Path]:
    """The absolute paths of a name, a pattern or an `@list`: at least one, all existing."""
    if not text.startswith("@") or os.path.lexists(text):
        return _matches(text)
    from shardify._tables.text import read_lines

    listed = as_path(text[1:]) if is_url(text[1:]) else _absolute(text[1:])
    if not listed.exists():
        raise _missing_error(listed)
    paths = []
    for line in map(str.strip, read_lines(listed)):
        if line and not line.startswith("#"):
            quoted = len(line) > 1 and line[0] == line[-1] and line[0] in "'\""
            paths += _matches_of_line(line[1:-1] if quoted else line, listed)
    if not paths:
        raise InputError(f"{listed} lists no paths. Give one path or pattern a line.")
    return paths


def short_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """For each path, given as its parts, the fewest last parts that tell it from the others."""
    depths = [1] * len(paths)
    while True:
        names = ["/".join(parts[-depth:]) for parts, depth in zip(paths, depths, strict=True)]
        counts = Counter(names)
        longer = [
            i for i, name in enumerate(names) if counts[name] > 1 and depths[i] < len(paths[i])
        ]
        if not longer:
            return names
        for i in longer:
            depths[i] += 1


def _matches_of_line(text: str, listed: Path) -> list[Path]:
    """The paths of one line of an `@list`, relative to the list or to the working directory."""
    if isinstance(listed, UrlPath) and not is_url(text):  # It cannot name a file of this machine.
        text = f"{listed.parent}/{text}"
    found, failure = [], None
    for folder in [None] if is_url(text) else dict.fromkeys((listed.parent, Path.cwd())):
        try:
            found.append(_matches(text, folder))
        except InputError as error:
            failure = failure or error
    if not found:
        raise InputError(f"{failure} It is listed in {listed}.")
    if len({tuple(path.resolve() for path in paths) for paths in found}) > 1:
        raise InputError(
            f"{listed} lists {text!r}, which is both beside the list and in the working "
            "directory. Give the whole path."
        )
    return found[0]


def _matches(text: str, folder: Path | None = None) -> list[Path]:
    """The paths of a name or a pattern, relative to `folder` or else the working directory."""
    if not text.strip() or "\0" in text:
        raise InputError(f"{text!r} is not a path.")
    if os.path.lexists(path := _absolute(text, folder)):
        return [_reachable(path)]
    if text.startswith("file://"):
        return _matches(text.removeprefix("file://"), folder)
    if is_url(text):
        return [path for url in _expand_braces(text) for path in _matches_of_url(as_path(url))]
    paths = []
    for name in _expand_braces(text):
        if os.path.lexists(path := _absolute(name, folder)):
            paths.append(path)
        elif glob.escape(name) == name:
            raise _missing_error(path)
        else:
            matches = glob.glob(os.path.expanduser(name), root_dir=folder, recursive=True)  # noqa: PTH111, PTH207
            _check_searched_folders(name, folder)
            if not matches:
                raise InputError(f"No file matches {path}.")
            paths += sorted(_absolute(match, folder) for match in matches)
    return [_reachable(path) for path in paths]


def _matches_of_url(path: Path) -> list[Path]:
    """The matches of a URL with wildcards. If there are none, it may be a name that has a `[`."""
    fixed = next(
        above
        for above in (path, *path.parents)
        if not re.search(r"[*?[]", "".join(above.parts[2:]))
    )
    if fixed != path and (matches := sorted(fixed.glob(path.relative_to(fixed).as_posix()))):
        return matches
    # A shard set needs neither an index page nor the right to list a bucket.
    if path.is_file() or (path / "manifest.json").is_file() or path.exists():
        return [path]
    problem = f"{path} does not exist." if fixed == path else f"No file matches {path}."
    if isinstance(path, UrlPath) and path.host.startswith("http"):
        problem += " On a web server, a folder or a pattern needs an index page that lists it."
    raise InputError(problem)


def _check_searched_folders(pattern: str, folder: Path | None) -> None:
    """Report the unreadable folders and broken links that `glob` skips in silence."""
    parts = expand_home(pattern).parts
    links = set()
    for depth, part in enumerate(parts):
        above = str(Path(*parts[: depth + (part == "**")]))
        needed = os.X_OK if glob.escape(part) == part else os.R_OK | os.X_OK
        for match in glob.iglob(above, root_dir=folder, recursive=True):  # noqa: PTH207
            path = _absolute(match, folder)
            if folders.is_broken_link(path):
                links.add(path)
            elif path.is_dir() and not os.access(path, needed):
                raise InputError(
                    f"{path} cannot be searched for {pattern}: permission denied. Make it "
                    "readable, or give a pattern that leaves it out."
                )
    folders.warn_of_broken_links(pattern, sorted(links))


def _expand_braces(text: str) -> list[str]:
    if "{" not in text:
        return [text]
    try:
        # braceexpand builds every part in full before it yields the first name.
        for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", text):
            if abs(int(last) - int(first)) >= MAX_PATHS:
                raise OverflowError
        names = list(islice(braceexpand(text, escape=False), MAX_PATHS + 1))
        if len(names) > MAX_PATHS:
            raise OverflowError
    except ValueError:  # Unbalanced braces are part of a name.
        return [text]
    except OverflowError:
        shown = without_credentials(text)
        raise InputError(f"{shown} stands for more than {MAX_PATHS:,} paths. Narrow it.") from None
    return names


def _absolute(text: str, folder: Path | None = None) -> Path:
    """The absolute path, with links kept so that messages show the user's own names.

    Only the part up to the last `..` is resolved, since `link/..` is not the link's own folder.
    """
    path = (folder or Path.cwd()) / text
    if text.startswith("~") and not os.path.lexists(path):
        path = (folder or Path.cwd()) / expand_home(text)
    if ".." not in path.parts or "\0" in text:
        return path
    last = len(path.parts) - path.parts[::-1].index("..")
    return Path(os.path.realpath(Path(*path.parts[:last])), *path.parts[last:])


def _reachable(path: Path) -> Path:
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{path} is a link to {path.readlink()}, which cannot be reached.")
    return path


def _missing_error(path: Path) -> InputError:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass
    except OSError as error:
        return InputError(
            f"{path} cannot be reached: {error.strerror}. Check the folders above it."
        )
    try:
        nearest = suggest(path.name, sorted(p.name for p in islice(path.parent.iterdir(), 10_000)))
    except (OSError, ValueError):
        nearest = ""
    hint = f" {nearest}" if nearest.startswith("Did") else ""
    return InputError(f"{path} does not exist.{hint}")
