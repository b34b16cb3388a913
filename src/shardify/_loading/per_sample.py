"""Python that runs on each sample before collation: decoders and the user's transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, suggest, warn
from shardify._core.public import public
from shardify._loading.decoders import Decoding
from shardify._loading.samples import Drawn
from shardify._schema.classes import ClassName
from shardify._schema.columns import Arrays
from shardify._schema.fields import Field

Columns = dict[str, list[Any]]
"""For each name, a value for each sample of a batch. None stands for a missing one."""


@public
def unit_scale(array: np.ndarray) -> np.ndarray:
    """uint8 to float32 from 0 to 1, for `field_transforms`."""
    if array.dtype != np.uint8:
        raise InputError(
            f"unit_scale takes uint8, not {array.dtype}. Give a transform of your own."
        )
    return np.divide(array, np.float32(255), dtype=np.float32)


class PerSample:
    """Three steps, applied in this order. `wds_loader` documents them."""

    def __init__(
        self,
        decode: Any = None,
        field_transforms: Mapping[str, Any] | None = None,
        sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        if not isinstance(field_transforms, Mapping | None):
            raise InputError(
                f"field_transforms maps fields' names to functions, not {field_transforms!r}."
            )
        if sample_transform is not None and not callable(sample_transform):
            raise InputError(f"sample_transform is a function, not {sample_transform!r}.")
        self._decoding = Decoding(decode) if decode else None
        self._by_field: dict[str, dict[ClassName, Any]] = {
            name: dict(given) if isinstance(given, Mapping) else {"*": given}
            for name, given in (field_transforms or {}).items()
        }
        self._whole = sample_transform

    def __bool__(self) -> bool:
        return bool(self._decoding or self._by_field) or self._whole is not None

    def check(self, context: ShardSetInfo) -> None:
        names = [field.name for field in context.fields if field.kind != "sparse"]
        if self and not names:
            raise InputError(
                "decode, field_transforms and sample_transform apply to array and bytes fields, "
                "and none is being loaded. For cells, use a collator's options or transform=."
            )
        if self._decoding and not any(field.kind == "bytes" for field in context.fields):
            raise InputError("decode applies to bytes fields, and none is being loaded. Drop it.")
        if self._decoding:
            self._decoding.review(context.fields)
        known = {"*", *context.classes} if self._by_field else set()
        for name, by_class in self._by_field.items():
            if name not in names:
                raise InputError(
                    f"field_transforms names no loaded array or bytes field: {name!r}. "
                    + suggest(name, names)
                )
            for key, function in by_class.items():
                if key not in known:
                    raise InputError(f"There is no class {key!r}. {suggest(key, context.classes)}")
                if not callable(function):
                    raise InputError(f"The transform of {name!r} is not a function: {function!r}.")

    def apply(self, drawn: Drawn, context: ShardSetInfo) -> tuple["Transformed", dict[str, Any]]:
        """Samples for the collator, and the batch's entries that are not for it to handle."""
        columns = {
            field.name: self._column(field, drawn, context.classes)
            for field in context.fields
            if field.kind != "sparse"
        }
        if self._whole is not None:
            columns = _through(self._whole, columns, drawn)
        return _regroup(columns, drawn, context.fields)

    def _column(self, field: Field, drawn: Drawn, classes: Sequence[ClassName]) -> list[Any]:
        if field.kind != "bytes":
            values: list[Any] = drawn.arrays(field.name).listed()
        elif self._decoding:
            values = self._decoding(field, drawn)
        else:
            values = drawn.blobs(field.name).listed()
        if by_class := self._by_field.get(field.name):
            for i, label in enumerate(drawn.labels.tolist()):
                function = by_class.get(classes[label] if label >= 0 else "*", by_class.get("*"))
                if function is not None and values[i] is not None:
                    values[i] = _call(function, values[i], drawn.rows[i])
        return values


@dataclass(frozen=True)
class Transformed:
    """A batch's samples with other arrays in place of the stored ones."""

    drawn: Drawn
    fields: tuple[Field, ...]
    replaced: dict[str, Arrays]

    def __len__(self) -> int:
        return len(self.drawn)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.drawn, name)

    def arrays(self, field: str) -> Arrays:
        return self.replaced[field]


def _call(function: Callable[[Any], Any], argument: Any, row: int) -> Any:
    try:
        return function(argument)
    except Exception as error:
        error.add_note(f"The sample being transformed was row {row} of obs.")
        raise


def _through(function: Callable[[Any], Any], columns: Columns, drawn: Drawn) -> Columns:
    """The columns after `function` has had each sample's dict. It cannot change `index`."""
    columns = columns | {"label": drawn.labels.tolist(), "index": drawn.rows.tolist()}
    given = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    samples = [_call(function, sample, sample["index"]) for sample in given]
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("sample_transform must return the sample's dict.")
    for sample, row in zip(samples, columns["index"], strict=True):
        if "index" in sample and (sample["index"] is not row and not _equals(sample["index"], row)):
            warn("sample_transform changed 'index', which is ignored. Use another key.")
            break
    names = dict.fromkeys(name for sample in samples for name in sample if name != "index")
    return {name: [sample.get(name) for sample in samples] for name in names}


def _equals(value: Any, row: int) -> bool:
    array = _as_array(value)
    return array is not None and array.size == 1 and array.item() == row


def _as_array(value: Any) -> np.ndarray | None:
    """None unless the value is numbers that NumPy can hold."""
    if isinstance(value, torch.Tensor):
        value = None if value.dtype == torch.bfloat16 else value.numpy(force=True)
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return None
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _field_of(name: str, arrays: list[np.ndarray | None], stored: Field | None) -> Field | None:
    """The field that holds all these arrays, if one does."""
    present = [array for array in arrays if array is not None]
    if not present:
        # A collator's options may name the field, so it must stay one.
        return replace(stored, optional=True) if stored and stored.kind != "bytes" else None
    first = present[0]
    ragged = stored is not None and stored.kind == "ragged" and first.ndim > 0
    if len({(array.dtype, array.ndim if ragged else array.shape) for array in present}) > 1:
        return None
    field = Field(name, "array", first.dtype.name, first.shape, optional=len(present) < len(arrays))
    return replace(field, kind="ragged", shape=(None,) * first.ndim) if ragged else field


def _regroup(
    columns: Columns, drawn: Drawn, loaded: Sequence[Field]
) -> tuple[Transformed, dict[str, Any]]:
    """Arrays that are alike go to the collator, and all else stays a list."""
    stored = {field.name: field for field in loaded}
    fields = [field for field in loaded if field.kind == "sparse"]
    replaced: dict[str, Arrays] = {}
    others: dict[str, Any] = {}
    for name, values in columns.items():
        arrays = [_as_array(value) for value in values]
        numeric = all((a is None) == (v is None) for a, v in zip(arrays, values, strict=True))
        field = _field_of(name, arrays, stored.get(name)) if numeric else None
        if field is None:
            others[name] = values
        elif name == "label":
            others[name] = values if field.optional else np.array(arrays)
        else:
            fields.append(field)
            replaced[name] = Arrays.of(arrays, np.dtype(field.dtype), len(field.shape))
    return Transformed(drawn, tuple(fields), replaced), others
