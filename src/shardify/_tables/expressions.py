"""Filter expressions over obs, such as `is_primary_data and assay not in ['Smart-seq2']`.

The parser turns the text into a function from columns to a row mask. The comparisons themselves
are in comparisons.py. No text is run as Python, and `ast` would not do as the parser: here keywords
have any case, names may be in backticks, and `&` binds less tightly than `==`. The grammar:

    any_of     = all_of ("or" all_of)*
    all_of     = condition ("and" condition)*
    condition  = "not" condition | "(" any_of ")" | operand (SIGN operand)+
               | column ["is" ["not"] "missing" | ["not"] "in" list]
    operand    = column | literal
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, suggest
from shardify._tables.comparisons import ComparedColumn, Literal, Synonyms

_MAX_LENGTH = 1_000_000
_MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""\s+
    | (?P<number> [-+]? (?: [0-9][0-9_]*+ \.? [0-9]*+ | \.[0-9]++ ) (?: [eE][-+]?[0-9]++ )? (?!\w) )
    | (?P<word> [^\W\d][\w.]*+ )
    | (?P<column> `(?: [^`]++ | `` )*+` )
    | (?P<text> "(?: [^"\\]++ | \\. )*+" | '(?: [^'\\]++ | \\. )*+' )
    | (?P<sign> [=!<>]= | && | \|\| | [<>()\[\],&|~!] )
    """,
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = ("and", "or", "not", "in", "is")
_KEYWORD_OF_SIGN = {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_WORDS_FOR_MISSING = ("missing", "none", "null", "nan", "na")
# Each comparison, and the one that means the same with its sides swapped.
_SWAPPED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ADVICE_FOR_CHARACTER = {
    "=": "Write == to compare.",
    **dict.fromkeys("'\"`", "This quote is never closed."),
    **dict.fromkeys("‘’“”", "Use straight quotes."),
}

_Condition = Callable[[Mapping[str, ComparedColumn]], np.ndarray]
"""A function that takes the columns by name, and returns a boolean for each row."""


class Expression:
    """A condition on the rows of a table. The constructor checks its syntax.

    Attributes:
        columns: The columns that it names, each once, in order.
    """

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_LENGTH:
            raise InputError(
                f"An expression may have {_MAX_LENGTH:,} characters, and this has {len(text):,}. "
                "Put the choice in a column, with --labels FILE or `shardify annotate`."
            )
        parser = _ExpressionParser(text)
        self._condition = parser.any_of(depth=0)
        if parser.token.kind != "end":
            parser.fail(
                "Expected 'and', 'or' or the end. Put text in quotes, odd names in `backticks`."
            )
        self.columns, self._text, self._places = tuple(parser.columns), text, parser.places

    def with_columns_renamed(self, new_names: Mapping[str, str]) -> str:
        """Return the expression's text, with other names for some of its columns."""
        text = self._text
        for column, token in reversed(self._places):
            if column in new_names:
                quoted = f"`{new_names[column].replace('`', '``')}`"
                text = text[: token.start] + quoted + text[token.start + len(token.text) :]
        return text

    def evaluate(
        self, frame: pd.DataFrame, encoders: Mapping[str, Synonyms] | None = None
    ) -> np.ndarray:
        """Return a boolean for each row. A column's encoder lets ontology ids stand for names."""
        (mask,) = self.evaluate_blocks([frame], encoders)
        return mask

    def evaluate_blocks(
        self, frames: Iterable[pd.DataFrame], encoders: Mapping[str, Synonyms] | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the result for each block of a table. After the last one, warn of typos once."""
        columns: dict[str, ComparedColumn] = {}
        for frame in frames:
            earlier = dict(columns)
            for name in self.columns:
                if name not in frame.columns:
                    raise InputError(
                        f"The expression names {name!r}, which is no obs column. "
                        f"{suggest(name, frame.columns)} If it is a value, put it in quotes."
                    )
                columns[name] = (
                    earlier[name].for_block(frame[name])
                    if earlier
                    else ComparedColumn(frame[name], (encoders or {}).get(name))
                )
            # A literal too large for a float32 column becomes infinite, and still compares right.
            with np.errstate(over="ignore"):
                mask = self._condition(columns)
            for name, before in earlier.items():  # A typo matches no value in any block.
                columns[name].typos = {t: None for t in before.typos if t in columns[name].typos}
            yield mask
        for column in columns.values():
            column.warn_of_typos()


class _Token(NamedTuple):
    """`kind` is the keyword or sign itself, or else `number`, `word`, `column`, `text` or `end`."""

    kind: str
    text: str
    start: int


class _Name(NamedTuple):
    """A column as an operand, as opposed to a text literal."""

    column: str


class _ExpressionParser:
    """A recursive descent parser. `token` is the next token, which has not been consumed yet."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: dict[str, None] = {}
        self.places: list[tuple[str, _Token]] = []
        self.tokens = self.tokenize()
        self.token = next(self.tokens)

    def tokenize(self) -> Iterator[_Token]:
        at = 0
        while at < len(self.text):
            match = _TOKEN.match(self.text, at)
            if not match:
                advice = "Put text in quotes, and an odd column name in `backticks`."
                self.fail(_ADVICE_FOR_CHARACTER.get(self.text[at], advice), at)
            kind, word = match.lastgroup, match[0]
            if kind == "sign":
                yield _Token(_KEYWORD_OF_SIGN.get(word, word), word, at)
            elif kind:
                yield _Token(word.lower() if word.lower() in _KEYWORDS else kind, word, at)
            at = match.end()
        yield _Token("end", "", at)

    def fail(self, advice: str, at: int | None = None) -> NoReturn:
        """Raise an error with a caret under character `at`, or else under the next token."""
        at = self.token.start if at is None else at
        start = max(0, at - 60)
        shown = re.sub(r"\s", " ", self.text[start : at + 30])
        raise InputError(
            f"Cannot read the expression at character {at + 1}. {advice}\n"
            f"  {shown}\n  {' ' * (at - start)}^"
        )

    def take(self, *kinds: str) -> _Token | None:
        """Consume and return the next token if it is of one of these kinds."""
        token = self.token
        if token.kind not in kinds:
            return None
        self.token = next(self.tokens)
        return token

    def any_of(self, depth: int) -> _Condition:
        parts = [self.all_of(depth)]
        while self.take("or"):
            parts.append(self.all_of(depth))
        return _combine(np.logical_or, parts)

    def all_of(self, depth: int) -> _Condition:
        parts = [self.condition(depth)]
        while self.take("and"):
            parts.append(self.condition(depth))
        return _combine(np.logical_and, parts)

    def condition(self, depth: int) -> _Condition:
        if depth > _MAX_DEPTH:
            self.fail(f"It may nest {_MAX_DEPTH} deep. Use fewer brackets.")
        if self.take("not"):
            inner = self.condition(depth + 1)
            return lambda columns: ~inner(columns)
        if self.take("("):
            inner = self.any_of(depth + 1)
            if not self.take(")"):
                self.fail("Expected 'and', 'or' or ')'.")
            return inner
        start = self.token.start
        left = self.operand()
        if self.token.kind in _SWAPPED:
            return self.comparisons(left)
        if not isinstance(left, _Name):
            self.fail(
                "A condition starts with a column, whose name is bare or in `backticks`.", start
            )
        has_is, negated = self.take("is"), bool(self.take("not"))
        if has_is:
            if self.token.text.lower() not in _WORDS_FOR_MISSING:
                self.fail("Write 'is missing' or 'is not missing', or compare with ==.")
            self.take("word")
            return lambda columns: columns[left.column].is_missing() ^ negated
        if self.take("in"):
            literals = self.literals()
            return lambda columns: columns[left.column].is_in(literals) ^ negated
        if negated:
            self.fail("Expected 'in'.")
        return lambda columns: columns[left.column].is_true()

    def comparisons(self, left: _Name | Literal) -> _Condition:
        """Parse the rest of `a < b`, or of a chain such as `a < b <= c`."""
        parts = []
        while sign := self.take(*_SWAPPED):
            right = self.operand()
            if isinstance(left, _Name):
                parts.append(_compare(left.column, sign.kind, right))
            elif isinstance(right, _Name):
                parts.append(_compare(right.column, _SWAPPED[sign.kind], left))
            else:
                self.fail("One side must be a column, bare or in `backticks`.", sign.start)
            left = right
        return _combine(np.logical_and, parts)

    def operand(self) -> _Name | Literal:
        kind, text, _ = self.token
        if text == "None":
            self.fail("Write 'is missing' or 'is not missing'.")
        if kind not in ("word", "column") or text.lower() in ("true", "false"):
            return self.literal("Expected a column, a number, or text in quotes.")
        column = text[1:-1].replace("``", "`") if kind == "column" else text
        self.places.append((column, self.token))
        self.take(kind)
        self.columns[column] = None
        return _Name(column)

    def literals(self) -> list[Literal]:
        opening = self.take("[", "(")
        if not opening:
            self.fail("Expected a list, such as ['a', 'b'].")
        closing = "]" if opening.kind == "[" else ")"
        items = []
        while not self.take(closing):
            items.append(self.literal(f"Expected a number, text in quotes or '{closing}'."))
            if not self.take(",") and self.token.kind != closing:
                self.fail(f"Expected ',' or '{closing}'.")
        return items

    def literal(self, advice: str) -> Literal:
        """Parse a literal, or fail with `advice` if the next token is something else."""
        kind, text, _ = self.token
        value: Literal
        if kind == "text":
            value = re.sub(r"""\\([\\'"])""", r"\1", text[1:-1])
        elif kind == "word" and text.lower() in ("true", "false"):
            value = text.lower() == "true"
        elif kind != "number":
            self.fail(advice)
        elif len(text) > 100:
            self.fail("A number may have 100 characters. Put it in quotes if it is a name.")
        else:
            value = (float if re.search("[.eE]", text) else int)(text.replace("_", ""))
        self.take(kind)
        return value


def _combine(operation: np.ufunc, parts: list[_Condition]) -> _Condition:
    return lambda columns: reduce(operation, (part(columns) for part in parts))


def _compare(name: str, sign: str, other: _Name | Literal) -> _Condition:
    if sign == "!=":  # The exact opposite of ==, so it holds where a value is missing.
        return lambda columns: ~_compare(name, "==", other)(columns)
    if isinstance(other, _Name):
        return lambda columns: columns[name].compare_with_column(sign, columns[other.column])
    return lambda columns: columns[name].compare_with_literal(sign, other)
