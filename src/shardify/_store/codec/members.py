"""What the members of a sample are called, in either encoding."""

from collections.abc import Sequence

import numpy as np

from shardify._schema.fields import MATRIX, Field

KEY_DIGITS = 12
PACKED = "packed"
"""The extension of a packed sample's only member."""

ROW = "/row"
"""Ends the name of a section that holds a sparse row. No extension has a slash."""


def sections_of(field: Field) -> tuple[str, ...]:
    """The names under which a field may stand inside a packed sample."""
    if field.kind == "bytes":
        return tuple(f"{field.stem}.{name}" if field.stem else name for name in field.extensions)
    return (field.stem + (ROW if field.kind == "sparse" else ".npy"),)


def plain_pair(stem: str) -> tuple[str, str]:
    """The two plain members of a sparse field."""
    prefix = "" if stem == MATRIX else f"{stem}."
    return f"{prefix}genes.npy", f"{prefix}counts.npy"


def own_member(extension: str, fields: Sequence[Field]) -> str:
    """The name of our `cls` or `json` member, which gives way to a field of that extension."""
    taken = {name.lower() for field in fields for name in sections_of(field)}
    while extension in taken:
        extension = f"shardify.{extension}"
    return extension


class MemberSlots:
    """Numbers every member and section that some fields can have, for the kernels that find them.

    A sparse field has three slots in a row: its section, its genes and its counts.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        names: list[str] = []
        self.of: dict[str, slice] = {}
        for field in fields:
            own = sections_of(field) + (plain_pair(field.stem) if field.kind == "sparse" else ())
            self.of[field.name] = slice(len(names), len(names) + len(own))
            names += own
        self.names = names
        encoded = [name.encode() for name in names]
        self.text = np.frombuffer(bytearray(b"".join(encoded) + b"\0"), np.uint8)
        self.edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.edges) - 1
