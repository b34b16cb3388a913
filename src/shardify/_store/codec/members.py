"""The names of a sample's members, in either encoding.

The cell in row 7 is stored as `000000000007.genes.npy` and `000000000007.counts.npy` if it is
plain. If it is packed, it is the section `x/row` inside the member `000000000007.packed`. The names
here leave out the key, which is the row.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardify._native.intrinsics import LINE
from shardify._schema.fields import MATRIX, Field
from shardify._store.codec import npy

KEY_DIGITS = 12
PACKED = "packed"
"""The extension of a packed sample's only member."""

ROW = "/row"
"""The suffix of a section that holds a sparse row. It cannot clash: no extension has a slash."""


def sections_of(field: Field) -> tuple[str, ...]:
    """Return the names that a field can have in a packed sample: one for each extension."""
    if field.kind == "bytes":
        return tuple(f"{field.stem}.{name}" if field.stem else name for name in field.extensions)
    return (field.stem + (ROW if field.kind == "sparse" else ".npy"),)


def plain_pair(stem: str) -> tuple[str, str]:
    """Return the names of a sparse field's two plain members: its columns and its values."""
    prefix = "" if stem == MATRIX else f"{stem}."
    return f"{prefix}genes.npy", f"{prefix}counts.npy"


def own_member(extension: str, fields: Sequence[Field]) -> str:
    """Name our `cls` or `json` member. It gets a prefix if a user's field has taken the name."""
    taken = {name.lower() for field in fields for name in sections_of(field)}
    while extension in taken:
        extension = f"shardify.{extension}"
    return extension


def fixed_bytes(fields: Sequence[Field]) -> int | None:
    """Return what a sample's members take, in whole cache lines, if all have a fixed shape."""
    total = 0
    for field in fields:
        if field.kind != "array":
            return None
        values = math.prod(extent or 0 for extent in field.shape) * np.dtype(field.dtype).itemsize
        total += npy.header_size(len(field.shape)) + values + LINE - 1 & -LINE
    return total


class MemberSlots:
    """Gives a number, its *slot*, to every member and section name that some fields can have.

    A sparse field has three consecutive slots: its packed section, its genes and its counts.

    Attributes:
        of: The slots of each field, by the field's name.
        text, edges: The names in a form for kernels. Slot `i` is `text[edges[i] : edges[i + 1]]`.
        fixed_bytes: What the function of that name gives for the fields.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        names: list[str] = []
        self.of: dict[str, slice] = {}
        for field in fields:
            new = sections_of(field) + (plain_pair(field.stem) if field.kind == "sparse" else ())
            self.of[field.name] = slice(len(names), len(names) + len(new))
            names += new
        self.names, self.fixed_bytes = names, fixed_bytes(fields)
        encoded = [name.encode() for name in names]
        self.text = np.frombuffer(bytearray(b"".join(encoded) + b"\0"), np.uint8)
        self.edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.edges) - 1
