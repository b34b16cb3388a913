"""What an append takes from the shard set that it adds to, and what it may not change.

`duplicates` keeps it from storing the same samples again.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, note, warn
from shardify._core.options import flag_of, pairs
from shardify._resolve.inherited import named_files
from shardify._resolve.options import SplitOptions
from shardify._resolve.outcome import Existing
from shardify._schema.classes import SPLITS
from shardify._schema.fields import Field
from shardify._schema.schema import Schema
from shardify._store.catalog import Catalog
from shardify._store.local import LocalStorage
from shardify._store.manifest import Manifest, Part
from shardify._store.obs.codes import codes, combinations
from shardify._store.obs.table import StoredObs
from shardify._store.tables import read_schema
from shardify._tables.values import distinct, text, text_of
from shardify._write.kept_findings import table_aliases
from shardify._write.options import Options, with_defaults
from shardify._write.private_paths import with_folders

_NOT_INHERITED = {"from_", "root", "var", "cells_in", "labels", "allow_pickle", "skip_bad"}
"""These options describe particular files, or give a permission that must be given each time."""


def inherit_options(
    options: Options, given_names: Collection[str], manifest: Manifest, out: Path
) -> Options:
    """Add the last part's options to the user's, unless the user's set or contradict them."""
    given = {name: value for name, value in options.flat().items() if name in given_names}
    recorded = with_folders(manifest, out).parts[-1].provenance["options"]
    defaults = Options().flat()
    _check_given_options(given, recorded, out)
    inherited = {
        name: value
        for name, value in recorded.items()
        if name not in _NOT_INHERITED and value != defaults.get(name, value)
    }
    if given.get("like"):
        # No gene and no term will be added, so none needs a position or a place in a hierarchy.
        for name in ("hierarchy", "add_term", "gene_positions"):
            inherited.pop(name, None)
    values = with_defaults(given, inherited)
    if kept := [flag_of(name) for name in values if name not in given]:
        note(f"Keeping the shard set's {', '.join(kept)}.")
    if given.get("where") == "":
        values["where"] = None  # It does without the shard set's.
    if given.get("hierarchy"):
        # A hierarchy for one column leaves those of the other columns in force.
        values["hierarchy"] = pairs(inherited.get("hierarchy", ())) | pairs(given["hierarchy"])
    if given.get("obs_alias"):
        values["obs_alias"] = pairs(inherited.get("obs_alias", ())) | pairs(given["obs_alias"])
    if given.get("obs_table"):
        values["obs_table"] = _merged_tables(inherited.get("obs_table", ()), given["obs_table"])
    merged = Options.of(**values)
    inherited_files = named_files(merged).keys() - named_files(options).keys()
    inherits_splits = merged.splits != SplitOptions() and not given.keys() & SplitOptions.names()
    return replace(
        merged, inherited_files=tuple(sorted(inherited_files)), inherits_splits=inherits_splits
    )


def _merged_tables(inherited: Sequence[str], given: Sequence[str]) -> list[str]:
    """Put the `given` tables in the place of those that joined on the same column."""
    merged = []
    for item in inherited:
        column = item.partition("=")[0]
        merged += [new for new in given if new.partition("=")[0] == column] or [item]
    return list(dict.fromkeys([*merged, *given]))


def _check_given_options(given: dict[str, Any], recorded: dict[str, Any], out: Path) -> None:
    """Refuse or warn of options that do not do in an append what the user may expect."""
    if (like := given.get("like")) and like != recorded.get("like") and Path(like).resolve() != out:
        raise InputError(
            f"An append keeps the genes and classes of {out}, so it cannot be --like {like}. "
            f"To add no gene and no class, give --like {out}."
        )
    if recorded.get("labels") and not given.get("labels"):
        warn(
            f"The last conversion joined --labels {recorded['labels']}, and this one joins no "
            "table, so it takes the inputs' own obs. If they need a table too, give --labels."
        )
    if (where := recorded.get("where")) and where not in given.get("where", where):
        note(
            f"The shard set's --where {where!r} is replaced, also for later appends. To keep it, "
            "join it to yours with `and`."
        )
    if (genes := given.get("genes")) and Path(genes).is_file():
        warn(
            f"An append keeps the genes of {out}, and adds none from --genes {genes}. To change "
            "them, convert everything again with --overwrite."
        )


def read_existing(out: Path, manifest: Manifest, options: Options) -> Existing:
    """Read what the resolver needs to know about the shard set in `out`."""
    catalog = Catalog(LocalStorage(out), with_folders(manifest, out))
    schema, obs = read_schema(catalog), StoredObs(catalog)
    sources = (source for part in catalog.manifest.parts for source in part.sources)
    counts = np.zeros((len(catalog.manifest.classes) + 1, len(SPLITS)), np.int64)
    np.add.at(counts, (catalog.runs.labels + 1, catalog.runs.splits), catalog.runs.counts)
    findings = [part.provenance["findings"] for part in catalog.manifest.parts]
    rolled_up = {old: new for found in findings for old, new in found.get("rolled_up", {}).items()}
    inherits_renames = options.labels.rename_labels in options.inherited_files
    renames = _stored_renames(obs, schema) if inherits_renames else {}
    digests = findings[-1].get("file_digests", {})
    tables = {table: partial(_stored_table, obs, *table) for table in options.labels.obs_tables}
    gene_maps = [found["gene_map_ids"] for found in findings if "gene_map_ids" in found]
    gene_map = gene_maps[-1] if gene_maps else []
    controls = findings[-1].get("control_values", [])
    return Existing(
        schema=schema,
        source_names=frozenset(source.name for source in sources if source.samples),
        counts=counts,
        groups=_stored_groups(obs, [*options.splits.split_by, *options.splits.test_by]),
        rolled_up=rolled_up,
        renames=renames,
        file_digests=digests,
        obs_tables=tables,
        gene_map=gene_map,
        earlier_moves=findings[0].get("earlier_moves"),
        earlier_gene_maps=findings[0].get("earlier_gene_maps", ()),
        table_aliases=table_aliases(findings),
        control_values=controls,
        where=catalog.manifest.parts[-1].provenance["options"].get("where"),
        texts_of=cache(partial(_stored_texts, obs)),
        kinds_of=obs.kinds,
    )


def _stored_texts(obs: StoredObs, column: str) -> tuple[str, ...] | None:
    return codes(obs, column)[0] if column in obs.columns else None


def _stored_groups(obs: StoredObs, columns: list[str]) -> pd.DataFrame:
    """Return the distinct rows of `columns` and `_split`, as text."""
    wanted = list(dict.fromkeys([*columns, "_split"]))
    rows, found = dict[tuple[Any, ...], None](), {"_split"}
    for part in range(len(obs.catalog.manifest.parts)) if columns else ():
        for frame in obs.part_blocks(part, wanted):
            found.update(frame.columns)
            rows |= dict.fromkeys(_distinct_rows(frame, wanted))
    if missing := [column for column in columns if column not in found]:
        obs.read(missing)  # This raises the error that explains it.
    return pd.DataFrame(list(rows), columns=wanted, dtype=object)


def _distinct_rows(frame: pd.DataFrame, columns: list[str]) -> Iterator[tuple[str | None, ...]]:
    """None stands for a missing value, also in a column that the frame lacks."""
    absent = np.full(len(frame), -1), list[Any]()
    coded = [distinct(frame[column]) if column in frame else absent for column in columns]
    for row in sorted(combinations(own for own, _ in coded)[0].tolist()):
        yield tuple(text(values[own[row]]) if own[row] >= 0 else None for own, values in coded)


def _stored_table(obs: StoredObs, column: str, path: str) -> pd.DataFrame:
    """Rebuild an `--obs-table` from obs, in case the file is gone. A key's last sample counts."""
    parts = obs.catalog.manifest.parts
    findings = [part.provenance["findings"] for part in parts]
    digests = [found.get("file_digests", {}).get(path) for found in findings]
    joined, used_it = [column], np.zeros(len(parts), bool)
    for number, found in enumerate(findings):
        for table in found.get("obs_tables", ()):
            # Only the parts that were made with the table as it was last read can speak for it.
            if (table["on"], table["file"], digests[number]) == (column, path, digests[-1]):
                joined += table["columns"]
                used_it[number] = True
    columns = list(dict.fromkeys(joined))
    table = obs.read(columns, slice(0))
    for rows, frame in obs.blocks(columns):
        if used_it[obs.catalog.part_edges.searchsorted(rows.start, "right") - 1]:
            table = pd.concat([table, frame] if len(table) else [frame])
            table = table.drop_duplicates(column, keep="last")
    return table.reset_index(drop=True)


def _stored_renames(obs: StoredObs, schema: Schema) -> dict[str, str]:
    """Rebuild what the last `--rename-labels` table did, in case the file is gone.

    It looks at the last parts, as far back as they were made with that same table. A label that
    they hold and did not rename maps to itself.
    """

    def table_of(part: Part) -> tuple[str | None, str | None]:
        path = part.provenance["options"].get("rename_labels")
        return path, part.provenance["findings"].get("file_digests", {}).get(path)

    manifest = obs.catalog.manifest
    path, digest = table_of(manifest.parts[-1])
    same = ((path, digest), (path, None))  # Earlier releases recorded no digest.
    parts = list(takewhile(lambda part: table_of(part) in same, reversed(manifest.parts)))
    columns = [column for column in manifest.label if column in schema.encoders]
    blocks = obs.blocks(columns, rows=slice(-sum(p.samples for p in parts), None))
    names = (name for _, frame in blocks for c in columns for name in text_of(frame[c]).categories)
    moves = manifest.parts[0].provenance["findings"].get("earlier_moves", {})
    moved = (moves.get(name, moves.get(name.strip(), name)).strip() for name in names)
    renames = {name: name for name in moved}
    for part in reversed(parts):
        renames |= part.provenance["findings"].get("renamed_labels", {})
    return renames


def check_fields(fields: Sequence[Field], manifest: Manifest, out: Path) -> None:
    """Raise if the new inputs would change a stored field's member name or array type.

    That would mean rewriting the tars, which an append never does.
    """
    for old, new in zip(manifest.fields, fields, strict=False):
        if old.stem != new.stem:
            raise InputError(
                f"In {out}, field {old.name!r} has an extension that the new inputs use for "
                "another field. Convert everything again with --overwrite."
            )
        if old.kind != "sparse" and old.dtype != new.dtype:
            raise InputError(
                f"Field {old.name!r} is {old.dtype} in {out}, and the new inputs need {new.dtype}. "
                f"Save them as {old.dtype}, or convert everything again with --overwrite."
            )
