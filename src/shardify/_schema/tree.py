"""A hierarchy drawn as text."""

from collections import Counter
from collections.abc import Mapping
from graphlib import TopologicalSorter

from shardify._schema.hierarchy import Hierarchy, reach


def draw(hierarchy: Hierarchy, counts: Mapping[str, int] | None) -> str:
    """A line for each term. One with several parents is under each, and unfolded only once."""
    own: Counter[str] = Counter()
    for label, count in [] if counts is None else counts.items():
        if terms := hierarchy.matches(label):
            own[terms[0]] += int(count)
    totals: Counter[str] = Counter()
    for term, count in own.items():
        totals.update(dict.fromkeys(reach(hierarchy.parents, [term]), count))
    roots, children = outline(hierarchy)

    def last_first(terms: list[str]) -> list[str]:
        return sorted(terms, key=lambda t: (-totals[t], hierarchy.name(t), t), reverse=True)

    lines, drawn = [], set()
    stack = [(root, "", "") for root in last_first(roots)]
    while stack:
        term, branch, indent = stack.pop()
        name = hierarchy.name(term)
        line = branch + (name if name == term else f"{name} ({term})")
        if counts is not None:
            line += f"  {totals[term]:,}"
            line += f" ({own[term]:,} its own)" if 0 < own[term] < totals[term] else ""
        lines.append(f"{line}  [also above]" if term in drawn else line)
        if term not in drawn:
            drawn.add(term)
            for place, child in enumerate(last_first(children[term])):
                fork, rail = ("├─ ", "│  ") if place else ("└─ ", "   ")
                stack.append((child, indent + fork, indent + rail))
    return "\n".join(lines)


def outline(hierarchy: Hierarchy) -> tuple[list[str], dict[str, list[str]]]:
    """The roots and children among the coded terms and the ancestors at which those branch.

    An ontology has ten ancestors for every label. One is left out if it covers no more coded terms
    than a single child does, and so is an edge that a longer path implies.
    """
    coded = set(hierarchy.terms)
    covers = Counter(above for term in coded for above in reach(hierarchy.parents, [term]))
    kept = coded | {
        term
        for term in covers
        if all(covers[child] < covers[term] for child in hierarchy.children[term])
    }
    children: dict[str, list[str]] = {term: [] for term in kept}
    nearest: dict[str, set[str]] = {}
    roots = []
    for term in TopologicalSorter({t: hierarchy.parents[t] for t in covers}).static_order():
        above = set().union(*({p} if p in kept else nearest[p] for p in hierarchy.parents[term]))
        if len(above) > 1:
            above -= reach(nearest, (far for near in above for far in nearest[near])).keys()
        nearest[term] = above
        if term in kept:
            roots += [] if above else [term]
            for parent in above:
                children[parent].append(term)
    return sorted(roots), {term: sorted(below) for term, below in children.items()}
