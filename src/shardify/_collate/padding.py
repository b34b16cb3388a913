"""The `Pad` collator: the user's options for padding ragged fields. arrays.py does the padding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from shardify._collate.arrays import FieldPadding, bind_arrays, rows_are_independent
from shardify._collate.base import (
    Collation,
    Collator,
    Samples,
    ShardSetInfo,
    check_choice,
    check_count,
    check_keys,
)
from shardify._collate.dense import Dense
from shardify._core.errors import InputError, suggest
from shardify._core.public import public


@public
@dataclass(frozen=True, kw_only=True)
class Pad(Collator):
    """Pad ragged fields along their first axis, and add `NAME_length` and `NAME_mask`.

    Each of the first three options is one number for all ragged fields, or a mapping from some
    fields' names to numbers.

    >>> collate = Pad(multiple=8, value={"kmer": -1})

    Attributes:
        length: Pad to this length. By default, to the batch's longest sample.
        multiple: Without a `length`, round the longest sample's length up to a multiple of this.
        value: What to pad with.
        truncate: Cut off the end of a sample that is longer than `length`, instead of failing.
    """

    length: int | Mapping[str, int] | None = None
    multiple: int | Mapping[str, int] = 1
    value: float | Mapping[str, float] = 0
    truncate: bool = False

    def __post_init__(self) -> None:
        if self.length is not None:
            for length in _numbers(self.length):
                check_count("length", length, 1)
        for multiple in _numbers(self.multiple):
            check_count("multiple", multiple, 1)
        if not all(isinstance(value, Real) for value in _numbers(self.value)):
            raise InputError(f"value must be a number, or a mapping to them, not {self.value!r}.")
        check_choice("truncate", self.truncate, (True, False))
        if self.length is None and self.truncate:
            raise InputError("truncate=True has no effect without length=. Add it.")
        if isinstance(self.length, Real) and self.multiple != 1:
            raise InputError("multiple= has no effect when every field has a length=. Drop one.")

    def bind(self, info: ShardSetInfo) -> Collation:
        ragged = [field.name for field in info.fields if field.kind == "ragged"]
        paddings = dict.fromkeys(ragged, FieldPadding(truncate=self.truncate))
        for option in ("length", "multiple", "value"):
            given = getattr(self, option)
            by_field = given if isinstance(given, Mapping) else dict.fromkeys(ragged, given)
            for name, number in by_field.items():
                if name not in paddings:
                    raise InputError(
                        f"Pad's {option} names {name!r}, which is not among the ragged fields "
                        f"being loaded. {suggest(name, ragged)}"
                    )
                paddings[name] = replace(paddings[name], **{option: number})
        if self.length is not None and not ragged:
            raise InputError(
                "Pad has a length, but no field being loaded is ragged, so none would be padded "
                "to it. Leave length= out, or name the rows' lengths with --lengths at conversion."
            )
        other_fields = bind_arrays(info, paddings)
        sparse = tuple(field for field in info.fields if field.kind == "sparse")
        values = {name: padding.value for name, padding in paddings.items()}
        if not sparse:
            return Collation(other_fields, padding=values)
        check_keys(["measured"], info)
        cells = Dense().bind(replace(info, fields=sparse))

        def collate(samples: Samples) -> dict[str, Any]:
            return cells.collate(samples) | other_fields(samples)

        row_bytes = cells.row_bytes if rows_are_independent(info) else None
        return replace(
            cells, collate=collate, row_bytes=row_bytes, padding={**cells.padding, **values}
        )


def _numbers(option: object) -> list[object]:
    """Return the numbers in an option that is one number, or a mapping to numbers."""
    return list(option.values()) if isinstance(option, Mapping) else [option]
