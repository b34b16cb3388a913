"""`Field`, one named part of a sample, and how the fields of several inputs are merged."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._core.public import public
from shardify._core.units import by_number

MATRIX = "x"
"""The name of the sparse field that holds a cell's row of the main matrix."""

RESERVED = ("label", "index", "obs")
"""Keys of every batch, which no field may take."""

_EXTENSION = re.compile(r"[^/\\\x00-\x1f]{1,64}")


@public
@dataclass(frozen=True)
class Field:
    """One named part of a sample.

    Attributes:
        name: The field's key in a batch.
        kind: A `sparse` row over the genes, a fixed-shape `array`, a `ragged` array, or `bytes`.
        dtype: NumPy's name for the values' type in the input. Empty for bytes.
        shape: The shape of one sample's array, with None on each axis where samples differ.
        extensions: The file extensions that a bytes field may have, such as `("jpg", "png")`.
        optional: Whether some samples lack the field.
        on_request: Whether the loader returns the field only when `fields=` names it.
        stem: The field's name inside the tars, which conversion chooses. A bytes field has none,
            unless its extension clashes with another field's.
        columns: The names of an array's columns, such as proteins or guides, or None. Inputs that
            have them in another order are matched by name. A ragged field that has them is stored
            as `(column number, value)` pairs, and delivered as a matrix.
    """

    name: str
    kind: Literal["sparse", "array", "ragged", "bytes"]
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    extensions: tuple[str, ...] = ()
    optional: bool = False
    on_request: bool = False
    stem: str = ""
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.columns is not None:
            object.__setattr__(self, "columns", tuple(map(str, self.columns)))

    def to_json(self) -> dict[str, Any]:
        """Return the field as JSON data, with the key `columns` only if there are names."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, item: dict[str, Any]) -> "Field":
        tuples: dict[str, Any] = {key: tuple(item[key]) for key in ("shape", "extensions")}
        return cls(**item | tuples)


def is_pairs(field: Field) -> bool:
    """Whether a sample is a `(column number, value)` row for each value that is not zero."""
    return field.columns is not None and field.kind == "ragged"


def is_modality(field: Field) -> bool:
    """Whether a batch always has a matrix of its columns, with `has_NAME` if it is optional."""
    return is_pairs(field) or (field.columns is not None and not field.on_request)


def column_orders(own: Iterable[Field], stored: Iterable[Field]) -> dict[str, list[int]]:
    """Return, by field name, the indices that put `own` columns into the `stored` order.

    Fields that have no named columns, or have them in that order already, are left out.
    """
    wanted, orders = {field.name: field.columns for field in stored}, {}
    for field in own:
        if field.columns and (columns := wanted.get(field.name)) and columns != field.columns:
            places = {column: place for place, column in enumerate(field.columns)}
            orders[field.name] = [places[column] for column in columns]
    return orders


def merge_fields(sources: Iterable[tuple[str, Sequence[Field]]]) -> tuple[Field, ...]:
    """Return fields that can hold the samples of every `(source name, fields)` without loss.

    Named columns must already be the same in all sources.
    """
    merged: dict[str, Field] = {}
    origin: dict[str, str] = {}
    for position, (source, fields) in enumerate(sources):
        for name in merged.keys() - {field.name for field in fields}:
            merged[name] = replace(merged[name], optional=True)
        for field in fields:
            check_field(field, source)
            if field.name in merged:
                merged[field.name] = _widen(merged[field.name], field, origin[field.name], source)
            else:
                merged[field.name] = replace(field, optional=field.optional or position > 0)
                origin[field.name] = source
    return _with_stems(merged.values())


def check_field(field: Field, source: str) -> None:
    """Raise an error that names `source` if the field cannot be stored."""
    if field.name in RESERVED:
        raise InputError(
            f"{source} has a field named {field.name!r}, a key that every batch already has. "
            "Rename it."
        )
    if field.kind != "bytes" and np.dtype(field.dtype).kind not in "biufc":
        raise InputError(
            f"{source}: field {field.name!r} holds {field.dtype}, not numbers. "
            "Store it as bytes or as an obs column."
        )
    if (columns := field.columns) is not None and (
        field.shape not in ((len(columns),), (None, 2)) or len(set(columns)) < len(columns)
    ):
        raise InputError(
            f"{source}: field {field.name!r} has shape {field.shape} and the columns "
            f"{listing(columns)}. Give it one axis, and a different name for each column."
        )
    for extension in field.extensions:
        if not _EXTENSION.fullmatch(extension) or len(extension.encode()) > 64:
            raise InputError(
                f"{source}: {extension!r} cannot be a tar member's extension. "
                "Use at most 64 bytes and no slash."
            )


def _widen(old: Field, new: Field, first: str, source: str) -> Field:
    """Return a field that holds both `old`, from the input `first`, and `new`, from `source`."""

    def layout(field: Field) -> tuple[str, int]:
        return ("array" if field.kind == "ragged" else field.kind), len(field.shape)

    if layout(old) != layout(new):
        raise InputError(
            f"Field {old.name!r} is {old.kind} with {len(old.shape)} "
            f"{by_number(len(old.shape), 'axis', 'axes')} in {first}, but {new.kind} with "
            f"{len(new.shape)} in {source}. Convert them separately."
        )
    shape = tuple(a if a == b else None for a, b in zip(old.shape, new.shape, strict=True))
    dtype = old.dtype and np.result_type(old.dtype, new.dtype).name
    # NumPy promotes a 64-bit integer and a float to float64, which rounds large integers.
    has_int64 = bool({old.dtype, new.dtype} & {"int64", "uint64"})
    if dtype and has_int64 and np.dtype(dtype).kind in "fc" and old.kind != "sparse":
        raise InputError(
            f"Field {old.name!r} is {old.dtype} in {first}, but {new.dtype} in {source}, and no "
            "type holds both exactly. Save them with one type."
        )
    return replace(
        old,
        kind="ragged" if None in shape else old.kind,
        dtype=dtype,
        shape=shape,
        extensions=tuple(dict.fromkeys(old.extensions + new.extensions)),
        optional=old.optional or new.optional,
    )


def _with_stems(fields: Iterable[Field]) -> tuple[Field, ...]:
    """Give the fields stems, so that their tar members' names differ even in lower case.

    webdataset lowers the case of member names. A bytes field gets no stem, and so goes by its bare
    extension, unless another field has that member name already.
    """
    fields = list(fields)
    taken_stems = {field.stem for field in fields}
    member_names = {f"{field.stem}.npy" for field in fields if field.stem}
    if any(field.kind == "sparse" for field in fields):
        taken_stems |= {"genes", "counts"}
        member_names |= {"genes.npy", "counts.npy"}
    taken_stems |= {name.lower().removesuffix(".npy") for f in fields for name in f.extensions}
    named = []
    for field in fields:
        own = {name.lower() for name in field.extensions}
        if not field.stem and (field.kind != "bytes" or own & member_names):
            field = replace(field, stem=_free_stem(field, taken_stems))
            taken_stems.add(field.stem)
        member_names |= {f"{field.stem}.{name}" if field.stem else name for name in own}
        named.append(field)
    return tuple(named)


def _free_stem(field: Field, taken_stems: set[str]) -> str:
    """Return the field's name in safe characters, with a number after it if it is taken."""
    # With a key and the longest extension, a member's name must fit in USTAR's 100 bytes.
    length = 16 if field.kind == "bytes" else 48
    base = stem = re.sub(r"[^a-z0-9_-]", "_", field.name.lower())[:length] or "field"
    suffix = 1
    while stem in taken_stems or (stem == MATRIX and field.kind == "sparse" and field.name != stem):
        suffix += 1
        stem = f"{base}_{suffix}"
    return stem


def graph_field_names(key: str) -> tuple[str, str]:
    """Return the names of the fields that hold a graph of `--obsp`: neighbours, and weights."""
    return f"{key}_rows", f"{key}_weights"


def graph_fields(key: str, weight_dtype: str) -> list[Field]:
    pairs = zip(graph_field_names(key), ("int64", weight_dtype), strict=True)
    return [Field(name, "ragged", dtype, (None,), on_request=True) for name, dtype in pairs]
