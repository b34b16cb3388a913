"""Every decision of a conversion: first those that obs and var allow, then the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardify._core.errors import note, warn
from shardify._core.lazy import cached_property
from shardify._resolve.assigner import Assigner, Known
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.filters import matrix_filters, require_measurable
from shardify._resolve.genes.vocabulary import Vocabulary, resolve_genes
from shardify._resolve.inherited import OptionFiles
from shardify._resolve.labels.labelling import Labelling
from shardify._resolve.obs import gather, kept_obs
from shardify._resolve.ontology.hierarchies import resolve_hierarchies
from shardify._resolve.ontology.kept_codes import trimmed
from shardify._resolve.options import ResolveOptions
from shardify._resolve.outcome import Assignment, Existing, Measures, Outcome
from shardify._resolve.rules import Rules
from shardify._resolve.source_fields import common_fields, unstored_findings
from shardify._resolve.splits.leaks import report_identical
from shardify._resolve.values import Matrices, are_cells, require_one_kind_of_sample
from shardify._schema.fields import Field, merge_fields
from shardify._schema.schema import Schema
from shardify._sources.base import Source


class Resolver:
    """Decides genes, classes, filters and splits. It reads obs and var, and no matrix.

    Args:
        existing: The shard set to append to.
        like: The schema whose genes, classes and encoders to take.
        problems: For a dry run: each problem is appended here instead of raised, and resolving
            goes on as far as it can.

    Attributes:
        names: Of each source, as in `obs["_source"]`.
        sizes: Each source's number of samples.
        fields: Of the whole shard set.
        vocabulary: None where the samples are not cells.
        label: The obs columns that give the class.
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
    ) -> None:
        self._options, self._problems = options, Problems(problems)
        self._previous = existing.schema if existing else like
        self._remarks, self._said = Diagnostics(), set[str]()
        taken = existing.obs["_source"].unique() if existing else ()
        self._samples = gather(sources, taken, self._problems)
        self.names, self.sizes = self._samples.names, self._samples.sizes
        self.fields = self._merge_fields(sources, existing, frozen=like is not None)
        self._remarks.findings |= unstored_findings(sources)

        self._files = OptionFiles.check(options, existing)
        if self._files.digests:
            self._remarks.findings["file_digests"] = self._files.digests
        labelling = Labelling(
            options,
            self._previous,
            like is not None,
            self._problems,
            self._remarks,
            self._files,
            existing.renames if existing else {},
        )
        self._samples, self.label = labelling.choose(
            self._samples, sources, appending=existing is not None
        )
        labels = labelling.labels(self._samples, self.label)
        self._say(self._remarks)

        self.vocabulary: Vocabulary | None = None
        with self._problems.tolerated():
            organisms, genes = self._samples.organisms(), self._files.usable(options.genes)
            self.vocabulary = resolve_genes(
                sources,
                organisms,
                genes,
                self._previous,
                frozen=like is not None,
                id_column=options.read.gene_ids,
                appending=existing is not None,
            )
            self._require_positions()
        owner = "the shard set" if existing else "the --like schema"
        self._matrices = Matrices.of(self.names, self.vocabulary, owner, self._previous)
        with self._problems.tolerated():
            cells = are_cells(self.fields)
            require_measurable(options.filters, cells, self.names, self.vocabulary, self._remarks)

        # Without a label of its own, a conversion takes only genes and encoders from `like`.
        inherited = self._previous if existing or (like and self.label) else None
        self._schema = self._describe(inherited, labelling)
        rules = Rules(self._samples, self._schema, self._problems)
        defaults = [source.default_split() for source in sources]
        self._assigner = Assigner(
            label=self.label,
            labels=labels,
            known=Known.of(self._schema.classes, bool(like and self.label), existing),
            roll_up=labelling.roll_up(
                self._schema.label, self._schema.hierarchies, existing.rolled_up if existing else {}
            ),
            where=rules.matches(options.filters.where, "--where"),
            filters=options.filters,
            splitter=rules.splitter(
                options.splits, seed, defaults, existing.obs if existing else None, self._remarks
            ),
            seed=seed,
            problems=self._problems,
        )
        self._say(self._remarks)

    def candidates(self) -> Assignment:
        """Every row that may still be kept, with provisional classes and splits."""
        if matrix_filters(self._options.filters):
            return self._assigner.provisional()
        return self._without_matrix[0]

    def preview(self) -> Outcome:
        """What `finish` would give if no cell failed a filter on the matrix."""
        if flags := matrix_filters(self._options.filters):
            self._say(
                Diagnostics(notes=[f"{', '.join(flags)}: not applied until the matrix is read."])
            )
        return self._outcome(*self._without_matrix, None, self._schema.values)

    def finish(self, measures: Measures) -> Outcome:
        """The final word, once every candidate has been read. Its rows are among theirs."""
        if matrix_filters(self._options.filters):
            remarks = Diagnostics()
            assignment = self._assigner.assign(measures, remarks)
        else:
            assignment, remarks = self._without_matrix
        # Sources whose samples are all dropped have no say in the kind of values.
        kept = np.flatnonzero(np.bincount(self._samples.source_of(assignment.rows)))
        values = self._matrices.settle(measures.values, kept.tolist(), remarks)
        report_identical(self._samples, assignment, measures.digest, remarks)
        self._say(remarks)
        return self._outcome(assignment, remarks, measures, values)

    @cached_property
    def _without_matrix(self) -> tuple[Assignment, Diagnostics]:
        remarks = Diagnostics()
        assignment = self._assigner.assign(None, remarks)
        self._say(remarks)
        return assignment, remarks

    def _merge_fields(
        self, sources: Sequence[Source], existing: Existing | None, *, frozen: bool
    ) -> tuple[Field, ...]:
        own = [(name, source.fields()) for name, source in zip(self.names, sources, strict=True)]
        before = []
        if self._previous is not None:
            before = [("the shard set" if existing else "the --like schema", self._previous.fields)]
        with self._problems.tolerated():
            require_one_kind_of_sample(dict(before + own))
            appending = existing is not None
            return common_fields(before, own, self._remarks, appending=appending, frozen=frozen)
        return merge_fields(own[:1])

    def _require_positions(self) -> None:
        """Ask for an inherited annotation that cannot be used, if the inputs bring new genes."""
        if self.vocabulary and self._previous and self._previous.var is not None:
            added = self.vocabulary.var.iloc[len(self._previous.var) :]
            new = added.index[added["is_gene"].to_numpy(bool)].tolist()
            paths = self._options.genes.gene_positions
            self._files.require(paths, "--gene-positions FILE", "position for the gene", new)

    def _describe(self, inherited: Schema | None, labelling: Labelling) -> Schema:
        """The schema as far as it is known before any sample is dropped."""
        schema = Schema(
            fields=self.fields,
            label=inherited.label if inherited else self.label,
            classes=inherited.classes if inherited else (),
            values=self._matrices.sampled_kind(self._problems),
            var=self.vocabulary.var if self.vocabulary else None,
            encoders={},
            hierarchies={},
        )
        with self._problems.tolerated():
            found = resolve_hierarchies(
                self._samples.obs,
                self._options.labels,
                self.label,
                self._previous,
                frozen=labelling.frozen,
                renames=labelling.renames,
                option_files=self._files,
            )
            self._remarks.findings |= found.findings
            return replace(schema, encoders=found.encoders, hierarchies=found.hierarchies)
        return schema

    def _outcome(
        self,
        assignment: Assignment,
        remarks: Diagnostics,
        measures: Measures | None,
        values: str | None,
    ) -> Outcome:
        genes = self.vocabulary
        obs = kept_obs(self._samples, assignment, measures if genes else None)
        encoders, hierarchies = trimmed(
            self._schema.encoders,
            self._schema.hierarchies,
            self._previous.encoders if self._previous else {},
            obs if len(obs) < len(self._samples.obs) else None,
        )
        return Outcome(
            assignment=assignment,
            obs=obs,
            schema=replace(
                self._schema,
                classes=assignment.classes,
                values=values,
                encoders=encoders,
                hierarchies=hierarchies,
            ),
            panels=genes.panels if genes else np.zeros((0, 0), bool),
            source_panels=tuple(genes.source_panels) if genes else (0,) * len(self.names),
            findings={
                **(genes.findings if genes else {}),
                **self._remarks.findings,
                **remarks.findings,
            },
        )

    def _say(self, remarks: Diagnostics) -> None:
        for say, messages in ((note, remarks.notes), (warn, remarks.warnings)):
            for message in messages:
                if message not in self._said:
                    self._said.add(message)
                    say(message)
