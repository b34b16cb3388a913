"""What a conversion keeps from the shard sets among its inputs: their classes and their codes.

The samples keep the classes that they have (see `labels/stored_classes.py`), and `--rename-labels`
and `--roll-up` then apply to those. If `--label` is given, the classes are read from obs again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.options import pairs
from shardify._core.placeholders import is_placeholder
from shardify._core.units import by_number, counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.options import ResolveOptions
from shardify._schema.classes import ClassName, display, name_parts
from shardify._schema.merging import with_merged_annotations
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.stored.base import Origin, origins_of
from shardify._tables.block_table import BlockColumn, BlockTable


def _has_moved_labels(origin: Origin) -> bool:
    """Whether `--rename-labels` or `--roll-up` has made some of its classes."""
    keys = ("earlier_moves", "renamed_labels", "rolled_up")
    return any(found.get(key) for found in origin.findings for key in keys)


def combinations_of(origin: Origin) -> dict[str, Any] | None:
    """Return the `column`, `separator` and `controls` behind an origin's `_seen`, if it has one."""
    for part in reversed(origin.provenance):
        options, findings = part["options"], part["findings"]
        if "combinations" in findings:
            return findings["combinations"]
        if separator := options.get("combination_separator"):
            controls = findings.get("control_values", [])
            return {"column": options["split_by"][0], "separator": separator, "controls": controls}
    return None


def composed(first: Mapping[str, str], then: Mapping[str, str]) -> dict[str, str]:
    """Return the renaming that does `first`, and `then` the other."""
    return {**then, **{old: then.get(new, new) for old, new in first.items()}}


class Kept:
    """The shard sets among the sources. If there are none, no method changes anything."""

    def __init__(self, sources: Sequence[Source], options: ResolveOptions) -> None:
        self.origins = origins_of(sources)
        self._options = options
        self._aliases = pairs(options.labels.obs_alias)

    def label(self) -> tuple[str, ...] | None:
        """Return the shard sets' label, or None if no input is a shard set."""
        labels = {self._label_of(origin): origin.name for origin in reversed(self.origins)}
        if len(labels) > 1:
            each = "; ".join(f"{listing(by) or 'none'} in {name}" for by, name in labels.items())
            raise InputError(
                f"The shard sets' labels differ: {each}. Choose one with --label, or give the "
                "columns one name with --obs-alias."
            )
        return next(iter(labels), None)

    def annotations(self, inherited: Schema | None) -> Schema | None:
        """Return a schema with the encoders and hierarchies to start from."""
        schemas = [inherited] if inherited else []
        for origin in self.origins:
            schema = origin.schema
            encoders, hierarchies = (
                self._aliased(schema.encoders),
                self._aliased(schema.hierarchies),
            )
            label = self._label_of(origin)
            schemas.append(replace(schema, label=label, encoders=encoders, hierarchies=hierarchies))
        return with_merged_annotations(schemas) if schemas else None

    def with_label(self, label: tuple[str, ...]) -> list[Origin]:
        """Return the origins whose samples keep their classes."""
        same = [origin for origin in self.origins if self._label_of(origin) == label]
        return [] if self._options.labels.label else same

    def screens(self) -> list[dict[str, Any]]:
        """Return how `_seen` was counted, for each origin that has the column."""
        found = filter(None, map(combinations_of, self.origins))
        return [one | {"column": self._aliases.get(one["column"], one["column"])} for one in found]

    def classes(self, label: tuple[str, ...], moves: Mapping[str, str]) -> list[ClassName]:
        """Return the classes that come first, even without samples. `moves` rename their parts."""
        moved = (name for origin in self.origins for name in self._moved(origin, label, moves))
        return [name for name in dict.fromkeys(moved) if name is not None]

    def report(
        self, schema: Schema, moves: Mapping[str, str], label: tuple[str, ...], to: Diagnostics
    ) -> None:
        """Say where a model that was trained on one of the shard sets no longer fits."""
        code_of = {name: code for code, name in enumerate(schema.classes)}
        for origin in self.origins:
            old, moved = origin.schema.classes, self._moved(origin, label, moves)
            if self._label_of(origin) != label and old != schema.classes:
                to.note(f"The label is not that of {origin.name}, so the classes are renumbered.")
            elif changed := [
                display(name)
                for code, name in enumerate(old)
                if code_of.get(moved[code] if moved else name) != code  # type: ignore[arg-type]
            ]:
                to.note(
                    f"The classes are renumbered: {len(changed):,} of the "
                    f"{counted(len(old), 'class')} of {origin.name} "
                    f"{by_number(len(changed), 'has', 'have')} another code or none "
                    f"({listing(changed, 3)}). A model that was trained on it needs "
                    "the old codes, which wds_loader gives with like=."
                )
            if renumbered := [
                column
                for column, encoder in self._aliased(origin.schema.encoders).items()
                if column in schema.encoders and column not in ("_source", *label)
                if schema.encoders[column].values[: len(encoder)] != encoder.values
            ]:
                to.note(f"The codes of {listing(renumbered, 4)} in {origin.name} are renumbered.")
            left_out = any(found.get("genes_left_out") for found in origin.findings)
            if left_out and self._options.filters.max_mito is not None:
                to.warn(
                    f"{origin.name} lacks some of its inputs' genes. If any was mitochondrial, "
                    "--max-mito takes the cells' shares for smaller than they are."
                )

    def without_leftovers(
        self, obs: BlockTable, kept: np.ndarray, diagnostics: Diagnostics
    ) -> BlockTable:
        """Remove from obs what only dropped samples had."""
        if self.origins and not kept.all():
            return _without_emptied_categories(obs, kept, diagnostics)
        return obs

    def _label_of(self, origin: Origin) -> tuple[str, ...]:
        return tuple(self._aliases.get(column, column) for column in origin.schema.label)

    def _aliased(self, by_column: dict) -> dict:
        new_names = {old: new for old, new in self._aliases.items() if new not in by_column}
        return {new_names.get(column, column): item for column, item in by_column.items()}

    def _moved(
        self, origin: Origin, label: tuple[str, ...], moves: Mapping[str, str]
    ) -> list[ClassName | None]:
        """Return the new name of each of an origin's classes. Empty if they are not kept."""
        is_undone = self._options.labels.label and _has_moved_labels(origin)
        if self._label_of(origin) != label or is_undone or not label:
            return []
        names: list[ClassName | None] = []
        for name in origin.schema.classes:
            parts = [moves.get(p, moves.get(p.strip(), p)) for p in name_parts(name)]
            if any(map(is_placeholder, parts, label)):
                names.append(None)
            else:
                names.append(parts[0] if isinstance(name, str) else tuple(parts))
        return names


def _without_emptied_categories(
    obs: BlockTable, kept: np.ndarray, diagnostics: Diagnostics
) -> BlockTable:
    """Remove the categories that only dropped samples had, such as a donor who has withdrawn."""
    emptied = {}
    for name in obs.columns:
        if isinstance(obs.dtype(name), pd.CategoricalDtype) and name != "_split":
            used = obs.used_categories(name)
            if len(gone := used[~used.isin(obs.used_categories(name, kept))]):
                emptied[name] = gone
    if emptied:
        shown = "; ".join(f"{listing(gone, 2)} of {name}" for name, gone in [*emptied.items()][:4])
        diagnostics.note(
            f"No sample is left with {shown}. The encoders still list such values, so that the "
            "others keep their codes."
        )
    return obs.with_columns({n: _without(obs.readers[n], gone) for n, gone in emptied.items()})


def _without(column: BlockColumn, categories: pd.Index) -> BlockColumn:
    return lambda rows: column(rows).cat.remove_categories(categories)
