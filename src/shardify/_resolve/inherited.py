"""What a conversion takes over from the shard set that it appends to, or from `--like`.

An append also inherits the shard set's options. Some of them, such as `--hierarchy`, name a file.
If that file is unchanged, it is read again. If it is gone or edited, the append uses what the
shard set stored from it, and fails only if the new inputs need more than that.
"""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.options import flag_of, pairs
from shardify._core.units import by_number
from shardify._core.urls import as_path
from shardify._resolve.genes import positions
from shardify._resolve.genes.gene_map import GeneMap
from shardify._resolve.kept import Kept
from shardify._resolve.labels.tables import read_renames
from shardify._resolve.obs import InputSamples
from shardify._resolve.ontology.obo import read_hierarchy
from shardify._resolve.options import GeneOptions, ResolveOptions
from shardify._resolve.outcome import Existing
from shardify._schema.encoders import Encoder
from shardify._schema.schema import Schema
from shardify._tables.expressions import Expression

_MISSING, _CHANGED = "is no longer there", "has changed"


class Inherited:
    """The earlier schema that a conversion must agree with, and the state of its options' files.

    Attributes:
        schema: The schema of `existing`, or else of `--like`. None if there is neither.
        name: What messages call that schema.
        kept: What is kept of the shard sets among the inputs.
        annotations: The schema whose encoders and hierarchies the new ones start from.
        frozen: `--like` was given, so no gene, class or category may be added.
        files: The paths that an append took from the shard set, and not from its own command.
        file_digests: By path, a hash of each file that an option names, for a later append.
        earlier_moves: The labels that an append renames before `--rename-labels` applies.
        unusable_files: By path, why an inherited file must not be read.
    """

    def __init__(
        self, options: ResolveOptions, existing: Existing | None, like: Schema | None, kept: Kept
    ) -> None:
        self.existing, self.appending, self.frozen = existing, bool(existing), like is not None
        self.schema = existing.schema if existing else like
        self.name = "shard set" if existing else "--like schema"
        self.kept = kept
        self.annotations = self.schema if self.frozen else kept.annotations(self.schema)
        self.earlier_moves = (existing and existing.earlier_moves) or {}
        self.files = options.inherited_files
        self.file_digests: dict[str, str] = {}
        self.unusable_files: dict[str, str] = {}
        for path, flag in named_files(options).items():
            digest = _digest(path)
            if existing and path in options.inherited_files:
                recorded = existing.file_digests.get(path)
                if digest is None or not (
                    digest == recorded if recorded else _agrees_with_stored(path, options, existing)
                ):
                    self.unusable_files[path] = _MISSING if digest is None else _CHANGED
                    _report_unusable(flag, path, self.unusable_files[path])
                    digest = recorded
            if digest:
                self.file_digests[path] = digest

    def encoder(self, column: str) -> Encoder | None:
        """Return the codes that a column must keep.

        A shard set has no encoder for plain text or numbers. If an append makes such a column
        categorical, the stored values get the first codes.
        """
        if self.annotations and column in self.annotations.encoders:
            return self.annotations.encoders[column]
        texts = self.existing.texts_of(column) if self.existing else None
        return None if texts is None else Encoder(texts)

    def require_file(
        self, path: str, flag: str, what: str, noun: str, new: Collection[str]
    ) -> None:
        """Raise if there are `new` labels or genes, and the file to look them up in is unusable.

        For the message, `what` is what the file gives ("position") for each `noun` ("gene").
        """
        if new and path in self.unusable_files:
            raise InputError(
                f"The shard set stores no {what} for the {by_number(len(new), noun, f'{noun}s')} "
                f"{listing(new, 4)}, and {path}, which it was made with, "
                f"{self.unusable_files[path]}. Give the file with {flag}."
            )

    def require_where_columns(self, where: str | None, samples: InputSamples) -> None:
        """Raise if an append has inherited a `--where` with a column that its inputs lack.

        One that filtered a shard set may name an annotated column, or one such as `_split`.
        """
        if not (where and self.existing and where == self.existing.where):
            return
        for column in Expression(where).columns:
            if lacking := [samples.names[source] for source in samples.sources_without(column)]:
                raise InputError(
                    f"There is no obs column {column!r} in {listing(lacking, 3)}, and the shard "
                    f"set's --where {where!r} needs it. Add the column, give another --where, or "
                    'give --where "" to filter nothing.'
                )

    def stored_table(self, column: str, path: str) -> pd.DataFrame | None:
        """Return what the shard set holds of an `--obs-table`, if its file is unusable."""
        if self.existing and path in self.unusable_files:
            return self.existing.obs_tables[column, path]()
        return None

    def with_table_aliases(self, table: pd.DataFrame, column: str, path: str) -> pd.DataFrame:
        """Give an `--obs-table`'s columns the names that the shard set has for them."""
        aliases = self.existing.table_aliases.get((column, path), {}) if self.existing else {}
        return table.rename(columns={old: new for old, new in aliases.items() if new not in table})

    def earlier_gene_maps(self) -> list[GeneMap]:
        """Return the maps that an append applies before `--gene-map`."""
        maps = self.existing.earlier_gene_maps if self.existing else ()
        return [GeneMap("The shard set's earlier --gene-map", *ids) for ids in maps]

    def gene_map(self, path: str) -> GeneMap:
        """Read `--gene-map`. If its file is unusable, return the copy that the shard set holds."""
        if self.existing and path in self.unusable_files:
            return GeneMap(path, *self.existing.gene_map)
        return GeneMap.read(path)

    def without_unusable_files(self, options: GeneOptions) -> GeneOptions:
        """Drop all of `--gene-positions` if any of its files is unusable."""
        if self.unusable_files.keys() & options.gene_positions:
            return replace(options, gene_positions=())
        return options


def named_files(options: ResolveOptions) -> dict[str, str]:
    """Return `{path: flag}` for the options' files whose content the shard set stores."""
    # `--genes` takes a file or a number, such as 0.8. A file's path is already absolute here.
    return {
        path: flag_of(option)
        for option, path in options.named_paths()
        if option not in ("labels", "like", "var")
        and (option != "genes" or Path(path).is_absolute())
    }


def _digest(path: str) -> str | None:
    """Hash a file. Return None if it is unreadable, or a pipe, which can be read only once."""
    try:
        if not as_path(path).is_file():
            return None
        with as_path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


def _agrees_with_stored(path: str, options: ResolveOptions, existing: Existing) -> bool:
    """Whether a file matches what was stored from it. For older shard sets, which lack digests."""
    schema = existing.schema
    try:
        if path == options.labels.rename_labels:
            table = read_renames(path)
            return all(table.get(old, old) == new for old, new in existing.renames.items())
        if path in options.genes.gene_positions:
            return schema.var is None or positions.agree(options.genes.gene_positions, schema.var)
        for column, named in pairs(options.labels.hierarchy).items():
            if named == path and (stored := schema.hierarchies.get(column)):
                found = read_hierarchy(path)
                shared = found.terms.keys() & stored.parents.keys()
                return set(found.releases.values()) <= set(stored.releases.values()) and all(
                    found.terms[term].parents == stored.parents[term] for term in shared
                )
    except InputError:
        return False
    return True


def _report_unusable(flag: str, path: str, reason: str) -> None:
    message = f"{path}, the shard set's {flag}, {reason}. Using what the set stores of it."
    if reason == _MISSING:
        note(message)
    elif flag == "--genes":
        warn(f"{message} To change the genes, convert everything again with --overwrite.")
    else:
        warn(f"{message} To use the file as it is now, give {flag} again.")
