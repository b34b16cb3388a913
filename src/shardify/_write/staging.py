"""Writing a part's files other than tars, to wait where they are published from."""

import hashlib
import json
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._native.crc import crc32
from shardify._resolve.outcome import Outcome
from shardify._store import entries
from shardify._store import manifest as names
from shardify._store.manifest import StoredFile
from shardify._tables.frames import write_frame
from shardify._write.files import replacing
from shardify._write.job import Job


def stage_entries(job: Job, part: str, name: str, blocks: Iterable[np.ndarray]) -> StoredFile:
    """Stage one of a part's files of entries, from consecutive blocks of them."""
    path, count, size, crc = f"meta/{part}/{name}", 0, 0, 0
    with replacing(job.staged / path, durable=True) as stream:
        for block in blocks:
            raw = entries.seal(block, path, count)
            stream.write(raw.data)
            count, size, crc = count + len(block), size + len(raw), crc32(raw, crc)
    return StoredFile(path, size, crc)


class Tables:
    """A part's tables, written before the part has its name, which depends on them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, StoredFile] = {}
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def add(self, name: str, content: pd.DataFrame | bytes) -> None:
        with replacing(self._folder / name, durable=True) as stream:
            if isinstance(content, bytes):
                stream.write(content)
            else:
                write_frame(content, stream)
        size = crc = 0
        with (self._folder / name).open("rb") as written:
            while block := written.read(1 << 21):
                size, crc = size + len(block), crc32(block, crc)
                self._hash.update(block)
        self._files[name] = StoredFile(name, size, crc)

    def stage(self, job: Job, part: str) -> dict[str, StoredFile]:
        (job.staged / "meta" / part).mkdir(parents=True, exist_ok=True)
        for name in self._files:
            (self._folder / name).replace(job.staged / "meta" / part / name)
        return {
            name: replace(file, url=f"meta/{part}/{name}") for name, file in self._files.items()
        }


def write_tables(job: Job, outcome: Outcome) -> Tables:
    tables, schema = Tables(job.work / f"tables-{uuid.uuid4().hex}"), outcome.schema
    tables.add(names.OBS, outcome.obs)
    tables.add(names.ANNOTATIONS, json.dumps(schema.annotations()).encode())
    if schema.var is not None:
        tables.add(names.VAR, schema.var)
        tables.add(names.PANELS, np.packbits(outcome.panels, axis=1).tobytes())
    return tables
