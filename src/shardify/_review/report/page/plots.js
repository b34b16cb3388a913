// Scales and plots. Marks are SVG that stretches and labels are HTML, so a resize needs no redraw.

// A scale has `at(value)`, the value's place on the axis from 0 to 1, `ticks` and their `format`.
function logScale(low, high, format = compact) {
  if (high < low * 2) [low, high] = [low / 1.5, high * 1.5];
  const [first, decades] = [Math.log10(low), Math.log10(high / low)];
  const steps = decades < 2.2 ? [1, 2, 5] : [1];
  const every = Math.ceil(decades / 6);
  const ticks = range(Math.ceil(decades) + 2)
    .map((i) => Math.floor(first) + i)
    .filter((power) => power % every === 0)
    .flatMap((power) => steps.map((step) => Number(`${step}e${power}`)))
    .filter((tick) => tick >= low && tick <= high);
  return { at: (value) => Math.max(Math.log10(value) - first, 0) / decades, ticks, format };
}

function linearScale(low, high, format = compact, leastStep = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const nice = [1, 2, 5, 10].map((m) => m * power).find((size) => (high - low) / size <= 5);
  const step = Math.max(nice, leastStep);
  const ticks = range(7).map((i) => (Math.ceil(low / step) + i) * step).filter((t) => t <= high);
  return { at: (value) => (value - low) / (high - low), ticks, format };
}

const axis = (scale, side = "left") =>
  div(`axis from-${side}`, scale.ticks.map((tick) =>
    el("span", { style: { [side]: cssPercent(scale.at(tick)) } }, scale.format(tick))));

const stretchedSvg = (width, height, ...marks) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, marks);

// Bars in a table's cell: each is [value, colour], and may have a value to start from.
const bars = (scale, items) =>
  div("bars",
    scale.ticks.map((tick) => el("b", { style: { left: cssPercent(scale.at(tick)) } })),
    items.map(([value, colour, from]) => el("i", {
      class: value ? null : "none",
      style: {
        "--colour": colour,
        "margin-left": cssPercent(from ? scale.at(from) : 0),
        width: cssPercent(from ? scale.at(from + value) - scale.at(from) : scale.at(value)),
      },
    })));

const SIZE = 1000;

// A figure with the scales `x` and `y`. `draw(px, py)` returns its marks, given the two functions
// that turn values into coordinates from 0 to SIZE.
function plot({ title, x, y, xTitle, draw }) {
  const px = (value) => +(SIZE * x.at(value)).toFixed(1);
  const py = (value) => +(SIZE * (1 - y.at(value))).toFixed(1);
  const grid = y.ticks.map((tick) => `M0 ${py(tick)}H${SIZE}`).join("");
  const marks = stretchedSvg(SIZE, SIZE, svg("path", { class: "grid", d: grid }), draw(px, py));
  populate(marks, { role: "img", "aria-label": title }, []);
  return el("figure", {}, el("figcaption", {}, title),
    div("frame", axis(y, "bottom"), marks, axis(x), div("axis-title", xTitle)));
}

// Plots each series as a line of its values against their rank. Ranks that fall close together
// share a bin, of which only the lowest and the highest value are drawn.
function rankPlot({ title, series, format, xTitle, floor }) {
  const count = series[0].values.length;
  const positive = series.flatMap(({ values }) => values.filter((value) => value > 0));
  const y = logScale(floor ?? smallestOf(positive) / 1.5, largestOf(positive) * 1.5, format);
  const x = count > 200 ? logScale(1, count) : linearScale(1, count, compact, 1);
  const line = (px, py) => ({ values, colour, faint, name }) => {
    const bins = new Map();
    values.forEach((value, rank) => {
      if (!(value > 0)) return;
      const at = Math.round(SIZE * x.at(rank + 1) / 2) * 2;
      const [low, high] = bins.get(at) ?? [value, value];
      bins.set(at, [Math.min(low, value), Math.max(high, value)]);
    });
    const points = [...bins].map(([at, [low, high]]) => `${at},${py(high)} ${at},${py(low)}`);
    return svg("polyline",
      { class: faint ? "line faint" : "line", points: points.join(" "), style: { "--colour": colour } },
      svg("title", {}, name));
  };
  return plot({ title, x, y, xTitle, draw: (px, py) => series.map(line(px, py)) });
}

// A bar's area is its count: on a log scale, bins of whole numbers cannot all be equally wide.
function histogram(title, { edges, counts, log, whole: isWhole, quantiles }) {
  const [low, high] = [edges[0], edges.at(-1)];
  const x = log ? logScale(low, high) : linearScale(low, high, compact, isWhole ? 1 : 0);
  const widths = counts.map((_, i) => x.at(edges[i + 1]) - x.at(edges[i]));
  const heights = counts.map((count, i) => (count * widths.at(-1)) / widths[i]);
  const y = linearScale(0, largestOf(heights) * 1.05, compact, 1);
  const bounds = (i) => (isWhole
    ? `${whole(edges[i])} to ${whole(edges[i + 1] - 1)}`
    : `${number(edges[i])} to ${number(edges[i + 1])}`);
  const draw = (px, py) => [
    counts.map((count, i) => {
      const top = Math.min(py(heights[i]), SIZE - 8);
      return count && svg("rect",
        { class: "bar", x: px(edges[i]), width: SIZE * widths[i], y: top, height: SIZE - top },
        svg("title", {}, `${bounds(i)}: ${counted(count, NOUN)}`));
    }),
    svg("path", { class: "median", d: `M${px(quantiles[2])} 0V${SIZE}` }),
  ];
  return plot({ title, x, y, draw, xTitle: `${log ? "log scale; " : ""}dashed: the median` });
}

// A row of bins, each as dark as its level from 0 to 1. Equal neighbours share a mark.
function strip(levels, tooltip) {
  const marks = [];
  for (let first = 0, stop = 1; first < levels.length; stop++) {
    if (!tooltip && levels[stop] === levels[first]) continue;
    if (levels[first]) {
      marks.push(svg("rect", { x: first, width: stop - first, height: 1, opacity: levels[first] },
        tooltip && svg("title", {}, tooltip(first))));
    }
    first = stop;
  }
  return populate(stretchedSvg(levels.length, 1, marks), { class: "strip" }, []);
}
