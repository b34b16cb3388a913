"""Turning the user's inputs into sources, and saving those sources in a job.

`discover` expands patterns (`paths.py`), finds each path's format (`search.py`), opens the inputs,
and then makes the checks that concern several inputs together.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, listing, warn
from shardify._core.options import flag_of
from shardify._core.system_errors import with_real_cause
from shardify._core.urls import UrlPath, as_path
from shardify._sources import archives, folders, registry, unread_files
from shardify._sources.base import Source
from shardify._sources.cells import droplets, probed_file, survey, user_source
from shardify._sources.cells.duplicate_inputs import (
    barcodes_and_sketch,
    redundant_inputs,
    size_if_barcoded,
)
from shardify._sources.cells.formats import soma
from shardify._sources.cells.formats.anndata_object import LiveAnnData, is_anndata
from shardify._sources.cells.probed_file import ProbedFile
from shardify._sources.cells.source import CellFile, CellObject, CellSource
from shardify._sources.hdf5.guard import probe_file
from shardify._sources.hdf5.lookahead import Probed, probe_ahead
from shardify._sources.options import ReadOptions
from shardify._sources.paths import expand, short_names
from shardify._sources.registry import CellFormat, ModuleFormat
from shardify._sources.search import FoundInput, find_inputs
from shardify._sources.stored import exported
from shardify._sources.stored.base import StoredInput, review
from shardify._store.shard_set import ShardSet

_Opened = list[tuple[Any, FoundInput]]
"""Each source, with the input that it came from."""

_MANY_FILES = 16
"""From this number of local HDF5 files on, it pays to start several processes to probe them."""


@dataclass(frozen=True)
class Discovery:
    """The result of `discover`.

    Attributes:
        sources: In the order given. Within a folder or a glob, sorted by path.
        skipped: The error message for each file that `--skip-bad` left out.
    """

    sources: list[Source]
    skipped: dict[str, str]


class _ErrorHandler:
    """Raises the first error, unless `--skip-bad` skips the file or a dry run lists all errors."""

    def __init__(self, problems: list[str] | None, skip_bad: bool) -> None:
        self.skipped: dict[str, str] = {}
        self._problems, self._skip_bad = problems, skip_bad

    def report(self, path: Path | None, error: InputError) -> None:
        """`path` is the bad file. An error in the command has none, and cannot be skipped."""
        error = with_real_cause(error, path)
        if path is not None and self._skip_bad:
            self.skipped[str(path)] = str(error)
        elif self._problems is not None:
            self._problems.append(str(error))
        else:
            raise error

    def refuse(self, message: str) -> None:
        self.report(None, InputError(message))

    @contextmanager
    def catching(self, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.report(path, error)


def discover(
    inputs: Sequence[Any],
    options: ReadOptions,
    *,
    given: ReadOptions | None = None,
    problems: list[str] | None = None,
    tmp: str | None = None,
    warn_of_droplets: bool = False,
) -> Discovery:
    """Find and open the sources of paths, patterns, AnnData objects, sources and iterables.

    An option that no input takes is refused. `given` limits that check to the user's own options,
    where an append has inherited others.
    If `problems` is given, every error is appended to it instead of the first being raised.
    An iterable is copied into a file under `tmp`, or else the system's temporary folder.
    With `warn_of_droplets`, an input that is mostly empty droplets gets a warning.
    """
    if not inputs:
        raise InputError("There are no inputs. Give at least one file, folder or pattern.")
    survey.check_field_names(options)
    errors = _ErrorHandler(problems, options.skip_bad)
    found = [one for item in inputs for one in _identify(item, options, errors, tmp)]
    found = _distinct(found, errors)
    _check_options(given or options, found, errors)
    if options.counts and found and not _is_taken("counts", found):
        options = replace(options, counts=None)  # It is inherited, and these have one matrix.

    opened: _Opened = []
    surveys: list[survey.Survey] = []
    exports: dict[str, exported.Export] = {}
    shared, read_obs = probed_file.SharedReads(), options.skip_bad or problems is not None
    with closing(_probe_results(found, options)) as results:
        for one, name, probed in zip(found, _names(found), results, strict=True):
            with errors.catching(one.value if isinstance(one.value, Path) else None):
                for source in _open(one, name, options, errors, tmp, probed, shared):
                    if isinstance(source, CellSource) and source is not one.value:
                        surveys.append(_survey(source, options, read_obs, exports))
                        source = surveys[-1].source
                    opened.append((source, one))

    redundant = _redundant_ids(opened, errors)
    opened = [(source, one) for source, one in opened if id(source) not in redundant]
    surveys = [result for result in surveys if id(result.source) not in redundant]
    survey.announce(surveys)
    if warn_of_droplets:
        _check_droplets([result.source for result in surveys], errors)
    opened = list(_with_exports_opened(opened, exports, errors))
    _check_module_inputs(opened, errors)
    sources = _with_distinct_names(opened, errors)
    for entry in registry.MODULE_FORMATS:
        if any(one.format is entry for _, one in opened) and hasattr(entry.reader, "review"):
            with errors.catching():
                entry.reader.review(sources)
    review(sources)
    if errors.skipped:
        cause = next(iter(errors.skipped.values()))
        if sources:
            warn(f"Left out as unreadable: {listing(errors.skipped, 3)}. The first: {cause}")
        else:
            errors.refuse(f"No input can be read. The first: {cause}")
    elif not sources and not problems:
        errors.refuse("The inputs are only tables, and hold no samples. Give the files of cells.")
    return Discovery(sources, errors.skipped)


def describe(source: Source) -> dict[str, Any] | None:
    """The source as JSON data for `revive`, or None if it exists only in this process."""
    kind: Any = CellFile if isinstance(source, ProbedFile) else type(source)
    module = "cells" if kind is CellFile else kind.__module__.rpartition(".")[2]
    if kind not in _saved_classes(module):
        return None
    saved = (field.name for field in fields(kind) if field.init and field.type is not soma.Store)
    state = {name: getattr(source, name) for name in saved}
    return {"module": module, "type": kind.__name__, "state": state}


def revive(description: Mapping[str, Any]) -> Source:
    """Rebuild a source from the result of `describe`, without looking at its input again."""
    for kind in _saved_classes(description["module"]):
        if kind.__name__ == description["type"]:
            return kind(**description["state"])
    raise InputError(
        f"This version of shardify has no source {description['type']!r}. Plan the conversion "
        "again with the version that runs it."
    )


def _saved_classes(module: str) -> Sequence[type[Source]]:
    """The classes that a job may name. A job's file never chooses what is imported."""
    for entry in (*registry.MODULE_FORMATS, registry.SHARDS, registry.EXPORT):
        if entry.location.rpartition(".")[2] == module:
            return entry.reader.SOURCES
    return [soma.SomaSource] if module == "soma" else [CellFile]


def _identify(
    item: Any, options: ReadOptions, errors: _ErrorHandler, tmp: str | None
) -> Iterator[FoundInput]:
    if isinstance(item, Source):
        with errors.catching():
            has_cells = any(field.kind == "sparse" for field in item.fields())
            yield FoundInput(item, registry.CELL_SOURCE if has_cells else registry.SOURCE)
    elif isinstance(item, ShardSet):
        yield FoundInput(item, registry.SHARDS)
    elif is_anndata(item):
        yield FoundInput(item, registry.ANNDATA)
    elif soma.is_query(item):
        yield FoundInput(item, registry.SOMA_QUERY)
    elif isinstance(item, str | os.PathLike):
        with errors.catching():
            for path in expand(os.fsdecode(item)):
                with errors.catching(None if path.is_dir() else path):
                    yield from find_inputs(path, options.from_, tmp)
    elif isinstance(item, Iterable) and not isinstance(item, bytes | Mapping):
        yield FoundInput(item, registry.ITERABLE)
    else:
        raise InputError(
            f"A {type(item).__name__} is not an input. Give a path, a pattern, an AnnData object, "
            "a Source or an iterable of dicts."
        )


def _distinct(found: list[FoundInput], errors: _ErrorHandler) -> list[FoundInput]:
    """The inputs without repeats. Each repeat is an error."""
    first: dict[object, FoundInput] = {}
    for one in found:
        is_path = isinstance(one.value, Path)
        key = one.value.resolve() if is_path else id(one.value)
        if isinstance(one.value, ShardSet):
            key = one.value.path if "://" in one.value.path else Path(one.value.path).resolve()
        earlier = first.setdefault(key, one)
        if earlier is not one:
            what = str(one.value) if is_path else f"The same {one.format.name} object"
            if is_path and earlier.value != one.value:
                what += f" (also as {earlier.value})"
            errors.refuse(f"{what} is given twice. Give each input once.")
    return list(first.values())


def _check_options(options: ReadOptions, found: list[FoundInput], errors: _ErrorHandler) -> None:
    """Refuse an option that none of the inputs' formats takes."""
    present = {one.format.name for one in found}
    for option in fields(options):
        takers = [entry.name for entry in registry.formats_taking(option.name)]
        if getattr(options, option.name) and found and takers and not _is_taken(option.name, found):
            errors.refuse(
                f"{flag_of(option.name)} applies to {', '.join(takers)} inputs, not to "
                f"{', '.join(sorted(present))}. Leave it out."
            )


def _is_taken(option: str, found: list[FoundInput]) -> bool:
    return any(option in one.format.options for one in found)


def _names(found: list[FoundInput]) -> Iterator[str]:
    """Name each file of cells by the end of its path, and each object by its kind and number."""
    files = [one for one in found if isinstance(one.format, CellFormat)]
    file_names = iter(short_names([one.format.reader.name_parts(one.value) for one in files]))
    totals, seen = Counter(one.format.name for one in found), Counter[str]()
    for one in found:
        kind = one.format.name
        seen[kind] += 1
        if isinstance(one.format, CellFormat):
            yield next(file_names)
        else:
            yield f"{kind} {seen[kind]}" if totals[kind] > 1 else kind


def _probe_results(found: list[FoundInput], options: ReadOptions) -> Generator[Probed | None]:
    """For each input, the result of probing it ahead of time, or None."""
    paths = {
        number: one.value
        for number, one in enumerate(found)
        if isinstance(one.format, CellFormat) and one.format.hdf5
        if not isinstance(one.value, UrlPath) and os.path.isfile(one.value)  # noqa: PTH113
    }
    if len(paths) < _MANY_FILES:
        paths = {}
    with closing(probe_ahead(list(paths.values()), _entries_to_probe(options))) as results:
        for number in range(len(found)):
            yield next(results) if number in paths else None


def _entries_to_probe(options: ReadOptions) -> Sequence[str]:
    return (*options.obsm, *options.obsp)


def _survey(
    source: CellSource, options: ReadOptions, read_obs: bool, exports: dict[str, exported.Export]
) -> survey.Survey:
    """A file that `export` wrote has options of its own, which go to `exports` under its name."""
    with probed_file.held_open(source):
        if export := exported.examine(source, options):
            options, exports[source.name] = export.options, export
        result = survey.survey(source, options, read_obs=read_obs)
        probed_file.read_early(result.source, barcodes_and_sketch)
        probed_file.remember(result.source, droplets.advised_min_genes, size_if_barcoded)
    return result


def _open(
    one: FoundInput,
    name: str,
    options: ReadOptions,
    errors: _ErrorHandler,
    tmp: str | None,
    probed: Probed | None,
    shared: probed_file.SharedReads,
) -> list[Source]:
    value, entry = one.value, one.format
    if entry.name == "soma":
        return soma.open_sources(value, name, options)
    if isinstance(entry, CellFormat):
        if probed and probed.genes and entry.name == "h5ad":
            path = str(value)
            return [ProbedFile(title=name, path=path, format="h5ad", probed=probed, shared=shared)]
        if entry.hdf5 and not probed:
            with archives.local_copy(value, tmp) as copy:
                probe_file(copy, _entries_to_probe(options))
        unpack_in = tmp if archives.archive_of(value) else None
        return [CellFile(title=name, path=str(value), format=entry.name, tmp=unpack_in)]
    if isinstance(entry, ModuleFormat):
        on_bad_file: folders.OnBadFile = errors.report
        if entry.takes_any_file and not options.from_ and not value.is_dir():
            on_bad_file = unread_files.with_count_table_hint(on_bad_file, value)
        return entry.reader.open_sources(value, options, on_bad_file)
    if entry is registry.SHARDS:
        return entry.reader.open_sources(value)
    if entry is registry.ANNDATA:
        return [CellObject(title=name, live=LiveAnnData(value))]
    if entry is registry.ITERABLE:
        return [entry.reader.from_iterable(value, name, tmp)]
    return [user_source.adapt(value, options.gene_ids) if entry is registry.CELL_SOURCE else value]


def _with_exports_opened(
    opened: _Opened, exports: Mapping[str, exported.Export], errors: _ErrorHandler
) -> Iterator[tuple[Any, FoundInput]]:
    """Put the original inputs of each exported file in its place."""
    for source, one in opened:
        if isinstance(source, CellFile) and source.name in exports:
            with errors.catching(one.value):
                yield from ((s, one) for s in exported.open_sources(source, exports[source.name]))
        else:
            yield source, one


def _redundant_ids(opened: _Opened, errors: _ErrorHandler) -> set[int]:
    """The `id()` of each source whose cells another input holds too."""
    files = {s: one.folder for s, one in opened if isinstance(one.format, CellFormat)}
    with errors.catching():
        return set(map(id, redundant_inputs(files, errors.refuse)))
    return set()


def _check_droplets(sources: list[CellSource], errors: _ErrorHandler) -> None:
    advised = {}
    for source in sources:
        with errors.catching():
            if min_genes := probed_file.remembered(source, droplets.advised_min_genes):
                advised[source.name] = min_genes
    droplets.warn_of_droplets(advised)


def _check_module_inputs(opened: _Opened, errors: _ErrorHandler) -> None:
    """Refuse a file that two inputs lead to, and name the data in a folder that nothing reads."""
    sources, searched = [], {}
    for source, one in opened:
        if isinstance(one.format, ModuleFormat) and not one.format.takes_any_file:
            sources.append(source)
            if one.value.is_dir():
                searched[one.value] = one.format.side_files
    for path, count in Counter(as_path(source.path).resolve() for source in sources).items():
        if count > 1:
            errors.refuse(f"{path} is given twice. Give each input once.")
    used = {*map(as_path, errors.skipped), *(file for source in sources for file in source.files())}
    for folder, side_files in searched.items():
        others = [f for f in folders.walk(folder) if f not in used and f.suffix not in side_files]
        folders.warn_of_broken_links(folder, list(filter(folders.is_broken_link, others)))
        data = [file for file in others if unread_files.looks_like_data(file.name)]
        unread_files.report_passed_over(folder, data)


def _with_distinct_names(opened: _Opened, errors: _ErrorHandler) -> list[Source]:
    """A `ModuleFormat` names its own sources. Where names collide, add the folders above."""
    sources = [source for source, _ in opened]
    parts = {}
    for i, (source, one) in enumerate(opened):
        if isinstance(one.format, ModuleFormat):
            above = one.value.parent if source.name.split("/")[0] == one.value.name else one.value
            parts[i] = (*above.parts[1:], source.name)
    for i, name in zip(parts, short_names(list(parts.values())), strict=True):
        if name != sources[i].name:
            sources[i] = replace(sources[i], title=name)
    # The resolver renames an input of a shard set whose name is taken.
    names = [source.name for source in sources if not isinstance(source, StoredInput)]
    for name, count in Counter(names).items():
        if count > 1:
            errors.refuse(f"{count} sources are named {name!r}. Rename them.")
    return sources
