"""The options that decide labels, genes, filters and splits.

Each is declared once, here, for the CLI, the config file and `convert`. A group's docstring is its
heading in `--help`.
"""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakValueDictionary

from shardify._core import parsers
from shardify._core.errors import InputError
from shardify._core.options import OptionGroup, declare_flag, declare_option, flag_of, pairs
from shardify._sources.options import ReadOptions

GIVEN_FRAMES: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""The DataFrames that callers gave as `obs_table`, by the names that stand for them in options."""


def _name_of_table(table: Any) -> Any:
    """Return a path unchanged. Name a DataFrame by its content, since options are saved as text."""
    pandas = sys.modules.get("pandas")  # A caller who has a DataFrame has imported it.
    if pandas is None or not isinstance(table, pandas.DataFrame):
        return table
    digest = hashlib.sha256(f"{list(table.dtypes)}{table.to_csv()}".encode()).hexdigest()
    name = f"<DataFrame {digest[:12]}>"
    GIVEN_FRAMES[name] = table
    return name


@dataclass(frozen=True)
class LabelOptions(OptionGroup):
    """Labels"""

    label: tuple[str, ...] = declare_option(
        (), parsers.texts, "COL", "The obs column that gives the class. Repeat for a joint class."
    )
    no_label: bool = declare_flag("Put every sample in one class.")
    labels: str | None = declare_option(
        None, parsers.text, "FILE", "Join a table to obs on the sample's name."
    )
    obs_table: tuple[str, ...] = declare_option(
        (), parsers.assignments, "COL=FILE", "Join a table to obs on this column."
    )
    obs_alias: tuple[str, ...] = declare_option(
        (), parsers.assignments, "OLD=NEW", "Rename an obs column in the inputs that have it."
    )
    rename_labels: str | None = declare_option(
        None, parsers.text, "FILE", "A table of old and new labels."
    )
    hierarchy: tuple[str, ...] = declare_option(
        (),
        parsers.assignments,
        "COL=FILE",
        "A column's hierarchy: an OBO file or a child-parent table.",
    )
    no_ontology: bool = declare_flag("Do not look ontology ids up.")
    add_term: tuple[str, ...] = declare_option(
        (), parsers.texts, "TERM", "Give a code to a grouping term that no sample has."
    )
    roll_up: tuple[str, ...] = declare_option(
        (),
        parsers.terms,
        "TERM|N",
        "Merge classes into these ancestors, or until each has N samples.",
    )

    def __post_init__(self) -> None:
        given: Any = self.obs_table
        if isinstance(given, Mapping):
            object.__setattr__(self, "obs_table", {c: _name_of_table(t) for c, t in given.items()})
        super().__post_init__()
        self._exclusive("no_label", "label", "rename_labels", "roll_up")
        if len(pairs(self.obs_alias)) < len(self.obs_alias):
            raise InputError("--obs-alias gives one column two new names. Keep one.")

    @property
    def obs_tables(self) -> list[tuple[str, str]]:
        """The column and the path of each `--obs-table`. Several may join on one column."""
        return [item.partition("=")[::2] for item in self.obs_table]


@dataclass(frozen=True)
class GeneOptions(OptionGroup):
    """Genes"""

    genes: str | None = declare_option(
        None,
        parsers.text_or_number,
        "WHICH",
        "union (default), intersection, the share of files that measure a gene, or a FILE.",
    )
    like: str | None = declare_option(
        None,
        parsers.text,
        "PATH",
        "Take genes, classes and encoders from a shard set or a saved schema.",
    )
    gene_map: str | None = declare_option(
        None, parsers.text, "FILE", "A table of old and new gene ids. Genes that meet are summed."
    )
    gene_positions: tuple[str, ...] = declare_option(
        (), parsers.texts, "FILE", "A GTF, GFF3, BED or table of positions. One for each organism."
    )
    position_tolerance: int = declare_option(
        10_000, parsers.whole(0), "BASES", "The gap that opens a new position bin. Default: 10000."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("like", "genes")


@dataclass(frozen=True)
class FilterOptions(OptionGroup):
    """Filters"""

    where: str | None = declare_option(
        None, parsers.text, "EXPR", "Keep samples whose obs satisfy this."
    )
    min_genes: int | None = declare_option(
        None, parsers.whole(0), "N", "Drop cells with fewer genes."
    )
    min_counts: float | None = declare_option(
        None, parsers.number, "N", "Drop cells with a lower total."
    )
    max_mito: float | None = declare_option(
        None, parsers.fraction, "FRACTION", "Drop cells with a larger mitochondrial share."
    )
    min_class_size: int | None = declare_option(
        None, parsers.whole(1), "N", "Drop smaller classes."
    )
    max_per_class: int | None = declare_option(
        None, parsers.whole(1), "N", "Keep a random N of larger classes."
    )

    @property
    def keeps_empty_cells(self) -> bool:
        return self.min_genes is None and self.min_counts is None

    @property
    def matrix_flags(self) -> list[str]:
        """The flags of the given filters that cannot be applied until the matrix is read."""
        names = ("min_genes", "min_counts", "max_mito")
        return [flag_of(name) for name in names if getattr(self, name) is not None]


@dataclass(frozen=True)
class SplitOptions(OptionGroup):
    """Splits"""

    val: float | None = declare_option(
        None, parsers.amount, "N", "Validation: a fraction below 1, else a count."
    )
    test: float | None = declare_option(
        None, parsers.amount, "N", "Test: a fraction below 1, else a count."
    )
    split_by: tuple[str, ...] = declare_option(
        (), parsers.texts, "COL", "Keep each group of this column (or _source) in one split."
    )
    test_by: tuple[str, ...] = declare_option(
        (), parsers.texts, "COL", "Like --split-by, for the test split only."
    )
    val_where: str | None = declare_option(
        None, parsers.text, "EXPR", "Hold these samples out for validation."
    )
    test_where: str | None = declare_option(
        None, parsers.text, "EXPR", "Hold these samples out for test."
    )
    train_where: str | None = declare_option(
        None, parsers.text, "EXPR", "Keep these samples, such as a screen's controls, in train."
    )
    combination_separator: str | None = declare_option(
        None, parsers.text, "TEXT", "Hold out the members of --split-by values such as A+B."
    )
    split_column: str | None = declare_option(
        None, parsers.text, "COL", "Take the splits from this column."
    )
    split_blocks: tuple[int, ...] | None = declare_option(
        None,
        parsers.blocks,
        "TRAIN,VAL,TEST,GAP",
        "Repeat blocks of these lengths along each input.",
    )

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(option.name for option in fields(cls))

    def __post_init__(self) -> None:
        super().__post_init__()
        others = ("val", "test", "split_by", "test_by", "val_where", "test_where")
        self._exclusive("split_column", "split_blocks", *others)
        self._exclusive("split_blocks", *others)
        self._exclusive("val", "val_where")
        self._exclusive("test", "test_where")


@dataclass(frozen=True)
class ResolveOptions:
    """The groups of options that the resolver reads.

    Two attributes are not options, and tell what an append took from the shard set's record and
    not from its own command. `inherited_files` lists such paths, which may be missing or out of
    date. `inherits_splits` says that there are split options, and that all are inherited.
    """

    read: ReadOptions = field(default_factory=ReadOptions)
    labels: LabelOptions = field(default_factory=LabelOptions)
    genes: GeneOptions = field(default_factory=GeneOptions)
    filters: FilterOptions = field(default_factory=FilterOptions)
    splits: SplitOptions = field(default_factory=SplitOptions)
    inherited_files: tuple[str, ...] = ()
    inherits_splits: bool = False

    def named_paths(self) -> list[tuple[str, str]]:
        """Return `(option, path)` for each file or folder that an option names. It need not exist.

        The value of `--genes` is listed unless it is a keyword, so it may be a number.
        """
        labels, genes = self.labels, self.genes
        named: list[tuple[str, str | None]] = []
        named += [("hierarchy", path) for path in pairs(labels.hierarchy).values()]
        named += [("gene_positions", path) for path in genes.gene_positions]
        named += [("obs_table", path) for _, path in labels.obs_tables]
        named += [("rename_labels", labels.rename_labels), ("gene_map", genes.gene_map)]
        if (genes.genes or "").lower() not in ("union", "intersection"):
            named.append(("genes", genes.genes))
        named += [("labels", labels.labels), ("like", genes.like), ("var", self.read.var)]
        return [(option, path) for option, path in named if path]
