"""Reports what could make held-out scores misleading. It never changes a sample's split."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from shardify._core.blocks import block_count, count_codes, row_blocks
from shardify._core.errors import listing
from shardify._core.scratch import Buckets
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.labels.classes import lookalikes
from shardify._resolve.obs import InputSamples
from shardify._resolve.outcome import DROPPED, Assignment, Measures
from shardify._resolve.splits.methods import GAP, TEST, TRAIN, VAL
from shardify._resolve.splits.splitter import Splitter, count_by_split
from shardify._schema.classes import SPLITS
from shardify._tables.block_table import BlockTable
from shardify._tables.user_tables import fold

_DONOR_COLUMN = re.compile(r"(donor|patient|individual|subject|participant)(id|name)?")
_HASHED_ROW = np.dtype([("digest", "<u8"), ("row", "<i8")])
_MAX_EXAMPLES = 5


def report_splits(splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics) -> None:
    """Run every check that needs only obs."""
    kept = assignment.kept()
    _report_missing_classes(splitter, assignment, diagnostics)
    _report_rows_without_split(splitter, splitter.to_split(kept), diagnostics)
    _report_ungrouped_donors(splitter, splitter.to_split(kept), diagnostics)
    _report_expressions_not_applied(splitter, assignment, diagnostics)
    _report_lookalike_groups(splitter, assignment, diagnostics)
    _report_divided_groups(splitter, assignment, diagnostics)
    _report_grouped_sizes(splitter, assignment, diagnostics)
    _report_secondary_cells(splitter.samples.obs, kept, diagnostics)


def _report_missing_classes(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    counts = splitter.stored_counts(len(assignment.classes))
    counts += count_by_split(assignment.labels, assignment.splits, len(assignment.classes))
    if not counts[:, TRAIN].any():
        diagnostics.warn("The train split is empty: give the loader another `split`.")
    for split in (TRAIN, VAL, TEST):
        absent = np.flatnonzero((counts[1:, split] == 0) & counts[1:].any(axis=1))
        if len(absent) and counts[:, split].any():
            names = [assignment.classes[code] for code in absent]
            diagnostics.findings.setdefault("missing_classes", {})[SPLITS[split]] = names
            # A screen holds out whole classes on purpose.
            is_surprise = split == TRAIN and not splitter.options.train_where
            (diagnostics.warn if is_surprise else diagnostics.note)(
                f"The {SPLITS[split]} split lacks {counted(len(names), 'class')}: {listing(names)}."
            )


def _report_rows_without_split(
    splitter: Splitter, kept: np.ndarray, diagnostics: Diagnostics
) -> None:
    """If the splits come from the inputs, warn of samples for which they name no split."""
    if not any(splitter.own_columns):
        return
    samples, lacking = splitter.samples, splitter.without_controls(kept).copy()
    lacking[np.repeat(splitter.from_shard_set, samples.sizes)] = False
    for column, mask in splitter.rows_by_own_column(kept):
        lacking[mask & (samples.obs.text(column).codes >= 0)] = False
    if lacking.any():
        diagnostics.warn(
            f"Train takes {counted(int(lacking.sum()), 'sample')} for which the inputs name no "
            f"split, such as {samples.describe_first(lacking)}. To choose the splits "
            "yourself, give --val and --test, or --split-column."
        )


def _report_ungrouped_donors(
    splitter: Splitter, kept: np.ndarray, diagnostics: Diagnostics
) -> None:
    """Warn if samples are held out at random although obs names several donors."""
    options, obs = splitter.options, splitter.samples.obs
    if options.split_by or not (options.val or (options.test and not options.test_by)):
        return
    for column in obs.columns:
        if _DONOR_COLUMN.fullmatch(fold(column)):
            donors = len(obs.texts(column, kept))
            if donors > 1:
                diagnostics.warn(
                    f"The {donors:,} donors in {column!r} are spread over the splits, which "
                    "inflates held-out scores. To keep each donor in one split, give --split-by "
                    f"{column}."
                )
                return


def _report_expressions_not_applied(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    """Warn if an appended shard set's own splits go against an inherited `--test-where`."""
    if splitter.already_split is None:
        return
    own = splitter.without_controls(assignment.kept()) & splitter.already_split
    for split, matches in splitter.matches.items():
        if (others := own & matches & (assignment.splits != split)).any():
            name = SPLITS[split]
            diagnostics.warn(
                f"--{name}-where holds for {counted(int(others.sum()), 'sample')} that an appended "
                f"shard set has outside {name}, such as {splitter.samples.describe_first(others)}. "
                f"To split that set anew, give --{name}-where again."
            )


def _report_lookalike_groups(
    splitter: Splitter, assignment: Assignment, diagnostics: Diagnostics
) -> None:
    """Warn if groups such as `D1` and `d1 `, probably one donor, are in different splits."""
    for column in dict.fromkeys(c for groups in splitter.groups.values() for c in groups.columns):
        text = splitter.samples.obs.text(column)
        if not (alike := lookalikes(text.categories)):
            continue
        others = splitter.without_controls(assignment.kept())
        in_split = (
            count_by_split(text.codes, assignment.splits, len(text.categories), others)[1:] > 0
        )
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
    """Report samples without a group, and groups in more than one split, apart from controls."""
    for groups in dict.fromkeys(splitter.groups.values()):
        columns, codes = listing(groups.columns), groups.codes
        others = splitter.without_controls(assignment.kept())
        counts = count_by_split(codes, assignment.splits, len(groups.stored), others)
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
            example = splitter.samples.describe_first(assignment.kept() & (codes == divided[0]))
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
            got = int(np.count_nonzero(assignment.splits == split))
            wanted = amount * assignment.size if amount < 1 else amount
            (diagnostics.note if 2 / 3 < got / wanted < 3 / 2 else diagnostics.warn)(
                f"Whole groups of {listing(groups.columns)} give {SPLITS[split]} "
                f"{counted(got, 'sample')}, where --{SPLITS[split]} asks for {wanted:,.0f}."
            )


def _report_secondary_cells(obs: BlockTable, kept: np.ndarray, diagnostics: Diagnostics) -> None:
    """Warn of the cells that CELLxGENE marks as copies from another dataset."""
    if "is_primary_data" not in obs.columns:
        return
    text = obs.text("is_primary_data")
    is_false = np.array([False, *(name.lower() in ("false", "0") for name in text.categories)])
    if count := int(count_codes(text.codes, len(text.categories), kept)[is_false].sum()):
        diagnostics.findings["not_primary"] = count
        diagnostics.warn(
            f"is_primary_data is false for {counted(count, 'cell')}, which another file may hold "
            "too. To leave such cells out, give --where is_primary_data."
        )


def report_identical_samples(
    samples: InputSamples,
    assignment: Assignment,
    measures: Measures,
    diagnostics: Diagnostics,
) -> None:
    """Warn of samples whose stored values equal those of a sample in another split."""
    splits = assignment.splits
    if splits.max() <= TRAIN:
        return
    count, firsts = 0, list[np.ndarray]()
    for bucket in _by_digest(splits, measures):
        # Samples with the same digest form a set. `sets[i]` is the set number of `rows[i]`.
        copies = bucket[pd.Index(bucket["digest"]).duplicated(keep=False)]
        rows, (sets, digests) = copies["row"], pd.factorize(copies["digest"])
        in_split = count_by_split(sets, splits[rows], len(digests))[1:]
        divided = np.flatnonzero(np.count_nonzero(in_split, axis=1) > 1)
        count += int(in_split[divided].sum())
        for same in (rows[sets == number] for number in divided[:_MAX_EXAMPLES]):
            firsts.append(same[np.unique(splits[same], return_index=True)[1]])
    if not count:
        return
    examples = [
        [f"{samples.describe(row)} ({SPLITS[splits[row]]})" for row in one_each]
        for one_each in sorted(firsts, key=min)[:_MAX_EXAMPLES]
    ]
    diagnostics.findings["identical_across_splits"] = {"samples": count, "examples": examples}
    diagnostics.warn(
        f"{count:,} samples are identical to one in another split, such as "
        f"{'; '.join(' and '.join(example) for example in examples[:3])}. Leave the copies out "
        "with --where, or keep them together with --split-by."
    )


def _by_digest(splits: np.ndarray, measures: Measures) -> Iterator[np.ndarray]:
    """Yield the rows that could leak, in groups of about a block. Equal digests stay together."""
    count = block_count(len(splits))
    buckets = Buckets(_HASHED_ROW, count, measures.scratch)
    for block in row_blocks(len(splits)):
        digests, split = measures.read(block)["content"], splits[block]
        # Empty samples have the digest 0.
        rows = np.flatnonzero((digests != 0) & (split != DROPPED) & (split != GAP))
        items = np.empty(len(rows), _HASHED_ROW)
        items["digest"], items["row"] = digests[rows], block.start + rows
        buckets.add(items, (items["digest"] % np.uint64(count)).astype(np.int64))
    return map(buckets.read, range(count))
