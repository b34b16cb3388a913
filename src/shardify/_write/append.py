"""What an append inherits, and what it may not change."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardify._schema.errors import InputError, note
from shardify._schema.fields import Field
from shardify._schema.options import Options, flag_of
from shardify._sources.base import Source
from shardify._store.manifest import Input, Manifest

_NOT_INHERITED = {"from_", "root", "labels", "allow_pickle", "skip_bad"}
"""These describe particular files, or grant something that must be granted each time."""


def inherit(given: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """The options given, and those of the last part wherever they add to them."""
    defaults, merged, taken = Options().flat(), dict(given), []
    for name, value in manifest.parts[-1].provenance["options"].items():
        if name in given or name in _NOT_INHERITED or value == defaults.get(name, value):
            continue
        try:
            Options.of(**merged, **{name: value})
        except InputError:
            continue
        merged[name] = value
        taken.append(flag_of(name))
    if taken:
        note(f"Keeping the shard set's {', '.join(taken)}.")
    return merged


def locate(source: Source) -> tuple[str | None, int]:
    """Where a source's files are, and their size."""
    files = [path.resolve() for path in source.files()]
    if not files:
        return None, 0
    place = files[0] if len(files) == 1 else Path(os.path.commonpath(files))
    return str(place), sum(path.stat().st_size for path in files)


def _repeated(name: str, old: Input, out: str) -> InputError:
    return InputError(f"{name} is already in {out}, as {old.name!r}. Leave it out of the inputs.")


def check_files_are_new(sources: Sequence[Source], manifest: Manifest, out: str) -> None:
    """The quick check, before anything is read."""
    known = {(old.name, old.path, old.filesize): old for p in manifest.parts for old in p.sources}
    for source in sources:
        old = known.get((source.name, *locate(source)))
        if old and old.path:
            raise _repeated(source.name, old, out)


def check_contents_are_new(inputs: Sequence[Input], manifest: Manifest, out: str) -> None:
    """Finds an input that was moved or renamed."""
    known = {old.digest: old for part in manifest.parts for old in part.sources if old.samples}
    for new in inputs:
        if new.digest in known:
            raise _repeated(new.name, known[new.digest], out)


def check_fields(fields: Sequence[Field], manifest: Manifest, out: str) -> None:
    """Stored arrays keep their type, since no tar is rewritten."""
    for old, new in zip(manifest.fields, fields, strict=False):
        if old.kind != "sparse" and old.dtype != new.dtype:
            raise InputError(
                f"Field {old.name!r} is {old.dtype} in {out}, and the new inputs need {new.dtype}. "
                f"Save them as {old.dtype}, or convert everything again with --overwrite."
            )
