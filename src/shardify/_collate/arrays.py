"""The array, ragged and bytes fields of a batch. Every collator gets them from `bind_arrays`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardify._collate.base import Samples, ShardSetInfo, check_keys
from shardify._core.errors import InputError
from shardify._native.kernels import kernel
from shardify._schema.columns import Arrays, Blobs, fill_matrix
from shardify._schema.fields import Field, is_modality, is_pairs

_FILLER_BYTES = 4096
"""A multiple of every type's size, so that copies of the filler can be laid end to end."""

_NO_MASK = np.empty((0, 0), np.bool_)


@dataclass(frozen=True)
class FieldPadding:
    """How to pad the first axis of one ragged field. `Pad` documents the options."""

    length: int | None = None
    multiple: int = 1
    value: float = 0
    truncate: bool = False


class _Copy(NamedTuple):
    """One field's work for `_copy_rows`, in bytes.

    Row `i` of `out` gets `lengths[i] * step` bytes of `buffer` from `starts[i]`, and then `filler`.
    Row `i` of `mask`, if it has rows, is True for the first `lengths[i]` places.
    """

    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    step: int
    filler: np.ndarray
    out: np.ndarray
    mask: np.ndarray


def rows_are_independent(info: ShardSetInfo) -> bool:
    """Return whether the fields that are not sparse have one shape in every batch.

    Otherwise the padding, or the choice between a tensor and a list, depends on the whole batch.
    """
    return all(f.kind == "sparse" or (f.kind == "array" and not f.optional) for f in info.fields)


def bind_arrays(
    info: ShardSetInfo, paddings: Mapping[str, FieldPadding] | None = None
) -> Callable[[Samples], dict[str, Any]]:
    """Return a function that gives a batch's entries for the array, ragged and bytes fields."""
    blobs = [field.name for field in info.fields if field.kind == "bytes"]
    modalities = [f for f in info.fields if is_pairs(f) or (is_modality(f) and f.optional)]
    stackers = [
        _Stacker(field, (paddings or {}).get(field.name, FieldPadding()), info)
        for field in info.fields
        if field.kind in ("array", "ragged") and field not in modalities
    ]
    check_keys([f"has_{field.name}" for field in modalities if field.optional], info)

    def collate(samples: Samples) -> dict[str, Any]:
        batch: dict[str, Any] = {name: _list_of_bytes(samples.blobs(name)) for name in blobs}
        for field in modalities:
            arrays = samples.arrays(field.name)
            batch[field.name] = samples.empty((len(samples), len(field.columns or ())), field.dtype)
            fill_matrix(batch[field.name], arrays)
            if field.optional:
                batch[f"has_{field.name}"] = arrays.starts >= 0
        copies = tuple(copy for stacker in stackers if (copy := stacker.prepare(samples, batch)))
        if copies:
            # One call for all fields, because this thread must wait for the GIL after each call.
            _copy_rows(copies)
        return batch

    return collate


class _Stacker:
    """Stacks the arrays of one field, and pads them if the field is ragged."""

    def __init__(self, field: Field, padding: FieldPadding, info: ShardSetInfo) -> None:
        self.field, self.padding = field, padding
        self.filler = _filler(field, padding.value)
        self.only_first_axis_varies = None not in field.shape[1:]
        if field.kind == "ragged":
            check_keys([f"{field.name}_length", f"{field.name}_mask"], info)

    def prepare(self, samples: Samples, batch: dict[str, Any]) -> _Copy | None:
        """Put the field's entries into `batch`, and return the copy that will fill them.

        If a sample lacks the field, or the shapes differ beyond the first axis, the entry is a
        finished list and there is no copy.
        """
        name, ragged = self.field.name, self.field.kind == "ragged"
        arrays = samples.arrays(name)
        buffer, starts, shapes, dtype = arrays
        count = len(starts)
        stackable = self.only_first_axis_varies or (shapes[:, 1:] == shapes[0, 1:]).all()
        if not stackable or (self.field.optional and starts.min() < 0):
            batch[name] = _list_of_arrays(arrays)
            if ragged:
                batch[f"{name}_length"] = shapes[:, 0].copy()
            return None
        shape = shapes[0].tolist()
        if ragged:
            step = math.prod(shape[1:]) * dtype.itemsize
            lengths, shape[0] = self._fit(shapes[:, 0].copy())
            mask = samples.empty((count, shape[0]), np.bool_)
            batch[f"{name}_length"], batch[f"{name}_mask"] = lengths, mask
        else:
            step = math.prod(shape) * dtype.itemsize
            lengths, mask = np.ones(count, np.int64), _NO_MASK
        out = batch[name] = samples.empty((count, *shape), dtype)
        rows = out.reshape(count, out.size // count).view(np.uint8)
        # Numba can loop over the copies only if their types agree, even in being writeable.
        buffer = buffer.view()
        buffer.flags.writeable = False
        return _Copy(buffer, starts.copy(), lengths, step, self.filler, rows, mask)

    def _fit(self, lengths: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the length to keep of each sample, and the length to pad them all to."""
        padding, longest = self.padding, int(lengths.max())
        if padding.length is None:
            return lengths, -(-longest // padding.multiple) * padding.multiple
        if longest <= padding.length:
            return lengths, padding.length
        if not padding.truncate:
            raise InputError(
                f"A sample's {self.field.name!r} is {longest:,} long, and Pad's length is "
                f"{padding.length:,}. Raise the length, or pass truncate=True to cut off the end."
            )
        return np.minimum(lengths, padding.length), padding.length


def _filler(field: Field, value: float) -> np.ndarray:
    """Return the padding value in the field's type, repeated to fill `_FILLER_BYTES` bytes."""
    dtype = np.dtype(field.dtype)
    with np.errstate(all="ignore"):
        item = np.array(value).astype(dtype)
    # An integer type must hold the value exactly. A float type may round it, but not to infinity.
    fits = item.item() == value if dtype.kind in "biu" else np.isinf(item) == math.isinf(value)
    if not fits:
        raise InputError(
            f"Field {field.name!r} is {dtype}, which cannot hold the padding value {value!r}. "
            "Give each field its own: Pad(value={name: value})."
        )
    return np.full(_FILLER_BYTES // dtype.itemsize, item).view(np.uint8)


def _list_of_arrays(arrays: Arrays) -> list[np.ndarray | None]:
    return [
        None if start < 0 else np.ndarray(shape, arrays.dtype, arrays.buffer, start).copy()
        for start, shape in zip(arrays.starts.tolist(), arrays.shapes.tolist(), strict=True)
    ]


def _list_of_bytes(blobs: Blobs) -> list[bytes | None]:
    view = blobs.buffer.data
    return [
        None if start < 0 else view[start : start + size].tobytes()
        for start, size in zip(blobs.starts.tolist(), blobs.sizes.tolist(), strict=True)
    ]


@kernel
def _copy_rows(copies: tuple[_Copy, ...]) -> None:
    for copy in copies:
        buffer, starts, lengths, step, filler, out, mask = copy
        for i in range(len(out)):
            row = out[i]
            source = buffer[starts[i] : starts[i] + lengths[i] * step][: len(row)]
            for j in range(len(source)):
                row[j] = source[j]
            for start in range(len(source), len(row), _FILLER_BYTES):
                rest = row[start : start + _FILLER_BYTES]
                for j in range(len(rest)):
                    rest[j] = filler[j]
        for i in range(len(mask)):
            flags = mask[i]
            real, padded = flags[: lengths[i]], flags[lengths[i] :]
            for j in range(len(real)):
                real[j] = True
            for j in range(len(padded)):
                padded[j] = False
