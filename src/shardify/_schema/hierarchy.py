"""How the values of one obs column nest. Needs no ontology package, and no pandas."""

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
from shardify._schema.classes import UNKNOWN

if TYPE_CHECKING:
    import torch

Graph = Mapping[str, Iterable[str]]

# After an underscore it takes an ontology's seven digits, or `donor_12` would be an id.
_ID = re.compile(
    r"([A-Za-z]{2,16})[:_]((?<=:)[0-9]+|[0-9]{7,}|(?<=Taxon_)[0-9]+|(?<=CVCL.)[0-9A-Z]{4})"
)


def canonical_id(text: str) -> str | None:
    """`CL:0000236` for that or `CL_0000236`, and None for text that is not shaped like an id."""
    match = _ID.fullmatch(text.strip())
    return match and f"{match[1]}{'_' if match[1] == 'CVCL' else ':'}{match[2]}"


def reach(graph: Graph, starts: Iterable[str]) -> dict[str, int]:
    """The fewest steps to each term that can be reached, the starts included, nearest first."""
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
    or a value of the column.

    Attributes:
        values: The column's values, in the order of their stored codes.
        parents: Of every term. A term may have several.
        names: The readable name of each term that has one.
        spellings: The term of each value, label or obsolete id that is not itself a term.
        added: Grouping terms that are coded although no sample need carry them.
        releases: The release of each ontology or file that the terms came from.
    """

    values: tuple[str, ...]
    parents: dict[str, tuple[str, ...]]
    names: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    added: tuple[str, ...] = ()
    releases: dict[str, str] = field(default_factory=dict)

    def find(self, name_or_id: str) -> str:
        """The term that a value, a name or an id stands for."""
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
        """The terms that `find` chooses among."""
        for spelling in (name_or_id, canonical_id(str(name_or_id))):
            if spelling in self.spellings:
                return (self.spellings[spelling],)
            if spelling in self.parents:
                return (spelling,)
        return tuple(self._named.get(name_or_id, ()))

    def name(self, term: str) -> str:
        term = term if term in self.parents else self.find(term)
        return self.names.get(term, term)

    def ancestors(self, term: str) -> tuple[str, ...]:
        """Nearest first, without the term itself."""
        return tuple(reach(self.parents, [self.find(term)]))[1:]

    def descendants(self, term: str) -> tuple[str, ...]:
        """Those that are values or above one, nearest first, without the term itself."""
        return tuple(reach(self.children, [self.find(term)]))[1:]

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
        """The carried and added terms that are ancestors of another."""
        coded = dict.fromkeys(self.value_terms + self.added)
        above = reach(self.parents, (parent for term in coded for parent in self.parents[term]))
        return tuple(term for term in coded if term in above)

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The other carried and added terms."""
        internal = set(self.internal)
        return tuple(t for t in dict.fromkeys(self.value_terms + self.added) if t not in internal)

    @property
    def terms(self) -> tuple[str, ...]:
        """The leaf-first coding: a term's code is its position here."""
        return self.leaves + self.internal

    @cached_property
    def lookup(self) -> np.ndarray:
        """The leaf-first code of each stored code. A last entry takes -1 to -1."""
        codes = {term: code for code, term in enumerate(self.terms)}
        return np.array([*(codes[term] for term in self.value_terms), UNKNOWN], np.int64)

    def leaf_first(self, codes: Any) -> Any:
        """Stored codes as leaf-first codes. A tensor gives a tensor, on the same device."""
        if hasattr(codes, "new_tensor"):
            return codes.long().new_tensor(self.lookup)[codes.long()]
        return self.lookup[np.asarray(codes, np.int64)]

    @cached_property
    def leaves_under(self) -> dict[int, list[int]]:
        """The leaves under each internal term, all in leaf-first codes."""
        codes = {term: code for code, term in enumerate(self.internal, len(self.leaves))}
        under: dict[int, list[int]] = {code: [] for code in codes.values()}
        for code, leaf in enumerate(self.leaves):
            for term in reach(self.parents, [leaf]).keys() & codes.keys():
                under[codes[term]].append(code)
        return under

    def descendant_matrix(self) -> "torch.Tensor":
        """bool, terms by terms in leaf-first codes: `[i, j]` says that `j` is `i` or under it."""
        import torch

        codes = {term: code for code, term in enumerate(self.terms)}
        matrix = np.zeros((len(codes), len(codes)), bool)
        for term, code in codes.items():
            matrix[[codes[t] for t in reach(self.parents, [term]) if t in codes], code] = True
        return torch.from_numpy(matrix)

    def over(self, labels: Iterable[str]) -> "Hierarchy":
        """The same terms, coded for other values. A label that is not known stands alone."""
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
        """The coded terms and the ancestors where they branch, drawn with `counts` by value."""
        pass

        return draw(self, counts)

    def __repr__(self) -> str:
        origin = ", ".join(f"{name} {release}" for name, release in self.releases.items())
        sizes = f"{len(self.leaves):,} leaves and {len(self.internal):,} internal terms"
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
