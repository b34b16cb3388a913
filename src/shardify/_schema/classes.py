"""Names of classes and splits."""

ClassName = str | tuple[str, ...]
"""A tuple for a joint label."""

UNKNOWN = -1
"""The code of a missing value or a placeholder, everywhere."""

SPLITS = ("train", "val", "test", "gap")
"""In the order of their codes. `gap` holds what block splits leave between the other three."""

_PLACEHOLDERS = frozenset({"", "unknown", "na", "nan", "n/a", "<na>"})


def is_placeholder(value: object, column: str) -> bool:
    """Whether a value of an obs column stands for "not known".

    Only `unknown` is matched in any letter case: `NA` and `NaN` may be real names.
    """
    if not isinstance(value, str) or (value == "na" and column == "suspension_type"):
        return False
    return value.strip() in _PLACEHOLDERS or value.strip().lower() == "unknown"


def display(name: ClassName) -> str:
    return name if isinstance(name, str) else " | ".join(name)
