"""Stable integer codes for the values of an obs column."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._schema.classes import UNKNOWN, is_placeholder
from shardify._schema.hierarchy import canonical_id


def text(value: object) -> str:
    """A value as a class name. A column of whole numbers turns float where one is missing."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def distinct(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each row's place among the column's distinct values, or -1 if missing, and those values."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, values = series.array.codes, series.cat.categories
    elif series.dtype == object and pd.api.types.infer_dtype(series).startswith("mixed"):
        # Hashing would take True for 1, and fail on a list.
        codes, _ = pd.factorize(series.map(repr).where(series.notna()))
        places, first = np.unique(codes, return_index=True)
        values = series.iloc[first[places >= 0]]
    else:
        codes, values = pd.factorize(series)
    # As Python floats, float32 values would show digits that nobody wrote.
    return codes, list(values.to_numpy()) if values.dtype.kind == "f" else values.tolist()


def text_of(series: pd.Series) -> pd.Categorical:
    """The values as class names: sorted, none unused, missing values and placeholders as NA."""
    codes, values = distinct(series)
    used = np.zeros(len(values) + 1, bool)
    used[codes] = True
    texts = [text(value) if seen else "" for value, seen in zip(values, used, strict=False)]
    names = sorted({name for name in texts if not is_placeholder(name, str(series.name))})
    # Labels 0, 1, ..., 10 then have those very codes, as a pretrained head expects.
    if all(re.fullmatch("-?[0-9]{1,100}", name) for name in names):
        names.sort(key=int)
    places = {name: place for place, name in enumerate(names)}
    narrow = np.min_scalar_type(-len(names) - 1)
    lookup = np.array([*(places.get(name, UNKNOWN) for name in texts), UNKNOWN], narrow)
    return pd.Categorical.from_codes(lookup[codes], pd.Index(names, dtype=object), validate=False)


@public
@dataclass(frozen=True, repr=False)
class Encoder:
    """The codes of one obs column. A value's code is its position, and unknown is -1.

    Attributes:
        values: As text: sorted, with those that an append brought after them.
        names: A readable name for each value, which is the value itself unless that is an id.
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
        """Encode a column. The `previous` codes stay, and if `frozen` no others are added."""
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
        return f"<Encoder of {len(self):,} values: {listing(self.names, 4)}>"

    def encode(self, values: Iterable[object]) -> np.ndarray:
        """The int64 code of each value, name or ontology id, and -1 for any other."""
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
        """The value of each code in an array or a tensor, or its readable name. -1 gives None."""
        codes = np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes)
        if codes.size and codes.dtype.kind not in "iu":
            raise InputError(f"Codes are whole numbers, not {codes.dtype}.")
        wrong = codes[(codes < UNKNOWN) | (codes >= len(self))]
        if wrong.size:
            raise InputError(f"Codes run from -1 to {len(self) - 1}, so {wrong[0]} is none.")
        texts = np.array([*(self.names if names else self.values), None], object)
        return texts[codes.astype(np.int64)]

    def code(self, spelling: str) -> int:
        """The code of a value, a name or an ontology id. -1 if none has it, or several do."""
        codes = self.matches(spelling)
        return codes[0] if len(codes) == 1 else UNKNOWN

    def matches(self, spelling: str) -> tuple[int, ...]:
        """The code of this value, or else of every value with this name or id."""
        return self._codes.get(spelling) or self._codes.get(canonical_id(spelling), ())

    @cached_property
    def _codes(self) -> dict[str | None, tuple[int, ...]]:
        codes: dict[str | None, tuple[int, ...]] = {}
        for code, spellings in enumerate(zip(self.names, self.ids, strict=True)):
            for spelling in set(spellings) - {None}:
                codes[spelling] = (*codes.get(spelling, ()), code)
        return codes | {value: (code,) for code, value in enumerate(self.values)}

    def to_json(self) -> dict[str, Any]:
        return {
            "values": list(self.values),
            "names": list(self.names) if self.names != self.values else [],
            "ids": list(self.ids) if any(self.ids) else [],
        }
