"""Keeping the names of the user's folders out of a manifest, since shard sets get published.

A manifest holds `/home/ann/cl.obo` as `<2cc974af>/<5f1b0c3e>/cl.obo`: each folder's name is
replaced by a hash of its path. An append finds the file again from the root down, by listing each
folder and taking the entry with the next hash. On another machine it finds nothing, and treats the
file as missing. A URL stays readable, without its password and its query.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from shardify._core.location import RemoteLocation
from shardify._store.manifest import Manifest, Part
from shardify._store.shard_set import is_url
from shardify._write.options import Options

_HASH = r"<[0-9a-f]{8}>"
_PATH_OPTIONS = {
    name: "=" in metavar
    for name, option in Options.declared().items()
    if re.search("FILE|PATH|DIR|WHICH", metavar := option.metadata["metavar"] or "")
}
"""The options that may name a file, and whether their values have the form NAME=FILE."""

_FOLDERS_IN_TEXT = re.compile(r"(?<![\w.:/>~-])/(?:[^/\s'\"]+/)+")


def hidden(path: str) -> str:
    """Return a path as a manifest holds it. A relative or a hidden path stays as it is."""
    path = path.removeprefix("file://")
    if is_url(path):
        may_have_secret = re.search("[@?]", path) and re.match("(?i)http|.*::", path)
        return RemoteLocation(path, {}).shown() if may_have_secret else path
    if not (absolute := PurePath(path)).is_absolute():
        return path
    folders = reversed(absolute.parents[:-1])
    hashes = (f.name if re.fullmatch(_HASH, f.name) else _hash(f) for f in folders)
    return "/".join([*hashes, absolute.name])


def shown(text: str) -> str:
    """Return text from a manifest without the hashes, which mean nothing to a reader."""
    return re.sub(f"(?:{_HASH}/)+", "", text)


def without_folders(manifest: Manifest) -> Manifest:
    """Hide every path, also in the parts that an earlier release wrote."""
    return replace(manifest, parts=tuple(map(_hidden_part, manifest.parts)))


def with_folders(manifest: Manifest, out: Path) -> Manifest:
    """Give the options' files their paths on this machine again, as far as they can be found."""
    known = (*out.parents, *(Path.cwd() / "_").parents)
    find = functools.cache(lambda path: _found(path, known))
    parts = (replace(part, provenance=_mapped(part.provenance, find)) for part in manifest.parts)
    return replace(manifest, parts=tuple(parts))


def _hash(folder: PurePath) -> str:
    return f"<{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}>"


def _found(path: str, known: tuple[Path, ...]) -> str:
    """Undo `hidden`. A folder that is not found keeps its hash, so the result does not exist.

    The `known` folders are tried first, since one above them may not allow listing.
    """
    if not re.match(f"{_HASH}/", path):
        return path
    *hashes, name = path.split("/")
    folder = Path(os.sep)
    for wanted in hashes:
        match = next((one for one in known if _hash(one) == wanted), None)
        with contextlib.suppress(OSError):
            match = match or next((one for one in folder.iterdir() if _hash(one) == wanted), None)
        folder = match or folder / wanted
    return str(folder / name)


def _hidden_part(part: Part) -> Part:
    sources = tuple(replace(one, path=one.path and hidden(one.path)) for one in part.sources)
    return replace(part, sources=sources, provenance=hidden_provenance(part.provenance))


def hidden_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    skipped = {}
    for path, cause in provenance["skipped"].items():
        if PurePath(path).is_absolute():
            # The file's own folders are known, and so may have spaces in their names.
            for folder in PurePath(path).parents[:-1]:
                cause = cause.replace(f"{folder}/", "")
        skipped[hidden(path)] = _FOLDERS_IN_TEXT.sub("", cause)
    return _mapped(provenance, hidden) | {"skipped": skipped}


def _mapped(provenance: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` to every path among a part's options and findings."""
    options, findings = dict(provenance["options"]), dict(provenance["findings"])
    for name, value in options.items():
        if not value or name not in _PATH_OPTIONS:
            continue
        if _PATH_OPTIONS[name]:
            items = (item.partition("=") for item in value)
            options[name] = [f"{key}={change(path)}" for key, _, path in items]
        else:
            options[name] = change(value) if isinstance(value, str) else list(map(change, value))
    if digests := findings.get("file_digests"):
        findings["file_digests"] = {change(path): digest for path, digest in digests.items()}
    if tables := findings.get("obs_tables"):
        findings["obs_tables"] = [table | {"file": change(table["file"])} for table in tables]
    if gene_map := findings.get("gene_map"):
        findings["gene_map"] = gene_map | {"file": change(gene_map["file"])}
    return provenance | {"options": options, "findings": findings}
