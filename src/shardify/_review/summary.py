"""What a shard set holds, as data and as text: for `shardify inspect`, and after a conversion."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import listing
from shardify._core.options import flag_of
from shardify._core.units import counted, in_bytes
from shardify._core.urls import is_url
from shardify._schema.classes import SPLITS, display
from shardify._store.manifest import VERSION, Manifest
from shardify._store.obs.versions import annotated_columns
from shardify._write.private_paths import shown

_RECOMMEND_PACKED_FROM = 1_000_000
_RECOMMEND_JOINING_FROM = 10
_MAX_CLASSES = 40
_MAX_UNSTORED = 30
_NEXT_LINE = "\n" + " " * 12
_STORING_FLAGS = {"layers": "--layer", "obsm": "--obsm"}


def class_sizes(manifest: Manifest) -> np.ndarray:
    """Count the samples by class and split. An extra last row counts those without a class."""
    sizes = np.zeros((len(manifest.classes) + 1, len(SPLITS)), np.int64)
    for part in manifest.parts:
        np.add.at(sizes, (part.runs["label"], part.runs["split"]), part.runs["samples"])
    return sizes


def summarize(manifest: Manifest) -> dict[str, Any]:
    """Return what `shardify inspect --json` prints."""
    sizes, parts = class_sizes(manifest), manifest.parts
    splits = {split: code for code, split in enumerate(SPLITS) if sizes[:, code].any()}
    dropped: Counter[str] = Counter()
    for part in parts:
        dropped.update(part.provenance["dropped"])
    unstored = [part.provenance["findings"].get("not_stored", {}) for part in parts]
    return {
        "format_version": VERSION,
        "samples": int(sizes.sum()),
        "genes": parts[-1].genes if manifest.values else None,
        "values": manifest.values,
        "fields": [
            {"name": f.name, "kind": f.kind, "dtype": f.dtype or None, "shape": list(f.shape)}
            | ({"columns": list(f.columns)} if f.columns else {})
            for f in manifest.fields
        ],
        "label": list(manifest.label),
        "splits": {split: int(sizes[:, code].sum()) for split, code in splits.items()},
        "classes": [
            {
                "name": name,
                "samples": sum(row),
                **{split: row[code] for split, code in splits.items()},
            }
            for name, row in zip(manifest.classes, sizes.tolist(), strict=False)
        ],
        "unlabelled": int(sizes[-1].sum()),
        "sources": [{"name": s.name, "samples": s.samples} for part in parts for s in part.sources],
        "dropped": {name: count for name, count in dropped.items() if count},
        "skipped": {k: v for part in parts for k, v in part.provenance["skipped"].items()},
        "not_stored": {
            kind: sorted({name for own in unstored for name in own.get(kind, ())})
            for kind in _STORING_FLAGS
        },
        **_metadata(manifest),
        "encodings": list(dict.fromkeys(part.encoding for part in parts)),
        "parts": len(parts),
        **({"annotated": annotated} if (annotated := annotated_columns(manifest)) else {}),
        "shards": len(manifest.shardlist),
        "bytes": sum(stored.filesize for stored in manifest.files()),
    }


def _metadata(manifest: Manifest) -> dict[str, Any]:
    """Return what the last part's aliases, tables and gene map did, for those that it has."""
    findings = manifest.parts[-1].provenance["findings"]
    return {k: findings[k] for k in ("obs_aliases", "obs_tables", "gene_map") if k in findings}


def _metadata_lines(summary: dict[str, Any], noun: str) -> dict[str, str]:
    aliases = [
        f"{alias['old']} as {alias['new']}, in {counted(alias['inputs'], 'input')}"
        for alias in summary.get("obs_aliases", ())
    ]
    tables = []
    for table in summary.get("obs_tables", ()):
        line = (
            f"{Path(table['file']).name} on {table['on']}: {listing(table['columns'])}, for "
            f"{table['matched']:,} of {counted(table['samples'], noun)}"
        )
        if count := table["keys_without_row"]["count"]:
            examples = listing(table["keys_without_row"]["examples"][:5])
            line += f"; no row for {counted(count, 'key')}, such as {examples}"
        tables.append(line)
    lines = {"aliases": _NEXT_LINE.join(aliases), "tables": _NEXT_LINE.join(tables)}
    lines["annotated"] = ", ".join(summary.get("annotated", ()))
    if found := summary.get("gene_map"):
        genes = counted(found["genes"], "gene")
        lines["gene map"] = f"{Path(found['file']).name} maps {found['mapped']:,} of {genes}"
    return {title: line for title, line in lines.items() if line}


def as_text(summary: dict[str, Any], *, table: bool = False) -> str:
    """Format a result of `summarize`, followed by each class's size if `table` is true.

    A dry run adds the key `estimate`, whose sizes are then shown instead of the size on disk.
    """
    is_cells, classes = summary["values"] is not None, summary["classes"]
    noun = "cell" if is_cells else "sample"
    splits = ", ".join(f"{split} {size:,}" for split, size in summary["splits"].items())
    inputs = counted(len(summary["sources"]), "input")
    lines = {f"{noun}s": f"{summary['samples']:,} ({splits}), from {inputs}"}
    if is_cells:
        kind = "counts" if summary["values"] == "counts" else "values that are not counts"
        lines["genes"] = f"{summary['genes']:,}, holding {kind}"
    if not is_cells or len(summary["fields"]) > 1:
        lines["fields"] = ", ".join(f"{f['name']} ({f['kind']})" for f in summary["fields"])
    for kind, names in summary["not_stored"].items():
        if names:
            hint = f"{_STORING_FLAGS[kind]} NAME stores one"
            lines[kind] = f"not stored: {listing(names, _MAX_UNSTORED)} ({hint})"
    lines |= _metadata_lines(summary, noun)
    by = f", by {' | '.join(summary['label'])}" if summary["label"] else ""
    lines["classes"] = f"{len(classes):,}{by}"
    if filled := [item for item in classes if item["samples"]]:
        for title, choose in (("largest", max), ("smallest", min)):
            item = choose(filled, key=lambda item: item["samples"])
            lines[title] = f"{_printable_name(item)} ({item['samples']:,})"
    if summary["unlabelled"]:
        lines["no label"] = f"{counted(summary['unlabelled'], noun)}, kept with label -1"
    if summary["dropped"]:
        lines["dropped"] = ", ".join(
            f"{n:,} by {flag_of(k)}" for k, n in summary["dropped"].items()
        )
    if summary["skipped"]:
        lines["skipped"] = shown(_NEXT_LINE.join(summary["skipped"]))
    encodings = " and ".join(summary["encodings"])
    if "estimate" in summary:
        needs = {name: in_bytes(size) for name, size in summary["estimate"].items()}
        lines["disk"] = (
            f"about {needs['shards']} ({encodings}), and {needs['spill']} of spill meanwhile"
        )
    else:
        lines["on disk"] = (
            f"{in_bytes(summary['bytes'])} in {counted(summary['shards'], 'tar')} ({encodings})"
        )
    if is_cells and summary["samples"] > _RECOMMEND_PACKED_FROM and "plain" in summary["encodings"]:
        lines["tip"] = "at this size, --encoding packed takes a third of the disk and reads faster"
    text = [f"  {title:<9} {value}" for title, value in lines.items()]
    return "\n".join(text + (["", *_class_table(summary)] if table and classes else []))


def joining_advice(manifest: Manifest, path: str) -> str | None:
    """Say how to join the parts, if many of them divide the same classes into short runs."""
    parts = manifest.parts
    runs = sum(len(part.runs["label"]) for part in parts)
    joined = int(np.count_nonzero(class_sizes(manifest)))
    if len(parts) < _RECOMMEND_JOINING_FROM or runs < 2 * joined:
        return None
    words = [path, "joined/"] if is_url(path) else [path, path, "--overwrite"]
    return (
        f"Its {len(parts):,} parts hold a class in {runs / joined:,.0f} pieces on average. Joining "
        "them gives longer reads and fewer files, but saved loader states would no longer resume:\n"
        f"  {shlex.join(['shardify', *words])}"
    )


def _printable_name(item: dict[str, Any]) -> str:
    name = display(item["name"])
    return name if name.isprintable() else repr(name)


def _class_table(summary: dict[str, Any]) -> list[str]:
    """Return a line for each class, largest first. A long table loses its middle."""
    classes = sorted(summary["classes"], key=lambda item: -item["samples"])
    lines = ["".join(f"{split:>12}" for split in summary["splits"]) + "  class"]
    rows = [
        "".join(f"{item[split]:>12,}" for split in summary["splits"]) + f"  {_printable_name(item)}"
        for item in classes
    ]
    if len(rows) > _MAX_CLASSES:
        half = _MAX_CLASSES // 2
        rows[half:-half] = [f"{'...':>12}  {len(rows) - 2 * half:,} more, which --json lists"]
    return lines + rows
