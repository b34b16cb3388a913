"""Chooses the obs columns that give the class. `classes.py` then reads the labels from them."""

import re
from collections.abc import Sequence
from contextlib import suppress

import pandas as pd

from shardify._core.errors import InputError, listing, note
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.inherited import Inherited
from shardify._resolve.labels.classes import MAX_CLASSES
from shardify._resolve.labels.obs_tables import join_obs_tables
from shardify._resolve.labels.stored_classes import with_stored_classes
from shardify._resolve.labels.tables import join_table
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._resolve.options import ResolveOptions
from shardify._sources.base import Source
from shardify._tables.block_table import BlockTable
from shardify._tables.expressions import Expression
from shardify._tables.user_tables import fold
from shardify._tables.values import text_of

# Column names are compared in lower case and without punctuation. Better names come first.
_CELL_TYPE_NAMES = ("celltype", "celltypes", "celltypeontologytermid")
_LIKELY = ("celltype", "label|annot|class|ident", "type|cluster|leiden|louvain|group")
_UNLIKELY = "donor|patient|sample|batch|sex|organism|assay|suspension|tissuetype|primary|split"
_MAX_CANDIDATES_SHOWN = 12


class NoLabelError(InputError):
    """No label was named, and no column is the obvious one.

    Attributes:
        candidates: The columns that could be the label, best first.
    """

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = tuple(candidates)


def choose_label(
    samples: InputSamples,
    sources: Sequence[Source],
    options: ResolveOptions,
    inherited: Inherited,
    problems: Problems,
    diagnostics: Diagnostics,
) -> tuple[InputSamples, tuple[str, ...], InputSamples]:
    """Return the samples with `--labels` and each `--obs-table` joined, and the label's columns.

    A label of no columns puts every sample in one class. The third result is the samples to read
    the classes from, in which those of a shard set have their stored classes.
    """
    given, previous = options.labels, inherited.schema
    label = given.label or (previous.label if previous and not given.no_label else ())
    kept_label = None
    if not (previous or given.label or given.no_label):
        with problems.tolerated():
            label = (kept_label := inherited.kept.label()) or ()
    before = samples.obs
    other_columns, joined = _columns_of_other_options(options), list[str]()
    if given.labels:
        with problems.tolerated():
            samples, joined = join_table(samples, given.labels, label, other_columns, diagnostics)
    samples = join_obs_tables(
        samples, given, label, other_columns, inherited, problems, diagnostics
    )
    if previous is not None:
        _require_inherited_label(label, previous.label, inherited)
    elif not label and not given.no_label and kept_label is None:
        with problems.tolerated():
            label = _guess_label(samples, sources, [c for c in joined if c not in other_columns])
    tables = diagnostics.findings.get("obs_tables", ())
    joined += [column for table in tables for column in table["columns"]]
    origins = inherited.kept.with_label(label)
    labelled = with_stored_classes(samples, before, sources, origins, label, joined, diagnostics)
    if inherited.frozen and not given.label:
        # Inputs that are converted `--like` a model are often unlabelled.
        for column in label:
            if lacking := [samples.names[source] for source in labelled.sources_without(column)]:
                diagnostics.note(
                    f"There is no obs column {column!r} in {listing(lacking, 3)}, so the label "
                    "there is -1."
                )
    else:
        labelled.require(label, "the label", problems)
    return samples, label, labelled


def _columns_of_other_options(options: ResolveOptions) -> list[str]:
    """Return the obs columns that filters, splits and `--obs-table` refer to."""
    splits = options.splits
    columns = [*splits.split_by, *splits.test_by, *filter(None, [splits.split_column])]
    columns += [column for column, _ in options.labels.obs_tables]
    for text in filter(None, (options.filters.where, splits.val_where, splits.test_where)):
        with suppress(InputError):  # A bad expression is reported where it is evaluated.
            columns += Expression(text).columns
    return columns


def _require_inherited_label(
    label: tuple[str, ...], old: tuple[str, ...], inherited: Inherited
) -> None:
    """An append must keep the label. `--like` allows as many other columns, or `--no-label`."""
    if label == old or (inherited.frozen and len(label) == len(old)):
        return
    if inherited.appending or label:
        theirs = f"the label {listing(old)}" if old else "no label"
        raise InputError(
            f"The {inherited.name} has {theirs}, so these inputs cannot have "
            f"{listing(label) or 'none'}. Leave out {'--label' if label else '--no-label'}."
        )


def _guess_label(
    samples: InputSamples, sources: Sequence[Source], joined: Sequence[str]
) -> tuple[str, ...]:
    """Try the `joined` columns of `--labels`, the sources' own label, then a cell type column."""
    label = tuple(joined) if len(joined) == 1 else _cell_type_column(samples, joined)
    label = (
        label or _sources_label(samples, sources) or _cell_type_column(samples, samples.obs.columns)
    )
    if not label:
        raise _no_label_error(samples)
    note(f"Label: {listing(label)}. To choose another, give --label.")
    return label


def _sources_label(samples: InputSamples, sources: Sequence[Source]) -> tuple[str, ...]:
    defaults = {
        tuple(samples.renamed(number, column) for column in source.default_label()): source.name
        for number, source in reversed(list(enumerate(sources)))
    }
    defaults.pop((), None)
    if len(defaults) > 1:
        each = "; ".join(f"{listing(label)} in {name}" for label, name in defaults.items())
        raise InputError(f"The inputs' own labels differ: {each}. Choose one with --label.")
    return next(iter(defaults), ())


def _cell_type_column(samples: InputSamples, columns: Sequence[str]) -> tuple[str, ...]:
    """Return the best cell type column, or none if there is none or two are equally good.

    A column that all sources have beats one with a better name that some sources lack.
    """
    ranks = {
        c: (bool(samples.sources_without(c)), _CELL_TYPE_NAMES.index(fold(c)), c != "cell_type")
        for c in columns
        if fold(c) in _CELL_TYPE_NAMES and len(samples.obs.texts(c))
    }
    best = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    tied = len(best) > 1 and not samples.sources_without(best[0])
    return () if tied else tuple(best[:1])


def _no_label_error(samples: InputSamples) -> NoLabelError:
    """Build the error that lists the columns that could be the label, best first."""
    counts = {
        str(column): count
        for column in samples.obs.columns
        if column not in OWN_COLUMNS and (count := _count_classes(samples.obs, column))
    }
    if len(samples.names) > 1:
        counts["_source"] = len(samples.names)

    def rank(column: str) -> tuple[bool, bool, bool, int, bool]:
        name = fold(column)
        likely = next((i for i, p in enumerate(_LIKELY) if re.search(p, name)), len(_LIKELY))
        numeric = pd.api.types.is_numeric_dtype(samples.obs.dtype(column))
        unlikely = bool(re.search(_UNLIKELY, name))
        return counts[column] == 1, bool(samples.sources_without(column)), unlikely, likely, numeric

    candidates = sorted(counts, key=rank)
    subject = f"{samples.names[0]} has" if len(samples.names) == 1 else "The inputs have"
    if not candidates:
        return NoLabelError(
            f"{subject} no obs column that could be the label. Give --no-label for one class, "
            "or join a table with --labels FILE and name its column with --label."
        )
    shown = candidates[:_MAX_CANDIDATES_SHOWN]
    lines = [f"  {c:<{max(map(len, shown))}}  {counted(counts[c], 'class')}" for c in shown]
    if len(candidates) > len(shown):
        lines.append(f"  and {len(candidates) - len(shown):,} more")
    return NoLabelError(
        f"{subject} no obvious label column. Name one with --label, or give --no-label for one "
        "class. The candidates are:\n" + "\n".join(lines),
        candidates,
    )


def _count_classes(obs: BlockTable, column: str) -> int:
    """Return how many classes a column would give, or 0 if it holds measurements or names."""
    dtype, classes = obs.dtype(column), set[str]()
    for block in obs.column_blocks(column):
        if dtype.kind in "cmM" or (dtype.kind == "f" and (block % 1 > 0).any()):
            return 0
        classes.update(text_of(block).categories)
        if len(classes) > MAX_CLASSES:
            return 0
    count = len(classes)
    categorical = isinstance(dtype, pd.CategoricalDtype) and count < len(obs)
    return count if categorical or count <= max(len(obs) // 2, 2) else 0
