"""Filter expressions over obs, such as `is_primary_data and assay not in ['Smart-seq2']`.

A missing value equals nothing and has no order. `!=`, `not in` and `not` are exact opposites.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, suggest, warn
from shardify._schema.classes import is_placeholder
from shardify._schema.encoders import Encoder, distinct, text
from shardify._schema.schema import Schema
from shardify._tables.expression_parser import (
    Among,
    Compare,
    Join,
    Literal,
    Missing,
    Name,
    Node,
    Not,
    parse,
)

_OPERATORS = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Expression:
    """A condition on the rows of a table. Building one checks its syntax."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree, self.columns = parse(text)

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def evaluate(
        self, frame: pd.DataFrame, schema: Schema | Mapping[str, Encoder] | None = None
    ) -> np.ndarray:
        """Whether each row satisfies it. With encoders, names and ids stand for each other."""
        encoders = schema.encoders if isinstance(schema, Schema) else schema or {}
        columns = {}
        for name in self.columns:
            if name not in frame.columns:
                raise InputError(
                    f"The expression names {name!r}, which is no obs column. "
                    f"{suggest(name, frame.columns)} If it is a value, put it in quotes."
                )
            columns[name] = _Column(frame[name], encoders.get(name))
        # A literal beyond float32 becomes infinite, and still compares as it should.
        with np.errstate(over="ignore"):
            rows = _evaluate(self._tree, columns)
        for column in columns.values():
            column.warn_of_typos()
        return rows


def _evaluate(node: Node, columns: Mapping[str, "_Column"]) -> np.ndarray:
    match node:
        case Join(word, parts):
            rows = _evaluate(parts[0], columns)
            join = np.logical_and if word == "and" else np.logical_or
            for part in parts[1:]:
                join(rows, _evaluate(part, columns), out=rows)
            return rows
        case Not(part):
            return ~_evaluate(part, columns)
        case Name(column):
            return columns[column].truth()
        case Missing(column):
            return columns[column].missing()
        case Among(column, literals):
            return columns[column].among(literals)
    assert isinstance(node, Compare)
    left, sign = columns[node.column], "==" if node.operator == "!=" else node.operator
    if isinstance(node.other, Name):
        rows = left.against(sign, columns[node.other.column])
    else:
        rows = left.among([node.other]) if sign == "==" else left.order(sign, node.other)
    return ~rows if node.operator == "!=" else rows


def _kind(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "booleans"
    return "numbers" if isinstance(value, int | float | np.number) else "text"


class _Column:
    """Conditions are worked out on `values`: one for each category, or for numbers each row."""

    def __init__(self, series: pd.Series, encoder: Encoder | None) -> None:
        self.series, self.name, self.encoder = series, str(series.name), encoder
        self.typos: dict[str, None] = {}
        self.codes: np.ndarray | None = None
        if series.dtype.kind in "biuf":
            self.kind = "booleans" if series.dtype.kind == "b" else "numbers"
            plain = getattr(series.dtype, "numpy_dtype", None)
            self.values = series.to_numpy() if plain is None else series.to_numpy(plain, na_value=0)
            return
        self.codes, values = distinct(series)
        kinds = set(map(_kind, values))
        self.kind = kinds.pop() if len(kinds) == 1 else "mixed values" if kinds else "nothing"
        if self.kind not in ("booleans", "numbers"):
            self.values = np.array([text(value) for value in values], object)
        else:
            self.values = np.array(values, None if len(set(map(type, values))) == 1 else object)

    def rows(self, hits: np.ndarray, missing: bool = False) -> np.ndarray:
        if self.codes is None:
            return np.where(self.series.isna().to_numpy(), missing, hits)
        return np.append(hits.astype(bool), missing)[self.codes]

    def truth(self) -> np.ndarray:
        if self.kind not in ("booleans", "nothing"):
            raise InputError(
                f"{self.describe()}, not booleans, so it is no condition by itself. "
                "Compare it with a value."
            )
        return self.rows(self.values)

    def missing(self) -> np.ndarray:
        if self.codes is None:
            return self.series.isna().to_numpy(copy=True)
        return self.rows(np.array([is_placeholder(v, self.name) for v in self.values]), True)

    def among(self, literals: Sequence[Literal]) -> np.ndarray:
        for literal in literals:
            self.check(literal)
        if self.kind not in ("booleans", "numbers"):
            present = set(self.values)
            wanted: set[Any] = {v for x in literals for v in self.spelled(text(x), present)}
        else:
            if self.codes is not None:
                self.typos |= {text(x): None for x in literals if not (self.values == x).any()}
            if self.values.dtype != object:
                return self.rows(np.isin(self.values, _exactly(literals, self.values.dtype)))
            wanted = set(literals)
        return self.rows(np.array([value in wanted for value in self.values], bool))

    def spelled(self, literal: str, present: set[str]) -> list[str]:
        """The column's own spellings of a literal."""
        if literal not in present:
            if self.encoder and (codes := self.encoder.matches(literal)):
                return [self.encoder.values[code] for code in codes]
            self.typos[literal] = None
        return [literal]

    def order(self, sign: str, literal: Literal) -> np.ndarray:
        self.check(literal)
        if self.kind in ("booleans", "numbers"):
            return self.rows(_OPERATORS[sign](self.values, _comparable(literal, self.values)))
        if self.kind == "nothing":
            return self.rows(self.values)
        if not getattr(self.series.dtype, "ordered", False):
            raise self.unordered(sign)
        places = {value: place for place, value in enumerate(self.values)}
        value = self.spelled(text(literal), set(places))[0]
        if value not in places:
            raise InputError(f"{self.name!r} has no category {value!r}. {suggest(value, places)}")
        return self.rows(_OPERATORS[sign](np.arange(len(places)), places[value]))

    def against(self, sign: str, other: "_Column") -> np.ndarray:
        kinds = {self.kind, other.kind}
        if "nothing" in kinds:
            return np.zeros(len(self.series), bool)
        if len(kinds) > 1 and "mixed values" not in kinds:
            raise InputError(f"{self.describe()}, but {other.describe()}. They do not compare.")
        if kinds <= {"booleans", "numbers"}:
            left, right = self.values, other.values
        elif sign != "==":
            raise self.unordered(sign)
        else:
            both = np.array([text(v) for column in (self, other) for v in column.values], object)
            left, right = np.split(pd.factorize(both)[0], [len(self.values)])
        left = left if self.codes is None else left[self.codes]
        right = right if other.codes is None else right[other.codes]
        present = self.series.notna().to_numpy() & other.series.notna().to_numpy()
        return _OPERATORS[sign](left, right) & present

    def check(self, literal: Literal) -> None:
        if self.kind not in (_kind(literal), "mixed values", "nothing"):
            advice = {
                "text": f"Put it in quotes: {text(literal)!r}.",
                "numbers": "Give a number, without quotes.",
                "booleans": "Give True or False, without quotes.",
            }
            raise InputError(f"{self.describe()}, which {literal!r} is not. {advice[self.kind]}")

    def describe(self) -> str:
        examples = listing(pd.unique(self.values[:100]).tolist()[:3])
        return f"Column {self.name!r} holds {self.kind} ({examples})"

    def unordered(self, sign: str) -> InputError:
        return InputError(f"{self.describe()}, which {sign} cannot order. Use == or in [...].")

    def warn_of_typos(self) -> None:
        if self.typos:
            advice = suggest(next(iter(self.typos)), map(text, self.values[:100_000]))
            warn(f"No sample's {self.name!r} is {listing(self.typos)}. {advice}")


def _comparable(literal: Literal, values: np.ndarray) -> Literal:
    """As floats, integers past 2^53 would round."""
    whole = values.dtype.kind in "iu" and isinstance(literal, float) and literal.is_integer()
    return int(literal) if whole else literal


def _exactly(literals: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Those of the literals that a column of this type can hold."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        literals = [int(x) for x in literals if limits.min <= x <= limits.max and x == int(x)]
    return np.array(literals, dtype)
