"""`shardify export`: writing the cells of a shard set back to one h5ad file.

anndata would need whole tables and matrices in memory, so we write them ourselves, a block of cells
at a time, in its on-disk format. What AnnData has no place for goes to `uns`, from where converting
the file takes it again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from tqdm import tqdm

from shardify._core.blocks import rows_where
from shardify._core.errors import InputError, note
from shardify._review.export.fields import check_fields, field_writers
from shardify._review.export.hdf5_output import whole_hdf5
from shardify._review.export.tables import write_table
from shardify._schema.classes import name_parts
from shardify._sources.stored import export_record
from shardify._sources.stored.export_record import ExportRecord
from shardify._sources.stored.shards import ShardsOrigin
from shardify._store.reader import block_samples, read_block
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, obs_of
from shardify._tables.values import differs
from shardify._write.kept_options import kept_provenance
from shardify._write.options import RunOptions
from shardify._write.private_paths import hidden, hidden_provenance
from shardify._write.resources import memory_for_all_tasks

_COPIES_OF_A_BLOCK = 8
"""A block of cells is held as it was read, as it was decoded, and in the types of the file."""


def export(
    shards: ShardSet,
    path: Path,
    *,
    where: str | None = None,
    splits: Sequence[str] = (),
    run: RunOptions | None = None,
    quiet: bool = False,
) -> int:
    """Write the chosen cells in the inputs' order, and return their number.

    The file appears whole or not at all. Of `run`, only `memory` counts.
    """
    origin = ShardsOrigin(catalog_of(shards))
    var = pd.DataFrame() if "only_obsm" in origin.findings[0] else shards.var
    chosen = _chosen_rows(shards, where, splits)
    cells = int(np.count_nonzero(chosen))
    check_fields(origin)
    copies = _label_copies(shards)

    def obs_blocks(columns: list[str] | None) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        originals = {copy: name for name, copy in copies.items()}
        stored = columns and list(dict.fromkeys(originals.get(name, name) for name in columns))
        for rows, block in obs_of(shards).blocks(stored, index=columns is None):
            own = {copy: block[name] for name, copy in copies.items() if name in block}
            yield block.assign(**own) if own else block, chosen[rows]

    with whole_hdf5(path) as (file, check):
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for name in ("layers", "obsm", "uns"):
            anndata.io.write_elem(file, name, {})
        all_genes = var, np.ones(len(var), bool)
        changes = {
            "var": write_table(file, "var", lambda _: iter([all_genes]), len(var), check),
            "obs": write_table(file, "obs", obs_blocks, cells, check),
        }
        sizes = [int(np.count_nonzero(part)) for part in np.split(chosen, origin.edges[1:-1])]
        _write_measured_genes(file, origin, np.flatnonzero(sizes))
        _write_fields(file, origin, chosen, memory_for_all_tasks(run or RunOptions()), check, quiet)
        record = _record(origin, sizes, file, copies, changes)
        anndata.io.write_elem(file, f"uns/{export_record.KEY}", record.to_text())
    return cells


def _chosen_rows(shards: ShardSet, where: str | None, splits: Sequence[str]) -> np.ndarray:
    """Return a bool for each row."""
    chosen = np.ones(len(shards), bool) if where is None else mask_of(shards, where)
    for split in splits:
        catalog_of(shards).runs_of(split)  # This raises if there is no such split.
    if splits and "all" not in splits:
        chosen &= mask_of(shards, f"_split in {list(splits)!r}")
    if not chosen.any():
        among = f" of the split {' or '.join(splits)}" if splits else ""
        raise InputError(f"--where holds for no cell{among} in {shards.path}. Loosen it.")
    return chosen


def _label_copies(shards: ShardSet) -> dict[str, str]:
    """Name a copy of each of the label's columns, if some cell's class is not its value there."""
    schema, obs = shards.schema, obs_of(shards)
    label = [name for name in schema.label if name in obs.columns]
    names = map(name_parts, schema.classes)
    classes = pd.DataFrame([*names, [None] * len(schema.label)] if label else [], dtype=object)
    for _, block in obs.blocks([*label, "_label"]) if label else ():
        for name in label:
            parts = classes[schema.label.index(name)].astype("category")
            if differs(block[name], parts.take(block["_label"].to_numpy())).any():
                copies = {one: f"_exported_{one}" for one in label}
                while set(copies.values()) & set(obs.columns):
                    copies = {one: f"{copy}_" for one, copy in copies.items()}
                return copies
    return {}


def _write_measured_genes(file: h5py.File, origin: ShardsOrigin, inputs: np.ndarray) -> None:
    """Write which of these inputs measured which gene, unless all measured all."""
    if origin.schema.var is None or all(origin.panel(number).all() for number in inputs):
        return
    note('Genes that an input did not measure are zeros in X. varm["measured"] tells them apart.')
    measured = np.stack([origin.panel(number) for number in inputs], axis=1)
    names = np.array([origin.inputs[number].name for number in inputs], object)
    anndata.io.write_elem(file, "varm", {"measured": measured})
    anndata.io.write_elem(file, "uns/measured_sources", names)


def _write_fields(
    file: h5py.File,
    origin: ShardsOrigin,
    chosen: np.ndarray,
    memory: int,
    check: Callable[[], None],
    quiet: bool,
) -> None:
    """Write every field of the chosen cells. `check` raises if an earlier write has failed."""
    catalog, writers = origin.catalog, field_writers(file, origin, chosen)
    fitting = max(memory // _COPIES_OF_A_BLOCK // catalog.sample_bytes, 1)
    step, done = min(block_samples(catalog), fitting), 0
    total = int(np.count_nonzero(chosen))
    bar = tqdm(desc="Export", total=total, unit="cell", disable=quiet or None)
    with bar, catalog.storage.fresh() as storage:
        for rows in rows_where(chosen):
            for first in range(0, len(rows), step):
                check()
                positions = catalog.positions_in_order(storage, "all", rows[first : first + step])
                samples, picks, _ = read_block(catalog, storage, positions)
                for write in writers:
                    write(samples, picks, done)
                done += len(picks)
                bar.update(len(picks))


def _record(
    origin: ShardsOrigin,
    sizes: Sequence[int],
    file: h5py.File,
    label_copies: dict[str, str],
    changes: dict[str, dict[str, dict[str, str]]],
) -> ExportRecord:
    """`sizes` has the number of each input's cells in the file."""
    schema = origin.schema
    inputs = [record for record, size in zip(origin.inputs, sizes, strict=True) if size]
    return ExportRecord(
        schema={
            "fields": [field.to_json() for field in schema.fields],
            "label": schema.label,
            "classes": schema.classes,
            "values": schema.values,
            **schema.annotations(),
        },
        inputs=[asdict(replace(one, path=one.path and hidden(one.path))) for one in inputs],
        provenance=hidden_provenance(kept_provenance(origin)),
        encoding=origin.encoding,
        matrix=export_record.matrix_fingerprint(file.get("X")),
        label_copies=label_copies,
        changed_columns=changes,
    )
