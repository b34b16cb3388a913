"""The filter options, which decide which samples are kept."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardify._core.blocks import row_blocks
from shardify._core.errors import InputError, listing
from shardify._core.options import flag_of
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.genes.vocabulary import Vocabulary
from shardify._resolve.labels.classes import Labels
from shardify._resolve.options import FilterOptions
from shardify._resolve.outcome import Measures
from shardify._resolve.random_keys import choose_rows
from shardify._resolve.source_fields import are_cells
from shardify._schema.classes import UNKNOWN, ClassName
from shardify._schema.fields import Field


def check_matrix_filters(
    options: FilterOptions,
    fields: Sequence[Field],
    sources: Sequence[str],
    genes: Vocabulary | None,
    diagnostics: Diagnostics,
) -> None:
    """Refuse, or warn of, a filter on the matrix that cannot work as meant on these sources."""
    if (flags := options.matrix_flags) and not are_cells(fields):
        raise InputError(f"{flags[0]} filters cells, and {sources[0]} holds none. Leave it out.")
    if genes is None:
        return
    on_counts = [flag for flag in flags if flag != "--min-genes"]
    others = [name for name, kind in zip(sources, genes.values, strict=True) if kind == "other"]
    if on_counts and others:
        diagnostics.warn(
            f"The values of {listing(others, 3)} are not counts, so a threshold for counts may not "
            f"suit {' and '.join(on_counts)}. To use counts instead, name them with --counts."
        )
    if options.max_mito is None:
        return
    no_mito = [name for name, knows in zip(sources, genes.knows_mito, strict=True) if not knows]
    message = f"No gene of {listing(no_mito, 3)} is known to be mitochondrial"
    if len(no_mito) == len(sources):
        raise InputError(
            f"{message}, so --max-mito would drop nothing. If there are some, give "
            "--gene-positions or add their symbols to var. If not, leave the option out."
        )
    if no_mito:
        diagnostics.warn(f"{message}, so --max-mito drops no cell there.")


class KeptRows:
    """The input rows that the filters have left so far, starting with those that satisfy `where`.

    Attributes:
        mask: Whether each input row is left.
        dropped: By option, how many rows it dropped of those that earlier filters left.
    """

    def __init__(self, count: int, where: np.ndarray | None) -> None:
        self.mask = np.ones(count, bool)
        self.dropped: dict[str, int] = {}
        if where is not None:
            self._keep(where, "where")

    def _keep(self, passes: np.ndarray, option: str, rows: slice = slice(None)) -> None:
        failed = int(np.count_nonzero(self.mask[rows] & ~passes))
        self.dropped[option] = self.dropped.get(option, 0) + failed
        self.mask[rows] &= passes

    def filter_by_matrix(self, measures: Measures, options: FilterOptions) -> None:
        for rows in row_blocks(len(self.mask)):
            cells = measures.read(rows)
            if options.min_genes is not None:
                self._keep(cells["genes"] >= options.min_genes, "min_genes", rows)
            if options.min_counts is not None:
                self._keep(cells["total"] >= options.min_counts, "min_counts", rows)
            if options.max_mito is not None:
                # An empty cell's fraction is NaN, which does not exceed the limit.
                with np.errstate(divide="ignore", invalid="ignore"):
                    fractions = cells["mito"] / cells["total"]
                self._keep(~(fractions > options.max_mito), "max_mito", rows)

    def filter_by_class(
        self,
        labels: Labels,
        stored_sizes: Mapping[ClassName, int],
        options: FilterOptions,
        seed: int,
        diagnostics: Diagnostics,
    ) -> None:
        """Filter by class size, and take their labels from the rows that are dropped.

        A class's size includes its `stored_sizes`. Samples without a label all stay.
        """
        if options.min_class_size is None and options.max_per_class is None:
            return
        stored = np.array([stored_sizes.get(name, 0) for name in labels.names], np.int64)
        if options.min_class_size is not None:
            sizes = labels.sizes()
            small = (sizes > 0) & (sizes + stored < options.min_class_size)
            self._keep(~np.append(small, False)[labels.codes], "min_class_size")
            if names := [labels.names[code] for code in np.flatnonzero(small).tolist()]:
                diagnostics.note(
                    f"--min-class-size dropped {counted(len(names), 'class')}: {listing(names)}."
                )
        if options.max_per_class is not None:
            room = np.clip(options.max_per_class - stored, 0, len(self.mask))
            limits = np.append(len(self.mask), room)
            mask = choose_rows(self.mask, labels.codes, limits, seed, "max_per_class")
            self._keep(mask, "max_per_class")
        labels.codes[~self.mask] = UNKNOWN

    def require_some(self) -> None:
        if self.mask.any():
            return
        causes = [f"{flag_of(name)} dropped {n:,}" for name, n in self.dropped.items() if n]
        if not causes:
            raise InputError("The inputs hold no samples, so there is nothing to convert.")
        raise InputError(f"No sample is left: {', '.join(causes)}. Loosen the filters.")
