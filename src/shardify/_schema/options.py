"""Every option of a conversion, declared once for the CLI, the config file and `convert`.

This module imports nothing heavy, because `--help` is built from it.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from shardify._schema import parsers
from shardify._schema.errors import InputError, suggest


def _option(default: Any, parse: Callable[[Any], Any], metavar: str, text: str) -> Any:
    many = parse in (parsers.texts, parsers.assignments, parsers.terms)
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "many": many}
    )


def _switch(text: str) -> Any:
    return _option(False, parsers.flag, "", text)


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
        None, parsers.choice(*FORMATS), "FORMAT", f"Force the format: {', '.join(FORMATS)}."
    )
    counts: str | None = _option(
        None,
        parsers.text,
        "X|raw|LAYER",
        "The matrix to convert. Default: the first that holds counts.",
    )
    gene_ids: str | None = _option(None, parsers.text, "COL", "The var column that holds gene ids.")
    obsm: tuple[str, ...] = _option((), parsers.texts, "KEY", "Also store this obsm array.")
    layer: tuple[str, ...] = _option((), parsers.texts, "NAME", "Also store this layer.")
    root: str | None = _option(
        None, parsers.text, "DIR", "Where a file list's relative paths start."
    )
    lengths: tuple[str, ...] = _option(
        (),
        parsers.assignments,
        "FIELD=LENGTHS",
        "Cut each row of an npz array to the length in another. FIELD=none keeps whole rows.",
    )
    join: tuple[str, ...] = _option(
        (), parsers.assignments, "SIGNAL=FILE", "Join a signal from a file beside each session."
    )
    allow_pickle: bool = _switch("Let --join read pickles, which can run code.")
    skip_bad: bool = _switch("Leave out unreadable input files, and list them.")


@dataclass(frozen=True)
class LabelOptions(_Group):
    """Labels"""

    label: tuple[str, ...] = _option(
        (), parsers.texts, "COL", "The obs column that gives the class. Repeat for a joint class."
    )
    no_label: bool = _switch("Put every sample in one class.")
    labels: str | None = _option(
        None, parsers.text, "FILE", "Join a table to obs on the sample's name."
    )
    rename_labels: str | None = _option(
        None, parsers.text, "FILE", "A table of old and new labels."
    )
    hierarchy: tuple[str, ...] = _option(
        (),
        parsers.assignments,
        "COL=FILE",
        "A column's hierarchy: an OBO file or a child-parent table.",
    )
    no_ontology: bool = _switch("Do not look ontology ids up.")
    add_term: tuple[str, ...] = _option(
        (), parsers.texts, "TERM", "Add a grouping term that no cell carries to its hierarchy."
    )
    roll_up: tuple[str, ...] = _option(
        (),
        parsers.terms,
        "TERM|N",
        "Merge classes into these ancestors, or until each has N samples.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("no_label", "label", "rename_labels", "roll_up")


@dataclass(frozen=True)
class GeneOptions(_Group):
    """Genes"""

    genes: str | None = _option(
        None,
        parsers.text_or_number,
        "WHICH",
        "union (default), intersection, the share of files that measure a gene, or a FILE.",
    )
    like: str | None = _option(
        None,
        parsers.text,
        "PATH",
        "Take genes, classes and encoders from a shard set or a saved schema.",
    )
    gene_positions: tuple[str, ...] = _option(
        (), parsers.texts, "FILE", "A GTF, GFF3, BED or table of positions. One for each organism."
    )
    position_tolerance: int = _option(
        10_000, parsers.whole(0), "BASES", "The gap that opens a new position bin. Default: 10000."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("like", "genes")


@dataclass(frozen=True)
class FilterOptions(_Group):
    """Filters"""

    where: str | None = _option(None, parsers.text, "EXPR", "Keep samples whose obs satisfy this.")
    min_genes: int | None = _option(None, parsers.whole(0), "N", "Drop cells with fewer genes.")
    min_counts: float | None = _option(None, parsers.number, "N", "Drop cells with a lower total.")
    max_mito: float | None = _option(
        None, parsers.fraction, "FRACTION", "Drop cells with a larger mitochondrial share."
    )
    min_class_size: int | None = _option(None, parsers.whole(1), "N", "Drop smaller classes.")
    max_per_class: int | None = _option(
        None, parsers.whole(1), "N", "Keep a random N of larger classes."
    )


@dataclass(frozen=True)
class SplitOptions(_Group):
    """Splits"""

    val: float | None = _option(
        None, parsers.amount, "N", "Validation: a fraction below 1, else a count."
    )
    test: float | None = _option(
        None, parsers.amount, "N", "Test: a fraction below 1, else a count."
    )
    split_by: tuple[str, ...] = _option(
        (), parsers.texts, "COL", "Keep each group of this column (or _source) in one split."
    )
    test_by: tuple[str, ...] = _option((), parsers.texts, "COL", "The test split's own grouping.")
    val_where: str | None = _option(
        None, parsers.text, "EXPR", "Hold these samples out for validation."
    )
    test_where: str | None = _option(None, parsers.text, "EXPR", "Hold these samples out for test.")
    split_column: str | None = _option(
        None, parsers.text, "COL", "Take the splits from this column."
    )
    split_blocks: tuple[int, ...] | None = _option(
        None,
        parsers.blocks,
        "TRAIN,VAL,TEST,GAP",
        "Repeat blocks of these lengths along each input.",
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
        parsers.choice("plain", "packed"),
        "plain|packed",
        "plain (default) needs no decoder; packed is a third of the size.",
    )
    shard_size: int = _option(
        256_000_000, parsers.size("10KB"), "SIZE", "The largest tar. Default: 256MB."
    )
    seed: int = _option(
        0, parsers.whole(0), "N", "Seeds the splits and the stored order. Default: 0."
    )


@dataclass(frozen=True)
class RunOptions(_Group):
    """Running"""

    overwrite: bool = _switch("Replace the shard set in OUT, once the new one is whole.")
    append: bool = _switch("Add the inputs to the shard set in OUT.")
    jobs: int | None = _option(None, parsers.whole(1), "N", "Threads. Default: every usable core.")
    memory: int = _option(2_000_000_000, parsers.size("500MB"), "SIZE", "The budget. Default: 2GB.")
    tmp: str | None = _option(None, parsers.text, "DIR", "Where to spill. Default: inside OUT.")
    scheduler: str | None = _option(None, parsers.text, "ADDRESS", "Run on this Dask scheduler.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("overwrite", "append")


@dataclass(frozen=True)
class Options:
    """All groups. Only `run` has no bearing on the bytes that are written.

    `inherited_files` is not an option. It lists the paths that an append took from the shard set's
    record and not from its own command, and which may therefore be missing or out of date.
    """

    read: ReadOptions = field(default_factory=ReadOptions)
    labels: LabelOptions = field(default_factory=LabelOptions)
    genes: GeneOptions = field(default_factory=GeneOptions)
    filters: FilterOptions = field(default_factory=FilterOptions)
    splits: SplitOptions = field(default_factory=SplitOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)
    inherited_files: tuple[str, ...] = ()

    @classmethod
    def groups(cls) -> Iterator[tuple[str, Any]]:
        return ((g.name, g.default_factory) for g in fields(cls) if g.name != "inherited_files")

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {option.name: option for _, group in cls.groups() for option in fields(group)}

    @classmethod
    def of(cls, *, inherited_files: Any = (), **flat: Any) -> "Options":
        """Build from options by their own names, as `convert` takes them."""
        for name in sorted(flat.keys() - cls.declared().keys()):
            raise InputError(f"There is no option {name!r}. {suggest(name, cls.declared())}")
        return cls(
            inherited_files=tuple(inherited_files),
            **{
                name: group(**{o.name: flat[o.name] for o in fields(group) if o.name in flat})
                for name, group in cls.groups()
            },
        )

    def flat(self, *, run: bool = True) -> dict[str, Any]:
        """The inverse of `of`, fit for JSON."""
        groups = [getattr(self, name) for name, _ in self.groups() if run or name != "run"]
        values = {o.name: getattr(group, o.name) for group in groups for o in fields(group)}
        if self.inherited_files:
            values["inherited_files"] = self.inherited_files
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def files(self) -> list[str]:
        """The tables, annotations and schemas that options name, and that exist."""
        labels, genes = self.labels, self.genes
        named = [labels.labels, labels.rename_labels, genes.like, *genes.gene_positions]
        named += pairs(labels.hierarchy).values()
        if (genes.genes or "").lower() not in ("union", "intersection"):
            named.append(genes.genes)
        return [name for name in named if name and os.path.exists(_absolute(name))]  # noqa: PTH110

    def anchored(self) -> "Options":
        """With `files` as absolute paths."""
        paths, flat = {name: _absolute(name) for name in self.files()}, self.flat()
        for name in ("labels", "rename_labels", "like", "genes"):
            flat[name] = paths.get(flat[name], flat[name])
        flat["gene_positions"] = [paths.get(name, name) for name in self.genes.gene_positions]
        hierarchy = pairs(self.labels.hierarchy)
        flat["hierarchy"] = {column: paths.get(name, name) for column, name in hierarchy.items()}
        return Options.of(**flat)


def _absolute(name: str) -> str:
    """No shell expands a `~` that comes from Python, a config file or COL=FILE."""
    return str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111


def overlaid(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """The options `over`, and those `under` that they neither repeat nor conflict with."""
    Options.of(**over)
    merged = dict(over)
    for name, value in under.items():
        with contextlib.suppress(InputError):
            if name not in over:
                Options.of(**merged, **{name: value})
                merged[name] = value
    return merged
