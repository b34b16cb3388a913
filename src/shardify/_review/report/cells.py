"""The report's numbers on cells and genes. All are binned, so the page's size is bounded."""

import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from shardify._store.catalog import Catalog
from shardify._store.tables import read_obs

_BARS = 48
_GENE_BINS = 200
_GENOME_BINS = 160
_MOST_SEQUENCES = 64
_CHROMOSOME = re.compile(r"(chr)?(\d{1,2}[A-Z]?|[IVX]+|[YZWM]|MT)", re.IGNORECASE)


def depth(catalog: Catalog) -> dict[str, Any] | None:
    """How the cells' totals and numbers of genes are spread, and their medians in each input."""
    manifest = catalog.manifest
    if not manifest.values:
        return None
    obs = read_obs(catalog, ["_total_counts", "_n_genes"])
    edges = _input_edges(catalog)
    return {
        "total": spread(obs["_total_counts"].to_numpy(), edges, whole=manifest.values == "counts"),
        "genes": spread(obs["_n_genes"].to_numpy(), edges, whole=True),
    }


def _input_edges(catalog: Catalog) -> np.ndarray:
    parts = catalog.manifest.parts
    return np.cumsum([0, *(source.samples for part in parts for source in part.sources)])


def spread(values: np.ndarray, input_edges: np.ndarray, *, whole: bool) -> dict[str, Any]:
    """A histogram and quantiles. `zeros` are those that a log scale has no place for."""
    # Values that are not counts can overflow when they are summed.
    values = np.nan_to_num(values, posinf=1e300, neginf=-1e300) if not whole else values
    medians = [
        float(np.median(values[start:stop])) if stop > start else None
        for start, stop in itertools.pairwise(input_edges.tolist())
    ]
    quantiles = np.quantile(values, [0, 0.05, 0.5, 0.95, 1])
    low, high = quantiles[0], quantiles[-1]
    least = float(values.min(where=values > 0, initial=values.max()))
    log = bool(whole and high > 0 and high >= 20 * least)
    if log:
        edges = np.unique(np.rint(np.geomspace(least, high + 1, _BARS + 1)))
    elif whole:
        step = -(-(high + 1 - low) // _BARS)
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
    """Which genes each input measured, unless all measured all.

    Genes run from the most widely measured to the least, with those of the same inputs together.
    A strip has a digit for each bin of them: 0 for none measured, 9 for all.
    """
    if not catalog.manifest.values:
        return None
    rows = _input_edges(catalog)
    filled = np.flatnonzero(np.diff(rows))
    used, owners = np.unique(catalog.panels_of(rows[filled]), return_inverse=True)
    table = catalog.panels[used]
    if table.all():
        return None
    inputs = np.zeros(catalog.width, np.int64)
    for row, users in zip(table, np.bincount(owners), strict=True):
        inputs += users * row
    order = np.lexsort((*np.packbits(~table, axis=0)[::-1], -inputs))
    edges = np.unique(np.linspace(0, catalog.width, _GENE_BINS + 1).astype(np.int64))
    strips = []
    for row in table:
        share = np.add.reduceat(row[order], edges[:-1], dtype=np.int64) / np.diff(edges)
        strips.append("".join(map(str, (np.ceil(8 * share) + (share == 1)).astype(int).tolist())))
    return {
        "inputs": filled.tolist(),
        "panels": owners.tolist(),
        "genes": table.sum(axis=1).tolist(),
        "strips": strips,
        "in_all": int((inputs == len(filled)).sum()),
        "in_one": int((inputs == 1).sum()),
        "in_none": int((inputs == 0).sum()),
    }


def genomes(var: pd.DataFrame | None) -> list[dict[str, Any]] | None:
    """For each organism, how many genes start in each stretch of each chromosome."""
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
    shown = sorted((main or ranked)[:_MOST_SEQUENCES], key=_karyotype_order)
    longest = max(int(starts[name].max()) for name in shown) + 1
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
    pieces = re.split(r"([0-9]{1,18})", re.sub("(?i)^chr", "", name))
    numbered = [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]
    return not _CHROMOSOME.fullmatch(name), pieces[0].upper() in ("M", "MT"), numbered
