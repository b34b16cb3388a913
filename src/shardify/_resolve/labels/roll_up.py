"""`--roll-up`: merges classes into their ancestors, either given terms or up to a class size.

Where several ancestors would do, the deepest is taken: the one with the most ancestors of its own.
A tie goes to the first in sorted order.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.labels.classes import Labels
from shardify._resolve.options import LabelOptions
from shardify._resolve.outcome import Existing
from shardify._schema.classes import ClassName, name_parts
from shardify._schema.hierarchy import Hierarchy, canonical_id, distances
from shardify._schema.schema import Schema


@dataclass(frozen=True)
class RollUp:
    """Applies `--roll-up` to the samples' labels.

    Attributes:
        column: Which of the label's columns is merged. `hierarchy` is that column's.
        targets: The values of `--roll-up`.
        earlier_moves: Where the shard set that is appended to moved each label.
    """

    column: int
    hierarchy: Hierarchy
    targets: tuple[str, ...]
    earlier_moves: Mapping[str, str]

    def apply(
        self,
        labels: Labels,
        stored_sizes: Mapping[ClassName, int],
        diagnostics: Diagnostics,
        *,
        frozen: bool,
    ) -> Labels:
        """Merge `labels`. `stored_sizes` lists the inherited classes, the only ones if `frozen`.

        A roll-up to a size may add to an inherited class, but never moves one. A label that it
        merged earlier goes to the same class again, however many samples the label has now.
        """
        to_size = _is_size(self.targets)
        earlier_moves = self.earlier_moves if to_size else {}
        counts: Counter[str] = Counter()
        starts: dict[str, str] = {}
        for name, size in labels.counts().items():
            label = name_parts(name)[self.column]
            starts[label] = earlier_moves.get(label, label)
            counts[starts[label]] += size
        movable = set(counts)
        if to_size:
            movable -= {name_parts(name)[self.column] for name in stored_sizes}
            if frozen:
                # Count the labels as empty and the classes as full, so that every label climbs
                # until it meets a class.
                counts = Counter(dict.fromkeys(counts, 0))
                stored_sizes = dict.fromkeys(stored_sizes, int(self.targets[0]))
        for name, size in stored_sizes.items():
            counts[name_parts(name)[self.column]] += size
        rolled = roll_up(counts, self.hierarchy, self.targets)
        ends = {old: rolled[at] if at in movable else at for old, at in sorted(starts.items())}
        moves = {old: new for old, new in ends.items() if new != old}
        diagnostics.findings["rolled_up"] = moves
        diagnostics.note(
            f"--roll-up merged {counted(len(moves), 'label')} into "
            f"{counted(len(set(moves.values())), 'class')}."
        )

        def moved(name: ClassName) -> ClassName:
            if isinstance(name, str):
                return moves.get(name, name)
            return tuple(moves.get(p, p) if i == self.column else p for i, p in enumerate(name))

        names = [moved(name) for name in labels.names]
        return Labels(labels.codes, names).recoded(sorted(set(names)))


def plan_roll_up(
    options: LabelOptions,
    schema: Schema,
    existing: Existing | None,
    problems: Problems,
    diagnostics: Diagnostics,
) -> RollUp | None:
    """Return the roll-up, if one is asked for, of the first label column that has a hierarchy."""
    if not options.roll_up:
        return None
    columns = [column for column in schema.label if column in schema.hierarchies]
    if not columns:
        message = (
            f"--roll-up needs a hierarchy, and the label {listing(schema.label)} has none. Give "
            "--hierarchy COL=FILE, or install shardify[ontology] if the label has ontology ids."
        )
        problems.report(InputError(message))
        return None
    first, *others = columns
    if others:
        diagnostics.note(
            f"--roll-up merges {first!r}, and not {listing(others)}. To merge another column, "
            "name it first with --label."
        )
    moves = existing.rolled_up if existing else {}
    return RollUp(schema.label.index(first), schema.hierarchies[first], options.roll_up, moves)


def _is_size(targets: tuple[str, ...]) -> bool:
    """Whether `--roll-up` gives a minimum class size, and not terms."""
    return len(targets) == 1 and targets[0].isdecimal()


def roll_up(
    counts: Mapping[str, int], hierarchy: Hierarchy, targets: tuple[str, ...]
) -> dict[str, str]:
    """Return the new label of every label in `counts`. `targets` are terms, or one class size."""
    hierarchy = hierarchy.over(counts)
    terms = dict(zip(hierarchy.values, hierarchy.value_terms, strict=True))
    ancestry = _Ancestry(hierarchy)
    if _is_size(targets):
        if hierarchy.matches(targets[0]):
            warn(f"--roll-up {targets[0]} is taken as a class size, not as the term of that name.")
        sizes: Counter[str] = Counter()
        for label, term in terms.items():
            sizes[term] += int(counts[label])
        moves = _merge_to_size(sizes, int(targets[0]), ancestry)
    else:
        chosen = _find_targets(targets, hierarchy)
        above = {term: ancestry.above(term) & chosen for term in terms.values()}
        moves = {term: ancestry.deepest(found) for term, found in above.items() if found}
        if unused := chosen - set(moves.values()):
            warn(f"--roll-up: no label goes to {listing(sorted(map(hierarchy.name, unused)))}.")
    labels = _labels_for(set(moves.values()), counts, hierarchy)
    return {label: labels[moves[term]] if term in moves else label for label, term in terms.items()}


class _Ancestry:
    """Ranks terms by depth. `above(term)` is the set of the term and all its ancestors."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self.above = cache(lambda term: frozenset(distances(hierarchy.parents, [term])))

    def rank(self, term: str) -> tuple[int, str]:
        """Return a key that sorts the deepest term first."""
        return -len(self.above(term)), term

    def deepest(self, terms: Iterable[str]) -> str:
        return min(terms, key=self.rank)


def _find_targets(targets: tuple[str, ...], hierarchy: Hierarchy) -> set[str]:
    if any(target.isdecimal() and not hierarchy.matches(target) for target in targets):
        raise InputError("--roll-up takes either terms or one number, not both.")
    try:
        return {hierarchy.find(target) for target in targets}
    except InputError as error:
        raise InputError(f"--roll-up: {error}") from None


def _merge_to_size(sizes: Mapping[str, int], minimum: int, ancestry: _Ancestry) -> dict[str, str]:
    """Return the term that each term merges into, so that classes reach `minimum` samples."""
    labels_under = Counter(above for term in sizes for above in ancestry.above(term))
    # For each class so far: the terms that have merged into it, and its number of samples.
    members = {term: [term] for term in sizes}
    totals = Counter(sizes)

    def move(term: str, to: str) -> None:
        if term != to:
            members.setdefault(to, []).extend(members.pop(term))
            totals[to] += totals.pop(term)

    # 1. Deepest first, a small class moves to the next ancestor with more labels under it.
    queue = sorted(map(ancestry.rank, sizes))
    at_top = []
    while queue:
        _, term = heapq.heappop(queue)
        if totals[term] >= minimum:
            continue
        wider = [t for t in ancestry.above(term) if labels_under[t] > labels_under[term]]
        if not wider:
            at_top.append(term)
            continue
        if (to := ancestry.deepest(wider)) not in members:
            heapq.heappush(queue, ancestry.rank(to))
        move(term, to)

    # 2. A class that is still small at the top merges with the class that shares its deepest
    # ancestor. Among several, that ancestor itself comes first, and then the smallest.
    alone = []
    for term in at_top:
        while term in members and totals[term] < minimum:
            shared = frozenset.intersection(*map(ancestry.above, members[term]))
            partners = []
            for other in distances(ancestry.hierarchy.children, shared):
                if other in members and other != term:
                    common = ancestry.deepest(shared & ancestry.above(other))
                    partners.append((ancestry.rank(common), other != common, totals[other], other))
            if not partners:
                alone.append(ancestry.deepest(shared))
                move(term, alone[-1])
                break
            (_, to), *_, other = min(partners)
            move(term, to)
            move(other, to)
            term = to
    if small := [ancestry.hierarchy.name(term) for term in alone if 0 < totals[term] < minimum]:
        warn(
            f"--roll-up: {listing(small)} {by_number(len(small), 'stays', 'stay')} under "
            f"{counted(minimum, 'sample')}, with nothing left to merge with. --min-class-size "
            "drops such classes."
        )
    return {term: to for to, terms in members.items() for term in terms}


def _labels_for(terms: set[str], counts: Mapping[str, int], hierarchy: Hierarchy) -> dict[str, str]:
    """Return the label to write for each term.

    It is the term's id if most labels are ids, and else its name. If samples have the term only
    under other spellings, it is the commonest of those.
    """
    as_ids = 2 * sum(bool(canonical_id(label)) for label in counts) > len(counts)
    in_use: dict[str, list[str]] = {}
    for label, term in zip(hierarchy.values, hierarchy.value_terms, strict=True):
        in_use.setdefault(term, []).append(label)
    labels = {}
    for term in terms:
        name = hierarchy.name(term)
        labels[term] = name if not as_ids and hierarchy.matches(name) == (term,) else term
        if term in in_use and labels[term] not in in_use[term]:
            labels[term] = min(in_use[term], key=lambda label: (-counts[label], label))
    return labels
