"""Each input row's label, from the options that bear on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.lazy import cached_property
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.inherited import OptionFiles
from shardify._resolve.labels.choice import choose_label
from shardify._resolve.labels.classes import Labels, RollUp, labels_of, renamed
from shardify._resolve.labels.tables import join_labels, read_renames, report_renames
from shardify._resolve.obs import InputSamples
from shardify._resolve.options import ResolveOptions
from shardify._resolve.rules import columns_named
from shardify._schema.classes import UNKNOWN
from shardify._schema.encoders import text_of
from shardify._schema.hierarchy import Hierarchy
from shardify._schema.schema import Schema
from shardify._sources.base import Source


@dataclass(frozen=True)
class Labelling:
    """In a dry run, a label that has a problem is reported and leaves every sample at -1.

    Attributes:
        previous: The schema of the appended-to shard set, or of `--like`.
        frozen: The classes are those of `previous`, and the inputs need not have a label.
        stored_renames: What stands in for an inherited `--rename-labels` that `files` rules out.
    """

    options: ResolveOptions
    previous: Schema | None
    frozen: bool
    problems: Problems
    remarks: Diagnostics
    files: OptionFiles
    stored_renames: dict[str, str]

    def choose(
        self, samples: InputSamples, sources: Sequence[Source], *, appending: bool
    ) -> tuple[InputSamples, tuple[str, ...]]:
        """The samples with `--labels` joined, and the label's columns."""
        options, previous = self.options.labels, self.previous
        label = options.label or (previous.label if previous and not options.no_label else ())
        others, joined = columns_named(self.options), list[str]()
        if options.labels:
            with self.problems.tolerated():
                named = [*label, *others]
                samples, joined = join_labels(samples, options.labels, named, label, self.remarks)
        with self.problems.tolerated():
            spare = [column for column in joined if column not in others]
            label = choose_label(samples, sources, options, previous, spare)
        if previous is not None:
            self._require_same(label, previous.label, appending=appending)
        return samples, label

    def _require_same(
        self, label: tuple[str, ...], old: tuple[str, ...], *, appending: bool
    ) -> None:
        if label == old or (self.frozen and len(label) == len(old)):
            return
        if appending or label:
            owner = "shard set" if appending else "--like schema"
            theirs = f"the label {listing(old)}" if old else "no label"
            raise InputError(
                f"The {owner} has {theirs}, so these inputs cannot have "
                f"{listing(label) or 'none'}. Leave out {'--label' if label else '--no-label'}."
            )

    def labels(self, samples: InputSamples, label: tuple[str, ...]) -> Labels:
        """Renamed, but not yet rolled up."""
        count = len(samples.obs)
        unlabelled = Labels(np.full(count, UNKNOWN, np.int32), [])
        if self.frozen and not self.options.labels.label:
            for column in label:
                if lacking := [samples.names[source] for source in samples.lacking(column)]:
                    self.remarks.notes.append(
                        f"There is no obs column {column!r} in {listing(lacking, 3)}, so the "
                        "label there is -1."
                    )
        else:
            samples.require(label, "the label", self.problems)
        if not set(label) <= set(samples.obs.columns):
            return unlabelled
        with self.problems.tolerated():
            labels = labels_of(self._columns(samples, label), count)
            if count and not labels.names and not self.frozen:
                raise InputError(
                    f"The label {listing(label)} is missing or unknown for every sample of "
                    f"{listing(samples.names, 3)}. Choose another with --label, or give --no-label."
                )
            return labels
        return unlabelled

    def _columns(self, samples: InputSamples, label: tuple[str, ...]) -> dict[str, pd.Categorical]:
        columns = {column: text_of(samples.obs[column]) for column in label}
        path = self.options.labels.rename_labels
        if not path:
            return columns
        texts = {text for column in columns.values() for text in column.categories}
        if path in self.files.unusable:
            known = {*self.stored_renames, *self.stored_renames.values()}
            new = sorted(text for text in texts if not known & {text, text.strip()})
            self.files.require([path], "--rename-labels FILE", "new name for the label", new)
            self.remarks.findings["renamed_labels"] = self.renames
        elif self.renames:
            report_renames(self.renames, texts, path, self.remarks)
        return {name: renamed(text, self.renames, name) for name, text in columns.items()}

    @cached_property
    def renames(self) -> dict[str, str]:
        path = self.options.labels.rename_labels
        if path in self.files.unusable:
            return {old: new for old, new in self.stored_renames.items() if old != new}
        if path:
            with self.problems.tolerated():
                return read_renames(path)
        return {}

    def roll_up(
        self, label: tuple[str, ...], hierarchies: dict[str, Hierarchy], earlier: dict[str, str]
    ) -> RollUp | None:
        """Of a joint label, the first column that has a hierarchy is rolled up."""
        targets = self.options.labels.roll_up
        if targets and (nested := [column for column in label if column in hierarchies]):
            if len(nested) > 1:
                self.remarks.notes.append(
                    f"--roll-up merges {nested[0]!r}, and not {listing(nested[1:])}. To merge "
                    "another column, name it first with --label."
                )
            return RollUp(hierarchies[nested[0]], label.index(nested[0]), targets, earlier)
        if targets:
            self.problems.report(
                InputError(
                    f"--roll-up needs a hierarchy, and the label {listing(label)} has none. Give "
                    "--hierarchy COL=FILE, or install shardify[ontology] if it has ontology ids."
                )
            )
        return None
