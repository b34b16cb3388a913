"""The results as one Markdown table: each figure, and each goal with its verdict."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmark import contenders as c
from benchmark.environments import REQUIREMENTS
from benchmark.loaders import BATCH_SIZE, BUFFER
from benchmark.results import Figure, Results
from benchmark.trials import GIL_OUTPUTS

OURS = PACKED, PLAIN = c.PACKED.name, c.PLAIN.name
_BALANCED = c.ANNBATCH_WEIGHTED, c.SCDATASET_BALANCED, c.SCDL_WEIGHTED, c.RANDOM_MIX, c.PER_CELL
_NATURAL = (
    c.ANNBATCH_RANDOM,
    c.SCDATASET_BLOCKS,
    c.SCDL_RANDOM,
    c.SLAF_RAW,
    c.SLAF_TOKENS,
    c.SOMA_ML,
)
BALANCED_PEERS = tuple(who.name for who in _BALANCED)
NATURAL_PEERS = tuple(who.name for who in _NATURAL)
FORMATS: dict[str, Callable[[float], str]] = {
    "rate": lambda value: f"{float(f'{value:.3g}'):,.0f}",
    "bytes_a_cell": "{:,.0f}".format,
    "seconds": lambda value: f"{value:.{2 if value < 10 else 1}f}",
    "class_error": "{:.2f}".format,
    "memory": lambda value: f"{value / 1e6:,.0f}",
    "bytes_a_second": lambda value: f"{value / 1e6:,.0f}",
    **dict.fromkeys(("entropy", "missed", "waiting", "gil", "share"), "{:.1%}".format),
    "times": "{:.2f}×".format,
}
COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class _Input:
    """Lays out the lines of the table for one input, each a label and a text."""

    results: Results
    name: str

    def get(self, row: str, who: str, quantity: str = "rate") -> Figure | None:
        return self.results.figure(self.name, row, who, quantity)

    def best(self, row: str, peers: Iterable[str]) -> Figure | None:
        figures = filter(None, (self.get(row, who) for who in peers))
        return max(figures, key=lambda figure: figure.median, default=None)

    def figures(self, row: str, names: Iterable[str], quantity: str = "rate") -> list[tuple]:
        return [(who, _spread(self.get(row, who, quantity), quantity)) for who in names]

    def race(self, row: str, goals: dict[str, float], peers: Sequence[str]) -> list[tuple]:
        lines = self.figures(row, (*goals, *peers))
        for who, goal in goals.items():
            label = f"{who.rpartition(', ')[2]} over the best peer"
            lines.append(_ratio(label, self.get(row, who), self.best(row, peers), "≥", goal))
        return lines

    def bound(
        self, row: str, who: str, quantity: str, sign: str, goal: float, label: str = ""
    ) -> tuple:
        figure = self.get(row, who, quantity)
        text = figure and f"{_spread(figure, quantity)} {verdict(figure.median, sign, goal)}"
        return f"**{label or who}: {sign} {_goal(goal, quantity)}**", text


def _spread(figure: Figure | None, quantity: str) -> str | None:
    if figure is None:
        return None
    show = FORMATS[quantity]
    text = show(figure.median)
    if len(set(figure.values)) > 1:
        text += f" ({show(min(figure.values))}–{show(max(figure.values))})"
    return text if figure.whole else f"{text} ‡"


def verdict(value: float, sign: str, goal: float) -> str:
    return "met" if COMPARISONS[sign](value, goal) else "**missed**"


def _goal(goal: float, kind: str) -> str:
    return {"times": f"{goal:g}×", "seconds": f"{goal:g} s"}.get(kind, f"{goal:.0%}")


def _ratio(label: str, top: Figure | None, bottom: Figure | None, sign: str, goal: float) -> tuple:
    kind = "times" if goal > 1 else "share"
    label = f"**{label}: {sign} {_goal(goal, kind)}**"
    if top is None or bottom is None or bottom.median <= 0:
        return label, None
    ratio = top.median / bottom.median
    apart = " †" if top.sitting != bottom.sitting else ""
    return label, f"{FORMATS[kind](ratio)} {verdict(ratio, sign, goal)}{apart}"


def _cold(at: _Input) -> list[tuple]:
    lines = at.figures("cold", (*OURS, *BALANCED_PEERS))
    best = at.best("cold", BALANCED_PEERS)
    lines.append(_ratio("packed over the best peer", at.get("cold", PACKED), best, "≥", 3))
    disk = at.get("limits, disk", "limit", "bytes_a_second")
    lines.append(("the disk's sequential rate, MB a second", _spread(disk, "bytes_a_second")))
    for who in OURS:
        size, limit = at.get("conversion, plain", who, "bytes_a_cell"), None
        if disk and size and (warm := at.get("balanced", who)):
            from_disk = Figure((disk.median / size.median,), disk.sitting)
            limit = min(from_disk, warm, key=lambda figure: figure.median)
        label = f"{who.rpartition(', ')[2]} over the lower of the disk's rate and its warm rate"
        lines.append(_ratio(label, at.get("cold", who), limit, "≥", 0.7))
    return lines


def _dense(at: _Input) -> list[tuple]:
    ours, filling = at.get("dense", PACKED), at.get("limits, dense", "limit")
    share = ours and filling and FORMATS["share"](ours.median / filling.median)
    return [
        *at.race("dense", {PACKED: 2}, NATURAL_PEERS),
        ("only filling the tensors", _spread(filling, "rate")),
        ("packed over filling, of which 70% would meet the goal too", share),
    ]


def _cores(at: _Input) -> list[tuple]:
    counts = (row.rpartition(" ")[2] for row in at.results.rows("cores"))
    one, lines = at.get("cores, 1", PACKED), []
    for count in sorted(map(int, filter(str.isdigit, counts))):
        figure = at.get(f"cores, {count}", PACKED)
        text = _spread(figure, "rate")
        if figure and one and count > 2:
            text = f"{text}, {FORMATS['times'](figure.median / one.median)} one core"
        lines.append((f"{count} core{'s' * (count > 1)}", text))
    return [*lines, _ratio("two cores over one", at.get("cores, 2", PACKED), one, "≥", 1.85)]


def _loading(at: _Input) -> Iterator[tuple[str, list[tuple]]]:
    balanced, mix = at.get("balanced", PACKED), at.get("balanced", c.RANDOM_MIX.name)
    lines = at.race("balanced", {PACKED: 10, PLAIN: 5.5}, BALANCED_PEERS)
    lines.append(_ratio("plain over RandomMix", at.get("balanced", PLAIN), mix, "≥", 50))
    lines.append(("only filling the tensors", _spread(at.get("limits, sparse", "limit"), "rate")))
    yield "balanced, sparse, warm: cells a second", lines
    yield "balanced, sparse, cold", _cold(at)
    yield "natural ratios, sparse, warm", at.race("natural", {PACKED: 8, PLAIN: 4}, NATURAL_PEERS)
    yield "dense, 2,000 genes, normalised and logged", at.race("genes", {PACKED: 10}, NATURAL_PEERS)
    yield "dense, all genes", _dense(at)

    lines = at.race("tokens", {PACKED: 12}, NATURAL_PEERS)
    for kind, who in (("sparse", c.ARGSORT.name), ("dense", c.DENSE_ARGSORT.name)):
        pair = at.get("tokens", PACKED), at.get("tokens", who)
        lines += [
            *at.figures("tokens", [who]),
            _ratio(f"packed over {kind} argsort", *pair, "≥", 10),
        ]
    yield "top-1,000 gene tokens", lines

    many = _ratio("over its rate with few classes", at.get("classes", PACKED), balanced, "≥", 0.8)
    yield "balanced, many classes", [*at.figures("classes", [PACKED]), many]
    for measure, row in (
        ("balanced, `where=` keeps half the donors", "filters, where"),
        ("`balance_by=` donor", "filters, balance_by"),
    ):
        share = _ratio(
            "over its rate on the stored classes", at.get(row, PACKED), balanced, "≥", 0.6
        )
        yield measure, [*at.figures(row, [PACKED]), share]
    yield "balanced, packed, a thread for each core", _cores(at)
    yield (
        "packed: CPU time under the GIL",
        [
            at.bound(f"gil, {output}", PACKED, "gil", "<", 0.1, label)
            for output, label in GIL_OUTPUTS.items()
        ],
    )

    peer = c.ANNBATCH_WEIGHTED.name
    lines = at.figures("balanced", (*OURS, peer), "memory")
    for who in OURS:
        pair = at.get("balanced", who, "memory"), at.get("balanced", peer, "memory")
        lines.append(_ratio(f"{who.rpartition(', ')[2]} over annbatch", *pair, "≤", 1))
    yield "the loader's memory: MB", lines

    waiting = at.bound("waiting", PACKED, "waiting", "<", 0.02)
    yield (
        "a training loop's time spent waiting",
        [waiting, *at.figures("waiting", [peer], "waiting")],
    )
    for measure, row, goal in (
        ("first batch in a new process: seconds", "startup, first", 1),
        ("the same, resuming late in an epoch", "startup, resume", 1),
        ("first-ever conversion and batch, compiling", "startup, compile", 8),
    ):
        yield measure, [at.bound(row, PACKED, "seconds", "<", goal)]


def _quality(at: _Input) -> Iterator[tuple[str, list[tuple]]]:
    for ratios, peers in (("balanced", BALANCED_PEERS), ("natural", NATURAL_PEERS)):
        row, everyone = f"quality, {ratios}", (PACKED, *peers)
        entropy = [at.bound(row, PACKED, "entropy", "≥", 0.99), *at.figures(row, peers, "entropy")]
        yield f"{ratios}: donor entropy against a true shuffle's", entropy
        errors = at.figures(row, everyone, "class_error")
        yield f"{ratios}: largest error in a batch's class counts", errors
        yield f"{ratios}: cells that an epoch misses", at.figures(row, everyone, "missed")


def _conversion(at: _Input) -> Iterator[tuple[str, list[tuple]]]:
    everyone = (*OURS, "annbatch")

    def pair(row: str, quantity: str) -> tuple:
        return at.get(row, PACKED, quantity), at.get(row, "annbatch", quantity)

    for kind in ("plain", "gzip"):
        row = f"conversion, {kind}"
        speed = _ratio("annbatch over packed", *pair(row, "seconds")[::-1], "≥", 6)
        yield f"converting {kind} h5ad: seconds", [*at.figures(row, everyone, "seconds"), speed]
        lines = at.figures(row, everyone, "memory")
        lines.append(_ratio("packed over annbatch", *pair(row, "memory"), "≤", 0.2))
        peaks = [peak.median for who in OURS if (peak := at.get(row, who, "memory"))]
        lines.append(("**shardify: < 2 GB**", peaks and verdict(max(peaks), "<", 2e9)))
        yield f"converting {kind} h5ad: peak MB", lines
    size = _ratio("packed over annbatch", *pair("conversion, plain", "bytes_a_cell"), "≤", 0.85)
    yield "bytes a cell", [*at.figures("conversion, plain", everyone, "bytes_a_cell"), size]


def _measures(at: _Input) -> Iterator[tuple[str, list[tuple]]]:
    yield from _loading(at)
    yield from _quality(at)
    yield from _conversion(at)
    yield "npz rows at 1:5, padded", at.race("npz", dict.fromkeys(OURS, 5), [c.TWO_STREAMS.name])
    yield "stored images, balanced", at.race("images", {"shardify": 3}, [c.IMAGE_MIX.name])


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def report(results: Results) -> str:
    names, rows = list(results.inputs), []
    for columns in zip(*(_measures(_Input(results, name)) for name in names), strict=True):
        measure = columns[0][0]
        for cells in zip(*(lines for _, lines in columns), strict=True):
            if any(text for _, text in cells):
                rows.append([measure, cells[0][0], *(text or "" for _, text in cells)])
                measure = ""
    table = markdown(["measure", "loader, or goal", *names], rows)
    return "\n".join([table, "", *(f"- {note}" for note in _notes(results, table))])


def _notes(results: Results, table: str) -> Iterator[str]:
    yield f"Machine: {results.machine}."
    for name, description in results.inputs.items():
        yield f"The {name} input: {description}."
    yield (
        f"Batches of {BATCH_SIZE}, buffers of {BUFFER:,} cells, whole epochs. A figure is the "
        "median of its runs, with their range where there were several."
    )
    if "balanced" in table:
        yield (
            "A balanced epoch repeats its small classes and leaves out much of its large ones: so "
            "it misses cells by design, and a cold one finds the repeats in the page cache."
        )
    if "‡" in table:
        yield "‡ Slower than 10,000 a second, so stopped within the epoch, after a second or more."
    if "†" in table:
        yield "† The two sides were measured by separate commands, not interleaved."
    if used := results.settings():
        peers = dict.fromkeys(
            REQUIREMENTS[who.environment].split()[0] for who in (*_BALANCED, *_NATURAL)
        )
        yield (
            f"Peers: {', '.join(peers)}. annbatch runs without torch and gives "
            "SciPy or NumPy batches, and its memory is counted above its own imports. "
            "TileDB-SOMA-ML gives SciPy batches, and SLAF's raw mode Polars frames. The others "
            "give torch tensors. shardify's memory is counted above `import torch`."
        )
        yield (
            "SLAF gives no labels. Its tokens have no values, and are in the genes' stored order, "
            "not ranked. SCDL draws every cell independently, with no buffer, and with "
            "`rows=get_row` its rows are collated by this benchmark. SLAF and "
            "TileDB-SOMA-ML shuffle within as many cells as their settings make them read."
        )
        yield (
            "annbatch converts with its defaults. Its class-weighted sampler has a second store, "
            "grouped by class, and chunks cut to the largest power of two that every class holds."
        )
        for who, settings in used.items():
            shown = (", ".join(f"{key}={value}" for key, value in one.items()) for one in settings)
            yield f"{who}: {'; '.join(f'`{text}`' for text in shown)}."
