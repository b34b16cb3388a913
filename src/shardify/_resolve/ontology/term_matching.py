"""Finds the ontology term that each value of a column stands for, and collects its ancestors."""

import re
from collections.abc import Mapping

from shardify._resolve.ontology.terms import Ontology
from shardify._schema.hierarchy import Hierarchy, canonical_id, distances

# An id or a name with a qualifier in brackets, such as `EFO:0009922 (sci-plex)`.
_QUALIFIED = re.compile(r"(.+) \([^()]+\)")


class HierarchyBuilder:
    """Builds one column's hierarchy, value by value. The terms of `previous` stay as they are.

    Attributes:
        parents, names, spellings, releases, added: As in `Hierarchy`.
        replaced: The replacement of each obsolete id.
        inexact: The name that each label was taken for, by a synonym or in another letter case.
        obsolete: Obsolete ids that nothing replaces.
        unplaced: Values that get no parent, since the ontology does not have them.
        contradicted: Names whose id, in the paired column, belongs to another term.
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

    def place(self, value: str, paired_id: str | None = None) -> None:
        """Add a value. `paired_id` is the value's id in the paired column, if it has one."""
        if value in self._previous.spellings or value in self._previous.parents:
            return
        by_id = None if paired_id is None else self._by_id(paired_id)
        if by_id and self._name_of(by_id) == value:
            term: str | None = self._add_with_ancestors(by_id)
        else:
            # A name is trusted over an id, but a mere synonym is not.
            term = self.find(value, exact=paired_id is not None)
            if term and by_id and term != (self.replaced.get(by_id) or self._current(by_id)):
                self.contradicted.append(value)
            term = term or (None if paired_id is None else self.find(paired_id) or self.find(value))
        if term is None:
            self.unplaced.append(value)
            term = canonical_id(paired_id or value) or value
            self.parents.setdefault(term, ())
            if term != value and paired_id and not canonical_id(value):
                self.names.setdefault(term, value)
        self.add_spelling(value, term)

    def place_renamed(self, renames: Mapping[str, str]) -> None:
        """Add the new labels of `--rename-labels`, once the old ones have been placed."""
        olds: dict[str, list[str]] = {}
        for old, new in renames.items():
            olds.setdefault(new, []).append(old)
        for new, values in olds.items():
            self._place_new_label(new, values)

    def _place_new_label(self, new: str, olds: list[str]) -> None:
        """Place a label by its name, or else as the old labels' term or under their ancestors."""
        unplaced = set(self.unplaced)
        terms = list(dict.fromkeys(self.term_of(old) for old in olds if old not in unplaced))
        known = new in self.spellings or new in self.parents
        term = self.term_of(new) if known else self.find(new)
        if term is None and len(terms) == 1:
            term = terms[0]
        elif term is None:
            above = [set(distances(self.parents, [old])) for old in terms]
            common = set.intersection(*above) if above else set()
            implied = {parent for shared in common for parent in self.parents[shared]}
            term, self.parents[new] = new, tuple(sorted(common - implied))
        self.add_spelling(new, term)
        if self.parents[term]:
            self.unplaced = [value for value in self.unplaced if value not in olds]

    def find(self, text: str, *, exact: bool = False) -> str | None:
        """Add and return the term for an id, a name, a list of either, or one with a qualifier.

        With `exact`, only an id or an exact name counts.
        """
        if term := self._by_id(text) or self._by_name(text, exact):
            return self._add_with_ancestors(term)
        if exact:
            return None
        parts = [part.strip() for part in text.split("||" if "||" in text else ",")]
        if len(parts) > 1 and ("||" in text or all(map(canonical_id, parts))):
            return self._add_list(parts)
        qualified = _QUALIFIED.fullmatch(text)
        if qualified and (base := self._by_id(qualified[1]) or self._by_name(qualified[1], True)):
            base, qualifier = self._add_with_ancestors(base), text[qualified.end(1) :]
            return self._add_new_term(
                base + qualifier, self.names.get(base, base) + qualifier, [base]
            )
        return None

    def add_spelling(self, spelling: str, term: str) -> None:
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

    def _by_id(self, text: str) -> str | None:
        """Return the known id that `text` is, in any of its spellings."""
        for term in (text, text.strip(), canonical_id(text)):
            if term and (term in self._previous.parents or self._name_of(term)):
                return term
        return None

    def _name_of(self, term: str) -> str | None:
        details = self.ontology and self.ontology.get(term)
        return details.name if details else None

    def _by_name(self, text: str, exact: bool) -> str | None:
        """Return the term that `text` names, or None if there is none or it is ambiguous."""
        found = list(self._previous.matches(text))
        if not found and self.ontology and not canonical_id(text):
            found = self.ontology.named(text)
            found = [term for term in found if not exact or self._name_of(term) == text]
        if len({self._current(term) for term in found}) != 1:
            return None
        if (name := self._name_of(found[0]) or text) != text:
            self.inexact[text] = name
        return found[0]

    def _current(self, term: str) -> str:
        """Follow an obsolete term's replacements to the end. Any other term is returned as is."""
        chain = [term]
        while self.ontology and (details := self.ontology.get(chain[-1])) and details.obsolete:
            following = details.replacement and self._by_id(details.replacement)
            if not following or following in chain:
                break
            chain.append(following)
        return chain[-1]

    def _add_with_ancestors(self, term: str) -> str:
        """Add a known term, or its replacement, with all its ancestors. Return what was added."""
        if term in self.parents:
            return term
        current = self._current(term)
        if current != term:
            self.replaced[term] = self.spellings[term] = current
        queue = [current]
        for new in queue:
            if new in self.parents:
                continue
            # A subset of an ontology (a "slim") links to terms that it does not define.
            details = self.ontology.get(new) if self.ontology else None
            self.parents[new] = details.parents if details else ()
            if self.ontology and details:
                queue += details.parents
                self.releases |= self.ontology.release(new)
                if details.name != new:
                    self.names[new] = details.name
                if details.obsolete and new == current:
                    self.obsolete.append(new)
        return current

    def _add_list(self, parts: list[str]) -> str | None:
        """Add a value that lists several terms as a term of its own, under each of them."""
        found = [self._by_id(part) or self._by_name(part, False) for part in parts]
        if not any(found):
            return None
        terms = set()
        for part, term in zip(parts, found, strict=True):
            term = self._add_with_ancestors(term) if term else canonical_id(part) or part
            terms.add(term)
            if term not in self.parents:
                self.parents[term] = ()
                self.unplaced.append(part)
        joined = sorted(terms)
        if len(joined) == 1:
            return joined[0]
        name = " || ".join(self.names.get(term, term) for term in joined)
        return self._add_new_term(" || ".join(joined), name, joined)

    def _add_new_term(self, term: str, name: str, parents: list[str]) -> str:
        self.parents.setdefault(term, tuple(parents))
        if name != term:
            self.names[term] = name
        return term


def _sorted(mapping: Mapping) -> dict:
    return dict(sorted(mapping.items()))
