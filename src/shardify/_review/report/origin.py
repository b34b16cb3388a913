"""The report's account of where a shard set came from, which `page/origin.js` draws."""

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
from shardify._write.private_paths import shown

_MAX_LISTED = 12


def overview(manifest: Manifest, location: str) -> dict[str, Any]:
    """Return the figures at the top of the page. `location` is the shard set's path or URL."""
    summary, findings = summarize(manifest), [p.provenance["findings"] for p in manifest.parts]
    # Only the last name of the location is shown, since a URL may hold a password or a signature.
    path = re.sub(r"^.*://[^/]*|\?.*", "", location) if "://" in location else location
    keys = ("samples", "genes", "values", "fields", "label", "splits", "unlabelled", "encodings")
    return {key: summary[key] for key in (*keys, "shards", "format_version")} | {
        "name": re.split(r"[/\\]", path.rstrip("/\\"))[-1] or "Shard set",
        "size": in_bytes(summary["bytes"]),
        "skipped": [(shown(path), cause) for path, cause in summary["skipped"].items()],
        "identical": sum(f.get("identical_across_splits", {}).get("samples", 0) for f in findings),
        "not_primary": sum(f.get("not_primary", 0) for f in findings),
    }


def filters(manifest: Manifest) -> list[tuple[str, int]] | None:
    """Return each filter as it was typed, and how many samples it dropped, in the order applied."""
    dropped: Counter[str] = Counter()
    for part in manifest.parts:
        for name, samples in part.provenance["dropped"].items():
            dropped[_as_flag(name, part.provenance["options"].get(name, True))] += samples
    return list(dropped.items()) or None


def inputs(manifest: Manifest) -> list[dict[str, Any]]:
    """Return a record for each input, with the number of its samples read and kept."""
    return [
        {
            "name": source.name,
            "path": source.path and shown(source.path),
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
    """Return a record for each conversion or append, with its findings and non-default options."""
    defaults = Options().flat()
    return [
        {
            "id": part.id,
            "version": part.provenance["shardify"],
            "encoding": part.encoding,
            "samples": part.samples,
            "inputs": len(part.sources),
            "options": [
                _as_flag(name, value)
                for name, value in part.provenance["options"].items()
                if value != defaults.get(name)
            ],
            "findings": list(_finding_lines(part.provenance["findings"], ())),
        }
        for part in manifest.parts
    ]


def _as_flag(name: str, value: Any) -> str:
    """Return an option as it is typed on the command line."""
    if value is True:
        return flag_of(name)
    if name == "split_blocks":
        value = ",".join(map(str, value))
    items = value if isinstance(value, list) else [value]
    texts = (str(item).removesuffix(".0") if isinstance(item, float) else item for item in items)
    return " ".join(f"{flag_of(name)} {shlex.quote(shown(str(text)))}" for text in texts)


def _finding_lines(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield a title and a text for each finding that is not empty. `keys` lead to `value`."""
    if isinstance(value, dict) and (not keys or any(isinstance(v, dict) for v in value.values())):
        for key, item in value.items():
            yield from _finding_lines(item, (*keys, key if keys else key.replace("_", " ")))
    elif any(value.values()) if isinstance(value, dict) else value:
        yield " › ".join(keys), shown(_as_text(value))


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return _joined([f"{key}: {_as_text(item)}" for key, item in value.items()], "; ")
    if isinstance(value, list):
        return _joined(
            [f"({_as_text(v)})" if isinstance(v, list) else _as_text(v) for v in value], ", "
        )
    return f"{value:,}" if isinstance(value, int) else str(value)


def _joined(texts: list[str], separator: str) -> str:
    more = len(texts) - _MAX_LISTED
    return separator.join(texts[:_MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")
