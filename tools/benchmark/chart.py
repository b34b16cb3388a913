"""The rates on one input as a bar chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure as Canvas

from benchmark.child import RunFailed
from benchmark.results import Results
from benchmark.table import BALANCED_PEERS, FORMATS, NATURAL_PEERS, OURS

PANELS = {
    "balanced": "Balanced, sparse, warm",
    "cold": "Balanced, sparse, cold",
    "natural": "Natural ratios, sparse",
    "genes": "Dense, 2,000 genes, normalised",
    "dense": "Dense, all genes",
    "tokens": "Top-1,000 gene tokens",
}


def draw(results: Results, name: str, path: Path) -> None:
    """Write the chart in the format that `path` names."""
    everyone = (*OURS, *BALANCED_PEERS, *NATURAL_PEERS)
    panels = {
        title: bars
        for row, title in PANELS.items()
        if (bars := {who: f for who in everyone if (f := results.figure(name, row, who, "rate"))})
    }
    if not panels:
        raise RunFailed("There are no rates to draw yet.")
    heights = [len(bars) for bars in panels.values()]
    canvas = Canvas(
        figsize=(7.5, 0.6 + 0.4 * len(heights) + 0.24 * sum(heights)), layout="constrained"
    )
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(grid[:, 0], panels.items(), strict=True):
        medians = [figure.median for figure in bars.values()]
        below = [figure.median - min(figure.values) for figure in bars.values()]
        above = [max(figure.values) - figure.median for figure in bars.values()]
        colours = ["#1f6fb4" if who in OURS else "#a9b0b8" for who in bars]
        drawn = axes.barh(list(bars), medians, xerr=[below, above], color=colours, ecolor="#333")
        axes.bar_label(drawn, [FORMATS["rate"](value) for value in medians], padding=4, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], ylim=(len(bars) - 0.5, -0.5))
        axes.margins(x=0.13)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.supxlabel("Cells a second: median and range. Each panel has its own scale.", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.hashsalt": "shardify"}):
        canvas.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
