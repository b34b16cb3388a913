"""The `webdataset` format: existing tars, whose members are kept as bytes fields.

A tar is read three times: to check it when it is opened, for `obs`, and for its bytes.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._schema.fields import RESERVED, Field
from shardify._sources import folders
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.options import ReadOptions
from shardify._sources.records.common import (
    MAX_FIELDS,
    ObsBuilder,
    PathSource,
    Scalar,
    blocks,
    constant,
    field_name,
    numbers_if_exact,
)
from shardify._sources.records.tar_samples import Sample, read_samples

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_OBS_MEMBERS = ("cls", "json")  # The members that give obs columns.


@dataclass(frozen=True)
class TarSource(PathSource):
    """One tar.

    Attributes:
        members: How many samples have each extension.
        strays: How many files belong to no sample, and the first one's name.
        label: The obs column that gives the class, if any.
        split: The split that its name or folder names, if any.
        json_split: Whether its JSON has a key `split`. If so, `split` goes in `tar_split` instead.
    """

    rows: int
    size: int
    members: Mapping[str, int]
    strays: tuple[int, str]
    label: str | None
    split: str | None
    json_split: bool

    def fields(self) -> list[Field]:
        return [
            Field(field_name(extension), "bytes", extensions=(extension,), optional=n < self.rows)
            for extension, n in self.members.items()
        ]

    def obs(self) -> pd.DataFrame:
        builder = ObsBuilder(self.title)
        for sample in read_samples(self.path, _OBS_MEMBERS):
            builder.add(sample.key, _obs_row(sample, self.title))
        frame = builder.frame()
        if "cls" in self.members:
            frame["cls"] = numbers_if_exact(frame["cls"])
        if column := self.default_split():
            frame[column] = constant(self.split, len(frame))
        return frame

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        chosen = islice(read_samples(self.path), start, stop)
        renamed = ({field_name(k): data for k, data in s.data.items()} for s in chosen)
        return blocks(renamed, workspace)

    def default_label(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    def default_split(self) -> str | None:
        return self.split and ("tar_split" if self.json_split else "split")

    def nbytes(self) -> int:
        return self.size

    def seekable(self) -> bool:
        return False


SOURCES = (TarSource,)

# The hashes of each tar's keys, by path. `_open` leaves them here so that `review` need not read
# the tars again. They are too large to be a field of the source, which is saved in the job.
_key_hashes: dict[str, np.ndarray] = {}


def recognises(path: Path) -> bool:
    return folders.is_mostly(path, _SUFFIXES)


def open_sources(path: Path, options: ReadOptions, bad: folders.OnBadFile) -> list[Source]:
    return folders.open_each(folders.find(path, _SUFFIXES), lambda file: _open(file, path), bad)


def review(sources: Sequence[Source]) -> None:
    """Report once, for all tars, what was left out or renamed, and what looks like a mistake."""
    own = [source for source in sources if isinstance(source, TarSource)]
    if strays := [source for source in own if source.strays[0]]:
        count = sum(source.strays[0] for source in strays)
        note(
            f"{counted(count, 'file')} in the tars {by_number(count, 'is', 'are')} left out as "
            f"hidden or not named KEY.EXTENSION: see {strays[0].strays[1]!r} in {strays[0].name}."
        )
    if dotted := [(source, names) for source in own if (names := _suspect_extensions(source))]:
        source, names = dotted[0]
        warn(
            f"{listing((source.name for source, _ in dotted), 3)} may have keys that hold dots, "
            f"which would merge samples or hide their labels: {source.name} has the extensions "
            f"{listing(names, 3)}.{_dots_hint('KEY', names)}"
        )
    if unused := [source.name for source in own if source.json_split]:
        note(
            f"The JSON key 'split' in {listing(unused, 3)} gives the splits only with "
            "--split-column split."
        )
    for name in sorted({name for source in own for name in source.members if name in RESERVED}):
        note(f"The .{name} members are the field {field_name(name)!r}: a batch has its own {name}.")
    _warn_of_shared_keys(own)


def _warn_of_shared_keys(sources: Sequence[TarSource]) -> None:
    hashes = [(s, _key_hashes.pop(s.path)) for s in sources if s.path in _key_hashes]
    if len(hashes) < 2:
        return
    ordered = np.sort(np.concatenate([keys for _, keys in hashes]))
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        holders = [(source, keys) for source, keys in hashes if repeated[0] in keys]
        key = holders[0][0].obs().index[np.argmax(holders[0][1] == repeated[0])]
        warn(
            f"{counted(len(repeated), 'sample')} {by_number(len(repeated), 'has', 'have')} a key "
            f"that another tar also uses, such as {key!r} "
            f"in {listing((source.name for source, _ in holders), 3)}. "
            "All are kept: if they are copies, leave those tars out."
        )


def _suspect_extensions(source: TarSource) -> list[str]:
    """Return the extensions, such as `v2.cls` or `0001.jpg`, that may hold the end of a key.

    An extension with a dot is suspect if it hides a label, or if it is one of several that end
    alike and occur once each. A real one, such as `seg.png`, recurs from sample to sample.
    """
    members = source.members
    if members.get("cls", 0) == source.rows:
        return []
    last = {name: name.rpartition(".")[2] for name in members if "." in name}
    once = Counter(end for name, end in last.items() if members[name] == 1)
    labels = ("cls",) if members.get("json", 0) == source.rows else _OBS_MEMBERS
    return [n for n, end in last.items() if end in labels or (members[n] == 1 and once[end] > 1)]


def _dots_hint(key: str, extensions: Sequence[str]) -> str:
    """Return a sentence on how a name with several dots is cut, or nothing without such names."""
    if not extensions:
        return ""
    return (
        f" A key ends at a name's first dot, so {f'{key}.{extensions[0]}'!r} belongs to the sample "
        f"{key!r}. If that dot is part of the key, rename the members with _ in its place."
    )


def _open(file: Path, given: Path) -> Source:
    """Read through a tar to check and count its samples. `given` is the input that holds it."""
    keys: dict[str, None] = {}
    members: Counter[str] = Counter()
    columns: set[str] = set()
    strays: list[str] = []
    size = 0
    for sample in read_samples(str(file), _OBS_MEMBERS, strays):
        if sample.key in keys:
            raise InputError(
                f"{file} repeats the key {sample.key!r}. A sample's members must be adjacent "
                "(tar --sort=name), and each sample needs its own key."
                + _dots_hint(sample.key, [name for name in sample.sizes if "." in name])
            )
        keys[sample.key] = None
        members.update(sample.sizes.keys())
        columns |= _obs_row(sample, str(file)).keys() & {"cls", "label", "split"}
        size += sum(sample.sizes.values())
        if len(members) > MAX_FIELDS:
            raise InputError(
                f"{file} has over {MAX_FIELDS} extensions, such as "
                f"{listing(sample.sizes)}. Give its samples the same few members."
                + _dots_hint(sample.key, [name for name in members if "." in name])
            )
    source = TarSource(
        path=str(file.absolute()),
        title=folders.source_name(file, given),
        rows=len(keys),
        size=size,
        members=dict(members),
        strays=(len(strays), next(iter(strays), "")),
        label=next((name for name in ("cls", "label") if name in columns), None),
        split=folders.split_in_name(file),
        json_split="split" in columns,
    )
    _key_hashes[source.path] = pd.util.hash_array(np.array(list(keys), dtype=object))
    return source


def _obs_row(sample: Sample, tar: str) -> dict[str, Scalar]:
    """Return a sample's obs values: its `cls` member, and the scalars at the top of its JSON."""
    row = {}
    try:
        if "json" in sample.data and isinstance(found := json.loads(sample.data["json"]), dict):
            row = {key: value for key, value in found.items() if isinstance(value, Scalar)}
        if "cls" in sample.data:
            if "cls" in row:
                row["json_cls"] = row["cls"]
            row["cls"] = sample.data["cls"].decode("utf-8-sig").strip()
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{tar}: the json or cls member of {sample.key!r} cannot be read ({error}). "
            "Write it again, or pass --skip-bad."
        ) from None
    return row
