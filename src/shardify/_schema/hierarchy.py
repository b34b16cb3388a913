"""`Hierarchy`: how the values of one obs column nest, as cell types do in an ontology.

Conversion builds it and the schema stores it, so using it needs no ontology package, nor pandas.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._core.errors import InputError, listing, suggest
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._core.units import by_number, counted
from shardify._schema.classes import UNKNOWN

if TYPE_CHECKING:
    import torch

Graph = Mapping[str, Iterable[str]]

# An ontology id. After an underscore it needs seven digits, so that `donor_12` is not an id.
# NCBITaxon_9606 and Cellosaurus's CVCL_0030 are the exceptions.
_ID = re.compile(
    r"([A-Za-z]{2,16})[:_]((?<=:)[0-9]+|[0-9]{7,}|(?<=Taxon_)[0-9]+|(?<=CVCL.)[0-9A-Z]{4})"
)


def canonical_id(text: str) -> str | None:
    """Return `CL:0000236` for that or for `CL_0000236`, and None for text that is not an id."""
    match = _ID.fullmatch(text.strip())
    return match and f"{match[1]}{'_' if match[1] == 'CVCL' else ':'}{match[2]}"


def distances(graph: Graph, starts: Iterable[str]) -> dict[str, int]:
    """Return the fewest steps to each term that `starts` reach, from 0 upwards, in that order."""
    steps = dict.fromkeys(starts, 0)
    queue = list(steps)
    for term in queue:
        for other in graph.get(term, ()):
            if other not in steps:
                steps[other] = steps[term] + 1
                queue.append(other)
    return steps


@public
@dataclass(frozen=True, repr=False)
class Hierarchy:
    """The terms that a column's values stand for, with all their ancestors.

    A term is an ontology id, or a label from a child-parent table. Methods take a term, its name,
    or a value of the column. The terms of `values` and the `added` terms are *coded*: each has a
    leaf-first code, which is its index in `terms`.

    Attributes:
        values: The column's values, in the order of their stored codes.
        parents: The parents of every term. A term may have several.
        names: The readable name of each term that has one.
        spellings: The term of each value, label or obsolete id that is not itself a term.
        added: Grouping terms that are coded even if no sample has them.
        releases: The release of each ontology or file that the terms came from.
    """

    values: tuple[str, ...]
    parents: dict[str, tuple[str, ...]]
    names: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    added: tuple[str, ...] = ()
    releases: dict[str, str] = field(default_factory=dict)

    def find(self, name_or_id: str) -> str:
        """Return the one term that a value, a name or an id stands for, or raise `InputError`."""
        terms = self.matches(name_or_id)
        if len(terms) > 1:
            raise InputError(f"{name_or_id!r} names several terms: {listing(terms)}. Give the id.")
        if not terms:
            known = [*self.spellings, *map(self.name, self.parents)]
            raise InputError(
                f"{name_or_id!r} is no label, nor a term above one. {suggest(name_or_id, known)}"
            )
        return terms[0]

    def matches(self, name_or_id: str) -> tuple[str, ...]:
        """Return every term that a value, a name or an id may stand for."""
        for spelling in (name_or_id, canonical_id(str(name_or_id))):
            if spelling in self.spellings:
                return (self.spellings[spelling],)
            if spelling in self.parents:
                return (spelling,)
        return tuple(self._named.get(name_or_id, ()))

    def name(self, term: str) -> str:
        """Return a term's readable name, or the term itself if it has none."""
        term = term if term in self.parents else self.find(term)
        return self.names.get(term, term)

    def ancestors(self, term: str) -> tuple[str, ...]:
        """Return the terms above this one, nearest first."""
        return tuple(distances(self.parents, [self.find(term)]))[1:]

    def descendants(self, term: str) -> tuple[str, ...]:
        """Return the terms under this one that the hierarchy holds, nearest first."""
        return tuple(distances(self.children, [self.find(term)]))[1:]

    @cached_property
    def children(self) -> dict[str, tuple[str, ...]]:
        children: dict[str, list[str]] = {term: [] for term in self.parents}
        for term, parents in self.parents.items():
            for parent in parents:
                children[parent].append(term)
        return {term: tuple(below) for term, below in children.items()}

    @cached_property
    def value_terms(self) -> tuple[str, ...]:
        """The term of each of `values`."""
        return tuple(self.spellings.get(value, value) for value in self.values)

    @cached_property
    def internal(self) -> tuple[str, ...]:
        """The coded terms that are ancestors of another coded term."""
        coded = dict.fromkeys(self.value_terms + self.added)
        above = distances(self.parents, (parent for term in coded for parent in self.parents[term]))
        return tuple(term for term in coded if term in above)

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The coded terms that have no coded term under them."""
        internal = set(self.internal)
        return tuple(t for t in dict.fromkeys(self.value_terms + self.added) if t not in internal)

    @property
    def terms(self) -> tuple[str, ...]:
        """The coded terms, leaves first. A term's leaf-first code is its index here."""
        return self.leaves + self.internal

    @cached_property
    def lookup(self) -> np.ndarray:
        """The leaf-first code of each stored code. An extra last entry maps -1 to -1."""
        codes = {term: code for code, term in enumerate(self.terms)}
        return np.array([*(codes[term] for term in self.value_terms), UNKNOWN], np.int64)

    def leaf_first(self, codes: Any) -> Any:
        """Convert stored codes to leaf-first codes. A tensor gives a tensor on the same device."""
        if hasattr(codes, "new_tensor"):
            return codes.long().new_tensor(self.lookup)[codes.long()]
        return self.lookup[np.asarray(codes, np.int64)]

    @cached_property
    def leaves_under(self) -> dict[int, list[int]]:
        """The leaves under each internal term, all in leaf-first codes."""
        codes = {term: code for code, term in enumerate(self.internal, len(self.leaves))}
        under: dict[int, list[int]] = {code: [] for code in codes.values()}
        for code, leaf in enumerate(self.leaves):
            for term in distances(self.parents, [leaf]).keys() & codes.keys():
                under[codes[term]].append(code)
        return under

    def descendant_matrix(self) -> "torch.Tensor":
        """Return a bool matrix over leaf-first codes: `[i, j]` says that `j` is `i` or under it."""
        import torch

        codes = {term: code for code, term in enumerate(self.terms)}
        matrix = np.zeros((len(codes), len(codes)), bool)
        for term, code in codes.items():
            matrix[[codes[t] for t in distances(self.parents, [term]) if t in codes], code] = True
        return torch.from_numpy(matrix)

    def over(self, labels: Iterable[str]) -> "Hierarchy":
        """Return this hierarchy with other `values`. An unknown one gets no parent and no child."""
        values = tuple(labels)
        found = {label: self.matches(label) for label in values}
        placed = {label: terms[0] for label, terms in found.items() if len(terms) == 1}
        return replace(
            self,
            values=values,
            parents=self.parents | {label: () for label in found if label not in placed},
            spellings=self.spellings | {k: term for k, term in placed.items() if k != term},
        )

    def tree(self, counts: Mapping[str, int] | None = None) -> str:
        """Draw the coded terms and the ancestors where they branch. `counts` are by value."""
        return _draw_tree(self, counts)

    def __repr__(self) -> str:
        origin = ", ".join(f"{name} {release}" for name, release in self.releases.items())
        leaves = f"{len(self.leaves):,} {by_number(len(self.leaves), 'leaf', 'leaves')}"
        sizes = f"{leaves} and {counted(len(self.internal), 'internal term')}"
        return f"<Hierarchy of {sizes}{', from ' if origin else ''}{origin}>"

    @cached_property
    def _named(self) -> dict[str, list[str]]:
        named: dict[str, list[str]] = {}
        for term, name in self.names.items():
            named.setdefault(name, []).append(term)
        return named

    def to_json(self) -> dict[str, Any]:
        return {
            "values": list(self.values),
            "parents": {term: list(parents) for term, parents in self.parents.items()},
            "names": self.names,
            "spellings": self.spellings,
            "added": list(self.added),
            "releases": self.releases,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Hierarchy":
        parents = {term: tuple(parents) for term, parents in sorted(data["parents"].items())}
        names, spellings, releases = (dict(data[k]) for k in ("names", "spellings", "releases"))
        return cls(tuple(data["values"]), parents, names, spellings, tuple(data["added"]), releases)


def count_terms(
    hierarchy: Hierarchy, counts: Iterable[tuple[str, int]]
) -> tuple[Counter[str], Counter[str]]:
    """Add up `(term, samples)` pairs. Return the samples at each term, and at or under each."""
    own_counts: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for term, count in counts:
        own_counts[term] += count
    for term, count in own_counts.items():
        totals.update(dict.fromkeys(distances(hierarchy.parents, [term]), count))
    return own_counts, totals


def _draw_tree(hierarchy: Hierarchy, counts: Mapping[str, int] | None) -> str:
    """Draw a line for each term. One with several parents is under each, but expanded only once."""
    matched = [] if counts is None else [(hierarchy.matches(k), n) for k, n in counts.items()]
    own_counts, totals = count_terms(hierarchy, ((t[0], int(n)) for t, n in matched if t))
    roots, children = outline(hierarchy)

    # The stack is popped from its end, so the largest term goes last and is drawn first.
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
            line += (
                f" ({own_counts[term]:,} its own)" if 0 < own_counts[term] < totals[term] else ""
            )
        lines.append(f"{line}  [also above]" if term in drawn else line)
        if term not in drawn:
            drawn.add(term)
            for place, child in enumerate(last_first(children[term])):
                fork, rail = ("├─ ", "│  ") if place else ("└─ ", "   ")
                stack.append((child, indent + fork, indent + rail))
    return "\n".join(lines)


def outline(hierarchy: Hierarchy) -> tuple[list[str], dict[str, list[str]]]:
    """Return the roots, and each term's children, in a graph that is small enough to show.

    An ontology has about ten ancestors for every label. So an ancestor that is not coded is left
    out, unless it has more coded terms under it than each of its children. An edge that a longer
    path implies is left out too.
    """
    coded = set(hierarchy.terms)
    n_covered = Counter(above for term in coded for above in distances(hierarchy.parents, [term]))
    kept = coded | {
        term
        for term in n_covered
        if all(n_covered[child] < n_covered[term] for child in hierarchy.children[term])
    }
    children: dict[str, list[str]] = {term: [] for term in kept}
    nearest: dict[str, set[str]] = {}  # Each term's nearest ancestors that are kept.
    roots = []
    for term in TopologicalSorter({t: hierarchy.parents[t] for t in n_covered}).static_order():
        above = set().union(*({p} if p in kept else nearest[p] for p in hierarchy.parents[term]))
        if len(above) > 1:  # Drop those that are ancestors of another.
            above -= distances(nearest, (far for near in above for far in nearest[near])).keys()
        nearest[term] = above
        if term in kept:
            roots += [] if above else [term]
            for parent in above:
                children[parent].append(term)
    return sorted(roots), {term: sorted(below) for term, below in children.items()}
