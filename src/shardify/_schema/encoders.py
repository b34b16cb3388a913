"""`Encoder`: integer codes for the values of an obs column, which an append never changes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._core.units import counted
from shardify._schema.classes import UNKNOWN
from shardify._schema.hierarchy import canonical_id
from shardify._tables.values import distinct, text, text_of


@public
@dataclass(frozen=True, repr=False)
class Encoder:
    """The codes of one obs column. A value's code is its index in `values`, and unknown is -1.

    Attributes:
        values: The values as text, sorted. Those that an append added come after the others.
        names: A readable name for each value. It is the value itself, unless that is an id.
        ids: The ontology id of each value, or None.
    """

    values: tuple[str, ...]
    names: tuple[str, ...] = ()
    ids: tuple[str | None, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(self.values))
        object.__setattr__(self, "names", tuple(self.names) or self.values)
        object.__setattr__(self, "ids", tuple(self.ids) or (None,) * len(self.values))

    @classmethod
    def of(
        cls, series: pd.Series, previous: "Encoder | None" = None, *, frozen: bool = False
    ) -> "Encoder":
        """Make a column's encoder. It keeps the `previous` codes, and if `frozen` adds none."""
        if previous is None:
            return cls(tuple(text_of(series).categories))
        if frozen:
            return previous
        known = set(previous.values)
        new = tuple(value for value in text_of(series).categories if value not in known)
        return replace(
            previous,
            values=previous.values + new,
            names=previous.names + new,
            ids=previous.ids + (None,) * len(new),
        )

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<Encoder of {counted(len(self), 'value')}: {listing(self.names, 4)}>"

    def encode(self, values: Iterable[object]) -> np.ndarray:
        """Return the int64 code of each value, name or ontology id, and -1 for anything else."""
        if isinstance(values, str | bytes):
            raise InputError(f"encode takes several values. Write encode([{values!r}]).")
        if isinstance(values, pd.Series | pd.Index | pd.Categorical | np.ndarray):
            series = pd.Series(values)
        else:
            listed = values.tolist() if hasattr(values, "tolist") else list(values)
            series = pd.Series(listed, dtype=object)
        places, seen = distinct(series)
        return np.array([*(self.code(text(value)) for value in seen), UNKNOWN], np.int64)[places]

    def decode(self, codes: Any, *, names: bool = False) -> np.ndarray:
        """Return the value, or with `names` the readable name, of each code. -1 gives None."""
        codes = np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes)
        if codes.size and codes.dtype.kind not in "iu":
            raise InputError(f"Codes are whole numbers, not {codes.dtype}.")
        wrong = codes[(codes < UNKNOWN) | (codes >= len(self))]
        if wrong.size:
            raise InputError(f"Codes run from -1 to {len(self) - 1}, and {wrong[0]} is not one.")
        texts = np.array([*(self.names if names else self.values), None], object)
        return texts[codes.astype(np.int64)]

    def code(self, spelling: str) -> int:
        """Return the code of a value, a name or an ontology id. If none or several match, -1."""
        codes = self.matches(spelling)
        return codes[0] if len(codes) == 1 else UNKNOWN

    def matches(self, spelling: str) -> tuple[int, ...]:
        """Return the code of this value, or else the codes of all values with this name or id."""
        return self._codes.get(spelling) or self._codes.get(canonical_id(spelling), ())

    @cached_property
    def _codes(self) -> dict[str | None, tuple[int, ...]]:
        codes: dict[str | None, tuple[int, ...]] = {}
        for code, spellings in enumerate(zip(self.names, self.ids, strict=True)):
            for spelling in set(spellings) - {None}:
                codes[spelling] = (*codes.get(spelling, ()), code)
        return codes | {value: (code,) for code, value in enumerate(self.values)}

    def to_json(self) -> dict[str, Any]:
        """Return the encoder as JSON data. Names and ids that add nothing are left empty."""
        return {
            "values": list(self.values),
            "names": list(self.names) if self.names != self.values else [],
            "ids": list(self.ids) if any(self.ids) else [],
        }
