"""The files of options that an append inherits, which may since have been moved or edited.

A file that is unchanged at its old path is read again. In place of any other, the append uses what
the shard set stores, and asks for the file only if the new inputs need more than that.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.options import pairs
from shardify._resolve.genes import positions
from shardify._resolve.labels.tables import read_renames
from shardify._resolve.ontology.obo import read_hierarchy
from shardify._resolve.options import GeneOptions, ResolveOptions
from shardify._resolve.outcome import Existing

_MISSING, _CHANGED = "is no longer there", "has changed"


@dataclass(frozen=True)
class OptionFiles:
    """Attributes:
    digests: Of the files that options name, for the manifest. A later append compares them.
    unusable: What has happened to each inherited file that must not be read.
    """

    digests: dict[str, str]
    unusable: dict[str, str]

    @classmethod
    def check(cls, options: ResolveOptions, existing: Existing | None) -> "OptionFiles":
        """Compare the inherited files with the shard set, and say which cannot be used."""
        digests, unusable = {}, {}
        for path, option in named_files(options).items():
            digest = _digest(path)
            if existing and path in options.inherited_files:
                recorded = existing.file_digests.get(path)
                if digest is None:
                    unusable[path] = _MISSING
                elif digest != recorded if recorded else not _agrees(path, options, existing):
                    unusable[path] = _CHANGED
                if path in unusable:
                    digest = recorded
                    _report(option, path, unusable[path])
            if digest:
                digests[path] = digest
        return cls(digests, unusable)

    def require(self, paths: Iterable[str], flag: str, what: str, new: Collection[str]) -> None:
        """Ask for a file that cannot be used, if the inputs have `new` labels or genes.

        Args:
            flag: The option as it would be typed.
            what: What the shard set does not store for them.
        """
        for path in paths:
            if new and path in self.unusable:
                raise InputError(
                    f"The shard set stores no {what} {listing(new, 4)}, and {path}, which it was "
                    f"made with, {self.unusable[path]}. Give the file with {flag}."
                )

    def usable(self, options: GeneOptions) -> GeneOptions:
        """Without `--gene-positions` if any of its files cannot be used."""
        if self.unusable.keys() & options.gene_positions:
            return replace(options, gene_positions=())
        return options


def named_files(options: ResolveOptions) -> dict[str, str]:
    """The flag of each file whose content the shard set keeps a part of."""
    labels, genes = options.labels, options.genes
    named = dict.fromkeys(pairs(labels.hierarchy).values(), "--hierarchy")
    named |= dict.fromkeys(genes.gene_positions, "--gene-positions")
    if labels.rename_labels:
        named[labels.rename_labels] = "--rename-labels"
    # Files have been given absolute paths, which tells them from `union` or `0.8`.
    if genes.genes and Path(genes.genes).is_absolute():
        named[genes.genes] = "--genes"
    return named


def _digest(path: str) -> str | None:
    """None for a file that is missing or cannot be read, and for a pipe, which is read once."""
    try:
        if not Path(path).is_file():
            return None
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


def _agrees(path: str, options: ResolveOptions, existing: Existing) -> bool:
    """For a shard set that recorded no digest: whether the file still gives what is stored."""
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
                return set(found.origin.values()) <= set(stored.releases.values()) and all(
                    found.terms[term].parents == stored.parents[term] for term in shared
                )
    except InputError:
        return False
    return True


def _report(flag: str, path: str, fate: str) -> None:
    message = f"{path}, the shard set's {flag}, {fate}. Using what the set stores of it."
    if fate == _MISSING:
        note(message)
    elif flag == "--genes":
        warn(f"{message} To change the genes, convert everything again with --overwrite.")
    else:
        warn(f"{message} To use the file as it is now, give {flag} again.")
