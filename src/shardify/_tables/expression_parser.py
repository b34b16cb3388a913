"""The grammar of filter expressions: text in, a tree out. Nothing is ever handed to Python."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from shardify._core.errors import InputError

MAX_LENGTH = 1_000_000
MAX_DEPTH = 64

Literal = str | bool | int | float


@dataclass(frozen=True)
class Name:
    """A column. As a condition of its own, it must hold booleans."""

    column: str


@dataclass(frozen=True)
class Compare:
    column: str
    operator: str
    other: Name | Literal


@dataclass(frozen=True)
class Among:
    column: str
    literals: tuple[Literal, ...]


@dataclass(frozen=True)
class Missing:
    column: str


@dataclass(frozen=True)
class Not:
    part: "Node"


@dataclass(frozen=True)
class Join:
    word: str
    parts: tuple["Node", ...]


Node = Name | Compare | Among | Missing | Not | Join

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
_SIGNS = {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_KEYWORDS = ("and", "or", "not", "in", "is")
_NOTHING = ("missing", "none", "null", "nan", "na")
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_STRAYS = {
    "=": "Write == to compare.",
    **dict.fromkeys("'\"`", "This quote is never closed."),
    **dict.fromkeys("‘’“”", "Use straight quotes."),
}


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse(text: str) -> tuple[Node, tuple[str, ...]]:
    """The tree, and the columns that it names."""
    if len(text) > MAX_LENGTH:
        raise InputError(
            f"An expression may have {MAX_LENGTH:,} characters, and this has {len(text):,}. "
            "Put the choice in a column, with --labels FILE."
        )
    parser = _Parser(text)
    tree = parser.either(0)
    if parser.token.kind != "end":
        parser.fail(
            "Expected 'and', 'or' or the end. Put text in quotes, odd names in `backticks`."
        )
    return tree, tuple(parser.columns)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: dict[str, None] = {}
        self.tokens = self.scan()
        self.token = next(self.tokens)

    def scan(self) -> Iterator[_Token]:
        at = 0
        while at < len(self.text):
            match = _TOKEN.match(self.text, at)
            if not match:
                advice = "Put text in quotes, and an odd column name in `backticks`."
                self.fail(_STRAYS.get(self.text[at], advice), at)
            kind, word = match.lastgroup, match[0]
            if kind == "sign":
                yield _Token(_SIGNS.get(word, word), word, at)
            elif kind:
                yield _Token(word.lower() if word.lower() in _KEYWORDS else kind, word, at)
            at = match.end()
        yield _Token("end", "", at)

    def fail(self, advice: str, at: int | None = None) -> NoReturn:
        at = self.token.start if at is None else at
        start = max(0, at - 60)
        shown = re.sub(r"\s", " ", self.text[start : at + 30])
        raise InputError(
            f"Cannot read the expression at character {at + 1}. {advice}\n"
            f"  {shown}\n  {' ' * (at - start)}^"
        )

    def take(self, *kinds: str) -> _Token | None:
        token = self.token
        if token.kind not in kinds:
            return None
        self.token = next(self.tokens)
        return token

    def joined(self, word: str, part: Callable[[int], Node], depth: int) -> Node:
        parts = [part(depth)]
        while self.take(word):
            parts.append(part(depth))
        return Join(word, tuple(parts)) if len(parts) > 1 else parts[0]

    def either(self, depth: int) -> Node:
        return self.joined("or", self.both, depth)

    def both(self, depth: int) -> Node:
        return self.joined("and", self.condition, depth)

    def condition(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            self.fail(f"It may nest {MAX_DEPTH} deep. Use fewer brackets.")
        if self.take("not"):
            return Not(self.condition(depth + 1))
        if self.take("("):
            inner = self.either(depth + 1)
            if not self.take(")"):
                self.fail("Expected 'and', 'or' or ')'.")
            return inner
        start = self.token.start
        left = self.operand()
        if self.token.kind in _MIRRORED:
            return self.chain(left)
        if not isinstance(left, Name):
            self.fail(
                "A condition starts with a column, whose name is bare or in `backticks`.", start
            )
        if self.take("is"):
            negated = self.take("not")
            if self.token.text.lower() not in _NOTHING:
                self.fail("Write 'is missing' or 'is not missing', or compare with ==.")
            self.take("word")
            return Not(Missing(left.column)) if negated else Missing(left.column)
        negated = self.take("not")
        if self.take("in"):
            among = Among(left.column, self.literals())
            return Not(among) if negated else among
        if negated:
            self.fail("Expected 'in'.")
        return left

    def chain(self, left: Name | Literal) -> Node:
        links: list[Node] = []
        while sign := self.take(*_MIRRORED):
            right = self.operand()
            if isinstance(left, Name):
                links.append(Compare(left.column, sign.kind, right))
            elif isinstance(right, Name):
                links.append(Compare(right.column, _MIRRORED[sign.kind], left))
            else:
                self.fail("One side must be a column, bare or in `backticks`.", sign.start)
            left = right
        return Join("and", tuple(links)) if len(links) > 1 else links[0]

    def operand(self) -> Name | Literal:
        kind, text, _ = self.token
        if text == "None":
            self.fail("Write 'is missing' or 'is not missing'.")
        if kind not in ("word", "column") or text.lower() in ("true", "false"):
            return self.literal("Expected a column, a number, or text in quotes.")
        self.take(kind)
        column = text[1:-1].replace("``", "`") if kind == "column" else text
        self.columns[column] = None
        return Name(column)

    def literals(self) -> tuple[Literal, ...]:
        opening = self.take("[", "(")
        if not opening:
            self.fail("Expected a list, such as ['a', 'b'].")
        closing = "]" if opening.kind == "[" else ")"
        items = []
        while not self.take(closing):
            items.append(self.literal(f"Expected a number, text in quotes or '{closing}'."))
            if not self.take(",") and self.token.kind != closing:
                self.fail(f"Expected ',' or '{closing}'.")
        return tuple(items)

    def literal(self, advice: str) -> Literal:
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
