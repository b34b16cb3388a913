// The sections on classes: sizes, the hierarchy, and ratios.

const ACCENT = "var(--accent)";
const colourOf = (split) => `var(--${split})`;

function classColumn() {
  const { names, readable } = DATA.classes;
  return {
    title: "Class",
    kind: "name",
    key: (code) => readable[code] || names[code],
    cell: (code) => (readable[code] ? userText(readable[code], names[code]) : userText(names[code])),
  };
}

const classTable = (rows, columns, size) => table({
  rows,
  size,
  noun: "class",
  text: (code) => `${DATA.classes.names[code]} ${DATA.classes.readable[code]}`,
  columns: [classColumn(), ...columns],
});

function classesSection({ names, splits }) {
  const bySplit = Object.entries(splits);
  const totals = names.map((_, code) => sum(bySplit.map(([, sizes]) => sizes[code])));
  const ranked = range(names.length).sort((a, b) => totals[b] - totals[a]);
  const filled = ranked.map((code) => totals[code]).filter((total) => total);
  const [largest, smallest] = [filled[0] ?? 0, filled.at(-1) ?? 0];
  const scale = logScale(0.7, Math.max(largestOf(bySplit.map(([, sizes]) => largestOf(sizes))), 7) * 1.1);
  const series = bySplit.map(([name, sizes]) =>
    ({ name, colour: colourOf(name), values: sizes.toSorted((a, b) => b - a) }));
  return [
    muted(`${capitalized(NOUN)}s of each class, on a log scale. `, largest > smallest &&
      `The largest class has ${whole(largest)}, which is ${number(largest / smallest)} times the smallest.`),
    bySplit.length > 1 && legend(bySplit.map(([split]) => [split, colourOf(split)])),
    filled.length > 25 && rankPlot({
      title: `${capitalized(NOUN)}s in a class`,
      xTitle: "classes of each split, largest first",
      series,
      floor: 0.7,
    }),
    classTable(ranked, [
      {
        title: axis(scale),
        kind: "plot",
        cell: (code) => bars(scale, bySplit.map(([split, sizes]) => [sizes[code], colourOf(split)])),
      },
      ...bySplit.map(([split, sizes]) => numberColumn(split, (code) => sizes[code])),
      ...(bySplit.length > 1 ? [numberColumn("all", (code) => totals[code])] : []),
    ]),
  ];
}

const hierarchySection = (trees) => tabs(trees, (tree) => tree.column, hierarchyTree);

// Draws a tree that folds. A term's children are created when it is first unfolded, 50 at a time.
function hierarchyTree({ column, releases, names, ids, own, totals, children, roots }) {
  const [GROUP_SIZE, FIRST_ROWS, MOST_ROWS] = [50, 20, 500];
  const scale = { at: (value) => value / (totals[0] || 1), ticks: [] };
  const view = div("tree");

  function branch(term, depth) {
    const row = [
      userText(names[term], ids[term]),
      own[term] > 0 && own[term] < totals[term] && el("small", {}, `${whole(own[term])} its own`),
      bars(scale, [[totals[term], own[term] ? ACCENT : "var(--gap)"]]),
      span("count", whole(totals[term])),
    ];
    const attributes = { class: "term", style: { "--depth": depth } };
    if (!children[term].length) return el("div", attributes, row);
    const node = el("details", {}, el("summary", attributes, row));
    node.term = term;
    node.addChildren = () => node.children.length > 1 || node.append(...branches(children[term], depth + 1));
    node.firstChild.addEventListener("click", node.addChildren);
    node.addEventListener("toggle", node.addChildren);
    return node;
  }

  function branches(terms, depth) {
    const rest = terms.slice(GROUP_SIZE);
    const more = button(`${whole(rest.length)} more`, () => more.replaceWith(...branches(rest, depth)),
      { class: "more", style: { "--depth": depth } });
    return [...terms.slice(0, GROUP_SIZE).map((term) => branch(term, depth)), ...(rest.length ? [more] : [])];
  }

  // Shows these terms, and unfolds the largest until there are about `rows` rows. It never unfolds
  // everything, since terms with several parents can make the whole tree huge.
  function show(terms, rows) {
    view.replaceChildren(...(terms.length ? branches(terms, 0) : [muted("No term matches.")]));
    const folded = [...view.querySelectorAll("details")];
    for (let room = rows - view.children.length; room > 0 && folded.length; ) {
      const node = folded.sort((a, b) => b.term - a.term).pop();
      node.addChildren();
      node.open = true;
      room -= node.children.length - 1;
      folded.push(...node.querySelectorAll("details"));
    }
  }

  let tops = roots;
  const search = (test) => {
    tops = test ? range(names.length).filter((term) => test(`${names[term]} ${ids[term]}`)) : roots;
    show(tops, test ? 0 : FIRST_ROWS);
  };
  search(null);
  return [
    muted("The terms of ", el("code", {}, column), releases.length > 0 && ` (${releases.join(", ")})`,
      `, each with the ${NOUN}s at or under it. One with several parents is under each.`),
    div("tools", searchBox("term", search),
      legend([["a label", ACCENT], ["only groups labels", "var(--gap)"]]),
      div("pager", button("Unfold", () => show(tops, MOST_ROWS)), button("Fold", () => show(tops, 0)))),
    view,
  ];
}

function ratiosSection({ policies, samples, many }) {
  const sizes = DATA.classes.splits.train;
  const ranked = range(sizes.length).filter((code) => sizes[code]).sort((a, b) => sizes[b] - sizes[a]);
  const shares = new Map(policies.map((p) => [p, ranked.map((code) => p.shares[code])]));
  const repeats = new Map(policies.map((p) => [p, ranked.map((code) => p.draws[code] / sizes[code])]));
  const all = [...shares.values()];
  const scale = logScale(smallestOf(all.map(smallestOf)) / 1.5, largestOf(all.map(largestOf)) * 1.1, percent);
  const [natural, plots, usage] = [policies[0], div("pair"), el("code")];
  let chosen = policies.at(-1);

  const flagged = (value) => span(value > many ? "flagged" : "", times(value));
  const byClass = classTable(ranked, [
    {
      title: axis(scale),
      kind: "plot",
      cell: (code) => bars(scale, [[natural.shares[code], "var(--gap)"], [chosen.shares[code], ACCENT]]),
    },
    numberColumn("natural", (code) => natural.shares[code], percent),
    numberColumn("share", (code) => chosen.shares[code], percent),
    numberColumn("draws", (code) => chosen.draws[code]),
    numberColumn("repeats", (code) => chosen.draws[code] / sizes[code], flagged),
  ], 10);

  function choose(policy) {
    chosen = policy;
    const lines = (title, values, format) => rankPlot({
      title,
      format,
      xTitle: "classes, largest first",
      series: [...policies.filter((other) => other !== chosen), chosen].map((p) => (
        { name: p.code, values: values.get(p), faint: p !== chosen, colour: ACCENT })),
    });
    plots.replaceChildren(
      lines("A class's share of a batch", shares, percent),
      lines(`Draws of a ${NOUN} in an epoch`, repeats, (value) => `${compact(value)}×`));
    usage.textContent = `wds_loader(shards, ratios=${policy.code})`;
    byClass.redraw();
  }

  const option = (policy) => el("label", {},
    el("input", {
      type: "radio", name: "policy", checked: policy === chosen, on: { change: () => choose(policy) },
    }),
    el("code", {}, policy.code), " ", el("small", {}, policy.meaning));
  const unsorted = ({ title, cell }) => ({ title, cell });
  choose(chosen);
  return [
    muted(`One epoch of the ${counted(samples, `training ${NOUN}`)}, as the loader plans it. `,
      "Choose a policy to see it class by class."),
    populate(table({
      rows: policies,
      columns: [
        { title: "Policy", kind: "name", cell: option },
        ...[
          numberColumn("epoch", (p) => p.epoch),
          numberColumn("largest share", (p) => largestOf(shares.get(p)), percent),
          numberColumn("smallest share", (p) => smallestOf(shares.get(p)), percent),
          numberColumn("most repeats", (p) => largestOf(repeats.get(p)), flagged),
          numberColumn(`${NOUN}s seen`, (p) => p.seen / samples, percent),
        ].map(unsorted),
      ],
    }), { id: "policies" }, []),
    plots,
    div("tools", usage, legend([["this policy", ACCENT], ["the others (as a bar, natural)", "var(--gap)"]])),
    populate(byClass, { id: "shares" }, []),
  ];
}
