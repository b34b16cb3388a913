"""From a user's inputs to sources."""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, listing, warn
from shardify._core.options import flag_of
from shardify._core.system_errors import with_real_cause
from shardify._sources import folders, unread_files
from shardify._sources.base import Source
from shardify._sources.cells.droplets import min_genes_for, warn_of_droplets
from shardify._sources.cells.duplicate_inputs import redundant_inputs
from shardify._sources.cells.hdf5_guard import rehearse
from shardify._sources.cells.objects import Live, is_anndata
from shardify._sources.cells.search import find_cells, name_parts
from shardify._sources.cells.source import OPENERS, CellFile, CellObject
from shardify._sources.cells.survey import Survey, announce, check_field_names, survey
from shardify._sources.options import FORMATS, ReadOptions
from shardify._sources.paths import expand, short_names

_MODULES = {"sessions": "sessions", "npz": "npz", "webdataset": "tars", "files": "files"}
"""The formats other than cells, in the order in which they are asked. Imported only when needed."""

_ANNDATA = ("h5ad", "zarr", "AnnData")
_APPLIES_TO = {
    "counts": (*_ANNDATA, "10x", "mtx"),
    "gene_ids": (*_ANNDATA, "10x", "mtx"),
    "obsm": _ANNDATA,
    "layer": _ANNDATA,
    "root": ("files",),
    "lengths": ("npz",),
    "join": ("sessions",),
    "allow_pickle": ("sessions",),
}


@dataclass(frozen=True)
class Discovery:
    """What the inputs hold.

    Attributes:
        sources: In the order given. Within a folder or a glob, sorted by path.
        skipped: The cause for each file that `--skip-bad` left out.
    """

    sources: list[Source]
    skipped: dict[str, str]


@dataclass(frozen=True)
class _Input:
    """`folder` is the one whose search found this file of cells."""

    value: Any
    format: str
    folder: Path | None = None


class _Faults:
    """Stops at the first fault, unless a dry run lists them all or bad files are to be skipped."""

    def __init__(self, problems: list[str] | None, skip_bad: bool) -> None:
        self.skipped: dict[str, str] = {}
        self._problems, self._skip_bad = problems, skip_bad

    def report(self, path: Path | None, error: InputError) -> None:
        error = with_real_cause(error, path)
        if path is not None and self._skip_bad:
            self.skipped[str(path)] = str(error)
        elif self._problems is not None:
            self._problems.append(str(error))
        else:
            raise error

    @contextmanager
    def of(self, path: Path | None) -> Iterator[None]:
        """With no path, it is the request that is at fault, and that cannot be skipped."""
        try:
            yield
        except InputError as error:
            self.report(path, error)


def discover(
    inputs: Sequence[Any],
    options: ReadOptions,
    *,
    problems: list[str] | None = None,
    tmp: str | None = None,
    warn_of_droplets: bool = False,
) -> Discovery:
    """Find and open the sources of paths, patterns, AnnData objects, sources and iterables.

    If `problems` is given, every fault is appended to it instead of the first being raised.
    An iterable is spooled into `tmp`, or else the system's temporary folder.
    With `warn_of_droplets`, an input that is mostly empty droplets gets a warning.
    """
    if not inputs:
        raise InputError("There are no inputs. Give at least one file, folder or pattern.")
    check_field_names(options)
    faults = _Faults(problems, options.skip_bad)
    found = _distinct([one for item in inputs for one in _identify(item, options, faults)], faults)
    if found:
        _check_options(options, {one.format for one in found}, faults)
    surveys: list[Survey] = []
    opened: list[tuple[Source, _Input]] = []
    for one, title in zip(found, _titles(found), strict=True):
        with faults.of(one.value if isinstance(one.value, Path) else None):
            sources = _open(one, title, options, faults.report, tmp)
            if one.format in _APPLIES_TO["counts"]:
                thorough = options.skip_bad or problems is not None
                surveys += [survey(s, options, thorough=thorough) for s in sources]
                sources = [surveys[-1].source]
            opened += [(source, one) for source in sources]
    redundant = _redundant(opened, faults)
    opened = [(source, one) for source, one in opened if id(source) not in redundant]
    surveys = [found for found in surveys if id(found.source) not in redundant]
    announce(surveys)
    if warn_of_droplets:
        _check_droplets(surveys, faults)
    _check_searched(opened, faults)
    named = _named_apart(opened, faults)
    for kind in ("sessions", "npz", "webdataset"):
        if any(one.format == kind for _, one in opened):
            with faults.of(None):
                _module(_MODULES[kind]).review(named)
    if faults.skipped:
        cause = next(iter(faults.skipped.values()))
        if not named:
            faults.report(None, InputError(f"No input can be read. The first: {cause}"))
        else:
            warn(f"Left out as unreadable: {listing(faults.skipped, 3)}. The first: {cause}")
    return Discovery(named, faults.skipped)


def describe(source: Source) -> dict[str, Any] | None:
    """What `revive` needs, fit for JSON. None for a source that exists only in this process."""
    kind: Any = type(source)
    module = kind.__module__.removeprefix("shardify._sources.records.")
    if kind is CellFile:
        module = "cells"
    elif module not in _MODULES.values() or kind not in _module(module).SOURCES:
        return None
    state = {field.name: getattr(source, field.name) for field in fields(kind) if field.init}
    return {"module": module, "type": kind.__name__, "state": state}


def revive(description: Mapping[str, Any]) -> Source:
    """The source that was described, with every decision as it was made then."""
    module = description["module"]
    kinds = _module(module).SOURCES if module in _MODULES.values() else (CellFile,)
    for kind in kinds:
        if kind.__name__ == description["type"]:
            return kind(**description["state"])
    raise InputError(
        f"This version of shardify has no source {description['type']!r}. Plan the conversion "
        "again with the version that runs it."
    )


def _module(name: str) -> Any:
    return importlib.import_module(f"shardify._sources.records.{name}")


def _identify(item: Any, options: ReadOptions, faults: _Faults) -> Iterator[_Input]:
    if isinstance(item, Source):
        yield _Input(item, "Source")
    elif is_anndata(item):
        yield _Input(item, "AnnData")
    elif isinstance(item, str | os.PathLike):
        paths = []
        with faults.of(None):
            paths = expand(os.fsdecode(item))
        for path in paths:
            with faults.of(None if path.is_dir() else path):
                yield from _identify_path(path, options.from_)
    elif isinstance(item, Iterable) and not isinstance(item, bytes | Mapping):
        yield _Input(item, "iterable")
    else:
        raise InputError(
            f"A {type(item).__name__} is not an input. Give a path, a pattern, an AnnData object, "
            "a Source or an iterable of dicts."
        )


def _identify_path(path: Path, forced: str | None) -> list[_Input]:
    if forced in _MODULES:
        return [_Input(path, forced)]
    if not forced and not path.is_dir():
        unread_files.refuse_other_cell_format(path)
    search = find_cells(path, forced)
    if search.found:
        return [_Input(file, kind, None if file == path else path) for file, kind in search.found]
    if forced:
        raise InputError(f"{path} holds no {forced} input. Check --from.")
    other = next((k for k, module in _MODULES.items() if _module(module).recognises(path)), None)
    files = list(islice(folders.walk(path), 1000)) if path.is_dir() else [path]
    for file in files if other in ("webdataset", "files", None) else ():
        unread_files.refuse_archive_of_cells(file)
    if other in ("files", None) and path.is_dir():
        if len(search.unreadable) * 5 > len(files):
            raise next(iter(search.unreadable.values()))
        unread_files.refuse_cells_as_bytes(path, files)
    if other:
        return [_Input(path, other)]
    data = [file for file in files if file != path and unread_files.looks_like_data(file.name)]
    raise InputError(
        f"{path} {'holds nothing' if path.is_dir() else 'is not'} in a format that shardify "
        f"recognises. Unpack any archive, or name a format with --from: {', '.join(FORMATS)}."
        + (f" It holds {unread_files.relative(path, data)}." if data else "")
    )


def _redundant(opened: list[tuple[Source, _Input]], faults: _Faults) -> set[int]:
    """The `id` of each source whose cells another input holds too."""
    files = [s for s, one in opened if one.format in OPENERS and isinstance(s, CellFile)]
    searched = {str(one.value): one.folder for _, one in opened if one.folder}
    paths: set[str] = set()
    with faults.of(None):
        paths = redundant_inputs(files, searched, lambda error: faults.report(None, error))
    return {id(source) for source in files if source.path in paths}


def _check_droplets(surveys: list[Survey], faults: _Faults) -> None:
    advised = {}
    for source in (found.source for found in surveys):
        with faults.of(None):
            if min_genes := min_genes_for(source):
                advised[source.name] = min_genes
    warn_of_droplets(advised)


def _check_searched(opened: list[tuple[Any, _Input]], faults: _Faults) -> None:
    """For npz files, sessions and tars: refuse one found twice, and say what a search left."""
    ours = [(s, one) for s, one in opened if one.format in _MODULES and one.format != "files"]
    for path, count in Counter(Path(source.path).resolve() for source, _ in ours).items():
        if count > 1:
            faults.report(None, InputError(f"{path} is given twice. Give each input once."))
    used = {file for source, _ in ours for file in source.files()}
    used.update(map(Path, faults.skipped))
    for one in dict.fromkeys(one for _, one in ours if one.value.is_dir()):
        folder = one.value
        others = [file for file in folders.walk(folder) if file not in used]
        if one.format == "sessions":  # The npz files beside a session are for --join.
            others = [file for file in others if file.suffix != ".npz"]
        folders.warn_of_broken_links(folder, list(filter(folders.is_broken_link, others)))
        data = [file for file in others if unread_files.looks_like_data(file.name)]
        unread_files.report_passed_over(folder, data)


def _distinct(found: list[_Input], faults: _Faults) -> list[_Input]:
    first: dict[object, _Input] = {}
    for one in found:
        key = one.value.resolve() if isinstance(one.value, Path) else id(one.value)
        if (earlier := first.setdefault(key, one)) is not one:
            if isinstance(one.value, Path):
                alias = "" if earlier.value == one.value else f" (also as {earlier.value})"
                what = f"{one.value}{alias}"
            else:
                what = f"The same {one.format} object"
            faults.report(None, InputError(f"{what} is given twice. Give each input once."))
    return list(first.values())


def _check_options(options: ReadOptions, formats: set[str], faults: _Faults) -> None:
    for name, applies in _APPLIES_TO.items():
        if getattr(options, name) and formats.isdisjoint(applies):
            message = (
                f"{flag_of(name)} applies to {', '.join(applies)} inputs, not to "
                f"{', '.join(sorted(formats))}. Leave it out."
            )
            faults.report(None, InputError(message))


def _titles(found: list[_Input]) -> list[str]:
    """Cell files go by the end of their path, and objects by their kind and number."""
    paths = iter(short_names([name_parts(f.value, f.format) for f in found if f.format in OPENERS]))
    totals, seen = Counter(one.format for one in found), Counter[str]()
    titles = []
    for one in found:
        seen[one.format] += 1
        number = f" {seen[one.format]}" if totals[one.format] > 1 else ""
        titles.append(next(paths) if one.format in OPENERS else one.format + number)
    return titles


def _open(
    one: _Input,
    title: str,
    options: ReadOptions,
    bad: Callable[[Path, InputError], None],
    tmp: str | None,
) -> list[Any]:
    if one.format in ("h5ad", "10x"):
        rehearse(one.value, options.obsm)
    if one.format in OPENERS:
        return [CellFile(title=title, path=str(one.value), format=one.format)]
    if one.format == "files" and not options.from_ and not one.value.is_dir():
        bad = unread_files.with_count_table_hint(bad, one.value)
    if one.format in _MODULES:
        return _module(_MODULES[one.format]).open_sources(one.value, options, bad)
    if one.format == "AnnData":
        return [CellObject(title=title, live=Live(one.value))]
    if one.format == "iterable":
        return [_module("iterables").from_iterable(one.value, title, tmp)]
    return [one.value]


def _named_apart(opened: list[tuple[Any, _Input]], faults: _Faults) -> list[Source]:
    """Where the other formats' names collide, lengthen them with the folders above."""
    sources = [source for source, _ in opened]
    ours = [i for i, (_, one) in enumerate(opened) if one.format in _MODULES]
    parts = []
    for source, one in (opened[i] for i in ours):
        above = one.value.parent if source.name.split("/")[0] == one.value.name else one.value
        parts.append((*above.parts[1:], source.name))
    for i, title in zip(ours, short_names(parts), strict=True):
        if title != sources[i].name:
            sources[i] = replace(sources[i], title=title)
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            faults.report(None, InputError(f"{count} sources are named {name!r}. Rename them."))
    return sources
