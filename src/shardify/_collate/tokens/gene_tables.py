"""Users' tables of a number for each gene: a model's vocabulary, or its medians."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, listing, note, warn
from shardify._schema.genes import stable_ids, stored_ids

if TYPE_CHECKING:
    import pandas as pd

_POOR_OVERLAP = 0.5


class GeneMapping(Mapping[str, Any]):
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
        """float64 number of each gene in `var`, by its stable id, else its name, else its symbol.

        It is NaN for a gene that is not in the table. Says how many of the `wanted` were found.
        """
        keys = self._keys_of(var)
        numbers = np.array([np.nan if key is None else self[key] for key in keys], np.float64)
        listed = np.array([key is not None for key in keys], bool)
        found, total = int((wanted & listed).sum()), int(wanted.sum())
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

    def _keys_of(self, var: "pd.DataFrame") -> list[str | None]:
        """The key in this table of each gene in `var`, or None."""
        ids = dict(zip(self, stable_ids(list(self)), strict=True))
        # Where several keys hold one id, as with _PAR_Y, the shortest is the gene itself.
        by_id = {ids[key]: key for key in sorted(ids, key=len, reverse=True) if ids[key]}
        keys = []
        for name, id_, symbol in zip(var.index, stored_ids(var), var["symbol"], strict=True):
            spellings = (name,) if ids.get(name) else (by_id.get(id_), name, symbol)
            keys.append(next((key for key in spellings if key in ids), None))
        return keys
