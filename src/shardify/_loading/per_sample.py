"""Python that runs on each sample before collation: decoders and the user's transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import webdataset as wds

from shardify._collate.base import Context
from shardify._loading.samples import Drawn
from shardify._schema.columns import Arrays
from shardify._schema.errors import InputError, ShardifyError, suggest
from shardify._schema.fields import Field


def unit_scale(array: np.ndarray) -> np.ndarray:
    """uint8 to float32 from 0 to 1, for `field_transforms`."""
    if array.dtype != np.uint8:
        raise InputError(
            f"unit_scale takes uint8, not {array.dtype}. Give a transform of your own."
        )
    return np.divide(array, np.float32(255), dtype=np.float32)


@dataclass(frozen=True, eq=False)
class PerSample:
    """Applied in this order. `wds_loader` documents them."""

    decode: Any = None
    field_transforms: Mapping[str, Any] | None = None
    sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def __bool__(self) -> bool:
        return bool(self.decode or self.field_transforms or self.sample_transform)

    def check(self, context: Context) -> None:
        names = [field.name for field in context.fields if field.kind != "sparse"]
        if self and not names:
            raise InputError(
                "decode, field_transforms and sample_transform apply to array and bytes fields, "
                "and none is being loaded. For cells, use a collator's options or transform=."
            )
        for name, transform in (self.field_transforms or {}).items():
            if name not in names:
                raise InputError(
                    f"field_transforms names no loaded field: {name!r}. {suggest(name, names)}"
                )
            by_class = transform if isinstance(transform, Mapping) else {"*": transform}
            for key, function in by_class.items():
                if key != "*" and key not in context.classes:
                    raise InputError(f"There is no class {key!r}. {suggest(key, context.classes)}")
                if not callable(function):
                    raise InputError(f"The transform of {name!r} is not a function: {function!r}.")
        try:
            self._decoder()
        except (AssertionError, KeyError, ValueError) as error:
            raise InputError(
                f"decode={self.decode!r} is no decoder of webdataset's: {error}"
            ) from error

    def _decoder(self) -> Any:
        if not self.decode:
            return None
        listed = self.decode if isinstance(self.decode, list | tuple) else [self.decode]
        specs = [spec for spec in listed if spec is not True]
        handlers = [wds.imagehandler(spec) if isinstance(spec, str) else spec for spec in specs]
        # Without webdataset's own last resorts, which unpickle whatever is called `pkl` or `pth`.
        return wds.Decoder(handlers, post=[_harmless])

    def apply(self, drawn: Drawn, context: Context) -> tuple["Transformed", dict[str, Any]]:
        """Samples for the collator, and the batch's entries that are not for it to handle."""
        fields = [field for field in context.fields if field.kind != "sparse"]
        picks, labels = drawn.request.picks[drawn.part], drawn.labels.tolist()
        samples: list[dict[str, Any]] = [{} for _ in labels]
        decoder = self._decoder()
        for field in fields:
            values = drawn.scanned.listed(field, picks)
            if decoder and field.kind == "bytes":
                values = _decoded(decoder, values, field, drawn)
            transform = (self.field_transforms or {}).get(field.name)
            for sample, value, label in zip(samples, values, labels, strict=True):
                function = transform
                if isinstance(transform, Mapping):
                    name = context.classes[label] if label >= 0 else "*"
                    function = transform.get(name, transform.get("*"))
                sample[field.name] = function(value) if function and value is not None else value
        if self.sample_transform:
            for sample, label, row in zip(samples, labels, drawn.rows.tolist(), strict=True):
                sample.update(label=label, index=row)
            samples = [self.sample_transform(sample) for sample in samples]
            if not all(isinstance(sample, Mapping) for sample in samples):
                raise InputError("sample_transform must return the sample's dict.")
        return _regroup(samples, drawn, context)


def _harmless(key: str, data: bytes) -> Any:
    known = key.rpartition(".")[2].lower() in ("cls", "id", "index", "json", "npy", "text", "txt")
    return wds.autodecode.basichandlers(key, data) if known else None


def _decoded(decoder: Any, values: Sequence[Any], field: Field, drawn: Drawn) -> list[Any]:
    decoded = []
    for value, extension, row in zip(
        values, drawn.blobs(field.name).extensions, drawn.rows, strict=True
    ):
        try:
            decoded.append(
                None if value is None else decoder.decode1(field.extensions[extension], value)
            )
        except Exception as error:
            raise ShardifyError(
                f"Field {field.name!r} of row {row} cannot be decoded ({error}). obs.index[{row}] "
                "names the sample: leave it out with where=, or mend it and convert again."
            ) from error
    return decoded


class Transformed:
    """A batch's samples with other arrays in place of the stored ones."""

    def __init__(self, drawn: Drawn, fields: tuple[Field, ...], arrays: dict[str, Arrays]) -> None:
        self.fields, self._drawn, self._arrays = fields, drawn, arrays

    def __len__(self) -> int:
        return len(self._drawn)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drawn, name)

    def arrays(self, field: str) -> Arrays:
        return self._arrays[field]


def _as_array(value: Any) -> np.ndarray | None:
    if hasattr(value, "detach") and value.dtype.is_floating_point and value.dtype.itemsize < 4:
        return None
    numeric = isinstance(value, np.ndarray | np.number | int | float) or hasattr(value, "detach")
    array = np.asarray(value, order="C") if numeric else None
    return array if array is not None and array.dtype.kind in "biufc" else None


def _regroup(
    samples: Sequence[Mapping[str, Any]], drawn: Drawn, context: Context
) -> tuple[Transformed, dict[str, Any]]:
    stored = {field.name: field for field in context.fields}
    fields = [field for field in context.fields if field.kind == "sparse"]
    columns, others = {}, {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if name == "index":
            continue
        values = [sample.get(name) for sample in samples]
        arrays = [_as_array(value) for value in values]
        present = [array for array in arrays if array is not None]
        ragged = name in stored and stored[name].kind == "ragged"
        alike = {(array.dtype, array.ndim if ragged else array.shape) for array in present}
        if len(alike) != 1 or len(present) != sum(value is not None for value in values):
            others[name] = values
        elif name == "label" and len(present) == len(values):
            others[name] = np.stack(present)
        else:
            first = present[0]
            field = Field(
                name, "array", first.dtype.name, first.shape, optional=len(present) < len(values)
            )
            ragged = ragged and first.ndim > 0
            fields.append(
                replace(field, kind="ragged", shape=(None,) * first.ndim) if ragged else field
            )
            columns[name] = Arrays.of(arrays, first.dtype, first.ndim)
    return Transformed(drawn, tuple(fields), columns), others
