"""What an append inherits, and what it may not change."""

import hashlib
import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardify._resolve.inherited import named_files
from shardify._resolve.outcome import Existing
from shardify._schema.encoders import text_of
from shardify._schema.errors import InputError, note, warn
from shardify._schema.fields import Field
from shardify._schema.options import Options, flag_of, overlaid, pairs
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._store.catalog import Catalog
from shardify._store.manifest import Input, Manifest, Part
from shardify._store.shard_set import catalog_of, open_shards
from shardify._store.tables import read_obs

_NOT_INHERITED = {"from_", "root", "labels", "allow_pickle", "skip_bad"}
"""These describe particular files, or grant something that must be granted each time."""

_SPOTS, _SPOT_BYTES = 16, 1 << 16


def inherit(given: dict[str, Any], manifest: Manifest, out: Path) -> dict[str, Any]:
    """The options given, and those of the last part wherever they add to them."""
    defaults, recorded = Options().flat(), manifest.parts[-1].provenance["options"]
    if (like := given.get("like")) and like != recorded.get("like") and Path(like).resolve() != out:
        raise InputError(
            f"An append keeps the genes and classes of {out}, so it cannot be --like {like}. "
            f"To add no gene and no class, give --like {out}."
        )
    if recorded.get("labels") and not given.get("labels"):
        warn(
            f"The last conversion joined --labels {recorded['labels']}, and this one joins no "
            "table, so it takes the inputs' own obs. If they need a table too, give --labels."
        )
    chosen = {
        name: value
        for name, value in recorded.items()
        if name not in _NOT_INHERITED and value != defaults.get(name, value)
    }
    if given.get("like"):
        # No gene and no term will be added, so there is nothing to place.
        for name in ("hierarchy", "add_term", "gene_positions"):
            chosen.pop(name, None)
    if (genes := given.get("genes")) and Path(genes).is_file():
        warn(
            f"An append keeps the genes of {out}, and adds none from --genes {genes}. To change "
            "them, convert everything again with --overwrite."
        )
    merged = overlaid(chosen, given)
    if taken := [flag_of(name) for name in merged if name not in given]:
        note(f"Keeping the shard set's {', '.join(taken)}.")
    if given.get("hierarchy"):
        merged["hierarchy"] = pairs(chosen.get("hierarchy", ())) | pairs(given["hierarchy"])
    inherited = named_files(Options.of(**merged)).keys() - named_files(Options.of(**given))
    return merged | {"inherited_files": sorted(inherited)}


def read_existing(out: Path, options: Options) -> Existing:
    """What the resolver needs to know of the shard set."""
    shards = open_shards(out)
    catalog = catalog_of(shards)
    columns = ["_source", "_split", "_label", *options.splits.split_by, *options.splits.test_by]
    obs = read_obs(catalog, list(dict.fromkeys(columns)))
    findings = [part.provenance["findings"] for part in catalog.manifest.parts]
    rolled_up = {old: new for own in findings for old, new in own.get("rolled_up", {}).items()}
    inherits_renames = options.labels.rename_labels in options.inherited_files
    renames = _stored_renames(catalog, shards.schema) if inherits_renames else {}
    return Existing(shards.schema, obs, rolled_up, renames, findings[-1].get("file_digests", {}))


def _stored_renames(catalog: Catalog, schema: Schema) -> dict[str, str]:
    """From the last parts, as far back as they were made with the same table."""

    def table_of(part: Part) -> tuple[str | None, str | None]:
        path = part.provenance["options"].get("rename_labels")
        return path, part.provenance["findings"].get("file_digests", {}).get(path)

    manifest = catalog.manifest
    path, digest = table_of(manifest.parts[-1])
    same = ((path, digest), (path, None))
    parts = list(takewhile(lambda part: table_of(part) in same, reversed(manifest.parts)))
    columns = [column for column in manifest.label if column in schema.encoders]
    obs = read_obs(catalog, columns).tail(sum(part.samples for part in parts))
    renames = {name.strip(): name.strip() for c in columns for name in text_of(obs[c]).categories}
    for part in reversed(parts):
        renames |= part.provenance["findings"].get("renamed_labels", {})
    return renames


def locate(source: Source) -> tuple[str | None, int]:
    """Where a source's files are, and their size."""
    files = [path.resolve() for path in source.files()]
    if not files:
        return None, 0
    place = files[0] if len(files) == 1 else Path(os.path.commonpath(files))
    return str(place), sum(path.stat().st_size for path in files)


def _file_digest(source: Source) -> str:
    """Of the size and some bytes of a file of cells. Empty for any other source."""
    files = source.files()
    if len(files) != 1 or not any(field.kind == "sparse" for field in source.fields()):
        return ""
    size = files[0].stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with files[0].open("rb") as stream:
        for spot in range(_SPOTS):
            stream.seek(max(size - _SPOT_BYTES, 0) * spot // (_SPOTS - 1))
            hashed.update(stream.read(_SPOT_BYTES))
    return hashed.hexdigest()[:16]


def input_digest(source: Source, samples: str) -> str:
    """`SAMPLES-FILE`. One knows an input that was saved anew, the other one filtered otherwise."""
    return f"{samples[:16]}-{_file_digest(source)}"


def _repeated(name: str, old: Input, out: str) -> InputError:
    return InputError(f"{name} is already in {out}, as {old.name!r}. Leave it out of the inputs.")


def check_files_are_new(sources: Sequence[Source], manifest: Manifest, out: str) -> None:
    """The quick check, before any sample is read: by a file's digest, or else by its place."""
    known: dict[object, Input] = {
        old.digest.partition("-")[2] or (old.name, old.path, old.filesize): old
        for part in manifest.parts
        for old in part.sources
        if old.path and old.samples
    }
    for source in sources:
        if old := known.get(_file_digest(source) or (source.name, *locate(source))):
            raise _repeated(source.name, old, out)


def check_contents_are_new(inputs: Sequence[Input], manifest: Manifest, out: str) -> None:
    """Finds the same samples under another name or in another format."""
    olds = [old for part in manifest.parts for old in part.sources if old.samples]
    known = {old.digest.partition("-")[0]: old for old in olds}
    for new in inputs:
        if old := known.get(new.digest.partition("-")[0]):
            raise _repeated(new.name, old, out)


def check_fields(fields: Sequence[Field], manifest: Manifest, out: str) -> None:
    """Stored arrays keep their type, and members their names, since no tar is rewritten."""
    for old, new in zip(manifest.fields, fields, strict=False):
        if old.stem != new.stem:
            raise InputError(
                f"In {out}, field {old.name!r} has an extension that the new inputs use for "
                "another field. Convert everything again with --overwrite."
            )
        if old.kind != "sparse" and old.dtype != new.dtype:
            raise InputError(
                f"Field {old.name!r} is {old.dtype} in {out}, and the new inputs need {new.dtype}. "
                f"Save them as {old.dtype}, or convert everything again with --overwrite."
            )
