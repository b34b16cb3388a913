"""Reads the files that `--hierarchy` takes: OBO, or a table of children and parents."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from pathlib import Path

import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._resolve.labels.tables import find_two_columns
from shardify._resolve.ontology.terms import FileOntology, Term, fold_name
from shardify._tables.text import read_bytes, read_lines
from shardify._tables.user_tables import is_parquet, read_table
from shardify._tables.values import text

MAX_TERMS = 5_000_000
MAX_DEPTH = 1_000

_CHILD = ("child", "children", "child_id", "child_label", "child_term", "label", "term", "id")
_PARENT = ("parent", "parents", "parent_id", "parent_label", "parent_term", "is_a")
_PART_OF = ("part_of", "BFO:0000050")
_TAGS = ("id", "name", "is_a", "relationship", "is_obsolete", "replaced_by", "alt_id", "synonym")
_ESCAPE = re.compile(r"\\(.)")
_COMMENT = re.compile(r"(?<!\S)!")
_MODIFIERS = re.compile(r'\s\{[^{}="]*+=[^{}]*+\}$')
# Links with these modifiers are skipped, since they hold only in some cases, such as some taxa.
_CONDITIONAL = re.compile(r"\b(gci_relation|all_only)=")
_SYNONYM = re.compile(r'"((?:[^"\\]++|\\.)*+)"\s+EXACT\b')

Stanza = dict[str, list[str]]
"""The values of each tag in one `[Term]` section of an OBO file."""


def read_hierarchy(path: str) -> FileOntology:
    """Read either kind of file, telling them apart by content, and refuse a cycle."""
    ontology = _read_obo(path) if _is_obo(path) else _read_child_parent_table(path)
    graph = {term: details.parents for term, details in ontology.terms.items()}
    depths: dict[str, int] = {}
    try:
        for term in TopologicalSorter(graph).static_order():
            depths[term] = 1 + max((depths[parent] for parent in graph.get(term, ())), default=0)
    except CycleError as error:
        cycle = [repr(term) for term in reversed(error.args[1])]
        shown = cycle if len(cycle) <= 20 else [*cycle[:10], "...", *cycle[-10:]]
        raise InputError(
            f"{path} has a cycle, each term being under the next: {' -> '.join(shown)}. "
            "Remove one of these links. A root has no parent."
        ) from None
    if max(depths.values()) > MAX_DEPTH:
        raise InputError(f"{path} nests {max(depths.values()):,} deep. The limit is {MAX_DEPTH:,}.")
    return ontology


def _is_obo(path: str) -> bool:
    if is_parquet(path):
        return False
    start = next(read_bytes(path), b"")
    if start.lstrip().startswith((b"<?xml", b"<rdf:", b'{\n  "graphs"', b'{"graphs"')):
        raise InputError(f"{path} is OWL, XML or JSON. Give the ontology's .obo file instead.")
    lines = (line.strip() for line in islice(read_lines(path), 10_000))
    marked = any(line == "[Term]" or line.startswith("format-version:") for line in lines)
    return marked or ".obo" in Path(path).suffixes[-2:]


def _read_obo(path: str) -> FileOntology:
    header: dict[str, str] = {}
    stanzas: dict[str, Stanza] = {}
    for line, stanza in _read_stanzas(path, header):
        ids = [word for value in stanza.get("id", ()) for word in _bare_value(value).split()]
        if len(ids) != 1:
            raise InputError(f"{path}, line {line}: a [Term] needs one id, and has {len(ids)}.")
        # Stanzas with the same id describe one term.
        for tag, values in stanza.items():
            stanzas.setdefault(ids[0], {}).setdefault(tag, []).extend(values)
        _check_size(len(stanzas), path)
    if not stanzas:
        raise InputError(f"{path} has no [Term]. Give an OBO file, or a child-parent table.")
    terms = {term: _parse_term(term, stanza) for term, stanza in stanzas.items()}
    synonyms = {}
    for term, stanza in stanzas.items():
        matches = filter(None, map(_SYNONYM.match, stanza.get("synonym", ())))
        synonyms[term] = [_ESCAPE.sub(r"\1", match[1]) for match in matches]
        for merged in _ids(stanza.get("alt_id", [])):
            terms.setdefault(merged, Term(merged, obsolete=True, replacement=term))
    release = header.get("data-version") or header.get("date") or _digest(terms)
    return FileOntology(terms, synonyms, {Path(path).name: release})


def _read_stanzas(path: str, header: dict[str, str]) -> Iterator[tuple[int, Stanza]]:
    """Yield each [Term] with its line number. Tags before the first stanza go into `header`."""
    kind, start = "", 0
    stanza: Stanza = {}
    for number, raw in enumerate(read_lines(path), 1):
        line = raw.strip()
        if line.startswith("["):
            if kind == "[term]":
                yield start, stanza
            kind, start, stanza = _bare_value(line).lower(), number, {}
            if not kind.endswith("]"):
                raise InputError(f"{path}, line {number}: {line[:60]!r} lacks its closing bracket.")
        elif line and not line.startswith("!"):
            tag, colon, value = line.partition(":")
            if not kind:
                header[tag.strip()] = value.strip()
            elif not colon:
                raise InputError(
                    f"{path}, line {number}: expected 'tag: value', not {line[:60]!r}."
                )
            elif tag.strip() in _TAGS:
                stanza.setdefault(tag.strip(), []).append(value.strip())
    if kind == "[term]":
        yield start, stanza


def _bare_value(value: str) -> str:
    """Strip a value's comment, trailing modifiers and escapes."""
    return _ESCAPE.sub(r"\1", _MODIFIERS.sub("", _COMMENT.split(value)[0].rstrip())).strip()


def _ids(values: list[str]) -> list[str]:
    """Return the first word of each value."""
    return [words[0] for value in values if (words := _bare_value(value).split())]


def _parse_term(term: str, stanza: Stanza) -> Term:
    links = {
        tag: [value for value in stanza.get(tag, ()) if not _CONDITIONAL.search(value)]
        for tag in ("is_a", "relationship")
    }
    relations = (_bare_value(value).split() for value in links["relationship"])
    wholes = [words[1] for words in relations if len(words) > 1 and words[0] in _PART_OF]
    replacements = _ids(stanza.get("replaced_by", []))
    return Term(
        _bare_value(stanza.get("name", [""])[0]) or term,
        tuple(dict.fromkeys(_ids(links["is_a"]) + wholes)),
        obsolete="true" in _ids(stanza.get("is_obsolete", [])),
        replacement=replacements[0] if len(replacements) == 1 else None,
    )


def _read_child_parent_table(path: str) -> FileOntology:
    table = read_table(path, expect=_CHILD + _PARENT)
    _check_size(len(table), path)
    parents: dict[str, dict[str, None]] = {}
    for child, parent in zip(*_child_parent_columns(table, path), strict=True):
        if pd.isna(child):
            if pd.isna(parent):
                continue
            raise InputError(f"{path} gives the parent {parent!r} with no child. Fill the row in.")
        own = parents.setdefault(text(child), {})
        if not pd.isna(parent):
            own[text(parent)] = None
            parents.setdefault(text(parent), {})
    if not any(parents.values()):
        raise InputError(f"{path} gives no label a parent. Each row is a child, then its parent.")
    _warn_of_near_repeats(parents, path)
    terms = {label: Term(label, tuple(sorted(above))) for label, above in parents.items()}
    return FileOntology(terms, {}, {Path(path).name: _digest(terms)})


def _warn_of_near_repeats(labels: Iterable[str], path: str) -> None:
    """Warn of a label with two spellings, since a misspelled parent disconnects its children."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        spellings.setdefault(fold_name(label).rstrip("."), []).append(label)
    if alike := [label for group in spellings.values() if len(group) > 1 for label in group]:
        warn(f"{path} has labels that are nearly the same, and are kept apart: {listing(alike)}.")


def _child_parent_columns(table: pd.DataFrame, path: str) -> tuple[pd.Series, pd.Series]:
    """Return the children and their parents."""
    child, parent = find_two_columns(table, _CHILD, _PARENT, path)
    # A table of ids, names and parent ids must not be read as names and parent ids: no parent
    # would be a child, so the hierarchy would be one level deep.
    if not table[parent].dropna().isin(table[child]).any():
        for other in table.columns.drop([child, parent]):
            if fold_name(str(child)) != "child" and table[parent].dropna().isin(table[other]).any():
                raise InputError(
                    f"{path}: the values of {parent!r} are found in {other!r}, and not in "
                    f"{child!r}. Spell children and parents alike, and call them 'child' and "
                    "'parent'."
                )
    return table[child], table[parent]


def _check_size(terms: int, path: str) -> None:
    if terms > MAX_TERMS:
        raise InputError(f"{path} has over {MAX_TERMS:,} terms, the limit. Give a part of it.")


def _digest(terms: dict[str, Term]) -> str:
    """Hash the terms, as the release of a file that states none. Its layout has no effect."""
    content = ascii(
        sorted((term, details.name, details.parents) for term, details in terms.items())
    )
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()[:12]}"
