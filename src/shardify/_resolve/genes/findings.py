"""What the user is told about the vocabulary, once for all inputs, and what the manifest keeps."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._resolve.genes.census import Census
from shardify._schema.fields import MATRIX
from shardify._schema.genes import WITHOUT_GENES

_EXAMPLES = 100


def report_genes(
    census: Census,
    var: pd.DataFrame,
    targets: np.ndarray,
    counted: np.ndarray,
    closed_by: str | None,
) -> dict[str, Any]:
    """Say what became of the inputs' genes, and give the facts for the manifest.

    Args:
        targets: Each feature's row of `var`, or -1.
        counted: Whether each feature counts in a cell's total.
        closed_by: What fixed the genes, if anything did.
    """
    inputs, measured_in = 0, np.zeros(len(var), np.int64)
    summed, summed_in, cut = np.zeros(len(var), bool), [], set()
    is_gene, geneless = census.features.is_gene, []
    for layout in census.layouts:
        features = layout.features[MATRIX]
        columns = np.bincount(targets[features] + 1, minlength=len(var) + 1)[1:]
        inputs += len(layout.sources)
        measured_in += len(layout.sources) * (columns > 0)
        summed |= columns > 1
        summed_in += layout.sources if (columns > 1).any() else []
        geneless += [] if is_gene[features].any() else layout.sources
        cut |= {name for name, own in layout.features.items() if (own < 0).any()}
    missing, common = measured_in == 0, int(np.count_nonzero(measured_in == inputs))
    dropped = len(pd.unique(census.features.ids[targets < 0]))
    others = Counter(census.features.kinds[~is_gene].tolist())
    organisms = var["organism"].value_counts(sort=False) if "organism" in var else {}
    organisms = {str(name): int(count) for name, count in organisms.items() if count}

    if summed.any():
        warn(
            f"{summed.sum():,} genes have several columns in {listing(summed_in, 3)}, which are "
            f"summed: {listing(var.index[summed])}."
        )
    if closed_by and missing.any():
        warn(
            f"{missing.sum():,} of the {len(var):,} genes of {closed_by} are in no input, and are "
            f"marked as not measured: {listing(var.index[missing])}."
        )
    if cut:
        warn(f"The layers {listing(sorted(cut))} lose the genes that the main matrix lacks.")
    if dropped:
        note(f"{dropped:,} of the inputs' genes are left out. They still count in a cell's total.")
    if len(organisms) > 1:
        note(f"The genes are of several organisms: {_tally(organisms)}.")
    elif inputs > 1 and common < len(var):
        note(f"{common:,} of the {len(var):,} genes are measured in every input.")
    if not (is_gene & counted).any() and others:
        note(
            f"No stored feature is a gene, so totals, filters, tokens and statistics count these "
            f"instead: {_tally(others)}."
        )
    elif others:
        note(f"These features are not genes, and count in no total of genes: {_tally(others)}.")
        if geneless:
            warn(
                f"No feature of {listing(geneless, 3)} is a gene. The cells there are totalled "
                "over all their features, and give no tokens."
            )
    return {
        "genes": len(var),
        "genes_in_every_input": common,
        "genes_left_out": dropped,
        "genes_summed": _some(var.index[summed]),
        "genes_in_no_input": _some(var.index[missing]),
        "other_features": dict(others),
        **({WITHOUT_GENES: len(geneless)} if others else {}),
        "organisms": organisms,
    }


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _some(ids: pd.Index) -> dict[str, Any]:
    return {"count": len(ids), "examples": ids[:_EXAMPLES].tolist()}
