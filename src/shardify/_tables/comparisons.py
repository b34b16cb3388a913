"""The comparisons that an expression (expressions.py) makes on one obs column.

Values are never converted to make a comparison work: a mismatch of types is an error. A missing
value equals nothing and has no order.
"""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, suggest, warn
from shardify._core.placeholders import is_placeholder
from shardify._tables.values import distinct, text

Literal = str | bool | int | float

_NUMERIC = {"booleans", "numbers"}
_OPERATORS = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Synonyms(Protocol):
    """The part of a column's `Encoder` that finds values by their name or ontology id."""

    @property
    def values(self) -> Sequence[str]: ...

    def matches(self, spelling: str, /) -> Sequence[int]: ...


class ComparedColumn:
    """An obs column. Its comparisons return a boolean for each row.

    Attributes:
        kind: `booleans`, `numbers`, `text`, `mixed values` or `nothing`, as messages call it.
        values: For a numeric dtype, each row's value. Otherwise the distinct values, so that
            each of them is compared only once.
        codes: Each row's index into `values`, or -1 if it is missing. None for a numeric dtype.
        typos: The literals so far that match no value.
    """

    def __init__(self, series: pd.Series, synonyms: Synonyms | None) -> None:
        self.series, self.name, self.synonyms = series, str(series.name), synonyms
        self.typos: dict[str, None] = {}
        self.codes: np.ndarray | None = None
        if series.dtype.kind in "biuf":
            self.kind = "booleans" if series.dtype.kind == "b" else "numbers"
            plain = getattr(series.dtype, "numpy_dtype", None)  # Only nullable dtypes have one.
            self.values = series.to_numpy() if plain is None else series.to_numpy(plain, na_value=0)
            return
        self.codes, values = distinct(series)
        kinds = set(map(_kind, values))
        self.kind = kinds.pop() if len(kinds) == 1 else "mixed values" if kinds else "nothing"
        if self.kind in _NUMERIC:
            self.values = np.array(values, None if len(set(map(type, values))) == 1 else object)
        else:
            self.values = np.array([text(value) for value in values], object)

    def for_block(self, series: pd.Series) -> "ComparedColumn":
        """Return the column for other rows. With the same categories, `values` is reused."""
        dtypes = series.dtype, self.series.dtype
        if not all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes) or (
            dtypes[0].categories is not dtypes[1].categories
        ):
            return ComparedColumn(series, self.synonyms)
        column = copy.copy(self)
        column.series, column.codes, column.typos = series, series.array.codes, {}
        return column

    def is_true(self) -> np.ndarray:
        if self.kind not in ("booleans", "nothing"):
            raise InputError(
                f"{self._describe()}, not booleans, so it is no condition by itself. "
                "Compare it with a value."
            )
        return self._by_row(self.values)

    def is_missing(self) -> np.ndarray:
        """Find the rows that have no value, or a placeholder such as `unknown`."""
        if self.codes is None:
            return self.series.isna().to_numpy()
        placeholders = np.array([is_placeholder(value, self.name) for value in self.values])
        return self._by_row(placeholders, missing=True)

    def is_in(self, literals: Sequence[Literal]) -> np.ndarray:
        for literal in literals:
            self._check_type(literal)
        if self.kind not in _NUMERIC:
            present = set(self.values)
            wanted: set[Any] = {v for x in literals for v in self._values_meant(text(x), present)}
        else:
            if self.codes is not None:
                self.typos |= {text(x): None for x in literals if not (self.values == x).any()}
            if self.values.dtype != object:
                return self._by_row(np.isin(self.values, _as_array(literals, self.values.dtype)))
            wanted = set(literals)
        return self._by_row(np.array([value in wanted for value in self.values], bool))

    def compare_with_literal(self, sign: str, literal: Literal) -> np.ndarray:
        if sign == "==":
            return self.is_in([literal])
        self._check_type(literal)
        if self.kind in _NUMERIC:
            if self.values.dtype.kind in "iu" and isinstance(literal, float) and literal % 1 == 0:
                literal = int(literal)  # A float would make NumPy round integers past 2**53.
            return self._by_row(_OPERATORS[sign](self.values, literal))
        if self.kind == "nothing":
            return np.zeros(len(self.series), bool)
        if not getattr(self.series.dtype, "ordered", False):
            raise self._cannot_order(sign)
        order = {value: index for index, value in enumerate(self.values)}
        value = self._values_meant(text(literal), set(order))[0]
        if value not in order:
            raise InputError(f"{self.name!r} has no category {value!r}. {suggest(value, order)}")
        return self._by_row(_OPERATORS[sign](np.arange(len(order)), order[value]))

    def compare_with_column(self, sign: str, other: "ComparedColumn") -> np.ndarray:
        kinds = {self.kind, other.kind}
        if "nothing" in kinds:
            return np.zeros(len(self.series), bool)
        if len(kinds) > 1 and "mixed values" not in kinds:
            raise InputError(f"{self._describe()}, but {other._describe()}. They do not compare.")
        if kinds <= _NUMERIC:
            left, right = self.values, other.values
        elif sign != "==":
            raise self._cannot_order(sign)
        else:  # Give equal texts the same integer in both columns, and compare the integers.
            both = np.array([text(v) for column in (self, other) for v in column.values], object)
            left, right = np.split(pd.factorize(both)[0], [len(self.values)])
        left = left if self.codes is None else left[self.codes]
        right = right if other.codes is None else right[other.codes]
        present = self.series.notna().to_numpy() & other.series.notna().to_numpy()
        return _OPERATORS[sign](left, right) & present

    def warn_of_typos(self) -> None:
        if self.typos:
            advice = suggest(next(iter(self.typos)), map(text, self.values[:100_000]))
            warn(f"No sample's {self.name!r} is {listing(self.typos)}. {advice}")

    def _by_row(self, results: np.ndarray, missing: bool = False) -> np.ndarray:
        """Turn a result for each of `values` into one for each row. Missing rows get `missing`."""
        if self.codes is None:
            return np.where(self.series.isna().to_numpy(), missing, results)
        return np.append(results.astype(bool), missing)[self.codes]

    def _values_meant(self, literal: str, present: set[str]) -> list[str]:
        """Return the column's values that a literal refers to, directly or by name or ontology id.

        A literal that matches nothing is added to `typos` and returned unchanged.
        """
        if literal not in present:
            if self.synonyms and (codes := self.synonyms.matches(literal)):
                return [self.synonyms.values[code] for code in codes]
            self.typos[literal] = None
        return [literal]

    def _check_type(self, literal: Literal) -> None:
        if self.kind not in (_kind(literal), "mixed values", "nothing"):
            advice = {
                "text": f"Put it in quotes: {text(literal)!r}.",
                "numbers": "Give a number, without quotes.",
                "booleans": "Give True or False, without quotes.",
            }
            raise InputError(f"{self._describe()}, which {literal!r} is not. {advice[self.kind]}")

    def _describe(self) -> str:
        examples = listing(pd.unique(self.values[:100]).tolist()[:3])
        return f"Column {self.name!r} holds {self.kind} ({examples})"

    def _cannot_order(self, sign: str) -> InputError:
        return InputError(f"{self._describe()}, which {sign} cannot order. Use == or in [...].")


def _kind(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "booleans"
    return "numbers" if isinstance(value, int | float | np.number) else "text"


def _as_array(literals: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Convert literals to a column's dtype, leaving out those that an integer dtype cannot hold."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        literals = [int(x) for x in literals if limits.min <= x <= limits.max and x == int(x)]
    return np.array(literals, dtype)
