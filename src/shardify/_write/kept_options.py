"""The options of a shard set that is an input, and what becomes of them.

A few still apply, such as the encoding. The others have done their work, and must not be applied
again. But they stay on record with their findings, so that an append to the new shard set treats
its inputs as an append to the old one would have.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from shardify._resolve.kept import combinations_of, composed
from shardify._resolve.options import SplitOptions
from shardify._sources.stored.base import Origin
from shardify._write.options import Options

_STILL_APPLY = ("shard_size", "seed", "position_tolerance", "no_ontology")
_SPLIT_OPTIONS = SplitOptions.names()
_REPLACED_TOGETHER = (
    (("label", "no_label"), ("label", "no_label", "rename_labels", "roll_up")),
    (("genes", "like"), ("genes", "like")),
    (("like",), ("gene_positions", "hierarchy", "add_term")),
    (_SPLIT_OPTIONS, _SPLIT_OPTIONS),
)
"""If one of the first options is given, the earlier values of the second no longer hold."""


def with_kept_options(
    options: Options, given: Collection[str], origins: Sequence[Origin]
) -> Options:
    """Add the first origin's options that still apply, and the graphs of every origin."""
    if not origins:
        return options
    values = options.flat()
    if not options.run.append:
        recorded = origins[0].provenance[-1]["options"]
        kept = {name: recorded[name] for name in _STILL_APPLY if name in recorded}
        kept["encoding"] = origins[0].encoding
        values |= {name: value for name, value in kept.items() if name not in given}
    graphs = (key for origin in origins for key in origin.graphs)
    values["obsp"] = list(dict.fromkeys([*graphs, *options.read.obsp]))
    return replace(Options.of(**values), **options.inheritance())


def with_earlier_record(provenance: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Add to a new part's provenance what still holds of that of the origin's last part."""
    defaults = Options().flat()
    given = {name: v for name, v in provenance["options"].items() if v != defaults[name]}
    earlier = origin.provenance[-1]["options"]
    earlier = {name: v for name, v in earlier.items() if v != defaults.get(name, v)}
    for triggers, replaced in _REPLACED_TOGETHER:
        if given.keys() & triggers:
            earlier = {name: value for name, value in earlier.items() if name not in replaced}
    for name in _STILL_APPLY:
        earlier.pop(name, None)
    options = provenance["options"] | earlier | given
    for name in earlier.keys() & given.keys():
        if name == "where" and earlier[name] != given[name]:
            options[name] = f"({earlier[name]}) and ({given[name]})"
        elif name in ("hierarchy", "obs_alias", "obs_table", "add_term"):
            new_keys = {item.partition("=")[0] for item in given[name]}
            older = [item for item in earlier[name] if item.partition("=")[0] not in new_keys]
            options[name] = older + given[name]
    findings = _findings(provenance["findings"], origin, earlier, given)
    return provenance | {"options": options, "findings": findings}


def kept_provenance(origin: Origin) -> dict[str, Any]:
    """Return the options and findings that a conversion without options would record."""
    options = with_kept_options(Options(), (), [origin]).flat(run=False)
    findings: dict[str, Any] = {"genes_left_out": 0}
    if combinations := combinations_of(origin):
        findings["combinations"] = combinations
    return with_earlier_record({"options": options, "skipped": {}, "findings": findings}, origin)


def _findings(
    new: dict[str, Any], origin: Origin, earlier: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Add the findings that later commands read. None of them names a sample or a table's key."""
    last = {key: value for found in origin.findings for key, value in found.items()}
    kept = ("only_obsm", "not_stored", "matrices")
    findings = {key: last[key] for key in kept if key in last} | new
    if "genes_left_out" in new:
        findings["genes_left_out"] += max(f.get("genes_left_out", 0) for f in origin.findings)
    digests = origin.findings[-1].get("file_digests", {}) | new.get("file_digests", {})
    for option, key in (("rename_labels", "renamed_labels"), ("roll_up", "rolled_up")):
        if option in earlier:
            moves = {old: to for found in origin.findings for old, to in found.get(key, {}).items()}
            findings[key] = composed(moves, new.get(key, {}))
    if "rename_labels" in earlier and "rename_labels" in given:
        # Neither file alone gives the labels now. Without a digest, an append uses the findings.
        digests.pop(given["rename_labels"], None)
    if digests:
        findings["file_digests"] = digests
    for option, key in (("gene_map", "gene_map_ids"), ("train_where", "control_values")):
        if option in earlier and option not in given and key in last:
            findings[key] = last[key]
    tables = [
        table | {"keys_without_row": table["keys_without_row"] | {"examples": []}}
        for table in origin.findings[-1].get("obs_tables", ())
    ]
    if tables:
        findings["obs_tables"] = tables + new.get("obs_tables", [])
    return findings
