"""Finding the term that each value of a column stands for."""

import re
from collections.abc import Iterable, Mapping

from shardify._resolve.ontology.terms import Ontology
from shardify._schema.hierarchy import Hierarchy, canonical_id, reach

_QUALIFIED = re.compile(r"(.+) \([^()]+\)")


class Placer:
    """Grows one column's hierarchy. Terms that are already in it stay as they are.

    Attributes:
        replaced: The term that follows each obsolete id.
        inexact: The name that each label was taken for, by a synonym or in another letter case.
        obsolete: Obsolete ids that nothing replaces.
        unplaced: Values that stand alone, since the ontology does not have them.
        contradicted: Names whose id, in the twin column, is that of another term.
    """

    def __init__(self, ontology: Ontology | None, previous: Hierarchy | None) -> None:
        self.ontology = ontology
        self._previous = previous = previous or Hierarchy((), {})
        self.parents = dict(previous.parents)
        self.names = dict(previous.names)
        self.spellings = dict(previous.spellings)
        self.releases = dict(previous.releases)
        self.added = dict.fromkeys(previous.added)
        self.replaced: dict[str, str] = {}
        self.inexact: dict[str, str] = {}
        self.obsolete: list[str] = []
        self.unplaced: list[str] = []
        self.contradicted: list[str] = []

    def place(self, value: str, twin: str | None = None) -> None:
        """Put a value in. `twin` is the same thing as its twin column spells it."""
        if value in self._previous.spellings or value in self._previous.parents:
            return
        by_twin = None if twin is None else self._identify(twin)
        if by_twin and self._name_of(by_twin) == value:
            term: str | None = self._follow(by_twin)
        else:
            # A name is trusted over an id, but a mere synonym is not.
            term = self.find(value, exact=twin is not None)
            if term and by_twin and term != (self.replaced.get(by_twin) or self._live(by_twin)):
                self.contradicted.append(value)
            term = term or (None if twin is None else self.find(twin) or self.find(value))
        if term is None:
            self.unplaced.append(value)
            term = canonical_id(twin or value) or value
            self.parents.setdefault(term, ())
            if term != value and twin and not canonical_id(value):
                self.names.setdefault(term, value)
        self.spell(value, term)

    def rename(self, new: str, olds: Iterable[str]) -> None:
        """Put in a label that replaces these values: by its own name, or else where they meet."""
        olds = list(olds)
        lost = set(self.unplaced)
        terms = list(dict.fromkeys(self.term_of(old) for old in olds if old not in lost))
        known = new in self.spellings or new in self.parents
        term = self.term_of(new) if known else self.find(new)
        if term is None and len(terms) == 1:
            term = terms[0]
        elif term is None:
            above = [set(reach(self.parents, [old])) for old in terms]
            common = set.intersection(*above) if above else set()
            implied = {parent for shared in common for parent in self.parents[shared]}
            term, self.parents[new] = new, tuple(sorted(common - implied))
        self.spell(new, term)
        if self.parents[term]:
            self.unplaced = [value for value in self.unplaced if value not in olds]

    def find(self, text: str, *, exact: bool = False) -> str | None:
        """The term for an id, a name, several of either, or one with a remark in brackets."""
        if term := self._identify(text) or self._by_name(text, exact):
            return self._follow(term)
        if exact:
            return None
        parts = [part.strip() for part in text.split("||" if "||" in text else ",")]
        if len(parts) > 1 and ("||" in text or all(map(canonical_id, parts))):
            return self._several(parts)
        qualified = _QUALIFIED.fullmatch(text)
        if qualified and (
            base := self._identify(qualified[1]) or self._by_name(qualified[1], True)
        ):
            base, remark = self._follow(base), text[qualified.end(1) :]
            return self._compound(base + remark, self.names.get(base, base) + remark, [base])
        return None

    def spell(self, spelling: str, term: str) -> None:
        if spelling != term:
            self.spellings[spelling] = term

    def term_of(self, value: str) -> str:
        return self.spellings.get(value, value)

    def hierarchy(self, values: tuple[str, ...]) -> Hierarchy:
        return Hierarchy(
            values,
            _sorted(self.parents),
            _sorted(self.names),
            _sorted(self.spellings),
            tuple(self.added),
            _sorted(self.releases),
        )

    def _identify(self, text: str) -> str | None:
        for term in (text, text.strip(), canonical_id(text)):
            if term and (term in self._previous.parents or self._name_of(term)):
                return term
        return None

    def _name_of(self, term: str) -> str | None:
        about = self.ontology and self.ontology.get(term)
        return about.name if about else None

    def _by_name(self, text: str, exact: bool) -> str | None:
        found = list(self._previous.matches(text))
        if not found and self.ontology and not canonical_id(text):
            found = self.ontology.named(text)
            found = [term for term in found if not exact or self._name_of(term) == text]
        if len({self._live(term) for term in found}) != 1:
            return None
        if (name := self._name_of(found[0]) or text) != text:
            self.inexact[text] = name
        return found[0]

    def _live(self, term: str) -> str:
        """The end of an obsolete term's chain of replacements."""
        chain = [term]
        while self.ontology and (about := self.ontology.get(chain[-1])) and about.obsolete:
            following = about.replacement and self._identify(about.replacement)
            if not following or following in chain:
                break
            chain.append(following)
        return chain[-1]

    def _follow(self, term: str) -> str:
        """Take in a known term's replacement, if it has one, and all its ancestors."""
        if term in self.parents:
            return term
        live = self._live(term)
        if live != term:
            self.replaced[term] = self.spellings[term] = live
        queue = [live]
        for new in queue:
            if new in self.parents:
                continue
            # A slim file links to terms that it does not define.
            about = self.ontology.get(new) if self.ontology else None
            self.parents[new] = about.parents if about else ()
            if self.ontology and about:
                queue += about.parents
                self.releases |= self.ontology.release(new)
                if about.name != new:
                    self.names[new] = about.name
                if about.obsolete and new == live:
                    self.obsolete.append(new)
        return live

    def _several(self, parts: list[str]) -> str | None:
        """A value of several terms is a term of its own, under each of them."""
        found = [self._identify(part) or self._by_name(part, False) for part in parts]
        if not any(found):
            return None
        terms = set()
        for part, term in zip(parts, found, strict=True):
            terms.add(self._follow(term) if term else (alone := canonical_id(part) or part))
            if not term and alone not in self.parents:
                self.parents[alone] = ()
                self.unplaced.append(part)
        joined = sorted(terms)
        if len(joined) == 1:
            return joined[0]
        name = " || ".join(self.names.get(term, term) for term in joined)
        return self._compound(" || ".join(joined), name, joined)

    def _compound(self, term: str, name: str, parents: list[str]) -> str:
        self.parents.setdefault(term, tuple(parents))
        if name != term:
            self.names[term] = name
        return term


def _sorted(mapping: Mapping) -> dict:
    return dict(sorted(mapping.items()))
