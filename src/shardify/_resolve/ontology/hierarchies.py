"""Decides which obs columns get a hierarchy, and builds each from its ontology.

A column's ontology is its `--hierarchy` file (`obo.py`) or, if the column has ontology ids, the
package cellxgene-ontology-guide (`terms.py`). `term_matching.py` finds each value's term there.
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from shardify._core.errors import InputError, listing, note, suggest, warn
from shardify._core.options import pairs
from shardify._resolve.inherited import Inherited
from shardify._resolve.ontology.encoders import (
    BOOKKEEPING_COLUMNS,
    ColumnPair,
    build_encoders,
    find_id_columns,
    with_names_and_ids,
)
from shardify._resolve.ontology.obo import read_hierarchy
from shardify._resolve.ontology.term_matching import HierarchyBuilder
from shardify._resolve.ontology.terms import (
    GuideOntology,
    Ontology,
    ontologies_among,
    ontologies_of,
    open_guide,
)
from shardify._resolve.options import LabelOptions
from shardify._schema.classes import name_parts
from shardify._schema.encoders import Encoder
from shardify._schema.hierarchy import Hierarchy
from shardify._schema.schema import Schema
from shardify._tables.block_table import BlockTable


def add_encoders_and_hierarchies(
    schema: Schema,
    obs: BlockTable,
    label: tuple[str, ...],
    renames: Mapping[str, str],
    options: LabelOptions,
    inherited: Inherited,
) -> tuple[Schema, dict[str, Any]]:
    """Return the schema with the encoders and hierarchies of `obs`, and findings about them.

    The new labels of `renames` also get a place in the hierarchies of the `label` columns.
    """
    stored = dict(inherited.annotations.hierarchies) if inherited.annotations else {}
    named = pairs(options.hierarchy)
    files = {column: path for column, path in named.items() if path not in inherited.unusable_files}
    for column in sorted(files.keys() - set(obs.columns) - stored.keys()):
        raise InputError(
            f"--hierarchy: obs has no column {column!r}. {suggest(column, obs.columns)}"
        )

    # 1. Encode the columns. With `--like`, the hierarchies are the inherited ones.
    id_columns = find_id_columns(obs.columns)
    encoders = build_encoders(obs, {*label, *named, *id_columns, *id_columns.values()}, inherited)
    if inherited.frozen:
        if files or options.add_term:
            warn("--like brings its own hierarchies, so --hierarchy and --add-term are not used.")
        return replace(schema, encoders=encoders, hierarchies=stored), {}

    # 2. Choose each column's ontology, and place the column's values in it.
    paired = {names: ColumnPair(obs, names, ids) for names, ids in id_columns.items()}
    from_guide = {} if options.no_ontology else _guide_ontologies(encoders, id_columns, named)
    with open_guide() if from_guide else nullcontext() as guide:
        if from_guide and guide is None:
            note(f"For hierarchies of {listing(from_guide, 3)}, install shardify[ontology].")
        ontologies: dict[str, Ontology | None] = dict.fromkeys(stored)
        ontologies |= {c: GuideOntology(guide, names) for c, names in from_guide.items() if guide}
        ontologies |= {column: read_hierarchy(path) for column, path in files.items()}
        builders = {}
        for column, encoder in encoders.items():
            if column not in ontologies:
                continue
            # A file that is read again may have been edited, so its hierarchy is built anew.
            start = None if column in files else stored.get(column)
            builders[column] = builder = HierarchyBuilder(ontologies[column], start)
            ids = _known_ids(encoder) | (paired[column].ids if column in paired else {})
            if column in named and column not in files:
                new = _values_not_in(stored[column], encoder, ids)
                flag = f"--hierarchy {column}=FILE"
                inherited.require_file(named[column], flag, "place in its hierarchy", "value", new)
            for value in encoder.values:
                builder.place(value, ids.get(value))
            if column in files:
                _check_file_fits(builder, encoder, column, files[column])
                _keep_stored_terms(builder, column, inherited.annotations)
            if column in label:
                olds = (*encoder.values, *_renamed_ancestors(builder, renames, inherited))
                builder.place_renamed({old: renames[old] for old in olds if renames.get(old)})
        for text in options.add_term:
            _add_term(text, builders, label)
    # A column gets no hierarchy from the package if none of its values was found there.
    builders = {c: b for c, b in builders.items() if b.releases or c in files or c in stored}

    # 3. Give the encoders their names and ids, but no id that the ontology contradicts.
    hierarchies = {c: builder.hierarchy(encoders[c].values) for c, builder in builders.items()}
    for column in paired.keys() & builders.keys():
        for name in builders[column].contradicted:
            paired[column].ids.pop(name, None)
            paired[column].unpaired.append(name)
    encoders = with_names_and_ids(encoders, hierarchies, paired)
    return replace(schema, encoders=encoders, hierarchies=hierarchies), _report(builders, paired)


def place_new_values(column: str, encoder: Encoder, stored: Hierarchy) -> tuple[Encoder, Hierarchy]:
    """Place the values that a column of a finished shard set has gained, and name them.

    They are looked up in the stored terms, and in the package if the hierarchy came from there.
    """
    lacking = _values_not_in(stored, encoder, {})
    from_guide = ontologies_among(stored.releases) if lacking else ()
    with open_guide() if from_guide else nullcontext() as guide:
        if from_guide and guide is None:
            # A value that is stored without a place is not looked up again later.
            raise InputError(
                f"The hierarchy of {column!r} comes from {listing(from_guide)}, and lacks "
                f"{listing(lacking, 4)}. Install shardify[ontology] and run the same command "
                "again, or give the column another name."
            )
        builder = HierarchyBuilder(GuideOntology(guide, from_guide) if guide else None, stored)
        for value in encoder.values:
            builder.place(value)
    _report_values(
        column, builder, f"Converting the shard set again with --hierarchy {column}=FILE"
    )
    hierarchy = builder.hierarchy(encoder.values)
    return with_names_and_ids({column: encoder}, {column: hierarchy}, {})[column], hierarchy


def _guide_ontologies(
    encoders: Mapping[str, Encoder], id_columns: Mapping[str, str], files: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """Return the package's ontologies for each column that has ids, or a paired column of ids.

    Columns with a `--hierarchy` file are left out.
    """
    own = {
        column: ontologies_of(column, encoder.values)
        for column, encoder in encoders.items()
        if encoder and column not in BOOKKEEPING_COLUMNS
    }
    found = {column: own.get(id_columns.get(column, column)) or own[column] for column in own}
    return {column: names for column, names in found.items() if names and column not in files}


def _known_ids(encoder: Encoder) -> dict[str, str]:
    """Return the ids that an inherited encoder has for its values."""
    ids = zip(encoder.values, encoder.ids, strict=True)
    return {value: term for value, term in ids if term and term != value}


def _values_not_in(stored: Hierarchy, encoder: Encoder, ids: Mapping[str, str]) -> list[str]:
    """Return the values that a stored hierarchy has neither as spelled nor by their ids."""
    return [v for v in encoder.values if not (stored.matches(v) or stored.matches(ids.get(v, v)))]


def _check_file_fits(builder: HierarchyBuilder, encoder: Encoder, column: str, path: str) -> None:
    if encoder and not builder.releases:
        raise InputError(
            f"{path} has none of the values of {column!r}, such as {listing(encoder.values, 3)}. "
            "Check the file and the column."
        )
    if encoder and not any(builder.parents.values()):
        warn(f"{path} puts no value of {column!r} under another. Is the child column the first?")


def _keep_stored_terms(builder: HierarchyBuilder, column: str, previous: Schema | None) -> None:
    """In a rebuilt hierarchy, keep the terms of `--add-term` and of renamed or merged classes."""
    if previous is None or column not in previous.hierarchies:
        return
    for added in previous.hierarchies[column].added:
        builder.place(added)
        builder.added[builder.term_of(added)] = None
    if column in previous.label:
        for name in previous.class_hierarchy(column).values:
            if name not in builder.spellings and (term := builder.find(name)):
                builder.add_spelling(name, term)


def _renamed_ancestors(
    builder: HierarchyBuilder, renames: Mapping[str, str], inherited: Inherited
) -> Iterator[str]:
    """Yield the renamed classes of the input shard sets that are terms, as `--roll-up` makes."""
    classes = (name for origin in inherited.kept.origins for name in origin.schema.classes)
    for name in (part for one in classes for part in name_parts(one) if part in renames):
        if term := builder.spellings.get(name) or builder.find(name, exact=True):
            builder.add_spelling(name, term)
            yield name


def _add_term(text: str, builders: dict[str, HierarchyBuilder], label: tuple[str, ...]) -> None:
    """Add a term of `--add-term` to every hierarchy that already contains it.

    If none does, it goes to the first column whose ontology has it, trying the label's first.
    """
    built = {column: builder.hierarchy(()) for column, builder in builders.items()}
    found = {column: h.find(text) for column, h in built.items() if h.matches(text)}
    for column in sorted(builders, key=lambda column: column not in label):
        if not found and _suits(text, built[column]) and (term := builders[column].find(text)):
            found[column] = term
    if not found:
        names = [h.name(term) for h in built.values() for term in h.parents]
        advice = suggest(text, names) if names else "Give --hierarchy COL=FILE."
        raise InputError(f"--add-term: no column's hierarchy has {text!r}. {advice}")
    for column, term in found.items():
        builders[column].added[term] = None


def _suits(text: str, hierarchy: Hierarchy) -> bool:
    """False for an id from another ontology than the hierarchy's, as a tissue among cell types."""
    own = ontologies_of("", hierarchy.parents)
    return not own or all(ontology in own for ontology in ontologies_of("", [text]))


def _report(
    builders: Mapping[str, HierarchyBuilder], paired: Mapping[str, ColumnPair]
) -> dict[str, Any]:
    """Tell the user how values were matched, once for each pair of columns. Return findings."""
    for column, pair in paired.items():
        if pair.unpaired:
            warn(
                f"{column!r} and {pair.id_column!r} disagree on {listing(pair.unpaired, 3)}. "
                "The names are trusted, and those ids are not used for them."
            )
    id_columns = {pair.id_column for column, pair in paired.items() if column in builders}
    findings, summary = {}, []
    for column, builder in builders.items():
        keys = ("releases", "replaced", "inexact", "obsolete", "unplaced")
        findings[column] = {key: value for key in keys if (value := getattr(builder, key))}
        if column in id_columns:
            continue
        origin = _origin(builder)
        summary.append(f"{column} ({origin})" if origin else column)
        _report_values(column, builder, f"--hierarchy {column}=FILE")
    if builders:
        note(f"Hierarchies: {', '.join(summary)}.")
    return {"hierarchies": findings} if findings else {}


def _report_values(column: str, builder: HierarchyBuilder, remedy: str) -> None:
    """Report the values that were not matched exactly. `remedy` can place those without a term."""
    if replaced := _arrows(builder.replaced):
        note(f"{column}: obsolete terms follow their replacements: {replaced}.")
    if inexact := _arrows(builder.inexact):
        note(f"{column}: matched by a synonym or another spelling: {inexact}.")
    if builder.obsolete:
        warn(f"{column}: obsolete terms have no replacement: {listing(builder.obsolete, 4)}.")
    if builder.unplaced:
        warn(
            f"{column}: not found in {_origin(builder) or 'its hierarchy'}, and so under no term: "
            f"{listing(builder.unplaced, 4)}. {remedy} can place such values."
        )


def _origin(builder: HierarchyBuilder) -> str:
    return ", ".join(map(" ".join, sorted(builder.releases.items())))


def _arrows(moves: Mapping[str, str]) -> str:
    return listing((f"{old} -> {new}" for old, new in moves.items()), 4)
