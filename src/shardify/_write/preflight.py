"""The start of every conversion: check the command, find the sources, and resolve them.

A real run and a dry run both go through `Preflight`, which writes nothing to the output. A real
run then goes on to `planning`, and a dry run reports what the result would be.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardify._core.errors import InputError
from shardify._core.home import expand_home
from shardify._core.urls import without_credentials
from shardify._resolve.diagnostics import Problems
from shardify._resolve.resolver import Resolver
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.discover import Discovery
from shardify._sources.stored.base import origins_of
from shardify._sources.stored.shards import is_chained, open_at
from shardify._store.codec.row_codec import MAX_WIDTH
from shardify._store.manifest import InputRecord, Manifest, Part
from shardify._store.shard_set import ShardSet, is_as_stored
from shardify._write import append, duplicates, resources
from shardify._write.kept_options import with_kept_options
from shardify._write.layout.part import provenance
from shardify._write.layout.stored_order import runs_of
from shardify._write.options import Options, read_config, with_defaults
from shardify._write.output_folder import OutputFolder, explain_os_errors
from shardify._write.protection import CheckedInputs, check_no_input_is_deleted


@dataclass(frozen=True)
class Request:
    """What the user asked to convert, and how.

    Attributes:
        inputs: Paths, patterns and Python objects, as they were given.
        options: The options of the arguments and of the config file, with defaults for the rest.
        given: The names of the options that the user set. An append inherits the others.
        config: The config file, if any.
    """

    inputs: Sequence[Any]
    options: Options
    given: frozenset[str]
    config: Path | None

    @classmethod
    def of(
        cls, inputs: Any, config: str | os.PathLike[str] | None, options: dict[str, Any]
    ) -> "Request":
        """Parse the arguments of `convert`."""
        if "dry_run" in options:
            raise InputError(
                "There is no option 'dry_run' in Python. Call shardify.preview instead."
            )
        values = {name: value for name, value in options.items() if value is not None}
        if isinstance(like := values.get("like"), ShardSet):
            if not is_as_stored(like):
                raise InputError(
                    f"like is a mix, or was itself opened with like=, so {like.path} does not "
                    "store its genes and codes. Call like.schema.save(path), and give that."
                )
            values["like"] = like.path
        if isinstance(values.get("like"), Schema):
            raise InputError(
                "like takes a path or a shard set. Call schema.save(path), and give that."
            )
        path = None if config is None else expand_home(config)
        values = with_defaults(values, read_config(path) if path else {})
        # A list of dicts is one input, and any other list is several.
        several = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], dict))
        return cls(inputs if several else [inputs], Options.of(**values), frozenset(values), path)


class Preflight:
    """Checks a request against the output folder, and finds the sources to convert.

    Args:
        output: None only for a dry run that was given no output folder.
        problems: For a dry run. A problem that the checks can get past is added to this list
            instead of being raised.
        published: Whether a job in the output folder has published its manifest, but was stopped
            before it tidied up. The request may then be that job's command, given again, so the
            job's own result is not held against it until `count_published_job` is called.

    Attributes:
        inputs: The inputs as they were named.
        manifest: The manifest that is in the output folder now, if any.
        options: The options in force: paths are absolute, and an append has inherited the rest.
        discovery: The sources to convert, without those that an append finds already stored.
    """

    def __init__(
        self,
        request: Request,
        output: OutputFolder | None,
        problems: list[str] | None = None,
        *,
        published: bool = False,
    ) -> None:
        self._output, self._problems = output, problems
        self.options = request.options
        self.manifest: Manifest | None = None
        self.inputs = CheckedInputs(request.inputs, request.options.read, output, problems)
        try:
            self.manifest = output.check_contents() if output else None
            if not published:
                self._check_output_is_free()
        except InputError as error:
            if self.options.run.append:
                raise  # Nothing more can be checked without the shard set.
            Problems(problems).report(error)
        self.options = self._options_in_force(request)
        self.discovery = self.inputs.discover(self.options)
        origins = origins_of(self.discovery.sources)
        self.options = with_kept_options(self.options, request.given, origins)
        if output:
            with Problems(problems).tolerated():
                check_no_input_is_deleted(
                    output,
                    self.manifest,
                    self.options,
                    self.inputs,
                    self.discovery,
                    request.config,
                )
        self._leave_out_stored(ignore_last_part=published)

    def count_published_job(self) -> None:
        """Make the checks that `published` put off, since the request is another command."""
        self._check_output_is_free()
        self._leave_out_stored(ignore_last_part=False)

    def resolve(self) -> Resolver:
        """Read obs and var, and decide the genes, the classes and the splits."""
        sources, scratch = self.discovery.sources, self._scratch()
        if not self.options.run.append:
            duplicates.warn_of_repeats(sources)
        with explain_os_errors(scratch):
            resolver = make_resolver(sources, self.options, self._output, scratch, self._problems)
        if self._output and self.manifest and self.options.run.append:
            append.check_fields(resolver.fields, self.manifest, self._output.root)
        return resolver

    def check_disk(self, estimate: resources.DiskEstimate) -> None:
        if self._output:
            spill, root = resources.spill_root(self._output, self.options.run), self._output.root
            resources.check_free_space([(spill, estimate.spill), (root, estimate.shards)])

    def _scratch(self) -> Path:
        """Return the folder for temporary files. A dry run leaves the output folder alone."""
        if tmp := self.options.run.tmp:
            return expand_home(tmp).resolve()
        is_dry = self._problems is not None
        return self._output.work if self._output and not is_dry else Path(tempfile.gettempdir())

    def _check_output_is_free(self) -> None:
        run = self.options.run
        if self._output and self.manifest and not (run.overwrite or run.append):
            raise InputError(
                f"{self._output.root} already holds a shard set. Add --overwrite to replace it, "
                "or --append to add to it."
            )

    def _options_in_force(self, request: Request) -> Options:
        options, output = _without_credentials(request.options).with_absolute_paths(), self._output
        if options.run.tmp:
            _check_tmp(expand_home(options.run.tmp).resolve(), output)
        if not options.run.append:
            return options
        if output is None or self.manifest is None:
            cause = f"{output.root} holds no shard set" if output else "There is no output folder"
            raise InputError(f"{cause} to append to. Leave out --append.")
        return append.inherit_options(options, request.given, self.manifest, output.root)

    def _leave_out_stored(self, *, ignore_last_part: bool) -> None:
        if self._output and self.manifest and self.options.run.append and self.discovery.sources:
            parts = self.manifest.parts[:-1] if ignore_last_part else self.manifest.parts
            self.discovery = duplicates.leave_out_stored(
                self.discovery,
                self.inputs.paths,
                self._output.root,
                self.manifest,
                parts,
                self._problems,
            )


def _without_credentials(options: Options) -> Options:
    """Take passwords and tokens out of the URLs of files that options name, which get saved."""
    values = options.flat()
    for name in {"root", *dict(options.named_paths())}:
        if is_chained(values[name]) and name == "like":
            continue  # Only the manifest goes without its secrets.
        if isinstance(value := values[name], str):
            values[name] = without_credentials(value)
        elif value:
            values[name] = list(map(without_credentials, value))
    return Options.of(**values)


def _check_tmp(tmp: Path, output: OutputFolder | None) -> None:
    if output and tmp.is_relative_to(output.root):
        raise InputError(f"--tmp {tmp} is inside the output. Leave it out: that is the default.")
    if any(path.is_file() for path in (tmp, *tmp.parents)):
        raise InputError(f"--tmp {tmp} is a file, or inside one. Give a folder.")


def make_resolver(
    sources: Sequence[Source],
    options: Options,
    output: OutputFolder | None,
    scratch: Path,
    problems: list[str] | None = None,
) -> Resolver:
    """Build the resolver, with the shard set of `--append` and the schema of `--like`."""
    existing = like = None
    place = options.genes.like
    if output and options.run.append and (manifest := output.manifest()):
        existing = append.read_existing(output.root, manifest, options)
        # A shard set that was made with --like holds that schema, so the file may have moved.
        like = existing.schema if place else None
    elif place and Path(place).is_file():
        like = Schema.load(place)
    elif place and (Path(place).exists() or "://" in place):
        like = open_at(place).schema
    elif place:
        raise InputError(f"--like {place} does not exist. Give a shard set or a saved schema.")
    return Resolver(
        sources,
        options,
        seed=options.output.seed,
        existing=existing,
        like=like,
        problems=problems,
        scratch=scratch,
    )


def checked_width(resolver: Resolver) -> int:
    """Return the number of genes, or raise if the format cannot store that many."""
    width = len(resolver.vocabulary.var) if resolver.vocabulary else 0
    if width > MAX_WIDTH:
        raise InputError(
            f"There are {width:,} genes, and the limit is {MAX_WIDTH:,}. Choose some with --genes."
        )
    return width


class DryRun(NamedTuple):
    """What a conversion would write, and what would stop it.

    `manifest` describes only the new part, and lists no file. It and `estimate` are None if a
    problem ended the dry run early.
    """

    manifest: Manifest | None
    estimate: resources.DiskEstimate | None
    problems: list[str]


def dry_run(request: Request, output: OutputFolder | None) -> DryRun:
    problems: list[str] = []
    manifest = estimate = None
    with Problems(problems).tolerated():
        preflight = Preflight(request, output, problems)
        if sources := preflight.discovery.sources:
            resolver = preflight.resolve()
            manifest = _expected_manifest(resolver, preflight.options, preflight.discovery)
            estimate = resources.estimate_disk(
                sources, resolver, resolver.candidates(), preflight.options
            )
            preflight.check_disk(estimate)
    return DryRun(manifest, estimate, list(dict.fromkeys(problems)))


def _expected_manifest(resolver: Resolver, options: Options, found: Discovery) -> Manifest:
    """Describe the new part as far as obs and var tell. What needs the samples is left empty."""
    outcome = resolver.preview()
    assignment, schema = outcome.assignment, outcome.schema
    kept = assignment.kept_by_source(resolver.sizes)
    part = Part(
        id="",
        encoding=options.output.encoding or "plain",
        samples=assignment.size,
        genes=checked_width(resolver),
        sample_bytes=0,
        dtypes={},
        runs=runs_of(assignment),
        files={},
        sources=tuple(
            InputRecord(name, None, filesize=0, digest="", read=int(read), samples=samples, panel=0)
            for name, read, samples in zip(resolver.names, resolver.sizes, kept, strict=True)
        ),
        provenance=provenance(options, found.skipped, outcome, found.sources),
    )
    return Manifest(schema.fields, schema.label, schema.classes, schema.values, (part,), ())
