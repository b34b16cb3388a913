"""Looks up ontology terms, in a user's file or in the package cellxgene-ontology-guide."""

import gc
import importlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from shardify._core.lazy import cached_property
from shardify._schema.hierarchy import canonical_id


@dataclass(frozen=True)
class Term:
    """What an ontology says about one id."""

    name: str
    parents: tuple[str, ...] = ()
    obsolete: bool = False
    replacement: str | None = None


class Ontology(Protocol):
    """The terms that one column's values are looked up in."""

    def get(self, term: str) -> Term | None: ...

    def named(self, label: str) -> list[str]:
        """Return the terms that `label` could name, as `NameIndex` finds them."""

    def release(self, term: str) -> dict[str, str]:
        """Return `{name: release}` of the ontology or file that defines a known term."""


class NameIndex:
    """Finds terms by exact name, or else by name in any case, or else by synonym."""

    def __init__(self, terms: Iterable[tuple[str, str, Iterable[str]]]) -> None:
        self._exact: dict[str, list[str]] = {}
        self._folded: dict[str, list[str]] = {}
        self._synonyms: dict[str, list[str]] = {}
        for term, name, synonyms in terms:
            self._exact.setdefault(name, []).append(term)
            self._folded.setdefault(fold_name(name), []).append(term)
            # A synonym's case is kept: many are abbreviations.
            for synonym in dict.fromkeys(synonyms):
                self._synonyms.setdefault(synonym, []).append(term)

    def find(self, label: str) -> list[str]:
        found = self._exact.get(label) or self._folded.get(fold_name(label))
        found = found or self._synonyms.get(label)
        # Ontologies put "obsolete" before the name of a term that they retire.
        return found or self._folded.get(f"obsolete {fold_name(label)}", [])


def fold_name(name: str) -> str:
    """Normalise a name's case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclass
class FileOntology:
    """The `Ontology` of a `--hierarchy` file."""

    terms: dict[str, Term]
    synonyms: dict[str, list[str]]
    releases: dict[str, str]

    def get(self, term: str) -> Term | None:
        return self.terms.get(term)

    def named(self, label: str) -> list[str]:
        return self._names.find(label)

    def release(self, term: str) -> dict[str, str]:
        return self.releases

    @cached_property
    def _names(self) -> NameIndex:
        return NameIndex(
            (t, details.name, self.synonyms.get(t, ())) for t, details in self.terms.items()
        )


# Organisms, chemicals and proteins are left out: those ontologies take gigabytes to load.
_SUPPORTED = "CL UBERON MONDO PATO EFO HANCESTRO HsapDv MmusDv FBbt FBdv ZFA WBbt WBls CVCL"
_BY_PREFIX = {name: name for name in _SUPPORTED.split()} | {"AfPO": "HANCESTRO", "ZFS": "ZFA"}
# For CELLxGENE's id columns, in case they hold names and no id.
_BY_COLUMN = {
    "cell_type": ("CL",),
    "tissue": ("UBERON",),
    "disease": ("PATO", "MONDO"),
    "assay": ("EFO",),
    "development_stage": ("HsapDv", "MmusDv"),
    "self_reported_ethnicity": ("HANCESTRO",),
}
# Real ids have seven digits, which tells them from clusters called CL_1, CL_2, ...
_REAL_ID = re.compile(rf"\s*({'|'.join(_BY_PREFIX)})[:_](?:[0-9]{{7}}|(?<=CVCL.)[0-9A-Z]{{4}}\b)")


def ontologies_of(column: str, values: Iterable[str]) -> tuple[str, ...]:
    """Return the package's ontologies that a column uses, without loading any of them."""
    found = {_BY_PREFIX[match[1]] for match in map(_REAL_ID.match, values) if match}
    if not found and column.endswith("_ontology_term_id"):
        return _BY_COLUMN.get(column.removesuffix("_ontology_term_id"), ())
    return tuple(sorted(found))


def ontologies_among(releases: Iterable[str]) -> tuple[str, ...]:
    """Return the package's ontologies among a hierarchy's `releases`. The others are files."""
    return tuple(name for name in releases if name in _BY_PREFIX.values())


class Guide:
    """The ontologies of cellxgene-ontology-guide, each loaded when first asked about."""

    def __init__(self, catalogue: Any) -> None:
        self._catalogue = catalogue
        self._names: dict[str, NameIndex] = {}

    def terms(self, ontology: str | None) -> dict[str, Any]:
        supported = ontology in self._catalogue.supported_ontologies
        return self._catalogue.ontology(ontology) if supported else {}

    def names(self, ontology: str) -> NameIndex:
        if ontology not in self._names:
            terms = self.terms(ontology).items()
            self._names[ontology] = NameIndex(
                (t, e["label"], e.get("synonyms", ())) for t, e in terms
            )
        return self._names[ontology]

    def version(self, ontology: str) -> str:
        return self._catalogue.supported_ontologies[ontology]["version"]


@contextmanager
def open_guide() -> Iterator[Guide | None]:
    """Open the package's ontologies, or yield None if the package is not installed."""
    try:
        versions = importlib.import_module("cellxgene_ontology_guide.supported_versions")
    except ImportError:
        yield None
        return
    # An ontology is up to a million objects without cycles. Searching them for garbage would
    # take as long as loading them.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield Guide(versions.CXGSchema())
    finally:
        # Otherwise the package's cache would hold 150 MB for the rest of the conversion.
        versions.clear_ontology_file_cache()
        if was_collecting:
            gc.enable()


@dataclass
class GuideOntology:
    """The package as an `Ontology`. It finds any id, but names only within `ontologies`."""

    guide: Guide
    ontologies: tuple[str, ...]

    def get(self, term: str) -> Term | None:
        terms = self.guide.terms(_ontology_of(term))
        if term not in terms:
            return None
        entry, parents, covered = terms[term], [], set()
        # The package gives each ancestor's distance. Parents are those at distance 1, and any
        # that no parent leads to, which happens if the path crosses another ontology.
        for ancestor, steps in sorted(entry["ancestors"].items(), key=lambda item: item[::-1]):
            if ancestor != term and (steps == 1 or ancestor not in covered):
                parents.append(ancestor)
                covered.update(terms.get(ancestor, {}).get("ancestors", ()))
        return Term(entry["label"], tuple(parents), entry["deprecated"], entry.get("replaced_by"))

    def named(self, label: str) -> list[str]:
        found = [term for name in self.ontologies for term in self.guide.names(name).find(label)]
        return [t for t in found if (details := self.get(t)) and details.name == label] or found

    def release(self, term: str) -> dict[str, str]:
        ontology = _ontology_of(term)
        return {ontology: self.guide.version(ontology)} if ontology else {}


def _ontology_of(term: str) -> str | None:
    return _BY_PREFIX.get(re.split("[:_]", term)[0]) if canonical_id(term) else None
