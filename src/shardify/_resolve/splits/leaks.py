"""Ways in which held-out scores could mislead, reported and never mended in silence."""

import re

import numpy as np
import pandas as pd

from shardify._core.errors import listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.obs import InputSamples
from shardify._resolve.outcome import Assignment
from shardify._resolve.splits.given import GAP, TEST, TRAIN, VAL
from shardify._resolve.splits.splitter import Splitter, tally
from shardify._schema.classes import SPLITS
from shardify._schema.encoders import text_of
from shardify._tables.user_tables import fold

_DONOR = re.compile(r"(donor|patient|individual|subject|participant)(id|name)?")


def report_splits(
    splitter: Splitter, assignment: Assignment, held: np.ndarray, remarks: Diagnostics
) -> None:
    """All that obs alone shows. `held` is the `tally` of the appended-to shard set."""
    _missing_classes(assignment, held, remarks)
    _without_own_split(splitter, assignment.rows, remarks)
    _donors(splitter, assignment.rows, remarks)
    _lookalike_groups(splitter, assignment, remarks)
    _groups(splitter, assignment, remarks)
    _secondary_cells(splitter.samples.obs, assignment.rows, remarks)


def _missing_classes(assignment: Assignment, held: np.ndarray, remarks: Diagnostics) -> None:
    counts = tally(assignment.labels + 1, assignment.splits, len(held)) + held
    if not counts[:, TRAIN].any():
        remarks.warnings.append("The train split is empty: give the loader another `split`.")
    for split in (TRAIN, VAL, TEST):
        absent = np.flatnonzero((counts[1:, split] == 0) & counts[1:].any(axis=1))
        if len(absent) and counts[:, split].any():
            names = [assignment.classes[code] for code in absent]
            remarks.findings.setdefault("missing_classes", {})[SPLITS[split]] = names
            (remarks.warnings if split == TRAIN else remarks.notes).append(
                f"The {SPLITS[split]} split lacks {counted(len(names), 'class')}: {listing(names)}."
            )


def _without_own_split(splitter: Splitter, rows: np.ndarray, remarks: Diagnostics) -> None:
    """Where the inputs' own splits are used, a sample that has none goes to train."""
    columns, samples = set(filter(None, splitter.defaults)), splitter.samples
    if not columns:
        return
    lacking = np.ones(len(rows), bool)
    for column in columns:
        own = np.array([c == column for c in splitter.defaults])[samples.source_of(rows)]
        lacking[own] = text_of(samples.obs[column]).codes[rows[own]] < 0
    if lacking.any():
        remarks.warnings.append(
            f"Train takes {counted(int(lacking.sum()), 'sample')} for which the inputs name no "
            f"split, such as {samples.describe(rows[lacking.argmax()])}. To choose the splits "
            "yourself, give --val and --test, or --split-column."
        )


def _lookalike_groups(splitter: Splitter, assignment: Assignment, remarks: Diagnostics) -> None:
    """`D1` and `d1 ` are two groups, but probably one donor."""
    for column in dict.fromkeys(c for groups in splitter.groups.values() for c in groups.columns):
        text = text_of(splitter.samples.obs[column])
        spellings: dict[str, list[int]] = {}
        for code, name in enumerate(text.categories, 1):
            spellings.setdefault("".join(name.casefold().split()), []).append(code)
        if len(spellings) == len(text.categories):
            continue
        codes = text.codes[assignment.rows].astype(np.int64) + 1
        within = tally(codes, assignment.splits, len(text.categories) + 1) > 0
        for alike in spellings.values():
            used = [code for code in alike if within[code].any()]
            if len(used) > 1 and (within[used] != within[used[0]]).any():
                remarks.warnings.append(
                    f"{listing(text.categories[code - 1] for code in used)} in {column!r} differ "
                    "only by case or spaces, and are in different splits. If they are one group, "
                    "spell them alike."
                )
                break


def _donors(splitter: Splitter, rows: np.ndarray, remarks: Diagnostics) -> None:
    options, obs = splitter.options, splitter.samples.obs
    if options.split_by or not (options.val or (options.test and not options.test_by)):
        return
    for column in obs.columns:
        if _DONOR.fullmatch(fold(column)):
            donors = np.count_nonzero(np.bincount(text_of(obs[column]).codes[rows] + 1)[1:])
            if donors > 1:
                remarks.warnings.append(
                    f"The {donors:,} donors in {column!r} are spread over the splits, which "
                    f"flatters held-out scores. To keep each in one, give --split-by {column}."
                )
                return


def _groups(splitter: Splitter, assignment: Assignment, remarks: Diagnostics) -> None:
    for groups in {g.columns: g for g in splitter.groups.values()}.values():
        columns, codes = listing(groups.columns), groups.codes[assignment.rows]
        counts = tally(codes + 1, assignment.splits, len(groups.held) + 1)
        if counts[0, TRAIN]:
            remarks.notes.append(
                f"Train takes {counted(counts[0, TRAIN], 'sample')} whose {columns} is not known."
            )
        within = (counts[1:] > 0) | groups.held
        if groups is not splitter.groups.get(VAL):
            within = np.stack([within[:, TEST], within[:, TRAIN] | within[:, VAL]], axis=1)
        torn = np.flatnonzero((within.sum(axis=1) > 1) & counts[1:].any(axis=1))
        if len(torn):
            example = splitter.samples.describe(assignment.rows[(codes == torn[0]).argmax()])
            remarks.warnings.append(
                f"Expressions, --test-by or earlier conversions put {counted(len(torn), 'group')} "
                f"of {columns} in more than one split, such as that of {example}."
            )
    for split, amount in ((VAL, splitter.options.val), (TEST, splitter.options.test)):
        groups_of_split = splitter.groups.get(split)
        if amount and groups_of_split is not None and not groups_of_split.held.any():
            got = int((assignment.splits == split).sum())
            wanted = amount * len(assignment.rows) if amount < 1 else amount
            (remarks.notes if 2 / 3 < got / wanted < 3 / 2 else remarks.warnings).append(
                f"Whole groups of {listing(groups_of_split.columns)} give {SPLITS[split]} "
                f"{counted(got, 'sample')}, where --{SPLITS[split]} asks for {wanted:,.0f}."
            )


def _secondary_cells(obs: pd.DataFrame, rows: np.ndarray, remarks: Diagnostics) -> None:
    if "is_primary_data" not in obs.columns:
        return
    text = text_of(obs["is_primary_data"])
    is_false = np.array([*(name.lower() in ("false", "0") for name in text.categories), False])
    if count := int(is_false[text.codes[rows]].sum()):
        remarks.findings["not_primary"] = count
        remarks.warnings.append(
            f"is_primary_data is false for {counted(count, 'cell')}, so another file may hold "
            "them too. To leave them out, give --where is_primary_data."
        )


def report_identical(
    samples: InputSamples, assignment: Assignment, digests: np.ndarray, remarks: Diagnostics
) -> None:
    """Name the samples whose stored values are the same as another's in a different split."""
    if not assignment.splits.any():
        return
    digests = digests[assignment.rows]
    ordered = np.sort(digests)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    repeated = repeated[repeated != 0]
    if not len(repeated):
        return
    copies = pd.Index(repeated).get_indexer(digests)
    suspects = np.flatnonzero((copies >= 0) & (assignment.splits != GAP))
    copies, splits = copies[suspects], assignment.splits[suspects]
    torn = np.count_nonzero(tally(copies, splits, len(repeated)), axis=1) > 1
    if not torn.any():
        return
    examples = []
    for copy in pd.unique(copies[torn[copies]])[:5]:
        same = suspects[copies == copy]
        same = same[np.unique(assignment.splits[same], return_index=True)[1]]
        examples.append(
            [
                f"{samples.describe(assignment.rows[i])} ({SPLITS[assignment.splits[i]]})"
                for i in same
            ]
        )
    count = int(torn[copies].sum())
    remarks.findings["identical_across_splits"] = {"samples": count, "examples": examples}
    remarks.warnings.append(
        f"{count:,} samples are identical to one in another split, such as "
        f"{'; '.join(' and '.join(example) for example in examples[:3])}. Leave the copies out "
        "with --where, or keep them together with --split-by."
    )
