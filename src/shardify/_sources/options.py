"""The options that say how inputs are read. `registry.py` says which formats take each."""

from dataclasses import dataclass

from shardify._core import parsers
from shardify._core.options import OptionGroup, declare_flag, declare_option
from shardify._sources.registry import FORMATS


@dataclass(frozen=True)
class ReadOptions(OptionGroup):
    """Inputs"""

    from_: str | None = declare_option(
        None, parsers.choice(*FORMATS), "FORMAT", f"Force the format: {', '.join(FORMATS)}."
    )
    counts: str | None = declare_option(
        None,
        parsers.text,
        "X|raw|LAYER",
        "The matrix to convert. Default: the first that holds counts.",
    )
    gene_ids: str | None = declare_option(
        None, parsers.text, "COL", "The var column that holds gene ids."
    )
    obsm: tuple[str, ...] = declare_option((), parsers.texts, "KEY", "Also store this obsm array.")
    layer: tuple[str, ...] = declare_option((), parsers.texts, "NAME", "Also store this layer.")
    root: str | None = declare_option(
        None, parsers.text, "DIR", "Where a file list's relative paths start."
    )
    lengths: tuple[str, ...] = declare_option(
        (),
        parsers.assignments,
        "FIELD=LENGTHS",
        "Cut each row of an npz array to the length in another. FIELD=none keeps whole rows.",
    )
    join: tuple[str, ...] = declare_option(
        (), parsers.assignments, "SIGNAL=FILE", "Join a signal from a file beside each session."
    )
    allow_pickle: bool = declare_flag("Let --join read pickles, which can run code.")
    skip_bad: bool = declare_flag("Leave out unreadable input files, and list them.")
