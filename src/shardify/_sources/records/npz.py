"""The `npz` format: files such as `train/pos/0.npz`, whose arrays have a row for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.errors import InputError, listing, note, suggest, warn
from shardify._core.options import pairs
from shardify._core.units import by_number, counted
from shardify._schema.columns import Arrays
from shardify._schema.fields import RESERVED, Field
from shardify._sources import folders
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.options import ReadOptions
from shardify._sources.records.common import PathSource, block_bytes, constant, field_name
from shardify._sources.records.npy import ArrayReader, open_npz

_LENGTH_NAMES = ("length", "lengths", "len", "lens")


@dataclass(frozen=True)
class NpzSource(PathSource):
    """One npz file.

    Attributes:
        arrays: The dtype and a row's shape of each array of numbers.
        columns: The arrays that become obs columns: those with one value per row, or per file.
        lengths: For each ragged array, the name of the array that gives its rows' lengths.
        guessed: The ragged arrays whose lengths were found by name, not given with --lengths.
            Only constant padding may be cut from them.
        folder: The class that the file's folder names, if any.
        split: The split that the file's folder names, if any.
        label: The obs column that gives the class, if any.
    """

    rows: int
    arrays: Mapping[str, tuple[str, Sequence[int]]]
    columns: Sequence[str]
    lengths: Mapping[str, str]
    guessed: Sequence[str]
    folder: str | None
    split: str | None
    label: str | None

    def fields(self) -> list[Field]:
        return [
            Field(field_name(name), "ragged", dtype, (None, *shape[1:]))
            if name in self.lengths
            else Field(field_name(name), "array", dtype, tuple(shape))
            for name, (dtype, shape) in self.arrays.items()
            if self._is_field(name)
        ]

    def _is_field(self, name: str) -> bool:
        """An array of one length per row is no field, since a batch has the lengths anyway."""
        return bool(self.arrays[name][1]) or name not in self.lengths.values()

    def obs(self) -> pd.DataFrame:
        from_folders = {"folder": self.folder, "split": self.split}
        columns: dict[str, Any] = {k: constant(v, self.rows) for k, v in from_folders.items() if v}
        with open_npz(self.path) as arrays:
            for name in self.columns:
                values = np.broadcast_to(arrays[name].whole(), self.rows)
                if values.dtype.kind == "S":
                    values = np.strings.decode(values, errors="backslashreplace")
                elif values.dtype == np.float16:
                    values = values.astype(np.float32)
                columns[f"{name}_" if from_folders.get(name) else name] = values
        rows = pa.array(np.arange(self.rows)).cast(pa.string())
        names = pc.binary_join_element_wise(self.title, rows, ":").to_pandas()
        return pd.DataFrame(columns, index=pd.Index(names))

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        with open_npz(self.path) as arrays:
            if any(arrays[k].shape != (self.rows, *v[1]) for k, v in self.arrays.items()):
                raise InputError(f"{self.path} changed while it was being read. Run again.")
            held = sum(arrays[name].nbytes for name in self.arrays if arrays[name].fortran_order)
            if held > workspace.memory:
                raise InputError(
                    f"{self.path} has {held:,} bytes of arrays in Fortran order, which must be "
                    "read whole. Raise --memory, or save them through np.ascontiguousarray."
                )
            step = max(1, block_bytes(workspace) * self.rows // max(1, self.nbytes()))
            # A zip member cannot seek, so the rows before `start` are read and dropped.
            for first in [*range(0, start, step), *range(start, stop, step)]:
                count = min(step, (start if first < start else stop) - first)
                taken = {name: arrays[name].take(count) for name in self.arrays}
                if first >= start:
                    yield {
                        field_name(k): self._column(k, taken) for k in taken if self._is_field(k)
                    }
            for array in arrays.values():
                array.finish()

    def _column(self, name: str, taken: Mapping[str, np.ndarray]) -> np.ndarray | Arrays:
        """Return one array's rows from `taken`, each cut to its length if the array is ragged."""
        values = taken[name]
        if name not in self.lengths:
            return values
        lengths = _row_lengths(taken[self.lengths[name]])
        if name in self.guessed:
            cut = values[np.arange(values.shape[1]) >= lengths[:, None]].ravel()
            if not ((cut == cut[:1]).all() or np.isnan(cut).all()):
                raise InputError(
                    f"{self.path}: {name!r} has values past the lengths in {self.lengths[name]!r}. "
                    f"Pass --lengths {name}={self.lengths[name]} to cut them off, or "
                    f"--lengths {name}=none to keep whole rows."
                )
        shapes = np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
        shapes[:, 0] = lengths
        starts = np.arange(len(values), dtype=np.int64) * values[0].nbytes
        return Arrays(values.reshape(-1).view(np.uint8), starts, shapes, values.dtype)

    def default_label(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    def default_split(self) -> str | None:
        return self.split and "split"

    def nbytes(self) -> int:
        row = sum(np.dtype(d).itemsize * np.prod(shape) for d, shape in self.arrays.values())
        return self.rows * int(row)

    def seekable(self) -> bool:
        return False


SOURCES = (NpzSource,)


def recognises(path: Path) -> bool:
    return folders.is_mostly(path, (".npz",))


def open_sources(path: Path, options: ReadOptions, bad: folders.OnBadFile) -> list[Source]:
    files = folders.find(path, (".npz",))
    root = path if path.is_dir() else path.parent
    places = dict(zip(files, folders.folder_labels(root, files), strict=True))
    flat = all(file.parent == root for file in files)

    def open_one(file: Path) -> Source:
        return _open(file, folders.source_name(file, path), places[file], flat, options)

    return folders.open_each(files, open_one, bad)


def review(sources: Sequence[Source]) -> None:
    """Report once, for all npz files, the choices that were made in opening them."""
    own = [source for source in sources if isinstance(source, NpzSource)]
    for name, lengths in sorted({(k, s.lengths[k]) for s in own for k in s.guessed}):
        note(
            f"Each row of {name!r} is cut to its length in {lengths!r}. "
            f"To keep the padding, pass --lengths {name}=none"
        )
    for name in sorted({name for source in own for name in source.arrays if name in RESERVED}):
        note(f"The array {name!r} is the field {field_name(name)!r}: a batch has its own {name}.")
    for name in ("folder", "split"):
        if any(name in source.columns and getattr(source, name) for source in own):
            note(f"The array {name!r} is the obs column '{name}_', since folders give {name!r}.")
    if any("split" in source.columns and not source.split for source in own):
        note("The array 'split' gives the splits only with --split-column split.")
    held = [{*source.arrays, *source.columns} for source in own]
    for name in sorted(set[str]().union(*held)):
        if lacking := [s.name for s, names in zip(own, held, strict=True) if name not in names]:
            files, have = counted(len(lacking), "npz file"), by_number(len(lacking), "has", "have")
            warn(f"{files} {have} no array {name!r}: {listing(lacking, 3)}.")


def _open(
    file: Path, title: str, place: folders.FolderLabels, flat: bool, options: ReadOptions
) -> Source:
    """Check a file's arrays and describe them. `flat` means that the input has no subfolders."""
    with open_npz(file) as arrays:
        rows = _count_rows(file, arrays)
        columns = [k for k, a in arrays.items() if len(a.shape) < 2 and a.dtype.kind in "biufUSM"]
        fields = {
            name: (array.dtype.name, array.shape[1:])
            for name, array in arrays.items()
            if array.shape and array.dtype.kind in "biufc"
        }
        for name in arrays:
            if name not in fields and name not in columns:
                raise InputError(
                    f"{file}: {name!r} holds {arrays[name].dtype} of shape {arrays[name].shape}. "
                    "Save it as numbers, or as one string for each row."
                )
        if not fields:
            raise InputError(f"{file} has no array of numbers.")
        given = pairs(options.lengths)
        guessed = {k: v for k, v in _guess_lengths(arrays).items() if k not in given}
        lengths = guessed | {k: v for k, v in given.items() if v != "none" or v in arrays}
        _check_lengths(file, arrays, lengths)
        if options.skip_bad:
            for array in arrays.values():
                array.finish()
    label_is_array = "label" in columns and (flat or not place.label)
    return NpzSource(
        path=str(file.absolute()),
        title=title,
        rows=rows,
        arrays=fields,
        columns=columns,
        lengths=lengths,
        guessed=list(guessed),
        folder=place.label,
        split=place.split,
        label="label" if label_is_array else place.label and "folder",
    )


def _count_rows(file: Path, arrays: Mapping[str, ArrayReader]) -> int:
    counts = {name: array.shape[0] for name, array in arrays.items() if array.shape}
    if len(set(counts.values())) > 1:
        found = listing(f"{name}: {count}" for name, count in counts.items())
        raise InputError(
            f"{file}: its arrays differ in their number of rows ({found}). "
            "Each must have a row for each sample."
        )
    return next(iter(counts.values()), 0)


def _guess_lengths(arrays: Mapping[str, ArrayReader]) -> dict[str, str]:
    """Pair `x` with an array such as `x_length`, or with `length` if only `x` has a width."""
    wide = [name for name, array in arrays.items() if len(array.shape) > 1]
    whole = {k for k, array in arrays.items() if len(array.shape) == 1 and array.dtype.kind in "iu"}
    return {
        name: candidate
        for name in wide
        for prefix in ([""] if len(wide) == 1 else []) + [f"{name}_"]
        for candidate in (prefix + word for word in _LENGTH_NAMES)
        # A ragged field gets NAME_mask in a batch, which would clash with the file's own.
        if candidate in whole and f"{name}_mask" not in arrays
    }


def _row_lengths(lengths: np.ndarray) -> np.ndarray:
    """Return one length for each row. Several in a row are lengths of segments, and are summed."""
    return lengths.sum(axis=tuple(range(1, lengths.ndim)), dtype=np.int64)


def _check_lengths(
    file: Path, arrays: Mapping[str, ArrayReader], lengths: Mapping[str, str]
) -> None:
    read: dict[str, np.ndarray] = {}
    for name, source in lengths.items():
        for wanted in (name, source):
            if wanted not in arrays:
                raise InputError(f"{file} has no array {wanted!r}. {suggest(wanted, arrays)}")
        array, counts = arrays[name], arrays[source]
        if len(array.shape) < 2 or not counts.shape or counts.dtype.kind not in "iu":
            raise InputError(
                f"{file}: --lengths {name}={source} needs rows in {name!r} and whole numbers in "
                f"{source!r}, which are {array.shape} and {counts.dtype} {counts.shape}."
            )
        if source not in read:
            read[source] = _row_lengths(counts.whole())
        wrong = np.flatnonzero((read[source] < 0) | (read[source] > array.shape[1]))
        if len(wrong):
            raise InputError(
                f"{file}: {source!r} gives row {wrong[0]} the length {read[source][wrong[0]]}, but "
                f"{name!r} is {array.shape[1]} wide. If these are not its lengths, pass "
                f"--lengths {name}=none"
            )
