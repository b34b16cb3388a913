"""Formatting sizes and counts for messages."""


def in_bytes(size: float) -> str:
    """Format a size: `1.2 GB`."""
    if size == 1:
        return "1 byte"
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun: `1 class`, `2,000 samples`."""
    plural = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural}"


def by_number(number: int, singular: str, plural: str) -> str:
    """Return the word that agrees with `number`: `by_number(n, "has", "have")`."""
    return singular if number == 1 else plural
