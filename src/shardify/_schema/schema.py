"""`Schema`: what a shard set's numbers mean, and the one file in which users can save that."""

import io
import json
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.atomic import whole_file
from shardify._core.errors import DamageError, InputError, listing, suggest
from shardify._core.lazy import cached_property
from shardify._core.public import public
from shardify._schema.classes import UNKNOWN, ClassName, display
from shardify._schema.encoders import Encoder
from shardify._schema.fields import Field
from shardify._schema.genes import EMBEDDING, stable_ids, stored_ids, strip_version
from shardify._schema.hierarchy import Hierarchy, distances
from shardify._tables.frames import read_frame, write_frame

_VERSION = 1
_DOCUMENT = "schema.json"
_TABLES = ("var", "statistics")
# What reading a damaged zip, or damaged JSON or parquet inside it, may raise.
_DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
    *(KeyError, RuntimeError, TypeError, ValueError),
)


@public
@dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """All that a model needs to know about a shard set, small enough to go with a checkpoint.

    Attributes:
        fields: What a sample is made of.
        label: The obs columns that give the class.
        classes: The classes' names. A class's code is its index here.
        values: Whether the matrix holds `counts` or `other` values. None if samples are not cells.
        var: A row for each gene, indexed by id.
        encoders: The `Encoder` of each obs column that has one.
        hierarchies: The `Hierarchy` of each obs column that has one.
        statistics: A row for each gene, computed from the training split.
    """

    fields: tuple[Field, ...]
    label: tuple[str, ...]
    classes: tuple[ClassName, ...]
    values: str | None
    var: pd.DataFrame | None
    encoders: dict[str, Encoder]
    hierarchies: dict[str, Hierarchy]
    statistics: pd.DataFrame | None = None

    def __repr__(self) -> str:
        by = f" of {' | '.join(self.label)}" if self.label else ""
        lines = {
            "fields": ", ".join(f"{field.name} ({field.kind})" for field in self.fields),
            "classes": f"{len(self.classes):,}{by}: {listing(map(display, self.classes), 4)}",
            "genes": "" if self.var is None else f"{len(self.var):,}, holding {self.values}",
            "encoders": listing(self.encoders),
            "hierarchies": listing(self.hierarchies),
            "statistics": "" if self.statistics is None else listing(self.statistics.columns),
        }
        return "\n".join(["Schema", *(f"  {key:<12} {v}" for key, v in lines.items() if v)])

    def gene_columns(self, genes: Iterable[str]) -> np.ndarray:
        """Return the int64 column of each gene, given by id or by symbol."""
        if isinstance(genes, str):
            raise InputError(f"genes is a list of ids or symbols. Write [{genes!r}].")
        wanted = [str(gene) for gene in genes]
        known = self._columns_by_name
        ids = stable_ids(wanted)
        # The columns that each gene may be: by name, by name without a version, or by stable id.
        found = [
            known.get(gene) or known.get(bare) or (self._columns_by_id.get(id_, []) if id_ else [])
            for gene, bare, id_ in zip(wanted, strip_version(wanted), ids, strict=True)
        ]
        unknown = [gene for gene, columns in zip(wanted, found, strict=True) if not columns]
        if unknown:
            raise InputError(
                f"There is no gene {listing(unknown)}. {suggest(unknown[0], known)} "
                "Genes go by the ids and symbols in var."
            )
        for gene, id_, columns in zip(wanted, ids, found, strict=True):
            if len(columns) > 1:
                names = listing(self._genes.index[columns])
                what, remedy = ("id", "one of these names") if id_ else ("symbol", "the id")
                raise InputError(
                    f"{gene!r} is the {what} of several genes: {names}. Give {remedy}."
                )
        times = Counter(columns[0] for columns in found)
        repeated = [g for g, columns in zip(wanted, found, strict=True) if times[columns[0]] > 1]
        if repeated:
            raise InputError(f"genes names a gene more than once: {listing(repeated)}. Keep one.")
        return np.array([columns[0] for columns in found], np.int64)

    def gene_embeddings(self, genes: Iterable[str] | None = None) -> np.ndarray:
        """Return the float32 embeddings from the `--genes` table, of all genes or of these."""
        names: list[str] = []
        while (name := f"{EMBEDDING}{len(names)}") in self._genes.columns:
            names.append(name)
        if not names:
            raise InputError("There are no gene embeddings. Convert with --genes TABLE.parquet.")
        rows = slice(None) if genes is None else self.gene_columns(genes)
        return np.array(self._genes[names].iloc[rows], np.float32, order="C")

    @property
    def _genes(self) -> pd.DataFrame:
        if self.var is None:
            raise InputError("These samples are not cells, and have no genes.")
        return self.var

    @cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        """The columns of each symbol and each name in `var`'s index. The index wins a clash."""
        known: dict[str, list[int]] = {}
        for column, symbol in enumerate(self._genes.get("symbol", ())):
            if isinstance(symbol, str):
                known.setdefault(symbol, []).append(column)
        return known | {str(gene): [column] for column, gene in enumerate(self._genes.index)}

    @cached_property
    def _columns_by_id(self) -> dict[str, list[int]]:
        """The columns of each stable id, whether `var` has it in its index or in a column."""
        known: dict[str, list[int]] = {}
        for column, id_ in enumerate(stored_ids(self._genes)):
            known.setdefault(id_, []).append(column)
        return known

    def class_hierarchy(self, column: str | None = None) -> Hierarchy:
        """Return the label's hierarchy, with values numbered like the codes in `batch["label"]`.

        Args:
            column: The label column to use. Needed only if several of them have a hierarchy.
        """
        known = self._class_hierarchies
        if column is None and len(known) > 1:
            raise InputError(f"The label has several hierarchies. Name one of {listing(known)}.")
        if column is not None and column not in known:
            raise InputError(f"The label has no hierarchy {column!r}. {suggest(column, known)}")
        return known[column or next(iter(known))]

    def subtree(self, term: str) -> tuple[int, ...]:
        """Return the codes of the classes at or under a term."""
        known = self._class_hierarchies
        columns = [column for column, hierarchy in known.items() if hierarchy.matches(term)]
        if len(columns) > 1:
            raise InputError(f"{term!r} is a term of each of {listing(columns)}. Name classes.")
        hierarchy = known[(columns or list(known))[0]]
        under = distances(hierarchy.children, [hierarchy.find(term)])
        return tuple(code for code, own in enumerate(hierarchy.value_terms) if own in under)

    def aliases(self) -> dict[str, tuple[int, ...]]:
        """Map each alias (a class's ontology id or readable name) to its classes' codes."""
        if not self.label:
            return {}
        names, ids = zip(*map(self._names_and_ids, range(len(self.label))), strict=True)
        aliases: dict[str, list[int]] = {}
        for code, name in enumerate(self.classes):
            spellings = {display(tuple(part[code] for part in parts)) for parts in (names, ids)}
            for spelling in sorted(spellings - {display(name)}):
                aliases.setdefault(spelling, []).append(code)
        return {spelling: tuple(codes) for spelling, codes in aliases.items()}

    def _class_values(self, index: int) -> list[str]:
        """Return each class's value in the label column with this index."""
        return [name if isinstance(name, str) else name[index] for name in self.classes]

    def _names_and_ids(self, index: int) -> tuple[list[str], list[str]]:
        """Return each class's name and id in one label column. Both default to its value there."""
        encoder = self.encoders.get(self.label[index], Encoder(()))
        hierarchy = self.hierarchies.get(self.label[index], Hierarchy((), {}))
        names, ids = [], []
        for value in self._class_values(index):
            name = identifier = value
            if (code := encoder.code(value)) != UNKNOWN and encoder.ids[code]:
                name, identifier = encoder.names[code], encoder.ids[code] or value
            elif len(terms := hierarchy.matches(value)) == 1:
                name, identifier = hierarchy.name(terms[0]), terms[0]
            names.append(name)
            ids.append(identifier)
        return names, ids

    @cached_property
    def _class_hierarchies(self) -> dict[str, Hierarchy]:
        known = {
            column: self.hierarchies[column].over(self._class_values(index))
            for index, column in enumerate(self.label)
            if column in self.hierarchies
        }
        if not known:
            raise InputError(
                "The label has no hierarchy. Convert with --hierarchy COL=FILE, or with "
                "shardify[ontology] installed if the label has ontology ids."
            )
        return known

    def annotations(self) -> dict[str, Any]:
        """Return the encoders and hierarchies as JSON data."""
        return {
            "encoders": {column: e.to_json() for column, e in self.encoders.items()},
            "hierarchies": {column: h.to_json() for column, h in self.hierarchies.items()},
        }

    @classmethod
    def from_annotations(cls, annotations: Mapping[str, Any], **others: Any) -> "Schema":
        """Make a schema from what `annotations` returned, and the other attributes by name."""
        return cls(
            encoders={
                column: Encoder(e["values"], e["names"], e["ids"])
                for column, e in annotations["encoders"].items()
            },
            hierarchies={c: Hierarchy.from_json(h) for c, h in annotations["hierarchies"].items()},
            **others,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the schema as one zip of JSON and parquet, which appears whole or not at all."""
        tables = [name for name in _TABLES if getattr(self, name) is not None]
        document = {
            "shardify_schema": _VERSION,
            "fields": [replace(field, columns=None).to_json() for field in self.fields],
            "label": self.label,
            "classes": self.classes,
            "values": self.values,
            "tables": tables,
            **self.annotations(),
        }
        # `Field.columns` is saved outside "fields", where earlier releases refuse unknown keys.
        if columns := {field.name: field.columns for field in self.fields if field.columns}:
            document["columns"] = columns
        members = {_DOCUMENT: json.dumps(document).encode()}
        for name in tables:
            write_frame(getattr(self, name), buffer := io.BytesIO())
            members[f"{name}.parquet"] = buffer.getvalue()
        try:
            with whole_file(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
                for name, content in members.items():
                    # A fixed date, system and mode make the bytes the same on every machine.
                    member = zipfile.ZipInfo(name)
                    member.create_system, member.external_attr = 3, 0o644 << 16
                    archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        except OSError as error:
            raise InputError(f"Cannot write the schema to {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schema":
        """Read a file that `save` wrote."""
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the schema {path}: {error.strerror}.") from error
        if not content.startswith(b"PK") or _DOCUMENT.encode() not in content:
            raise InputError(f"{path} is not a saved schema. Write one with shards.schema.save().")
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return cls._from_zip(archive, path)
        except InputError:
            raise
        except _DAMAGE_ERRORS as error:
            raise DamageError(f"{path} is damaged ({error}). Save the schema again.") from error

    @classmethod
    def _from_zip(cls, archive: zipfile.ZipFile, path: object) -> "Schema":
        document = json.loads(archive.read(_DOCUMENT))
        if document["shardify_schema"] != _VERSION:
            raise InputError(
                f"{path} is a schema of version {document['shardify_schema']}, and this shardify "
                f"reads version {_VERSION}. Upgrade shardify."
            )
        tables: dict[str, pd.DataFrame | None] = dict.fromkeys(_TABLES)
        for name in document["tables"]:
            tables[name] = read_frame(io.BytesIO(archive.read(f"{name}.parquet")))
        columns = document.get("columns", {})
        return cls.from_annotations(
            document,
            fields=tuple(
                Field.from_json(field | {"columns": columns.get(field["name"])})
                for field in document["fields"]
            ),
            label=tuple(document["label"]),
            classes=tuple(c if isinstance(c, str) else tuple(c) for c in document["classes"]),
            values=document["values"],
            **tables,
        )
