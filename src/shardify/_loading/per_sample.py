"""The steps that run on each sample before it is collated.

They are `decode`, `field_transforms` and `sample_transform`, in that order. They may change a
field's type and shape, or add fields, so the fields to collate are worked out for each batch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from webdataset import autodecode

from shardify._collate.base import Samples, ShardSetInfo
from shardify._core.errors import InputError, ShardifyError, listing, require, suggest, warn
from shardify._core.public import public
from shardify._core.system_errors import raise_if_temporary
from shardify._loading.options import BatchOptions
from shardify._loading.transforms import Transform
from shardify._schema.classes import ClassName
from shardify._schema.columns import Arrays, Blobs, fill_matrix
from shardify._schema.fields import Field, is_modality, is_pairs

_Columns = dict[str, list[Any]]
"""For each name, a value for each sample of a batch. None stands for a missing one."""

_SAFE_EXTENSIONS = ("cls", "id", "index", "json", "npy", "npz", "text", "txt")
"""Those that webdataset decodes without unpickling."""


@public
def unit_scale(array: np.ndarray) -> np.ndarray:
    """Turn uint8 into float32 from 0 to 1. For use in `field_transforms`."""
    if array.dtype != np.uint8:
        raise InputError(
            f"unit_scale takes uint8, not {array.dtype}. Give a transform of your own."
        )
    return np.divide(array, np.float32(255), dtype=np.float32)


class PerSampleSteps:
    """Checks the three steps against the loaded fields, and applies them to each batch."""

    def __init__(self, options: BatchOptions, info: ShardSetInfo) -> None:
        self._info, self._sample_transform = info, None
        if options.sample_transform is not None:
            self._sample_transform = Transform(options.sample_transform, "sample_transform")
        self._fields = [field for field in info.fields if field.kind != "sparse"]
        if not self._fields:
            raise InputError(
                "decode, field_transforms and sample_transform apply to array and bytes fields, "
                "and none is being loaded. For cells, use a collator's options or transform=."
            )
        self._decoder = _make_decoder(options.decode, self._fields) if options.decode else None
        # For each field, a function for each class. "*" stands for all other classes.
        self._field_transforms: dict[str, dict[ClassName, Any]] = {
            name: dict(given) if isinstance(given, Mapping) else {"*": given}
            for name, given in (options.field_transforms or {}).items()
        }
        names = [field.name for field in self._fields]
        for name, by_class in self._field_transforms.items():
            if name not in names:
                raise InputError(
                    f"field_transforms names no loaded array or bytes field: {name!r}. "
                    + suggest(name, names)
                )
            classes = {"*", *info.classes}
            for key, function in by_class.items():
                if key not in classes:
                    raise InputError(f"There is no class {key!r}. {suggest(key, info.classes)}")
                if not callable(function):
                    raise InputError(f"The transform of {name!r} is not a function: {function!r}.")
                by_class[key] = Transform(function, f"field {name}")

    def apply(
        self, samples: Samples, rows: np.ndarray
    ) -> tuple["TransformedSamples", dict[str, Any]]:
        """Return the samples for the collator, and the batch's entries that bypass the collator."""
        columns = {field.name: self._column(field, samples, rows) for field in self._fields}
        if self._sample_transform is not None:
            columns |= {"label": samples.labels.tolist(), "index": rows.tolist()}
            columns = _transform_samples(self._sample_transform, columns, samples.seeds())
        return _regroup(columns, samples, self._info.fields)

    def _column(self, field: Field, samples: Samples, rows: np.ndarray) -> list[Any]:
        """Return each sample's value of a field, after `decode` and `field_transforms`."""
        if field.kind != "bytes":
            values: list[Any] = (arrays := samples.arrays(field.name)).listed()
            if is_pairs(field):
                dense = np.empty((len(values), len(field.columns or ())), field.dtype)
                fill_matrix(dense, arrays)
                values = [None if v is None else row for v, row in zip(values, dense, strict=True)]
        elif self._decoder:
            values = _decode(self._decoder, field, samples.blobs(field.name), rows)
        else:
            values = samples.blobs(field.name).listed()
        if by_class := self._field_transforms.get(field.name):
            classes, seeds = self._info.classes, samples.seeds()
            for i, label in enumerate(samples.labels.tolist()):
                function = by_class.get(classes[label] if label >= 0 else "*", by_class.get("*"))
                if function is not None and values[i] is not None:
                    values[i] = _call(function, values[i], rows[i], seeds[i])
        return values


def _make_decoder(decode: Any, fields: Iterable[Field]) -> autodecode.Decoder:
    """Return webdataset's decoder for `decode=`. Warn if it applies to none of these fields."""
    specs = decode if isinstance(decode, list | tuple) else [decode]
    handlers = [_handler(spec) for spec in specs if spec is not True]
    if not (encoded := [field for field in fields if field.kind == "bytes"]):
        raise InputError("decode applies to bytes fields, and none is being loaded. Drop it.")
    stored = sorted({extension for field in encoded for extension in field.extensions})
    suffixes = {extension.lower().removesuffix(".gz").rpartition(".")[2] for extension in stored}
    formats = [spec for spec in specs if isinstance(spec, str)]
    if len(formats) > 1:
        warn(f"decode names several image formats, and only {formats[0]!r} is used.")
    mismatch = (
        f"and the loaded bytes fields hold {listing(stored)}. To decode those, pass an image "
        "format such as 'rgb8', or a function of an extension and bytes."
    )
    if formats and suffixes.isdisjoint(autodecode.IMAGE_EXTENSIONS):
        warn(f"decode={formats[0]!r} is for images, {mismatch}")
    elif not handlers and suffixes.isdisjoint(_SAFE_EXTENSIONS):
        warn(f"decode=True is for {listing(_SAFE_EXTENSIONS)}, {mismatch}")
    return autodecode.Decoder(handlers, post=[_decode_if_safe])


def _handler(spec: Any) -> Any:
    if callable(spec):
        return spec
    if not isinstance(spec, str) or spec not in autodecode.imagespecs:
        raise InputError(
            "decode takes True, image formats, or functions of an extension and bytes, not "
            f"{spec!r}. {suggest(spec, autodecode.imagespecs)}"
        )
    require("PIL", "images", "Decoding images")
    return autodecode.imagehandler(spec)


def _decode_if_safe(key: str, data: bytes) -> Any:
    """Replaces webdataset's default handler, which unpickles whatever is named `pkl` or `pth`."""
    is_safe = key.rpartition(".")[2] in _SAFE_EXTENSIONS
    return autodecode.basichandlers(key, data) if is_safe else None


def _decode(decoder: autodecode.Decoder, field: Field, blobs: Blobs, rows: np.ndarray) -> list[Any]:
    decoded = []
    for data, which, row in zip(blobs.listed(), blobs.extensions, rows, strict=True):
        extension = field.extensions[which].lower()
        try:
            decoded.append(None if data is None else decoder.decode1(extension, data))
        except Exception as error:
            raise_if_temporary(error)
            raise ShardifyError(
                f"Field {field.name!r} of row {row} cannot be decoded ({error}). "
                f"obs.index[{row}] names the sample: leave it out with where=, or mend it and "
                "convert again."
            ) from error
    return decoded


def _call(function: Transform, argument: Any, row: int, seed: np.ndarray) -> Any:
    try:
        return function(argument, seed)
    except Exception as error:
        error.add_note(f"The sample being transformed was row {row} of obs.")
        raise


def _transform_samples(function: Transform, columns: _Columns, seeds: np.ndarray) -> _Columns:
    """Call `sample_transform` on each sample's dict. Return the new columns, without `index`."""
    given = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    samples = [_call(function, sample, sample["index"], seeds[i]) for i, sample in enumerate(given)]
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("sample_transform must return the sample's dict.")
    for sample, row in zip(samples, columns["index"], strict=True):
        if "index" in sample and sample["index"] is not row:
            index = _as_array(sample["index"])
            if index is None or index.size != 1 or index.item() != row:
                warn("sample_transform changed 'index', which is ignored. Use another key.")
                break
    names = dict.fromkeys(name for sample in samples for name in sample if name != "index")
    return {name: [sample.get(name) for sample in samples] for name in names}


def _as_array(value: Any) -> np.ndarray | None:
    """Return the value as a contiguous array, or None if it is not numbers that NumPy can hold."""
    if isinstance(value, torch.Tensor):
        value = None if value.dtype == torch.bfloat16 else value.numpy(force=True)
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return None
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _field_of(name: str, arrays: list[np.ndarray | None], stored: Field | None) -> Field | None:
    """Return a field that describes all these arrays, or None if their types or shapes differ."""
    present = [array for array in arrays if array is not None]
    if not present:
        # A stored array field stays a field, since a collator's options may name it.
        return replace(stored, optional=True) if stored and stored.kind != "bytes" else None
    first = present[0]
    ragged = (
        stored is not None and stored.kind == "ragged" and first.ndim > 0 and not is_pairs(stored)
    )
    if len({(array.dtype, array.ndim if ragged else array.shape) for array in present}) > 1:
        return None
    field = Field(name, "array", first.dtype.name, first.shape, optional=len(present) < len(arrays))
    if stored and is_modality(stored) and first.ndim == 1:
        # A batch needs only the number of columns, which a transform may have changed.
        names = stored.columns
        if len(names or ()) != len(first):
            names = tuple(map(str, range(len(first))))
        return replace(field, optional=field.optional or stored.optional, columns=names)
    return replace(field, kind="ragged", shape=(None,) * first.ndim) if ragged else field


@dataclass(frozen=True)
class TransformedSamples:
    """A batch's `Samples`, with the transformed arrays in place of the stored ones."""

    original: Samples
    fields: tuple[Field, ...]
    transformed: dict[str, Arrays]

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def arrays(self, field: str) -> Arrays:
        return self.transformed[field]


def _regroup(
    columns: _Columns, samples: Samples, loaded: Sequence[Field]
) -> tuple[TransformedSamples, dict[str, Any]]:
    """Give the collator each column of matching arrays. The other columns stay lists."""
    stored = {field.name: field for field in loaded}
    fields = [field for field in loaded if field.kind == "sparse"]
    transformed: dict[str, Arrays] = {}
    uncollated: dict[str, Any] = {}
    for name, values in columns.items():
        arrays = [_as_array(value) for value in values]
        is_numeric = all((a is None) == (v is None) for a, v in zip(arrays, values, strict=True))
        field = _field_of(name, arrays, stored.get(name)) if is_numeric else None
        if field is None:
            uncollated[name] = values
        elif name == "label":
            uncollated[name] = values if field.optional else np.array(arrays)
        else:
            fields.append(field)
            transformed[name] = Arrays.of(arrays, np.dtype(field.dtype), len(field.shape))
    return TransformedSamples(samples, tuple(fields), transformed), uncollated
