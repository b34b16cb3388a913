"""The report's account of where a shard set came from: inputs, options, filters and findings."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardify._core.options import flag_of
from shardify._core.units import in_bytes
from shardify._review.summary import summarize
from shardify._store.manifest import Manifest
from shardify._write.options import Options

_MOST_LISTED = 12


def overview(manifest: Manifest, place: str) -> dict[str, Any]:
    """Only the last name of `place` is kept, since a URL may hold a password or a signature."""
    summary, findings = summarize(manifest), [p.provenance["findings"] for p in manifest.parts]
    path = re.sub(r"^.*://[^/]*|\?.*", "", place) if "://" in place else place
    keys = ("samples", "genes", "values", "fields", "label", "splits", "unlabelled", "encodings")
    return {key: summary[key] for key in (*keys, "shards", "format_version")} | {
        "name": re.split(r"[/\\]", path.rstrip("/\\"))[-1] or "Shard set",
        "size": in_bytes(summary["bytes"]),
        "skipped": list(summary["skipped"].items()),
        "identical": sum(f.get("identical_across_splits", {}).get("samples", 0) for f in findings),
        "not_primary": sum(f.get("not_primary", 0) for f in findings),
    }


def filters(manifest: Manifest) -> list[tuple[str, int]] | None:
    """Each filter as it was typed, and the samples that it dropped, in the order applied."""
    dropped: Counter[str] = Counter()
    for part in manifest.parts:
        for name, samples in part.provenance["dropped"].items():
            dropped[_typed(name, part.provenance["options"].get(name, True))] += samples
    return list(dropped.items()) or None


def inputs(manifest: Manifest) -> list[dict[str, Any]]:
    return [
        {
            "name": source.name,
            "path": source.path,
            "size": in_bytes(source.filesize) if source.path else None,
            "digest": source.digest,
            "read": source.read,
            "kept": source.samples,
            "part": number,
        }
        for number, part in enumerate(manifest.parts, 1)
        for source in part.sources
    ]


def parts(manifest: Manifest) -> list[dict[str, Any]]:
    defaults = Options().flat()
    return [
        {
            "id": part.id,
            "version": part.provenance["shardify"],
            "encoding": part.encoding,
            "samples": part.samples,
            "inputs": len(part.sources),
            "options": [
                _typed(name, value)
                for name, value in part.provenance["options"].items()
                if value != defaults.get(name)
            ],
            "findings": list(_flattened(part.provenance["findings"], ())),
        }
        for part in manifest.parts
    ]


def _typed(name: str, value: Any) -> str:
    """An option as it goes on the command line."""
    if value is True:
        return flag_of(name)
    if name == "split_blocks":
        value = ",".join(map(str, value))
    items = value if isinstance(value, list) else [value]
    texts = (str(item).removesuffix(".0") if isinstance(item, float) else item for item in items)
    return " ".join(f"{flag_of(name)} {shlex.quote(str(text))}" for text in texts)


def _flattened(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """A title and a line for each finding that is not empty."""
    if isinstance(value, dict) and (not keys or any(isinstance(v, dict) for v in value.values())):
        for key, item in value.items():
            yield from _flattened(item, (*keys, key if keys else key.replace("_", " ")))
    elif any(value.values()) if isinstance(value, dict) else value:
        yield " › ".join(keys), _line(value)


def _line(value: Any) -> str:
    if isinstance(value, dict):
        return _joined([f"{key}: {_line(item)}" for key, item in value.items()], "; ")
    if isinstance(value, list):
        return _joined([f"({_line(v)})" if isinstance(v, list) else _line(v) for v in value], ", ")
    return f"{value:,}" if isinstance(value, int) else str(value)


def _joined(texts: list[str], separator: str) -> str:
    more = len(texts) - _MOST_LISTED
    return separator.join(texts[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
