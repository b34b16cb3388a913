"""The rates as a bar chart, with a column for each input."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmark.child import RunFailed
from benchmark.results import Figure, Results
from benchmark.table import BALANCED_PEERS, FORMATS, NATURAL_PEERS, OURS

PANELS = {
    "balanced": "Balanced, sparse, warm",
    "cold": "Balanced, sparse, cold",
    "natural": "Natural ratios, sparse",
    "genes": "Dense, 2,000 genes, normalised",
    "dense": "Dense, all genes",
    "tokens": "Top-1,000 gene tokens",
}
_HEADING = {"ha": "right", "fontsize": 10, "fontweight": "bold"}


def draw(results: Results, path: Path) -> None:
    """Write the chart in the format that `path` names."""
    names = list(results.inputs)
    panels = {row: bars for row in PANELS if (bars := _bars(results, row))}
    if not panels:
        raise RunFailed("There are no rates to draw yet.")
    heights = [len(bars) for bars in panels.values()]
    size = 4 + 2.4 * len(names), 0.6 + 0.4 * len(heights) + 0.24 * sum(heights)
    canvas = Canvas(figsize=size, layout="constrained")
    grid = canvas.subplots(len(panels), len(names), squeeze=False, height_ratios=heights)
    for line, (row, bars) in zip(grid, panels.items(), strict=True):
        for column, axes in enumerate(line):
            _draw_panel(axes, {who: figures[column] for who, figures in bars.items()})
            axes.set_title(names[column], loc="left", fontsize=9)
            axes.set_yticks(range(len(bars)), ["" if column else who for who in bars])
        line[0].annotate(PANELS[row], (0, 1), (-4, 6), "axes fraction", "offset points", **_HEADING)
    canvas.supxlabel("Cells a second: median and range. Each panel has its own scale.", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.hashsalt": "shardify"}):
        canvas.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _bars(results: Results, row: str) -> dict[str, list[Figure | None]]:
    """Each loader's rate on every input, for the loaders that have any."""
    rates = {
        who: [results.figure(name, row, who, "rate") for name in results.inputs]
        for who in (*OURS, *BALANCED_PEERS, *NATURAL_PEERS)
    }
    return {who: figures for who, figures in rates.items() if any(figures)}


def _draw_panel(axes: Axes, bars: dict[str, Figure | None]) -> None:
    for place, (who, figure) in enumerate(bars.items()):
        if figure:
            median = figure.median
            spread = [[median - min(figure.values)], [max(figure.values) - median]]
            colour = "#1f6fb4" if who in OURS else "#a9b0b8"
            drawn = axes.barh(place, median, xerr=spread, color=colour, ecolor="#333")
            axes.bar_label(drawn, [FORMATS["rate"](median)], padding=4, fontsize=9)
    axes.set(xticks=[], ylim=(len(bars) - 0.5, -0.5))
    axes.margins(x=0.4)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
