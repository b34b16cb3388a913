"""Turning the loader's `collate=` argument into a collator."""

from collections.abc import Iterable

from shardify._collate.base import Collator
from shardify._collate.dense import Dense
from shardify._collate.padding import Pad
from shardify._collate.sparse import Sparse
from shardify._core.errors import InputError
from shardify._schema.fields import Field


def as_collator(collate: str | Collator | None, fields: Iterable[Field]) -> Collator:
    """Return the collator that `collate` stands for, given the fields that are being loaded."""
    if isinstance(collate, Collator):
        return collate
    if collate is None or collate == "dense":
        return Dense() if any(field.kind == "sparse" for field in fields) else Pad()
    if collate == "sparse":
        return Sparse()
    if isinstance(collate, type) and issubclass(collate, Collator):
        raise InputError(f"collate takes an object, not a class: write {collate.__name__}().")
    raise InputError(
        "collate must be 'dense', 'sparse' or a collator such as Dense(...), Sparse(...), "
        f"Tokens(...) or Pad(...), not {collate!r}. A function of the batch goes in transform=."
    )
