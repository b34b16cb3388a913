"""`Tokens(gene_map=)`: giving genes the ids that a model knows, and summing those that meet."""

from typing import Any

import numpy as np

from shardify._collate.tokens.gene_tables import FrozenMapping, GeneNames, keys_by_id
from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._native.kernels import inner_kernel
from shardify._schema.genes import stable_ids


def checked_gene_map(table: Any) -> FrozenMapping:
    if not hasattr(table, "items"):
        raise InputError(f"gene_map must map genes' old ids to new ones, not {table!r:.200}.")
    entries: dict[str, str] = {}
    for old, new in table.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise InputError(f"gene_map must map ids to ids, not {old!r} to {new!r}.")
        if entries.setdefault(str(old), str(new)) != new:
            raise InputError(f"gene_map gives {old!r} two new ids. Keep one.")
    return FrozenMapping(entries)


def rename(
    genes: GeneNames, gene_map: FrozenMapping, wanted: np.ndarray
) -> tuple[GeneNames, np.ndarray]:
    """Return the genes under their new names, and the int32 `targets` for `sum_genes`.

    A gene that has a stable id is looked up by that alone, as Geneformer does. One that the map
    lacks keeps its names. `wanted` genes that now have the same id are summed in the first of them.
    """
    by_id = keys_by_id(gene_map.ids_by_key())
    renamed = GeneNames(*(names.copy() for names in genes))
    mapped = np.zeros(len(wanted), bool)
    for column, (name, id_, symbol) in enumerate(zip(*genes, strict=True)):
        spellings = (by_id.get(id_),) if id_ else (name, symbol)
        if (key := next((key for key in spellings if key in gene_map), None)) is not None:
            renamed.names[column] = renamed.symbols[column] = gene_map[key]
            mapped[column] = True
    renamed.ids[mapped] = stable_ids(renamed.names[mapped])
    if not (mapped & wanted).any():
        warn(
            f"gene_map names none of these genes. It has {listing(list(gene_map)[-3:])}, and the "
            f"data has {listing(genes.names[wanted][:3])}. Check the organism and the kind of id."
        )

    groups: dict[str, list[int]] = {}
    for column in np.flatnonzero(wanted).tolist():
        groups.setdefault(renamed.ids[column] or renamed.names[column], []).append(column)
    targets, summed = np.full(len(wanted), -1, np.int32), 0
    for columns in groups.values():
        if len(columns) > 1 and mapped[columns].any():
            targets[columns] = columns[0]
            summed += len(columns) - 1
    if summed:
        are = by_number(summed, "is", "are")
        note(f"By gene_map, {counted(summed, 'gene')} {are} added to another with the same id.")
    return renamed, targets


@inner_kernel
def sum_genes(
    columns: np.ndarray, values: np.ndarray, targets: np.ndarray, sums: np.ndarray
) -> None:
    """In one row, sum the entries whose columns have the same target, unless that is -1.

    The first of them gets the target as its column and the sum as its value, and the others become
    0. `sums` is scratch with an element for each column, which is all 0 before and after.
    """
    for j in range(len(columns)):
        target = targets[columns[j]]
        if target >= 0:
            sums[target] += values[j]
    for j in range(len(columns)):
        target = targets[columns[j]]
        if target >= 0:
            values[j], sums[target] = sums[target], 0
            if values[j] != 0:
                columns[j] = target
