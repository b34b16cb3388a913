"""Comparing the inputs' lists of genes, once `matching` has put the genes into one table.

In every function, `table` and `rows` are what `match_features` returned.
"""

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._resolve.genes.inputs import InputFeatures
from shardify._resolve.genes.table import GeneTable, most_common

FAIL_BELOW, WARN_BELOW = 0.1, 0.5
"""Shares of the shorter of two gene lists. Mouse and human symbols have about 1% in common."""


def widely_measured(
    inputs: InputFeatures, table: GeneTable, rows: np.ndarray, share: float
) -> np.ndarray:
    """Mark the genes that at least this share of the inputs of some one organism have."""
    members = list(zip(inputs.lists, _organisms(inputs, table, rows), strict=True))
    kept = np.zeros(len(table), bool)
    for organism in {organism for _, organism in members}:
        counts, n_inputs = np.zeros(len(table), np.int64), 0
        for feature_list in (own for own, name in members if name == organism):
            counts[rows[feature_list.measured]] += len(feature_list.sources)
            n_inputs += len(feature_list.sources)
        kept |= counts >= share * n_inputs * (1 - 1e-12)
    return kept


def check_overlap(
    inputs: InputFeatures, table: GeneTable, rows: np.ndarray, n_base: int, origin: str, fixed: bool
) -> None:
    """Raise or warn if an input has few genes in common with the base or with the other inputs.

    Each stated organism has a reference: its genes in the base, or else those of its largest
    input. Inputs are compared with it, largest first. Each that passes adds its genes to it.

    Args:
        n_base: The number of rows of `table` that are the base.
        origin: What messages call the base.
        fixed: The base is the whole vocabulary. Then no reference grows, and an input of an
            organism that the base lacks is compared with all of the base.
    """
    if not n_base and len(inputs.lists) == 1:
        return
    stated = [name for name in pd.unique(table.organisms[:n_base]) if name]
    stated += [own.organism for own in inputs.lists if own.states_organism]
    is_gene, stable = table.is_gene, inputs.features.stable
    if n_base and not is_gene[:n_base].any():
        # A list of peaks is compared with a multiome's peaks, not with its genes.
        is_gene = ~is_gene
    references: dict[str, tuple[np.ndarray, str]] = {}  # By organism: a mask, and whose it is.
    # Each is the message about the first input that fails, and then the names of the others.
    errors: list[str] = []
    warnings: list[str] = []
    members = zip(inputs.lists, _organisms(inputs, table, rows), strict=True)
    for feature_list, organism in sorted(members, key=lambda pair: -len(pair[0].features)):
        if organism not in stated:
            organism = stated[0] if stated else ""
        features, (source, *same_sources) = feature_list.features, feature_list.sources
        genes = np.zeros(len(table), bool)
        genes[rows[features[_typical(is_gene[rows[features]], stable[features])]]] = True
        if organism not in references:
            base = _base_genes(table[np.arange(n_base)], organism, fixed)
            base = np.pad(base, (0, len(table) - n_base))
            references[organism] = (base, origin) if base.any() else (genes, source)
        reference, name = references[organism]
        shared, shorter = np.count_nonzero(genes & reference), min(genes.sum(), reference.sum())
        if shared < WARN_BELOW * shorter:
            failed = errors if shared < FAIL_BELOW * shorter else warnings
            first = source if failed else _describe(table, genes, source, reference, name)
            failed += [first, *same_sources]
        if not fixed and shared >= FAIL_BELOW * shorter:
            reference |= genes

    if failed := errors or warnings:
        message = failed[0] + (f" Likewise {listing(failed[1:])}." if failed[1:] else "")
        if not errors:
            return warn(message)
        remedy = "convert them separately, or give --genes union to keep all genes side by side"
        raise InputError(
            f"{message} They may be ids and symbols, or of different organisms. Name the var "
            f"column of ids with --gene-ids, {'or leave the input out' if fixed else remedy}."
        )


def _organisms(inputs: InputFeatures, table: GeneTable, rows: np.ndarray) -> list[str]:
    """Return the organism of each of `inputs.lists`: its own, or else that of most of its genes."""
    known = [name for name in pd.unique(table.organisms) if name]
    if len(known) < 2:
        return [own.organism or "".join(known) for own in inputs.lists]
    return [
        own.organism or most_common(table.organisms[rows[own.features]]) for own in inputs.lists
    ]


def _typical(is_gene: np.ndarray, stable: np.ndarray) -> np.ndarray:
    """Mark the features to compare: the genes with stable ids or those without, whichever are more.

    Nearly half of a recent annotation's "symbols" are Ensembl ids, which would match a list of ids.
    """
    genes = is_gene if is_gene.any() else ~is_gene
    return genes & (stable == (2 * np.count_nonzero(stable & genes) > np.count_nonzero(genes)))


def _base_genes(base: GeneTable, organism: str, fixed: bool) -> np.ndarray:
    """Mark the genes of the base with which the inputs of this organism are compared."""
    genes = (base.organisms == organism) | (base.organisms == "")
    if fixed and not genes.any():
        genes[:] = True
    genes[genes] = _typical(base.is_gene[genes], base.stable[genes])
    return genes


def _describe(
    table: GeneTable, genes: np.ndarray, source: str, reference: np.ndarray, name: str
) -> str:
    """Describe how an input's genes differ from the reference, with examples from both."""
    shared = (genes & reference).sum()
    return (
        f"{source} has {counted(genes.sum(), 'gene')}, and only {shared:,} "
        f"{by_number(shared, 'is', 'are')} among the {reference.sum():,} of {name}. "
        f"{source} has {listing(table.ids[genes & ~reference][:4])}; "
        f"{name} has {listing(table.ids[reference & ~genes][:4])}."
    )
