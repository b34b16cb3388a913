"""From the options that were typed, and what is in the folder, to those that hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError
from shardify._resolve.resolver import Resolver
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._store.manifest import Manifest
from shardify._store.shard_set import open_shards
from shardify._write import append
from shardify._write.options import Options
from shardify._write.target import OutputFolder


def settle(
    given: dict[str, Any], manifest: Manifest | None, target: OutputFolder | None
) -> Options:
    """Paths become absolute, so that a task or a later append may run in any folder."""
    options = Options.of(**given).anchored()
    if options.run.tmp:
        _check_tmp(Path(options.run.tmp).expanduser().resolve(), target)
    if not options.run.append:
        return options
    if target is None or manifest is None:
        where = f"{target.root} holds no shard set" if target else "There is no output folder"
        raise InputError(f"{where} to append to. Leave out --append.")
    typed = {name: value for name, value in options.flat().items() if name in given}
    return Options.of(**append.inherit(typed, manifest, target.root))


def _check_tmp(tmp: Path, target: OutputFolder | None) -> None:
    if target and tmp.is_relative_to(target.root):
        raise InputError(f"--tmp {tmp} is inside the output. Leave it out: that is the default.")
    if any(path.is_file() for path in (tmp, *tmp.parents)):
        raise InputError(f"--tmp {tmp} is a file, or inside one. Give a folder.")


def check_is_free(target: OutputFolder, manifest: Manifest | None, options: Options) -> None:
    if manifest and not (options.run.overwrite or options.run.append):
        raise InputError(
            f"{target.root} already holds a shard set. Add --overwrite to replace it, or --append "
            "to add to it."
        )


def resolver_for(
    sources: Sequence[Source], options: Options, out: Path | None, problems: list[str] | None = None
) -> Resolver:
    """`out` is the shard set to append to, if any."""
    existing = like = None
    place = options.genes.like
    if out is not None:
        existing = append.read_existing(out, options)
        # The set holds the schema that it was made like, which may since have moved.
        like = existing.schema if place else None
    elif place and Path(place).is_file():
        like = Schema.load(place)
    elif place and (Path(place).exists() or "://" in place):
        like = open_shards(place).schema
    elif place:
        raise InputError(f"--like {place} does not exist. Give a shard set or a saved schema.")
    return Resolver(
        sources, options, seed=options.output.seed, existing=existing, like=like, problems=problems
    )
