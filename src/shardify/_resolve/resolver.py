"""The resolver makes every decision of a conversion, and the writer carries them out.

The writer uses it three times:

1. `Resolver(...)` reads obs and var, and decides the fields, label, genes and encoders.
2. `candidates()` tells the encode pass which rows to read.
3. `finish(measures)` takes what the encode pass measured, and gives the final `Outcome`.

A dry run calls `preview()` in place of `finish`.

obs stays on disk. For each input row the resolver holds only a few narrow arrays, such as its class
code and its split, and it works on those a block at a time (see `_core/blocks.py`).
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardify._core.errors import ShardifyWarning, note
from shardify._core.lazy import cached_property
from shardify._core.options import pairs
from shardify._resolve import source_fields
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.filters import KeptRows, check_matrix_filters
from shardify._resolve.genes.vocabulary import Vocabulary, resolve_genes
from shardify._resolve.graphs import with_graph_fields
from shardify._resolve.inherited import Inherited
from shardify._resolve.kept import Kept, composed
from shardify._resolve.labels.choice import choose_label
from shardify._resolve.labels.classes import Labels, label_samples, load_renames, report_classes
from shardify._resolve.labels.roll_up import plan_roll_up
from shardify._resolve.obs import Aliases, gather_obs, with_own_columns
from shardify._resolve.obs_kinds import report_mixed_kinds
from shardify._resolve.ontology.encoders import without_unused_values
from shardify._resolve.ontology.hierarchies import add_encoders_and_hierarchies
from shardify._resolve.options import ResolveOptions
from shardify._resolve.outcome import DROPPED, Assignment, Existing, Measures, Outcome
from shardify._resolve.splits.leaks import report_identical_samples, report_splits
from shardify._resolve.splits.methods import TRAIN
from shardify._resolve.splits.seen import count_again
from shardify._resolve.splits.splitter import Splitter
from shardify._schema.classes import ClassName
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._tables.block_table import BlockTable


class Resolver:
    """Decides genes, classes, filters and splits. It reads obs and var, and no matrix.

    Args:
        existing: The shard set to append to.
        like: The schema whose genes, classes and encoders to take.
        problems: For a dry run. Each error is appended here instead of raised, and the option
            that caused it is ignored.
        scratch: The folder for a temporary copy of obs. Without one, obs stays in memory.

    Attributes:
        names: Each source's name, as in `obs["_source"]`.
        sizes: Each source's number of samples.
        fields: The fields of the whole shard set.
        label: The obs columns that give the class.
        vocabulary: None if the samples are not cells.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        options: ResolveOptions,
        *,
        seed: int = 0,
        existing: Existing | None = None,
        like: Schema | None = None,
        problems: list[str] | None = None,
        scratch: Path | None = None,
    ) -> None:
        self._options, self._seed = options, seed
        self._problems = errors = Problems(problems)
        self._diagnostics = diagnostics = Diagnostics()
        self._inherited = inherited = Inherited(options, existing, like, Kept(sources, options))

        # 1. Merge the sources' obs and fields.
        aliases = Aliases(pairs(options.labels.obs_alias), diagnostics)
        gathered = gather_obs(sources, aliases, existing, errors, scratch)
        self.names, self.sizes = gathered.names, gathered.sizes
        self.fields = source_fields.merge(sources, self.names, inherited, errors, diagnostics)
        if options.read.obsp:
            with errors.tolerated():
                self.fields = with_graph_fields(self.fields, sources, options.read, inherited)
        if inherited.file_digests:
            diagnostics.findings["file_digests"] = inherited.file_digests

        # 2. Choose the label's columns, and read each sample's label from them.
        samples, label, labelled = choose_label(
            gathered, sources, options, inherited, errors, diagnostics
        )
        report_mixed_kinds(gathered, samples, existing, diagnostics)
        self._samples, self.label = samples, label
        renames = load_renames(options.labels, inherited, errors)
        self._renames = composed(inherited.earlier_moves, renames)
        self._labels = label_samples(
            labelled, label, renames, options.labels, inherited, errors, diagnostics
        )
        diagnostics.emit()

        # 3. Decide the genes, and check that the filters on the matrix can work with them.
        self.vocabulary = self._resolve_genes(sources)
        self._value_kinds = source_fields.sampled_value_kinds(self.names, self.vocabulary)
        with errors.tolerated():
            check_matrix_filters(
                options.filters, self.fields, self.names, self.vocabulary, diagnostics
            )

        # 4. Build the schema, as far as it is known before any sample is dropped.
        self._schema = schema = self._initial_schema(self._renames)

        # 5. Prepare the roll-up, `--where` and the splits, which `_assign` applies.
        self._roll_up = plan_roll_up(options.labels, schema, existing, errors, diagnostics)
        self._where = None
        with errors.tolerated():
            inherited.require_where_columns(options.filters.where, samples)
            self._where = samples.evaluate(options.filters.where, "--where", schema, errors)
        self._splitter = Splitter(
            samples,
            sources,
            options.splits,
            seed,
            schema,
            existing,
            errors,
            diagnostics,
            is_inherited=options.inherits_splits,
        )
        diagnostics.emit()

    def candidates(self) -> Assignment:
        """Return every row that may be kept. Without filters on the matrix, this is final."""
        if not self._options.filters.matrix_flags:
            return self._assigned_from_obs[0]
        # Class sizes are not known yet, so skip the class filters, and report nothing.
        kept = KeptRows(len(self._samples.obs), self._where)
        with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
            labels = self._classify(kept.mask, Diagnostics())
        labels = self._with_final_codes(labels, Diagnostics())
        return self._split(kept, labels)

    def preview(self) -> Outcome:
        """Return what `finish` would if no cell failed a filter on the matrix."""
        if flags := self._options.filters.matrix_flags:
            note(f"{', '.join(flags)}: not applied until the matrix is read.")
        return self._outcome(*self._assigned_from_obs, None, self._schema.values)

    def finish(self, measures: Measures) -> Outcome:
        """Return the final outcome, once every candidate has been read and measured."""
        if self._options.filters.matrix_flags:
            assignment, diagnostics = self._assign(measures)
        else:
            assignment, diagnostics = self._assigned_from_obs
        kept_sources = np.flatnonzero(assignment.kept_by_source(self.sizes))
        values = source_fields.final_value_kind(
            self._value_kinds, measures.values, kept_sources.tolist(), self._inherited, diagnostics
        )
        report_identical_samples(self._samples, assignment, measures, diagnostics)
        diagnostics.emit()
        return self._outcome(assignment, diagnostics, measures, values)

    def _resolve_genes(self, sources: Sequence[Source]) -> Vocabulary | None:
        inherited, vocabulary = self._inherited, None
        with self._problems.tolerated():
            gene_maps = inherited.earlier_gene_maps()
            if path := self._options.genes.gene_map:
                gene_maps.append(gene_map := inherited.gene_map(path))
                # The manifest keeps one copy of the table, for an append after the file has gone.
                ids = [gene_map.old, gene_map.new]
                if not inherited.existing or ids != inherited.existing.gene_map:
                    self._diagnostics.findings["gene_map_ids"] = ids
            vocabulary = resolve_genes(
                sources,
                self._samples.organisms(),
                inherited.without_unusable_files(self._options.genes),
                inherited.schema,
                frozen=inherited.frozen,
                id_column=self._options.read.gene_ids,
                appending=inherited.appending,
                gene_maps=gene_maps,
            )
            if vocabulary and inherited.schema and inherited.schema.var is not None:
                added = vocabulary.var.iloc[len(inherited.schema.var) :]
                new = added.index[added["is_gene"].to_numpy(bool)].tolist()
                for path in self._options.genes.gene_positions:
                    inherited.require_file(path, "--gene-positions FILE", "position", "gene", new)
        return vocabulary

    def _initial_schema(self, renames: dict[str, str]) -> Schema:
        inherited = self._inherited
        # With `--like --no-label`, only the genes and encoders are inherited, not the classes.
        previous = inherited.schema if inherited.appending or self.label else None
        schema = Schema(
            fields=self.fields,
            label=previous.label if previous else self.label,
            classes=previous.classes if previous else (),
            values=source_fields.common_value_kind(self._value_kinds, inherited, self._problems),
            var=self.vocabulary.var if self.vocabulary else None,
            encoders={},
            hierarchies={},
        )
        with self._problems.tolerated():
            obs, options = self._samples.obs, self._options.labels
            schema, findings = add_encoders_and_hierarchies(
                schema, obs, self.label, renames, options, inherited
            )
            self._diagnostics.findings |= findings
        return schema

    @cached_property
    def _assigned_from_obs(self) -> tuple[Assignment, Diagnostics]:
        assignment, diagnostics = self._assign(None)
        diagnostics.emit()
        return assignment, diagnostics

    def _assign(self, measures: Measures | None) -> tuple[Assignment, Diagnostics]:
        """Filter, classify and split the samples. Filters on the matrix need `measures`."""
        filters, diagnostics = self._options.filters, Diagnostics()
        kept = KeptRows(len(self._samples.obs), self._where)
        if measures is not None:
            kept.filter_by_matrix(measures, filters)
        labels = self._classify(kept.mask, diagnostics)
        kept.filter_by_class(labels, self._stored_sizes, filters, self._seed, diagnostics)
        labels = self._with_final_codes(labels, diagnostics)
        assignment = self._split(kept, labels)
        report_classes(assignment, diagnostics)
        if assignment.size:
            report_splits(self._splitter, assignment, diagnostics)
        return assignment, diagnostics

    @cached_property
    def _stored_sizes(self) -> dict[ClassName, int]:
        """The number of samples already stored in each inherited class."""
        sizes = self._splitter.stored_counts(len(self._schema.classes))[1:].sum(axis=1)
        return dict(zip(self._schema.classes, sizes.tolist(), strict=True))

    def _classify(self, kept: np.ndarray, diagnostics: Diagnostics) -> Labels:
        """Return the `kept` rows' labels, rolled up, and limited to the classes of `--like`."""
        labels, frozen = self._labels.only(kept), self._inherited.frozen and bool(self.label)
        if self._roll_up is not None and kept.any():
            with self._problems.tolerated():
                labels = self._roll_up.apply(labels, self._stored_sizes, diagnostics, frozen=frozen)
        return labels.limited_to(self._schema.classes, diagnostics) if frozen else labels

    def _moves(self, diagnostics: Diagnostics) -> dict[str, str]:
        """Return where `--rename-labels` and `--roll-up` put each label."""
        return composed(self._renames, diagnostics.findings.get("rolled_up", {}))

    def _with_final_codes(self, labels: Labels, diagnostics: Diagnostics) -> Labels:
        first: Sequence[ClassName] = self._schema.classes
        if not self._inherited.schema:
            first = self._inherited.kept.classes(self.label, self._moves(diagnostics))
        return labels.coded_after(first, self.label)

    def _split(self, kept: KeptRows, labels: Labels) -> Assignment:
        splits = None
        with self._problems.tolerated():
            kept.require_some()
            splits = self._splitter.assign(kept.mask, labels)
            self._splitter.require_filled(splits)
        if splits is None:  # A dry run goes on with every sample in train.
            splits = np.where(kept.mask, np.int8(TRAIN), np.int8(DROPPED))
        seen = self._splitter.seen(splits)
        return Assignment(labels.codes, splits, tuple(labels.names), kept.dropped, seen)

    def _with_current_seen(
        self, assignment: Assignment, diagnostics: Diagnostics
    ) -> tuple[BlockTable, Assignment]:
        """Take a stored `_seen` out of obs, and count it again if the splits are kept."""
        obs, splitter = self._samples.obs, self._splitter
        if not (screens := self._inherited.kept.screens()):
            return obs, assignment
        if assignment.seen is None and (splitter.own_columns or splitter.already_split is not None):
            splits, existing = assignment.splits, self._inherited.existing
            seen = count_again(obs, screens, splits, splitter.controls, existing, diagnostics)
            assignment = replace(assignment, seen=seen)
        return obs.without(["_seen"]), assignment

    def _outcome(
        self,
        assignment: Assignment,
        diagnostics: Diagnostics,
        measures: Measures | None,
        values: str | None,
    ) -> Outcome:
        genes = self.vocabulary
        obs, assignment = self._with_current_seen(assignment, diagnostics)
        obs = with_own_columns(obs, assignment, measures if genes else None)
        kept = assignment.kept()
        schema = without_unused_values(self._schema, obs, kept, self._inherited)
        schema = replace(schema, classes=assignment.classes, values=values)
        self._inherited.kept.report(schema, self._moves(diagnostics), self.label, diagnostics)
        obs = self._inherited.kept.without_leftovers(obs, kept, diagnostics)
        diagnostics.emit()
        gene_findings = genes.findings if genes else {}
        return Outcome(
            assignment=assignment,
            obs=obs,
            schema=schema,
            panels=genes.panels if genes else np.zeros((0, 0), bool),
            source_panels=tuple(genes.source_panels) if genes else (0,) * len(self.names),
            findings=gene_findings | self._diagnostics.findings | diagnostics.findings,
        )
