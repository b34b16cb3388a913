"""Users' tables of a number for each gene: a model's vocabulary, or its medians."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._schema.errors import InputError, listing, note, warn

if TYPE_CHECKING:
    import pandas as pd

_POOR_OVERLAP = 0.5


class GeneTable(Mapping[str, Any]):
    """An immutable copy of a mapping, whose repr is short and tells tables apart."""

    def __init__(self, option: str, table: Any, *, whole: bool) -> None:
        if hasattr(table, "items"):
            pairs = list(table.items())
        elif whole and hasattr(table, "__getitem__") and not isinstance(table, str | bytes):
            pairs = [(name, token) for token, name in enumerate(table)]
        else:
            raise InputError(f"{option} must map genes' ids or symbols to numbers, not {table!r}.")
        for name, number in pairs:
            usable = isinstance(number, Real) and (
                not whole or (isinstance(number, Integral) and 0 <= int(number) < 2**31)
            )
            if not usable or not isinstance(name, str):
                raise InputError(
                    f"{option} must map genes' ids or symbols to "
                    f"{'whole numbers from 0' if whole else 'numbers'}, not {name!r} to {number!r}."
                )
        self._numbers = {str(name): int(n) if whole else float(n) for name, n in pairs}
        if len(self._numbers) < len(pairs):
            repeats = [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]
            raise InputError(f"{option} repeats {listing(repeats)}. Name each gene once.")
        self._option = option
        self._digest = hashlib.sha256(repr(sorted(self._numbers.items())).encode()).hexdigest()

    def __getitem__(self, name: str) -> Any:
        return self._numbers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{len(self):,} entries, {self._digest[:12]}>"

    def align(self, var: "pd.DataFrame", wanted: np.ndarray) -> np.ndarray:
        """float64 number of each gene in `var`, found by its id or else its symbol, or NaN.

        Says how many of the `wanted` genes were found.
        """
        get = self._numbers.get
        names = zip(var.index.tolist(), var["symbol"].tolist(), strict=True)
        numbers = np.array([get(id_, get(symbol, np.nan)) for id_, symbol in names], np.float64)
        found, total = int((wanted & ~np.isnan(numbers)).sum()), int(wanted.sum())
        summary = f"{found:,} of {total:,} genes are in the {self._option}"
        if found < _POOR_OVERLAP * min(total, len(self)) or not found:
            advice = (
                f"Only {summary}. It has {listing(list(self)[-3:])}, and the data has "
                f"{listing(var.index[wanted][:3])}. Check the organism and the kind of id."
            )
            if not found:
                raise InputError(advice)
            warn(advice)
        elif found < total:
            note(f"{summary}. The others will not be tokens.")
        return numbers
