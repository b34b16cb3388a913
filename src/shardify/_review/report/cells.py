"""The report's numbers on cells and genes, which `page/cells.js` draws.

All are binned, so that the page's size does not grow with the cells.
"""

import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from shardify._store.catalog import Catalog
from shardify._store.obs.table import StoredObs

_BARS = 48
_GENE_BINS = 200
_GENOME_BINS = 160
_MAX_SEQUENCES = 64
_CHROMOSOME = re.compile(r"(chr)?(\d{1,2}[A-Z]?|[IVX]+|[YZWM]|MT)", re.IGNORECASE)


def depth(catalog: Catalog) -> dict[str, Any] | None:
    """Return the distributions of the cells' totals and of their numbers of genes."""
    manifest = catalog.manifest
    if not manifest.values:
        return None
    obs, edges, values = StoredObs(catalog), _input_edges(catalog), np.empty(len(catalog))

    def of_column(name: str, *, whole: bool) -> dict[str, Any]:
        for rows, frame in obs.blocks([name]):
            values[rows] = frame[name].to_numpy(float)
        return distribution(values, edges, whole=whole)

    return {
        "total": of_column("_total_counts", whole=manifest.values == "counts"),
        "genes": of_column("_n_genes", whole=True),
    }


def _input_edges(catalog: Catalog) -> np.ndarray:
    """Return the first row of each input, and then the number of rows."""
    parts = catalog.manifest.parts
    return np.cumsum([0, *(source.samples for part in parts for source in part.sources)])


def distribution(values: np.ndarray, input_edges: np.ndarray, *, whole: bool) -> dict[str, Any]:
    """Return a histogram of the values, their quantiles, and their median in each input.

    `whole` says that the values are whole numbers. In the result, `zeros` counts the values that
    the histogram leaves out because its scale is logarithmic.
    """
    if not whole:  # Values that are not counts can overflow when they are summed.
        np.nan_to_num(values, copy=False, posinf=1e300, neginf=-1e300)
    medians = [
        float(np.median(values[start:stop])) if stop > start else None
        for start, stop in itertools.pairwise(input_edges.tolist())
    ]
    quantiles = np.quantile(values, [0, 0.05, 0.5, 0.95, 1])
    low, high = quantiles[0], quantiles[-1]
    least = float(values.min(where=values > 0, initial=values.max()))
    # Whole numbers get whole edges, on a log scale if they span a factor of 20.
    log = bool(whole and high > 0 and high >= 20 * least)
    if log:
        edges = np.unique(np.rint(np.geomspace(least, high + 1, _BARS + 1)))
    elif whole:
        step = -(-(high + 1 - low) // _BARS)  # Rounded up.
        edges = low + step * np.arange((high - low) // step + 2)
    else:
        margin = 0 if high - low > 1e-6 * abs(high) else max(abs(high) / 100, 0.5)
        edges = np.linspace(low - margin, high + margin, _BARS + 1)
    counts = np.histogram(values, edges)[0]
    return {
        "log": log,
        "whole": whole,
        "edges": edges.tolist(),
        "counts": counts.tolist(),
        "zeros": len(values) - int(counts.sum()),
        "quantiles": quantiles.tolist(),
        "medians": medians,
    }


def panels(catalog: Catalog) -> dict[str, Any] | None:
    """Return which genes each input measured, or None if every input measured every gene.

    Genes are sorted from the most widely measured to the least, with those of the same inputs
    together, and then binned. A panel's strip has a digit for each bin, from 0 if it has none of
    the bin's genes to 9 if it has all.
    """
    if not catalog.manifest.values:
        return None
    rows = _input_edges(catalog)
    filled = np.flatnonzero(np.diff(rows))
    used, input_panels = np.unique(catalog.panels_of(rows[filled]), return_inverse=True)
    table = catalog.panels[used]
    if table.all():
        return None
    inputs = np.zeros(catalog.width, np.int64)  # For each gene, how many inputs measured it.
    for row, n_inputs in zip(table, np.bincount(input_panels), strict=True):
        inputs += n_inputs * row
    order = np.lexsort((*np.packbits(~table, axis=0)[::-1], -inputs))
    edges = np.unique(np.linspace(0, catalog.width, _GENE_BINS + 1).astype(np.int64))
    strips = []
    for row in table:
        share = np.add.reduceat(row[order], edges[:-1], dtype=np.int64) / np.diff(edges)
        strips.append("".join(map(str, (np.ceil(8 * share) + (share == 1)).astype(int).tolist())))
    return {
        "inputs": filled.tolist(),
        "panels": input_panels.tolist(),
        "genes": table.sum(axis=1).tolist(),
        "strips": strips,
        "in_all": int((inputs == len(filled)).sum()),
        "in_one": int((inputs == 1).sum()),
        "in_none": int((inputs == 0).sum()),
    }


def genomes(var: pd.DataFrame | None) -> list[dict[str, Any]] | None:
    """Return, for each organism, how many genes start in each bin of each chromosome."""
    if var is None or "position_bin" not in var:
        return None
    genes = var.loc[var["is_gene"].to_numpy(bool), var.columns.isin(["chromosome", "start"])]
    organisms = var["organism"] if "organism" in var else pd.Series("", var.index)
    groups = genes.groupby(organisms.astype(object).fillna("")[genes.index].to_numpy())
    found = [_genome(str(name), own) for name, own in groups if (own["start"] >= 0).any()]
    return sorted(found, key=lambda genome: -genome["genes"]) or None


def _genome(organism: str, genes: pd.DataFrame) -> dict[str, Any]:
    placed = genes[genes["start"] >= 0]
    starts = {str(n): s.to_numpy() for n, s in placed.groupby("chromosome", observed=True)["start"]}
    # An assembly has hundreds of scaffolds with a gene or two, which would bury its chromosomes.
    ranked = sorted(starts, key=lambda name: (not _CHROMOSOME.fullmatch(name), -len(starts[name])))
    main = [n for n in ranked if _CHROMOSOME.fullmatch(n) or len(starts[n]) >= len(placed) / 100]
    shown = sorted((main or ranked)[:_MAX_SEQUENCES], key=_karyotype_order)
    longest = max(int(starts[name].max()) for name in shown) + 1
    # A bin's length in bases, rounded to two significant digits.
    step = int(float(f"{-(-longest // _GENOME_BINS):.2g}"))
    return {
        "organism": organism,
        "genes": len(genes),
        "placed": len(placed),
        "step": step,
        "chromosomes": [
            {"name": name, "counts": np.bincount(starts[name] // step).tolist()} for name in shown
        ],
        "other_sequences": len(starts) - len(shown),
    }


def _karyotype_order(name: str) -> tuple[bool, bool, list[Any]]:
    """Return a key that sorts as chr2, chr10, chrX, chrM, and then the scaffolds."""
    pieces = re.split(r"([0-9]{1,18})", re.sub("(?i)^chr", "", name))
    numbered = [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]
    return not _CHROMOSOME.fullmatch(name), pieces[0].upper() in ("M", "MT"), numbered
