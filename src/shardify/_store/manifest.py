"""`manifest.json`: the one file that says what a shard set is."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from dataclasses import fields as keys_of
from typing import Any, TypeVar

import numpy as np

from shardify._core.errors import DamageError, InputError
from shardify._schema.classes import SPLITS, ClassName
from shardify._schema.fields import Field, merge_fields
from shardify._store import entries
from shardify._store.codec.members import KEY_DIGITS, MemberSlots
from shardify._store.codec.row_codec import MAX_WIDTH
from shardify._store.storage import REMEDY, File

NAME = "manifest.json"
VERSION = 1

INDEX, ORDER, TOTALS = "index.bin", "order.bin", "totals.bin"
OBS, VAR, ANNOTATIONS, PANELS = "obs.parquet", "var.parquet", "annotations.json", "panels.bin"

_PATH = re.compile(rf"(?:{'|'.join(SPLITS)}|meta)(?:/[a-z0-9][a-z0-9._-]*){{1,2}}")
_WIDS = {"__kind__": "wids-shard-index-v1", "wids_version": 1}
_SEALED = re.compile(rb'\{"sha256": "[0-9a-f]{64}",\n')
_ENCODINGS = ("plain", "packed")
_KINDS = ("sparse", "array", "ragged", "bytes")

T = TypeVar("T")


@dataclass(frozen=True)
class StoredFile:
    """A file, under the keys that `wids` uses."""

    url: str
    filesize: int
    crc32: int

    @property
    def file(self) -> File:
        return File(self.url, self.filesize)


@dataclass(frozen=True)
class Shard(StoredFile):
    """A tar. `label` is its class, or None where classes share it."""

    nsamples: int
    split: str
    label: int | None


@dataclass(frozen=True)
class InputRecord:
    """One source of a part, whose rows follow those of the source before it."""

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
        runs: The columns `split`, `label` and `samples`: stretches of positions, in stored order.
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
        """JSON whose first line holds the SHA-256 of all the others."""
        content = {"format": "shardify", "version": VERSION, **_WIDS, **asdict(self)}
        content["fields"] = [field.to_json() for field in self.fields]
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        body = (",\n".join(lines) + "\n}\n").encode()
        return _first_line(body) + body


def _first_line(body: bytes) -> bytes:
    return b'{"sha256": "%s",\n' % hashlib.sha256(body).hexdigest().encode()


def parse(data: bytes, url: str) -> Manifest:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{url} is not valid JSON ({error}). {REMEDY}", NAME) from None
    body = data.partition(b"\n")[2]
    ours = isinstance(content, dict) and content.get("format") == "shardify"
    whole = data == _first_line(body) + body
    # A version that differs under a failed checksum is damage, and not a later release's work.
    if ours and content.get("version") != VERSION and (whole or not _SEALED.match(data)):
        raise InputError(
            f"{url} has format version {content.get('version')!r:.40}, and this release of "
            f"shardify reads version {VERSION}. Upgrade shardify."
        )
    if not ours or not whole:
        raise DamageError(f"{url} is altered, or is not a shardify manifest. {REMEDY}", NAME)
    try:
        unknown = [p["encoding"] for p in content["parts"] if p["encoding"] not in _ENCODINGS]
        unknown += [field["kind"] for field in content["fields"] if field["kind"] not in _KINDS]
        if not unknown:
            manifest = from_json(content)
            _check(manifest)
            return manifest
    except (
        AttributeError,
        LookupError,
        OverflowError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise DamageError(
            f"{url} is not a sound manifest ({error!s:.200}). {REMEDY}", NAME
        ) from None
    raise InputError(
        f"{url} names the encoding or kind of field {unknown[0]!r:.40}, which this release of "
        "shardify does not know. Upgrade shardify."
    )


def is_inside(path: str) -> bool:
    """Whether this is a path that a manifest may name."""
    return bool(_PATH.fullmatch(path))


def _known(kind: Any, item: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that a later release has added."""
    return {key.name: item[key.name] for key in keys_of(kind)}


def _build(kind: type[T], item: dict[str, Any], **parsed: Any) -> T:
    return kind(**_known(kind, item) | parsed)


def from_json(content: dict[str, Any]) -> Manifest:
    def part(item: dict[str, Any]) -> Part:
        return _build(
            Part,
            item,
            runs={column: item["runs"][column] for column in ("split", "label", "samples")},
            files={name: _build(StoredFile, file) for name, file in item["files"].items()},
            sources=tuple(_build(InputRecord, source) for source in item["sources"]),
        )

    def field(item: dict[str, Any]) -> Field:
        return Field.from_json(_known(Field, {"columns": None} | item))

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


def _need(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _counts(values: list[Any], least: int, below: int = 2**48) -> bool:
    return set(map(type, values)) <= {int} and all(least <= value < below for value in values)


def _check(manifest: Manifest) -> None:
    """Refuse whatever would lead a reader outside the folder, a file or an array."""
    files = list(manifest.files())
    for file in files:
        _need(is_inside(file.url), f"{file.url!r} is not a path inside the shard set")
        _need(_counts([file.filesize], 1) and _counts([file.crc32], 0), f"the size of {file.url}")
    _need(len({file.url for file in files}) == len(files), "it names a file twice")
    _check_fields(manifest.fields)
    words = [word for name in manifest.classes if isinstance(name, tuple) for word in name]
    _need(set(map(type, [*manifest.label, *words])) <= {str}, "its classes")
    _need(manifest.values is None or isinstance(manifest.values, str), "its values")
    sizes = [shard.nsamples for shard in manifest.shardlist]
    _need(manifest.parts and _counts(sizes, 1) and sum(sizes) < 10**KEY_DIGITS, "its shards")
    _need(sum(sizes) == sum(part.samples for part in manifest.parts), "its shards' samples")
    shard_ends, end, genes = set(np.cumsum(sizes).tolist()), 0, 0
    for part in manifest.parts:
        _check_part(part, manifest)
        _need(end + part.samples in shard_ends, f"part {part.id} ends inside a shard")
        _need(part.genes >= genes, f"part {part.id} has fewer genes than the one before")
        end, genes = end + part.samples, part.genes


def _check_fields(fields: tuple[Field, ...]) -> None:
    _need(fields and merge_fields([("it", fields)]) == fields, "its fields")
    for field in fields:
        _need({type(field.name), type(field.dtype), type(field.stem)} == {str}, "a field's names")
        _need(type(field.optional) is type(field.on_request) is bool, "a field's flags")
        _need(bool(field.extensions) == (field.kind == "bytes"), "a field's extensions")
        _need(_counts([n for n in field.shape if n is not None], 0), "a field's shape")
        _need((None in field.shape) == (field.kind == "ragged"), "a field's shape")
    names = MemberSlots(fields).names
    _need(len(set(names)) == len(names), "two fields share the name of a member")


def _check_part(part: Part, manifest: Manifest) -> None:
    runs, sparse = part.runs, any(field.kind == "sparse" for field in manifest.fields)
    _need(isinstance(part.id, str) and _counts([part.genes], 0, MAX_WIDTH + 1), "a part's genes")
    _need(_counts([part.samples, part.sample_bytes], 1), "a part's size")
    _need(len(runs["split"]) == len(runs["label"]) == len(runs["samples"]), "a part's runs")
    _need(_counts(runs["split"], 0, len(SPLITS)), "a run's split")
    _need(_counts(runs["label"], -1, len(manifest.classes)), "a run's class")
    for counts, least in (runs["samples"], 1), ([source.samples for source in part.sources], 0):
        _need(_counts(counts, least) and sum(counts) == part.samples, "a part's samples")
    wanted = {INDEX: entries.INDEX.itemsize, ORDER: 2 * entries.ORDER.itemsize}
    wanted |= {TOTALS: entries.TOTALS.itemsize} if sparse else {}
    for name, size in wanted.items():
        _need(part.files[name].filesize == size * part.samples, f"the size of {name}")
    _need({OBS, ANNOTATIONS, *[VAR, PANELS] * sparse} <= part.files.keys(), "a part's files")
    if sparse:
        panels = part.files[PANELS].filesize // max(-(-part.genes // 8), 1)
        _need(_counts([source.panel for source in part.sources], 0, panels), "its panels")
