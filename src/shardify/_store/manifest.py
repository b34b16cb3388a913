"""`manifest.json`, which lists and describes the files of a shard set, as dataclasses.

Their attributes are the JSON keys, which `docs/format.md` explains. `parse` checks everything that
readers rely on later, so that no manifest can lead them outside the folder, a file or an array.
"""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from shardify._core.errors import DamageError, InputError
from shardify._schema.classes import SPLITS, ClassName
from shardify._schema.fields import Field, merge_fields
from shardify._store import entries
from shardify._store.codec.members import KEY_DIGITS, MemberSlots
from shardify._store.codec.row_codec import MAX_WIDTH
from shardify._store.storage import MANIFEST, REMEDY, File

VERSION = 1

INDEX, ORDER, TOTALS = "index.bin", "order.bin", "totals.bin"
OBS, VAR, ANNOTATIONS, PANELS = "obs.parquet", "var.parquet", "annotations.json", "panels.bin"

_PATH = re.compile(rf"(?:{'|'.join(SPLITS)}|meta)(?:/[a-z0-9][a-z0-9._-]*){{1,2}}")
_WIDS = {"__kind__": "wids-shard-index-v1", "wids_version": 1}
_CHECKSUM_LINE = re.compile(rb'\{"sha256": "[0-9a-f]{64}",\n')
_ENCODINGS = ("plain", "packed")
_KINDS = ("sparse", "array", "ragged", "bytes")
_MALFORMED = (AttributeError, LookupError, OverflowError, SyntaxError, TypeError, ValueError)

T = TypeVar("T")


@dataclass(frozen=True)
class StoredFile:
    """A file of the shard set. `url` is its path inside the set: these are the keys of `wids`."""

    url: str
    filesize: int
    crc32: int

    @property
    def file(self) -> File:
        return File(self.url, self.filesize)


@dataclass(frozen=True)
class Shard(StoredFile):
    """A tar. `label` is the code of its class, or None if several classes share it."""

    nsamples: int
    split: str
    label: int | None


@dataclass(frozen=True)
class InputRecord:
    """One input of a part. Its rows follow those of the input before it.

    Attributes:
        digest: A fingerprint, by which an append recognises an input that is already stored.
        read: How many samples the input had, of which `samples` were kept.
        panel: The input's row of the part's `panels.bin`.
    """

    name: str
    path: str | None
    filesize: int
    digest: str
    read: int
    samples: int
    panel: int


@dataclass(frozen=True)
class Part:
    """What one conversion or append wrote.

    Attributes:
        runs: The columns `split`, `label` and `samples`, with a row for each run, in stored order.
        dtypes: The stored type of each sparse field's values.
        sample_bytes: The mean size of a decoded sample, whatever the encoding.
    """

    id: str
    encoding: str
    samples: int
    genes: int
    sample_bytes: int
    dtypes: dict[str, str]
    runs: dict[str, list[int]]
    files: dict[str, StoredFile]
    sources: tuple[InputRecord, ...]
    provenance: dict[str, Any]

    @property
    def panel_bytes(self) -> int:
        """The size of one row of `panels.bin`, which has a bit for each gene."""
        return max(-(-self.genes // 8), 1)

    @property
    def panel_count(self) -> int:
        return self.files[PANELS].filesize // self.panel_bytes


@dataclass(frozen=True)
class Manifest:
    """Parts and shards are listed in the order of their positions."""

    fields: tuple[Field, ...]
    label: tuple[str, ...]
    classes: tuple[ClassName, ...]
    values: str | None
    parts: tuple[Part, ...]
    shardlist: tuple[Shard, ...]
    statistics: StoredFile | None = None

    def files(self) -> Iterator[StoredFile]:
        yield from self.shardlist
        for part in self.parts:
            yield from part.files.values()
        if self.statistics:
            yield self.statistics

    def to_bytes(self) -> bytes:
        """Return JSON whose first line holds the SHA-256 of all the other lines."""
        content = {"format": "shardify", "version": VERSION, **_WIDS, **vars(self)}
        content["fields"] = [field.to_json() for field in self.fields]
        lines = [
            f"{json.dumps(key)}: {json.dumps(value, default=vars)}"
            for key, value in content.items()
        ]
        body = (",\n".join(lines) + "\n}\n").encode()
        return _checksum_line(body) + body


def _checksum_line(body: bytes) -> bytes:
    return b'{"sha256": "%s",\n' % hashlib.sha256(body).hexdigest().encode()


def parse(data: bytes, url: str) -> Manifest:
    """Return the checked manifest. `url` names the file in errors."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{url} is not valid JSON ({error}). {REMEDY}", MANIFEST) from None
    body = data.partition(b"\n")[2]
    is_ours = isinstance(content, dict) and content.get("format") == "shardify"
    is_intact = data == _checksum_line(body) + body
    # A later version may have no checksum line. But if a checksum fails, the number may be damaged.
    fails_checksum = _CHECKSUM_LINE.match(data) and not is_intact
    if is_ours and content.get("version") != VERSION and not fails_checksum:
        raise InputError(
            f"{url} has format version {content.get('version')!r:.40}, and this release of "
            f"shardify reads version {VERSION}. Upgrade shardify."
        )
    if not is_ours or not is_intact:
        raise DamageError(f"{url} is altered, or is not a shardify manifest. {REMEDY}", MANIFEST)
    try:
        unknown = [p["encoding"] for p in content["parts"] if p["encoding"] not in _ENCODINGS]
        unknown += [field["kind"] for field in content["fields"] if field["kind"] not in _KINDS]
        if not unknown:
            manifest = from_json(content)
            _check(manifest)
            return manifest
    except _MALFORMED as error:
        message = f"{url} is not a valid manifest ({error!s:.200}). {REMEDY}"
        raise DamageError(message, MANIFEST) from None
    raise InputError(
        f"{url} names the encoding or kind of field {unknown[0]!r:.40}, which this release of "
        "shardify does not know. Upgrade shardify."
    )


def is_inside(path: str) -> bool:
    """Whether a manifest may name this path. Such a path cannot leave the shard set's folder."""
    return bool(_PATH.fullmatch(path))


def _known_keys(kind: Any, item: dict[str, Any]) -> dict[str, Any]:
    """Keep the keys that the dataclass `kind` has. A later release may have added others."""
    return {name: item[name] for name in _field_names(kind)}


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(key.name for key in dataclasses.fields(kind))


def _build(kind: type[T], item: dict[str, Any], **parsed: Any) -> T:
    return kind(**_known_keys(kind, item) | parsed)


def from_json(content: dict[str, Any]) -> Manifest:
    """Build a manifest from parsed JSON, without checking it."""

    def part(item: dict[str, Any]) -> Part:
        return _build(
            Part,
            item,
            runs={column: item["runs"][column] for column in ("split", "label", "samples")},
            files={name: _build(StoredFile, file) for name, file in item["files"].items()},
            sources=tuple(_build(InputRecord, source) for source in item["sources"]),
        )

    def field(item: dict[str, Any]) -> Field:
        return Field.from_json(_known_keys(Field, {"columns": None} | item))

    statistics = content["statistics"]
    return Manifest(
        fields=tuple(map(field, content["fields"])),
        label=tuple(content["label"]),
        classes=tuple(
            name if isinstance(name, str) else tuple(name) for name in content["classes"]
        ),
        values=content["values"],
        parts=tuple(map(part, content["parts"])),
        shardlist=tuple(_build(Shard, shard) for shard in content["shardlist"]),
        statistics=None if statistics is None else _build(StoredFile, statistics),
    )


def _require(condition: object, what: str) -> None:
    """Fail unless the condition is true. `what` names the faulty item in the message."""
    if not condition:
        raise ValueError(what)


def _are_ints(values: list[Any], least: int, below: int = 2**48) -> bool:
    return set(map(type, values)) <= {int} and all(least <= value < below for value in values)


def _check(manifest: Manifest) -> None:
    files = list(manifest.files())
    # The numbers are checked all at once, and one by one only to name the faulty file.
    are_numbers = _are_ints([f.filesize for f in files], 1) and _are_ints(
        [f.crc32 for f in files], 0
    )
    for file in (file for file in files if not (are_numbers and is_inside(file.url))):
        _require(is_inside(file.url), f"{file.url!r} is not a path inside the shard set")
        _require(_are_ints([file.filesize], 1), f"the size of {file.url}")
        _require(_are_ints([file.crc32], 0), f"the checksum of {file.url}")
    _require(len({file.url for file in files}) == len(files), "it names a file twice")
    _check_fields(manifest.fields)
    words = [word for name in manifest.classes if isinstance(name, tuple) for word in name]
    _require(set(map(type, [*manifest.label, *words])) <= {str}, "its classes")
    _require(manifest.values is None or isinstance(manifest.values, str), "its values")
    sizes = [shard.nsamples for shard in manifest.shardlist]
    _require(manifest.parts and _are_ints(sizes, 1) and sum(sizes) < 10**KEY_DIGITS, "its shards")
    _require(sum(sizes) == sum(part.samples for part in manifest.parts), "its shards' samples")
    shard_ends, end, genes = set(np.cumsum(sizes).tolist()), 0, 0
    for part in manifest.parts:
        _check_part(part, manifest)
        _require(end + part.samples in shard_ends, f"part {part.id} ends inside a shard")
        _require(part.genes >= genes, f"part {part.id} has fewer genes than the one before")
        end, genes = end + part.samples, part.genes


def _check_fields(fields: tuple[Field, ...]) -> None:
    _require(fields and merge_fields([("it", fields)]) == fields, "its fields")
    for field in fields:
        _require(
            {type(field.name), type(field.dtype), type(field.stem)} == {str}, "a field's names"
        )
        _require(type(field.optional) is type(field.on_request) is bool, "a field's flags")
        _require(bool(field.extensions) == (field.kind == "bytes"), "a field's extensions")
        _require(_are_ints([n for n in field.shape if n is not None], 0), "a field's shape")
        _require((None in field.shape) == (field.kind == "ragged"), "a field's shape")
    names = MemberSlots(fields).names
    _require(len(set(names)) == len(names), "two fields share the name of a member")


def _check_part(part: Part, manifest: Manifest) -> None:
    runs, sparse = part.runs, any(field.kind == "sparse" for field in manifest.fields)
    _require(isinstance(part.id, str), "a part's id")
    _require(_are_ints([part.genes], 0, MAX_WIDTH + 1), "a part's genes")
    _require(_are_ints([part.samples, part.sample_bytes], 1), "a part's size")
    _require(len(runs["split"]) == len(runs["label"]) == len(runs["samples"]), "a part's runs")
    _require(_are_ints(runs["split"], 0, len(SPLITS)), "a run's split")
    _require(_are_ints(runs["label"], -1, len(manifest.classes)), "a run's class")
    for counts, least in (runs["samples"], 1), ([source.samples for source in part.sources], 0):
        _require(_are_ints(counts, least) and sum(counts) == part.samples, "a part's samples")
    wanted = {INDEX: entries.INDEX.itemsize, ORDER: 2 * entries.ORDER.itemsize}
    wanted |= {TOTALS: entries.TOTALS.itemsize} if sparse else {}
    for name, size in wanted.items():
        _require(part.files[name].filesize == size * part.samples, f"the size of {name}")
    _require({OBS, ANNOTATIONS, *[VAR, PANELS] * sparse} <= part.files.keys(), "a part's files")
    if sparse:
        panels = [source.panel for source in part.sources]
        _require(_are_ints(panels, 0, part.panel_count), "its panels")
