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
        "NAME",
        "The matrix to convert: X, raw, a layer, a modality or a parquet column. "
        "Default: the first that holds counts.",
    )
    indices: str | None = declare_option(
        None, parsers.text, "COL", "The parquet column that holds each cell's gene numbers."
    )
    var: str | None = declare_option(
        None, parsers.text, "FILE", "The table of genes, for an input that has none of its own."
    )
    cells_in: str | None = declare_option(
        None,
        parsers.choice("rows", "columns"),
        "rows|columns",
        "Which way a count table or an mtx lies, if its names do not tell.",
    )
    gene_ids: str | None = declare_option(
        None, parsers.text, "COL", "The var column that holds gene ids."
    )
    obsm: tuple[str, ...] = declare_option((), parsers.texts, "KEY", "Also store this obsm array.")
    layer: tuple[str, ...] = declare_option((), parsers.texts, "NAME", "Also store this layer.")
    obsp: tuple[str, ...] = declare_option(
        (), parsers.texts, "KEY", "Also store each cell's neighbours in this obsp graph."
    )
    modality: tuple[str, ...] = declare_option(
        (), parsers.texts, "NAME[/LAYER]", "Store only these modalities of an h5mu. Default: all."
    )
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
