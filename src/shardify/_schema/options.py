"""Every option of a conversion, declared once for the CLI, the config file and `convert`.

This module imports nothing heavy, because `--help` is built from it.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from shardify._schema.errors import InputError, suggest


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return str(value)


def _texts(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(map(_text, items)))


def _pairs(value: Any) -> tuple[str, ...]:
    items = _texts(value)
    if not all(all(item.partition("=")) for item in items):
        raise ValueError("of the form NAME=VALUE")
    return items


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < float("inf"):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number, 0 or more")


def _whole(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", str(value)) or not least <= int(value) < 2**63:
            raise ValueError(f"a whole number, {least} or more")
        return int(value)

    return parse


def _amount(value: Any) -> float:
    number = _number(value)
    if number >= 1 and number % 1:
        raise ValueError("a fraction below 1, or a whole number of samples")
    return number


def _fraction(value: Any) -> float:
    if _number(value) > 1:
        raise ValueError("a fraction from 0 to 1, such as 0.2 for 20%")
    return _number(value)


def _size(least: str) -> Callable[[Any], int]:
    def to_bytes(value: Any) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
        if not match:
            return -1
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)

    def parse(value: Any) -> int:
        if to_bytes(value) < to_bytes(least):
            raise ValueError(f"a size such as 500MB or 2GB, and at least {least}")
        return to_bytes(value)

    return parse


def _choice(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def _text_or_number(value: Any) -> str:
    return str(value) if isinstance(value, int | float) else _text(value)


def _terms(value: Any) -> tuple[str, ...]:
    return _texts(str(value) if isinstance(value, int) else value)


def _blocks(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    parts = [str(part).strip() for part in parts]
    if len(parts) != 4 or not all(part.isdecimal() for part in parts) or not int(parts[0]):
        raise ValueError("four whole numbers, TRAIN,VAL,TEST,GAP, such as 8,1,1,0")
    return tuple(map(int, parts))


def _option(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    many = parse in (_texts, _pairs, _terms)
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "many": many}
    )


def _switch(text: str) -> Any:
    return _option(False, _flag, "", text)


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def pairs(items: tuple[str, ...]) -> dict[str, str]:
    """The NAME=VALUE items of an option, as a mapping."""
    return {name: value for name, _, value in (item.partition("=") for item in items)}


@dataclass(frozen=True)
class _Group:
    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if (
                value is None
                or value is option.default
                or (isinstance(value, list | tuple) and not value)
            ):
                value = option.default
            else:
                try:
                    value = option.metadata["parse"](value)
                except ValueError as error:
                    raise InputError(
                        f"{flag_of(option.name)} must be {error}, not {value!r}."
                    ) from None
            object.__setattr__(self, option.name, value)

    def _exclusive(self, name: str, *others: str) -> None:
        for other in others:
            if getattr(self, name) and getattr(self, other):
                raise InputError(f"{flag_of(name)} and {flag_of(other)} conflict. Give only one.")


FORMATS = ("h5ad", "zarr", "10x", "mtx", "npz", "sessions", "files", "webdataset")


@dataclass(frozen=True)
class ReadOptions(_Group):
    """Inputs"""

    from_: str | None = _option(
        None, _choice(*FORMATS), "FORMAT", f"Force the format: {', '.join(FORMATS)}."
    )
    counts: str | None = _option(
        None, _text, "X|raw|LAYER", "The matrix to convert. Default: the first that holds counts."
    )
    gene_ids: str | None = _option(None, _text, "COL", "The var column that holds gene ids.")
    obsm: tuple[str, ...] = _option((), _texts, "KEY", "Also store this obsm array.")
    layer: tuple[str, ...] = _option((), _texts, "NAME", "Also store this layer.")
    root: str | None = _option(None, _text, "DIR", "Where a file list's relative paths start.")
    lengths: tuple[str, ...] = _option(
        (), _pairs, "FIELD=LENGTHS", "Cut each row of an npz array to the length in another."
    )
    join: tuple[str, ...] = _option(
        (), _pairs, "SIGNAL=FILE", "Join a signal from a file beside each session."
    )
    allow_pickle: bool = _switch("Let --join read pickles, which can run code.")
    skip_bad: bool = _switch("Leave out unreadable input files, and list them.")


@dataclass(frozen=True)
class LabelOptions(_Group):
    """Labels"""

    label: tuple[str, ...] = _option(
        (), _texts, "COL", "The obs column that gives the class. Repeat for a joint class."
    )
    no_label: bool = _switch("Put every sample in one class.")
    labels: str | None = _option(None, _text, "FILE", "Join a table to obs on the sample's name.")
    rename_labels: str | None = _option(None, _text, "FILE", "A table of old and new labels.")
    hierarchy: tuple[str, ...] = _option(
        (), _pairs, "COL=FILE", "A column's hierarchy: an OBO file or a child-parent table."
    )
    no_ontology: bool = _switch("Do not look ontology ids up.")
    add_term: tuple[str, ...] = _option(
        (), _texts, "TERM", "Add a grouping term that no cell carries to its hierarchy."
    )
    roll_up: tuple[str, ...] = _option(
        (), _terms, "TERM|N", "Merge classes into these ancestors, or until each has N samples."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("no_label", "label", "rename_labels", "roll_up")


@dataclass(frozen=True)
class GeneOptions(_Group):
    """Genes"""

    genes: str | None = _option(
        None,
        _text_or_number,
        "WHICH",
        "union (default), intersection, the share of files that measure a gene, or a FILE.",
    )
    like: str | None = _option(
        None, _text, "PATH", "Take genes, classes and encoders from a shard set or a saved schema."
    )
    gene_positions: tuple[str, ...] = _option(
        (), _texts, "FILE", "A GTF, GFF3, BED or table of positions. One for each organism."
    )
    position_tolerance: int = _option(
        10_000, _whole(0), "BASES", "The gap that opens a new position bin. Default: 10000."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("like", "genes")


@dataclass(frozen=True)
class FilterOptions(_Group):
    """Filters"""

    where: str | None = _option(None, _text, "EXPR", "Keep samples whose obs satisfy this.")
    min_genes: int | None = _option(None, _whole(0), "N", "Drop cells with fewer genes.")
    min_counts: float | None = _option(None, _number, "N", "Drop cells with a lower total.")
    max_mito: float | None = _option(
        None, _fraction, "FRACTION", "Drop cells with a larger mitochondrial share."
    )
    min_class_size: int | None = _option(None, _whole(1), "N", "Drop smaller classes.")
    max_per_class: int | None = _option(None, _whole(1), "N", "Keep a random N of larger classes.")


@dataclass(frozen=True)
class SplitOptions(_Group):
    """Splits"""

    val: float | None = _option(None, _amount, "N", "Validation: a fraction below 1, else a count.")
    test: float | None = _option(None, _amount, "N", "Test: a fraction below 1, else a count.")
    split_by: tuple[str, ...] = _option(
        (), _texts, "COL", "Keep each group of this column (or _source) in one split."
    )
    test_by: tuple[str, ...] = _option((), _texts, "COL", "The test split's own grouping.")
    val_where: str | None = _option(None, _text, "EXPR", "Hold these samples out for validation.")
    test_where: str | None = _option(None, _text, "EXPR", "Hold these samples out for test.")
    split_column: str | None = _option(None, _text, "COL", "Take the splits from this column.")
    split_blocks: tuple[int, ...] | None = _option(
        None, _blocks, "TRAIN,VAL,TEST,GAP", "Repeat blocks of these lengths along each input."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        others = ("val", "test", "split_by", "test_by", "val_where", "test_where")
        self._exclusive("split_column", "split_blocks", *others)
        self._exclusive("split_blocks", *others)
        self._exclusive("val", "val_where")
        self._exclusive("test", "test_where")


@dataclass(frozen=True)
class OutputOptions(_Group):
    """Output"""

    encoding: str | None = _option(
        None,
        _choice("plain", "packed"),
        "plain|packed",
        "plain (default) needs no decoder; packed is a third of the size.",
    )
    shard_size: int = _option(
        256_000_000, _size("10KB"), "SIZE", "The largest tar. Default: 256MB."
    )
    seed: int = _option(0, _whole(0), "N", "Seeds the splits and the stored order. Default: 0.")


@dataclass(frozen=True)
class RunOptions(_Group):
    """Running"""

    overwrite: bool = _switch("Replace the shard set in OUT, once the new one is whole.")
    append: bool = _switch("Add the inputs to the shard set in OUT.")
    jobs: int | None = _option(None, _whole(1), "N", "Threads. Default: every usable core.")
    memory: int = _option(2_000_000_000, _size("500MB"), "SIZE", "The budget. Default: 2GB.")
    tmp: str | None = _option(None, _text, "DIR", "Where to spill. Default: inside OUT.")
    scheduler: str | None = _option(None, _text, "ADDRESS", "Run on this Dask scheduler.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("overwrite", "append")


@dataclass(frozen=True)
class Options:
    """All groups. Only `run` has no bearing on the bytes that are written."""

    read: ReadOptions = field(default_factory=ReadOptions)
    labels: LabelOptions = field(default_factory=LabelOptions)
    genes: GeneOptions = field(default_factory=GeneOptions)
    filters: FilterOptions = field(default_factory=FilterOptions)
    splits: SplitOptions = field(default_factory=SplitOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)

    @classmethod
    def groups(cls) -> Iterator[tuple[str, Any]]:
        return ((group.name, group.default_factory) for group in fields(cls))

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {option.name: option for _, group in cls.groups() for option in fields(group)}

    @classmethod
    def of(cls, **flat: Any) -> "Options":
        """Build from options by their own names, as `convert` takes them."""
        for name in flat.keys() - cls.declared().keys():
            raise InputError(f"There is no option {name!r}. {suggest(name, cls.declared())}")
        return cls(
            **{
                name: group(**{o.name: flat[o.name] for o in fields(group) if o.name in flat})
                for name, group in cls.groups()
            }
        )

    def flat(self, *, run: bool = True) -> dict[str, Any]:
        """The inverse of `of`, fit for JSON."""
        groups = [getattr(self, name) for name, _ in self.groups() if run or name != "run"]
        values = {o.name: getattr(group, o.name) for group in groups for o in fields(group)}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}
