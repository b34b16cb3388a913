"""Merging classes into their ancestors.

One rule settles every choice among ancestors: the deepest wins, which is the one with the most
ancestors of its own, and a tie goes to the first in sorted order.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache

from shardify._core.errors import InputError, listing, warn
from shardify._schema.hierarchy import Hierarchy, canonical_id, reach


def is_size(targets: tuple[str, ...]) -> bool:
    """Whether `--roll-up` gives the least class size, and not terms."""
    return len(targets) == 1 and targets[0].isdecimal()


def roll_up(
    counts: Mapping[str, int], hierarchy: Hierarchy, targets: tuple[str, ...]
) -> dict[str, str]:
    """The new label of every label. `targets` are terms, or one number: the least class size."""
    hierarchy = hierarchy.over(counts)
    terms = dict(zip(hierarchy.values, hierarchy.value_terms, strict=True))
    lineage = _Lineage(hierarchy)
    if is_size(targets):
        if hierarchy.matches(targets[0]):
            warn(f"--roll-up {targets[0]} is taken as a class size, not as the term of that name.")
        sizes: Counter[str] = Counter()
        for label, term in terms.items():
            sizes[term] += int(counts[label])
        moves = _until(sizes, int(targets[0]), lineage)
    else:
        chosen = _chosen(targets, hierarchy)
        above = {term: lineage.above(term) & chosen for term in terms.values()}
        moves = {term: lineage.deepest(found) for term, found in above.items() if found}
        if idle := chosen - set(moves.values()):
            warn(f"--roll-up: no label goes to {listing(sorted(map(hierarchy.name, idle)))}.")
    labels = _labels(set(moves.values()), counts, hierarchy)
    return {label: labels[moves[term]] if term in moves else label for label, term in terms.items()}


class _Lineage:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self.name, self.children = hierarchy.name, hierarchy.children
        self.above = cache(lambda term: frozenset(reach(hierarchy.parents, [term])))

    def rank(self, term: str) -> tuple[int, str]:
        return -len(self.above(term)), term

    def deepest(self, terms: Iterable[str]) -> str:
        return min(terms, key=self.rank)


def _chosen(targets: tuple[str, ...], hierarchy: Hierarchy) -> set[str]:
    for target in targets:
        if target.isdecimal() and not hierarchy.matches(target):
            raise InputError("--roll-up takes either terms or one number, not both.")
    try:
        return {hierarchy.find(target) for target in targets}
    except InputError as error:
        raise InputError(f"--roll-up: {error}") from None


def _until(sizes: Mapping[str, int], least: int, lineage: _Lineage) -> dict[str, str]:
    """From the bottom up, a small class climbs to the next ancestor that covers another label."""
    covers = Counter(above for term in sizes for above in lineage.above(term))
    pools = {term: [term] for term in sizes}
    totals = Counter(sizes)

    def move(term: str, to: str) -> None:
        if term != to:
            pools.setdefault(to, []).extend(pools.pop(term))
            totals[to] += totals.pop(term)

    queue = sorted(map(lineage.rank, sizes))
    stranded = []
    while queue:
        _, term = heapq.heappop(queue)
        if totals[term] >= least:
            continue
        wider = [above for above in lineage.above(term) if covers[above] > covers[term]]
        if not wider:
            stranded.append(term)
            continue
        if (to := lineage.deepest(wider)) not in pools:
            heapq.heappush(queue, lineage.rank(to))
        move(term, to)

    # What reaches the top and is still small joins its closest kin, the smallest of them.
    small = []
    for term in stranded:
        while term in pools and totals[term] < least:
            shared = frozenset.intersection(*map(lineage.above, pools[term]))
            kin = []
            for other in reach(lineage.children, shared):
                if other in pools and other != term:
                    meeting = lineage.deepest(shared & lineage.above(other))
                    kin.append((lineage.rank(meeting), other != meeting, totals[other], other))
            if not kin:
                small.append(lineage.deepest(shared))
                move(term, small[-1])
                break
            (_, to), *_, other = min(kin)
            move(term, to)
            move(other, to)
            term = to
    if small := [term for term in small if 0 < totals[term] < least]:
        warn(
            f"--roll-up: {listing(map(lineage.name, small))} stay under {least:,} samples, with "
            "nothing left to merge with. --min-class-size drops such classes."
        )
    return {term: to for to, members in pools.items() for term in members}


def _labels(terms: set[str], counts: Mapping[str, int], hierarchy: Hierarchy) -> dict[str, str]:
    """A term's label: one that samples carry, or else its id or its name, as the others are."""
    as_ids = 2 * sum(bool(canonical_id(label)) for label in counts) > len(counts)
    labels = {}
    for term in terms:
        name = hierarchy.name(term)
        labels[term] = name if not as_ids and hierarchy.matches(name) == (term,) else term
    carried: dict[str, list[str]] = {}
    for label, term in zip(hierarchy.values, hierarchy.value_terms, strict=True):
        carried.setdefault(term, []).append(label)
    for term in terms & carried.keys():
        if labels[term] not in carried[term]:
            labels[term] = min(carried[term], key=lambda label: (-counts[label], label))
    return labels
