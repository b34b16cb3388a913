"""A source made from any Python iterable of dicts.

The iterable may be a generator, so it is read once, into a temporary file that the tasks then read.
"""

import json
import math
import os
import struct
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from shardify._core.cleanup import finalize_here
from shardify._core.errors import InputError, listing, note
from shardify._core.units import by_number
from shardify._schema.fields import Field, merge_fields
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.records.common import (
    MAX_FIELDS,
    ObsBuilder,
    Record,
    Scalar,
    blocks,
    field_name,
)

_HEADER_SIZE = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class _IterableSource(Source):
    """The samples in the temporary file. Sample `i` starts at byte `offsets[i]`.

    A sample is stored as the size of its header, the header, and its fields' bytes in order of
    name. The header is JSON, with `[dtype, shape]` or `[extension, size]` for each field.
    """

    title: str
    path: Path
    offsets: np.ndarray
    merged_fields: tuple[Field, ...]
    frame: pd.DataFrame

    @property
    def name(self) -> str:
        return self.title

    def fields(self) -> tuple[Field, ...]:
        return self.merged_fields

    def obs(self) -> pd.DataFrame:
        return self.frame.copy()

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        if not self.path.exists():
            raise InputError(
                f"{self.title} was copied to {self.path}, which is not there. On a cluster, "
                "set tmp= to a folder that every worker sees."
            )
        with self.path.open("rb") as file:
            file.seek(self.offsets[start])
            yield from blocks((self._read_sample(file) for _ in range(start, stop)), workspace)

    def _read_sample(self, file: IO[bytes]) -> Record:
        (size,) = _HEADER_SIZE.unpack(file.read(_HEADER_SIZE.size))
        described = json.loads(file.read(size))
        record: dict[str, Any] = {}
        for field in sorted(self.merged_fields, key=lambda field: field.name):
            if field.name not in described:
                continue
            kind, shape = described[field.name]
            if field.kind == "bytes":
                data = file.read(shape)
                record[field.name] = (kind, data) if len(field.extensions) > 1 else data
            else:
                values = np.frombuffer(file.read(math.prod(shape) * np.dtype(kind).itemsize), kind)
                record[field.name] = values.reshape(shape).astype(field.dtype, copy=False)
        return record

    def default_label(self) -> tuple[str, ...]:
        return tuple(name for name in ("label", "cls", "class") if name in self.frame)[:1]

    def default_split(self) -> str | None:
        return "split" if "split" in self.frame else None

    def nbytes(self) -> int:
        return int(self.offsets[-1])


def from_iterable(items: Iterable[Any], name: str, folder: str | None = None) -> Source:
    """Copy the samples into a temporary file in `folder`, which lasts as long as the source.

    Arrays and bytes become fields, scalars and text become obs columns, and `__key__` is the name.
    """
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(prefix="shardify-", suffix=".spool", dir=folder)
    path = Path(temporary)
    try:
        with os.fdopen(handle, "wb") as file:
            source = _IterableSource(name, path, *_write_samples(items, name, file))
    except BaseException:
        path.unlink()
        raise
    finalize_here(source, partial(path.unlink, missing_ok=True))
    return source


def _write_samples(
    items: Iterable[Any], name: str, file: IO[bytes]
) -> tuple[np.ndarray, tuple[Field, ...], pd.DataFrame]:
    """Write every sample, and return their offsets, their fields and obs."""
    obs, fields, offsets = ObsBuilder(name), _FieldMerger(name), array("q", [0])
    for row, item in enumerate(items):
        where = f"sample {row:,} of {name}"
        if not isinstance(item, Mapping) or not all(isinstance(key, str) for key in item):
            raise InputError(
                f"Each sample must be a dict with text keys, and {where} is {item!r:.60}."
            )
        values = {
            key: _normalized(value, key, where)
            for key, value in item.items()
            if value is not None and not (key.startswith("__") and key.endswith("__"))
        }
        scalars = {key: value for key, value in values.items() if isinstance(value, Scalar)}
        obs.add(str(row if (own := item.get("__key__")) is None else own), scalars)
        rest = {key: value for key, value in values.items() if key not in scalars}
        fields.add(rest, where)
        _write_sample(file, {field_name(key): value for key, value in rest.items()})
        offsets.append(file.tell())
    if not fields.counts:
        cause = "no array and no bytes in any sample" if obs.names else "no samples"
        raise InputError(f"{name} has {cause}. A generator can be read only once.")
    if both := sorted(fields.counts.keys() & obs.columns.keys()):
        raise InputError(
            f"{name}: {listing(both)} {by_number(len(both), 'is', 'are')} a scalar or text in some "
            "samples, and an array or bytes in others. Give a key the same kind in every sample."
        )
    return np.array(offsets), fields.finish(len(obs.names)), obs.frame()


def _normalized(value: Any, key: str, where: str) -> Scalar | np.ndarray | tuple[str, bytes]:
    """Turn a sample's value into a scalar, an array of numbers or `(extension, bytes)`."""
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return key.lower(), bytes(value)
    if isinstance(value, tuple) and [type(part) for part in value] == [str, bytes]:
        return value[0].lower().lstrip("."), value[1]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if np.ma.is_masked(value):
        raise InputError(
            f"{key!r} in {where} is a masked array, and its mask would be lost. Give its "
            "filled() values, and the mask under a key of its own."
        )
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{key!r} in {where} cannot be made an array: {error}") from None
    if values.ndim == 0 and values.dtype.kind in "biufU":
        return values.item()
    if values.dtype.kind not in "biufc":
        raise InputError(
            f"{key!r} in {where} is a {type(value).__name__} that does not hold numbers. "
            "Give an array of numbers, bytes, a number or text."
        )
    return values


def _write_sample(file: IO[bytes], values: Mapping[str, Any]) -> None:
    described, payloads = {}, []
    for name in sorted(values):
        value = values[name]
        if isinstance(value, tuple):
            described[name], payload = (value[0], len(value[1])), value[1]
        else:
            described[name] = (value.dtype.str, value.shape)
            payload = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        payloads.append(payload)
    header = json.dumps(described).encode()
    file.writelines([_HEADER_SIZE.pack(len(header)), header, *payloads])


class _FieldMerger:
    """Widens each key's `Field` as samples arrive, so that it describes all of them.

    Attributes:
        counts: How many samples have each key.
        typed: The keys that have had an array with values, and so have a known dtype.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.counts: Counter[str] = Counter()
        self.merged: dict[str, Field] = {}
        self.typed: set[str] = set()

    def add(self, values: Mapping[str, Any], where: str) -> None:
        for key, value in values.items():
            old = self.merged.get(key)
            if isinstance(value, tuple):
                new = Field(field_name(key), "bytes", extensions=(value[0],))
            else:
                new = Field(field_name(key), "array", value.dtype.name, value.shape)
                # NumPy makes float64 of an empty list, so an empty array must not set the dtype.
                if old and old.dtype and not value.size:
                    new = replace(new, dtype=old.dtype)
                elif old and old.dtype and key not in self.typed:
                    old = replace(old, dtype=new.dtype)
                if value.size:
                    self.typed.add(key)
            if old is None or old != new:
                before = [("the samples before", [old])] if old else []
                self.merged[key] = replace(merge_fields([*before, (where, [new])])[0], stem="")
        self.counts.update(values.keys())
        if len(self.merged) > MAX_FIELDS:
            raise InputError(f"There are over {MAX_FIELDS} fields by {where}, which is the limit.")

    def finish(self, rows: int) -> tuple[Field, ...]:
        for key, field in self.merged.items():
            if field.name != key and field.name in self.merged:
                raise InputError(f"{self.source} has both {key!r} and {field.name!r}. Rename one.")
            if field.name != key:
                note(f"{self.source}: {key!r} becomes {field.name!r}, as a batch has its own.")
        return tuple(replace(f, optional=self.counts[k] < rows) for k, f in self.merged.items())
