"""The encoders and hierarchies of a shard set's obs columns."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest, warn
from shardify._core.options import pairs
from shardify._resolve.inherited import OptionFiles
from shardify._resolve.ontology.name_id_columns import NameIdColumns, id_columns, pair
from shardify._resolve.ontology.obo import read_hierarchy
from shardify._resolve.ontology.term_matching import Placer
from shardify._resolve.ontology.terms import GuideOntology, Ontology, ontologies_of, open_guide
from shardify._resolve.options import LabelOptions
from shardify._schema.encoders import Encoder
from shardify._schema.hierarchy import Hierarchy, canonical_id
from shardify._schema.schema import Schema

_OURS = ("_source", "_split")


@dataclass(frozen=True)
class Annotations:
    """Encoders and hierarchies by column, and JSON-able findings for the manifest."""

    encoders: dict[str, Encoder]
    hierarchies: dict[str, Hierarchy]
    findings: dict[str, Any]


def resolve_hierarchies(
    obs: pd.DataFrame,
    options: LabelOptions,
    label: tuple[str, ...],
    previous: Schema | None,
    *,
    frozen: bool = False,
    renames: Mapping[str, str] | None = None,
    option_files: OptionFiles | None = None,
) -> Annotations:
    """Encode the categorical and label columns, and place their values in hierarchies.

    Args:
        previous: Its codes and terms stay. If `frozen`, its columns get no new ones.
        renames: Old and new labels. The new ones get a place in the label's hierarchy.
        option_files: Says which files cannot be used, so that the stored hierarchy must do.
    """
    option_files = option_files or OptionFiles({}, {})
    kept = dict(previous.hierarchies) if previous else {}
    named = pairs(options.hierarchy)
    files = {column: path for column, path in named.items() if path not in option_files.unusable}
    for column in sorted(files.keys() - set(obs.columns) - kept.keys()):
        raise InputError(f"--hierarchy: obs has no column {column!r}. {suggest(column, obs)}")
    twins = id_columns(obs.columns)
    encoders = _encode(obs, {*label, *named, *twins, *twins.values()}, previous, frozen)
    if frozen:
        if files or options.add_term:
            warn("--like brings its own hierarchies, so --hierarchy and --add-term are not used.")
        return Annotations(encoders, kept, {})

    paired = {names: pair(obs[names], obs[ids]) for names, ids in twins.items()}
    wanted = {} if options.no_ontology else _wanted(encoders, twins, named)
    with open_guide() if wanted else nullcontext() as guide:
        if wanted and guide is None:
            note(f"For hierarchies of {listing(wanted, 3)}, install shardify[ontology].")
        sources: dict[str, Ontology | None] = dict.fromkeys(kept)
        sources |= {c: GuideOntology(guide, names) for c, names in wanted.items() if guide}
        sources |= {column: read_hierarchy(path) for column, path in files.items()}
        placers = {}
        for column in (column for column in encoders if column in sources):
            # A file that is given again may have been edited, so its column starts afresh.
            placer = Placer(sources[column], None if column in files else kept.get(column))
            ids = _known_ids(encoders[column]) | (paired[column].ids if column in paired else {})
            if column in named and column not in files:
                new = _not_stored(encoders[column], ids, kept[column])
                flag = f"--hierarchy {column}=FILE"
                option_files.require([named[column]], flag, "place in its hierarchy for", new)
            for value in encoders[column].values:
                placer.place(value, ids.get(value))
            if column in files:
                _check_fit(placer, encoders[column], column, files[column])
                _carry_over(placer, column, previous)
            if column in label:
                _rename(placer, encoders[column], renames or {})
            placers[column] = placer
        _add_terms(placers, options.add_term, label)
    # Names that no ontology has, beside ids that disagree with them, make no hierarchy.
    placers = {c: p for c, p in placers.items() if p.releases or c in files or c in kept}

    hierarchies = {c: placer.hierarchy(encoders[c].values) for c, placer in placers.items()}
    for names, twin in paired.items():
        wrong = placers[names].contradicted if names in placers else []
        ids = {name: term for name, term in twin.ids.items() if name not in wrong}
        paired[names] = NameIdColumns(ids, (*twin.unpaired, *wrong))
    encoders = _with_spellings(encoders, hierarchies, twins, paired)
    return Annotations(encoders, hierarchies, _report(placers, twins, paired))


def _encode(
    obs: pd.DataFrame, asked: set[str], previous: Schema | None, frozen: bool
) -> dict[str, Encoder]:
    encoders = dict(previous.encoders) if previous else {}
    for column, values in obs.items():
        wanted = column in asked or column in encoders or str(column).endswith("_ontology_term_id")
        if isinstance(column, str) and (wanted or isinstance(values.dtype, pd.CategoricalDtype)):
            closed = frozen and column not in _OURS
            encoders[column] = Encoder.of(values, encoders.get(column), frozen=closed)
    return encoders


def _wanted(
    encoders: Mapping[str, Encoder], twins: Mapping[str, str], files: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """The guide's ontologies for each column that holds ids, or whose twin does."""
    own = {c: ontologies_of(c, e.values) for c, e in encoders.items() if e and c not in _OURS}
    wanted = {column: own.get(twins.get(column, column)) or own[column] for column in own}
    return {column: names for column, names in wanted.items() if names and column not in files}


def _known_ids(encoder: Encoder) -> dict[str, str]:
    ids = zip(encoder.values, encoder.ids, strict=True)
    return {value: term for value, term in ids if term and term != value}


def _not_stored(encoder: Encoder, ids: Mapping[str, str], stored: Hierarchy) -> list[str]:
    """The values that a stored hierarchy has neither as they are spelled nor by their ids."""
    return [
        v for v in encoder.values if not stored.matches(v) and not stored.matches(ids.get(v, v))
    ]


def _check_fit(placer: Placer, encoder: Encoder, column: str, path: str) -> None:
    if encoder and not placer.releases:
        raise InputError(
            f"{path} has none of the values of {column!r}, such as {listing(encoder.values, 3)}. "
            "Check the file and the column."
        )
    if encoder and not any(placer.parents.values()):
        warn(f"{path} puts no value of {column!r} under another. Is the child column the first?")


def _carry_over(placer: Placer, column: str, previous: Schema | None) -> None:
    """Keep the added terms, and the classes that no value spells, of a rebuilt hierarchy."""
    if previous is None or column not in previous.hierarchies:
        return
    for added in previous.hierarchies[column].added:
        placer.place(added)
        placer.added[placer.term_of(added)] = None
    if column in previous.label:
        for name in previous.class_hierarchy(column).values:
            if name not in placer.spellings and (term := placer.find(name)):
                placer.spell(name, term)


def _rename(placer: Placer, encoder: Encoder, renames: Mapping[str, str]) -> None:
    olds: dict[str, list[str]] = {}
    for value in encoder.values:
        if renames.get(value):
            olds.setdefault(renames[value], []).append(value)
    for new, values in olds.items():
        placer.rename(new, values)


def _add_terms(placers: dict[str, Placer], terms: tuple[str, ...], label: tuple[str, ...]) -> None:
    """A term goes wherever it is above a value, or else to a hierarchy whose ontology has it."""
    for text in terms:
        known = {column: placer.hierarchy(()) for column, placer in placers.items()}
        homes = {column: h.find(text) for column, h in known.items() if h.matches(text)}
        for column in [] if homes else sorted(placers, key=lambda column: column not in label):
            if _belongs(text, known[column]) and (term := placers[column].find(text)):
                homes[column] = term
                break
        if not homes:
            names = [h.name(term) for h in known.values() for term in h.parents]
            advice = suggest(text, names) if names else "Give --hierarchy COL=FILE."
            raise InputError(f"--add-term: no column's hierarchy has {text!r}. {advice}")
        for column, term in homes.items():
            placers[column].added[term] = None


def _belongs(text: str, hierarchy: Hierarchy) -> bool:
    """An id of the guide's belongs only to a column that draws on its ontology."""
    own = ontologies_of("", hierarchy.parents)
    return all(ontology in own for ontology in ontologies_of("", [text])) or not own


def _with_spellings(
    encoders: Mapping[str, Encoder],
    hierarchies: Mapping[str, Hierarchy],
    twins: Mapping[str, str],
    paired: Mapping[str, NameIdColumns],
) -> dict[str, Encoder]:
    """Names beside ids and ids beside names: the twin column's, or else the hierarchy's."""
    ids = {names: twin.ids for names, twin in paired.items()}
    names = {
        twins[c]: {term: name for name, term in twin.ids.items()} for c, twin in paired.items()
    }
    spelled = dict(encoders)
    for column in ids.keys() | names.keys() | hierarchies.keys():
        encoder, hierarchy = encoders[column], hierarchies.get(column)
        own_names, own_ids = [], []
        for value, name, term in zip(encoder.values, encoder.names, encoder.ids, strict=True):
            placed = hierarchy.find(value) if hierarchy else value
            is_id = column in names or _starts_with_id(value)
            if is_id and name == value:
                name = names.get(column, {}).get(value, value)
                name = hierarchy.names.get(placed, name) if hierarchy and name == value else name
            twin = value if _starts_with_id(value) else ids.get(column, {}).get(value, placed)
            own_names.append(name)
            own_ids.append(
                term or ((canonical_id(twin) or twin) if _starts_with_id(twin) else None)
            )
        spelled[column] = replace(encoder, names=tuple(own_names), ids=tuple(own_ids))
    return spelled


def _starts_with_id(text: str) -> bool:
    return bool(canonical_id(text.replace(",", " ").replace("|", " ").strip().partition(" ")[0]))


def _report(
    placers: Mapping[str, Placer], twins: Mapping[str, str], paired: Mapping[str, NameIdColumns]
) -> dict[str, Any]:
    """Say what was found, once for a pair of twins."""
    for names, twin in paired.items():
        if twin.unpaired:
            warn(
                f"{names!r} and {twins[names]!r} disagree on {listing(twin.unpaired, 3)}. "
                "The names are trusted, and those ids are not used for them."
            )
    findings: dict[str, Any] = {}
    for column, placer in placers.items():
        found = {
            "releases": placer.releases,
            "replaced": placer.replaced,
            "inexact": placer.inexact,
            "obsolete": placer.obsolete,
            "unplaced": placer.unplaced,
        }
        findings[column] = {key: value for key, value in found.items() if value}
    silent = {ids for names, ids in twins.items() if names in placers}
    for column, placer in placers.items():
        if column in silent:
            continue
        if placer.replaced:
            note(f"{column}: obsolete terms follow their replacements: {_moves(placer.replaced)}.")
        if placer.inexact:
            note(f"{column}: matched by a synonym or another spelling: {_moves(placer.inexact)}.")
        if placer.obsolete:
            warn(f"{column}: obsolete terms have no replacement: {listing(placer.obsolete, 4)}.")
        if placer.unplaced:
            origin = _origin(placer.releases) or "its hierarchy"
            warn(
                f"{column}: not found in {origin}, and so under no term: "
                f"{listing(placer.unplaced, 4)}. --hierarchy {column}=FILE can place them."
            )
    if placers:
        shown = (f"{c} ({_origin(p.releases)})" for c, p in placers.items() if c not in silent)
        note(f"Hierarchies: {', '.join(shown).replace(' ()', '')}.")
    return {"hierarchies": findings} if findings else {}


def _moves(moves: Mapping[str, str]) -> str:
    return listing((f"{old} -> {new}" for old, new in moves.items()), 4)


def _origin(releases: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {release}" for name, release in sorted(releases.items()))
