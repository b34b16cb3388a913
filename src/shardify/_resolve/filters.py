"""Which samples are kept. Each filter counts only what those before it left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._core.options import flag_of
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.genes.vocabulary import Vocabulary
from shardify._resolve.labels.classes import Labels
from shardify._resolve.options import FilterOptions
from shardify._resolve.outcome import Measures
from shardify._resolve.random_keys import choose
from shardify._schema.classes import ClassName


def matrix_filters(options: FilterOptions) -> list[str]:
    """The flags given that cannot be applied until the matrix is read."""
    names = ("min_genes", "min_counts", "max_mito")
    return [flag_of(name) for name in names if getattr(options, name) is not None]


def require_measurable(
    options: FilterOptions,
    cells: bool,
    sources: Sequence[str],
    genes: Vocabulary | None,
    remarks: Diagnostics,
) -> None:
    """Refuse a filter on the matrix that could not drop what it is meant to."""
    if (flags := matrix_filters(options)) and not cells:
        raise InputError(f"{flags[0]} filters cells, and {sources[0]} holds none. Leave it out.")
    if genes is None:
        return
    on_counts = [flag for flag in flags if flag != "--min-genes"]
    others = [name for name, kind in zip(sources, genes.values, strict=True) if kind == "other"]
    if on_counts and others:
        remarks.warnings.append(
            f"The values of {listing(others, 3)} are not counts, so a threshold for counts may not "
            f"suit {' and '.join(on_counts)}. If the file has counts too, name them with --counts."
        )
    if options.max_mito is None:
        return
    blind = [name for name, knows in zip(sources, genes.knows_mito, strict=True) if not knows]
    message = f"No gene of {listing(blind, 3)} is known to be mitochondrial"
    if len(blind) == len(sources):
        raise InputError(
            f"{message}, so --max-mito would drop nothing. If there are some, give "
            "--gene-positions or add their symbols to var. If not, leave the option out."
        )
    if blind:
        remarks.warnings.append(f"{message}, so --max-mito drops no cell there.")


@dataclass
class KeptRows:
    """The input rows that are left, and how many each filter dropped."""

    rows: np.ndarray
    dropped: dict[str, int] = field(default_factory=dict)

    def keep(self, kept: np.ndarray, option: str) -> None:
        self.dropped[option] = len(kept) - int(np.count_nonzero(kept))
        self.rows = self.rows[kept]

    def by_matrix(self, measures: Measures, options: FilterOptions) -> None:
        if options.min_genes is not None:
            self.keep(measures.genes[self.rows] >= options.min_genes, "min_genes")
        if options.min_counts is not None:
            self.keep(measures.total[self.rows] >= options.min_counts, "min_counts")
        if options.max_mito is not None:
            # An empty cell has no share to exceed the limit.
            with np.errstate(divide="ignore", invalid="ignore"):
                shares = measures.mito[self.rows] / measures.total[self.rows]
            self.keep(~(shares > options.max_mito), "max_mito")

    def by_class(
        self,
        labels: Labels,
        held: Mapping[ClassName, int],
        options: FilterOptions,
        seed: int,
        remarks: Diagnostics,
    ) -> Labels:
        """Filter by class size, and give the labels that are left.

        Samples without a label are no class, and all stay. `held` are the sizes of the classes
        that the shard set already has.
        """
        if options.min_class_size is None and options.max_per_class is None:
            return labels
        before = np.array([held.get(name, 0) for name in labels.names], np.int64)
        if options.min_class_size is not None:
            sizes = labels.sizes()
            small = (sizes > 0) & (sizes + before < options.min_class_size)
            kept = ~np.append(small, False)[labels.codes]
            self.keep(kept, "min_class_size")
            labels = labels.take(kept)
            if names := [labels.names[code] for code in np.flatnonzero(small).tolist()]:
                remarks.notes.append(
                    f"--min-class-size dropped {counted(len(names), 'class')}: {listing(names)}."
                )
        if options.max_per_class is not None:
            room = np.clip(options.max_per_class - before, 0, len(self.rows))
            quotas = np.append(len(self.rows), room)
            kept = choose(self.rows, labels.codes + 1, quotas, seed, "max_per_class")
            self.keep(kept, "max_per_class")
            labels = labels.take(kept)
        return labels

    def require_some(self) -> None:
        if len(self.rows):
            return
        causes = [f"{flag_of(name)} dropped {n:,}" for name, n in self.dropped.items() if n]
        if not causes:
            raise InputError("The inputs hold no samples, so there is nothing to convert.")
        raise InputError(f"No sample is left: {', '.join(causes)}. Loosen the filters.")
