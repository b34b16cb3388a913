"""The report's numbers on classes, which `page/classes.js` draws: sizes, hierarchy and ratios."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardify._core.errors import log
from shardify._review.summary import class_sizes
from shardify._sampling.options import SamplingOptions
from shardify._sampling.plan import MANY_REPEATS, Plan
from shardify._sampling.policies import (
    MaxRepeats,
    MaxSamples,
    Nested,
    Ratios,
    Saturating,
    Temperature,
)
from shardify._sampling.population import Population
from shardify._schema.classes import SPLITS, display, name_parts
from shardify._schema.hierarchy import Hierarchy, canonical_id, count_terms, outline
from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.manifest import Manifest


def sizes(manifest: Manifest, schema: Schema) -> dict[str, Any] | None:
    """Return the classes' names and their sizes in each split, as lists by class code.

    `readable` has the term's name for a class that is named by an ontology id, and is else empty.
    """
    if not manifest.label or not manifest.classes:
        return None
    table, names = class_sizes(manifest), [display(name) for name in manifest.classes]
    # Split the names by label column, so that an ontology id in any of them can be replaced.
    joint = list(map(name_parts, manifest.classes))
    columns = [list(values) for values in zip(*joint, strict=True)]
    for column, hierarchy in _label_hierarchies(schema).items():
        values = columns[manifest.label.index(column)]
        for code, term in enumerate(hierarchy.value_terms):
            if values[code] == term or canonical_id(values[code]):
                values[code] = hierarchy.name(term)
    readable = map(display, zip(*columns, strict=True))
    return {
        "names": names,
        "readable": [new if new != old else "" for new, old in zip(readable, names, strict=True)],
        "splits": {s: table[:-1, i].tolist() for i, s in enumerate(SPLITS) if table[:, i].any()},
    }


def hierarchies(manifest: Manifest, schema: Schema) -> list[dict[str, Any]] | None:
    """Return a tree for each column of the label whose terms nest."""
    totals = class_sizes(manifest)[:-1].sum(axis=1).tolist()
    trees = [_tree(column, found, totals) for column, found in _label_hierarchies(schema).items()]
    return [tree for tree in trees if any(tree["children"])] or None


def _label_hierarchies(schema: Schema) -> dict[str, Hierarchy]:
    return {c: schema.class_hierarchy(c) for c in schema.label if c in schema.hierarchies}


def _tree(column: str, hierarchy: Hierarchy, class_totals: list[int]) -> dict[str, Any]:
    """Return a tree as lists by term, largest first. `children` and `roots` index those lists."""
    own, totals = count_terms(hierarchy, zip(hierarchy.value_terms, class_totals, strict=True))
    roots, children = outline(hierarchy)
    terms = sorted(children, key=lambda term: (-totals[term], hierarchy.name(term), term))
    places = {term: place for place, term in enumerate(terms)}
    return {
        "column": column,
        "releases": [f"{name} {release}" for name, release in hierarchy.releases.items()],
        "names": [hierarchy.name(term) for term in terms],
        "ids": [term if term in hierarchy.names else "" for term in terms],
        "own": [own[term] for term in terms],
        "totals": [totals[term] for term in terms],
        "children": [sorted(places[child] for child in children[term]) for term in terms],
        "roots": sorted(places[root] for root in roots),
    }


def ratios(catalog: Catalog) -> dict[str, Any] | None:
    """Return what the loader's own plan draws in the first epoch of `train`, for each policy."""
    manifest = catalog.manifest
    if "train" not in catalog.splits():
        return None
    runs = catalog.runs_of("train")
    population = Population.from_runs(manifest.classes, runs.labels, runs.starts, runs.counts)
    labelled = population.sizes[population.labelled]
    if len(labelled) < 2:
        return None
    policies = []
    for code, meaning, policy in _policies(float(labelled.mean()), len(manifest.label) > 1):
        with _without_notes():
            table = Plan(population, SamplingOptions(ratios=policy)).summary()
        classes = table.iloc[: len(manifest.classes)]
        policies.append(
            {
                "code": code,
                "meaning": meaning,
                "epoch": int(table["draws"].sum()),
                "seen": int(np.minimum(table["draws"], table["size"]).sum()),
                "shares": [float(f"{share:.5g}") for share in classes["share"].tolist()],
                "draws": classes["draws"].tolist(),
            }
        )
    return {"policies": policies, "samples": len(population), "many": MANY_REPEATS}


def _policies(mean_size: float, joint: bool) -> Iterator[tuple[str, str, Ratios]]:
    """Yield each policy's code, its description, and the policy itself.

    Those that take a size are given the mean class size, rounded to one significant digit.
    """
    n = int(float(f"{mean_size:.1g}"))
    yield '"natural"', "each sample once", "natural"
    yield "Temperature(0.5)", "by the square root of size", Temperature(0.5)
    yield f"Saturating({n})", f"levels off above {n:,} samples", Saturating(n)
    yield f"MaxSamples({n})", f"at most {n:,} of a class", MaxSamples(n)
    yield "MaxRepeats(5)", "balanced, up to 5 repeats", MaxRepeats(5)
    if joint:
        yield "Nested()", "balanced level by level", Nested()
    yield '"balanced"', "every class alike", "balanced"


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    """Hide a plan's notes, which are meant for a user who has chosen the ratios."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    log.addFilter(is_warning)
    try:
        yield
    finally:
        log.removeFilter(is_warning)
