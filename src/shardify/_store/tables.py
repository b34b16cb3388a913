"""Reading a shard set's `obs`, `var` and annotations. Each file is checked before it is parsed.

This module imports pandas, which most loaders start without, so import it only where it is needed.
"""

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
from shardify._core.units import counted
from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.manifest import ANNOTATIONS, OBS, VAR, Part, StoredFile
from shardify._tables.frames import frame_columns, merge_frames, read_frame, with_default_text

_MAX_BYTES_IN_MEMORY = 32 << 20
_PARSE_ERRORS = (
    pa.ArrowException,
    AttributeError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def _open_checked(catalog: Catalog, stored: StoredFile) -> Iterator[IO[bytes]]:
    """Verify a file's checksum and open it. Parse errors in the `with` body report it damaged."""
    storage = catalog.storage

    def download() -> None:
        stream.seek(0)
        stream.writelines(block.data for block in catalog.blocks(stored))
        stream.seek(0)

    with contextlib.ExitStack() as stack:
        stream: IO[bytes]
        if stored.filesize <= _MAX_BYTES_IN_MEMORY:
            stream = io.BytesIO(catalog.read(stored))
        elif path := storage.local_path(stored.url):
            catalog.check(stored)
            stream = stack.enter_context(path.open("rb"))
        else:
            stream = stack.enter_context(tempfile.TemporaryFile())
            storage.retry_on_damage(download)
        try:
            yield stream
        except ShardifyError:
            raise
        except _PARSE_ERRORS as error:
            raise_if_temporary(error, storage.url(stored.url))
            raise storage.damaged(stored.url, f"cannot be parsed ({error!s:.200})") from error


def _check_length(catalog: Catalog, stored: StoredFile, frame: pd.DataFrame, rows: int) -> None:
    if len(frame) != rows:
        raise catalog.storage.damaged(stored.url, f"has {counted(len(frame), 'row')}, not {rows:,}")


def _read_table(
    catalog: Catalog, stored: StoredFile, rows: int, columns: Sequence[str] | None = None
) -> pd.DataFrame:
    with _open_checked(catalog, stored) as stream:
        frame = read_frame(stream, columns)
    _check_length(catalog, stored, frame, rows)
    return frame


def read_obs(catalog: Catalog, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Read obs. With `columns`, read only those and omit the index. Text stays Arrow-backed."""
    frames, known = [], dict[str, None]()
    for part in catalog.manifest.parts:
        with _open_checked(catalog, part.files[OBS]) as stream:
            in_part = dict.fromkeys(frame_columns(stream))
            wanted = None if columns is None else [name for name in columns if name in in_part]
            frames.append(read_frame(stream, wanted, index=columns is None))
        _check_length(catalog, part.files[OBS], frames[-1], part.samples)
        known |= in_part
    for name in columns or ():
        if name not in known:
            raise InputError(
                f"{catalog.storage.url()} has no obs column {name!r}. {suggest(name, known)}"
            )
    return frames[0] if len(frames) == 1 else merge_frames(frames)


def read_named_obs(catalog: Catalog, part: Part, columns: Sequence[str]) -> pd.DataFrame:
    """Read some columns of one part's obs, with the samples' names as the index."""
    return _read_table(catalog, part.files[OBS], part.samples, list(columns))


def read_schema(catalog: Catalog) -> Schema:
    """Read the schema. The last part's `var` and annotations describe the whole shard set."""
    manifest = catalog.manifest
    files = manifest.parts[-1].files
    var, statistics = (
        stored and with_default_text(_read_table(catalog, stored, catalog.width))
        for stored in (files.get(VAR), manifest.statistics)
    )
    with _open_checked(catalog, files[ANNOTATIONS]) as stream:
        return Schema.from_annotations(
            json.load(stream),
            fields=manifest.fields,
            label=manifest.label,
            classes=manifest.classes,
            values=manifest.values,
            var=var,
            statistics=statistics,
        )
