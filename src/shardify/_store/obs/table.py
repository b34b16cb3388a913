"""`StoredObs`: the obs of all parts as one table, of which only the part asked for is read."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from shardify._core.errors import InputError, ShardifyError, suggest
from shardify._core.lazy import cached_property
from shardify._core.system_errors import raise_if_temporary
from shardify._core.units import counted
from shardify._store.catalog import Catalog
from shardify._store.manifest import OBS, StoredFile
from shardify._store.obs import checked_file
from shardify._store.obs.checked_file import CheckedFile, checksums_key, read_checksums
from shardify._tables.comparisons import Synonyms
from shardify._tables.conforming import Conformer, concatenate
from shardify._tables.expressions import Expression
from shardify._tables.frames import merge_frames
from shardify._tables.kinds import Held, kind_of
from shardify._tables.parquet import FrameReader, as_index, assemble, index_column, without_index

_ALL_ROWS = slice(None)
_NO_ROWS = np.empty(0, np.int64)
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
def parsing(catalog: Catalog, stored: StoredFile) -> Iterator[None]:
    """Report an error in the `with` body as damage to the file."""
    try:
        yield
    except ShardifyError:
        raise
    except _PARSE_ERRORS as error:
        raise_if_temporary(error, catalog.storage.url(stored.url))
        raise catalog.storage.damaged(stored.url, f"cannot be parsed ({error!s:.200})") from error


def check_length(catalog: Catalog, stored: StoredFile, found: int, rows: int) -> None:
    if found != rows:
        raise catalog.storage.damaged(stored.url, f"has {counted(found, 'row')}, not {rows:,}")


class StoredObs:
    """Reads some columns and rows of obs. Text stays Arrow-backed. It holds no open file.

    Whichever rows are read, a column has the dtype and the categories that it has as a whole.
    With `index`, a frame's index holds the samples' names, and otherwise it counts from 0.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._parts = range(len(catalog.manifest.parts))
        self._checksums: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.catalog)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        names = dict[str, None]()
        for part in self._parts:
            with self.open(part) as reader:
                names |= dict.fromkeys(reader.layouts)
        return tuple(names | dict.fromkeys(self.catalog.obs_changes(0).constants))

    def read(
        self,
        columns: Sequence[str] | None = None,
        rows: slice | np.ndarray | None = None,
        *,
        index: bool = False,
    ) -> pd.DataFrame:
        """Read all rows, or those given. They must exist, and may repeat and be in any order."""
        columns = self._checked(columns)
        if rows is None:
            frames = [self.read_part(part, columns, index=index) for part in self._parts]
            whole = frames[0] if len(frames) == 1 else merge_frames(frames)
            return assemble({name: without_index(whole[name]) for name in columns}, whole.index)
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        wanted, inverse = np.unique(rows, return_inverse=True)
        edges, conform = self.catalog.part_edges, self._conformer(columns, index)
        cuts, frames = wanted.searchsorted(edges), []
        for part in np.flatnonzero(np.diff(cuts)).tolist() or [0]:
            in_part = wanted[cuts[part] : cuts[part + 1]] - edges[part]
            frames.append(conform(self.read_part(part, columns, in_part, index)))
        values = {n: concatenate([without_index(frame[n]) for frame in frames]) for n in columns}
        names = as_index(concatenate(list(map(index_column, frames))), frames[0].index.name)
        found = assemble(values, names).take(inverse)
        return found if index else found.reset_index(drop=True)

    def blocks(
        self, columns: Sequence[str] | None = None, *, index: bool = False, rows: slice = _ALL_ROWS
    ) -> Iterator[tuple[slice, pd.DataFrame]]:
        """Yield consecutive rows a block at a time, as `(rows, frame)`. No block spans parts."""
        columns = self._checked(columns)
        start, stop, _ = rows.indices(len(self))
        edges, conform = self.catalog.part_edges.tolist(), self._conformer(columns, index)
        for part in self._parts:
            if edges[part] < stop and start < edges[part + 1]:
                in_part = slice(start - edges[part], stop - edges[part])
                for frame in self.part_blocks(part, columns, in_part, index):
                    yield slice(start, start + len(frame)), conform(frame)
                    start += len(frame)

    def summaries(self, columns: Sequence[str], parts: int) -> Iterator[pd.DataFrame]:
        """Yield frames that have every combination of these columns' values in the first `parts`.

        A part gives a row for each class if it has stored such a summary, and else all its rows.
        """
        columns = self._checked(columns)
        conform = self._conformer(columns, False)
        for part in range(parts):
            with self.open(part) as reader:
                summary = reader.summary([name for name in columns if name in reader.layouts])
            if summary is None:
                yield from map(conform, self.part_blocks(part, columns))
            else:
                yield conform(self._changed(part, summary, columns))

    def mask(self, text: str, encoders: Mapping[str, Synonyms] | None = None) -> np.ndarray:
        """Return whether each row satisfies an expression."""
        expression = Expression(text)
        columns = self._checked(expression.columns)
        if any(map(pd.api.types.is_object_dtype, self.read(columns, _NO_ROWS).dtypes)):
            # How such a column compares depends on the types of all its values.
            return expression.evaluate(self.read(columns), encoders)
        mask, start = np.empty(len(self), bool), 0
        for found in expression.evaluate_blocks((f for _, f in self.blocks(columns)), encoders):
            mask[start : start + len(found)] = found
            start += len(found)
        return mask

    def kinds(self, columns: Sequence[str]) -> Iterator[Held]:
        """Yield each shard set's kind of value in those of `columns` that it has, with its URL.

        A set's first part with a value decides, so that many parts take no longer than one.
        """
        owners = self.catalog.sets_at(self.catalog.part_edges[:-1])
        for number, member in enumerate(self.catalog.sets()):
            left = list(columns)
            for part in np.flatnonzero(owners == number).tolist():
                if not left:
                    break
                for name, first in self.read_part(part, left, np.zeros(1, np.int64)).items():
                    kind = None if first.dtype == object else kind_of([first])  # Objects may vary.
                    if kind := kind or kind_of(f[name] for f in self.part_blocks(part, [name])):
                        left.remove(name)
                        yield Held(name, kind, [member.storage.url()])

    # The next methods read one part as it is stored, with those of `columns` that it has.

    def read_part(
        self, part: int, columns: Sequence[str], rows: np.ndarray | None = None, index: bool = False
    ) -> pd.DataFrame:
        """Read all the part's rows, or those with these ascending numbers within it."""
        with self.open(part) as reader:
            frame = reader.read([c for c in columns if c in reader.layouts], rows, index=index)
        return self._changed(part, frame, columns)

    def part_blocks(
        self,
        part: int,
        columns: Sequence[str],
        rows: slice = _ALL_ROWS,
        index: bool = False,
        size: int = 0,
    ) -> Iterator[pd.DataFrame]:
        with self.open(part) as reader:
            present = [name for name in columns if name in reader.layouts]
            start, stop = max(rows.start or 0, 0), len(reader) if rows.stop is None else rows.stop
            for frame in reader.blocks(present, start, stop, index=index, size=size):
                yield self._changed(part, frame, columns)

    @contextlib.contextmanager
    def open(self, part: int) -> Iterator[FrameReader]:
        """Open a part's table. Any error in the `with` body is reported as damage to it."""
        catalog = self.catalog
        files, samples = catalog.manifest.parts[part].files, catalog.manifest.parts[part].samples
        stored = files[OBS]
        with contextlib.ExitStack() as stack:
            stream: IO[bytes]
            if stored.filesize <= checked_file.SMALL_FILE_BYTES:
                stream = io.BytesIO(catalog.read(stored))
            else:
                if part not in self._checksums:
                    listed = files.get(checksums_key(stored))
                    self._checksums[part] = read_checksums(catalog, stored, listed)
                storage = stack.enter_context(catalog.storage.fresh())
                stream = cast(IO[bytes], CheckedFile(storage, stored, self._checksums[part]))
            with parsing(catalog, stored), FrameReader(stream) as reader:
                check_length(catalog, stored, len(reader), samples)
                yield reader

    def _changed(self, part: int, frame: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
        labels, constants, source_names = self.catalog.obs_changes(part)
        if labels is not None and "_label" in frame:
            frame["_label"] = labels[frame["_label"].to_numpy()]
        if "_source" in frame:
            for names in filter(None, source_names):
                frame["_source"] = frame["_source"].cat.rename_categories(names)
        for name in columns:
            if name in constants:
                frame[name] = np.full(len(frame), constants[name], np.int32)
        return frame

    def _conformer(
        self, columns: Sequence[str], index: bool
    ) -> Callable[[pd.DataFrame], pd.DataFrame]:
        """Return the function that gives a frame of one part the whole table's dtypes."""

        def blocks_of(part: int, name: str | None) -> Iterator[pd.Series]:
            if name is None:
                return map(index_column, self.part_blocks(part, [], index=True))
            return (frame[name] for frame in self.part_blocks(part, [name]))

        if len(self._parts) == 1:
            return lambda frame: frame
        empties = [self.read_part(part, columns, _NO_ROWS, index) for part in self._parts]
        return Conformer(empties, blocks_of, columns, index)

    def _checked(self, columns: Sequence[str] | None) -> list[str]:
        for name in columns or ():
            if name not in self.columns:
                raise InputError(
                    f"{self.catalog.storage.url()} has no obs column {name!r}. "
                    f"{suggest(name, self.columns)}"
                )
        return list(self.columns if columns is None else dict.fromkeys(columns))
