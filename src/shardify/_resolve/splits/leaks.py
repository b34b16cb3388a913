"""Reports what could make held-out scores misleading. It never changes a sample's split."""

import re

import numpy as np
import pandas as pd

from shardify._core.errors import listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.labels.classes import lookalikes
from shardify._resolve.obs import InputSamples
from shardify._resolve.outcome import Assignment
from shardify._resolve.splits.methods import GAP, TEST, TRAIN, VAL
from shardify._resolve.splits.splitter import Splitter, count_by_split
from shardify._schema.classes import SPLITS
from shardify._tables.user_tables import fold
from shardify._tables.values import text_of

_DONOR_COLUMN = re.compile(r"(donor|patient|individual|subject|participant)(id|name)?")


def report_splits(splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics) -> None:
    """Run every check that needs only obs."""
    _report_missing_classes(splitter, assignment, diagnostics)
    _report_rows_without_split(splitter, assignment.rows, diagnostics)
    _report_ungrouped_donors(splitter, assignment.rows, diagnostics)
    _report_lookalike_groups(splitter, assignment, diagnostics)
    _report_divided_groups(splitter, assignment, diagnostics)
    _report_grouped_sizes(splitter, assignment, diagnostics)
    _report_secondary_cells(splitter.samples.obs, assignment.rows, diagnostics)


def _report_missing_classes(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    counts = splitter.stored_counts(len(assignment.classes))
    counts += count_by_split(assignment.labels + 1, assignment.splits, len(counts))
    if not counts[:, TRAIN].any():
        diagnostics.warn("The train split is empty: give the loader another `split`.")
    for split in (TRAIN, VAL, TEST):
        absent = np.flatnonzero((counts[1:, split] == 0) & counts[1:].any(axis=1))
        if len(absent) and counts[:, split].any():
            names = [assignment.classes[code] for code in absent]
            diagnostics.findings.setdefault("missing_classes", {})[SPLITS[split]] = names
            (diagnostics.warn if split == TRAIN else diagnostics.note)(
                f"The {SPLITS[split]} split lacks {counted(len(names), 'class')}: {listing(names)}."
            )


def _report_rows_without_split(
    splitter: Splitter, rows: np.ndarray, diagnostics: Diagnostics
) -> None:
    """If the splits come from the inputs, warn of samples for which they name no split."""
    if not any(splitter.own_columns):
        return
    samples, lacking = splitter.samples, np.ones(len(rows), bool)
    for column, mask in splitter.rows_by_own_column(rows):
        lacking[mask] = text_of(samples.obs[column]).codes[rows[mask]] < 0
    if lacking.any():
        diagnostics.warn(
            f"Train takes {counted(int(lacking.sum()), 'sample')} for which the inputs name no "
            f"split, such as {samples.describe(rows[lacking.argmax()])}. To choose the splits "
            "yourself, give --val and --test, or --split-column."
        )


def _report_ungrouped_donors(
    splitter: Splitter, rows: np.ndarray, diagnostics: Diagnostics
) -> None:
    """Warn if samples are held out at random although obs names several donors."""
    options, obs = splitter.options, splitter.samples.obs
    if options.split_by or not (options.val or (options.test and not options.test_by)):
        return
    for column in obs.columns:
        if _DONOR_COLUMN.fullmatch(fold(column)):
            donors = np.count_nonzero(np.bincount(text_of(obs[column]).codes[rows] + 1)[1:])
            if donors > 1:
                diagnostics.warn(
                    f"The {donors:,} donors in {column!r} are spread over the splits, which "
                    "inflates held-out scores. To keep each donor in one split, give --split-by "
                    f"{column}."
                )
                return


def _report_lookalike_groups(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    """Warn if groups such as `D1` and `d1 `, probably one donor, are in different splits."""
    for column in dict.fromkeys(c for groups in splitter.groups.values() for c in groups.columns):
        text = text_of(splitter.samples.obs[column])
        if not (alike := lookalikes(text.categories)):
            continue
        codes = text.codes[assignment.rows].astype(np.int64) + 1
        in_split = count_by_split(codes, assignment.splits, len(text.categories) + 1)[1:] > 0
        for names in alike:
            used = [code for code in text.categories.get_indexer(names) if in_split[code].any()]
            if len(used) > 1 and (in_split[used] != in_split[used[0]]).any():
                diagnostics.warn(
                    f"{listing(text.categories[used])} in {column!r} differ only by case or "
                    "spaces, and are in different splits. If they are one group, spell them alike."
                )
                break


def _report_divided_groups(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    """Report the samples without a group, and the groups that are in more than one split."""
    for groups in dict.fromkeys(splitter.groups.values()):
        columns, codes = listing(groups.columns), groups.codes[assignment.rows]
        counts = count_by_split(codes + 1, assignment.splits, len(groups.stored) + 1)
        if counts[0, TRAIN]:
            diagnostics.note(
                f"Train takes {counted(counts[0, TRAIN], 'sample')} whose {columns} is not known."
            )
        in_split = (counts[1:] > 0) | groups.stored
        if groups is not splitter.groups.get(VAL):
            # A group of `--test-by` may be in both train and val.
            in_split = np.stack([in_split[:, TEST], in_split[:, TRAIN] | in_split[:, VAL]], axis=1)
        divided = np.flatnonzero((in_split.sum(axis=1) > 1) & counts[1:].any(axis=1))
        if len(divided):
            example = splitter.samples.describe(assignment.rows[(codes == divided[0]).argmax()])
            diagnostics.warn(
                "Expressions, --test-by or earlier conversions put "
                f"{counted(len(divided), 'group')} of {columns} in more than one split, such as "
                f"the group of {example}."
            )


def _report_grouped_sizes(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    """Report the size that each grouped split reached, as a warning if it is far off."""
    for split, groups in splitter.groups.items():
        if (amount := splitter.amount(split)) and not groups.stored.any():
            got = int((assignment.splits == split).sum())
            wanted = amount * len(assignment.rows) if amount < 1 else amount
            (diagnostics.note if 2 / 3 < got / wanted < 3 / 2 else diagnostics.warn)(
                f"Whole groups of {listing(groups.columns)} give {SPLITS[split]} "
                f"{counted(got, 'sample')}, where --{SPLITS[split]} asks for {wanted:,.0f}."
            )


def _report_secondary_cells(obs: pd.DataFrame, rows: np.ndarray, diagnostics: Diagnostics) -> None:
    """Warn of the cells that CELLxGENE marks as copies from another dataset."""
    if "is_primary_data" not in obs.columns:
        return
    text = text_of(obs["is_primary_data"])
    is_false = np.array([*(name.lower() in ("false", "0") for name in text.categories), False])
    if count := int(is_false[text.codes[rows]].sum()):
        diagnostics.findings["not_primary"] = count
        diagnostics.warn(
            f"is_primary_data is false for {counted(count, 'cell')}, which another file may hold "
            "too. To leave such cells out, give --where is_primary_data."
        )


def report_identical_samples(
    samples: InputSamples, assignment: Assignment, digests: np.ndarray, diagnostics: Diagnostics
) -> None:
    """Warn of samples whose stored values equal those of a sample in another split."""
    rows, splits = assignment.rows, assignment.splits
    if not splits.any():
        return
    digests = digests[rows]
    ordered = np.sort(digests)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    repeated = repeated[repeated != 0]  # Empty samples have the digest 0.
    if not len(repeated):
        return
    # Samples with the same digest form a set. `sets[i]` will be the set number of `copies[i]`.
    sets = pd.Index(repeated).get_indexer(digests)
    copies = np.flatnonzero((sets >= 0) & (splits != GAP))
    sets = sets[copies]
    divided = np.count_nonzero(count_by_split(sets, splits[copies], len(repeated)), axis=1) > 1
    if not divided.any():
        return
    examples = []
    for number in pd.unique(sets[divided[sets]])[:5]:
        same = copies[sets == number]
        one_each = same[np.unique(splits[same], return_index=True)[1]]
        examples.append([f"{samples.describe(rows[i])} ({SPLITS[splits[i]]})" for i in one_each])
    count = int(divided[sets].sum())
    diagnostics.findings["identical_across_splits"] = {"samples": count, "examples": examples}
    diagnostics.warn(
        f"{count:,} samples are identical to one in another split, such as "
        f"{'; '.join(' and '.join(example) for example in examples[:3])}. Leave the copies out "
        "with --where, or keep them together with --split-by."
    )
