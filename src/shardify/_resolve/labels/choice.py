"""Which obs columns give the class."""

import re
from collections.abc import Sequence

import pandas as pd

from shardify._core.errors import InputError, listing, note
from shardify._core.units import counted
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._resolve.options import LabelOptions
from shardify._schema.encoders import text_of
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._tables.user_tables import fold

_OBVIOUS = ("celltype", "celltypes", "celltypeontologytermid")
_LIKELY = ("celltype", "label|annot|class|ident", "type|cluster|leiden|louvain|group")
_UNLIKELY = "donor|patient|sample|batch|sex|organism|assay|suspension|tissuetype|primary|split"
_SHOWN = 12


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
    options: LabelOptions,
    previous: Schema | None,
    joined: Sequence[str],
) -> tuple[str, ...]:
    """The label's columns, or none for one class.

    Args:
        joined: The columns that `--labels` brought, and that no other option names.
    """
    if options.label or options.no_label:
        return options.label
    if previous is not None:
        return previous.label
    label = tuple(joined) if len(joined) == 1 else _obvious(samples, joined)
    label = label or _of_sources(sources) or _obvious(samples, list(samples.obs.columns))
    if not label:
        raise _no_label(samples)
    note(f"Label: {listing(label)}. To choose another, give --label.")
    return label


def _of_sources(sources: Sequence[Source]) -> tuple[str, ...]:
    defaults = {tuple(source.default_label()): source.name for source in reversed(sources)}
    defaults.pop((), None)
    if len(defaults) > 1:
        each = "; ".join(f"{listing(label)} in {name}" for label, name in defaults.items())
        raise InputError(f"The inputs' own labels differ: {each}. Choose one with --label.")
    return next(iter(defaults), ())


def _obvious(samples: InputSamples, columns: Sequence[str]) -> tuple[str, ...]:
    """A cell type column. One that all sources have beats a better spelling that some lack."""
    found = [
        (bool(samples.lacking(column)), _OBVIOUS.index(fold(column)), column != "cell_type", column)
        for column in columns
        if fold(column) in _OBVIOUS and len(text_of(samples.obs[column]).categories)
    ]
    best = [entry[-1] for entry in found if entry[:-1] == min(found)[:-1]]
    rivals = len(best) > 1 and not samples.lacking(best[0])
    return () if rivals else tuple(best[:1])


def _no_label(samples: InputSamples) -> NoLabelError:
    counts = {
        str(column): count
        for column, values in samples.obs.items()
        if column not in OWN_COLUMNS and (count := _classes(values))
    }
    if len(samples.names) > 1:
        counts["_source"] = len(samples.names)

    def rank(column: str) -> tuple[bool, bool, bool, int, bool]:
        name = fold(column)
        likely = next((i for i, p in enumerate(_LIKELY) if re.search(p, name)), len(_LIKELY))
        numeric = pd.api.types.is_numeric_dtype(samples.obs[column])
        unlikely = bool(re.search(_UNLIKELY, name))
        return counts[column] == 1, bool(samples.lacking(column)), unlikely, likely, numeric

    candidates = sorted(counts, key=rank)
    subject = f"{samples.names[0]} has" if len(samples.names) == 1 else "The inputs have"
    if not candidates:
        return NoLabelError(
            f"{subject} no obs column that could be the label. Give --no-label for one class, "
            "or join a table with --labels FILE and name its column with --label."
        )
    shown = candidates[:_SHOWN]
    lines = [f"  {c:<{max(map(len, shown))}}  {counted(counts[c], 'class')}" for c in shown]
    if len(candidates) > _SHOWN:
        lines.append(f"  and {len(candidates) - _SHOWN:,} more")
    return NoLabelError(
        f"{subject} no obvious label column. Name one with --label, or give --no-label for one "
        "class. The candidates are:\n" + "\n".join(lines),
        candidates,
    )


def _classes(values: pd.Series) -> int:
    """How many classes a column would give, or 0 where it holds measurements or names."""
    if values.dtype.kind in "cmM" or (values.dtype.kind == "f" and (values % 1 > 0).any()):
        return 0
    count = len(text_of(values).categories)
    declared = isinstance(values.dtype, pd.CategoricalDtype) and count < len(values)
    return count if declared or count <= max(len(values) // 2, 2) else 0
