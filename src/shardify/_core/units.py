"""Numbers as people read them."""


def in_bytes(size: float) -> str:
    """`1.2 GB`."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(number: int, noun: str) -> str:
    """`1 class`, `2,000 samples`."""
    plural = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural}"


def by_number(number: int, singular: str, plural: str) -> str:
    """The word that agrees with `number`: `by_number(n, "has", "have")`."""
    return singular if number == 1 else plural
