"""Turns the values of the label's columns into class names and class codes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.blocks import count_codes, row_blocks
from shardify._core.errors import InputError, listing
from shardify._core.placeholders import is_placeholder
from shardify._core.units import by_number, counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.inherited import Inherited
from shardify._resolve.labels.tables import read_renames, report_renames
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import LabelOptions
from shardify._resolve.outcome import Assignment
from shardify._schema.classes import UNKNOWN, ClassName, name_parts
from shardify._schema.schema import Schema
from shardify._tables.values import text_of

ONE_CLASS = "all"
MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Labels:
    """Each sample's class, as an int32 code into `names`, or -1. Some names may be unused."""

    codes: np.ndarray
    names: Sequence[ClassName]

    def only(self, mask: np.ndarray) -> "Labels":
        """Return a copy in which the rows outside `mask` have no label."""
        return Labels(np.where(mask, self.codes, np.int32(UNKNOWN)), self.names)

    def sizes(self) -> np.ndarray:
        return count_codes(self.codes, len(self.names))[1:]

    def counts(self) -> dict[ClassName, int]:
        """Return the size of each class that has samples."""
        sizes = zip(self.names, self.sizes().tolist(), strict=True)
        return {name: size for name, size in sizes if size}

    def recoded(self, classes: Sequence[ClassName]) -> "Labels":
        """Return the same labels as codes into `classes`. A name that is not there becomes -1."""
        code_of = {name: code for code, name in enumerate(classes)}
        codes = [code_of.get(name, UNKNOWN) for name in self.names]
        return Labels(np.array([*codes, UNKNOWN], np.int32)[self.codes], classes)

    def coded_after(self, inherited: Sequence[ClassName], label: Sequence[str]) -> "Labels":
        """Give the final codes: the `inherited` classes first, then the new ones that have samples.

        New classes sort as encoders sort values, so that a class and its obs value share a code.
        """
        new = list(self.counts().keys() - set(inherited))
        columns = zip(label, zip(*map(name_parts, new), strict=True), strict=False)
        ranks = [text_of(pd.Series(v, name=c, dtype=object)).codes.tolist() for c, v in columns]
        ordered = [name for *_, name in sorted(zip(*ranks, new, strict=True))]
        return self.recoded([*inherited, *ordered])

    def limited_to(self, classes: Sequence[ClassName], diagnostics: Diagnostics) -> "Labels":
        """Recode into the `classes` of `--like`, and warn of the labels that become -1."""
        known = set(classes)
        unseen = Counter({name: n for name, n in self.counts().items() if name not in known})
        if total := unseen.total():
            names = [name for name, _ in unseen.most_common()]
            diagnostics.findings["unseen_labels"] = {"samples": total, "labels": names[:1000]}
            diagnostics.warn(
                f"The --like schema has no class {listing(names)}, so {counted(total, 'sample')} "
                f"{by_number(total, 'gets', 'get')} the label -1. To map labels onto the "
                "schema's classes, give --rename-labels or --roll-up."
            )
        return self.recoded(classes)


def load_renames(options: LabelOptions, inherited: Inherited, problems: Problems) -> dict[str, str]:
    """Read `--rename-labels`. If its file is unusable, use the renames that are stored."""
    path = options.rename_labels
    if inherited.existing and path in inherited.unusable_files:
        return {old: new for old, new in inherited.existing.renames.items() if old != new}
    if path:
        with problems.tolerated():
            return read_renames(path)
    return {}


def label_samples(
    samples: InputSamples,
    label: tuple[str, ...],
    renames: dict[str, str],
    options: LabelOptions,
    inherited: Inherited,
    problems: Problems,
    diagnostics: Diagnostics,
) -> Labels:
    """Return the label of every input row, renamed but not yet rolled up.

    Every label is -1 if obs lacks one of the `label` columns, or a dry run finds a problem.
    """
    count = len(samples.obs)
    if set(label) <= set(samples.obs.columns):
        with problems.tolerated():
            columns = {column: samples.obs.text(column) for column in label}
            if (existing := inherited.existing) and (moves := existing.earlier_moves) is not None:
                _report_new_labels(columns, {*moves, *renames}, existing.schema, diagnostics)
                columns = {name: _renamed(text, moves, name) for name, text in columns.items()}
            if path := options.rename_labels:
                _check_renames(columns.values(), renames, path, inherited, diagnostics)
                columns = {name: _renamed(text, renames, name) for name, text in columns.items()}
            labels = _labels_of(columns, count)
            has_classes = inherited.frozen or (inherited.kept.origins and not options.label)
            if count and not labels.names and not has_classes:
                raise InputError(
                    f"The label {listing(label)} is missing or unknown for every sample of "
                    f"{listing(samples.names, 3)}. Choose another with --label, or give --no-label."
                )
            return labels
    return Labels(np.full(count, UNKNOWN, np.int32), [])


def _report_new_labels(
    columns: Mapping[str, pd.Categorical], renamed: set[str], schema: Schema, to: Diagnostics
) -> None:
    """Warn of the labels for which an append cannot know what the earlier options would do."""
    known = renamed.union(*map(name_parts, schema.classes))
    known.update(*(schema.encoders[name].values for name in columns if name in schema.encoders))
    labels = (label for text in columns.values() for label in text.categories)
    if new := [label for label in labels if not known & {label, label.strip()}]:
        to.warn(
            "The shard set's labels were renamed or rolled up more than once, and only the last "
            f"--rename-labels and --roll-up apply to a label that is new: {listing(new, 4)}. If it "
            "belongs in another class, convert the set in place with one of these options."
        )


def _check_renames(
    columns: Iterable[pd.Categorical],
    renames: dict[str, str],
    path: str,
    inherited: Inherited,
    diagnostics: Diagnostics,
) -> None:
    """Report what `renames` does. If its file is unusable, it must cover every label."""
    labels = {text for column in columns for text in column.categories}
    if inherited.existing and path in inherited.unusable_files:
        known = {*inherited.existing.renames, *inherited.existing.renames.values()}
        new = sorted(text for text in labels if not known & {text, text.strip()})
        inherited.require_file(path, "--rename-labels FILE", "new name", "label", new)
        diagnostics.findings["renamed_labels"] = renames
    elif renames:
        report_renames(renames, labels, path, diagnostics)


def _renamed(text: pd.Categorical, renames: Mapping[str, str], column: str) -> pd.Categorical:
    """Rename a column's values. A table's cells are trimmed, so outer spaces need not match."""
    names = [renames.get(name, renames.get(name.strip(), name)) for name in text.categories]
    kept = sorted({name for name in names if not is_placeholder(name, column)})
    codes = Labels(np.asarray(text.codes), names).recoded(kept).codes
    return pd.Categorical.from_codes(codes, categories=pd.Index(kept, dtype=object))


def _labels_of(columns: Mapping[str, pd.Categorical], samples: int) -> Labels:
    """Make a class of each combination of the columns' values, or one class without columns."""
    if not columns:
        return Labels(np.zeros(samples, np.int32), [ONE_CLASS])
    codes = joint_codes(list(columns.values()))
    count = int(codes.max(initial=UNKNOWN)) + 1
    if count > MAX_CLASSES:
        raise InputError(
            f"The label {listing(columns)} gives {count:,} classes, and the limit is "
            f"{MAX_CLASSES:,}. Choose another with --label, or give --no-label."
        )
    # One row of each class gives the class's name. The last entry takes the rows with code -1.
    example = np.zeros(count + 1, np.int64)
    for rows in row_blocks(samples):
        example[codes[rows]] = np.arange(rows.start, rows.stop)
    texts = [np.asarray(column[example[:-1]], object).tolist() for column in columns.values()]
    return Labels(codes, texts[0] if len(texts) == 1 else list(zip(*texts, strict=True)))


def joint_codes(columns: Sequence[pd.Categorical]) -> np.ndarray:
    """Number the combinations of the columns' values in order, with -1 where any is missing."""
    codes = columns[0].codes.astype(np.int32)
    for column in columns[1:]:
        found = np.empty(0, np.int64)
        for rows in row_blocks(len(codes)):
            found = pd.unique(np.concatenate([found, _pairs(codes[rows], column[rows])]))
        known = pd.Index(np.sort(found[found != UNKNOWN]))
        for rows in row_blocks(len(codes)):
            codes[rows] = known.get_indexer(_pairs(codes[rows], column[rows]))
    return codes


def _pairs(codes: np.ndarray, column: pd.Categorical) -> np.ndarray:
    pairs = codes.astype(np.int64) * len(column.categories) + column.codes
    return np.where((codes >= 0) & (column.codes >= 0), pairs, UNKNOWN)


def lookalikes(texts: Iterable[str]) -> list[list[str]]:
    """Return the groups of distinct texts that differ only by case or spaces."""
    groups = defaultdict(list)
    for text in dict.fromkeys(texts):
        groups["".join(text.casefold().split())].append(text)
    return [group for group in groups.values() if len(group) > 1]


def report_classes(assignment: Assignment, diagnostics: Diagnostics) -> None:
    """Report the samples without a label, and the class names that look like one class."""
    unlabelled = assignment.size - int(np.count_nonzero(assignment.labels >= 0))
    diagnostics.findings["unlabelled"] = unlabelled
    if unlabelled:
        diagnostics.note(f"Kept without a label, as -1: {counted(unlabelled, 'sample')}.")
    columns = zip(*map(name_parts, assignment.classes), strict=True)
    alike = [group for column in columns for group in lookalikes(column)]
    if alike and assignment.size:
        diagnostics.findings["similar_labels"] = alike[:1000]
        shown = "; ".join(listing(texts) for texts in alike[:5])
        more = f"; and {len(alike) - 5:,} more" if len(alike) > 5 else ""
        diagnostics.warn(
            f"Some labels differ only by case or spaces, and stay separate classes: {shown}{more}. "
            "To merge them, give --rename-labels FILE."
        )
