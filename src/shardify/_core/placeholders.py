"""Recognising the texts that people write in a table for a value that they do not know."""

_PLACEHOLDERS = frozenset({"", "unknown", "na", "nan", "n/a", "<na>"})


def is_placeholder(value: object, column: str) -> bool:
    """Return whether a value of the obs column named `column` stands for "not known".

    Only `unknown` is matched in any letter case, because `NA` and `NaN` may be real names.
    In CELLxGENE's `suspension_type`, `na` is a real category.
    """
    if not isinstance(value, str) or (value == "na" and column == "suspension_type"):
        return False
    return value.strip() in _PLACEHOLDERS or value.strip().lower() == "unknown"
