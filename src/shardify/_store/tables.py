"""A shard set's tables and annotations, checked before they are parsed."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import pandas as pd
import pyarrow as pa

from shardify._core.errors import InputError, ShardifyError, suggest
from shardify._core.system_errors import raise_if_temporary
from shardify._schema.schema import Schema
from shardify._store import manifest as names
from shardify._store.catalog import Catalog
from shardify._store.manifest import Part, StoredFile
from shardify._store.storage import LocalStorage
from shardify._tables.frames import frame_columns, merge_frames, read_frame, with_default_text

_SMALL = 32 << 20
_UNPARSABLE = (
    pa.ArrowException,
    AttributeError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def _checked(catalog: Catalog, stored: StoredFile) -> Iterator[IO[bytes]]:
    """The file, open, once all of it has passed its checksum. A large one is never in memory."""
    storage = catalog.storage
    with contextlib.ExitStack() as stack:
        stream: IO[bytes]
        if stored.filesize <= _SMALL:
            stream = io.BytesIO(catalog.read(stored))
        elif isinstance(storage, LocalStorage):
            for _ in catalog.blocks(stored):
                pass
            stream = stack.enter_context((storage.root / stored.url).open("rb"))
        else:
            stream = stack.enter_context(tempfile.TemporaryFile())
            storage.insist(lambda: _download(catalog, stored, stream))
        try:
            yield stream
        except ShardifyError:
            raise
        except _UNPARSABLE as error:
            raise_if_temporary(error, storage.url(stored.url))
            raise storage.damaged(stored.url, f"cannot be parsed ({error!s:.200})") from error


def _download(catalog: Catalog, stored: StoredFile, stream: IO[bytes]) -> None:
    stream.seek(0)
    stream.writelines(block.data for block in catalog.blocks(stored))
    stream.seek(0)


def _read(catalog: Catalog, stored: StoredFile, rows: int) -> pd.DataFrame:
    with _checked(catalog, stored) as stream:
        return _of_length(catalog, stored, read_frame(stream), rows)


def _of_length(
    catalog: Catalog, stored: StoredFile, frame: pd.DataFrame, rows: int
) -> pd.DataFrame:
    if len(frame) != rows:
        raise catalog.storage.damaged(stored.url, f"has {len(frame):,} rows, not {rows:,}")
    return frame


def read_obs(catalog: Catalog, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """All of obs, or only some columns without the rows' names. Text is left Arrow-backed."""
    frames, known = [], dict[str, None]()
    for part in catalog.manifest.parts:
        stored = part.files[names.OBS]
        with _checked(catalog, stored) as stream:
            own = dict.fromkeys(frame_columns(stream))
            wanted = None if columns is None else [name for name in columns if name in own]
            frame = read_frame(stream, wanted, index=columns is None)
        frames.append(_of_length(catalog, stored, frame, part.samples))
        known |= own
    for name in columns or ():
        if name not in known:
            raise InputError(
                f"{catalog.storage.url()} has no obs column {name!r}. {suggest(name, known)}"
            )
    return frames[0] if len(frames) == 1 else merge_frames(frames)


def read_named_obs(catalog: Catalog, part: Part, columns: Sequence[str]) -> pd.DataFrame:
    """The names of one part's rows, with some of its columns."""
    stored = part.files[names.OBS]
    with _checked(catalog, stored) as stream:
        frame = read_frame(stream, list(columns), index=True)
    return _of_length(catalog, stored, frame, part.samples)


def read_schema(catalog: Catalog) -> Schema:
    manifest = catalog.manifest
    files = manifest.parts[-1].files
    var, statistics = (
        stored and with_default_text(_read(catalog, stored, catalog.width))
        for stored in (files.get(names.VAR), manifest.statistics)
    )
    with _checked(catalog, files[names.ANNOTATIONS]) as stream:
        return Schema.from_annotations(
            json.load(stream),
            fields=manifest.fields,
            label=manifest.label,
            classes=manifest.classes,
            values=manifest.values,
            var=var,
            statistics=statistics,
        )
