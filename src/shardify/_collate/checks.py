"""Checks on a collator's arguments, made when it is built."""

from collections.abc import Collection, Iterable
from numbers import Integral

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, listing


def check_count(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def check_keys(keys: Iterable[str], context: ShardSetInfo) -> None:
    """Refuse to write `keys` into a batch where a field already has one of those names."""
    if taken := sorted({field.name for field in context.fields}.intersection(keys)):
        raise InputError(
            f"The collator puts {listing(taken)} in each batch, but a field has that name too. "
            "Leave the field out with fields=, or convert it under another name."
        )


def check_distinct(context: ShardSetInfo) -> None:
    if context.genes is not None and len(np.unique(context.genes)) < len(context.genes):
        raise InputError("genes= repeats a gene, perhaps by its id and its symbol. Name each once.")
