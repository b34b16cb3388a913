"""The findings of a shard set that is an input, as far as an append to the result needs them.

An append takes one `--rename-labels`, `--roll-up` and `--gene-map`. So when a conversion gives such
an option again, what the earlier one did becomes a finding, which an append applies first:

- `earlier_moves`: the class that each label was given.
- `earlier_gene_maps`: the old and the new ids of each map, the oldest first.

None of the findings that are kept names a sample or a table's key.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shardify._core.errors import listing, warn
from shardify._resolve.kept import composed
from shardify._write.private_paths import hidden

Findings = dict[str, Any]

_MOVES = {"rename_labels": "renamed_labels", "roll_up": "rolled_up"}
"""The options that move labels, in the order in which they apply, and their findings."""


def with_earlier_findings(
    new: Findings,
    parts: Sequence[Findings],
    earlier: Collection[str],
    given: Collection[str],
    aliases: Mapping[str, str],
) -> Findings:
    """Add to a conversion's findings those of its input's `parts`.

    Args:
        earlier: The names of the input's options that still hold.
        given: Those of the conversion's own options.
        aliases: The columns that the conversion has renamed.
    """
    last = {key: value for found in parts for key, value in found.items()}
    kept = ("only_obsm", "not_stored", "matrices", "earlier_gene_maps")
    findings = {key: last[key] for key in kept if key in last} | new
    if "genes_left_out" in new:
        findings["genes_left_out"] += max(found.get("genes_left_out", 0) for found in parts)
    if digests := parts[-1].get("file_digests", {}) | new.get("file_digests", {}):
        findings["file_digests"] = digests
    if "label" not in given and "no_label" not in given:
        findings |= _moves(parts, earlier, given)
    if "gene_map" in earlier and "gene_map_ids" in last:
        if "gene_map" in given:
            maps = last.get("earlier_gene_maps", [])
            findings["earlier_gene_maps"] = [*maps, last["gene_map_ids"]]
        else:
            findings["gene_map_ids"] = last["gene_map_ids"]
    if "combination_separator" in earlier:
        controls = new.get("combinations", {}).get("controls", last.get("control_values", []))
        findings["control_values"] = controls
    if tables := _tables(parts, new.get("obs_tables", []), aliases):
        findings["obs_tables"] = tables
    return findings


def become_earlier_moves(earlier: Collection[str], given: Collection[str]) -> list[str]:
    """Return the `earlier` options that an append could not apply before the `given` ones."""
    old, new = ([name for name in _MOVES if name in names] for names in (earlier, given))
    return old if new and [*old, *new] != list(_MOVES) else []


def table_aliases(parts: Sequence[Findings]) -> dict[tuple[str, str], dict[str, str]]:
    """Return, by column and path, the new names that a table's columns have got since its join."""
    tables = (table for found in parts for table in found.get("obs_tables", ()))
    return {
        (table["on"], table["file"]): table["aliases"] for table in tables if "aliases" in table
    }


def _moves(parts: Sequence[Findings], earlier: Collection[str], given: Collection[str]) -> Findings:
    findings = {key: parts[0][key] for key in ["earlier_moves"] if key in parts[0]}
    for option, key in _MOVES.items():
        moves = {old: new for found in parts for old, new in found.get(key, {}).items()}
        if option in become_earlier_moves(earlier, given):
            findings["earlier_moves"] = composed(findings.get("earlier_moves", {}), moves)
        elif option in earlier:
            findings[key] = moves
    return findings


def _tables(
    parts: Sequence[Findings], new: list[Findings], aliases: Mapping[str, str]
) -> list[Findings]:
    """Return the findings of the earlier tables, under their columns' new names, and the `new`."""
    tables, known = [], table_aliases(parts)
    read_again = {(table["on"], hidden(table["file"])): table for table in new}
    for table in parts[-1].get("obs_tables", ()):
        names = [table["on"], *table["columns"]]
        on, *columns = (aliases.get(name, name) for name in names)
        if (now := read_again.get((on, hidden(table["file"])))) is None:
            keys = table["keys_without_row"] | {"examples": []}
            tables.append(table | {"on": on, "columns": columns, "keys_without_row": keys})
            own = {name: aliases[name] for name in names if name in aliases}
            if own := composed(known.get((table["on"], table["file"]), {}), own):
                tables[-1]["aliases"] = own
        elif lost := [column for column in columns if column not in now["columns"]]:
            warn(
                f"{now['file']} no longer has {listing(lost)}, so the samples of a later append "
                "will lack that. Add it to the file, and give the append --obs-table."
            )
    return tables + new
