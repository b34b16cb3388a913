"""The options of a shard set that is an input, and what becomes of them.

A few still apply, such as the encoding. The others have done their work, and must not be applied
again. But they stay on record with their findings, so that an append to the new shard set treats
its inputs as the old samples were treated: by the earlier options, and then by the new ones.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardify._resolve.kept import combinations_of, composed
from shardify._resolve.options import SplitOptions
from shardify._sources.stored.base import Origin
from shardify._tables.expressions import Expression
from shardify._write.kept_findings import become_earlier_moves, with_earlier_findings
from shardify._write.options import Options
from shardify._write.private_paths import hidden

_STILL_APPLY = ("shard_size", "seed", "position_tolerance", "no_ontology")
_SPLIT_OPTIONS = SplitOptions.names()
_REPLACED_TOGETHER = (
    (("label", "no_label"), ("label", "no_label", "rename_labels", "roll_up")),
    (("genes", "like"), ("genes", "like")),
    (("like",), ("gene_positions", "hierarchy", "add_term")),
    (set(_SPLIT_OPTIONS) - {"train_where"}, _SPLIT_OPTIONS),
)
"""If one of the first options is given, the earlier values of the second no longer hold."""

_JOINED_BY = {"where": "and", "train_where": "or"}
_STRICTER = dict.fromkeys(("min_genes", "min_counts", "min_class_size"), max)
_STRICTER |= dict.fromkeys(("max_mito", "max_per_class"), min)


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
    aliases = dict[str, str]()
    for alias in provenance["findings"].get("obs_aliases", ()):
        if alias["inputs"]:
            aliases = composed(aliases, {alias["old"]: alias["new"]})
    findings = with_earlier_findings(
        provenance["findings"], origin.findings, earlier, given, aliases
    )
    for name in become_earlier_moves(earlier, given):
        del earlier[name]
    earlier = _with_new_column_names(earlier, aliases)
    both = {name: _combined(name, earlier[name], given[name]) for name in earlier if name in given}
    options = provenance["options"] | earlier | given | both
    return provenance | {"options": options, "findings": findings}


def kept_provenance(origin: Origin) -> dict[str, Any]:
    """Return the options and findings that a conversion without options would record."""
    options = with_kept_options(Options(), (), [origin]).flat(run=False)
    findings: dict[str, Any] = {"genes_left_out": 0}
    if combinations := combinations_of(origin):
        findings["combinations"] = combinations
    return with_earlier_record({"options": options, "skipped": {}, "findings": findings}, origin)


def _with_new_column_names(options: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Make the options name each column as `--obs-alias` has renamed it."""

    def renamed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [renamed(name, item) for item in value]
        if name in ("where", "val_where", "test_where", "train_where"):
            return Expression(value).with_columns_renamed(aliases)
        if name in ("hierarchy", "obs_table"):
            column, _, path = value.partition("=")
            return f"{aliases.get(column, column)}={path}"
        is_column = name in ("label", "split_by", "test_by", "split_column")
        return aliases.get(value, value) if is_column else value

    return {name: renamed(name, value) for name, value in options.items()}


def _combined(name: str, earlier: Any, given: Any) -> Any:
    """Return the value of an option that does what the `earlier` and then the `given` one did."""
    if name in _JOINED_BY and earlier != given:
        return f"({earlier}) {_JOINED_BY[name]} ({given})"
    if name in _STRICTER:
        return _STRICTER[name](earlier, given)
    if name == "obs_table":
        before, now = ([_with_hidden_path(item) for item in items] for items in (earlier, given))
        return (earlier[: -len(now)] if before[-len(now) :] == now else earlier) + given
    if name in ("hierarchy", "obs_alias", "add_term"):
        new_keys = {item.partition("=")[0] for item in given}
        return [item for item in earlier if item.partition("=")[0] not in new_keys] + given
    return given


def _with_hidden_path(item: str) -> tuple[str, str]:
    column, _, path = item.partition("=")
    return column, hidden(path)
