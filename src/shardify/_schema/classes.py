"""The names and codes of classes and splits."""

ClassName = str | tuple[str, ...]
"""A class's name. With a label of several columns, it is a tuple of their values."""

UNKNOWN = -1
"""The code of a missing value or a placeholder, everywhere."""

SPLITS = ("train", "val", "test", "gap")
"""The splits, by code. `gap` holds the samples that `--split-blocks` leaves between the others."""


def name_parts(name: ClassName) -> tuple[str, ...]:
    """Return a class's value in each of the label's columns."""
    return (name,) if isinstance(name, str) else name


def display(name: ClassName) -> str:
    """Return a class's name as one text, such as `B cell | lung`."""
    return name if isinstance(name, str) else " | ".join(name)
