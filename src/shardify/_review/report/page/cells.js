// The sections on cells and genes: depth, gene panels, and positions.

function depthSection({ total, genes }) {
  const counts = DATA.overview.values === "counts";
  const figure = (title, distribution) => div("",
    histogram(title, distribution),
    definitions(["least", "5%", "median", "95%", "most"].map((name, i) => [name, number(distribution.quantiles[i])])),
    distribution.zeros > 0 && muted(`Off the scale: ${counted(distribution.zeros, "cell")} with none.`));
  return [
    muted("Over all the genes of a cell's input, before any were left out. ",
      !counts && "These values are not counts."),
    div("pair", figure(counts ? "Cells by total counts" : "Cells by sum of values", total),
      figure("Cells by genes detected", genes)),
  ];
}

function panelsSection({ inputs, panels, genes, strips, in_all, in_one, in_none }) {
  const width = DATA.overview.genes;
  const name = (row) => DATA.inputs[inputs[row]].name;
  const levels = (row) => [...strips[panels[row]]].map((digit) => digit / 9);
  return [
    muted("Which input measured which genes, from the most widely measured gene to the least. ",
      "A gene that an input did not measure is 0 in its cells."),
    definitions([
      ["genes", whole(width)],
      ["in every input", whole(in_all)],
      ...(inputs.length > 1 ? [["in only one", whole(in_one)]] : []),
      ...(in_none ? [["in none", whole(in_none)]] : []),
      ["gene panels", whole(new Set(panels).size)],
    ]),
    table({
      rows: range(inputs.length),
      noun: "input",
      text: name,
      columns: [
        { title: "Input", kind: "name", key: name, cell: (row) => userText(name(row)) },
        { title: axis(linearScale(0, width, compact, 1)), kind: "plot", cell: (row) => strip(levels(row)) },
        numberColumn("genes", (row) => genes[panels[row]]),
        numberColumn("cells", (row) => DATA.inputs[inputs[row]].kept),
      ],
    }),
  ];
}

const genomeSection = (genomes) => tabs(genomes, (g) => g.organism || "unknown organism", genome);

function genome({ organism, genes, placed, step, chromosomes, other_sequences }) {
  const bases = (count) => {
    const [size, unit] = [[1e6, "Mb"], [1e3, "kb"], [1, "bases"]].find(([s]) => count >= s || s === 1);
    return count ? `${+(count / size).toFixed(2)} ${unit}` : "0";
  };
  const bins = largestOf(chromosomes.map(({ counts }) => counts.length));
  const fullest = largestOf(chromosomes.map(({ counts }) => largestOf(counts)));
  const elsewhere = placed - sum(chromosomes.map(({ counts }) => sum(counts)));
  const track = ({ counts }) => populate(
    strip(counts.map((count) => Math.sqrt(count / fullest)),
      (i) => `${bases(i * step)} to ${bases((i + 1) * step)}: ${counted(counts[i], "gene")}`),
    { style: { width: cssPercent(counts.length / bins) } }, []);
  return [
    muted(`${whole(placed)} of ${counted(genes, "gene")}`, organism && [" of ", el("bdi", {}, organism)],
      ` ${placed === 1 ? "has" : "have"} a position. The darkest bin of ${bases(step)} has ${counted(fullest, "gene")}, `,
      "and a chromosome is drawn up to its last gene. ",
      elsewhere > 0 && `Not drawn: ${counted(elsewhere, "gene")} on ${counted(other_sequences, "other sequence")}.`),
    table({
      rows: chromosomes,
      size: chromosomes.length,
      columns: [
        { title: "", kind: "name", cell: ({ name }) => userText(name) },
        { title: axis(linearScale(0, bins * step, bases, 1)), kind: "plot", cell: track },
        numberColumn("genes", ({ counts }) => sum(counts)),
      ],
    }),
  ];
}
