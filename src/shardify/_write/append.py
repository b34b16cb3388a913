"""What an append inherits, and what it may not change."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardify._core.errors import InputError, note, warn
from shardify._core.options import flag_of, pairs
from shardify._resolve.inherited import named_files
from shardify._resolve.outcome import Existing
from shardify._schema.encoders import text_of
from shardify._schema.fields import Field
from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.manifest import Manifest, Part
from shardify._store.shard_set import catalog_of, open_shards
from shardify._store.tables import read_obs
from shardify._write.options import Options, overlaid

_NOT_INHERITED = {"from_", "root", "labels", "allow_pickle", "skip_bad"}
"""These describe particular files, or grant something that must be granted each time."""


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
